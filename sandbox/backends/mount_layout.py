"""A `Permissions` value as a list of mounts, and a cheap way to see that the host has changed under them."""

import os
from collections.abc import Iterable, Mapping

from policies.permissions import HIDDEN, Permissions
from sandbox.ipc.requests import MountKind


def access(permissions: Permissions, path: str) -> MountKind:
    """What is not allow-listed counts as "read"."""
    if permissions.blocks_read(path) == HIDDEN:
        return "stand-in" if any(path == masked for masked, _ in permissions.stand_ins) else "hide"
    if permissions.blocks_write(path):
        return "read"
    nearest = enclosing(path, dict.fromkeys((*permissions.caches, *permissions.writable), ""), itself=True)
    return "write" if nearest in permissions.writable else "cache"


def boundaries(permissions: Permissions) -> list[str]:
    """The paths at which access can change."""
    p = permissions
    return [p.workspace, *p.writable, *p.protected, *p.unprotected, *p.hidden, *p.revealed, *p.caches]


def enclosing(path: str, mounts: Mapping[str, str], *, itself: bool = False) -> str:
    """The deepest of `mounts` above `path`, or "/"."""
    if not itself:
        path = os.path.dirname(path)
    while path != "/" and path not in mounts:
        path = os.path.dirname(path)
    return path


def in_order(paths: Iterable[str]) -> list[str]:
    """Each folder before what it holds."""
    return sorted(set(paths), key=lambda path: path.rstrip("/").split("/"))


def pins(mounts: Mapping[str, str]) -> dict[str, list[str]]:
    """For each writable mount, the folders between it and the mounts inside it, deepest first.

    Renaming one would carry a protected or hidden path away from its name, and leave the name free. A
    stand-in's mount goes along with its folder, and the scanner follows it.
    """
    found: dict[str, set[str]] = {}
    for path in mounts:
        root = enclosing(path, mounts)
        if path != "/" and mounts.get(root) == "write" and mounts[path] != "stand-in":
            while (path := os.path.dirname(path)) != root:
                found.setdefault(root, set()).add(path)
    return {root: in_order(folders)[::-1] for root, folders in found.items()}


class Snapshot:
    """Which file each path names. Take it before mounting, so that no change falls between the two."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.existing: dict[str, tuple[int, int]] = {}
        self._missing: list[str] = []
        for path in set(paths):
            if identity := _identity(path):
                self.existing[path] = identity
            else:
                self._missing.append(path)
        # Most credential stores are absent. One look at a missing folder stands for all beneath it.
        self._gaps = {os.fsencode(_first_missing(path)) for path in self._missing}

    def changed(self) -> bool:
        if any(_identity(path) != identity for path, identity in self.existing.items()):
            return True
        if not any(os.access(gap, os.F_OK) for gap in self._gaps):
            return False
        gaps = {os.fsencode(_first_missing(path)) for path in self._missing}
        if any(map(_identity, self._missing)):
            return True
        self._gaps = gaps
        return False


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _first_missing(path: str) -> str:
    while not os.access(parent := path.rpartition("/")[0] or "/", os.F_OK) and parent != path:
        path = parent
    return path
