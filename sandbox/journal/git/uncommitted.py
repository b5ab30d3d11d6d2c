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

MAX_TREES = 20_000  # A command can make a tree that holds another millions of times.


class Uncommitted:
    def __init__(
        self, store: Store, folders: Folders, top: str, written: Collection[str], kept: Iterable[Change]
    ) -> None:
        """`written` are the paths that commands wrote, and `kept` the changes that are not to be undone."""
        self._store, self._folders, self._top, self._written = store, folders, top, written
        self._kept = {change.path: change.before for change in kept if change.before and change.before.kept}

    def only_in(self, commit: bytes) -> dict[str, Entry]:
        """The user's files in that commit which the work tree will lack."""
        parents = self._store.links(commit)[1]
        base = Commit(self._store, parents[0] if parents else None, self._top)
        changed = self._added(self._store.links(commit)[0], base.tree)
        return {path: entry for path, entry in changed if self._is_lost(path, entry, base)}

    def only_in_stash(self, entry: bytes) -> bool:
        """Its third parent holds the untracked files."""
        return bool(self._kept) and any(map(self.only_in, [entry, *self._store.links(entry)[1][2:]]))

    def _is_lost(self, path: str, committed: Entry, base: Commit) -> bool:
        size = len(committed[1])
        try:
            if before := self._kept.get(path):
                users = entry_of(before.mode, before.read(), size)
            elif any(place in self._written for place in lineage(path)):
                return False  # What it held before the turn comes back.
            else:
                users = committed
            status = self._folders.status(path)
            present = status and present_entry(self._folders, path, status, size)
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
