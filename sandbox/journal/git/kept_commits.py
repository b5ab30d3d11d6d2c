"""When the user keeps the checked-out commits, undo takes files back to those commits and no further."""

import os
import stat
from collections.abc import Mapping
from functools import cache

from policies.paths import beneath
from sandbox.common.files import lineage
from sandbox.git.objects import Store, object_id
from sandbox.journal.changes import Change, State
from sandbox.journal.descriptors import Folders
from sandbox.journal.git.states import Staged

MIXED = "it holds changes of the kept commits and uncommitted ones"

Entry = tuple[int, bytes]  # mode and id
_UNKNOWN = (0, b"")


class Commit:
    def __init__(self, store: Store, name: bytes | None, top: str) -> None:
        self.tree, self._top, self._entries = name and store.links(name)[0], top, cache(store.entries)

    def entry(self, path: str) -> Entry | None:
        if not self.tree or not beneath(path, self._top):
            return None
        found: Entry | None = (stat.S_IFDIR, self.tree)
        for name in os.fsencode(path[len(self._top) :]).split(b"/")[1:]:
            found = self._entries(found[1]).get(name) if found and found[0] == stat.S_IFDIR else None
        return found

    def file(self, path: str) -> Entry | None:
        found = self.entry(path)
        return found if found and stat.S_IFMT(found[0]) in (stat.S_IFREG, stat.S_IFLNK) else None

    def has_folder(self, path: str) -> bool:
        return bool(self.entry(path)) and not self.file(path)


class KeptCommits:
    def __init__(self, store: Store, folders: Folders, top: str, old: bytes | None, new: bytes) -> None:
        """`old` was checked out in the work tree `top` before the turn, and `new` stays checked out."""
        self._store, self._folders, self._top, self._size = store, folders, top, len(new)
        self._old, self._new = Commit(store, old, top), Commit(store, new, top)
        self.held: set[str] = set()  # the files whose committed changes stay
        self.skipped: dict[str, str] = {}

    def staged(self, name: bytes, now: list[bytes] | None, before: list[bytes] | None) -> list[bytes] | None:
        """The index entries to go back to."""
        if (entry := self._new.entry(path := f"{self._top}/{os.fsdecode(name)}")) == self._old.entry(path):
            return before
        if not entry or entry[0] == stat.S_IFDIR:
            return None
        if now and len(now) == 1 and (int.from_bytes(now[0][24:28]), now[0][40 : 40 + self._size]) == entry:
            return now  # with its flags
        return [bytes(24) + entry[0].to_bytes(4) + bytes(12) + entry[1] + min(len(name), 0xFFF).to_bytes(2)]

    def uncommitted(self, changes: list[Change], index: Staged, may_copy: bool) -> list[Change]:
        """What is left to undo. `may_copy` says whether a file may be written from the repository."""
        moves = {c.path: c.at for c in changes if c.moved and c.at and c.is_folder}
        staying = {path: at for path, at in moves.items() if self._new.has_folder(at) and self._differs(at)}
        returning = {at: path for path, at in moves.items() if path not in staying}
        left: list[Change] = []
        by_place: dict[str, list[Change]] = {}  # where each file is after the undo

        def place(change: Change) -> str:
            return _moved(change.path, staying) if change.before else _moved(change.at or "", returning)

        for change in changes:
            if change.is_folder and change.moved and change.path in staying:
                self.held.add(staying[change.path])
            elif change.is_folder:
                if change.moved or self._old.has_folder(place(change)) == self._new.has_folder(place(change)):
                    left.append(change)
            elif change.moved and change.at and (self._differs(change.path) or self._differs(change.at)):
                if not (change.before and change.before.kept):
                    self.held.add(change.at)  # Its content is unchanged, and this is the only copy.
                    continue
                gone = change._replace(at=None, after=None, moved=False)
                for half in (gone, change._replace(path=change.at, before=None, moved=False)):
                    by_place.setdefault(place(half), []).append(half)
            else:
                by_place.setdefault(place(change), []).append(change)
        for path, found in by_place.items():
            try:
                left += self._file(path, found, index, may_copy) if self._differs(path) else found
            except OSError:
                self.skipped[path] = MIXED  # It cannot be compared.
        return left

    def _differs(self, path: str) -> bool:
        return self._old.entry(path) != self._new.entry(path)

    def _file(self, path: str, changes: list[Change], index: Staged, may_copy: bool) -> list[Change]:
        first = next((change for change in changes if change.before), changes[0])
        last = next((change for change in changes if change.at), changes[0])
        wanted, status = self._new.file(path), self._folders.status(at := last.at or path)
        status = None if status and stat.S_ISDIR(status.st_mode) else status
        if not wanted:
            if first.before and not status and self._old.file(path):
                self.held.add(path)
                return []
            return changes  # Git does not track it now.
        before = None
        if first.before:
            before = (
                entry_of(first.before.mode, first.before.read(), self._size)
                if first.before.kept
                else _UNKNOWN
            )
        if before == wanted and first.path == path:
            return changes
        self.held.add(path)
        if status and present_entry(self._folders, at, status, self._size) == wanted:
            return []
        blob = self._store.read(wanted[1]) if may_copy and stat.S_ISREG(wanted[0]) else None
        if blob and self._is_converted(path, index, wanted, len(blob.data)):
            return []
        model = first.before.stamp if first.before else last.after
        # What the user had not committed before the turn is in no commit, so the file must not be replaced.
        if not (blob and model and before in (wanted, self._old.file(first.path))):
            self.held.remove(path)
            self.skipped[path] = MIXED
            return []
        mode = State(model).mode & 0o666
        mode |= stat.S_IFREG | (mode >> 2 & 0o111 if wanted[0] & 0o100 else 0)
        state = State(",".join([f"{mode:o}", *model.split(",")[1:3], "0,0,0"]), seen=path, data=blob.data)
        return [last._replace(path=path, before=state, disturbed=first.disturbed or last.disturbed)]

    def _is_converted(self, path: str, index: Staged, wanted: Entry, length: int) -> bool:
        """Whether a filter or line endings make the file differ from its blob. The index has its length."""
        entries = index.get(os.fsencode(path[len(self._top) + 1 :]), ())
        return any(
            entry[40 : 40 + self._size] == wanted[1] and int.from_bytes(entry[36:40]) not in (0, length)
            for entry in entries
        )


def present_entry(folders: Folders, path: str, status: os.stat_result, size: int) -> Entry:
    data = os.fsencode(folders.readlink(path)) if stat.S_ISLNK(status.st_mode) else folders.read(path)
    return entry_of(status.st_mode, data, size)


def entry_of(mode: int, data: bytes, size: int) -> Entry:
    """As git would store that file. `size` is that of an object's id."""
    mode = stat.S_IFLNK if stat.S_ISLNK(mode) else stat.S_IFREG | (0o755 if mode & 0o100 else 0o644)
    return mode, object_id("blob", data, size)


def _moved(path: str, moves: Mapping[str, str]) -> str:
    folder = next((folder for folder in lineage(path) if folder in moves), None)
    return moves[folder] + path[len(folder) :] if folder else path
