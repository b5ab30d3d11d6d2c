"""What one `[mcp_servers.NAME]` table gives its server. It gets none of the commands' grants."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from agent.model.credentials import MIN_SECRET, fits_header
from policies import Permissions, PolicyError
from policies.environment import is_secret
from policies.grants import check_openable, open_paths
from policies.paths import depth, resolve, search_path_without, unique
from policies.permissions import Environment

if TYPE_CHECKING:
    from agent.config import Settings

Table = Mapping[str, Any]

_RUNNER_CACHES = ("npm_config_cache", "UV_CACHE_DIR", "UV_TOOL_DIR", "BUN_INSTALL_CACHE_DIR")


class Local(NamedTuple):
    argv: tuple[str, ...]
    cwd: str
    permissions: Permissions
    backend: str
    image: str | None

    @property
    def reaches_out(self) -> bool:
        network = self.permissions.network
        return bool(network.hosts or network.ports or network.public)

    def caches(self, temp: str) -> dict[str, str]:
        """npx, uvx and bunx run what is in their caches, so a server never shares one with commands."""
        if self.permissions.mode == "danger-full-access":
            return {}
        chosen = (*dict(self.permissions.environment.set), *self.permissions.environment.keep)
        return {name: f"{temp}/{name}" for name in _RUNNER_CACHES if name not in chosen}


class Remote(NamedTuple):
    url: str
    headers: Mapping[str, str]


def target(table: Table, settings: "Settings") -> Local | Remote:
    return Remote(table["url"], _headers(table)) if table.get("url") else _local(table, settings)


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
    permissions = _permissions(table, session)
    variables = dict(table.get("env", {}))
    argv = (os.path.expanduser(table["command"]), *table.get("args", ()))
    local = Local(argv, session.workspace, permissions, settings.backend, settings.container_image)
    planted = (session.workspace, *(root for root in session.writable if root != "/"))
    writes_more = not all(depth(root, planted) for root in permissions.writable)
    if local.reaches_out or writes_more or table.get("allow_read") or secrets(table):
        # `npx NAME` and `python -m NAME` prefer code in their folder, and commands can write the workspace.
        # A server that has what commands lack starts elsewhere, and finds no program that they could plant.
        variables.setdefault("PATH", search_path_without(planted, os.environ.get("PATH", "")))
        local = local._replace(cwd="/")
    keep, keys = tuple(table.get("env_vars", ())), session.environment.provider_keys
    environment = Environment("core", keep, set=tuple(variables.items()), provider_keys=keys)
    cwd = resolve(table["cwd"], session.workspace) if table.get("cwd") else local.cwd
    return local._replace(
        cwd=cwd, permissions=permissions._replace(environment=environment, cache_layer=f"mcp {argv!r}")
    )


def _permissions(table: Table, session: Permissions) -> Permissions:
    mode = table.get("sandbox_mode", "read-only")
    permissions = Permissions.for_mode(
        mode,
        session.workspace,
        allow_hosts=table.get("allow_hosts", ()),
        allow_ports=table.get("allow_ports", ()),
        allow_network=table.get("allow_network", False),
        without=session.waived,
    )
    if mode == "danger-full-access":
        return permissions
    # What the user hides from commands is hidden here too.
    permissions = permissions._replace(
        hidden=unique((*permissions.hidden, *session.hidden)),
        readable=session.readable,
        limits=permissions.limits if session.mode == "danger-full-access" else session.limits,
    )
    reads, writes = (_paths(table, key, permissions) for key in ("allow_read", "add_dirs"))
    return open_paths(permissions, reads, writes)


def _paths(table: Table, key: str, permissions: Permissions) -> list[str]:
    paths = [resolve(entry, permissions.workspace) for entry in table.get(key, ())]
    for path in paths:
        check_openable(path, permissions)
        if not os.path.exists(path):
            raise PolicyError(f"{path!r} in {key} does not exist")
    return paths
