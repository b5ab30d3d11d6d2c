"""Says which paths may have changed: by inotify, and by `lstat` where that is missing or out of watches."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from sandbox import files

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 2, 4, 8, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED, _DONT_FOLLOW = 0x4000, 0x8000, 0x2000000
# A folder reports only its names, so a build's writes cost nothing. A file that matters is watched itself,
# which also shows a write through another hard link.
_NAMES = _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
_CONTENT = _MODIFY | _ATTRIB | _CLOSE_WRITE
BATCH = 256  # paths polled around each command, and paths swept at each tick


class Change(NamedTuple):
    path: str
    replaced: bool = False  # the name is known to lead to another file, or to none
    listing: bool = False  # some entry of this folder changed


class Monitor:
    """Starts out polling, because closing an inotify descriptor takes longer than a short command."""

    def __init__(self) -> None:
        self.fd: int | None = None
        self._add_watch: Callable[[int, bytes, int], int] | None = None
        self._watched: dict[int, dict[str, bool]] = {}  # descriptor: {path: is a folder}
        self._descriptors: dict[str, int] = {}
        self._stamps: dict[str, tuple[files.Stamp | None, bool]] = {}  # path: (stamp, is a folder)
        self._near: dict[str, None] = {}  # polled around each command
        self._far: deque[str] = deque()  # the rest, swept in turn
        self._due: list[Change] = []

    @property
    def backlog(self) -> int:
        return len(self._far)

    def add(self, path: str, status: os.stat_result, folder: bool, *, urgent: bool = False) -> None:
        """`status` is from before the caller read the path, so that no change falls between."""
        if self._notify(path, folder):
            if not folder and not _is_as(path, files.stamp(status)):
                self._due.append(Change(path))
            return
        if path not in self._stamps:
            if len(self._near) < (2 * BATCH if urgent else BATCH):
                self._near[path] = None
            else:
                self._far.append(path)
        self._stamps[path] = files.settled(status), folder

    def start_inotify(self) -> None:
        if sys.platform != "linux" or self.fd is not None:
            return
        import ctypes

        libc = ctypes.CDLL(None)
        fd = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if fd < 0:
            return
        self.fd, self._add_watch = fd, libc.inotify_add_watch
        for path, (seen, folder) in list(self._stamps.items()):
            if self._notify(path, folder):
                del self._stamps[path]
                if not _is_as(path, seen):
                    self._due.append(Change(path, listing=folder))
        left = list(self._stamps)
        self._near, self._far = dict.fromkeys(left[:BATCH]), deque(left[BATCH:])

    def changes(self) -> list[Change]:
        """All that changed since the last call, but for what only `sweep` sees."""
        found, self._due = self._due, []
        found += self._events()
        for path in list(self._near):
            found += self._poll(path)
            if path not in self._stamps:
                del self._near[path]
        return found

    def sweep(self, count: int) -> list[Change]:
        found: list[Change] = []
        for _ in range(min(count, len(self._far))):
            found += self._poll(path := self._far.popleft())
            if path in self._stamps:
                self._far.append(path)
        return found

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
        self.fd = self._add_watch = None

    def _notify(self, path: str, folder: bool) -> bool:
        if self.fd is None or self._add_watch is None:
            return False
        mask = _NAMES if folder else _CONTENT
        descriptor = self._add_watch(self.fd, os.fsencode(path), _DONT_FOLLOW | mask)
        if descriptor < 0:
            return False
        self._watched.get(self._descriptors.get(path, -1), {}).pop(path, None)
        self._watched.setdefault(descriptor, {})[path] = folder
        self._descriptors[path] = descriptor
        return True

    def _poll(self, path: str) -> Iterator[Change]:
        seen, folder = self._stamps[path]
        try:
            status = os.lstat(path)
        except OSError:
            del self._stamps[path]
            yield Change(path)
            return
        if files.stamp(status) != seen:
            self._stamps[path] = files.settled(status), folder
            yield Change(path, listing=folder)

    def _events(self) -> Iterator[Change]:
        if self.fd is None:
            return
        data = b""
        try:
            data = os.read(self.fd, 1 << 16)
            # One more read takes a full queue. What comes later waits, so a flood cannot hold the caller.
            data += os.read(self.fd, 1 << 23) if len(data) > 1 << 15 else b""
        except BlockingIOError:
            pass
        words, at = memoryview(data).cast("i"), 0
        while at < len(words):
            descriptor, mask, _, size = words[at : at + 4]
            name = os.fsdecode(data[4 * at + 16 : 4 * at + 16 + size].rstrip(b"\0"))
            at += 4 + size // 4
            if mask & _OVERFLOW:
                yield from (
                    Change(p, listing=f) for paths in self._watched.values() for p, f in paths.items()
                )
            elif mask & _IGNORED:
                for path in self._watched.pop(descriptor, ()):
                    del self._descriptors[path]
                    yield Change(path)
            else:
                for path in self._watched.get(descriptor, ()):
                    yield Change(f"{path}/{name}", replaced=True) if name else Change(path)


def _is_as(path: str, seen: files.Stamp | None) -> bool:
    try:
        return files.stamp(os.lstat(path)) == seen
    except OSError:
        return False
