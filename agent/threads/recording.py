"""Marks a thread's turns in its history, and scans where no broker sees the changes."""

from collections.abc import Iterator
from contextlib import contextmanager

from agent.events import Emit, FilesChanged, Notice
from agent.interrupt import Interrupt
from agent.threads.log import Thread
from sandbox import History, Sandbox, UndoError


class Recording:
    def __init__(
        self, history: History | None, box: Sandbox, thread: Thread, emit: Emit, interrupt: Interrupt
    ) -> None:
        """With no history, nothing is kept."""
        self._history, self._box, self._emit, self._interrupt = history, box, emit, interrupt
        self._thread = thread

    def brokered_history(self) -> History | None:
        """The history, if it knows who made each change."""
        return self._history if self._box.records_changes else None

    def warm_up(self) -> None:
        """Without a broker, a turn's first change waits for a scan. This starts on one."""
        if self._history and not self._box.records_changes and self._box.permissions.mode != "read-only":
            self._history.scanner.prepare()

    @contextmanager
    def turn(self, title: str) -> Iterator[None]:
        with self._reporting("This turn cannot be undone. "):
            if self._history:
                self._history.permissions = self._box.permissions
                self._history.begin_turn(title)
                self._thread.mark(turn=self._history.turn)  # for a rewind with files
                self.warm_up()
        try:
            yield
        finally:
            with self._reporting(""):
                if self._history and any(changed := self._history.end_turn()):
                    self._emit(FilesChanged(changed.paths, "turn", changed.unseen, changed.commands))

    def before_change(self) -> None:
        if not self._box.records_changes:
            self._scan()

    @contextmanager
    def outside_sandbox(self) -> Iterator[None]:
        """No broker sees what an unsandboxed command changes."""
        self._scan()
        try:
            yield
        finally:
            with self._reporting("This command cannot be undone. "):
                if self._history and self._box.records_changes:
                    self._history.end_scan()

    def _scan(self) -> None:
        if self._history:
            self._history.begin_scan(lambda: bool(self._interrupt.reason))

    @contextmanager
    def _reporting(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except UndoError as error:
            self._emit(Notice(f"{consequence}{error}"))
