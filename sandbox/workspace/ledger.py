"""What one session must tell the next. It lies in our home, where no command can forge it."""

import fcntl
import os
import time
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from policies.errors import PolicyError
from policies.paths import depth, entries
from sandbox import files

VERSION = "1"
GRACE = 2 * 10**9  # ns that a command may outlive the last heartbeat of a killed agent
_MAX_BYTES = 1 << 26


class Session(NamedTuple):
    """Another sandbox with the same home, alive or killed."""

    roots: list[str]
    known: frozenset[str]  # the stamps of the guarded files that it has accepted, and what it was granted
    since: int  # ns; when it started
    until: int  # ns; what changed later is not its commands' work
    marker: str
    alive: bool

    def may_have_planted(self, path: str, status: os.stat_result) -> bool:
        unseen = text(files.identity(status)) not in self.known
        return unseen and status.st_ctime_ns <= self.until and bool(depth(path, self.roots))

    def was_granted(self, path: str, status: os.stat_result) -> bool:
        """Whether the user has opened the path to its running commands, or had when they wrote this."""
        is_open = bool(self.until) and not self.known.isdisjoint(files.lineage(path))
        return self.alive and (is_open or f"+{text(files.identity(status))}" in self.known)


def text(stamp: files.Stamp) -> str:
    return " ".join(map(str, stamp))


class Ledger:
    """One small file for each fact, so that many agents share it without a lock."""

    def __init__(self, agent_home: str) -> None:
        self._home, self._since = agent_home, time.time_ns() - files.CLOCK_SLACK
        self._marker: tuple[int, str] | None = None

    def get(self, kind: str, path: str) -> list[str]:
        return self._find(kind, path)[1][1:]

    def paths(self, kind: str) -> list[str]:
        return [path for entry in entries(f"{self._home}/watch/{kind}") for path in _load(entry.path)[:1]]

    def has(self, kind: str, path: str, value: str = "") -> bool:
        return self.get(kind, path) == [value]

    def put(self, kind: str, path: str, value: str = "", *more: str) -> None:
        place, before = self._find(kind, path)
        if before != (fields := [path, value, *more]) and (written := self._write(place, fields)):
            os.close(written)

    def announce(self, roots: Iterable[str], known: Iterable[str]) -> None:
        """Leaves a locked marker. One found unlocked was left by a killed agent."""
        place = self._marker[1] if self._marker else f"{self._home}/watch/sessions/{os.urandom(8).hex()}"
        lines = "\n".join(line for line in known if "\n" not in line)
        if written := self._write(place, [str(self._since), lines, *roots]):
            if self._marker:
                os.close(self._marker[0])
            self._marker = written, place

    def beat(self, busy: bool) -> None:
        """The marker's mtime says when commands last ran; zero, that none is running."""
        if self._marker:
            try:
                os.utime(self._marker[0], None if busy else (0, 0))
            except OSError:
                pass

    def sessions(self) -> list[Session]:
        found = []
        for entry in entries(f"{self._home}/watch/sessions"):
            if self._marker and entry.path == self._marker[1]:
                continue
            status, alive = _probe(entry.path)
            since, known, *roots = _load(entry.path) or ["0", ""]
            if status and (alive or (status.st_mtime_ns and any(map(os.path.isdir, roots)))):
                until = status.st_mtime_ns and (2**63 if alive else status.st_mtime_ns + GRACE)
                found.append(
                    Session(roots, frozenset(known.split("\n")), int(since), until, entry.path, alive)
                )
            elif status:
                remove(entry.path)
        return found

    def close(self) -> None:
        if self._marker:
            remove(self._marker[1])
            os.close(self._marker[0])
        self._marker = None

    def _find(self, kind: str, path: str) -> tuple[str, list[str]]:
        # Two paths that share a name could erase each other's fact, so a taken name is passed over.
        place = f"{self._home}/watch/{kind}/{zlib.crc32(os.fsencode(path)):08x}"
        while (fields := _load(place)) and fields[0] != path:
            place += "+"
        return place, fields

    def _write(self, place: str, fields: list[str]) -> int | None:
        """A locked descriptor of the new file. None if our home is full or read-only: the watch goes on."""
        temporary, fd = f"{self._home}/watch/{os.urandom(8).hex()}.tmp", None
        try:
            if not os.path.isdir(os.path.dirname(place)):
                for folder in (self._home, os.path.dirname(temporary), os.path.dirname(place)):
                    os.makedirs(folder, 0o700, exist_ok=True)
            fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            fcntl.flock(fd, fcntl.LOCK_EX)
            with open(fd, "wb", closefd=False) as file:
                file.write(os.fsencode("\0".join([VERSION, *fields])))
            os.rename(temporary, place)
        except OSError:
            if fd is not None:
                os.close(fd)
                remove(temporary)
            return None
        return fd


def _probe(marker: str) -> tuple[os.stat_result | None, bool]:
    """Its status, and whether its session lives."""
    try:
        with open(marker, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return os.fstat(file.fileno()), True
            status = os.fstat(file.fileno())
            return (status, False) if status.st_nlink else (os.stat(marker), True)  # just replaced
    except OSError:
        return None, False


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        pass


def _load(place: str) -> list[str]:
    version, *fields = os.fsdecode(files.read(place, _MAX_BYTES) or b"").split("\0")
    if version.isdecimal() and int(version) > int(VERSION):
        raise PolicyError(f"{place} was written by a newer version of agent. Upgrade, or remove that file.")
    return fields
