"""Undo, with a note for the model and a line in the audit record."""

from collections.abc import Callable
from contextlib import closing

from agent.config import Settings
from agent.context.items import note
from agent.events import Emit, FilesChanged
from agent.threads.audit import Audit
from agent.threads.checkpoints import CheckpointError, Checkpoints, UndoResult
from agent.threads.journal import StorageError
from agent.threads.log import Thread, ThreadInfo, ThreadInUse
from agent.threads.resume import restore

Resolve = Callable[[list[str]], bool] | None


def revert(
    checkpoints: Checkpoints, resolve: Resolve, *, redo: bool, tell: Callable[[str], None], emit: Emit
) -> UndoResult:
    result = checkpoints.redo(resolve) if redo else checkpoints.undo(resolve)
    if result.title is not None:
        tell(result.summary)
        emit(FilesChanged(tuple(result.restored), "redo" if redo else "undo"))
    return result


def revert_stored(info: ThreadInfo, given: Settings, resolve: Resolve, *, redo: bool) -> UndoResult:
    """For a thread that is not open. Holding its lock keeps a turn from starting meanwhile."""
    home = given.home
    try:
        thread = Thread(home, info.workspace, info.id)
    except ThreadInUse:
        advice = f"Type /{'redo' if redo else 'undo'} there, or close it first."
        raise CheckpointError(f"Thread {info.id[:8]} is open in another process. {advice}") from None
    with closing(thread), closing(Audit(home, info.id, str)) as audit:
        checkpoints = Checkpoints(
            home, info.workspace, info.id, restore(thread, info.workspace, given).permissions
        )
        result = revert(
            checkpoints,
            resolve,
            redo=redo,
            tell=lambda text: thread.append("note", note(text)),
            emit=audit.record,
        )
        try:
            thread.save()
        except StorageError as error:
            raise CheckpointError(f"{result.summary} The model could not be told. {error}") from None
    return result
