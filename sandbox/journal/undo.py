"""Finds the turn to undo, asks what must be asked, and carries it out.

An undo is a segment of its own, so a redo is one more undo, and one that was cut short goes on where it was.
"""

import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import NamedTuple

from sandbox.common.open_files import is_open
from sandbox.journal import store as notes
from sandbox.journal.changes import Changes, is_folder, with_present_stamps
from sandbox.journal.databases import NOT_WHOLE, Databases
from sandbox.journal.descriptors import Folders
from sandbox.journal.results import Confirm, Conflict, Resolve, UndoError, UndoResult, shown
from sandbox.journal.store import OVERRULED, REDO, TURN, UNDO, UNTITLED, Part
from sandbox.journal.turns import Turns
from sandbox.journal.undo_plan import CHANGED, NOT_KEPT, TEMPORARY, Plan, Planner, Step, lies_in
from sandbox.journal.user_edits import OVERWRITTEN, UserEdits

SCANNED = "found by comparing two scans, so perhaps your own"
ONLY_COPY = "perhaps the only copy of what was not kept"
BEING_WRITTEN = "a program has it open to write, and would lose what it writes next"


class Turn(NamedTuple):
    first: Part
    last: Part  # the turn itself, or its latest undo or redo that ended
    unfinished: Part | None  # an undo or redo after that

    @property
    def stands(self) -> bool:
        return self.last.role != UNDO


class Draft(NamedTuple):
    plan: Plan
    matters: bool  # the turn did more than open files, refresh git's index or fill a `__pycache__`
    scanned: bool


def turns_of(history: Turns) -> list[Turn]:
    turns: dict[int, Turn] = {}
    for part in history.store.parts():
        if part.role == TURN:
            turns[part.turn] = Turn(part, part, None)
        elif turn := turns.get(part.turn):
            turns[part.turn] = Turn(turn.first, *((part, None) if part.ended else (turn.last, part)))
    return sorted(turns.values(), key=lambda turn: turn.last.number)


def changes_of(history: Turns, turns: Sequence[Turn]) -> Changes:
    for turn in turns:
        pending = set(turn.last.noted(notes.SCAN)) - set(turn.last.noted(notes.SCANNED))
        for snapshot in pending if turn.last.number != history.turn else ():
            history.scanner.conclude(turn.last.number, snapshot, in_time=False)  # its agent was killed
    changes = history.store.replay(*(p.number for t in turns for p in (t.last, t.unfinished) if p)).result()
    for why in (why for turn in turns for why in turn.last.noted(notes.UNRECORDED)):
        changes.uncovered[history.permissions.workspace] = why
    with closing(Folders()) as folders:
        return with_present_stamps(changes, folders)


