"""Undo for a thread that is not open: restores the files, and leaves a note for the model."""

from collections.abc import Callable
from contextlib import closing

from agent.config import Settings
from agent.context.items import note
from agent.events import FilesChanged
from agent.threads.audit import Audit
from agent.threads.checkpoints import CheckpointError, Checkpoints, UndoResult
from agent.threads.journal import StorageError
from agent.threads.log import Thread, ThreadInfo
from agent.threads.resume import restore


def revert(
    info: ThreadInfo, given: Settings, resolve: Callable[[list[str]], bool], *, redo: bool
) -> UndoResult:
    with closing(
        Thread(given.home, info.workspace, info.id)
    ) as thread:  # its lock keeps a turn from starting
        permissions = restore(thread, info.workspace, given).permissions
        checkpoints = Checkpoints(given.home, info.workspace, info.id, permissions)
        result = checkpoints.redo(resolve) if redo else checkpoints.undo(resolve)
        if result.title is not None:
            thread.append("note", note(result.summary))
            with closing(Audit(given.home, info.id, str)) as audit:
                audit.record(FilesChanged(tuple(result.restored), "redo" if redo else "undo"))
            try:
                thread.save()
            except StorageError as error:
                raise CheckpointError(f"{result.summary} The model could not be told. {error}") from None
    return result
