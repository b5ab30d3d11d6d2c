"""Reaches into trees that commands can write, one descriptor at a time, so that no symlink is followed."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sandbox.journal.segment import PIN_FOLDER, READ_FILE, READ_FOLDER

MAX_READ = 1 << 29  # bytes. A command can make a sparse file of any size at no cost.


class Folders:
    """Keeps the last folder open, since paths come sorted."""

    def __init__(self) -> None:
        self._names: list[str] = []  # the path of `_fd`
        self._fd = os.open("/", PIN_FOLDER)

    def parent_of(self, path: str) -> tuple[int, str]:
        """The folder that holds a resolved path, open until the next call, and the path's name in it."""
        *names, last = path.split("/")[1:]
        if ".." in names or last == "..":
            raise OSError(errno.EINVAL, "Not a resolved path")
        if names[: len(self._names)] != self._names:
            self.forget()
        for name in names[len(self._names) :]:
            self._enter(name)
            self._names.append(name)
        return self._fd, last or "."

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

    def read(self, path: str, limit: int = MAX_READ) -> bytes:
        with self.open(path) as fd:
            return read_whole(fd, limit)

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

    def forget(self) -> None:
        """Call when a folder has been moved or removed."""
        self._enter("/")
        self._names = []

    def close(self) -> None:
        os.close(self._fd)

    def _enter(self, name: str) -> None:
        outer, self._fd = self._fd, os.open(name, PIN_FOLDER, dir_fd=self._fd)
        os.close(outer)


def read_whole(fd: int, limit: int = MAX_READ) -> bytes:
    """Raises OSError with EFBIG beyond the limit."""
    if (size := os.fstat(fd).st_size) > limit:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    with open(fd, "rb", closefd=False) as file:
        return file.read(size)


def set_mode(folder: int, name: str, mode: int) -> None:
    try:
        os.chmod(name, mode, dir_fd=folder, follow_symlinks=False)
    except (RuntimeError, ValueError) as error:  # how Python reports that the name is now a symlink
        raise PermissionError(errno.EPERM, "its mode cannot be set") from error
