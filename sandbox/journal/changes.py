"""What a command or a turn did, net: the planner's input, whether a journal or a scan supplied it."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sandbox.journal.records import LOST, NONE
from sandbox.journal.segment import READ_FILE


class State(NamedTuple):
    """A file, folder or symlink as it was."""

    stamp: str
    content: str = NONE  # a file of the store, "=" and a symlink's target, LOST, or NONE if it never changed
    seen: str = ""  # where the file was when that content was kept, if it had been moved
    changed: int = 0  # its ctime then

    @property
    def mode(self) -> int:
        return mode_of(self.stamp)

    @property
    def kept(self) -> bool:
        return self.content not in (NONE, LOST)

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


class Change(NamedTuple):
    path: str  # where it was
    before: State | None  # None: it is new
    at: str | None  # where it was left; None: it was removed
    after: str | None = None  # its stamp then; None if nothing recorded how the command ended
    moved: bool = False  # itself, and not only with a folder above it
    disturbed: bool = False  # someone else changed it between two of these changes
    tag: int = 0  # the last command to change it
    since: int = 0  # the file system's time before the first change to it


class Changes(NamedTuple):
    changes: list[Change]
    named: dict[str, dict[str, int]]  # folder that can be made again: what changed in it, with the command
    began: int  # the file system's time before the first of them


def mode_of(stamp: str) -> int:
    return int(stamp.partition(",")[0], 8)


def is_folder(stamp: str | None) -> bool:
    return stamp is not None and stat.S_ISDIR(mode_of(stamp))
