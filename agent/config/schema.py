"""Every key of config.toml, and what it may hold."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_args

from agent.config.hooks import Hook, HookEvent
from policies import ApprovalPolicy, Credential, PolicyError, hosts
from policies.errors import suggest
from policies.modes import MODES, check_variable, parse_size
from policies.protections import PROTECTIONS
from policies.services import SHARES

# Takes a value and its dotted key; returns the value in normal form, or raises PolicyError.
Check = Callable[[Any, str], Any]

APPROVAL_POLICIES: tuple[ApprovalPolicy, ...] = get_args(ApprovalPolicy)
BACKENDS = ("auto", "linux", "landlock", "seatbelt", "docker")
WEB_SEARCH = ("disabled", "cached", "indexed", "live")
_KINDS = {
    str: "a string",
    bool: "true or false",
    int: "a number",
    float: "a number",
    list: "a list",
    dict: "a table",
}


def _expect(holds: bool, value: object, key: str, wanted: str) -> None:
    if not holds:
        # A string is not repeated: it may be a credential in the wrong place.
        found = repr(value) if isinstance(value, int | float) else _KINDS.get(type(value), "a date")
        raise PolicyError(f"{key} must be {wanted}, not {found.lower()}.")


def text(value: Any, key: str) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    _expect(isinstance(value, str), value, key, "a string in quotes")
    if "\0" in value:
        raise PolicyError(f"{key} holds a NUL character. Remove it.")
    return str(value)


def line(value: Any, key: str) -> str:
    value = text(value, key)
    if not value or value != value.strip() or "\n" in value or "\r" in value:
        raise PolicyError(f"{key} must be one line of text, not empty and with no space around it.")
    return str(value)


def switch(value: Any, key: str) -> bool:
    _expect(isinstance(value, bool), value, key, "true or false")
    return bool(value)


def whole(least: int) -> Check:
    def check(value: Any, key: str) -> int:
        _expect(
            type(value) is int and least <= value < 1 << 53, value, key, f"a whole number from {least} up"
        )
        return int(value)

    return check


def seconds(value: Any, key: str) -> Any:
    _expect(type(value) in (int, float) and 0 < value <= 1e6, value, key, "between 0 and 1,000,000 seconds")
    return value


def choice(choices: Iterable[str]) -> Check:
    def check(value: Any, key: str) -> str:
        if text(value, key) not in choices:
            raise PolicyError(f"{key} cannot be {value!r}. {suggest(value, choices)}")
        return str(value)

    return check


def parsed(parse: Callable[[Any], Any], first: Check = lambda value, key: value) -> Check:
    def check(value: Any, key: str) -> Any:
        value = first(value, key)
        try:
            return parse(value)
        except PolicyError as error:
            raise PolicyError(f"{key}: {error}") from None

    return check


def many(item: Check) -> Check:
    def check(value: Any, key: str) -> list[Any]:
        _expect(isinstance(value, list | tuple), value, key, "a list in [brackets]")
        return [item(entry, f"{key}[{index}]") for index, entry in enumerate(value)]

    return check


def named(item: Check, name: Check = line) -> Check:
    """A table whose keys the user chooses."""

    def check(value: Any, key: str) -> dict[str, Any]:
        _expect(isinstance(value, Mapping), value, key, "a table")
        return {name(k, f"a name in {key}"): item(entry, f"{key}.{k}") for k, entry in value.items()}

    return check


def table(keys: Mapping[str, Check]) -> Check:
    def check(value: Any, key: str) -> dict[str, Any]:
        _expect(isinstance(value, Mapping), value, key, "a table")
        prefix = f"{key}." if key else ""
        if unknown := [name for name in value if name not in keys]:
            moved = "Move it above the first [table]."
            hints = {name: moved if key and name in KEYS else suggest(name, keys) for name in unknown[:10]}
            raise PolicyError("\n".join(f"unknown key {prefix + name!r}. {hints[name]}" for name in hints))
        return {name: keys[name](entry, prefix + name) for name, entry in value.items()}

    return check


def url(value: Any, key: str) -> str:
    scheme, _, rest = line(value, key).partition("://")
    if scheme.lower() not in ("http", "https") or rest[:1] in ("", "/") or " " in rest:
        raise PolicyError(f"{key} must be a URL, such as https://example.com/v1.")
    return str(value)


def file_name(value: Any, key: str) -> str:
    if "/" in line(value, key) or value in (".", ".."):
        raise PolicyError(f"{key} must be a file's name, with no folder.")
    return str(value)


def unchecked(value: Any, key: str) -> Any:
    return value


def dollars(value: Any, key: str) -> float:
    _expect(type(value) in (int, float) and 0 <= value <= 1e6, value, key, "a number of dollars")
    return float(value)


def _price(value: Any, key: str) -> Any:
    found = table(dict.fromkeys(("input", "output", "cached_input", "cache_write"), dollars))(value, key)
    if not {"input", "output"} <= found.keys():
        raise PolicyError(f"{key} needs both input and output, in dollars for a million tokens.")
    return found


def command_words(value: Any, key: str) -> Any:
    if not (words := many(line)(value, key)):
        raise PolicyError(f'{key} must name a program, as in ["gcloud", "auth", "print-access-token"].')
    return words


def _json(value: Any, key: str) -> Any:
    if isinstance(value, Mapping | list):
        return (many if isinstance(value, list) else named)(_json)(value, key)
    _expect(isinstance(value, str | int | float), value, key, "a value that JSON has")
    return value


variable = parsed(check_variable, line)
host_patterns = many(parsed(hosts.parse_pattern, line))
ports = many(parsed(hosts.parse_port))
size = parsed(parse_size)

CREDENTIAL = {
    "env": variable,
    "file": line,
    "command": many(text),
    "hosts": many(line),
    "header": line,
    "allow": many(line),
}


def credentials(value: Any, key: str) -> dict[str, Credential]:
    """By name, from tables or from a list of NAME=HOST."""
    from policies.credentials import from_grant, normalize

    if isinstance(value, list | tuple):
        return {each.name: each for each in many(parsed(from_grant, line))(value, key)}
    found = {}
    for name, fields in named(table(CREDENTIAL))(value, key).items():
        if fields.get("allow") == []:
            raise PolicyError(f"{key}.{name}: allow is empty. Give a rule, or leave it out to allow all.")
        if not fields.get("file", "/").startswith(("/", "~")):
            raise PolicyError(f"{key}.{name}: file must be a full path.")
        found[name] = normalize(Credential(name, **{"hosts": ()} | fields), "/")
    return found


def preset(value: Any, key: str) -> str:
    from policies.tables.presets import PRESETS

    return str(choice(PRESETS)(value, key))


PROVIDER = {
    "name": line,
    "base_url": url,
    "env_key": variable,
    "dialect": line,
    "edit_tool": choice(("patch", "replace")),
    "wire_api": choice(("responses", "chat", "messages")),
    "token_command": command_words,
    "extra_body": named(_json),
    "price": _price,
    "http_headers": named(line),
    "env_http_headers": named(variable),
    "query_params": named(text),
    "request_max_retries": whole(0),
    "stream_max_retries": whole(0),
    "stream_idle_timeout_ms": whole(1),
}

# What opens a sandbox: the thread's, or an MCP server's own.
SANDBOX_KEYS = {
    "sandbox_mode": choice(MODES),
    "add_dirs": many(line),
    "allow_read": many(line),
    "allow_hosts": host_patterns,
    "allow_ports": ports,
    "allow_network": switch,
    "allow_presets": many(preset),
    "credentials": credentials,
}

MCP_SERVER = SANDBOX_KEYS | {
    "command": line,
    "args": many(text),
    "env": named(text, variable),
    "env_vars": many(variable),
    "cwd": line,
    "url": url,
    "bearer_token_env_var": variable,
    "http_headers": named(line),
    "env_http_headers": named(variable),
    "enabled": switch,
    "required": switch,
    "startup_timeout_sec": seconds,
    "tool_timeout_sec": seconds,
    "enabled_tools": many(line),
    "disabled_tools": many(line),
    "default_tools_approval_mode": choice(("auto", "prompt", "writes", "approve")),
}


def hook(value: Any, key: str) -> Hook:
    given = table({"on": choice(get_args(HookEvent)), "command": text, "timeout_sec": seconds})(value, key)
    if not (given.get("on") and given.get("command", "").strip()):
        raise PolicyError(f"{key} needs `on` and `command`.")
    return Hook(**given)


KEYS: dict[str, Check] = SANDBOX_KEYS | {
    "approval_policy": choice(APPROVAL_POLICIES),
    "plan": switch,
    "backend": choice(BACKENDS),
    "container_image": line,
    "hide": many(line),
    "read": choice(("all", "minimal")),
    "publish": ports,
    "allow_remotes": many(line),
    "allow_push": many(line),
    "allow_signing": switch,
    "forward": many(parsed(hosts.parse_forward, line)),
    "allow_sockets": many(line),
    "share": many(choice(SHARES)),
    "pass_env": many(variable),
    "max_memory": size,
    "undo_max_size": size,
    "max_processes": whole(1),
    "without": many(choice(PROTECTIONS)),
    "rules": unchecked,  # by policies.rules
    "sandbox_workspace_write": table(
        {
            "writable_roots": many(line),
            "network_access": switch,
            "exclude_tmpdir_env_var": switch,  # the temp folder is always private
            "exclude_slash_tmp": switch,
        }
    ),
    "shell_environment_policy": table(
        {
            "inherit": choice(("all", "core", "none")),
            "ignore_default_excludes": switch,
            "exclude": many(line),
            "include_only": many(line),
            "filters": named(choice(("include", "exclude"))),
            "set": named(text, variable),
        }
    ),
    "model": line,
    "model_provider": line,
    "model_providers": named(table(PROVIDER)),
    "base_url": url,
    "oss": switch,
    "model_reasoning_effort": choice(("none", "minimal", "low", "medium", "high", "xhigh", "max")),
    "model_reasoning_summary": choice(("auto", "concise", "detailed", "none")),
    "model_context_window": whole(1),
    "model_auto_compact_token_limit": whole(1),
    "model_instructions_file": line,
    "developer_instructions": text,
    "project_doc_max_bytes": whole(0),
    "project_doc_fallback_filenames": many(file_name),
    "web_search": choice(WEB_SEARCH),
    "mcp_servers": named(table(MCP_SERVER)),
    "hooks": many(hook),
}
USER_KEYS = KEYS | {"profiles": named(table(KEYS))}


def check_layer(values: Mapping[str, Any], where: str, keys: Mapping[str, Check] = KEYS) -> dict[str, Any]:
    """`values` in normal form. An error names `where` they came from, and the key."""
    try:
        checked: dict[str, Any] = table(keys)(values, "")
    except PolicyError as error:
        raise PolicyError(f"{where}: {error}") from None
    for layer in (checked, *checked.get("profiles", {}).values()):
        if "rules" in layer:
            from policies.commands.rules import parse_rules

            layer["rules"] = list(parse_rules(layer["rules"], where))
    return checked
