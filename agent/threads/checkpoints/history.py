"""One thread's turns in a workspace's store: recording, undoing and comparing them."""

import marshal
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from agent.threads.checkpoints.checkout import find_checkout
from agent.threads.checkpoints.scan import Scan
from agent.threads.checkpoints.store import DAY, KEEP_DAYS, Store, Turn, digest_of, encode, transaction
from agent.threads.checkpoints.trees import (
    FILE,
    FOLDER,
    LEFT_OUT,
    LINK,
    Change,
    CheckpointError,
    Conflict,
    UndoResult,
    is_git_object,
    kind_of,
    repository_of,
    same,
)
from policies import Permissions

Resolve = Callable[[list[str]], bool]


class History:
    def __init__(self, home: str, thread_id: str, permissions: Permissions) -> None:
        name = digest_of(os.fsencode(permissions.workspace)).hex()[:32]
        self.path = os.path.join(home, "checkpoints", f"{name}.sqlite")
        self._thread, self._permissions = thread_id, permissions

    def _open(self) -> AbstractContextManager[Store]:
        return transaction(self.path)

    def _scan(self, store: Store, turn: Turn, *, thorough: bool = False) -> bytes:
        """What was hidden from the turn stays out, even if whoever undoes it was not told to hide it."""
        hidden = (*self._permissions.hidden, *marshal.loads(turn.policy)[1])
        permissions = self._permissions._replace(hidden=hidden)
        return Scan(store, permissions, threading.Event(), thorough=thorough).take(turn.before)

    def snapshot(self, stop: threading.Event) -> bytes:
        with self._open() as store:
            snapshot = Scan(store, self._permissions, stop).take()
            store.pin(snapshot)
        return snapshot

    def open_turn(self, title: str, baseline: bytes, before: bytes) -> int:
        title = title.encode(errors="replace").decode()
        policy = encode((self._permissions.protected, self._permissions.hidden))
        with self._open() as store:
            row = (
                self._thread,
                title,
                time.time(),
                baseline if store.has(baseline) else before,
                policy,
                before,
            )
            columns = "thread, title, time, baseline, policy, before"
            return store.sql(f"INSERT INTO turns ({columns}) VALUES (?, ?, ?, ?, ?, ?)", row).lastrowid or 0

    def close_turn(self, turn_id: int) -> list[str]:
        with self._open() as store:
            turn = next((turn for turn in store.turns(self._thread) if turn.id == turn_id), None)
            if turn is None:
                raise CheckpointError("This turn cannot be undone: its checkpoint was deleted while it ran.")
            before, after = turn.before, self._scan(store, turn)
            store.sql("UPDATE turns SET after = ? WHERE id = ?", (after, turn_id))
            changed = [change.path for change in _changed_files(store, before, after)]
        with self._open() as store:
            store.prune_if_due()
        self._drop_unused_stores()
        return changed

    def _drop_unused_stores(self) -> None:
        for entry in os.scandir(os.path.dirname(self.path)):
            try:
                if not entry.name.endswith(".lock") and entry.stat().st_mtime < time.time() - KEEP_DAYS * DAY:
                    os.unlink(entry)
            except OSError:
                continue

    def revert(self, resolve: Resolve | None, stop_commands: Callable[[], None], *, redo: bool) -> UndoResult:
        from agent.threads.checkpoints.plan import Planner, unit_of
        from agent.threads.checkpoints.restore import Restorer

        answers: dict[str, bool] = {}
        while True:
            with self._open() as store:
                found = self._next(store, redo)
                if not found:
                    return UndoResult(redo)
                turn, now = found
                planner = Planner(store, self._permissions, turn, now)
                steps, conflicts, skipped = planner.plan()
                if not (unasked := sorted(conflicts - answers.keys())):
                    standing = {path for path in conflicts if store.lookup(now, f"{path}/objects")}
                    # Committed first, so that what is overwritten outlives a crash.
                    store.sql("UPDATE turns SET rescue = ? WHERE id = ?", (turn.rescue or now, turn.id))
                    break
            if resolve is None:
                raise Conflict(unasked)
            answers |= dict.fromkeys(unasked, resolve(unasked))  # then look again: the user took their time
        kept = sorted(path for path in conflicts if not answers[path])
        # A repository that is kept as it is still gets its objects back, unless it is gone.
        steps = [
            s
            for s in steps
            if (unit := unit_of(s.path)) not in kept or (is_git_object(s.path) and s.new and unit in standing)
        ]
        if any(step.new and planner.is_protected(step.path) for step in steps):
            stop_commands()  # one could change the new file before it gets its protected name
        with self._open() as store:
            shared = [root for root in store.tree(now) if root != "."]
            skipped |= Restorer(store, self._permissions.workspace, shared).apply(steps)
            row = (turn.rescue or now, self._scan(store, turn, thorough=True), not redo, turn.id)
            store.sql("UPDATE turns SET before = ?, after = ?, undone = ?, rescue = NULL WHERE id = ?", row)
        done = [
            s for s in steps if s.path not in skipped and {kind_of(s.old), kind_of(s.new)} - {None, FOLDER}
        ]
        restored = sorted({unit_of(step.path) for step in done})
        return UndoResult(redo, turn.title, tuple(restored), tuple(kept), tuple(sorted(skipped.items())))

    def _next(self, store: Store, redo: bool) -> tuple[Turn, bytes] | None:
        """The newest turn that stands and changed something, or the oldest of those undone since."""
        from agent.threads.checkpoints.plan import Planner

        undone, now = None, b""
        for turn in reversed(store.turns(self._thread)):
            if turn.undone:
                undone = turn
            elif turn.rescue or _changed_files(store, turn.before, turn.after):
                if not redo:
                    return turn, self._scan(store, turn, thorough=True)
                break
            elif not redo:
                # It may still have moved a branch or damaged an object. One look serves a run of such turns.
                now = now or self._scan(store, turn, thorough=True)
                steps, _, skipped = Planner(store, self._permissions, turn, now).plan()
                if steps or any(store.lookup(turn.before, path) for path in skipped):
                    return turn, self._scan(store, turn, thorough=True)
        return (undone, self._scan(store, undone, thorough=True)) if redo and undone else None

    def patch(self, whole_thread: bool) -> bytes:
        from agent.threads.checkpoints.patch import render

        lead = find_checkout(self._permissions.workspace).lead
        with self._open() as store:
            return b"".join(render(store, self._changes(store, whole_thread), lead))

    def changed_paths(self, whole_thread: bool) -> list[str]:
        with self._open() as store:
            return [change.path for change in self._changes(store, whole_thread)]

    def _changes(self, store: Store, whole_thread: bool) -> list[Change]:
        """Turn by turn, so that what the user did in between to other files is left out."""
        from agent.threads.checkpoints.patch import Unignored

        merged: dict[str, Change] = {}
        for turn in reversed([turn for turn in store.turns(self._thread) if not turn.undone]):
            unignored = Unignored(store, turn.before, find_checkout(self._permissions.workspace))
            for change in _changed_files(store, turn.before, turn.after or self._scan(store, turn)):
                if change.path in unignored:
                    merged[change.path] = change._replace(new=merged.get(change.path, change).new)
            if merged and not whole_thread:
                break
        return [change for _, change in sorted(merged.items()) if not same(change.old, change.new)]


def _changed_files(store: Store, before: bytes, after: bytes | None) -> list[Change]:
    """Files and symlinks of the work tree."""
    found = []
    for path, old, new in store.changes(before, after or before):
        if path.startswith("/") or repository_of(path) or LEFT_OUT in (kind_of(old), kind_of(new)):
            continue
        old, new = (entry if kind_of(entry) in (FILE, LINK) else None for entry in (old, new))
        if old or new:
            found.append(Change(path, old, new))
    return found
