"""Remembers which guarded paths commands cannot write. A change to one of those is the user's."""

import _signal  # type: ignore[import-not-found]
import fcntl
import os
import stat
import sys
from collections.abc import Collection, Iterable

from sandbox.workspace import files
from sandbox.workspace.monitor import CLOSE_WRITE, CREATE, MOVED_FROM, MOVED_TO, Change, Monitor

MAX_HELD = 64  # descriptors; past that, a change while commands run is judged, whoever made it
_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_NOFOLLOW | os.O_NONBLOCK


class Mounts:
    """A mount vanishes when the host replaces its file. Each file is held open, so that the next one in its
    place cannot get the same inode number."""

    def __init__(self, monitor: Monitor) -> None:
        self.by_name = False  # the backend denies the path, whichever file is there
        self._monitor = monitor
        self._held: dict[str, int] = {}
        self._drafts: dict[str, int] = {}  # new files beside held ones, each with its last event
        self._cookie = 0  # of the last rename of a draft that was written once

    def note(self, paths: Iterable[str]) -> None:
        for path in sorted(paths, key=len):
            self._drop(path)
            try:
                if len(self._held) < MAX_HELD:
                    self._held[path] = os.open(path, _FLAGS)
                    self._monitor.report_writes(os.path.dirname(path))
            except OSError:
                pass

    def keep(self, paths: Collection[str]) -> None:
        for path in self._held.keys() - paths:
            self._drop(path)

    def holds(self, path: str) -> bool:
        status = files.look(path) if path in self._held else None
        if status is None or (status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode)):
            return False  # its other name may be writable
        return self.by_name or os.path.samestat(status, os.fstat(self._held[path]))

    def follow(self, changes: list[Change]) -> set[str]:
        """The paths that the user saved: a new file, written once, was renamed over the mount, which no
        command can do, and nothing has happened to it since. Any other new file at a path is unprotected."""
        saved: set[str] = set()
        for path, replaced, listing, event, cookie in () if self.by_name else changes:
            if listing:  # events were missed
                self._drafts.clear()
                self.keep([name for name, fd in self._held.items() if os.fstat(fd).st_nlink])
            if not event or os.path.dirname(path) not in self._monitor.written:
                continue
            saved.discard(path)
            last = self._drafts.pop(path, 0)
            if event == CREATE or (last, event) == (CREATE, CLOSE_WRITE):
                self._drafts[path] = event
            elif (last, event) == (CLOSE_WRITE, MOVED_FROM):
                self._cookie = cookie
            elif (event, cookie) == (MOVED_TO, self._cookie) and self._was_unlinked(path):
                saved.add(path)
            if replaced:
                self._drop(path)
        return saved

    def awaits_event(self, path: str) -> bool:
        """Whether it was replaced so lately that `follow` has yet to hear how."""
        return not self.by_name and self._was_unlinked(path) and self._monitor.notifies(os.path.dirname(path))

    def _was_unlinked(self, path: str) -> bool:
        """Not so if the mount has moved away with a folder above it."""
        return path in self._held and not os.fstat(self._held[path]).st_nlink

    def _drop(self, path: str) -> None:
        if path in self._held:
            os.close(self._held.pop(path))


def read_unshared(path: str) -> tuple[os.stat_result, bytes] | None:
    """A small file that has one name and that no process has open or mapped for writing: only then does the
    kernel grant a lease."""
    try:
        if sys.platform != "linux" or not stat.S_ISREG(os.lstat(path).st_mode):
            return None
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, _signal.SIGURG)  # a writer's knock would otherwise kill us
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            status = os.fstat(file.fileno())
            return (status, file.read()) if status.st_nlink == 1 and status.st_size <= files.SMALL else None
    except OSError:
        return None
