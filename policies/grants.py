"""Grants: each opens one path, host, port or variable, and the command stays sandboxed."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, cast

from policies import hosts, remotes, services
from policies.errors import PolicyError
from policies.paths import beneath, depth, outermost, resolve, unique
from policies.permissions import HIDDEN, Grant, Permissions
from policies.tables import protected
from policies.tables.secret_files import file_kind

FLAGS = {
    "read": "--allow-read",
    "write": "--add-dir",
    "host": "--allow-host",
    "port": "--allow-port",
    "env": "--pass-env",
    **services.FLAGS,
    "credential": "--credential",
    **remotes.FLAGS,
}
PATH_KINDS = ("read", "write", "socket")
_VERBS = {
    "read": "read",
    "write": "write",
    "host": "connect to",
    "port": "connect to the host's port",
    "env": "read the variable",
    **services.VERBS,
    "credential": "use the secret",
    **remotes.VERBS,
}
_KERNEL = ("/proc", "/sys")  # they lead to the host's processes and to the kernel's settings
_PRIVATE = ("/tmp", "/dev/shm")  # a sandbox may have its own, without the host's files


def make_grant(kind: str, target: str | int, permissions: Permissions, cwd: str) -> Grant:
    """A grant in normal form. A write to what does not exist becomes one to the nearest folder that does."""
    if kind == "host":
        return Grant("host", hosts.parse_pattern(str(target)))
    if kind == "port":
        return Grant("port", str(hosts.parse_port(target)))
    if kind == "env":
        return _for_variable(str(target).removeprefix("$"), permissions)
    if kind in services.FLAGS:
        service = services.normal(Grant(cast(Any, kind), str(target)), cwd)
        apply(permissions, [service])  # raises if its port has another use
        return service
    if kind == "credential":
        from policies import credentials

        return Grant("credential", credentials.for_grant(str(target), permissions, cwd).name)
    if kind in remotes.FLAGS:
        return remotes.make_grant(kind, str(target))
    if kind not in ("read", "write"):
        raise PolicyError(f"{kind!r} is not a kind of grant. Use one of: {', '.join(FLAGS)}.")
    grant = Grant("read" if kind == "read" else "write", resolve(str(target), cwd))
    if not needed(grant, permissions):
        return grant
    check_openable(grant.target, permissions)
    if kind == "write" and not os.path.exists(grant.target):
        grant = _for_new_path(grant, permissions)
    if grant.target == "/":
        raise PolicyError(f"Opening {str(target)!r} would take the whole file system. Name a narrower path.")
    return grant


def _for_variable(name: str, permissions: Permissions) -> Grant:
    keys = permissions.environment.provider_keys
    if not name.isidentifier() or name not in os.environ:
        raise PolicyError(f"The variable {name[:200]!r} is not set outside the sandbox either.")
    if name in keys or any(os.environ.get(key) == os.environ[name] for key in keys):
        raise PolicyError(f"{name} holds the model's own key, which no grant opens.")
    return Grant("env", name)


def _for_new_path(grant: Grant, permissions: Permissions) -> Grant:
    """The kernel attaches rights only to what exists."""
    folder = grant.target
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    if permissions.blocks_write(os.path.join(folder, "new")) is None:
        return grant  # only its name stands in the way
    wider = Grant("write", folder)
    # A grant to a hidden folder would reveal all that is in it, for the sake of one new name.
    if permissions.blocks_read(folder) == HIDDEN or needed(grant, apply(permissions, [wider])):
        raise PolicyError(
            f"{grant.target!r} is protected or hidden and does not exist. The user must create it."
        )
    return wider


def check_openable(path: str, permissions: Permissions) -> None:
    if beneath(path, permissions.agent_home):
        raise PolicyError(f"{path!r} is in the agent's own home, which is never opened to commands.")
    if depth(path, _KERNEL):
        raise PolicyError(f"{path!r} belongs to the kernel, and is never opened to commands.")


def needed(grant: Grant, permissions: Permissions) -> bool:
    """Whether the grant would open anything that is closed now."""
    if not permissions.confined:
        return False
    if grant.kind == "host":
        return not hosts.allows_pattern(permissions.network, grant.target)
    if grant.kind == "port":
        return int(grant.target) not in permissions.network.ports
    if grant.kind in services.FLAGS:
        return grant not in services.held(permissions)
    if grant.kind in remotes.FLAGS:
        return not remotes.covered(grant, permissions.network.git)
    if grant.kind == "env":
        return grant.target not in (*permissions.environment.keep, *permissions.environment.provider_keys)
    if grant.kind == "credential":
        from policies import credentials

        return not credentials.is_held(credentials.from_grant(grant.target), permissions.network.credentials)
    if grant.kind == "read" and permissions.readable is None and depth(grant.target, _PRIVATE):
        shown = (permissions.workspace, *permissions.writable, *permissions.revealed, *permissions.caches)
        return not depth(grant.target, shown) or permissions.blocks_read(grant.target) is not None
    blocks = permissions.blocks_read if grant.kind == "read" else permissions.blocks_write
    return blocks(grant.target) is not None


def is_relinked(grant: Grant) -> bool:
    """Whether its path now leads elsewhere than when it was given. A command may have made that link."""
    return grant.kind in PATH_KINDS and os.path.realpath(grant.target) != grant.target


def apply(permissions: Permissions, grants: Iterable[Grant]) -> Permissions:
    targets: dict[str, list[str]] = {kind: [] for kind in FLAGS}
    given = tuple(grants)
    for grant in given:
        if needed(grant, permissions) or _is_kept(grant, permissions):
            targets[grant.kind].append(grant.target)
    network = permissions.network._replace(
        hosts=unique((*permissions.network.hosts, *targets["host"])),
        ports=tuple(sorted({*permissions.network.ports, *map(int, targets["port"])})),
        git=(
            *permissions.network.git,
            *(g for g in given if g.kind in remotes.FLAGS and g.target in targets[g.kind]),
        ),
    )
    for path in (*targets["read"], *targets["write"]):
        check_openable(path, permissions)
    if targets["read"] or targets["write"]:
        permissions = open_paths(permissions, targets["read"], targets["write"])
    keep = unique((*permissions.environment.keep, *targets["env"]))
    permissions = permissions._replace(
        network=network, environment=permissions.environment._replace(keep=keep)
    )
    if permissions.confined:
        permissions = services.replace(permissions, (*services.held(permissions), *given))
    if not targets["credential"]:
        return permissions
    from policies import credentials

    return credentials.add(permissions, map(credentials.from_grant, targets["credential"]))


def _is_kept(grant: Grant, permissions: Permissions) -> bool:
    """A path that is open now may yet be closed by the workspace's survey, or left out of a container."""
    if not permissions.confined or grant.kind not in ("read", "write"):
        return False
    if depth(grant.target, (permissions.agent_home, *_KERNEL)):
        return False
    return grant.kind == "read" or _inside_root(grant.target, permissions)


