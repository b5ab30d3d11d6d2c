"""What the sandbox blocked, by which rule, and the smallest grant that lifts it.

The kernel does not say why a call failed. So an error line only nominates a path or a port; it is a denial
if the policy blocks it and the same attempt would have worked outside. This explains, and never enforces.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from policies.permissions import Permissions, PolicyError
from sandbox.values import Denial

MAX_DENIALS = 10  # reported for one command
MAX_LINES = 100  # examined for each wording of an error, from each end of the output
_MAX_LINE = 1024  # bytes on each side of the error
_CONTEXT = 5  # lines: cargo and uv name the path that far above the cause

Cause = Literal["read-only", "forbidden", "busy", "missing", "refused", "unreachable"]

# Without the first letter, which some programs print in lower case.
_WORDINGS: dict[bytes, Cause] = {
    b"ead-only file system": "read-only",
    b"ermission denied": "forbidden",
    b"peration not permitted": "forbidden",
    b"AccessDeniedException": "forbidden",  # Java
    b"esource busy": "busy",  # a protected path is a mount point
    b"o such file or directory": "missing",  # a closed path can look absent
    b"nable to normalize alternate object path": "missing",  # a clone made with --shared or --reference
    b"onnection refused": "refused",
    b"ECONNREFUSED": "refused",
    b"ailed to connect to": "refused",  # curl
    b"etwork is unreachable": "unreachable",
    b"ENETUNREACH": "unreachable",
    b"ailure in name resolution": "unreachable",
    b"ould not resolve host": "unreachable",
    b"EAI_AGAIN": "unreachable",
}


class ErrorLine(NamedTuple):
    cause: Cause
    before: str  # the line, up to the error's wording
    after: str
    above: str  # the lines just before it


_SENTENCES = {
    "read": "The sandbox blocked reading {target} ({rule}).",
    "write": "The sandbox blocked writing {target} ({rule}).",
    "host": "The sandbox blocked a connection to {target} ({rule}).",
    "port": "The sandbox blocked a connection to port {target} on the host ({rule}).",
    "limit": "The sandbox's {target} limit was reached ({rule}).",
}


def path_denial(
    kind: Literal["read", "write"], path: str, rule: str, grantable: str, policy: Permissions
) -> Denial:
    """With the grant of `grantable`, unless `path` is a new name that the policy would block even then."""
    from policies.grants import make_grant
    from sandbox.git.worktrees import top_to_grant

    if kind == "write" and (top := top_to_grant(path, policy)):
        rule, grantable = "git needs the whole of its work tree to be writable", top
    try:
        grant = make_grant(kind, grantable, policy, "/")
        wider = policy.with_grants([grant])
    except (PolicyError, OSError):
        return Denial(kind, path, rule)  # no grant opens it, as with our own home
    if kind == "write" and not os.path.lexists(path) and wider.blocks_write(path, names=False):
        return Denial(kind, path, f"{rule}; it can be granted once the user has created it")
    return Denial(kind, path, rule, grant)


def describe(denial: Denial, permissions: Permissions | None = None) -> str:
    """What was blocked, the rule, and the grant. Paths come from commands: escape this for a terminal."""
    wording = _SENTENCES.get(denial.kind, "The sandbox refused {target} ({rule}).")  # from a stored record
    sentence = wording.format(target=denial.target, rule=denial.rule)
    if denial.grant is None:
        return sentence
    from policies import grants

    sentence += f" To allow it, grant {grants.describe(denial.grant)}"
    if permissions is None:  # which flag does that depends on the mode
        return f"{sentence}."
    flags = grants.flag(denial.grant)
    if permissions.mode == "read-only" and denial.grant.kind == "write":
        opened = permissions._replace(writable=(permissions.workspace,)).blocks_write(denial.target) is None
        flags = "-s workspace-write" if opened else f"-s workspace-write {flags}"
    return f"{sentence} ({flags})."


def explain(
    output: bytes,
    permissions: Permissions,
    cwd: str,
    command: str | Sequence[str],
    temp: str | None = None,
    home: str = "",
) -> list[Denial]:
    """The denials behind a command's error lines, whatever its exit code.

    `temp` and `home` are its private folders, as it sees them.
    """
    if not permissions.confined or not (lines := list(_error_lines(output))):
        return []
    import shlex

    from sandbox.explain import blocked_connections, blocked_paths

    script = command if isinstance(command, str) else shlex.join(command)
    if not isinstance(command, str) and len(command) > 2 and command[1] in ("-c", "-lc"):
        script = command[2]
    found = [
        *blocked_paths.explain(lines, permissions, cwd, script, temp, home),
        *blocked_connections.explain(lines, permissions, script),
    ]
    # One line for each door: a thousand files refused in one folder are one denial.
    first = {denial.grant or denial.target: denial for denial in reversed(found)}
    return [denial for denial in dict.fromkeys(found) if denial in first.values()][:MAX_DENIALS]


def _error_lines(output: bytes) -> Iterator[ErrorLine]:
    places = {at: wording for wording in _WORDINGS for at in _places(output, wording)}
    for at, wording in sorted(places.items()):
        head = os.fsdecode(output[max(0, at - _MAX_LINE) : at]).split("\n")
        tail = output[at + len(wording) : at + _MAX_LINE].partition(b"\n")[0]
        before = head[-1][:-1].removesuffix("Device or ") if wording[:1].islower() else head[-1]
        yield ErrorLine(
            _WORDINGS[wording], before, os.fsdecode(tail).rstrip(), "\n".join(head[-1 - _CONTEXT : -1])
        )


def _places(output: bytes, wording: bytes) -> Iterator[int]:
    start, end = -1, len(output)
    for _ in range(MAX_LINES):
        if (start := output.find(wording, start + 1, end)) < 0:
            return
        yield start
        if (end := output.rfind(wording, start + 1, end)) < 0:
            return
        yield end
