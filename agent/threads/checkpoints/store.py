"""One SQLite file a workspace: contents by digest, and the turns that point at them.

Each use is one transaction, so SIGKILL or a full disk leaves the last whole state, and agents take turns.
"""

import hashlib
import marshal
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from agent.config.store import locked
from agent.threads.checkpoints.trees import (
    FOLDER,
    LEFT_OUT,
    UNKNOWN,
    Change,
    CheckpointError,
    Entry,
    Tree,
    join,
    kind_of,
    same,
)

VERSION = 1
CHUNK = 1 << 20
DAY = 86_400
KEEP_TURNS, KEEP_DAYS = 200, 30
PRUNE_EVERY_BYTES = 1 << 30
LAYOUT = (
    "page_size = 16384",  # each page is one write
    "auto_vacuum = FULL",  # pruning gives the space back
)
SETTINGS = (
    "synchronous = NORMAL",  # one flush fewer for each commit
    "cache_size = -8000",  # kB: room for the index of digests, which is written at random
    "temp_store = MEMORY",  # nothing of the workspace goes to the temp folder, which may be small or full
)
SCHEMA = (
    "CREATE TABLE chunks (digest BLOB, part INTEGER, data BLOB, UNIQUE (digest, part))",
    "CREATE TABLE notes (name TEXT PRIMARY KEY, value BLOB)",
    # Snapshots that a running agent may yet hang a turn on.
    "CREATE TABLE pins (digest BLOB PRIMARY KEY, time REAL)",
    "CREATE TABLE turns (id INTEGER PRIMARY KEY AUTOINCREMENT, thread TEXT, title TEXT, time REAL,"
    " baseline BLOB, policy BLOB, before BLOB, after BLOB, undone INTEGER DEFAULT 0, rescue BLOB)",
    f"PRAGMA user_version = {VERSION}",
)


class Turn(NamedTuple):
    """Undoing a turn replaces `before` and `after` with the undo's own, so a redo is one more undo."""

    id: int
    thread: str
    title: str
    time: float
    baseline: bytes  # the workspace before this agent's sandbox ran anything
    policy: bytes  # the protected and the hidden paths of the time, marshalled
    before: bytes
    after: bytes | None  # None: the turn still runs, or its agent was killed
    undone: int
    rescue: bytes | None  # the workspace before an undo that has not finished


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def encode(value: Any) -> bytes:
    return marshal.dumps(value, 2)  # the last format in which equal values give equal bytes


def _connect(path: str) -> sqlite3.Connection:
    os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    database = sqlite3.connect(path, isolation_level=None)
    for setting in (*(() if os.path.getsize(path) else LAYOUT), *SETTINGS):
        database.execute(f"PRAGMA {setting}")
    return database


@contextmanager
def transaction(path: str) -> Iterator["Store"]:
    try:
        # SQLite's own locks are polled for, and a process loses them when any thread closes the file.
        with locked(path), closing(_connect(path)) as database:
            database.execute("BEGIN IMMEDIATE")
            yield Store(database, path)
            database.execute("COMMIT")
    except (OSError, sqlite3.OperationalError) as error:
        cause = f"{error} ({error.sqlite_errorname})" if isinstance(error, sqlite3.Error) else error
        raise CheckpointError(f"{cause}. Check the free space and permissions of {path}.") from error
    except sqlite3.DatabaseError as error:
        raise CheckpointError(f"{path} is damaged ({error}). Delete it to start afresh.") from error


