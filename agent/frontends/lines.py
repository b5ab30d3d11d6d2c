"""One line of plain text for a record of the event stream: `exec`'s progress and `agent log`."""

from agent.items import Json
from agent.text import dollars, exact
from policies import Grant
from policies.grants import describe
from sandbox.journal.results import listed


def line(record: Json) -> tuple[str, str] | None:
    """A label and one line with nothing in it that a terminal would act on, or None to show nothing."""
    if described := _describe(record):
        return described[0], exact(described[1]).replace("\n", "\\n")
    return None


def _describe(record: Json) -> tuple[str, str] | None:
    match record:
        case {"type": "turn.started", "prompt": text} | {"type": "message.taken", "text": text}:
            return "user", text
        case {"type": "permissions.set", "mode": mode, "approval_policy": policy, "backend": backend}:
            mode += " (plan mode)" * record.get("planning", False)
            return "policy", f"{mode}, approvals {policy}, backend {backend}"
        case {"type": "policy.decided", "decision": decision, "subject": subject, "reason": reason}:
            return decision, f"{_first_line(subject)} ({reason})"
        case {"type": "approval.decided", "question": question, "answer": {"by": "user"} as answer}:
            opened = [describe(Grant(**grant)) for grant in question["grants"]]
            what = "unsandboxed" if question["unsandboxed"] else ", ".join(opened) or question["kind"]
            if answer["scope"]:
                return "approved", f"{what} ({answer['scope']})"
            return "refused", f"{what}: {answer['message']}".removesuffix(": ")
        case {"type": "grant.revoked", "grant": grant}:
            return "revoked", describe(Grant(**grant))
        case {"type": "sandbox.denied", "denial": denial}:
            lift = f"; needs a grant to {describe(Grant(**denial['grant']))}" if denial["grant"] else ""
            what = denial["target"] if denial["kind"] == "git" else f"{denial['kind']} {denial['target']}"
            return "denied", f"{what} ({denial['rule']}{lift})"
        case {"type": "thread.rewound", "prompt": text}:
            return "rewind", f"to before: {_first_line(text)}"
        case {"type": "subagent.event", "name": name, "event": event} if inner := _describe(event):
            return inner[0], f"[{name}] {inner[1]}"
        case {"type": "item.started", "item": {"type": "subagent", "name": name, "task": task}}:
            return "delegate", f"[{name}] {_first_line(task)}"
        case {"type": "git.used", "action": action, "target": target, "details": details}:
            return "git", "; ".join((f"{action} {target}", *details))
        case {"type": "credential.used", "name": name, "method": method, "host": host, "path": path}:
            return "secret", f"{name} in {method} {host}{path}"
        case {"type": "host.reached", "host": host, "port": port}:
            return "host", f"{host}:{port}"
        case {"type": "files.changed", "paths": paths, "by": by}:
            unseen = f"not shown by git status: {listed(record['unseen'])}" if record.get("unseen") else ""
            causes = (
                f"`{_first_line(text)[:60]}` changed {listed(names)}"
                for text, names in record.get("commands", ())
            )
            parts = [", ".join(paths), unseen, *(causes if len(record.get("commands", ())) > 1 else ())]
            return "changed" if by == "turn" else by, "; ".join(filter(None, parts))
        case {"type": "item.started", "item": {"type": "command_execution", "command": command}}:
            return "command", command
        case {"type": "item.completed", "item": item}:
            return _item(item)
        case {"type": "turn.completed", "usage": usage}:
            return "done", spent(usage)
        case {"type": "turn.failed", "error": error}:
            return "failed", error["message"]
    return None


def _item(item: Json) -> tuple[str, str] | None:
    match item:
        case {"type": "command_execution", "status": "in_progress"}:
            return "running", "left in the background"
        case {"type": "command_execution", "status": "completed" | "failed"}:
            return "exit", f"{item['exit_code']} after {item['duration_ms']:,} ms"
        case {"type": "file_change", "status": "completed", "changes": changes}:
            return "patch", ", ".join(f"{change['kind']} {change['path']}" for change in changes)
        case {"type": "file_change", "status": status, "error": error}:
            return "patch", f"{status}: {_first_line(error)}"
        case {"type": "mcp_tool_call", "server": server, "tool": tool, "status": status}:
            return "mcp", f"{server} {tool}: {status}"
        case {"type": "subagent", "name": name, "status": status, "answer": answer}:
            return "delegate", f"[{name}] {status}: {_first_line(answer)}"
        case {"type": "function_call", "name": name, "status": status}:
            return "function", f"{name}: {status}"
        case {"type": "web_search", "query": query}:
            return "search", query
        case {"type": "todo_list", "items": todos}:
            return "plan", "; ".join(
                f"[{'x' if todo['completed'] else ' '}] {todo['text']}" for todo in todos
            )
    return None


def _first_line(text: str) -> str:
    first, _, rest = text.strip().partition("\n")
    return first + " …" * bool(rest)


def spent(usage: Json) -> str:
    cached = usage["cached_input_tokens"] / max(usage["input_tokens"], 1)
    tokens = f"{usage['input_tokens']:,} tokens in ({cached:.0%} cached), {usage['output_tokens']:,} out"
    return f"{tokens}, {dollars(usage['cost'])}" if usage.get("cost") else tokens