def draft(history: Turns, turn: Turn, keep: Collection[str] = ()) -> Draft:
    changes, aliases = changes_of(history, [turn]), history.store.aliases()
    if not (changes.changes or changes.named or changes.uncovered or changes.user_edits):
        return Draft(Plan([], {}, {}, {}), bool(turn.unfinished), False)
    with closing(Folders()) as folders:
        databases = Databases(changes, folders, aliases)
        edits = UserEdits(databases.user_edits, folders, aliases)
        changes = changes._replace(
            changes=edits.with_kept(databases.changes, {*keep} - databases.inseparable)
        )
        history.store.add_aliases({new: old for new, old in databases.alike.items() if new not in aliases})
        conflicts, skipped, meant = databases.conflicts, databases.skipped, False
        git_unit: Callable[[str], str] = str
        held: Collection[str] = ()
        if any(".git" in (change.at or change.path) for change in changes.changes):
            from sandbox.journal.git.merge import Repositories

            git = Repositories(changes, folders, aliases, keep)
            changes, git_unit, meant = changes._replace(changes=git.changes), git.unit_of, git.meant
            conflicts, skipped, held = conflicts | git.conflicts, skipped | git.skipped, git.held
    protected = (*history.permissions.protected, *turn.first.noted(notes.PROTECTED))
    permissions = history.permissions._replace(protected=protected)

    def unit_of(path: str) -> str:
        return databases.units.get(path) or git_unit(path)

    plan = Planner(changes, permissions, aliases, unit_of).plan(keep)
    skipped = {path: why for path, why in (plan.skipped | skipped).items() if not _is_noise(path)}
    if not {NOT_KEPT, NOT_WHOLE}.isdisjoint(skipped.values()):  # as after `gzip` of a very large file
        made = (c.at for c in changes.changes if c.at and not c.before and not c.is_folder)
        going = {step.source for step in plan.steps if not step.state}.intersection(made)
        conflicts = {unit_of(path): ONLY_COPY for path in going if path} | conflicts
    overwritten = {unit_of(path): OVERWRITTEN for path in edits.at_stake(plan.steps)}
    matters = bool(overwritten) or any(not _is_noise(change.at or change.path) for change in changes.changes)
    unlinked = (step.source for step in plan.steps if step.source and (step.write or not step.state))
    being_written = {unit_of(path): BEING_WRITTEN for path in unlinked if is_open(path, to_write=True)}
    # What the user once let this undo overwrite has come back with the redo, and is still theirs.
    changing = {unit_of(step.source or step.path) for step in plan.steps}
    overruled = changing.intersection(turn.last.noted(OVERRULED[UNDO if turn.stands else REDO]))
    plan = plan._replace(
        conflicts=dict.fromkeys(overruled, CHANGED)
        | being_written
        | plan.conflicts
        | overwritten
        | conflicts,
        skipped=skipped,
        held=held,
        companions=databases.companions({step.path for step in plan.steps}),
    )
    return Draft(plan, matters or meant or bool(skipped or turn.unfinished), changes.scanned)


def next_turn(history: Turns, redo: bool) -> tuple[Turn, Draft, int] | None:
    """The last turn to be undone, or the last that stands and changed something, with how many did not."""
    passed = 0
    for turn in reversed(turns_of(history)):
        if turn.unfinished and turn.stands == redo:
            raise UndoError(
                f'The {turn.unfinished.role} of "{turn.first.title}" was cut short. Run it again first.'
            )
        if turn.stands == redo:
            continue
        if (found := draft(history, turn)).matters or redo:
            return turn, found, passed
        passed += turn.first.title != UNTITLED
    return None


def revert(
    history: Turns, redo: bool, resolve: Resolve | None, confirm: Confirm | None, dry_run: bool
) -> UndoResult:
    workspace = history.permissions.workspace
    with history.hold():
        found = next_turn(history, redo)
    if not found:
        return UndoResult(redo, dry_run=dry_run)
    turn, current, passed = found
    blank = UndoResult(redo, turn.first.title, passed=passed, scanned=current.scanned)
    conflicts = tuple(sorted((shown(path, workspace), why) for path, why in current.plan.conflicts.items()))
    preview = _result(blank, current.plan, {}, workspace)._replace(conflicts=conflicts, dry_run=True)
    if dry_run or (confirm and not confirm(preview)):
        return preview
    if current.scanned and not confirm and current.plan.steps:
        paths = (*preview.restored, *preview.removed, *(source for source, _ in preview.moved))
        raise Conflict(dict.fromkeys(paths, SCANNED))
    answers: dict[str, bool] = {}
    while True:
        with history.hold():
            kept = {path for path, overwrite in answers.items() if not overwrite}
            if confirm or answers or history.turn:  # time has passed, and anything may have changed
                turn = next((t for t in turns_of(history) if t.first.number == turn.first.number), turn)
                current = draft(history, turn, kept)
            if not (unasked := {p: why for p, why in current.plan.conflicts.items() if p not in answers}):
                plan, kept, failed = _apply(history, turn, current.plan, kept, REDO if redo else UNDO)
                blank = blank._replace(kept=tuple(sorted(shown(path, workspace) for path in kept)))
                return _result(blank, plan, failed, workspace)
        question = {shown(path, workspace): why for path, why in sorted(unasked.items())}
        if resolve is None:
            raise Conflict(question)
        answers |= dict.fromkeys(unasked, resolve(question))


