"""Decides what an undo writes, from three snapshots: before the turn, after it, and now."""

import marshal
import os
from collections.abc import Iterator
from typing import NamedTuple

from agent.threads.checkpoints.checkout import find_checkout, state_of
from agent.threads.checkpoints.ignores import staged
from agent.threads.checkpoints.store import Store, Turn, digest_of
from agent.threads.checkpoints.trees import (
    FILE,
    FOLDER,
    LEFT_OUT,
    Change,
    Entry,
    is_git_object,
    kind_of,
    repository_of,
    same,
)
from policies import Permissions
from policies.paths import beneath
from policies.protected import is_protected_name

EMPTY = digest_of(b"")
NOT_COVERED = "not in the checkpoint"
PROTECTED = "runs outside the sandbox, and may have been written inside it"


class Plan(NamedTuple):
    steps: list[Change]  # from what is there now to what is wanted
    conflicts: set[str]  # changed by the turn and again since
    skipped: dict[str, str]  # path: why


def unit_of(path: str) -> str:
    """Refs, index and logs only make sense together, so a repository's state is kept or undone whole."""
    return repository_of(path) or path


class Planner:
    def __init__(self, store: Store, permissions: Permissions, turn: Turn, now: bytes) -> None:
        self._store, self._permissions, self._turn, self._now = store, permissions, turn, now
        self._protected = (*marshal.loads(turn.policy)[0], *permissions.protected)
        self._plan = Plan([], set(), {})
        self._snapshots = (turn.before, turn.after or now)
        git = find_checkout(permissions.workspace).git
        self._own = state_of(store, self._snapshots, git) if git else []
        self._others: dict[str, list[str]] = {}

    def plan(self) -> Plan:
        store, turn = self._store, self._turn
        for path, before, after in store.changes(turn.before, turn.after or self._now):
            if self._is_ours(path):
                self._revert(path, before, after)
        for step in self._repairs():
            self._add(*step)
        for path, _, _ in store.changes(turn.after, self._now) if turn.after else ():
            # Work done since in a repository that the turn made goes with it, so it is asked about.
            if (unit := repository_of(path)) and self._made(unit) and path != f"{unit}/index":
                self._plan.conflicts.add(unit)
        planned = {step.path for step in self._plan.steps}
        for path, now, before in self._lost_since():
            if path not in planned and self._add(path, now, before):
                self._plan.conflicts.add(unit_of(path))
        return self._plan

    def _lost_since(self) -> Iterator[Change]:
        """A repository wrecked after the turn: by the user, or by a command that the turn left running."""
        lost: dict[str, bool] = {}
        for path, before, now in self._store.changes(self._turn.before, self._now):
            if (unit := repository_of(path)) and before and before.kind != LEFT_OUT and _destroyed(now):
                if unit not in lost:
                    lost[unit] = self._is_whole(self._snapshots[1], unit) and not self._is_whole(
                        self._now, unit
                    )
                if lost[unit] and (
                    unit[0] == "/" or self._store.lookup(self._now, os.path.dirname(unit) or ".")
                ):
                    yield Change(path, now, before)

    def _is_whole(self, snapshot: bytes, unit: str) -> bool:
        """By the names that git itself looks for."""
        return not any(
            _destroyed(self._store.lookup(snapshot, f"{unit}/{n}")) for n in ("HEAD", "refs", "objects")
        )

    def _made(self, path: str) -> bool:
        before, after = (self._store.lookup(snapshot, path) for snapshot in self._snapshots)
        return before is None and after is not None

    def _revert(self, path: str, before: Entry | None, after: Entry | None) -> None:
        now = self._store.lookup(self._now, path)
        if self._alike(path, before, now) or self._alike(path, before, after):
            return
        if LEFT_OUT in (kind_of(before), kind_of(now)):
            self._plan.skipped[path] = NOT_COVERED
        elif self._add(path, now, before):
            # With no record of how the turn ended, only bringing back what is gone is sure to lose nothing.
            untouched = self._alike(path, after, now) if self._turn.after else now is None
            if (not untouched and not kind_of(now) == kind_of(before) == FOLDER) or self._beyond_redo(
                path, now
            ):
                self._plan.conflicts.add(unit_of(path))

    def _beyond_redo(self, path: str, now: Entry | None) -> bool:
        """A protected file that changed in the turn is likely the user's, and redo would not write it."""
        if now is None or now.kind != FILE or _destroyed(now) or not self.is_protected(path):
            return False
        unit = repository_of(path)
        in_use = not unit or (not self._made(unit) and self._is_whole(self._now, unit))
        trusted = self._store.lookup(self._turn.baseline, path)
        return in_use and (trusted is None or trusted.digest != now.digest)

    def _alike(self, path: str, one: Entry | None, other: Entry | None) -> bool:
        if same(one, other):
            return True
        is_index = path.endswith("/index") and repository_of(path)
        if not (is_index and one and other and one[:2] == other[:2] and one.kind == FILE):
            return False
        first, second = (staged(self._store.read(entry.digest)) for entry in (one, other))
        return first is not None and first == second

    def _is_ours(self, path: str) -> bool:
        """Whether the turn answers for this path. Other work trees write to a git folder at the same time."""
        if path.startswith("/"):
            return any(beneath(path, own) for own in self._own)
        if not (unit := repository_of(path)) or self._made(unit):
            return True
        if unit not in self._others:
            folders = (self._store.lookup(snapshot, f"{unit}/worktrees") for snapshot in self._snapshots)
            names = {name for folder in folders for name in self._store.children(folder)}
            self._others[unit] = [
                p
                for name in names
                for p in state_of(self._store, self._snapshots, f"{unit}/worktrees/{name}")
            ]
        return not is_git_object(path) and not any(beneath(path, other) for other in self._others[unit])

    def _repairs(self) -> Iterator[Change]:
        """What the turn does not answer for is put back if it was destroyed, and never taken away.

        That includes git's objects: later commits may rest on those that the turn added.
        """
        changes = list(self._store.changes(self._turn.before, self._now))
        repacked = any(
            c.path.endswith("/packed-refs") and c.path[0] == "/" and not _destroyed(c.new) for c in changes
        )
        for path, before, now in changes:
            if before is None or LEFT_OUT in (before.kind, kind_of(now)) or self._is_ours(path):
                continue
            if is_git_object(path):
                if self._still_wanted(path):
                    yield Change(path, now, before)
            elif _destroyed(now) and _destroyed(self._store.lookup(self._snapshots[1], path)):
                tidied = path.endswith(".lock") or (repacked and "/refs/" in path)  # by git itself
                if not tidied:
                    yield Change(path, now, before)

    def _still_wanted(self, path: str) -> bool:
        """Not if the user has since removed the repository, or packed the object."""
        after = self._turn.after or self._now
        return bool(self._store.lookup(self._now, path)) or not self._store.lookup(after, path)

    def _add(self, path: str, now: Entry | None, wanted: Entry | None) -> bool:
        if wanted and wanted.kind != FOLDER and self.is_protected(path):
            # A checkpoint can hold a hook that was planted just before it and quarantined just after.
            trusted = self._store.lookup(self._turn.baseline, path)
            if not same(trusted, wanted):
                self._plan.skipped[path] = PROTECTED
                if now or not trusted or trusted.kind != FILE:
                    return False
                wanted = trusted
        self._plan.steps.append(Change(path, now, wanted))
        return True

    def is_protected(self, path: str) -> bool:
        absolute = os.path.join(self._permissions.workspace, path)
        return is_protected_name(absolute) or any(beneath(absolute, root) for root in self._protected)


def _destroyed(entry: Entry | None) -> bool:
    return entry is None or entry.digest == EMPTY
