"""Writes the differences between two snapshots as the records that a broker would have made."""

import os
import stat
from collections.abc import Iterator
from contextlib import closing

from sandbox.journal import records as r
from sandbox.journal.backups import is_git_state, packed_refs_of
from sandbox.journal.records import NONE, encode
from sandbox.journal.scan.snapshots import FILE, FOLDER, LEFT_OUT, LINK, Entry, Snapshots, Tree
from sandbox.journal.store import Store

NOT_SCANNED = "the scan leaves it out"
OLDER = "it is older than the turn, so it may be the only copy"
TYPES = {FILE: stat.S_IFREG, LINK: stat.S_IFLNK | 0o777, FOLDER: stat.S_IFDIR}
Difference = tuple[str, Entry | None, Entry | None]


class Comparison:
    def __init__(self, snapshots: Snapshots, began: float, in_time: bool) -> None:
        self._snapshots, self._began, self._in_time = snapshots, int(began - 2) * 10**9, in_time

    def log(self, before: bytes, after: bytes, store: Store, number: int) -> None:
        old_roots, new_roots = map(self._snapshots.tree, (before, after))
        found = list(
            self._compare("", old_roots, {root: new_roots[root] for root in new_roots if root in old_roots})
        )
        if not found:
            return
        paths = {path for path, _, _ in found}
        for main in {
            path.rpartition("-")[0] for path in paths if path.endswith(("-wal", "-journal"))
        } - paths:
            if (entry := self._snapshots.lookup(before, main)) and entry.kind == FILE:
                found.append((main, entry, entry))  # A database's old side files need it as it was.
        self._known = {old.digest for _, old, _ in found if old}
        self._lost = any(old and not new and old.kind == LEFT_OUT for _, old, new in found)
        with closing(store.open(number)) as self._segment:
            log = [encode(r.SCANNED, 0, NONE), encode(r.BEGIN, 0, NONE, str(self._segment.now()))]
            for path, old, new in reversed(found):  # what a folder holds goes first, and comes last
                log += self._take_away(path, old, new)
            for path, old, new in found:
                log += self._bring(path, old, new)
            for path in {packed for changed in paths for packed in packed_refs_of(changed)} - paths:
                log += self._after(path, self._snapshots.lookup(after, path))
            self._segment.append(b"".join(log))

    def stamp(self, entry: Entry) -> str:
        _, written, size, inode, mode, owner, group = entry.stamp
        return f"{mode:o},{owner},{group}" + ("" if entry.kind == FOLDER else f",{inode},{size},{written}")

    def objection(self, path: str, old: Entry | None, new: Entry | None) -> str:
        """Why a difference cannot be undone, if so."""
        if LEFT_OUT in (old and old.kind, new and new.kind):
            return NOT_SCANNED
        # A file that was moved in from where the scan does not look has kept its time.
        if new and not old and new.kind == FILE and new.digest not in self._known and ".git/" not in path:
            return OLDER if (new.stamp[1] < self._began if new.stamp else self._lost) else ""
        return ""

    def _take_away(self, path: str, old: Entry | None, new: Entry | None) -> Iterator[bytes]:
        if why := self.objection(path, old, new):
            yield encode(r.UNCOVERED, 0, path, other=why)
        elif old and new and old.kind == new.kind == FOLDER:
            yield encode(r.MODE, 0, path, self.stamp(old))
        elif old:
            yield encode(r.REMOVE, 0, path, self.stamp(old), self._content(old), "0")

    def _bring(self, path: str, old: Entry | None, new: Entry | None) -> Iterator[bytes]:
        if new and not self.objection(path, old, new):
            if not (old and old.kind == new.kind == FOLDER):
                yield encode(r.CREATE, 0, path, f"{TYPES[new.kind]:o}")
            yield from self._after(path, new)

    def _after(self, path: str, new: Entry | None) -> Iterator[bytes]:
        if new and new.kind != LEFT_OUT and self._in_time:
            content = self._content(new) if new.kind == FILE and is_git_state(path) else NONE
            yield encode(r.AFTER, 0, path, self.stamp(new), content)

    def _content(self, entry: Entry) -> str:
        if entry.kind == LINK:
            return "=" + os.fsdecode(self._snapshots.read(entry.digest))
        return self._segment.put(self._snapshots.chunks(entry.digest)) if entry.kind == FILE else NONE

    def _compare(self, folder: str, old: Tree, new: Tree) -> Iterator[Difference]:
        """Each folder comes before what it holds."""
        for name in sorted(old.keys() | new.keys()):
            path, one, other = f"{folder}/{name}" if folder else name, old.get(name), new.get(name)
            if not _same(one, other):
                yield path, one, other
            kinds = (one and one.kind, other and other.kind)
            if one != other and FOLDER in kinds and LEFT_OUT not in kinds:
                yield from self._compare(path, self._snapshots.children(one), self._snapshots.children(other))


def _same(one: Entry | None, other: Entry | None) -> bool:
    if one is None or other is None:
        return one is other
    if one.kind == LEFT_OUT:  # It has not gone, and what has appeared of it was there all along.
        return other.kind != LEFT_OUT or one.stamp[1:] == other.stamp[1:]
    return one[:2] == other[:2] and (one.kind == FOLDER or one.digest == other.digest)
