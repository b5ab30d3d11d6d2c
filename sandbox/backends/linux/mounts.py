"""Turns a `Permissions` value into the mounts and Landlock rules of one launcher."""

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from policies.paths import beneath, depth, entries
from policies.permissions import Permissions
from sandbox.backends import gpu, mount_layout
from sandbox.backends.narrowing import hiding_link_targets
from sandbox.home import private_home
from sandbox.ipc import interpreter
from sandbox.ipc.requests import MountKind
from sandbox.kernel.landlock_rights import rights

PRIVATE = ("/tmp", "/dev/shm")
PRIVATE_KINDS = ("private", "home", "cache")  # of mounts that commands write, and the user does not share
_OURS: dict[str, MountKind] = {"/dev": "dev", "/proc": "proc"}
_MAX_MASKED = 500  # names masked one by one in a hidden folder that leads to a revealed path


class PrivateHome(NamedTuple):
    folder: str  # on the host
    mounted: bool  # at the real home's path; otherwise in the temp folder
    layers: Mapping[str, str]  # each overlaid cache, and its upper folder


class Plan(NamedTuple):
    mounts: dict[str, MountKind]  # each folder before what it holds
    sources: dict[str, str]  # of those that do not come from their own path
    temp: str
    snapshot: mount_layout.Snapshot
    home: PrivateHome
    home_path: str


def can_mount_home(permissions: Permissions) -> bool:
    home = permissions.home
    taken = home == "/" or home in PRIVATE or depth(home, _OURS) > depth(home, PRIVATE)
    return private_home.is_private(permissions) and not taken and os.path.isdir(home)


def make_plan(permissions: Permissions, home: PrivateHome, *, landlock: bool) -> Plan:
    """Without Landlock, mounts close all that is not readable."""
    shared = (permissions.workspace, *permissions.writable, *permissions.revealed)
    temps = [os.path.realpath(path) for path in PRIVATE if os.path.isdir(path)]
    private: dict[str, MountKind] = {path: "private" for path in temps if path not in shared}
    private = private or {"/dev/shm": "private"}
    temp = next(iter(private))
    home_path = permissions.home if home.mounted else f"{temp}/.home"
    # Where all else is absent, these lead to what is not.
    host_entries = _host_folders(permissions, private) | (
        private_home.workspace_ancestors(permissions) if home.mounted else set()
    )
    if not landlock:
        host_entries |= {
            top.path for top in entries("/") if not top.is_symlink() and permissions.blocks_read(top.path)
        }
    permissions = hiding_link_targets(permissions)
    snapshot = mount_layout.Snapshot(
        [*_boundaries(permissions, (*private, home_path, *host_entries)), *host_entries]
    )

    mounts: dict[str, MountKind] = {
        "/": mount_layout.access(permissions, "/"),
        **_OURS,
        "/sys": "read",
        **private,
        home_path: "home",
    }
    if mounts["/"] == "read" or not os.path.isdir("/sys"):
        del mounts["/sys"]
    for path in mount_layout.in_order({*snapshot.existing, *dict(permissions.stand_ins)} - mounts.keys()):
        kind, outer = mount_layout.access(permissions, path), mounts[mount_layout.enclosing(path, mounts)]
        closed = permissions.blocks_read(path)
        if path in host_entries and closed:
            # Landlock's rule for a private folder covers it too, so mounts must close it.
            kind = "parent" if os.path.isdir(path) else "hide"
        elif kind == "hide" and outer == "dev":
            continue  # not there to be seen
        elif closed and (outer == "hide" or (outer in ("parent", "private", "home") and kind != "stand-in")):
            continue
        elif kind == "cache" and path not in home.layers:
            kind = "cache" if outer == "cache" else "read"
        elif outer == "dev" and not depth(path, PRIVATE):
            kind = "device" if kind == "write" else "read"
        if kind != outer and outer != "proc":
            mounts[path] = kind
    mounts |= dict.fromkeys(gpu.devices(permissions), "device")
    _open_ways_through(mounts)
    # Masks are made from /dev and /proc, so these come first.
    ordered = {path: mounts[path] for path in ("/", *_OURS, *mount_layout.in_order(mounts))}
    sources = {path: upper for path, upper in home.layers.items() if ordered.get(path) == "cache"}
    return Plan(ordered, sources | {home_path: home.folder}, temp, snapshot, home, home_path)


def _boundaries(permissions: Permissions, private: tuple[str, ...]) -> list[str]:
    """In a private folder, what is readable needs a mount, and what lies in nothing readable needs none."""
    p = permissions
    if p.readable is None:
        return mount_layout.boundaries(p)
    inside = [path for path in p.readable if depth(path, private)]
    visible = (*inside, p.workspace, *p.writable, *p.revealed, *p.caches)
    return [
        *inside,
        *(path for path in mount_layout.boundaries(p) if depth(path, visible) or not depth(path, private)),
    ]


def _host_folders(permissions: Permissions, private: Iterable[str]) -> set[str]:
    """The top-level names in the host's temp folders that hold something which commands need.

    They are shown as they really are. Otherwise a write beside the workspace would seem to work.
    """
    p = permissions
    needed = [p.workspace, p.home, *p.writable, *p.revealed, *p.caches, *(p.readable or ())]
    needed += [interpreter.PACKAGE, interpreter.PYTHON, *os.environ.get("PATH", "").split(os.pathsep)]
    return {
        f"{folder}/{name}"
        for folder in private
        for path in map(os.path.normpath, needed)
        if beneath(path, folder) and (name := path[len(folder) + 1 :].partition("/")[0])
    }


def _open_ways_through(mounts: dict[str, MountKind]) -> None:
    """Rebuilds each hidden folder that holds a revealed path: the way through is open, the rest is masked."""
    folders = set()
    for path in mounts:
        outer = mount_layout.enclosing(path, mounts)
        while mounts[outer] == "hide" and path != outer:
            path = os.path.dirname(path)
            folders.add(path)
    mounts |= dict.fromkeys(folders, "unlisted")
    for folder in folders:
        for entry in entries(folder)[:_MAX_MASKED]:
            mounts.setdefault(entry.path, "hide")


def landlock_rules(permissions: Permissions, mounts: dict[str, MountKind]) -> list[tuple[str, int]]:
    """For all but the writable and private folders. Mounts then take away what Landlock cannot."""
    bits = rights(permissions.agent_home)
    rules = [(path, bits["device"]) for path, kind in mounts.items() if kind in ("dev", "device")]
    readable = ("/",) if permissions.readable is None else (*permissions.readable, *permissions.revealed)
    masked = (path for path, kind in mounts.items() if kind == "stand-in")
    return rules + [(path, bits["read"]) for path in (*readable, *masked)]
