"""Builds the `Permissions` value of each sandbox mode, and refuses options that cannot be used."""

import os
from collections.abc import Iterable
from typing import Literal, TypeVar, get_args

from policies import hosts, remotes, services
from policies.errors import PolicyError, suggest
from policies.grants import check_openable, open_paths
from policies.paths import (
    StrPath,
    agent_home,
    beneath,
    depth,
    entries,
    outermost,
    resolve,
    resolve_opened,
    unique,
    user_home,
)
from policies.permissions import Credential, Environment, Grant, Limits, Mode, Network, Permissions
from policies.protections import PROTECTIONS
from policies.tables import protected, secret_stores, toolchains
from policies.tables.home import CACHES, SETTINGS, places, whole_caches

T = TypeVar("T")

MODES: tuple[Mode, ...] = get_args(Mode)  # narrowest first
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_MIN_MEMORY = 16 << 20  # below this not even a shell starts


def build(
    mode: Mode,
    path: StrPath,
    *,
    add_dirs: Iterable[StrPath] = (),
    hide: Iterable[StrPath] = (),
    allow_read: Iterable[StrPath] = (),
    read: str | None = None,
    keep_home: bool = False,
    allow_hosts: Iterable[str] = (),
    allow_ports: Iterable[int] = (),
    publish: Iterable[int] = (),
    forward: Iterable[str] = (),
    allow_sockets: Iterable[StrPath] = (),
    share: Iterable[str] = (),
    allow_network: bool = False,
    allow_presets: Iterable[str] = (),
    credentials: Iterable[Credential | str] = (),
    allow_remotes: Iterable[str] = (),
    allow_push: Iterable[str] = (),
    allow_signing: bool = False,
    pass_env: Iterable[str] = (),
    inherit_env: Literal["all", "core", "none"] = "all",
    max_memory: int | str | None = None,
    max_processes: int | None = None,
    without: Iterable[str] = (),
) -> Permissions:
    """Relative paths in the options start at the workspace."""
    check_choice(mode, MODES, "sandbox mode")
    check_choice(inherit_env, ("all", "core", "none"), "value of inherit_env")
    check_choice("minimal" if read is None else read, ("minimal", "all"), "value of --read")
    workspace = resolve(path, ".")
    if not os.path.isdir(workspace):
        raise PolicyError(f"The workspace {workspace!r} is not a folder. Create it, or choose another.")
    permissions = Permissions(
        mode,
        workspace,
        user_home(),
        agent_home(),
        network=Network(
            unique(map(hosts.parse_pattern, _many(allow_hosts))),
            tuple(sorted(set(map(hosts.parse_port, _many(allow_ports))))),
            public=allow_network,
            git=remotes.from_options(_many(allow_remotes), _many(allow_push), allow_signing),
        ),
        environment=Environment(inherit_env, keep=unique(map(check_variable, _many(pass_env)))),
        limits=_limits(mode, max_memory, max_processes),
        waived=frozenset(check_choice(name, PROTECTIONS, "protection") for name in _many(without)),
        kept_home="commands" if keep_home else "",
    )
    opened = [
        *(Grant("publish", str(port)) for port in _many(publish)),
        *(Grant("forward", target) for target in _many(forward)),
        *(Grant("socket", resolve_opened(target, workspace)) for target in _many(allow_sockets)),
        *(Grant("share", name) for name in _many(share)),
    ]
    permissions = services.replace(permissions, (services.normal(grant, workspace) for grant in opened))
    hidden = [_hidden_path(entry, workspace) for entry in _many(hide)]
    writes = [_opened_path(entry, "--add-dir", permissions) for entry in _many(add_dirs)]
    reads = [_opened_path(entry, "--allow-read", permissions) for entry in _many(allow_read)]
    if mode == "danger-full-access":
        if hidden or read == "minimal":
            raise PolicyError(
                "danger-full-access hides nothing. Use another mode with --hide or --read minimal."
            )
        return permissions._replace(writable=("/",), network=Network(public=True))
    if mode == "read-only" and writes:
        raise PolicyError("read-only has no writable folders. Use workspace-write with --add-dir.")
    permissions = _confine(permissions, hidden, reads, writes, minimal=read != "all")
    given, presets = _many(credentials), _many(allow_presets)
    if not (given or presets):
        return permissions
    from policies.credentials import with_options  # most sandboxes have none

    return with_options(permissions, given, presets)


