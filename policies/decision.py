"""Run, ask or refuse, and why. A decision to run skips a question, never the sandbox."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from policies import readonly, risky, shell
from policies.grants import describe, needed
from policies.permissions import ApprovalPolicy, Grant, Permissions
from policies.rules import Rule, RuleIndex, index
from policies.shell import Command, Script

# Set beside a command that a rule allows, one of these could make it another command.
_REDIRECTING = ("PATH", "LD_", "DYLD_", "BASH", "ENV", "IFS", "SHELL", "PS4", "GIT_", "HOME", "XDG_")
_SHOWN = 120


class Decision(NamedTuple):
    decision: Literal["run", "ask", "refuse"]
    reason: str
    read_only: bool = False  # it provably changes nothing


def decide(
    command: str | Sequence[str],
    permissions: Permissions,
    approval_policy: ApprovalPolicy,
    rules: Sequence[Rule] = (),
    *,
    cwd: str,
    grants: Iterable[Grant] = (),
    unsandboxed: bool = False,
) -> Decision:
    """`command` is a bash script, or a program and its arguments. The strictest finding wins."""
    try:
        script = shell.parse(command, cwd)
    except shell.TooComplex as error:
        return Decision("refuse", f"{error}; split it up, or save it in a file and run that")
    commands, known = list(dict.fromkeys(script.commands)), index(rules)
    denial, questions = _apply_rules(script, commands, known)
    if denial:
        return Decision("refuse", denial)
    confined = permissions.mode != "danger-full-access"
    if confined and unsandboxed:
        questions.insert(0, "it asks to run outside the sandbox")
    elif wanted := _wanted(grants, permissions):
        questions.insert(0, wanted)
    if confined or approval_policy != "never":
        found = (
            f"`{_show(c)}` {why}" for c, why in risky.find(commands, permissions) if not known.allows(c.words)
        )
        questions += filter(None, [next(found, None)])
        if not confined and not script.understood:
            questions.append("the script cannot be fully parsed, and no sandbox confines it")
    programs = readonly.Programs(permissions)
    read_only = not any(_unproven(script, commands, programs, None))
    if approval_policy == "untrusted" and not read_only and not questions:
        questions += filter(None, [next(_unproven(script, commands, programs, known), None)])
    if questions:
        return _question("; ".join(questions), approval_policy)
    if read_only:
        return Decision("run", "it only reads", read_only=True)
    if approval_policy == "untrusted":
        return Decision("run", "a rule allows it")
    return Decision("run", "the sandbox confines it" if confined else "full access is on")


def _apply_rules(
    script: Script, commands: Sequence[Command], rules: RuleIndex
) -> tuple[str | None, list[str]]:
    """Why a rule refuses the script, or else why one asks."""
    question = doubt = None
    for words in dict.fromkeys(command.words for command in commands):
        # Once there is a question, only a certain refusal changes the answer.
        for rule, match in rules.resembling(words, certain=bool(question or doubt)):
            what = f"the {rule.decision} rule `{rule}`" + (f" ({rule.reason})" if rule.reason else "")
            shown = _show(Command(words, None, 0))
            if match == "maybe":
                doubt = doubt or f"`{shown}` is not fully known before it runs, and could match {what}"
            elif rule.decision == "deny":
                return f"`{shown}` matches {what}", []
            else:
                question = question or f"`{shown}` matches {what}"
    if rules.strict and not script.understood:
        doubt = doubt or "the script cannot be fully parsed, and could match a rule; write it more plainly"
    return None, list(filter(None, [question or doubt]))


def _unproven(
    script: Script, commands: Sequence[Command], programs: readonly.Programs, rules: RuleIndex | None
) -> Iterator[str]:
    """What is not provably read-only, nor allowed by one of `rules`."""
    if not script.understood:
        yield "the script cannot be fully parsed"
    odd = sorted(name for name in script.assigned if not readonly.is_harmless_variable(name))
    redirected = any(name.startswith(_REDIRECTING) for name in odd)
    for command in commands:
        if command.role == "wrapped" or (rules and not redirected and rules.allows(command.words)):
            continue
        wrapper = command.role == "wrapper"
        if not (wrapper or readonly.is_read_only(command)):
            yield f"`{_show(command)}` is not known to be read-only"
        elif not programs.is_genuine(command):
            yield f"`{command.words[0].text[:_SHOWN]}` is not the system's own program"
        elif odd and (redirected or not wrapper):
            yield f"it sets {odd[0][:_SHOWN]}, which can change what a program does"
    if not script.plain:
        yield "the script writes a file, or does more than run plain commands"


def _show(command: Command) -> str:
    text = " ".join(word.text[:_SHOWN] for word in command.words[:_SHOWN])
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."


def _wanted(grants: Iterable[Grant], permissions: Permissions) -> str | None:
    doors = [describe(grant) for grant in grants if needed(grant, permissions)]
    return f"it asks to {', '.join(doors)}" if doors else None


def _question(reason: str, approval_policy: ApprovalPolicy) -> Decision:
    if approval_policy == "never":
        return Decision("refuse", f"{reason}; that needs approval, and the approval policy is `never`")
    return Decision("ask", reason)


def decide_grants(
    grants: Iterable[Grant], permissions: Permissions, approval_policy: ApprovalPolicy
) -> Decision:
    wanted = _wanted(grants, permissions)
    return _question(wanted, approval_policy) if wanted else Decision("run", "that is allowed already")


def decide_patch(paths: Iterable[str], permissions: Permissions, approval_policy: ApprovalPolicy) -> Decision:
    """`paths` are resolved: all that the patch adds, changes, moves or deletes."""
    blocked = [f"{path} is {rule}" for path in paths if (rule := permissions.blocks_write(path))]
    if blocked:
        more = f", and {len(blocked) - 3} more paths are blocked" if len(blocked) > 3 else ""
        return _question(", ".join(blocked[:3]) + more, approval_policy)
    if approval_policy == "untrusted":
        return Decision("ask", "it changes files")
    return Decision("run", "it stays within the writable folders")


def decide_tool(
    name: str, read_only: bool, permissions: Permissions, approval_policy: ApprovalPolicy
) -> Decision:
    """For an MCP tool, whose effects our sandbox may not contain."""
    if read_only:
        return Decision("run", "the tool needs no approval", read_only=True)
    if permissions.mode == "danger-full-access" and approval_policy == "never":
        return Decision("run", "full access is on")
    return _question(f"{name} may have side effects", approval_policy)
