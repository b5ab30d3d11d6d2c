"""What a thread's turns changed in the user's files, and taking it back."""

from typing import TYPE_CHECKING

from agent.session.model import Model
from agent.session.reporter import Reporter
from agent.threads.recording import Recording
from agent.threads.undo import report
from sandbox import History, UndoResult

if TYPE_CHECKING:
    from sandbox.journal.undo import Confirm, Resolve


class Changes:
    def __init__(self, history: History, recording: Recording, model: Model, reporter: Reporter) -> None:
        self._history, self._model, self._reporter = history, model, reporter
        self.turn = recording.turn
        self.warm_up = recording.warm_up

    def diff(self, whole_thread: bool = False) -> bytes:
        return self._history.diff(whole_thread)

    def undo(
        self, resolve: "Resolve | None", *, confirm: "Confirm | None" = None, redo: bool = False
    ) -> UndoResult:
        revert = self._history.redo if redo else self._history.undo
        return report(revert(resolve, confirm=confirm), self._model.tell, self._reporter.emit)
