"""The variables that a command starts with."""

from collections.abc import Mapping

from policies import detection
from policies.permissions import Environment, Permissions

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
_MIN_KEY = 12  # a shorter value is a placeholder, and may be anything else's value too


def command_environment(permissions: Permissions, environ: Mapping[str, str]) -> dict[str, str]:
    """Inherit, drop secrets and exclusions, set, narrow to `include_only`, add what is passed by name."""
    policy = permissions.environment
    closed = (*policy.provider_keys, *(credential.env for credential in permissions.network.credentials))
    keys = [key for name in closed if len(key := environ.get(name, "")) >= _MIN_KEY]
    confined = permissions.confined
    result = {}
    for name, value in environ.items():
        if not _inherits(policy, name):
            continue
        shown = _shown(name, value) if confined else value
        if shown is not None and not any(key in shown for key in keys):
            result[name] = shown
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


def is_secret(name: str, value: str) -> bool:
    """Whether the variable is withheld or masked."""
    return name in AGENT_SOCKETS or bool(_secrets_in(name, value))


def secret_names(permissions: Permissions, environ: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The variables that commands would have had, were they not secret: those withheld, and those masked."""
    policy, given = permissions.environment, command_environment(permissions, environ)
    told = {*policy.provider_keys, *dict(policy.set), *(held.env for held in permissions.network.credentials)}
    names = [
        name
        for name in sorted(environ.keys() - AGENT_SOCKETS - told)
        if given.get(name) != environ[name] and _inherits(policy, name) and is_secret(name, environ[name])
    ]
    return [name for name in names if name not in given], [name for name in names if name in given]


def _inherits(policy: Environment, name: str) -> bool:
    inherited = policy.inherit == "all" or (policy.inherit == "core" and name in _CORE)
    return inherited and name not in policy.provider_keys and not _matches(name, policy.exclude)


def _secrets_in(name: str, value: str) -> list[str]:
    if name.startswith("GIT_CONFIG_KEY_"):
        name = ""  # its value is a setting's name
    if name.startswith("OP_SESSION_") or name == "BW_SESSION" or detection.is_secret(name, value):
        return [value]
    if (
        not any(mark in value for mark in ":= ")
        or _is_search_path(name)
        or not detection.may_hold_secret(value)
    ):
        return []
    from policies import masking

    return [value[start:end] for start, end, _ in masking.inside(value)]


def _is_search_path(name: str) -> bool:
    return name.endswith("PATH") or name == "LS_COLORS"


def _shown(name: str, value: str) -> str | None:
    """None if it is withheld. An address stays, masked: without it a tool would turn to its default one."""
    if name in AGENT_SOCKETS or (secrets := _secrets_in(name, value)) == [value]:
        return None
    if not secrets:
        return value
    from policies import masking

    is_address = any(masking.logins(value))
    return masking.replace(value, masking.inside(value), name) if is_address else None


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    if not patterns:
        return False
    from fnmatch import fnmatchcase

    return any(fnmatchcase(name.upper(), pattern.upper()) for pattern in patterns)
