"""A project's files as they were at the start, and what has changed since."""

import errno
import os
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from agent.config.store import check_version
from agent.worktrees.files import MAX_FILE, Files
from policies import PolicyError
from policies.detection import MASK
from sandbox.journal.unified_diff import Side, render

VERSION = 1
_TABLES = f"""
CREATE TABLE files (name BLOB PRIMARY KEY, mode INTEGER, data BLOB);
CREATE TABLE commits (id BLOB);
PRAGMA user_version = {VERSION};
"""


class Change(NamedTuple):
    name: str
    old: Side | None
    new: Side | None


@dataclass(frozen=True)
class Changes:
    files: tuple[Change, ...] = ()
    left_out: tuple[str, ...] = ()  # work that no patch can hold, each with why

    def __bool__(self) -> bool:
        return bool(self.files)

    @property
    def paths(self) -> list[str]:
        return [change.name for change in self.files]

    @property
    def patch(self) -> bytes:
        """For `git apply`. Its paths start at the top of the project."""
        return b"".join(
            piece for name, old, new in self.files for piece in render(os.fsencode(name), old, new)
        )


@contextmanager
def opened(path: str = "") -> Iterator["Baseline"]:
    """With no path, it is kept in a file with no name, which even a kill cannot leave behind."""
    try:
        with closing(sqlite3.connect(path)) as database:
            yield Baseline(database, path)
    except sqlite3.Error as error:
        raise PolicyError(f"Cannot use {path or 'the temp folder'}: {error}. Check its free space.") from None


class Baseline:
    def __init__(self, database: sqlite3.Connection, path: str) -> None:
        self._database = database
        if version := database.execute("PRAGMA user_version").fetchone()[0]:
            check_version(version, VERSION, path)
        else:
            database.executescript(_TABLES)

    def __iter__(self) -> Iterator[tuple[str, Side]]:
        for name, mode, data in self._database.execute("SELECT name, mode, data FROM files"):
            yield os.fsdecode(name), Side(mode, data)

    def names(self) -> set[str]:
        return {os.fsdecode(name) for (name,) in self._database.execute("SELECT name FROM files")}

    def take(self, files: Files) -> None:
        """Of the files as they are now, and of the commits that exist."""
        self.advance(Change(name, None, _at_start(files, name)) for name in files.names())
        if files.has_repository():
            tips = files.git("rev-list", "--no-walk", "--all").stdout.split()
            with self._database:
                self._database.executemany("INSERT INTO commits VALUES (?)", zip(tips))

    def advance(self, changes: Iterable[Change]) -> None:
        """From now on, these are no longer changes."""
        with self._database as database:
            for name, _, new in changes:
                database.execute("DELETE FROM files WHERE name = ?", (os.fsencode(name),))
                if new:
                    database.execute("INSERT INTO files VALUES (?, ?, ?)", (os.fsencode(name), *new))

    def compare(
        self, files: Files, only: Callable[[str], bool] | None = None, refs: Collection[str] | None = None
    ) -> Changes:
        """Of all files and all of git's refs, unless `only` and `refs` choose some."""
        found, left_out = [], []
        added = (name for name in files.names() if "__pycache__/" not in name)
        for name in sorted(filter(only, self.names().union(added))):
            row = self._database.execute("SELECT mode, data FROM files WHERE name = ?", (os.fsencode(name),))
            old = next((Side(*fields) for fields in row), None)
            try:
                if files.is_hidden(name):
                    left_out.append(f"{name} (now hidden from commands)")
                elif (new := files.read(name)) != old:
                    found.append(Change(name, old, new))
            except OSError as error:
                left_out.append(f"{name} ({'too large' if error.errno == errno.EFBIG else error.strerror})")
        masked = {change.name for change in _copied_from_stand_ins(found, files)}
        left_out += [f"{name} (copied from a secret's stand-in)" for name in sorted(masked)]
        if self._has_other_commits(files, refs):
            left_out.append("commits on a branch that is not checked out, or in a stash")
        return Changes(tuple(change for change in found if change.name not in masked), tuple(left_out))

    def _has_other_commits(self, files: Files, refs: Collection[str] | None) -> bool:
        if not files.has_repository():
            return False
        known = b"".join(b"^%s\n" % row for row in self._database.execute("SELECT id FROM commits"))
        every = ("--exclude=refs/remotes/*", "--all") if refs is None else ()
        revisions = known + b"^HEAD\n" + b"".join(os.fsencode(f"{ref}\n") for ref in refs or ())
        return bool(files.git("rev-list", "-1", "--ignore-missing", *every, "--stdin", data=revisions).stdout)


def _at_start(files: Files, name: str) -> Side | None:
    try:
        return files.read(name)
    except OSError as error:
        too_large = error.errno == errno.EFBIG
        cause = f"it is over {MAX_FILE >> 20} MiB" if too_large else (error.strerror or "").lower()
        raise PolicyError(f"Cannot copy {name}: {cause}. Have git ignore it, or pass --hide.") from None


def _copied_from_stand_ins(changes: list[Change], files: Files) -> Iterator[Change]:
    lines = (line for _, text in files.box.permissions.stand_ins for line in text.splitlines())
    masked = {line for line in lines if MASK.encode() in line}
    for change in changes if masked else ():
        old, new = (side.data.splitlines() if side else () for side in change[1:])
        if masked.intersection(new).difference(old):
            yield change
