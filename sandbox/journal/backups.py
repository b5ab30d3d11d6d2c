"""Keeps a file's content in a segment, by the cheapest way that is sure to hold it as it is now."""

from __future__ import annotations

import os
import stat

from sandbox.journal.quota import Quota
from sandbox.journal.records import LOST, NONE
from sandbox.journal.segment import CHUNK, READ_FILE, Segment

INLINE = 256  # bytes of one of git's files that go into the log itself
GIT_REPLACES = (".git/index", ".git/packed-refs")  # Git never writes these in place, and they can be large.


def is_git_state(path: str) -> bool:
    """Whether it may hold refs, reflogs or the index, which are undone by their meaning."""
    _, found, inside = path.partition(".git/")
    name = f"/{inside}"
    return bool(found) and (name.endswith(("/HEAD", "/index", "/packed-refs")) or "/refs/" in name)


def packed_refs_of(path: str) -> list[str]:
    """The `packed-refs` that may hold the ref at `path`. A submodule's name can contain `refs` too."""
    found: list[str] = []
    at = path.find(".git/")
    while at >= 0 and (at := path.find("/refs/", at + 1)) >= 0:
        found.append(f"{path[:at]}/packed-refs")
    return found


class Backups:
    """Each method returns a record's content."""

    def __init__(self, segment: Segment, roots: dict[str, int], quota: Quota) -> None:
        self.segment, self._roots, self._quota = segment, roots, quota
        # By path and inode: the ctime at the latest copy, and that copy.
        self._large: dict[tuple[str, int], tuple[int, str]] = {}

    def going(self, parent: int, name: str, place: str, status: os.stat_result) -> str:
        """What is about to lose its name."""
        if stat.S_ISLNK(status.st_mode):
            return "=" + os.readlink(name.rstrip("/"), dir_fd=parent)
        if not stat.S_ISREG(status.st_mode):
            return NONE
        alone = status.st_nlink == 1 or place.endswith(GIT_REPLACES)  # else it could change by another name
        return (alone and self._link(place, status)) or self.copy(parent, name, status)

    def copy(self, parent: int, name: str, status: os.stat_result) -> str:
        return self._copy(status, name, READ_FILE, parent)

    def changing(self, fd: int, place: str, status: os.stat_result) -> str:
        """A large file, such as a database, is copied again only if it has changed."""
        path = f"/proc/self/fd/{fd}"
        if status.st_size <= CHUNK:
            return self._copy(status, path, os.O_RDONLY, None)
        changed, content = self._large.get((place, status.st_ino), (0, ""))
        if changed == status.st_ctime_ns and os.access(content, os.F_OK, dir_fd=self.segment.folder):
            return content
        if content:  # so that its copies do not pile up to the limit
            self._quota.trim()
        # Within one tick of the clock, a file can change again and keep its ctime.
        changed = status.st_ctime_ns if status.st_ctime_ns < self.segment.now() else 0
        fresh = self._copy(status, path, os.O_RDONLY, None)
        self._large[place, status.st_ino] = changed, fresh
        return fresh

    def git_state(self, place: str, status: os.stat_result) -> str:
        """One of git's files, or LOST. Only what is really at that place is read."""
        try:
            if not stat.S_ISREG(status.st_mode) or os.path.realpath(place) != place:
                return NONE
            if place.removesuffix(".lock").endswith(GIT_REPLACES) and (content := self._link(place, status)):
                return content
            with open(os.open(place, READ_FILE), "rb", buffering=0) as source:
                if not os.path.samestat(os.fstat(source.fileno()), status):
                    return LOST
                if status.st_size <= INLINE and b"\0" not in (data := source.read(INLINE)):
                    return "=" + data.decode("utf-8", "surrogateescape")
                return self._copy_open(source.fileno(), status)
        except OSError:
            return LOST

    def _link(self, place: str, status: os.stat_result) -> str | None:
        for root, fd in self._roots.items():
            if place.startswith(f"{root}/"):
                return self.segment.link(fd, place[len(root) + 1 :], status)
        return None

    def _copy(self, status: os.stat_result, path: str, flags: int, parent: int | None) -> str:
        source = os.open(path, flags, dir_fd=parent)
        try:
            return self._copy_open(source, status)
        finally:
            os.close(source)

    def _copy_open(self, source: int, status: os.stat_result) -> str:
        """Every copy counts against the limit. That of a small file has no holes."""
        size = max(status.st_blocks * 512, status.st_size if status.st_size <= CHUNK else 0)
        self._quota.take(size)
        try:
            return self.segment.copy(source)
        except OSError:
            self._quota.give_back(size)
            raise
