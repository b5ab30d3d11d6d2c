"""A project's `.mcp.json`, as other agents write it. Its servers start only once that content is trusted."""

import json
import os
import re
from typing import Any

from agent.config import files, schema, trust
from agent.config.layers import Merged
from policies import PolicyError
from policies.environment import is_secret

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_ENTRY = schema.table(
    {
        **{key: schema.MCP_SERVER[key] for key in ("command", "args", "env", "cwd")},
        "url": schema.line,
        "headers": schema.named(schema.line),
        "type": schema.line,
    }
)
_USED = ("command", "args", "env", "cwd", "url", "headers", "type")


def add_servers(merged: Merged, home: str, project: str) -> None:
    """The file gives no grant. A table of the same name in config.toml adds those, or replaces the server.

    It was written for another program, so a fault in it is a warning.
    """
    path, tables = files.mcp_file(project), dict(merged.values.get("mcp_servers", {}))
    try:
        content = files.read_project(project, home, path)
        entries = _entries(content, path) if content is not None else {}
    except PolicyError as error:
        merged.warnings.append(str(error))
        return
    offered = [name for name in entries if not tables.get(name, {}).keys() & {"command", "url"}]
    offered = [name for name in offered if tables.get(name, {}).get("enabled", True)]
    if not offered or content is None:
        return
    if not (trusted := trust.is_trusted(home, path, content)):
        merged.warnings.append(
            f"{path} offers MCP servers: {', '.join(offered):.200}. To use them, run `agent trust`."
        )
    for name in offered:
        own = tables.pop(name, {})
        try:
            if trusted:
                tables[name] = _table(entries[name], name) | own
        except PolicyError as error:
            merged.warnings.append(f"{path}: {name:.100} is left out: {error}")
    merged.values["mcp_servers"] = tables
    merged.sources["mcp_servers"] = ", ".join(filter(None, [merged.sources.get("mcp_servers"), ".mcp.json"]))


def _entries(content: bytes, path: str) -> dict[str, Any]:
    try:
        document = json.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"{path} is not valid JSON, so it is not used: {error}") from None
    if not isinstance(entries := isinstance(document, dict) and document.get("mcpServers"), dict):
        raise PolicyError(f'{path} has no "mcpServers" object, so it is not used.')
    return entries


def _table(entry: Any, name: str) -> dict[str, Any]:
    """In the keys of `[mcp_servers.NAME]`. A secret is passed by its variable's name, never by value."""
    if not isinstance(entry, dict) or ("command" in entry) == ("url" in entry):
        raise PolicyError("it needs either a command or a url.")
    given = _ENTRY({key: entry[key] for key in _USED if key in entry}, name)
    if given.get("type") in ("sse", "ws"):
        raise PolicyError("only stdio and streamable HTTP are spoken.")
    table: dict[str, Any] = {key: _expand(given[key]) for key in ("command", "cwd", "url") if key in given}
    if "args" in given:
        table["args"] = [_expand(word) for word in given["args"]]
    for key, value in given.get("env", {}).items():
        if value == f"${{{key}}}":
            table.setdefault("env_vars", []).append(key)
        else:
            table.setdefault("env", {})[key] = _expand(value)
    for key, value in given.get("headers", {}).items():
        if key.lower() == "authorization" and (found := re.fullmatch(r"Bearer \$\{(\w+)\}", value)):
            table["bearer_token_env_var"] = found[1]
        elif found := re.fullmatch(r"\$\{(\w+)\}", value):
            table.setdefault("env_http_headers", {})[key] = found[1]
        else:
            table.setdefault("http_headers", {})[key] = _expand(value)
    checked: dict[str, Any] = schema.table(schema.MCP_SERVER)(table, name)
    return checked


def _expand(text: str) -> str:
    def value_of(match: re.Match[str]) -> str:
        name, default = match.groups()
        if (value := os.environ.get(name) or default) is None:
            raise PolicyError(f"the variable {name} is not set.")
        if os.environ.get(name) and is_secret(name, value):
            raise PolicyError(f"it would copy the secret {name}. Define the server in your config.toml.")
        return value

    return _VARIABLE.sub(value_of, text)
