"""Turns a `Permissions` value into Landlock rules, which can only allow, and always a whole folder."""

import os
from collections.abc import Sequence

from policies.paths import depth, entries
from policies.permissions import Permissions
from sandbox.backends.mount_layout import Snapshot
from sandbox.kernel.landlock_rights import rights

Rule = tuple[str, int]

# All else in /dev is closed: the host's terminals, its shared memory, and for root the disks themselves.
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
TEMP_PREFIX = "agent-sandbox-"
TERMINALS = ("/dev/ptmx", "/dev/pts")  # The broker opens only the sandbox's own.


class Rights:
    """To hide a path, its siblings are allowed one by one, and so on in each folder above it."""

    def __init__(self, permissions: Permissions, private: Sequence[str]) -> None:
        self._permissions = permissions
        self._bits = rights(permissions.agent_home)
        self._open = (*permissions.writable, *private)
        self._ways: dict[str, set[str]] = {}  # each folder above a closed path, and the entries that lead on
        for path in (*(path for path in permissions.hidden if not depth(path, self._open)), "/dev"):
            while path != "/":
                path, child = os.path.dirname(path), path
                self._ways.setdefault(path, set()).add(child)
        self._listed: dict[str, tuple[int, set[tuple[str, int]]]] = {}
        self._readable: list[str] = []
        self._roots = Snapshot((*permissions.writable, *permissions.revealed))
        for root in (*(permissions.readable or ("/",)), *permissions.revealed):
            self._allow(root)

    def _allow(self, path: str) -> None:
        if path == "/dev" or depth(path, self._open) or self._permissions.blocks_read(path):
            return
        if path not in self._ways:
            self._readable.append(path)
            return
        self._listed[path] = _, found = _listing(path)
        ways = self._ways[path]  # also where a folder may be entered but not listed
        self._readable += [name for name, _ in found if name not in ways]
        for way in ways:
            if os.access(way, os.F_OK) and not os.path.islink(way):
                self._allow(way)

    @property
    def every_open(self) -> bool:
        """Whether the broker must open every file: to hand out stand-ins, or because a hidden path lies in a
        writable folder, where new files must be readable at once."""
        hidden, stand_ins = self._permissions.hidden, self._permissions.stand_ins
        return bool(stand_ins) or any(depth(path, self._open) for path in hidden)

    def exposes(self, path: str) -> bool:
        """Whether a command could read `path` without the broker."""
        return not self.every_open and depth(path, (*self._readable, *self._open)) > 0

    def for_commands(self, devices: Sequence[str]) -> list[Rule]:
        """Outside the writable and private folders."""
        reads = [(path, self._bits["read"]) for path in self._readable]
        return reads + [(path, self._bits["device"]) for path in (*DEVICES, *devices)]

    def for_broker(self) -> list[Rule]:
        """What it needs beside those and the right to write."""
        return [
            *((path, self._bits["device"]) for path in (*self._permissions.writable, *TERMINALS)),
            ("/", self._bits["list"]),
            ("/proc", self._bits["memory"]),  # the commands' memory
        ]

    def outdated(self) -> bool:
        """Rules hold on to files, so one that the host adds or replaces beside a hidden path has none."""
        for folder, (stamp, before) in self._listed.items():
            if _stamp(folder) != stamp:
                stamp, now = _listing(folder)
                if not now <= before:
                    return True
                self._listed[folder] = stamp, now
        return self._roots.changed()


def _stamp(folder: str) -> int:
    try:
        return os.stat(folder).st_ctime_ns
    except OSError:
        return 0


def _listing(folder: str) -> tuple[int, set[tuple[str, int]]]:
    """Other sandboxes' temp folders come and go, and are not for this one to read."""
    stamp, found = _stamp(folder), entries(folder)
    return stamp, {(entry.path, entry.inode()) for entry in found if not _is_temp_folder(entry.name)}


def _is_temp_folder(name: str) -> bool:
    return name.startswith(TEMP_PREFIX) and name.removeprefix(TEMP_PREFIX).isdecimal()