def _confine(
    permissions: Permissions, hide: list[str], reads: list[str], writes: list[str], *, minimal: bool
) -> Permissions:
    workspace, home, ours = permissions.workspace, permissions.home, permissions.agent_home
    if beneath(workspace, ours):
        raise PolicyError(f"The workspace {workspace!r} is in the agent's own home. Work in another folder.")
    linked = [os.path.realpath(e) for e in entries(ours) if e.name.endswith(".toml") and e.is_symlink()]
    hidden = unique((ours, *linked, *secret_stores.stores(home, os.environ), *hide))
    if workspace in hidden and workspace not in (*reads, *writes):
        raise PolicyError(
            f"The workspace {workspace!r} is a hidden path. Open it with --allow-read, or leave it."
        )
    permissions = permissions._replace(
        hidden=hidden,
        revealed=(workspace,) if depth(workspace, hidden) else (),
    )
    permissions = _with_allow_list(permissions, hide, reads, writes, minimal=minimal)
    if permissions.mode == "workspace-write":
        permissions = permissions._replace(
            writable=(workspace,),
            # A workspace inside our own code is not an instruction to let commands rewrite it.
            protected=(workspace,) if depth(workspace, protected.packages()) else (),
        )
    return open_paths(permissions, reads, writes)


def _with_allow_list(
    permissions: Permissions, hide: list[str], reads: list[str], writes: list[str], *, minimal: bool
) -> Permissions:
    """Adds what is readable, and what shows through the private home."""
    workspace, home, environ = permissions.workspace, permissions.home, os.environ
    allowed = toolchains.AllowList(home, (workspace, *writes), [toolchains.repository(workspace, home)])
    if minimal:
        allowed.add_toolchains(environ, (*reads, *writes))
    found = {name: allowed.resolve(path) for name, path in places(CACHES, home, environ).items()}
    caches = {name: path for name, path in found.items() if path}
    whole = whole_caches(home, environ) if not minimal or depth(home, (workspace, *reads, *writes)) else []
    settings = places(SETTINGS, home, environ).items()
    return permissions._replace(
        readable=allowed.paths() if minimal else None,
        hidden=unique((*permissions.hidden, *allowed.hidden)),
        caches=outermost((*caches.values(), *whole)),
        links=tuple(sorted((allowed.links() | caches).items())),
        settings=tuple(pair for pair in settings if not (hide and depth(os.path.realpath(pair[1]), hide))),
    )


def _many(values: Iterable[T]) -> list[T]:
    if isinstance(values, str | bytes | int | os.PathLike):
        raise PolicyError(f"Expected a list, not {values!r}. Write [{values!r}].")
    return list(values)


def check_choice(value: str, choices: Iterable[str], what: str) -> str:
    if value not in choices:
        raise PolicyError(f"{value!r} is not a {what}. {suggest(str(value), choices)}")
    return value


def check_variable(name: str) -> str:
    if not name or not name.isprintable() or any(character in name for character in "= *"):
        # What follows `=` may be the secret itself.
        raise PolicyError(f"{name.partition('=')[0]!r} must be the whole name of a variable, with no value.")
    return name


def _hidden_path(entry: StrPath, workspace: str) -> str:
    path = resolve(entry, workspace)
    if any(mark in os.fspath(entry) for mark in "*?$") and not os.path.exists(path):
        raise PolicyError(
            f"--hide {os.fspath(entry)!r}: patterns and variables are not expanded. Name the path."
        )
    if path == "/":
        raise PolicyError("--hide '/' leaves nothing to run. Name a narrower path.")
    return path


def _opened_path(entry: StrPath, flag: str, permissions: Permissions) -> str:
    path = resolve_opened(entry, permissions.workspace)
    check_openable(path, permissions)
    # A protected name in the workspace can be opened before it is made.
    guarded = beneath(path, permissions.workspace) and ("/.git/" in path or protected.is_protected_name(path))
    if not os.path.exists(path) and not (flag == "--add-dir" and guarded):
        raise PolicyError(f"{flag} {path!r} does not exist. Create it, or correct the path.")
    return path


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as `512M`, `1.5GiB` or `4gb`."""
    text = str(size).strip().lower().removesuffix("b").removesuffix("i")
    number = text.rstrip("kmgt")
    try:
        count = int(float(number) * _UNITS[text[len(number) :]])
    except (KeyError, ValueError, OverflowError):
        count = 0
    if not _MIN_MEMORY <= count < 1 << 62:
        raise PolicyError(f"{size!r} cannot be a limit. Write a size of at least 16M, such as 512M or 4G.")
    return count


def _limits(mode: Mode, memory: int | str | None, processes: int | None) -> Limits:
    if processes is not None and (type(processes) is not int or not 0 < processes <= 1 << 22):
        raise PolicyError(f"{processes!r} is not a process limit. Write a whole number, such as 1024.")
    size = None if memory is None else parse_size(memory)
    if mode == "danger-full-access":
        return Limits(size, processes)
    default = default_limits()
    return Limits(size or default.memory, processes or default.processes)


def default_limits() -> Limits:
    return Limits(
        # A quarter is left, so that the desktop and the agent outlive a runaway command.
        memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4,
        # Threads count too, and a parallel build or test run starts dozens for each core.
        processes=min(max(4096, 128 * (os.cpu_count() or 1)), 16384),
    )
