"""Decides what an undo does, from the net changes and the files as they are now. Writes nothing."""

import os
import re
import stat
from collections.abc import Callable, Collection, Mapping
from itertools import takewhile
from typing import NamedTuple

from policies.permissions import Permissions
from sandbox.common.files import lineage
from sandbox.journal.changes import Change, Changes, State, alike, has_content, is_folder, mode_of
from sandbox.journal.descriptors import Folders
from sandbox.journal.guard import UNSAFE, Guard
from sandbox.journal.records import NONE, stamp_of

TEMPORARY = ".agent-undo-"  # the start of the names that an undo uses on its way
NOT_KEPT = "its old content was not kept"
REBUILT = "it can be made again, so it was not kept"
GONE = "it was moved, and is no longer there"
TAKEN = "its name is in use"
CHANGED = "changed again since"
UNKNOWN = "nothing recorded who changed it last"
OBJECT = re.compile(r"(.*/objects)/(?:[0-9a-f]{2}(?:/[0-9a-f]{38,62})?|pack/pack-[0-9a-f]{40,64}\.\w+)")


class Step(NamedTuple):
    """`source` is a path as it is now, and `path` one as it will be."""

    path: str
    state: State | None  # None: `source` is removed
    source: str | None = None  # the file or folder that becomes `path`; None: it is made anew
    write: bool = False  # the content comes from `state`
    moved: bool = False
    by_user: bool = False  # it brings back the user's own version, so it is part of keeping that


class Plan(NamedTuple):
    steps: list[Step]
    conflicts: dict[str, str]  # what must be asked about, and why
    skipped: dict[str, str]  # what cannot be put back, and why
    alike: dict[str, str]  # path: an earlier stamp of the content that it has once the steps are done
    held: Collection[str] = ()  # files whose changes stay, since commits that the user keeps hold them
    companions: Collection[str] = ()  # files that stay as they are, but without which a redo is no use


