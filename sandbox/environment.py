"""The variables of one launcher's commands: the policy's, and those that lead to the sandbox's own things."""

import os
import zlib

from policies.environment import command_environment, git_stand_in
from policies.permissions import Permissions
from sandbox.backend import Launcher
from sandbox.network import NODE_PRELOAD, proxy_environment

# For tools that take no notice of TMPDIR, and do not start without a folder for sockets, locks or history.
_RUNTIME_FOLDERS = {
    "XDG_RUNTIME_DIR": "",
    "TMUX_TMPDIR": "",
    "JUPYTER_RUNTIME_DIR": "/.jupyter",
    "IPYTHONDIR": "/.ipython",
}


def environment(
    permissions: Permissions, launcher: Launcher, proxy_port: int, ignore_rules: bytes
) -> dict[str, str]:
    variables = command_environment(permissions, os.environ)
    if permissions.mode == "danger-full-access":
        return variables
    variables |= {name: launcher.temp for name in ("TMP", "TEMP") if name in variables}
    for name, folder in _RUNTIME_FOLDERS.items():
        if name not in variables or permissions.blocks_write(os.path.realpath(variables[name])):
            variables[name] = launcher.temp + folder
    variables |= {"TMPDIR": launcher.temp} | launcher.environment
    variables |= proxy_environment(proxy_port, variables, _node_preload(permissions, launcher))
    if (settings := git_stand_in(permissions, os.environ)) is not None:
        variables["GIT_CONFIG_GLOBAL"] = _put(launcher, "gitconfig", settings) or os.devnull
    if ignore_rules and (path := _put(launcher, "gitignore", ignore_rules)):
        count = variables.get("GIT_CONFIG_COUNT", "")
        number = int(count) if count.isdecimal() else 0
        variables[f"GIT_CONFIG_KEY_{number}"] = "core.excludesFile"
        variables[f"GIT_CONFIG_VALUE_{number}"] = path
        variables["GIT_CONFIG_COUNT"] = str(number + 1)
    return variables


def _node_preload(permissions: Permissions, launcher: Launcher) -> str | None:
    path = os.path.realpath(NODE_PRELOAD)
    if launcher.sees_package and not permissions.blocks_read(path):
        return path
    with open(path, "rb") as file:
        return _put(launcher, "proxy.cjs", file.read())


def _put(launcher: Launcher, name: str, data: bytes) -> str | None:
    """A file in the private temp folder. It is a convenience, so a full folder is no error."""
    path = f"{launcher.temp}/.sandbox/{zlib.crc32(data):08x}-{name}"
    try:
        launcher.ask("write", [(path, data, None, None)])
    except FileExistsError:
        pass
    except OSError:
        return None
    return path
