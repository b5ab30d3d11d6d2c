"""One folder of the store, as its writers see it: a log, and the old contents that the log names."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import sys

from sandbox.journal.records import LOG, is_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

READ_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
PIN_FOLDER = READ_FOLDER | getattr(os, "O_PATH", 0)  # needs no permission to list it
READ_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY  # it may have become a FIFO
NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
FICLONE = 0x40049409
CHUNK = 1 << 20


class Segment:
    def __init__(self, store: int, name: str) -> None:
        self.name = name
        self._prefix, self._count = os.urandom(6).hex(), 0  # several brokers may write here
        try:
            os.mkdir(name, 0o700, dir_fd=store)
        except FileExistsError:
            pass  # Several brokers share a segment.
        self.folder = os.open(name, READ_FOLDER, dir_fd=store)
        try:
            self.log = os.open(LOG, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600, dir_fd=self.folder)
        except OSError:
            os.close(self.folder)
            raise

    def append(self, records: bytes) -> None:
        if os.write(self.log, records) != len(records):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def now(self) -> int:
        """By the clock that files get their times from, which lags the system's."""
        os.fstat(self.log)  # Since Linux 6.13, this makes the next time exact.
        os.utime(self.log)
        return os.fstat(self.log).st_ctime_ns

    def link(self, folder: int, path: str, status: os.stat_result) -> str | None:
        """Keeps the file itself. None if it cannot be linked here, or if `path` led to another."""
        name = self._fresh_name()
        try:
            os.link(path, name, src_dir_fd=folder, dst_dir_fd=self.folder, follow_symlinks=False)
        except OSError:
            return None
        if os.lstat(name, dir_fd=self.folder).st_ino == status.st_ino:
            return name
        self.discard(name)
        return None

    def copy(self, source: int) -> str:
        if not stat.S_ISREG((status := os.fstat(source)).st_mode):
            raise OSError(errno.EINVAL, "Not a regular file")
        name = self._fresh_name()
        target = os.open(name, NEW_FILE, 0o600, dir_fd=self.folder)
        try:
            copy(source, target, status.st_size)
        except OSError:
            self.discard(name)
            raise
        finally:
            os.close(target)
        return name

    def put(self, pieces: Iterable[bytes]) -> str:
        with open(os.open(name := self._fresh_name(), NEW_FILE, 0o600, dir_fd=self.folder), "wb") as file:
            file.writelines(pieces)
        return name

    def discard(self, content: str) -> None:
        try:
            if is_file(content):
                os.unlink(content, dir_fd=self.folder)
        except OSError:
            pass  # Pruning removes it with its segment.

    def close(self) -> None:
        os.close(self.log)
        os.close(self.folder)

    def _fresh_name(self) -> str:
        self._count += 1
        return f"{self._prefix}-{self._count}"


def remove(store: int, name: str) -> None:
    """A segment holds no folders. Its log goes first, so that no log outlives what it names."""
    try:
        folder = os.open(name, READ_FOLDER, dir_fd=store)
        try:
            for entry in sorted(os.listdir(folder), key=lambda entry: entry != LOG):
                os.unlink(entry, dir_fd=folder)
        finally:
            os.close(folder)
        os.rmdir(name, dir_fd=store)
    except OSError:
        pass  # gone already, or a command is still adding to it


def copy(source: int, target: int, size: int) -> None:
    """By reflink where the file system can. Holes stay holes, and a large copy never fills the disk."""
    if size > CHUNK:
        try:
            if sys.platform == "linux":
                fcntl.ioctl(target, FICLONE, source)
                return
        except OSError:
            pass  # This file system has no reflinks.
        disk = os.fstatvfs(target)
        if os.fstat(source).st_blocks * 512 + CHUNK > disk.f_bavail * disk.f_frsize:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.ftruncate(target, size)  # It may end in a hole.
    for at, length in data_ranges(source, size):
        data = os.pread(source, length, at)
        while data:
            written = os.pwrite(target, data, at)
            at, data = at + written, data[written:]


def data_ranges(fd: int, size: int) -> Iterator[tuple[int, int]]:
    """The offset and length of each piece of a file, up to CHUNK long, less the holes of a large file."""
    start = 0
    while start < size:
        end = size
        try:
            if size > CHUNK:
                start = os.lseek(fd, start, os.SEEK_DATA)
                end = min(os.lseek(fd, start, os.SEEK_HOLE), size)
        except OSError as error:  # Any other error means that the file system does not report holes.
            if error.errno == errno.ENXIO:  # the rest is a hole
                return
        for at in range(start, end, CHUNK):
            yield at, min(CHUNK, end - at)
        start = end
