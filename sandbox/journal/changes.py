"""What a command or a turn did, net: the planner's input, whether a journal or a scan supplied it."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from sandbox.journal.descriptors import Folders, read_whole
from sandbox.journal.records import LOST, NONE, digest_of, stamp_of
from sandbox.journal.segment import READ_FILE, data_ranges


class State(NamedTuple):
    """A file, folder or symlink as it was."""

    stamp: str
    content: str = NONE  # a file of the store, "=" and a symlink's target, LOST, or NONE if it never changed
    seen: str = ""  # where the file was when that content was kept, if it had been moved
    changed: int = 0  # its ctime then
    data: bytes | None = None  # in place of `content`: a file that was worked out, not kept

    @property
    def mode(self) -> int:
        return mode_of(self.stamp)

    @property
    def kept(self) -> bool:
        return self.content not in (NONE, LOST) or self.data is not None

    @contextmanager
    def open(self) -> Iterator[int]:
        """A kept file. One that was kept by a link has its old mode, which may forbid reading."""
        if not os.access(self.content, os.R_OK):
            os.chmod(self.content, 0o600)
        fd = os.open(self.content, READ_FILE)
        try:
            yield fd
        finally:
            os.close(fd)

    def read(self) -> bytes:
        """The kept content: a file's bytes, or a symlink's target."""
        if self.content[0] == "=":
            return self.content[1:].encode("utf-8", "surrogateescape")
        with self.open() as fd:
            return read_whole(fd)

    def digest(self) -> str:
        """Of a small kept file. Else NONE."""
        if not self.content.startswith("/"):
            return NONE
        try:
            with self.open() as fd:
                return digest_of(fd, stamp_of(os.fstat(fd)))
        except OSError:
            return NONE  # Then only its stamp tells whether it has changed.


class Change(NamedTuple):
    path: str  # where it was
    before: State | None  # None: it is new
    at: str | None  # where it was left; None: it was removed
    after: str | None = None  # its stamp then; None if nothing recorded how the command ended
    moved: bool = False  # itself, and not only with a folder above it
    disturbed: bool = False  # someone else changed it between two of these changes
    tag: int = 0  # the last command to change it
    since: int = 0  # the file system's time before the first change to it
    by_user: bool = False  # `before` is what the user left in mid-turn, so it goes back if they keep theirs

    @property
    def is_folder(self) -> bool:
        return is_folder(self.after or (self.before and self.before.stamp))


class Changes(NamedTuple):
    changes: list[Change]
    named: dict[str, dict[str, int]]  # folder that can be made again: what changed in it, with the command
    began: int  # the file system's time before the first of them
    uncovered: dict[str, str]  # what changed and cannot be put back, with the reason
    scanned: bool  # some were found by comparing scans, so their author is not known
    git: list["Versions"]  # of git's refs, reflogs and index, one for each command or savepoint
    objects: dict[str, str]  # path: kept content, of git objects that lost their last ref
    digests: dict[str, str]  # by stamp, of some files as a command left them
    written: set[str]  # each file that commands wrote, and each folder that they moved, even if to no effect
    user_edits: list[Change]  # only what commands did to a file after the user's last edit in between


# For each path, its content before and after, as in `State`. None: there was no such file.
Versions = dict[str, list[str | None]]


def mode_of(stamp: str) -> int:
    return int(stamp.partition(",")[0], 8)


def is_folder(stamp: str | None) -> bool:
    return stamp is not None and stat.S_ISDIR(mode_of(stamp))


def alike(aliases: Mapping[str, str], one: str | None, other: str | None) -> bool:
    """`aliases` leads from the stamp of a file that an undo put back to the stamp of its original."""

    def original(stamp: str | None) -> str | None:
        for _ in aliases:
            if stamp not in aliases:
                break
            stamp = aliases[stamp or ""]
        return stamp

    return one == other or original(one) == original(other)


def with_present_stamps(changes: Changes, folders: Folders) -> Changes:
    """A file that was written again as the command left it, as by `git stash pop`, is the command's."""

    def restamped(change: Change) -> Change:
        if not (change.at and change.after in changes.digests):
            return change
        try:
            now = folders.status(change.at)
            if not now or now.st_mode != mode_of(change.after) or (stamp := stamp_of(now)) == change.after:
                return change
            with folders.open(change.at) as fd:
                same = digest_of(fd, stamp) == changes.digests[change.after]
        except OSError:
            return change  # It cannot be read, so undo will ask.
        return change._replace(after=stamp) if same else change

    return changes._replace(
        changes=list(map(restamped, changes.changes)), user_edits=list(map(restamped, changes.user_edits))
    )


def has_content(folders: Folders, at: str, now: os.stat_result, before: State) -> bool:
    """Whether the file at `at` holds what was kept."""
    if stat.S_IFMT(now.st_mode) != stat.S_IFMT(before.mode):
        return False
    if before.data is not None:
        return folders.read(at) == before.data
    if before.content[0] == "=":
        return folders.readlink(at) == before.content[1:]
    if now.st_size != os.lstat(before.content).st_size or not now.st_mode & 0o400:
        return False
    with folders.open(at) as one, before.open() as other:
        ranges = sorted({*data_ranges(one, now.st_size), *data_ranges(other, now.st_size)})
        return all(os.pread(one, length, at) == os.pread(other, length, at) for at, length in ranges)


def is_void(change: Change, folders: Folders, aliases: Mapping[str, str]) -> bool:
    """The file was only opened or touched, or was left with the content that it had."""
    _, before, at, after, moved, disturbed = change[:6]
    if not before or not at or not after or moved or mode_of(after) != before.mode:
        return False
    if not before.kept:
        return before.content == NONE or before.stamp == after
    try:
        if not disturbed and (now := folders.status(at)) and alike(aliases, stamp_of(now), after):
            return has_content(folders, at, now, before)
    except OSError:
        return False
    return alike(aliases, before.stamp, after)
