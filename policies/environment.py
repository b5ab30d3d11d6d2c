"""The variables that a command starts with."""

import os
from collections.abc import Iterator, Mapping

from policies.permissions import Permissions
from policies.secrets import holds_credential, is_secret_name, is_secret_value, read_settings

# Each leads to a program on the host that signs, types or runs things for whoever connects.
AGENT_SOCKETS = frozenset(
    {
        *("SSH_AUTH_SOCK", "SSH_AGENT_PID", "SSH_ASKPASS", "GPG_AGENT_INFO", "GNOME_KEYRING_CONTROL"),
        *("GIT_ASKPASS", "SUDO_ASKPASS", "DBUS_SESSION_BUS_ADDRESS", "DOCKER_HOST", "CONTAINER_HOST"),
        *("TMUX", "STY", "NVIM", "KITTY_LISTEN_ON", "VSCODE_IPC_HOOK_CLI", "VSCODE_GIT_IPC_HANDLE"),
        *("XAUTHORITY", "KRB5CCNAME", "BW_SESSION"),
    }
)

# Nobody is there to page, edit or type a password.
UNATTENDED = {
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "GH_PAGER": "cat",
    "MANPAGER": "cat",
    "EDITOR": "true",
    "VISUAL": "true",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "npm_config_update_notifier": "false",  # its look-up would be a denial, or a question, in offline work
}

_CORE = frozenset({"HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER"})
# What a commit needs of git's settings. Other sections are where tokens are kept.
_GIT_SECTIONS = frozenset({"user", "author", "committer", "init", "core", "safe", "pull", "merge", "rebase"})
_MIN_KEY = 12  # a shorter value is a placeholder, and may be anything else's value too


def command_environment(permissions: Permissions, environ: Mapping[str, str]) -> dict[str, str]:
    """Inherit, drop secrets and exclusions, set, narrow to `include_only`, add what is passed by name."""
    policy = permissions.environment
    keys = [key for name in policy.provider_keys if len(key := environ.get(name, "")) >= _MIN_KEY]
    confined = permissions.mode != "danger-full-access"
    result = {}
    for name, value in environ.items():
        inherited = policy.inherit == "all" or (policy.inherit == "core" and name in _CORE)
        if not inherited or name in policy.provider_keys or _matches(name, policy.exclude):
            continue
        if not any(key in value for key in keys) and not (confined and is_secret(name, value)):
            result[name] = value
        elif name.startswith(("GIT_CONFIG_KEY_", "GIT_CONFIG_VALUE_")):
            # git refuses to run if one of its counted settings is missing.
            result[name] = "agent.removed" if "_KEY_" in name else ""
    if permissions.mode == "read-only":
        result["GIT_OPTIONAL_LOCKS"] = "0"  # or `git status` tries to refresh the index, and is denied
    result |= UNATTENDED | dict(policy.set)
    if policy.include_only:
        wanted = (*policy.include_only, *UNATTENDED)
        result = {name: value for name, value in result.items() if _matches(name, wanted)}
    return result | {name: environ[name] for name in policy.keep if name in environ}


def git_stand_in(permissions: Permissions, environ: Mapping[str, str]) -> bytes | None:
    """Where the user's git settings are hidden, git would not start: the content for a GIT_CONFIG_GLOBAL."""
    folder = environ.get("XDG_CONFIG_HOME") or os.path.join(permissions.home, ".config")
    paths = [os.path.join(folder, "git/config"), os.path.join(permissions.home, ".gitconfig")]
    paths = [environ["GIT_CONFIG_GLOBAL"]] if "GIT_CONFIG_GLOBAL" in environ else paths
    paths = [os.path.realpath(path) for path in paths if os.path.isfile(path)]
    if not any(map(permissions.blocks_read, paths)):
        return None
    return "".join(line for path in paths for line in _harmless_lines(read_settings(path))).encode()


def _harmless_lines(settings: str) -> Iterator[str]:
    wanted = False
    for line in settings.replace("\r\n", "\n").replace("\\\n", "").split("\n"):
        line = line.strip()
        if line.startswith("["):
            wanted = line[1:].partition("]")[0].lower() in _GIT_SECTIONS
        if wanted and line[:1] not in ("", "#", ";") and not holds_credential(line):
            yield f"{line}\n"


def is_secret(name: str, value: str) -> bool:
    if name in AGENT_SOCKETS or name.startswith("OP_SESSION_") or is_secret_value(value):
        return True
    return is_secret_name(name) and not name.startswith("GIT_CONFIG_KEY_")


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    if not patterns:
        return False
    from fnmatch import fnmatchcase

    return any(fnmatchcase(name.upper(), pattern.upper()) for pattern in patterns)
