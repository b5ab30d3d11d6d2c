"""Undo for every turn: a snapshot before its first change and one at its end, kept in our home.

Nothing here runs git or any other program, and nothing heavy is imported until a snapshot is taken.
"""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from agent.threads.checkpoints.trees import CheckpointError, Conflict, UndoResult
from policies import Permissions

if TYPE_CHECKING:
    from agent.threads.checkpoints.history import History, Resolve

__all__ = ["CheckpointError", "Checkpoints", "Conflict", "UndoResult"]

HEAD_START = 0.1  # seconds that the request has to itself; a turn that ends sooner costs nothing


class _Pending:
    """A turn's first snapshot, on its way."""

    def __init__(self, title: str) -> None:
        self.title = " ".join(title.split())[:80]
        self.hurry, self.done = threading.Event(), threading.Event()
        self.thread: threading.Thread | None = None
        self.snapshot = b""
        self.error = CheckpointError("The checkpoint failed.")
        self.needed = self.dropped = False
        self.turn_id = 0


class Checkpoints:
    def __init__(
        self,
        home: str,
        workspace: str,
        thread_id: str,
        permissions: Permissions,
        stop_commands: Callable[[], None] = lambda: None,
    ) -> None:
        self._stop_commands = stop_commands
        self._home, self._workspace, self._thread_id = home, workspace, thread_id
        self.permissions = permissions  # what the sandbox enforces; assign to it when that changes
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._pending: _Pending | None = None
        self._baseline = b""

    def _history(self) -> "History":
        from agent.threads.checkpoints.history import History

        return History(self._home, self._thread_id, self.permissions._replace(workspace=self._workspace))

    def warm_up(self) -> None:
        """A workspace's first snapshot reads every file, so it is best begun while the user still types."""
        if self.permissions.mode != "read-only":
            self._start(_Pending(""))

    def begin_turn(self, title: str) -> None:
        """Returns at once, and takes the snapshot while the model thinks."""
        self._pending = _Pending(title)
        if self.permissions.mode != "read-only":
            self._start(self._pending)

    def _start(self, pending: _Pending) -> None:
        pending.thread = threading.Thread(target=self._take, args=(pending,), name="checkpoint", daemon=True)
        pending.thread.start()

    def _take(self, pending: _Pending) -> None:
        try:
            pending.hurry.wait(HEAD_START)
            if not pending.dropped:
                pending.snapshot = self._history().snapshot(self._closed)
        except CheckpointError as error:
            pending.error = error
        finally:
            pending.done.set()

    def wait(self, interrupted: Callable[[], bool] = lambda: False) -> None:
        """Call before anything that may change files. Raises once a turn if there is no checkpoint."""
        with self._lock:
            pending = self._pending
            if pending is None or pending.needed:
                return
            pending.hurry.set()
            if pending.thread is None:
                self._start(pending)
            while not pending.done.wait(0.02):
                if interrupted():
                    return
            pending.needed = True
            if not pending.snapshot:
                raise pending.error
            self._baseline = self._baseline or pending.snapshot
            pending.turn_id = self._history().open_turn(pending.title, self._baseline, pending.snapshot)

    def end_turn(self) -> list[str]:
        """Records and returns what the turn changed, so that the user's later changes can be told from it."""
        pending, self._pending = self._pending, None
        if pending:
            pending.dropped = True
            pending.hurry.set()
            if pending.turn_id:
                return self._history().close_turn(pending.turn_id)
        return []

    def close(self) -> None:
        self._closed.set()
        self.end_turn()

    def undo(self, resolve_conflict: "Resolve | None" = None) -> UndoResult:
        """`resolve_conflict` gets the paths that were changed again since: True overwrites, False keeps."""
        return self._history().revert(resolve_conflict, self._stop_commands, redo=False)

    def redo(self, resolve_conflict: "Resolve | None" = None) -> UndoResult:
        return self._history().revert(resolve_conflict, self._stop_commands, redo=True)

    def diff(self, whole_thread: bool = False) -> bytes:
        """The last turn that changed files, or the whole thread, as a patch that `git apply` takes."""
        return self._history().patch(whole_thread)

    def changed_paths(self, whole_thread: bool = False) -> list[str]:
        """The paths in `diff`, relative to the workspace."""
        return self._history().changed_paths(whole_thread)
