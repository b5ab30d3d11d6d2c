"""The words of an approval question, which the terminal and editors share."""

from agent.events import Question, Scope

SCOPE_LABELS: dict[Scope, str] = {
    "once": "Allow once",
    "thread": "Allow for this thread",
    "project": "Allow in this project from now on",
}
UNSANDBOXED_LABEL = "Run it once with no sandbox"
_TITLES = {
    "command": "Run this command?",
    "patch": "Apply this patch?",
    "host": "Connect to this host?",
    "git": "Let git do this in your name?",
    "mcp": "Call this MCP tool?",
    "function": "Call this function?",
    "plan": "Accept this plan?",
    "change": "Let this protected file change?",
}


def shows_diff(question: Question) -> bool:
    return question.kind in ("patch", "change")


def title(question: Question) -> str:
    asked = "Run this command OUTSIDE THE SANDBOX?" if question.unsandboxed else _TITLES[question.kind]
    return f"{question.agent}: {asked}" if question.agent else asked


def label(question: Question, scope: Scope) -> str:
    """Of the answer that says yes for this scope."""
    if question.kind == "plan":
        return "Accept it, and carry it out"
    return UNSANDBOXED_LABEL if question.unsandboxed else SCOPE_LABELS[scope]


def opens(question: Question) -> list[str]:
    """Exactly what a yes opens."""
    if question.unsandboxed:
        return ["everything that you can reach: all your files, secrets and the network"]
    return list(question.opens) or ["nothing new"]
