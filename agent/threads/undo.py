"""Undo, with a note for the model and a line in the audit record."""

import os
from collections.abc import Callable
from contextlib import closing

from agent.config import Settings
from agent.events import Emit, FilesChanged
from agent.items import note
from agent.threads.audit import Audit
from agent.threads.jsonl import StorageError
from agent.threads.log import Thread, ThreadInfo, ThreadInUse, find_thread, log_path
from agent.threads.resume import restore
from agent.threads.runs import RUNS
from policies import PolicyError
from policies.paths import beneath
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
    if name == "last":
        return _latest(settings, redo)
    known = name.replace("-", "").replace("_", "").isalnum() and history_of(settings, name).store.numbers()
    if name == RUNS or (known and not os.path.exists(log_path(settings.home, name))):
        return name
    return find_thread(settings.home, settings.permissions.workspace, name)


def _latest(settings: Settings, redo: bool) -> ThreadInfo | str:
    workspace, runs = settings.permissions.workspace, history_of(settings, RUNS)
    candidates: list[tuple[ThreadInfo | str, History]] = [(RUNS, runs)] if runs.store.numbers() else []
    try:
        info = find_thread(settings.home, workspace, "last")
        candidates.insert(0, (info, history_of(settings, info.id, info.workspace)))
    except PolicyError:
        if not candidates:
            raise
    nested = [
        history_of(settings, name, other)
        for other, name in runs.store.others()
        if beneath(other, workspace) or (beneath(workspace, other) and beneath(other, settings.project))
    ]
    if len(candidates) == 1 and not nested:
        return candidates[0][0]
    due, which = max(
        ((history.due(redo), which) for which, history in candidates), key=lambda found: found[0]
    )
    for history in nested:
        if os.path.getmtime(history.store.folder) > due and history.due(redo) > due:
            own = which if isinstance(which, str) else which.id[:8]
            raise UndoError(
                f"A later turn ran in {history.permissions.workspace}. For that, pass -C with its folder. "
                f"For this folder's, pass the ID {own}."
            )
    return which


def revert_stored(which: ThreadInfo | str, given: Settings, revert: Revert, *, redo: bool) -> UndoResult:
    """For a thread that is not open. Holding its lock keeps a turn from starting meanwhile."""
    if isinstance(which, str):
        with history_of(given, which) as history:
            return revert(history)
    if not os.path.isdir(which.workspace):
        raise UndoError(f"Thread {which.id[:8]} worked in {which.workspace}, which is gone.")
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