def _inside_root(path: str, permissions: Permissions) -> bool:
    return 0 < depth(path, permissions.writable) < len(path)


def open_paths(permissions: Permissions, reads: Sequence[str], writes: Sequence[str]) -> Permissions:
    """Opens each path by name. What is hidden or protected deeper inside it stays so."""
    home = permissions.home
    closed = (path for path in writes if permissions.blocks_read(path) or _may_be_secret(path))
    revealed = unique((*permissions.revealed, *reads, *closed))
    # A new name inside a writable root needs no root of its own, and could not be given one.
    roots = (path for path in writes if os.path.exists(path) or not depth(path, permissions.writable))
    writable = unique((*permissions.writable, *roots))
    # To reveal a secret inside a writable root is not to let it be changed.
    read_only = (path for path in reads if permissions.blocks_read(path) == HIDDEN and depth(path, writable))
    guarded = unique((*permissions.protected, *read_only, *protected.inside(writable, home)))
    named = (
        path
        for path in writes
        if depth(path, guarded)
        or _inside_root(path, permissions)
        or protected.is_protected_name(path)
        or protected.home_entry(path, home)
    )
    unprotected = unique((*permissions.unprotected, *named))
    # A cache inside a project is the project's own; one in the home folder stays private.
    projects = [root for root in writable if not beneath(home, root)]
    caches = tuple(cache for cache in permissions.caches if not depth(cache, projects))
    hidden = tuple(path for path in permissions.hidden if path not in revealed)
    guarded = tuple(path for path in guarded if path not in (*unprotected, *caches, *hidden))
    return permissions._replace(
        writable=writable,
        protected=_without_repeats(guarded, (*writable, *caches)),
        unprotected=unprotected,
        hidden=hidden,
        stand_ins=tuple(pair for pair in permissions.stand_ins if pair[0] not in revealed),
        revealed=revealed,
        caches=caches,
    )


def _may_be_secret(path: str) -> bool:
    """The survey may yet hide it, and a file that commands may write is one that they may read."""
    kind = file_kind(os.path.basename(path))
    return kind == "env" or (kind is not None and os.path.isfile(path) and "/.git/" not in path)


def _without_repeats(guarded: Sequence[str], roots: Sequence[str]) -> tuple[str, ...]:
    """Drops a path that another covers, unless a writable root lies between the two."""
    by_root: dict[str, list[str]] = {}
    for path in guarded:
        by_root.setdefault(path[: depth(path, roots)], []).append(path)
    return tuple(sorted(path for paths in by_root.values() for path in outermost(paths)))


def describe(grant: Grant) -> str:
    if grant.kind == "credential":
        return "{} {} in any request to {}".format(_VERBS[grant.kind], *grant.target.rsplit("=", 1))
    return f"{_VERBS[grant.kind]} {grant.target}"


def flag(grant: Grant) -> str:
    """The grant as it is typed on a command line."""
    from shlex import quote

    if grant.kind == "sign":  # a switch, which stands for the key in git's settings
        return FLAGS["sign"]
    return f"{FLAGS[grant.kind]} {quote(grant.target)}"
