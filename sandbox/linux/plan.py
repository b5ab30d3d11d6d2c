"""Turns a `Permissions` value into the mounts and Landlock rules of one launcher."""

import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

from policies.paths import beneath, depth, entries
from policies.permissions import Permissions
from sandbox import interpreter, layout
from sandbox.linux.access import rights
from sandbox.narrowing import hiding_link_targets

PRIVATE = ("/tmp", "/dev/shm")
PRIVATE_KINDS = ("private", "cache")  # of mounts that commands write, and the user does not share
_OURS = {"/dev": "dev", "/proc": "proc"}
_MAX_VEILED = 500  # names masked one by one in a hidden folder that leads to a revealed path


class Plan(NamedTuple):
    """Each mount is one of: read, write, hide, stand-in, cache, device, veil, private, dev, proc."""

    mounts: dict[str, str]  # each folder before what it holds
    temp: str
    snapshot: layout.Snapshot


def make_plan(permissions: Permissions, overlaid: Collection[str]) -> Plan:
    shared = (permissions.workspace, *permissions.writable, *permissions.revealed)
    private = {os.path.realpath(path): "private" for path in PRIVATE if os.path.isdir(path)}
    private = {path: kind for path, kind in private.items() if path not in shared} or {"/dev/shm": "private"}
    tops = _host_folders(permissions, private)
    readable = [path for path in permissions.readable or () if depth(path, private)]
    permissions = hiding_link_targets(permissions)
    snapshot = layout.Snapshot([*layout.boundaries(permissions), *tops, *readable])

    mounts = {"/": layout.access(permissions, "/"), **_OURS, "/sys": "read", **private}
    if mounts["/"] == "read" or not os.path.isdir("/sys"):
        del mounts["/sys"]
    for path in layout.in_order({*snapshot.existing, *dict(permissions.stand_ins)} - mounts.keys()):
        kind, outer = layout.access(permissions, path), mounts[layout.enclosing(path, mounts)]
        if path in tops and permissions.blocks_read(path):
            kind = "hide"  # Landlock's rule for the temp folder covers it too, so mounts must close it
        elif kind == "hide" and outer in ("private", "dev"):
            continue  # not there to be seen
        elif outer == "hide" and permissions.blocks_read(path):
            continue
        elif kind == "cache" and path not in overlaid:
            kind = "cache" if outer == "cache" else "read"
        elif outer == "dev" and not depth(path, PRIVATE):
            kind = "device" if kind == "write" else "read"
        if kind != outer and outer != "proc":
            mounts[path] = kind
    _veil(mounts)
    # Masks are made from /dev and /proc, so these come first.
    ordered = {path: mounts[path] for path in ("/", *_OURS, *layout.in_order(mounts))}
    return Plan(ordered, next(iter(private)), snapshot)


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


def _veil(mounts: dict[str, str]) -> None:
    """Rebuilds each hidden folder that holds a revealed path: the way through is open, the rest is masked."""
    veils = set()
    for path in mounts:
        outer = layout.enclosing(path, mounts)
        while mounts[outer] == "hide" and path != outer:
            path = os.path.dirname(path)
            veils.add(path)
    mounts |= dict.fromkeys(veils, "veil")
    for folder in veils:
        for entry in entries(folder)[:_MAX_VEILED]:
            mounts.setdefault(entry.path, "hide")


def landlock_rules(permissions: Permissions, mounts: dict[str, str]) -> list[tuple[str, int]]:
    """For all but the writable and private folders. Mounts then take away what Landlock cannot."""
    bits = rights(permissions.agent_home)
    rules = [(path, bits["device"]) for path, kind in mounts.items() if kind in ("dev", "device")]
    readable = ("/",) if permissions.readable is None else (*permissions.readable, *permissions.revealed)
    masked = (path for path, kind in mounts.items() if kind == "stand-in")
    return rules + [(path, bits["read"]) for path in (*readable, *masked)]
