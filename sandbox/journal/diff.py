"""What turns changed, as a patch or as a list of paths."""

import errno
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from policies.paths import beneath
from policies.permissions import HIDDEN, Permissions
from sandbox.journal.changes import Changes, State, is_folder, is_void
from sandbox.journal.descriptors import MAX_READ, Folders
from sandbox.journal.gitignore import Shown
from sandbox.journal.records import NONE, stamp_of
from sandbox.journal.results import shown
from sandbox.journal.turns import Turns
from sandbox.journal.undo import Turn, changes_of, turns_of
from sandbox.journal.unified_diff import Side, render
from sandbox.secrets.saved_state import Records


class Difference(NamedTuple):
    """Of a file or symlink. If `old` has no content, that is still in the file at `old.seen`."""

    path: str
    old: State | None
    new: bool  # there is a file at `path`


def paths(history: Turns, whole: bool) -> list[str]:
    with closing(Folders()) as folders:
        found = _differences(history, whole, folders, Shown(history.permissions.workspace, folders))
    return [shown(difference.path, history.permissions.workspace) for difference in found]


def diff(history: Turns, whole: bool, tell: Callable[[str], None]) -> bytes:
    pieces: list[bytes] = []
    with closing(Folders()) as folders:
        git = Shown(history.permissions.workspace, folders)
        for path, old, new in _differences(history, whole, folders, git, tell):
            name = shown(path, git.top)
            try:
                sides = old and old_side(old, folders), _present_side(path, folders) if new else None
            except OSError as error:
                if error.errno != errno.EFBIG:
                    raise
                # `git apply` skips what precedes the first file.
                pieces.insert(0, f"Left out, as it is over {MAX_READ >> 20} MiB: {name!a}\n".encode())
            else:
                pieces += render(os.fsencode(name), *sides)
    return b"".join(pieces)


def old_side(old: State, folders: Folders) -> Side | None:
    if old.content != NONE:
        return Side(old.mode, old.read())
    now = _present_side(old.seen, folders)  # Only its mode or its place has changed.
    return now and now._replace(mode=old.mode)


def _present_side(path: str, folders: Folders) -> Side | None:
    now = folders.status(path)
    if now and stat.S_ISLNK(now.st_mode):
        return Side(now.st_mode, os.fsencode(folders.readlink(path)))
    return Side(now.st_mode, folders.read(path)) if now and stat.S_ISREG(now.st_mode) else None


def _differences(
    history: Turns,
    whole: bool,
    folders: Folders,
    git: Shown,
    tell: Callable[[str], None] = lambda _: None,
) -> list[Difference]:
    permissions = history.permissions
    passed = False
    standing = [turn for turn in turns_of(history) if turn.stands]
    for turns in [standing] if whole else ([turn] for turn in reversed(standing)):
        changes = net_changes(history, turns, folders)
        found = [
            difference
            for difference in differences(changes, permissions, folders, permissions.workspace)
            if git.hidden_by(difference.path) is None
        ]
        if found:
            if passed:
                tell(f'This is "{turns[-1].first.title}". A later turn changed only what a patch leaves out.')
            return found
        passed |= any(not re.search("/(__pycache__|.git/index)", change.path) for change in changes.changes)
    return []


def net_changes(history: Turns, turns: Sequence[Turn], folders: Folders) -> Changes:
    changes, aliases = changes_of(history, turns), history.store.aliases()
    return changes._replace(changes=[c for c in changes.changes if not is_void(c, folders, aliases)])


def differences(changes: Changes, permissions: Permissions, folders: Folders, top: str) -> list[Difference]:
    """Of the files beneath `top`, less git's own and all that is hidden or secret."""
    old: dict[str, State] = {}
    new: set[str] = set()
    listed = list(_files(changes, folders))
    moved = {name for path, _, at in listed if at and at != path for name in (path, at)}
    # A secret file moves along with its folder, and must not show under either name.
    secrets = Records(permissions.agent_home).distrusted_among(moved)
    for path, state, at in (entry for entry in listed if entry[0] not in secrets):
        if state:
            old[path] = state
        if at:
            new.add(at)
    return [
        Difference(path, old.get(path), path in new)
        for path in sorted(old.keys() | new)
        if beneath(path, top) and "/.git/" not in f"{path}/" and permissions.blocks_read(path) != HIDDEN
    ]


def _files(changes: Changes, folders: Folders) -> Iterator[tuple[str, State | None, str | None]]:
    """Each file's old path and state, and where it is now; also for all that moved along with a folder."""
    known = {change.at for change in changes.changes}
    moved = {change.at for change in changes.changes if change.moved}
    for path, before, at, *_ in changes.changes:
        now = folders.status(at) if at else None
        if not (before and is_folder(before.stamp)) and not (now and stat.S_ISDIR(now.st_mode)):
            if before and (before.kept or (before.content == NONE and at)):
                yield path, before._replace(seen=at or ""), at if now else None
            elif not before and now:
                yield path, None, at
        elif at and at in moved and now and stat.S_ISDIR(now.st_mode):
            for inner, status in folders.walk(at, lambda place: place in moved):
                if inner not in known and not stat.S_ISDIR(status.st_mode):
                    yield path + inner[len(at) :], State(stamp_of(status), seen=inner), inner
