"""What a thread's turns changed in the user's files, and taking it back."""

from typing import TYPE_CHECKING

from agent.session.model import Model
from agent.session.reporter import Reporter
from agent.threads import branches
from agent.threads.log import Thread
from agent.threads.recording import Recording
from agent.threads.undo import report
from agent.tools.seen import Seen
from sandbox import History, UndoResult

if TYPE_CHECKING:
    from sandbox.journal.results import Confirm, Resolve


class Changes:
    def __init__(
        self,
        history: History,
        recording: Recording,
        thread: Thread,
        model: Model,
        reporter: Reporter,
        seen: Seen,
    ) -> None:
        self._history, self._thread, self._model, self._reporter = history, thread, model, reporter
        self._home = history.permissions.agent_home
        self._seen = seen
        self.turn = recording.turn
        self.brokered_history = recording.brokered_history
        self.warm_up = recording.warm_up

    def diff(self, whole_thread: bool = False) -> bytes:
        return self._history.diff(whole_thread)

    def undo(
        self, resolve: "Resolve | None", *, confirm: "Confirm | None" = None, redo: bool = False
    ) -> UndoResult:
        revert = self._history.redo if redo else self._history.undo
        return report(revert(resolve, confirm=confirm), self._model.tell, self._reporter.emit)

    def messages(self) -> list[branches.Message]:
        return branches.messages(self._home, self._thread.id)

    def changed_since(self, message: branches.Message) -> bool:
        """Whether the next undo would take back something that came after the message."""
        # A turn's number is used again once the journal has dropped it.
        turns = [later.turn for later in self.messages()[message.number - 1 :] if later.turn]
        return bool(turns) and self._history.next_to_undo() >= min(turns)

    def rewind(self, message: branches.Message) -> None:
        """The conversation alone."""
        with self._model.between_turns():
            self._reporter.emit(branches.rewind(self._thread, self._home, message))
            self._model.reload()
            self._seen.forget()