class Planner:
    def __init__(
        self,
        changes: Changes,
        permissions: Permissions,
        aliases: Mapping[str, str] = {},
        unit_of: Callable[[str], str] = str,
    ) -> None:
        """`unit_of` gives one name to the paths that are only undone together."""
        self._unit_of = unit_of
        self._all, self._permissions, self._aliases = changes, permissions, aliases
        self._made = {c.at for c in changes.changes if c.before is None}
        self._removed = {c.path for c in changes.changes if c.at is None}
        self._by_place = {c.at: c for c in changes.changes}

    def plan(self, keep: Collection[str] = ()) -> Plan:
        """`keep` holds the conflicts that are to stay as they are. The other conflicts are overwritten."""
        self._folders = Folders()
        self._moved = {c.path: c.at for c in self._all.changes if c.moved and c.at}
        self._arrived = self._made | {c.at for c in self._all.changes if c.moved}
        self._slots: dict[str, str | None] = {}
        try:
            self._guard = Guard(self._permissions, self._folders, self._all)
            self._plan = Plan([], {}, dict.fromkeys(self._all.named, REBUILT) | self._all.uncovered, {})
            for change in sorted(self._all.changes, key=lambda change: change.at or change.path):
                try:
                    self._consider(change)
                except OSError as error:
                    self._plan.skipped[change.path] = reason(error)
                    if isinstance(error, PermissionError):  # It is tried again once its folder is open.
                        self._plan.conflicts[self._unit_of(change.at or change.path)] = UNKNOWN
            steps = self._feasible(keep)
            undone = {step.path for step in self._plan.steps} - {step.path for step in steps}
            for path in undone | self._plan.skipped.keys():
                self._plan.alike.pop(path, None)
            return self._plan._replace(steps=steps)
        finally:
            self._folders.close()

    def _consider(self, change: Change) -> None:
        path, before, at = change[:3]
        if before is None:
            self._consider_new(change)
            return
        if at is None and self._slot(path) not in self._arrived:
            at, change = self._slot(path), change._replace(after=None)  # in case the name is in use again
        now = self._folders.status(at) if at else None
        if now is None or at is None:
            if before.data is None and not is_folder(before.stamp):
                self._plan.alike[path] = before.stamp
            if change.moved and not before.kept:
                self._plan.skipped[path] = GONE
            elif self._can_write(change) and (before.kept or change.at is None):
                self._add(change, Step(path, before, write=True), change.at is None and not change.disturbed)
            return
        folder = stat.S_ISDIR(now.st_mode)
        retyped = stat.S_IFMT(now.st_mode) != stat.S_IFMT(before.mode)
        if folder != is_folder(before.stamp) or (retyped and change.moved and not before.kept):
            self._plan.skipped[path] = GONE if change.moved else TAKEN
            return
        write = not folder and not self._has_content(at, now, before, change)
        if change.moved and not self._guard.may_move(at, path, now.st_mode, change.since, self._is_undone):
            if not before.kept or not self._guard.may_write(change):
                self._plan.skipped[path] = UNSAFE
                return
            write = True  # a fresh copy, which no command holds open
        if write and not self._can_write(change):
            if not change.moved:
                return
            write = False
        if write or change.moved:
            intact = folder or (self._is_intact(change, now) if write else not change.disturbed)
            self._add(change, Step(path, before, at, write, change.moved), intact)
        elif now.st_mode != before.mode and change.at:
            intact = change.after is not None and mode_of(change.after) == now.st_mode
            self._add(change, Step(path, before, at), intact)
        if not folder and before.data is None and (before.kept or self._is_intact(change, now)):
            self._plan.alike[path] = before.stamp

    def _consider_new(self, change: Change) -> None:
        assert change.at
        # Later commits may rest on an object that the command added, whoever makes them.
        if (found := OBJECT.fullmatch(change.at)) and found[1] not in self._made:
            return
        if now := self._folders.status(change.at):
            ours = stat.S_ISDIR(now.st_mode) or os.path.basename(change.at).startswith(TEMPORARY)
            self._add(change, Step(change.path, None, change.at), ours or self._is_intact(change, now))

    def _add(self, change: Change, step: Step, intact: bool) -> None:
        self._plan.steps.append(step._replace(by_user=True) if change.by_user and intact else step)
        if not intact:
            self._plan.conflicts[self._unit_of(step.source or step.path)] = (
                CHANGED if change.after else UNKNOWN
            )

    def _can_write(self, change: Change) -> bool:
        assert change.before
        kind = stat.S_IFMT(change.before.mode)
        if kind in (stat.S_IFREG, stat.S_IFLNK) and not change.before.kept:
            self._plan.skipped[change.path] = NOT_KEPT
        elif kind != stat.S_IFDIR and not self._guard.may_write(change):
            self._plan.skipped[change.path] = UNSAFE
        else:
            return kind != stat.S_IFSOCK  # which only its server can make
        return False

    def _is_intact(self, change: Change, now: os.stat_result) -> bool:
        return not change.disturbed and alike(self._aliases, change.after, stamp_of(now))

    def _is_undone(self, at: str) -> bool:
        """Whether the file at `at` is replaced or removed, with no question asked."""
        change, now = self._by_place.get(at), self._folders.status(at)
        if not change or not now or not self._is_intact(change, now):
            return False
        return not change.before or (change.before.kept and self._guard.may_write(change))

    def _has_content(self, at: str, now: os.stat_result, before: State, change: Change) -> bool:
        if before.kept:
            return has_content(self._folders, at, now, before)
        return (before.content == NONE and change.at is not None) or stamp_of(now) == before.stamp

    def _slot(self, path: str) -> str | None:
        """Where a name is now, given the moves of the folders above it. None if its folder was displaced."""
        folder = path.rpartition("/")[0]
        for above in reversed(list(takewhile(lambda above: above not in self._slots, lineage(folder)))):
            slot = self._moved.get(above) or self._slot(above)  # Its own folder is known by now.
            self._slots[above] = None if above in self._removed and slot in self._arrived else slot
        return (slot := self._slots[folder]) and slot + path[len(folder) :] if folder else path

    def _feasible(self, keep: Collection[str]) -> list[Step]:
        """Drops the steps that are kept, and then those whose way is blocked by what stays."""
        skipped = self._plan.skipped
        steps = [s for s in self._plan.steps if s.by_user or self._unit_of(s.source or s.path) not in keep]
        users = {step.path for step in steps if step.by_user}
        displaced = [step for step in steps if step.state and step.path in users and not step.by_user]
        skipped |= {step.source or step.path: TAKEN for step in displaced}
        steps = [step for step in steps if step not in displaced]
        removed = {step.path for step in steps if not step.state}
        mixed = self._guard.mixed_git_folders({step.path for step in steps}, removed)
        skipped |= dict.fromkeys(mixed, UNSAFE)
        steps = [step for step in steps if step.path not in mixed or not step.state]
        while True:
            self._moved = {s.path: s.source for s in steps if s.moved and s.source}
            self._slots = {}
            leaving = {s.source: s for s in steps if s.source and (s.moved or not s.state)}
            self._arrived &= leaving.keys()  # A folder that stays still holds its names.
            blocked = {
                step.path
                for step in steps
                if step.state and (step.moved or not step.source) and self._is_blocked(step, leaving)
            }
            if not blocked:
                break
            skipped |= dict.fromkeys(blocked, TAKEN)
            steps = [step for step in steps if not (step.state and step.path in blocked)]
        stuck = {c.path: c.at for c in self._all.changes if c.moved and c.at and c.path not in self._moved}
        homeless = {step.path for step in steps if step.state and lies_in(step.path, stuck)}
        skipped |= dict.fromkeys(homeless, "its folder was not moved back")
        return [step for step in steps if not (step.state and step.path in homeless)]

    def _is_blocked(self, step: Step, leaving: Mapping[str, Step]) -> bool:
        if not (slot := self._slot(step.path)):
            return False
        now = self._folders.status(slot)
        if (
            now
            and not step.source
            and stat.S_ISDIR(now.st_mode)
            and step.state
            and is_folder(step.state.stamp)
        ):
            return False  # a folder serves as well as the old one
        return bool(now) and not self._leaves(slot, leaving)

    def _leaves(self, path: str, leaving: Mapping[str, Step]) -> bool:
        """Whether the name becomes free: it is moved away, or removed with all that it holds."""
        waiting = [path]
        for path in waiting:
            if not (step := leaving.get(path)):
                return False
            if not step.moved and (now := self._folders.status(path)) and stat.S_ISDIR(now.st_mode):
                waiting += [f"{path}/{name}" for name in self._folders.list(path)]
        return True


def lies_in(path: str, folders: Collection[str]) -> bool:
    return bool(folders) and any(folder in folders for folder in lineage(path.rpartition("/")[0]))


def reason(error: OSError) -> str:
    return (error.strerror or str(error)).lower()
