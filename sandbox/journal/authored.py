"""Which files of a project some turns changed, as against those that anyone else did meanwhile."""

import errno
import re
import stat
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from policies.permissions import Permissions
from sandbox.journal.changes import Changes, alike
from sandbox.journal.descriptors import Folders
from sandbox.journal.diff import differences, net_changes, old_side
from sandbox.journal.gitignore import Shown
from sandbox.journal.records import LOST, stamp_of
from sandbox.journal.turns import Turns
from sandbox.journal.undo import turns_of
from sandbox.journal.unified_diff import Side

_REF = re.compile(r"/(refs/(?!remotes/)\S+)$")


class Authored(NamedTuple):
    """Paths are absolute."""

    old: dict[str, Side | None]  # each file as it was just before the turns first changed it
    ignored: set[str]  # those of them that a `.gitignore` names
    unkept: set[str]  # files and folders that they changed too, whose old content is lost or secret
    shared: set[str]  # files that someone else has changed since the turns first did
    refs: set[str] | None  # git's, by name; None if it may be any


def authored(history: Turns, after: int, permissions: Permissions, top: str) -> Authored:
    """Of the turns whose number is above `after`."""
    turns = [turn for turn in turns_of(history) if turn.first.number > after]
    with closing(Folders()) as folders:
        changes = net_changes(history, turns, folders)
        unkept = {*changes.uncovered, *(path for names in changes.named.values() for path in names)}
        shared = set(_shared(changes, folders, history.store.aliases()))
        old: dict[str, Side | None] = {}
        for path, state, present in differences(changes, permissions, folders, top):
            try:
                old[path] = state and old_side(state, folders)
            except OSError as error:
                if error.errno != errno.EFBIG:
                    raise
                unkept.add(path)
            if not present and (now := folders.status(path)) and not stat.S_ISDIR(now.st_mode):
                shared.add(path)
        for change in (change for change in changes.changes if not change.is_folder):
            if (change.before and change.before.content == LOST) or (change.at or change.path) not in old:
                unkept |= {change.path, change.at or change.path}
        git = Shown(top, folders)
        ignored = {path for path in old if git.hidden_by(path)}
    places = [change.at for change in changes.changes if change.at and not change.is_folder]
    refs = {found[1] for place in places if (found := _REF.search(place))}
    packed = any(place.endswith(("/packed-refs", "/reftable/tables.list")) for place in places)
    return Authored(old, ignored, unkept, shared, None if packed else refs)


def _shared(changes: Changes, folders: Folders, aliases: dict[str, str]) -> Iterator[str]:
    for change in (change for change in changes.changes if not change.is_folder):
        changed = change.disturbed
        if change.at and change.after:
            now = folders.status(change.at)
            changed |= not alike(aliases, change.after, now and stamp_of(now))
        if changed:
            yield from (change.path, change.at or change.path)
