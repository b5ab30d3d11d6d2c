"""Run, ask or refuse, and why. A decision to run skips a question, never the sandbox."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from policies.grants import describe, needed
from policies.permissions import ApprovalPolicy, Grant, Permissions

if TYPE_CHECKING:
    from policies.commands.rules import Rule

ONLY_READS = "it only reads"


class Decision(NamedTuple):
    decision: Literal["run", "ask", "refuse"]
    reason: str
    read_only: bool = False  # it provably changes nothing


def decide(
    command: str | Sequence[str],
    permissions: Permissions,
    approval_policy: ApprovalPolicy,
    rules: "Sequence[Rule]" = (),
    *,
    cwd: str,
    grants: Iterable[Grant] = (),
    unsandboxed: bool = False,
) -> Decision:
    """`command` is a bash script, or a program and its arguments. The strictest finding wins."""
    from policies.commands import readonly, risky, shell
    from policies.commands.findings import apply_rules, show, unproven
    from policies.commands.rules import index

    try:
        script = shell.parse(command, cwd)
    except shell.TooComplex as error:
        return Decision("refuse", f"{error}; split it up, or save it in a file and run that")
    commands, known = list(dict.fromkeys(script.commands)), index(rules)
    denial, questions = apply_rules(script, commands, known)
    if denial:
        return Decision("refuse", denial)
    confined = permissions.confined
    if confined and unsandboxed:
        questions.insert(0, "it asks to run outside the sandbox")
    elif wanted := _wanted(grants, permissions):
        questions.insert(0, wanted)
    if confined or approval_policy != "never":
        asks = approval_policy != "never"
        unguarded = [c for c in commands if not risky.is_guarded_push(c, permissions, asks)]
        found = (
            f"`{show(c)}` {why}" for c, why in risky.find(unguarded, permissions) if not known.allows(c.words)
        )
        questions += filter(None, [next(found, None)])
        if not confined and not script.understood:
            questions.append("the script cannot be fully parsed, and no sandbox confines it")
    programs = readonly.Programs(permissions)
    read_only = not any(unproven(script, commands, programs, None))
    if approval_policy == "untrusted" and not read_only and not questions:
        questions += filter(None, [next(unproven(script, commands, programs, known), None)])
    if questions:
        asked = _question("; ".join(questions), approval_policy)
        if asked.decision == "refuse" and any(risky.needs_push_grant(c, permissions) for c in commands):
            return asked._replace(reason=f"{asked.reason}; the user can pass --allow-push REMOTE[:BRANCH]")
        return asked
    if read_only:
        return Decision("run", ONLY_READS, read_only=True)
    if approval_policy == "untrusted":
        return Decision("run", "a rule allows it")
    return Decision("run", "the sandbox confines it" if confined else "full access is on")


def _wanted(grants: Iterable[Grant], permissions: Permissions) -> str | None:
    closed = [describe(grant) for grant in grants if needed(grant, permissions)]
    return f"it asks to {', '.join(closed)}" if closed else None


def _question(reason: str, approval_policy: ApprovalPolicy) -> Decision:
    if approval_policy == "never":
        return Decision("refuse", f"{reason}; that needs approval, and the approval policy is `never`")
    return Decision("ask", reason)


def decide_grants(
    grants: Iterable[Grant], permissions: Permissions, approval_policy: ApprovalPolicy
) -> Decision:
    wanted = _wanted(grants, permissions)
    return _question(wanted, approval_policy) if wanted else Decision("run", "that is allowed already")


def decide_patch(rules: Mapping[str, str], approval_policy: ApprovalPolicy) -> Decision:
    """`rules` has each path that the patch may not change unasked, with the rule that says so."""
    blocked = [f"{path} is {rule}" for path, rule in rules.items()]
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
    if not permissions.confined and approval_policy == "never":
        return Decision("run", "full access is on")
    return _question(f"{name} may have side effects", approval_policy)