def _apply(
    history: Turns, turn: Turn, plan: Plan, kept: set[str], role: str
) -> tuple[Plan, set[str], dict[str, str]]:
    """Returns the plan as it was carried out, what was kept, and what failed."""
    store, live = history.store, history.turn
    history.switch(0)
    if (held := notes.lock(turn.first.path)) is None:
        history.switch(live)
        raise UndoError(f'"{turn.first.title}" is still running, or being undone. Wait until it has ended.')
    try:
        store.withdraw_unfinished((turn.unfinished or turn.last).number)
        if turn.unfinished and turn.unfinished.role == role:
            number = turn.unfinished.number
        else:
            number = store.add(role, turn.first.title, turn.first.number)
        earlier = [(kind, path) for kind in OVERRULED.values() for path in turn.last.noted(kind)]
        store.note(number, *{*earlier, *((OVERRULED[role], path) for path in plan.conflicts.keys() - kept)})
        # What lies in a folder that has lost its permissions can only be planned once they are back.
        while unlocking := [step for step in plan.steps if _is_locked(step)]:
            if store.apply(Plan(unlocking, {}, {}, {}), history.permissions, number, 0):
                break
            turn = turn._replace(unfinished=notes.read_part(store.segment(number)))
            unasked = draft(history, turn, kept).plan.conflicts.keys() - plan.conflicts.keys()
            plan = draft(history, turn, kept := kept | unasked).plan
        failed = store.apply(plan, history.permissions, number, 0)
        store.note(number, (notes.TIME, str(time.time())))
        size = store.seal(number, nullcontext)
    finally:
        os.close(held)
        if live:  # Commands that still run must not add to what has been undone.
            standing = [turn.last.number for turn in turns_of(history) if turn.stands]
            history.switch(standing[-1] if standing else store.add(TURN, UNTITLED))
    history.grown(size)
    return plan, kept, failed


def _is_locked(step: Step) -> bool:
    if not (step.state and step.source == step.path and is_folder(step.state.stamp)):
        return False
    return step.state.mode & 0o500 == 0o500 and not os.access(step.path, os.R_OK | os.X_OK)


def _result(blank: UndoResult, plan: Plan, failed: Mapping[str, str], workspace: str) -> UndoResult:
    restored, removed, moved = set(), set(), []
    for step in plan.steps:
        if (step.path if step.state else step.source) in failed:
            continue
        if step.moved and step.source:
            moved.append((shown(step.source, workspace), shown(step.path, workspace)))
        elif not step.state and step.source and TEMPORARY not in step.source:
            removed.add(step.source)
        elif step.state:
            restored.add(step.path)
    # A folder that came back, or went, stands for all that it holds.
    whole = {s.path for s in plan.steps if s.state and not s.source and is_folder(s.state.stamp)}
    skipped = {shown(path, workspace): why for path, why in sorted({**plan.skipped, **failed}.items())}
    whole |= removed
    outermost = {path for path in restored | removed if not lies_in(path, whole)}
    # Reflogs, objects and the like are listed only where nothing else in their git folder has changed.
    named = {path.partition("/.git/")[0] for path in outermost if _is_named(path) and "/.git/" in path}
    outermost = {path for path in outermost if _is_named(path) or path.partition("/.git/")[0] not in named}
    back, gone = outermost & restored, outermost & removed
    return blank._replace(
        restored=tuple(sorted(shown(path, workspace) for path in back)),
        removed=tuple(sorted(shown(path, workspace) for path in gone)),
        moved=tuple(sorted(moved)),
        skipped=tuple(skipped.items()),
        held=tuple(sorted({shown(path, workspace) for path in plan.held} - {*blank.kept, *skipped})),
    )


def _is_named(path: str) -> bool:
    _, found, inside = path.partition("/.git/")
    return not found or inside.startswith(("refs/", "hooks/")) or inside in ("HEAD", "index", "config")


def _is_noise(path: str) -> bool:
    return "/__pycache__/" in f"{path}/"
