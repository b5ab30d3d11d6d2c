"""A SQLite database and its side files are undone together, or not at all."""

import fcntl
import os
from collections.abc import Mapping

from sandbox.common.open_files import is_open
from sandbox.journal.changes import Change, Changes, is_folder, is_void
from sandbox.journal.descriptors import Folders
from sandbox.journal.records import LOST, stamp_of

IN_USE = "another program has this database open"
NOT_WHOLE = "not all of this database was kept"
_SIDES = ("-wal", "-shm", "-journal")
_HEADER = b"SQLite format 3\0"
_LOCK_BYTES = 512, 1 << 30  # their number and offset, by SQLite's file format
_PAGE = 512  # a database's size is a multiple of this


class Databases:
    def __init__(self, changes: Changes, folders: Folders, aliases: Mapping[str, str]) -> None:
        self._folders, self._aliases = folders, aliases
        self.units: dict[str, str] = {}  # each file, with its database
        self.conflicts: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        self.changes: list[Change] = []  # less those that changed nothing
        self.alike: dict[str, str] = {}  # the stamps of those, after and before
        members: dict[str, list[Change]] = {}
        mains = {main for change in changes.changes if (main := self._database_of(change))}
        for change in changes.changes:
            place = change.at or change.path
            if main := next(
                (m for m in (place, place.rpartition("-")[0]) if m in mains and _is_part(place, m)), None
            ):
                members.setdefault(main, []).append(change)
            elif not is_void(change, folders, aliases):
                self.changes.append(change)
            elif change.after and change.before and not change.disturbed and not is_folder(change.after):
                self.alike[change.after] = change.before.stamp
        for main, found in members.items():
            self._add(main, found, changes.began)
        # No one file of these is a whole database, so none may go back alone.
        self.inseparable = {*self.conflicts, *self.skipped, *(m for m in members if len(members[m]) > 1)}
        self.user_edits: list[Change] = []  # less those that readers make
        for edit in changes.user_edits:
            main = (place := edit.at or edit.path).rpartition("-")[0]
            if place.endswith(_SIDES) and (main in mains or self._has_header(main, None)):
                if place.endswith("-shm"):
                    continue
                self.units[place] = main
                self.inseparable |= {main, place}
            self.user_edits.append(edit)

    def companions(self, changing: set[str]) -> list[str]:
        """The other files of each database that is about to change. Even a reader may rewrite those."""
        mains = {main for path, main in self.units.items() if path in changing}
        return [path for path, main in self.units.items() if main in mains and path not in changing]

    def _add(self, main: str, changes: list[Change], began: int) -> None:
        # Readers write the `-shm` file too, and make an empty `-wal`.
        if all(is_void(c, self._folders, self._aliases) or self._is_readers(c) for c in changes):
            return
        known = {change.at or change.path for change in changes}
        now = self._folders.status(main)
        moved_on = main not in known and now and now.st_ctime_ns >= began
        if moved_on or any(change.before and change.before.content == LOST for change in changes):
            self.skipped[main] = NOT_WHOLE
            return
        for path in (main, *(main + side for side in _SIDES)):
            self.units[path] = main
            if path != main and (status := self._folders.status(path)) and path not in known:
                # It belongs to the database as it is now, and would damage the old one.
                after = stamp_of(status) if path.endswith("-shm") or not status.st_size else LOST
                changes.append(Change(path, None, path, after))
        for change in changes:
            status = self._folders.status(change.at) if change.at and self._is_readers(change) else None
            if status and (change.path.endswith("-shm") or not status.st_size):
                change = change._replace(after=stamp_of(status), disturbed=False)
            self.changes.append(change)
        if now and self._is_in_use(main):
            self.conflicts[main] = IN_USE

    def _is_readers(self, change: Change) -> bool:
        place, size = change.at or change.path, (change.after or "").split(",")[4:5]
        was_empty = not change.before or change.before.stamp.split(",")[4:5] == ["0"]
        return place.endswith("-shm") or (
            place.endswith("-wal") and was_empty and (size == ["0"] or not change.at)
        )

    def _database_of(self, change: Change) -> str | None:
        place = change.at or change.path
        stamps = [stamp for stamp in (change.after, change.before and change.before.stamp) if stamp]
        if any(map(is_folder, stamps)):
            return None
        if place.endswith(_SIDES):
            return main if self._has_header(main := place.rpartition("-")[0], None) else None
        sizes = [int(size) for stamp in stamps for size in stamp.split(",")[4:5]]
        may_be = not change.after or any(size and not size % _PAGE for size in sizes)
        return place if may_be and self._has_header(place, change) else None

    def _has_header(self, path: str, change: Change | None) -> bool:
        try:
            if change and change.before and change.before.content.startswith("/"):
                with change.before.open() as fd:
                    if os.read(fd, len(_HEADER)) == _HEADER:
                        return True
            with self._folders.open(path) as fd:
                return os.read(fd, len(_HEADER)) == _HEADER
        except OSError:
            return False

    def _is_in_use(self, main: str) -> bool:
        if is_open(main):
            return True
        try:
            with self._folders.open(main, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK) as fd:
                fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, *_LOCK_BYTES)
        except BlockingIOError:
            return True
        except OSError:
            pass  # A file that is not there is not locked.
        return False


def _is_part(path: str, main: str) -> bool:
    return path[len(main) :] in ("", *_SIDES)
