"""What the sandbox blocked, by which rule, and the smallest grant that lifts it."""

import os
from typing import Literal

from policies import grants
from policies.permissions import Permissions, PolicyError
from sandbox.git.worktrees import top_to_grant
from sandbox.values import Denial

_SENTENCES = {
    "read": "The sandbox blocked reading {target} ({rule}).",
    "write": "The sandbox blocked writing {target} ({rule}).",
    "host": "The sandbox blocked a connection to {target} ({rule}).",
    "port": "The sandbox blocked a connection to port {target} on the host ({rule}).",
    "socket": "The sandbox blocked a connection to {target} ({rule}).",
    "share": "The sandbox blocked the use of {target} ({rule}).",
    "git": "The sandbox blocked {target} ({rule}).",
    "limit": "The sandbox's {target} limit was reached ({rule}).",
}


def path_denial(
    kind: Literal["read", "write"], path: str, rule: str, grantable: str, policy: Permissions
) -> Denial:
    """With the grant of `grantable`, unless `path` is a new name that the policy would block even then."""
    if kind == "write" and (top := top_to_grant(path, policy)):
        rule, grantable = "git needs the whole of its work tree to be writable", top
    try:
        grant = grants.make_grant(kind, grantable, policy, "/")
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
    sentence += f" To allow it, grant {grants.describe(denial.grant)}"
    if permissions is None:  # which flag does that depends on the mode
        return f"{sentence}."
    flags = grants.flag(denial.grant)
    if permissions.mode == "read-only" and denial.grant.kind == "write":
        opened = permissions._replace(writable=(permissions.workspace,)).blocks_write(denial.target) is None
        flags = "-s workspace-write" if opened else f"-s workspace-write {flags}"
    return f"{sentence} ({flags})."
