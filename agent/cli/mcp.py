"""`agent mcp`: adds, lists and removes servers in the user's config.toml, keeping its comments."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from agent.cli.flags import PLACE, Shared
from agent.cli.login import browse
from agent.cli.options import Json, shared
from agent.config import Settings, files, schema, store
from agent.text import printable
from policies import Mode, PolicyError
from policies.errors import suggest
from policies.paths import agent_home, resolve_opened
from sandbox.common import threads

app = typer.Typer(help="Add, list and remove MCP servers.", no_args_is_help=True)

Words = list[str] | None
_LOCAL_KEYS = (*schema.SANDBOX_KEYS, "env", "env_vars", "cwd")


def _option(name: str, value: str, help: str) -> Any:
    return typer.Option(name, metavar=value, help=help, show_default=False)


@app.command()
def add(
    name: str,
    command: Annotated[
        Words, typer.Argument(metavar="[-- COMMAND...]", help="Starts a stdio server.")
    ] = None,
    url: Annotated[str | None, _option("--url", "URL", "A streamable HTTP server.")] = None,
    token: Annotated[str | None, _option("--bearer-token-env-var", "NAME", "Holds its token.")] = None,
    env: Annotated[Words, _option("--env", "NAME=VALUE", "Set a variable.")] = None,
    pass_env: Annotated[Words, _option("--pass-env", "NAME", "Pass one of your variables.")] = None,
    cwd: Annotated[str | None, _option("--cwd", "DIR", "Where it starts.")] = None,
    add_dirs: Annotated[Words, _option("--add-dir", "PATH", "Let it write here.")] = None,
    allow_read: Annotated[Words, _option("--allow-read", "PATH", "Reveal a hidden path to it.")] = None,
    hosts: Annotated[Words, _option("--allow-host", "HOST[:PORT]", "Let it reach a host.")] = None,
    ports: Annotated[list[int] | None, _option("--allow-port", "N", "Let it reach a local service.")] = None,
    network: Annotated[bool, typer.Option("--allow-network", help="Let it reach every public host.")] = False,
    presets: Annotated[Words, _option("--allow-preset", "NAME", "Let it download from a registry.")] = None,
    credentials: Annotated[
        Words, _option("--credential", "NAME=HOST", "Let it use a secret, unseen.")
    ] = None,
    mode: Annotated[Mode | None, typer.Option("-s", "--sandbox", help="Default: read-only.")] = None,
) -> None:
    """Add a server. A stdio server runs in a sandbox of its own, with only what is granted here."""
    if not (name.isascii() and name.replace("-", "").replace("_", "").isalnum()):
        raise PolicyError(f"{name!r} cannot name a server. Use letters, digits, - and _.")
    if bool(command) == bool(url):
        raise PolicyError("Give either a command after `--`, or --url.")
    if any("=" not in pair for pair in env or ()):
        raise PolicyError("--env takes NAME=VALUE. To pass one of your own variables, use --pass-env NAME.")
    program, *arguments = command or [""]
    given = {
        "command": os.path.abspath(os.path.expanduser(program)) if "/" in program else program,
        "args": arguments,
        "url": url,
        "bearer_token_env_var": token,
        "cwd": cwd and _existing(cwd),
        "env_vars": pass_env,
        "sandbox_mode": mode,
        "add_dirs": [_existing(path) for path in add_dirs or ()],
        "allow_read": [_existing(path) for path in allow_read or ()],
        "allow_hosts": hosts,
        "allow_ports": ports,
        "allow_network": network,
        "allow_presets": presets,
        "credentials": credentials,
        "env": dict(pair.split("=", 1) for pair in env or ()),
    }
    table = {key: value for key, value in given.items() if value}
    if misplaced := table.keys() & (_LOCAL_KEYS if url else ("bearer_token_env_var",)):
        raise PolicyError(f"{min(misplaced)} is only for a server with {'a command' if url else '--url'}.")
    schema.check_layer({"mcp_servers": {name: table}}, "agent mcp add")
    with _edited() as servers:
        if name in servers:
            raise PolicyError(
                f"There is already a server named {name!r}. Run `agent mcp remove {name}` first."
            )
        servers[name] = table
    print(printable(f"Added {name}: {_describe(table)}"))


@app.command()
def remove(name: str) -> None:
    """Remove a server from your config.toml."""
    with _edited() as servers:
        if name not in servers:
            hint = suggest(name, list(servers)) if servers else ""
            raise PolicyError(f"Your config.toml has no server named {name!r}. {hint}".strip())
        del servers[name]
    print(printable(f"Removed {name}."))


@app.command()
@shared(PLACE)
def login(
    given: Shared,
    name: str,
    browser: Annotated[bool, typer.Option(help="Open the sign-in page in a browser.")] = True,
) -> None:
    """Sign in to a remote server, with OAuth."""
    from agent.mcp import oauth  # loads the SDK

    def show(address: str) -> None:
        _warn(f"Open this address to sign in:\n{address}")
        if browser:
            threads.start("browser", lambda: browse(address))

    settings = given.load()
    oauth.sign_in(settings.home, _url(settings, name), show)
    print(printable(f"Signed in to {name}."))


@app.command()
@shared(PLACE)
def logout(given: Shared, name: str) -> None:
    """Revoke and delete a remote server's sign-in."""
    from agent.mcp import oauth  # loads the SDK

    settings = given.load()
    print("Signed out." if oauth.sign_out(settings.home, _url(settings, name)) else "You were not signed in.")


