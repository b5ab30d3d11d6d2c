"""Remembers which guarded paths commands cannot write. A change to one of those is the user's.

A file that is renamed over one is not trusted, although only the user can do that: a command could have
written to it first, as it can to `config.lock`.
"""

import _signal  # type: ignore[import-not-found]
import fcntl
import os
import stat
import sys
from collections.abc import Collection, Iterable

from sandbox import files

MAX_HELD = 64  # descriptors; past that, a change while commands run is judged, whoever made it
_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_NOFOLLOW | os.O_NONBLOCK


class Mounts:
    """A mount vanishes when the host replaces its file. Each file is held open, so that the next one in its
    place cannot get the same inode number."""

    def __init__(self) -> None:
        self._held: dict[str, int] = {}

    def note(self, paths: Iterable[str]) -> None:
        for path in sorted(paths, key=len):
            self.drop(path)
            try:
                if len(self._held) < MAX_HELD:
                    self._held[path] = os.open(path, _FLAGS)
            except OSError:
                pass

    def keep(self, paths: Collection[str]) -> None:
        for path in self._held.keys() - paths:
            self.drop(path)

    def holds(self, path: str) -> bool:
        status = files.look(path) if path in self._held else None
        if status is None or (status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode)):
            return False  # its other name may be writable
        return os.path.samestat(status, os.fstat(self._held[path]))

    def drop(self, path: str) -> None:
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
