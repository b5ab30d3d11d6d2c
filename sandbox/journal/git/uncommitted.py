"""Finds the user's uncommitted work in the commits and stash entries that a turn made.

A command that runs `git add -A` or `git stash` takes the user's work along. Normally undo leaves it in the
work tree. If the user has checked out something else since, or keeps a later version of the file, it cannot.
"""

import os
import stat
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from sandbox.common.files import lineage
from sandbox.git.objects import Store
from sandbox.journal.changes import Change
from sandbox.journal.descriptors import Folders
from sandbox.journal.git.kept_commits import Commit, Entry, entry_of, present_entry
from sandbox.journal.git.reachable import ids_in
from sandbox.journal.git.states import STASH, Edits

MAX_TREES = 20_000  # A command can make a tree that holds another millions of times.


class Uncommitted:
    def __init__(
        self,
        store: Store,
        size: int,
        folders: Folders,
        top: str,
        written: Collection[str],
        kept: Iterable[Change],
    ) -> None:
        """`written` are the paths that commands wrote, and `kept` the changes that are not to be undone."""
        self._store, self._folders, self._top, self._written = store, folders, top, written
        self._size = size  # of an object's id
        self._kept = {change.path: change.before for change in kept if change.before and change.before.kept}

    def holders(self, edits: Edits, undone: Collection[str], head: bytes | None) -> Iterator[str]:
        """The stash, and those of the `undone` branches, that hold such work. `head` is checked out."""
        if self._kept and any(map(self._is_only_in_stash, self._made(edits, STASH, b""))):
            yield STASH
        tips = {
            name: Commit(self._store, tip, self._top)
            for name, edit in edits.refs.items()
            if name.startswith("refs/heads/") and name in undone
            for tip in ids_in(edit.after, self._size)
            if tip != head  # whose files are in the work tree, with whatever the user has done to them
        }
        for commit in self._made(edits, "HEAD", b"commit") if tips else ():
            lost = self._only_in(commit).items()
            yield from (name for name, tip in tips.items() if any(tip.entry(p) == entry for p, entry in lost))

    def _made(self, edits: Edits, ref: str, action: bytes) -> list[bytes]:
        """The commits that the turn added to a reflog by that action."""
        lines = (line for edit in edits.logs.get(f"logs/{ref}", ()) for line in edit.added)
        return [name for line in lines if b"\t" + action in line for name in ids_in(line, self._size)[-1:]]

    def _only_in(self, commit: bytes) -> dict[str, Entry]:
        """The user's files in that commit which the work tree will lack."""
        parents = self._store.links(commit)[1]
        base = Commit(self._store, parents[0] if parents else None, self._top)
        changed = self._added(self._store.links(commit)[0], base.tree)
        return {path: entry for path, entry in changed if self._is_lost(path, entry, base)}

    def _is_only_in_stash(self, entry: bytes) -> bool:
        """Its third parent holds the untracked files."""
        return any(map(self._only_in, [entry, *self._store.links(entry)[1][2:]]))

    def _is_lost(self, path: str, committed: Entry, base: Commit) -> bool:
        try:
            if before := self._kept.get(path):
                users = entry_of(before.mode, before.read(), self._size)
            elif any(place in self._written for place in lineage(path)):
                return False  # What it held before the turn comes back.
            else:
                users = committed
            status = self._folders.status(path)
            present = status and present_entry(self._folders, path, status, self._size)
        except OSError:
            return True  # It cannot be compared.
        return users not in (base.entry(path), present)

    def _added(self, tree: bytes | None, base: bytes | None) -> Iterator[tuple[str, Entry]]:
        """The files in which a tree differs from another."""
        waiting = [(self._top, tree, base)]
        for folder, tree, base in islice(waiting, MAX_TREES):
            old = self._store.entries(base) if base else {}
            for name, entry in self._store.entries(tree).items() if tree else ():
                path, other = f"{folder}/{os.fsdecode(name)}", old.get(name)
                if entry == other:
                    continue
                if entry[0] == stat.S_IFDIR:
                    waiting.append((path, entry[1], other[1] if other and other[0] == entry[0] else None))
                elif stat.S_IFMT(entry[0]) in (stat.S_IFREG, stat.S_IFLNK):
                    yield path, entry
