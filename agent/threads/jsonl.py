"""An append-only, versioned file of JSON lines with one writer."""

import fcntl
import json
import os
import threading
from collections.abc import Generator
from typing import Any

from agent.config.store import private_dir
from policies import PolicyError

VERSION = 1


class StorageError(Exception):
    """A record could not be written. It is kept, and goes out with the next write."""


def encode(record: dict[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":")) + "\n"


def read(path: str) -> Generator[dict[str, Any], None, None]:
    """The header, then each record. A last line with no end is a write that was cut short."""
    with open(path, "rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):
                return
            try:
                record = json.loads(line.decode())
                version = record["version"] if number == 1 else record["type"] and VERSION
            except (ValueError, KeyError, TypeError):
                raise PolicyError(
                    f"Line {number} of {path} is damaged. Repair or remove that line."
                ) from None
            if version != VERSION:
                raise PolicyError(f"{path} has format {version}, and this release reads {VERSION}. Upgrade.")
            yield record


class JsonLines:
    """The file is made by the first `flush`, so a session in which nothing was said leaves none."""

    def __init__(self, path: str | None, header: dict[str, Any]) -> None:
        self._path = path  # None stores nothing
        self.header = {"version": VERSION, **header}
        self._descriptor: int | None = None
        self._pending = bytearray()
        self._lock = threading.Lock()  # the proxy's thread records too

    def open(self) -> None:
        """Takes the file's lock, or raises BlockingIOError, and drops a torn last line."""
        assert self._path is not None
        private_dir(os.path.dirname(self._path))
        descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            size = _whole_lines(descriptor)
            if size != os.fstat(descriptor).st_size:
                os.ftruncate(descriptor, size)
        except OSError:
            os.close(descriptor)
            raise
        self._descriptor = descriptor
        if not size:
            self._pending[:0] = encode(self.header).encode()

    def add(self, line: str) -> None:
        with self._lock:
            if self._path is not None:
                self._pending += line.encode()

    def flush(self) -> None:
        try:
            with self._lock:
                if self._pending and self._descriptor is None:
                    self.open()
                while self._pending and self._descriptor is not None:
                    del self._pending[: os.write(self._descriptor, self._pending)]
        except OSError as error:
            raise StorageError(
                f"Cannot write {self._path}: {error.strerror}. Free some space, or point AGENT_HOME "
                "at a writable folder; `agent exec --ephemeral` stores nothing."
            ) from None

    def close(self) -> None:
        with self._lock:
            if self._descriptor is not None:
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a child may hold a copy of the descriptor
                os.close(self._descriptor)
            self._path = self._descriptor = None
            self._pending.clear()


def _whole_lines(descriptor: int) -> int:
    end = os.fstat(descriptor).st_size
    while end:
        start = max(0, end - (64 << 10))
        if (newline := os.pread(descriptor, end - start, start).rfind(b"\n")) >= 0:
            return start + newline + 1
        end = start
    return 0
