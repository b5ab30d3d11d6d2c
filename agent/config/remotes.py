"""Turns the names in `--allow-remote` and `--allow-push` into addresses, once for a whole thread."""

from collections.abc import Mapping
from typing import Any

from agent.config.ceiling import Ceiling
from policies import Permissions, PolicyError, remotes

_KEYS = {"remote": "allow_remotes", "push": "allow_push"}


def pin_remotes(
    permissions: Permissions, flags: Mapping[str, Any], limit: Ceiling
) -> tuple[Permissions, Mapping[str, Any]]:
    """The thread keeps the flags that are returned, so a name cannot lead elsewhere when it is resumed."""
    if not permissions.network.git:
        return permissions, flags
    from sandbox.remotes.user_git import UserGit  # loads subprocess

    typed = remotes.from_options(flags.get("allow_remotes") or (), flags.get("allow_push") or ())
    for grant in permissions.network.git:
        # A file would apply a name to every repository, also to one that a command has made.
        if grant.kind in _KEYS and grant not in typed and not remotes.parse_address(remotes.remote_of(grant)):
            raise PolicyError(f"In a file, {_KEYS[grant.kind]} takes the address that `git remote -v` shows.")
    user = UserGit(permissions)
    pinned = user.pin(permissions.network.git)
    if refusal := limit.refuses(pinned):
        raise PolicyError(refusal)
    addresses = {key: [g.target for g in user.pin(typed) if g.kind == kind] for kind, key in _KEYS.items()}
    return permissions._replace(network=permissions.network._replace(git=pinned)), {**flags, **addresses}
