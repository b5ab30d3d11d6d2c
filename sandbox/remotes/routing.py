"""The settings that send git to `client`. They are a convenience: without them git has no login at all."""

import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from policies import PolicyError, remotes
from policies.paths import depth
from policies.permissions import Permissions
from sandbox.common import files
from sandbox.git import gitconfig, repository
from sandbox.git.gitconfig import Setting
from sandbox.ipc.interpreter import PYTHON
from sandbox.remotes import Owner

# A shell runs these lines, and Python takes them for a string. A container has a Python of its own.
_START = """#!/bin/sh
''':'
python={python}; [ -x "$python" ] || python=python3
SANDBOX_PROXY_PORT={port} SANDBOX_TOKEN={token} exec "$python" -IS "$0" "$@"
'''
"""


def serve(owner: Owner, *connection: Any) -> None:
    from sandbox.remotes import service  # loads ssl and subprocess

    service.serve(owner, *connection)


def pin(permissions: Permissions) -> Permissions:
    """With the address of each remote that a grant names, and the user's key. Raises PolicyError."""
    if not permissions.network.git:
        return permissions
    from sandbox.remotes.user_git import UserGit

    pinned = UserGit(permissions).pin(permissions.network.git)
    return permissions._replace(network=permissions.network._replace(git=pinned))


def relayed_remotes(workspace: str) -> tuple[str, ...]:
    """The names of the repository's HTTPS and SSH remotes. Asked before each command."""
    return tuple(sorted({name for name, _ in _remotes_of(repository.git_folder_around(workspace))}))


def _remotes_of(folder: str | None) -> list[tuple[str, str]]:
    return _parse(files.read(f"{repository.common_folder(folder)}/config") or b"") if folder else []


@lru_cache(maxsize=4)
def _parse(config: bytes) -> list[tuple[str, str]]:
    urls = (s for s in gitconfig.parse(config)[0] if s.key in ("remote.*.url", "remote.*.pushurl"))
    return [(s.subsection or "", s.value) for s in urls if s.value and remotes.parse_address(s.value)]


def git_settings(
    permissions: Permissions, port: int, token: str, put: Callable[[str, bytes, bool], str | None]
) -> list[tuple[str, str]]:
    """`put` stores a file, which may be a program, where commands find it, and returns its path."""
    stores = [os.path.realpath(f"{permissions.home}/{name}") for name in (".gnupg", ".ssh")]
    has_keys = any(depth(path, stores) for path in permissions.revealed)
    signs = not has_keys and repository.signs(permissions.workspace, permissions.home)
    # Other repositories, such as those that a test suite makes, are not the user's work to sign.
    unsigned = [(key, "false") for key in repository.SIGNING if signs]
    folder = repository.git_folder_around(permissions.workspace)
    granted = sorted({remotes.remote_of(grant) for grant in permissions.network.git if grant.kind != "sign"})
    if not (granted or (folder and (signs or permissions.remotes))):
        return unsigned
    if not (client := put("git-client", _client(port, token), True)):
        return unsigned
    routes = [("alias.remote-sandbox", f"!{_quote(client)} remote"), ("protocol.sandbox.allow", "always")]
    routes += [(f"url.sandbox::{address}.insteadOf", address) for address in granted]
    if not folder:
        return unsigned + routes
    own = [Setting("remote", name, "vcs", "sandbox") for name in permissions.remotes]
    urls = [url for _, url in _remotes_of(folder)]
    for address in (address for address in granted if any(url.startswith(address) for url in urls)):
        # Programs read `git remote get-url`, so here the address is not rewritten.
        own.append(Setting("url", address, "insteadOf", address))
    if not has_keys:
        own += (Setting("gpg", kind, "program", client) for kind in ("openpgp", "x509", "ssh"))
    if signs:
        own += (Setting(key.partition(".")[0], None, "gpgsign", "true") for key in _signed(permissions))
    if not (path := put("git-settings", gitconfig.render(own), False)):
        return unsigned
    common = "".join(f"\\{c}" if c in "*?[\\" else c for c in repository.common_folder(folder))
    includes = [(f"includeIf.gitdir:{common}{below}.path", path) for below in ("", "/worktrees/*")]
    # Git takes the last value of a setting, but the first rewrite of an address.
    return unsigned + includes + routes


def _signed(permissions: Permissions) -> list[str]:
    from sandbox.remotes.user_git import UserGit

    try:
        user = UserGit(permissions)
        return [key for key in repository.SIGNING if user.is_on(key)]
    except PolicyError:  # the first signature that git asks for then says what is wrong
        return list(repository.SIGNING)


def _client(port: int, token: str) -> bytes:
    with open(os.path.join(os.path.dirname(__file__), "client.py"), "rb") as file:
        return os.fsencode(_START.format(python=_quote(PYTHON), port=port, token=token)) + file.read()


def _quote(word: str) -> str:
    return "'" + word.replace("'", "'\\''") + "'"
