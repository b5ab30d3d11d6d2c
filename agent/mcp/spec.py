"""What one `[mcp_servers.NAME]` table gives its server. It gets none of the commands' grants."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from agent.model.credentials import MIN_SECRET, fits_header
from policies import Permissions, PolicyError, mentions
from policies.environment import is_secret
from policies.grants import check_openable, open_paths
from policies.paths import depth, resolve, resolve_opened, search_path_without, unique
from policies.permissions import Environment
from policies.tables.toolchains import AllowList
from sandbox.values import CredentialUse

if TYPE_CHECKING:
    from agent.config import Settings
    from sandbox import History

Table = Mapping[str, Any]
_NETWORK_KEYS = ("allow_hosts", "allow_ports", "allow_network", "allow_presets")


class Local(NamedTuple):
    argv: tuple[str, ...]
    cwd: str
    permissions: Permissions
    backend: str
    image: str | None
    history: "History | None" = None  # the thread's, if it may write the workspace
    on_credential: Callable[[CredentialUse], None] | None = None  # for the audit record

    @property
    def reaches_out(self) -> bool:
        network = self.permissions.network
        return bool(network.hosts or network.ports or network.public or network.credentials)


class Remote(NamedTuple):
    url: str
    headers: Mapping[str, str]
    home: str  # ours, where a sign-in is saved


def target(table: Table, settings: "Settings") -> Local | Remote:
    return (
        Remote(table["url"], _headers(table), settings.home) if table.get("url") else _local(table, settings)
    )


def secrets(table: Table) -> list[str]:
    """Values that the server is given, and that neither the model nor a message may show."""
    given = {**{name: os.environ.get(name, "") for name in table.get("env_vars", ())}, **table.get("env", {})}
    found = [value for name, value in given.items() if is_secret(name, value)]
    variables = [table.get("bearer_token_env_var", ""), *table.get("env_http_headers", {}).values()]
    found += [os.environ.get(name, "").strip() for name in variables]
    for name, value in table.get("http_headers", {}).items():
        if name.lower() == "authorization" or is_secret(name.replace("-", "_"), value):
            found += value.split()[-1:]
    found += [field.partition("=")[2] for field in table.get("url", "").partition("?")[2].split("&")]
    return [value for value in found if len(value) >= MIN_SECRET]


def _headers(table: Table) -> dict[str, str]:
    headers = dict(table.get("http_headers", {}))
    for name, variable in table.get("env_http_headers", {}).items():
        if value := os.environ.get(variable, "").strip():
            headers[name] = value
    if variable := table.get("bearer_token_env_var"):
        if not (token := os.environ.get(variable, "").strip()):
            raise PolicyError(f"the environment variable {variable} is not set")
        headers["authorization"] = f"Bearer {token}"
    for name, value in headers.items():
        if not fits_header(name + value):
            raise PolicyError(f"the {name!r} header holds a line break or another odd character")
    return headers


def _local(table: Table, settings: "Settings") -> Local:
    session = settings.permissions
    variables = dict(table.get("env", {}))
    argv = (os.path.expanduser(table["command"]), *table.get("args", ()))
    permissions = _permissions(table, settings)
    programs, data = _named_paths(table, argv, permissions, session)
    permissions = open_paths(permissions, [*programs, *data], ()) if programs or data else permissions
    local = Local(argv, session.workspace, permissions, settings.backend, settings.container_image)
    planted = (session.workspace, *(root for root in session.writable if root != "/"))
    writes_more = not all(depth(root, planted) for root in permissions.writable)
    if local.reaches_out or writes_more or data or table.get("allow_read") or secrets(table):
        # `npx NAME` and `python -m NAME` prefer code in their folder, and commands can write the workspace.
        # A server that has what commands lack starts elsewhere, and finds no program that they could plant.
        variables.setdefault(
            "PATH", search_path_without((*planted, *session.others_write), os.environ.get("PATH", ""))
        )
        local = local._replace(cwd="/")
    keep, keys = tuple(table.get("env_vars", ())), session.environment.provider_keys
    environment = Environment("core", keep, set=tuple(variables.items()), provider_keys=keys)
    cwd = resolve(table["cwd"], session.workspace) if table.get("cwd") else local.cwd
    # npx, uvx and bunx run what is in their caches, so a server never shares a home with commands.
    permissions = permissions._replace(environment=environment, kept_home=f"mcp {argv!r}")
    return local._replace(cwd=cwd, permissions=permissions)


def _named_paths(
    table: Table, argv: Sequence[str], own: Permissions, session: Permissions
) -> tuple[list[str], list[str]]:
    """What the table names that would be closed: the server's own program, and any other path."""
    values = [
        *table.get("env", {}).values(),
        *(os.environ.get(name, "") for name in table.get("env_vars", ())),
    ]
    words = [
        *argv,
        *(word.partition("=")[2] for word in argv),
        *(v for value in values for v in value.split(":")),
    ]
    words = [os.path.expanduser(word.removeprefix("file://")) for word in words if "\0" not in word]
    if table.get("cwd"):
        words.append(folder := os.path.join(own.workspace, os.path.expanduser(table["cwd"])))
    else:
        folder = own.workspace
    planted = (*mentions.roots(own), *mentions.roots(session))
    paths = [os.path.normpath(os.path.join(folder, word)) for word in words if "/" in word]
    code = [
        path for path in paths if mentions.is_program(path) and AllowList(own.home, planted).resolve(path)
    ]
    parts = [*code, *(part for path in code for part in mentions.program_parts(path, own.home))]
    programs, data = (
        [*filter(None, (mentions.opens(p, own, planted) for p in each))] for each in (parts, paths)
    )
    return programs, [path for path in data if not depth(path, programs)]


def _permissions(table: Table, settings: "Settings") -> Permissions:
    session, mode = settings.permissions, table.get("sandbox_mode", "read-only")
    options: Any = {key: table[key] for key in _NETWORK_KEYS if key in table} | {"without": session.waived}
    options["credentials"] = list(table.get("credentials", {}).values())
    if not (permissions := Permissions.for_mode(mode, session.workspace, **options)).confined:
        return permissions
    # What the user closes to commands is closed here too.
    options |= {key: settings.values[key] for key in ("read", "hide") if key in settings.values}
    permissions = Permissions.for_mode(mode, session.workspace, **options)
    permissions = permissions._replace(
        hidden=unique((*permissions.hidden, *session.hidden)),
        limits=session.limits if session.confined else permissions.limits,
        others_write=(*session.writable, *session.others_write),
    )
    reads, writes = (_paths(table, key, permissions) for key in ("allow_read", "add_dirs"))
    return open_paths(permissions, reads, writes)


def _paths(table: Table, key: str, permissions: Permissions) -> list[str]:
    paths = [resolve_opened(entry, permissions.workspace) for entry in table.get(key, ())]
    for path in paths:
        check_openable(path, permissions)
        if not os.path.exists(path):
            raise PolicyError(f"{path!r} in {key} does not exist")
    return paths