class Store:
    def __init__(self, database: sqlite3.Connection, path: str) -> None:
        self.sql, self.path = database.execute, path
        self._trees: dict[bytes, Tree] = {}
        (version,) = self.sql("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise CheckpointError(f"{path} was written by a newer version of agent. Upgrade agent.")
        for statement in SCHEMA if version == 0 else ():
            self.sql(statement)

    def has(self, digest: bytes) -> bool:
        return bool(self.sql("SELECT 1 FROM chunks WHERE digest = ? LIMIT 1", (digest,)).fetchone())

    def put(self, data: bytes) -> bytes:
        """As it is: compressing would take longer than all the rest of a first checkpoint."""
        digest = digest_of(data)
        self.sql("INSERT OR IGNORE INTO chunks VALUES (?, 0, ?)", (digest, data))
        return digest

    def put_large(self, read: Callable[[], Iterable[bytes]]) -> bytes:
        """Hashes first, so that known content is not written, and again, since the file may have changed."""
        expected, total = hashlib.sha256(), hashlib.sha256()
        for chunk in read():
            expected.update(chunk)
        if self.has(name := expected.digest()):
            return name
        for part, chunk in enumerate(read()):
            total.update(chunk)
            self.sql("INSERT INTO chunks VALUES (?, ?, ?)", (name, part, chunk))
        if (digest := total.digest()) != name:
            self.sql("UPDATE OR REPLACE chunks SET digest = ? WHERE digest = ?", (digest, name))
        return digest

    def chunks(self, digest: bytes) -> Iterator[bytes]:
        total = hashlib.sha256()
        for (chunk,) in self.sql("SELECT data FROM chunks WHERE digest = ? ORDER BY part", (digest,)):
            total.update(chunk)
            yield chunk
        if total.digest() != digest:
            raise sqlite3.DatabaseError("a stored file does not match its digest")

    def read(self, digest: bytes) -> bytes:
        return b"".join(self.chunks(digest))

    def put_tree(self, tree: Tree) -> bytes:
        return self.put(encode([(name, *tree[name]) for name in sorted(tree)]))

    def tree(self, digest: bytes) -> Tree:
        if digest not in self._trees:
            if len(self._trees) > 64:
                self._trees.clear()
            self._trees[digest] = {row[0]: Entry(*row[1:]) for row in marshal.loads(self.read(digest))}
        return self._trees[digest]

    def children(self, entry: Entry | None) -> Tree:
        return self.tree(entry.digest) if entry and entry.kind == FOLDER else {}

    def lookup(self, snapshot: bytes, path: str) -> Entry | None:
        roots = self.tree(snapshot)
        root = next((root for root in roots if f"{path}/".startswith(f"{root}/")), ".")
        entry = None if root == "." and path.startswith("/") else roots.get(root)
        for name in filter(None, path.removeprefix(root if root != "." or path == "." else "").split("/")):
            if kind_of(entry) == LEFT_OUT:
                return UNKNOWN
            entry = self.children(entry).get(name)
        return entry

    def changes(self, old: bytes, new: bytes) -> Iterator[Change]:
        """Each path that differs between two snapshots, a folder before what is in it."""
        return self._compare(".", self.tree(old), self.tree(new))

    def _compare(self, folder: str, old: Tree, new: Tree) -> Iterator[Change]:
        for name in sorted(old.keys() | new.keys()):
            path, one, other = join(folder, name), old.get(name), new.get(name)
            if not same(one, other):
                yield Change(path, one, other)
            kinds = (kind_of(one), kind_of(other))
            if one != other and FOLDER in kinds and LEFT_OUT not in kinds:
                yield from self._compare(path, self.children(one), self.children(other))

    def note(self, name: str, default: Any) -> Any:
        row = self.sql("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
        return marshal.loads(row[0]) if row else default

    def set_note(self, name: str, value: Any) -> None:
        self.sql("REPLACE INTO notes VALUES (?, ?)", (name, encode(value)))

    def pin(self, snapshot: bytes) -> None:
        fresh = (snapshot, time.time() - DAY / 2)
        if not self.sql("SELECT 1 FROM pins WHERE digest = ? AND time > ?", fresh).fetchone():
            self.sql("REPLACE INTO pins VALUES (?, ?)", (snapshot, time.time()))

    def turns(self, thread: str) -> list[Turn]:
        return [Turn(*row) for row in self.sql("SELECT * FROM turns WHERE thread = ? ORDER BY id", (thread,))]

    def prune_if_due(self) -> None:
        """Once a day, and after each gigabyte of growth."""
        size = os.path.getsize(self.path)
        last_time, last_size = self.note("pruned", (0, 0))
        if last_time and time.time() - last_time < DAY and size - last_size < PRUNE_EVERY_BYTES:
            return
        if last_time:
            self.prune()
        self.set_note("pruned", (time.time(), size))

    def prune(self) -> None:
        self.sql(
            "DELETE FROM turns WHERE time < ? OR id NOT IN (SELECT id FROM turns ORDER BY id DESC LIMIT ?)",
            (time.time() - KEEP_DAYS * DAY, KEEP_TURNS),
        )
        self.sql("DELETE FROM pins WHERE time < ?", (time.time() - DAY,))
        rows = self.sql("SELECT baseline, before, after, rescue FROM turns").fetchall()
        rows += self.sql("SELECT digest FROM pins").fetchall()
        trees = {digest for row in rows for digest in row if digest}
        trees |= {known[1] for known in self.note("folders", {}).values()}
        live, seen = set(trees), set(trees)
        while trees:
            digest = trees.pop()
            for entry in self.tree(digest).values() if self.has(digest) else ():
                live.add(entry.digest)
                if entry.kind == FOLDER and entry.digest not in seen:
                    seen.add(entry.digest)
                    trees.add(entry.digest)
        for (digest,) in self.sql("SELECT DISTINCT digest FROM chunks").fetchall():
            if digest not in live:
                self.sql("DELETE FROM chunks WHERE digest = ?", (digest,))
