"""Lets any thread stop the turn, and whatever it is waiting for."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agent.events import Failure


class Stopped(Exception):
    """The turn ends here, unfinished."""

    def __init__(self, cause: Failure, message: str) -> None:
        super().__init__(message)
        self.cause: Failure = cause


class Interrupt:
    def __init__(self, parent: "Interrupt | None" = None) -> None:
        self._parent = parent
        self._lock = threading.Lock()
        self._stoppers: list[Callable[[], object]] = []
        self.reason: Stopped | None = None

    def set(self, reason: Stopped) -> None:
        with self._lock:
            self.reason = self.reason or reason
            for stop in self._stoppers:
                stop()

    def clear(self) -> None:
        with self._lock:
            self.reason = self._parent.reason if self._parent else None

    @contextmanager
    def child(self) -> Iterator["Interrupt"]:
        """A subagent's. It is set whenever this one is, and clearing it does not undo that."""
        child = Interrupt(self)
        with self.stopping(lambda: child.set(self.reason) if self.reason else None):
            yield child

    def check(self) -> None:
        if self.reason:
            raise self.reason

    @contextmanager
    def stopping(self, stop: Callable[[], object]) -> Iterator[None]:
        """Calls `stop` if an interrupt has come, or comes inside the block."""
        with self._lock:
            self._stoppers.append(stop)
            if self.reason:
                stop()
        try:
            yield
        finally:
            with self._lock:
                self._stoppers.remove(stop)
