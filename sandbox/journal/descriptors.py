"""Reaches into trees that commands can write, one descriptor at a time, so that no symlink is followed."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sandbox.journal.segment import READ_FILE, READ_FOLDER

_PASS_THROUGH = READ_FOLDER | getattr(os, "O_PATH", 0)


class Folders:
    """Keeps the way to the last folder open, since paths come sorted."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._fds = [os.open("/", _PASS_THROUGH)]

    def parent_of(self, path: str) -> tuple[int, str]:
        """The folder that holds a resolved path, open until the next call, and the path's name in it."""
        *names, last = path.split("/")[1:]
        if names != self._names:
            shared = 0
            while shared < min(len(names), len(self._names)) and names[shared] == self._names[shared]:
                shared += 1
            self.forget(shared)
            for name in names[shared:]:
                self._fds.append(os.open(name, _PASS_THROUGH, dir_fd=self._fds[-1]))
                self._names.append(name)
        return self._fds[-1], last or "."

    def status(self, path: str) -> os.stat_result | None:
        """None if nothing is there."""
        try:
            folder, name = self.parent_of(path)
            return os.lstat(name, dir_fd=folder)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            return None

    @contextmanager
    def open(self, path: str, flags: int = READ_FILE) -> Iterator[int]:
        folder, name = self.parent_of(path)
        fd = os.open(name, flags, dir_fd=folder)
        try:
            if flags == READ_FILE and not stat.S_ISREG(os.fstat(fd).st_mode):
                raise OSError(errno.EINVAL, "Not a regular file")
            yield fd
        finally:
            os.close(fd)

    def read(self, path: str) -> bytes:
        with self.open(path) as fd, open(fd, "rb", closefd=False) as file:
            return file.read()

    def readlink(self, path: str) -> str:
        folder, name = self.parent_of(path)
        return os.readlink(name, dir_fd=folder)

    def list(self, path: str) -> list[str]:
        with self.open(path, READ_FOLDER) as fd:
            return sorted(os.listdir(fd))

    def walk(
        self, path: str, skip: Callable[[str], bool] = lambda _: False
    ) -> Iterator[tuple[str, os.stat_result]]:
        """All that lies beneath a folder, each folder before what it holds, unless that is skipped."""
        waiting = [path]
        while waiting:
            folder = waiting.pop()
            for name in self.list(folder):
                if status := self.status(inner := f"{folder}/{name}"):
                    yield inner, status
                    if stat.S_ISDIR(status.st_mode) and not skip(inner):
                        waiting.append(inner)

    def forget(self, depth: int = 0) -> None:
        """Call when a folder has been moved or removed."""
        while len(self._names) > depth:
            self._names.pop()
            os.close(self._fds.pop())

    def close(self) -> None:
        self.forget()
        os.close(self._fds.pop())


def set_mode(folder: int, name: str, mode: int) -> None:
    try:
        os.chmod(name, mode, dir_fd=folder, follow_symlinks=False)
    except (RuntimeError, ValueError) as error:  # how Python reports that the name is now a symlink
        raise PermissionError(errno.EPERM, "its mode cannot be set") from error
