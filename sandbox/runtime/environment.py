"""The variables of one launcher's commands: the policy's, and those that lead to the sandbox's own things."""

import os
import zlib
from functools import partial

from policies.environment import command_environment
from policies.permissions import Permissions
from sandbox.backends.base import Launcher
from sandbox.git import defaults, repository
from sandbox.ipc.requests import FileChange
from sandbox.kernel.tags import UNTAGGED
from sandbox.launcher.file_access import ANYTHING
from sandbox.network.environment import proxy_environment
from sandbox.network.shared import Callbacks
from sandbox.remotes import routing
from sandbox.secrets import git_rules

# For tools that take no notice of TMPDIR, and do not start without a folder for sockets and locks.
_RUNTIME_FOLDERS = ("XDG_RUNTIME_DIR", "TMUX_TMPDIR")


def environment(
    permissions: Permissions,
    launcher: Launcher,
    proxy_port: int,
    ignore_rules: bytes,
    callbacks: Callbacks,
) -> dict[str, str]:
    variables = command_environment(permissions, os.environ)
    if not permissions.confined:
        return variables
    if launcher.home:
        variables |= launcher.home.variables(variables)
    variables |= {name: launcher.temp for name in ("TMP", "TEMP") if name in variables}
    for name in _RUNTIME_FOLDERS:
        if name not in variables or permissions.blocks_write(os.path.realpath(variables[name])):
            variables[name] = launcher.temp
    variables |= {"TMPDIR": launcher.temp, **launcher.environment}
    if "PATH" in variables:
        variables["SANDBOX_PATH"] = variables["PATH"]  # for the private home's profile
    variables |= proxy_environment(proxy_port, variables, broker=bool(launcher.broker))
    if (keyring := callbacks.keyring) and permissions.network.credentials:
        variables |= keyring().variables(permissions, variables, lambda *file: _put(launcher, *file))
        for key, value in keyring().git_settings(permissions):
            _set_for_git(variables, key, value)
    defaults_for_git = defaults.system_config(permissions, variables)
    if defaults_for_git and (path := _put(launcher, "gitconfig", defaults_for_git)):
        variables["GIT_CONFIG_SYSTEM"] = path
    if ignore_rules and (path := _put(launcher, "gitignore", ignore_rules)):
        _set_for_git(variables, "core.excludesFile", path)
    if (top := repository.top_of(permissions.workspace)) and permissions.blocks_write(top):
        variables["GIT_OPTIONAL_LOCKS"] = "0"  # or `git status` tries to refresh the index, and is denied
    masked = dict(permissions.stand_ins)
    attributes = git_rules.attributes_for(
        masked, permissions.workspace, permissions.home, permissions.writable
    )
    if attributes and (path := _put(launcher, "gitattributes", attributes)):
        variables["STAND_IN_FILTER"] = _put(launcher, "filter", git_rules.FILTER) or ""
        _set_for_git(variables, "core.attributesFile", path)
        for key, value in {"clean": 'sh "$STAND_IN_FILTER" %f', "smudge": "cat", "required": "true"}.items():
            _set_for_git(variables, f"filter.stand-in.{key}", value)
    if token := callbacks.git_token:
        for key, value in routing.git_settings(permissions, proxy_port, token, partial(_put, launcher)):
            _set_for_git(variables, key, value)
    return variables


def _set_for_git(variables: dict[str, str], key: str, value: str) -> None:
    count = variables.get("GIT_CONFIG_COUNT", "")
    number = int(count) if count.isdecimal() else 0
    variables[f"GIT_CONFIG_KEY_{number}"], variables[f"GIT_CONFIG_VALUE_{number}"] = key, value
    variables["GIT_CONFIG_COUNT"] = str(number + 1)


def _put(launcher: Launcher, name: str, data: bytes, program: bool = False) -> str | None:
    """A file in the private temp folder. It is a convenience, so a full folder is no error."""
    path = f"{launcher.temp}/.sandbox/{zlib.crc32(data):08x}-{name}"
    # It may be new, or an earlier launcher's, or changed by a command since. No link is followed.
    for expected in (None, data, ANYTHING):
        changes: list[FileChange] = [(path, data, expected, "/bin/sh" if program else None)]
        try:
            launcher.ask(("write", changes, True, UNTAGGED))
        except OSError:
            continue  # It holds something else, or cannot be written at all.
        return path
    return None