def _url(settings: Settings, name: str) -> str:
    urls = {key: str(table["url"]) for key, table in settings.mcp_servers.items() if "url" in table}
    if name not in urls:
        hint = suggest(name, urls) if urls else "Add one with `agent mcp add NAME --url URL`."
        raise PolicyError(f"There is no remote server named {name!r}. {hint}")
    return urls[name]


@app.command("list")
@shared(PLACE)
def list_servers(
    given: Shared,
    check: Annotated[bool, typer.Option("--check", help="Start each, and list its tools.")] = False,
    as_json: Json = False,
) -> None:
    """List the servers that a thread here would get."""
    import json

    settings = given.load()
    for warning in settings.warnings:
        _warn(warning)
    rows = {name: {"name": name, **_shown(table)} for name, table in sorted(settings.mcp_servers.items())}
    for name, status in _started(settings).items() if check else ():
        rows[name] |= status
    lines = [_line(row) for row in rows.values()] or ["No servers. Add one with `agent mcp add`."]
    print(json.dumps(list(rows.values()), indent=2) if as_json else printable("\n".join(lines)))
    if any(row.get("state") == "stopped" for row in rows.values()):
        raise typer.Exit(1)


def _warn(message: str) -> None:
    typer.echo(printable(message), err=True)


def _started(settings: Settings) -> dict[str, dict[str, Any]]:
    from contextlib import closing

    from agent.mcp import McpServers

    with closing(McpServers(settings, notice=_warn)) as servers:
        servers.start()
        return {status.name: status._asdict() for status in servers.status()}


def _shown(table: Mapping[str, Any]) -> dict[str, Any]:
    """The table, with the names of variables and headers but not their values."""
    named = ("env", "http_headers", "credentials")
    shown = {key: sorted(value) if key in named else value for key, value in table.items()}
    if "url" in table:
        from urllib.parse import urlsplit

        parts = urlsplit(table["url"])
        shown["url"] = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    return shown


def _describe(table: Mapping[str, Any]) -> str:
    from shlex import join

    if "command" not in table:
        return str(_shown(table).get("url", ""))
    grants = [table.get("sandbox_mode", "read-only")]
    verbs = {"add_dirs": "writes", "allow_read": "reads", "allow_hosts": "reaches"}
    for key, verb in (verbs | {"allow_presets": "downloads from", "credentials": "uses"}).items():
        grants += [f"{verb} {target}" for target in table.get(key, ())]
    grants += [f"reaches port {port}" for port in table.get("allow_ports", ())]
    grants += ["reaches every public host"] if table.get("allow_network") else []
    return f"{join([table['command'], *table.get('args', ())])}  ({', '.join(grants)})"


def _line(row: Mapping[str, Any]) -> str:
    state = row.get("state", "" if row.get("enabled", True) else "disabled")
    tools = "".join(f"\n    {tool}" for tool in row.get("tools", ()))
    return f"{row['name']}: {_describe(row)}  {state}".rstrip() + tools


def _existing(path: str) -> str:
    named = os.path.abspath(os.path.expanduser(path))
    if not os.path.exists(resolved := resolve_opened(named, files.project_root(os.getcwd()))):
        raise PolicyError(f"{resolved!r} does not exist. Create it, or correct the path.")
    return resolved


@contextmanager
def _edited() -> Iterator[Any]:
    """The user's `mcp_servers`, written back if the block succeeds."""
    import tomlkit

    path = os.path.join(agent_home(), "config.toml")
    with store.locked(path):
        data = files.read(path) or b""
        if not isinstance(files.parse(data, path).get("mcp_servers", {}), dict):
            raise PolicyError(f"{path}: mcp_servers must be a table.")
        document = tomlkit.parse(data.decode("utf-8-sig"))
        yield document.setdefault("mcp_servers", tomlkit.table(is_super_table=True))
        edited = tomlkit.dumps(document).encode()
        files.parse(edited, path)  # never leave a file that cannot be read
        try:
            store.write_private(path, edited)
        except OSError as error:
            raise PolicyError(f"Cannot write {path}: {error.strerror}.") from None
