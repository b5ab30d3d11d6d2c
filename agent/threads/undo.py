"""Undo, with a note for the model and a line in the audit record."""

import os
from collections.abc import Callable
from contextlib import closing

from agent.config import Settings
from agent.context.items import note
from agent.events import Emit, FilesChanged
from agent.threads.audit import Audit
from agent.threads.journal import StorageError
from agent.threads.log import Thread, ThreadInfo, ThreadInUse, find_thread
from agent.threads.resume import restore
from agent.threads.runs import RUNS
from policies import PolicyError
from sandbox import History, UndoError, UndoResult

Revert = Callable[[History], UndoResult]


def report(result: UndoResult, tell: Callable[[str], None], emit: Emit) -> UndoResult:
    if result.title is not None and not result.dry_run:
        tell(result.summary)
        paths = sorted({*result.restored, *result.removed, *(path for pair in result.moved for path in pair)})
        emit(FilesChanged(tuple(paths), "redo" if result.redo else "undo"))
    return result


def history_of(settings: Settings, name: str, workspace: str = "") -> History:
    permissions = settings.permissions._replace(workspace=workspace or settings.permissions.workspace)
    return History(permissions, name, limit=settings.undo_max_size)


def find(settings: Settings, name: str, *, redo: bool = False) -> ThreadInfo | str:
    """A thread, or the name of a history that has none. "last" is the one with the latest turn to undo."""
    if name != "last":
        known = (
            name.replace("-", "").replace("_", "").isalnum() and history_of(settings, name).store.numbers()
        )
        if name == RUNS or (known and not os.path.exists(f"{settings.home}/threads/{name}.jsonl")):
            return name
    runs = history_of(settings, RUNS)
    try:
        info = find_thread(settings.home, settings.permissions.workspace, name)
    except PolicyError:
        if name == "last" and runs.store.numbers():
            return RUNS
        raise
    newer = (
        name == "last" and runs.store.numbers() and runs.due(redo) > history_of(settings, info.id).due(redo)
    )
    return RUNS if newer else info


def revert_stored(which: ThreadInfo | str, given: Settings, revert: Revert, *, redo: bool) -> UndoResult:
    """For a thread that is not open. Holding its lock keeps a turn from starting meanwhile."""
    if isinstance(which, str):
        with history_of(given, which) as history:
            return revert(history)
    try:
        thread = Thread(given.home, which.workspace, which.id)
    except ThreadInUse:
        advice = f"Type /{'redo' if redo else 'undo'} there, or close it first."
        raise UndoError(f"Thread {which.id[:8]} is open in another process. {advice}") from None
    with closing(thread), closing(Audit(given.home, which.id, str)) as audit:
        with history_of(restore(thread, which.workspace, given), which.id) as history:
            result = report(revert(history), lambda text: thread.append("note", note(text)), audit.record)
        try:
            thread.save()
        except StorageError as error:
            raise UndoError(f"{result.summary} The model could not be told. {error}") from None
    return result
