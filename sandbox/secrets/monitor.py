"""Says which paths may have changed: by inotify, and by `lstat` where that is missing or out of watches."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from sandbox.common import files

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 2, 4, 8, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED, _DONT_FOLLOW = 0x4000, 0x8000, 0x2000000
# A folder reports only its names, so a build's writes cost nothing. A file that matters is watched itself.
_NAMES = _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
_CONTENT = _MODIFY | _ATTRIB | _CLOSE_WRITE

WATCH_SHARE = 8  # folders get one in so many of the user's inotify watches; editors need the rest
FILE_WATCHES = 256  # beyond that share
POLLED = 256  # without inotify: the paths nearest the root, looked at every time
SWEEP_RATE = 2500  # other unwatched paths looked at for each second that has passed, in turn
INOTIFY_DELAY = 0.05  # seconds; closing an inotify descriptor takes longer than a short command


class Change(NamedTuple):
    path: str
    listing: bool = False  # some entry of this folder changed


class Monitor:
    def __init__(self) -> None:
        self._fd: int | None = None
        self._add_watch: Callable[[int, bytes, int], int] | None = None
        self._max_watches = 0
        self._watched: dict[int, dict[str, bool]] = {}  # descriptor: {path: is a folder}
        self._descriptors: dict[str, int] = {}
        self._stamps: dict[str, tuple[files.Stamp | None, bool]] = {}  # unwatched path: (stamp, is a folder)
        self._polled: dict[str, None] = {}
        self._swept: deque[str] = deque()
        self._due: list[Change] = []
        self._last = time.monotonic()
        self._start_at: float | None = self._last + INOTIFY_DELAY

    def add(self, path: str, status: os.stat_result, *, folder: bool) -> None:
        """`status` is from before the caller read the path, so that no change falls between."""
        if self._watch(path, folder):
            if not folder and not _is_as(path, files.stamp(status)):
                self._due.append(Change(path))
            return
        if path not in self._stamps:
            if len(self._polled) < (0 if self._fd is not None and folder else POLLED * (1 if folder else 2)):
                self._polled[path] = None
            else:
                self._swept.append(path)
        self._stamps[path] = files.stable_stamp(status), folder

    def postpone(self) -> None:
        """All was just looked at, so inotify can wait a little longer."""
        self._last = time.monotonic()
        if self._start_at is not None:
            self._start_at = self._last + INOTIFY_DELAY

    def changes(self, *, start: bool = True) -> list[Change]:
        """`start`: more calls are to come, so inotify is worth starting."""
        now = time.monotonic()
        if start and self._start_at is not None and now >= self._start_at:
            self._start_at = None
            self._start_inotify()
        found, self._due = self._due, []
        found += self._events()
        for path in list(self._polled):
            found += self._poll(path)
            if path not in self._stamps:
                del self._polled[path]
        for _ in range(min(1 + int(min(now - self._last, 10) * SWEEP_RATE), len(self._swept))):
            found += self._poll(path := self._swept.popleft())
            if path in self._stamps:
                self._swept.append(path)
        self._last = now
        return found

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = self._add_watch = self._start_at = None

    def _start_inotify(self) -> None:
        if sys.platform != "linux":
            return
        import ctypes

        libc = ctypes.CDLL(None)
        if (fd := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
            return
        self._fd, self._add_watch = fd, libc.inotify_add_watch
        self._max_watches = _watch_limit() // WATCH_SHARE
        for path, (seen, folder) in list(self._stamps.items()):
            if self._watch(path, folder):
                del self._stamps[path]
                if not _is_as(path, seen):
                    self._due.append(Change(path, listing=folder))
        self._polled, self._swept = {}, deque(self._stamps)

    def _watch(self, path: str, folder: bool) -> bool:
        if self._fd is None or self._add_watch is None:
            return False
        room = self._max_watches + (0 if folder else FILE_WATCHES)
        if len(self._watched) >= room and path not in self._descriptors:
            return False
        mask = _NAMES if folder else _CONTENT
        descriptor = self._add_watch(self._fd, os.fsencode(path), _DONT_FOLLOW | mask)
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
            self._stamps[path] = files.stable_stamp(status), folder
            yield Change(path, listing=folder)

    def _events(self) -> Iterator[Change]:
        if self._fd is None:
            return
        data = b""
        try:
            data = os.read(self._fd, 1 << 16)
            # One more read takes a full queue. What comes later waits, so a flood cannot hold the caller.
            data += os.read(self._fd, 1 << 23) if len(data) > 1 << 15 else b""
        except BlockingIOError:
            pass  # No event is waiting.
        words, at = memoryview(data).cast("i"), 0
        while at < len(words):
            descriptor, mask, _, size = words[at : at + 4]
            name = os.fsdecode(data[4 * at + 16 : 4 * at + 16 + size].rstrip(b"\0"))
            at += 4 + size // 4
            if mask & _OVERFLOW:
                yield from (Change(*item) for paths in self._watched.values() for item in paths.items())
            elif mask & _IGNORED:
                for path in self._watched.pop(descriptor, ()):
                    del self._descriptors[path]
                    yield Change(path)
            else:
                for path in self._watched.get(descriptor, ()):
                    yield Change(f"{path}/{name}" if name else path)


def _watch_limit() -> int:
    try:
        with open("/proc/sys/fs/inotify/max_user_watches", "rb") as file:
            return int(file.read())
    except (OSError, ValueError):
        return 8192  # the kernel's lowest default


def _is_as(path: str, seen: files.Stamp | None) -> bool:
    try:
        return files.stamp(os.lstat(path)) == seen
    except OSError:
        return False
