"""Brings a thread's checkpoints of format 1 into the journal. Their file stays as it is."""

import hashlib
import marshal
import os
import shutil
import stat
import threading
import time
from contextlib import closing
from typing import Any

from policies.permissions import Permissions
from sandbox.journal import store as notes
from sandbox.journal.descriptors import Folders
from sandbox.journal.guard import UNSAFE, is_protected
from sandbox.journal.prune import DAY, KEEP_DAYS, size_of
from sandbox.journal.records import stamp_of
from sandbox.journal.results import UndoError
from sandbox.journal.scan.compare import TYPES, Comparison
from sandbox.journal.scan.snapshots import FILE, FOLDER, LINK, Entry, Snapshots, Tree, connected, digest_of
from sandbox.journal.scan.walk import Scan
from sandbox.journal.store import Store


class _Snapshots(Snapshots):
    workspace = ""

    def take(self, permissions: Permissions) -> bytes:
        """For a turn whose agent was killed. It lasts only until the connection is closed."""
        return Scan(self, permissions, threading.Event()).take()

    def note(self, name: str, default: Any) -> Any:
        return default

    def decode(self, data: bytes) -> Tree:
        if data.startswith(b'[["') or data == b"[]":
            return super().decode(data)
        rows = marshal.loads(data)
        tree = {name: Entry(kind, mode, digest, stamp or ()) for name, kind, mode, digest, stamp in rows}
        return {self.workspace if name == "." else name: entry for name, entry in tree.items()}


class _Comparison(Comparison):
    """Format 1 has no owners, and not all inodes. So a digest stands in, and an alias leads to it."""

    permissions: Permissions
    baseline: bytes
    aliases: dict[str, str]
    folders: Folders

    def stamp(self, entry: Entry) -> str:
        stamp = f"{TYPES[entry.kind] | entry.mode:o},{os.geteuid()},{os.getegid()}"
        return stamp if entry.kind == FOLDER else f"{stamp},{int.from_bytes(entry.digest[:16])},512,0"

    def objection(self, path: str, old: Entry | None, new: Entry | None) -> str:
        if new and new.kind in (FILE, LINK):
            self._link_present(path, new)
        # A checkpoint can hold a hook that was planted just before it, and set aside just after.
        if old and old.kind in (FILE, LINK) and is_protected(self.permissions, path):
            trusted = self._snapshots.lookup(self.baseline, path)
            if not trusted or trusted[:3] != old[:3]:
                return UNSAFE
        return super().objection(path, old, new)

    def _link_present(self, path: str, entry: Entry) -> None:
        try:
            now = self.folders.status(path)
            if not now or now.st_mode != TYPES[entry.kind] | entry.mode or stamp_of(now) in self.aliases:
                return
            link = stat.S_ISLNK(now.st_mode)
            if (
                digest_of(os.fsencode(self.folders.readlink(path)) if link else self.folders.read(path))
                == entry.digest
            ):
                self.aliases[stamp_of(now)] = self.stamp(entry)
        except OSError:
            pass  # Without an alias, undo asks about this file.


def migrate(permissions: Permissions, thread: str) -> None:
    home, workspace = permissions.agent_home, permissions.workspace
    path = f"{home}/checkpoints/{hashlib.sha256(os.fsencode(workspace)).hexdigest()[:32]}.sqlite"
    if not os.path.exists(path):
        return
    store, draft = Store(home, workspace, thread), Store(home, workspace, f"{thread}.old")
    with connected(path) as database, closing(Folders()) as folders:
        if (version := database.execute("PRAGMA user_version").fetchone()[0]) > 1:
            raise UndoError(f"{path} was written by a newer version of agent. Upgrade agent.")
        if not version or os.path.isdir(store.folder):
            return
        database.execute("BEGIN")  # and never committed
        snapshots = _Snapshots(database, path)
        snapshots.workspace = workspace
        columns = "title, time, baseline, policy, before, after, undone"
        query = f"SELECT {columns} FROM turns WHERE thread = ? AND time > ? ORDER BY id"
        rows = database.execute(query, (thread, time.time() - KEEP_DAYS * DAY)).fetchall()
        shutil.rmtree(draft.folder, ignore_errors=True)
        draft.make()
        aliases: dict[str, str] = {}
        for title, began, baseline, policy, before, after, undone in rows:
            protected = marshal.loads(policy)[0]
            number = draft.add(
                notes.TURN, title, more=[(notes.TIME, str(began)), *((notes.PROTECTED, p) for p in protected)]
            )
            if undone:  # Its snapshots are then those of the undo.
                number = draft.add(notes.UNDO, title, number, [(notes.TIME, str(began))])
            comparison = _Comparison(snapshots, 0 if undone else began, bool(after))
            comparison.permissions = permissions._replace(protected=tuple(protected))
            comparison.baseline, comparison.aliases, comparison.folders = baseline, aliases, folders
            comparison.log(before, after or snapshots.take(permissions), draft, number)
            draft.note(number, (notes.SIZE, str(size_of(draft.segment(number)))))
        draft.add_aliases(aliases)
        os.rename(draft.folder, store.folder)
