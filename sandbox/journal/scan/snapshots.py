"""One SQLite file a workspace: its latest snapshots, as trees and contents by digest.

Each use is one transaction, so SIGKILL or a full disk leaves the last whole state, and agents take turns.
"""

import fcntl
import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from sandbox.journal.records import VERSION
from sandbox.journal.results import UndoError

FILE, LINK, FOLDER = "file", "link", "folder"
LEFT_OUT = "left out"  # it was there, and nothing is known of it or of what lies beneath it
DAY = 86_400
PIN_DAYS = 30
PRUNE_EVERY_BYTES = 1 << 27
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
    "CREATE TABLE pins (digest BLOB, time REAL)",  # snapshots that a later one may yet be compared with
    f"PRAGMA user_version = {VERSION}",
)


class Entry(NamedTuple):
    kind: str
    mode: int = 0
    digest: bytes = b""  # of the content, the link's target or the folder's tree
    stamp: tuple[int, ...] = ()  # ctime, mtime, size, inode, mode, owner, group. No ctime: read it again.


Tree = dict[str, Entry]
UNKNOWN = Entry(LEFT_OUT)


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=bytes.hex).encode()


@contextmanager
def connected(path: str) -> Iterator[sqlite3.Connection]:
    try:
        # SQLite's own locks are polled for, and a process loses them when any thread closes the file.
        with open(os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o600)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            with closing(sqlite3.connect(path, isolation_level=None)) as database:
                for setting in (*(() if os.path.getsize(path) else LAYOUT), *SETTINGS):
                    database.execute(f"PRAGMA {setting}")
                yield database
    except (OSError, sqlite3.OperationalError) as error:
        cause = f"{error} ({error.sqlite_errorname})" if isinstance(error, sqlite3.Error) else error
        raise UndoError(f"{cause}. Check the free space and permissions of {path}.") from error
    except sqlite3.DatabaseError as error:
        raise UndoError(f"{path} is damaged ({error}). Delete it to start afresh.") from error


@contextmanager
def transaction(path: str) -> Iterator["Snapshots"]:
    with connected(path) as database:
        database.execute("BEGIN IMMEDIATE")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise UndoError(f"{path} was written by a newer version of agent. Upgrade agent.")
        for statement in SCHEMA if version == 0 else ():
            database.execute(statement)
        yield Snapshots(database, path)
        database.execute("COMMIT")


class Snapshots:
    """A snapshot is a tree whose names are absolute paths."""

    def __init__(self, database: sqlite3.Connection, path: str) -> None:
        self.sql, self.path = database.execute, path
        self._trees: dict[bytes, Tree] = {}

    def has(self, digest: bytes) -> bool:
        return bool(self.sql("SELECT 1 FROM chunks WHERE digest = ? LIMIT 1", (digest,)).fetchone())

    def put(self, data: bytes) -> bytes:
        """As it is: compressing would take longer than all the rest of a first snapshot."""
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

    def decode(self, data: bytes) -> Tree:
        rows = json.loads(data)
        return {
            name: Entry(kind, mode, bytes.fromhex(digest), tuple(stamp))
            for name, kind, mode, digest, stamp in rows
        }

    def tree(self, digest: bytes) -> Tree:
        if digest not in self._trees:
            if len(self._trees) > 64:
                self._trees.clear()
            self._trees[digest] = self.decode(self.read(digest))
        return self._trees[digest]

    def children(self, entry: Entry | None) -> Tree:
        return self.tree(entry.digest) if entry and entry.kind == FOLDER else {}

    def lookup(self, snapshot: bytes, path: str) -> Entry | None:
        for root, top in self.tree(snapshot).items():
            if f"{path}/".startswith(f"{root}/"):
                entry: Entry | None = top
                for name in filter(None, path[len(root) :].split("/")):
                    entry = self.children(entry).get(name)
                return entry
        return None

    def note(self, name: str, default: Any) -> Any:
        row = self.sql("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else default

    def set_note(self, name: str, value: Any) -> None:
        self.sql("REPLACE INTO notes VALUES (?, ?)", (name, encode(value)))

    def pin(self, snapshot: bytes) -> None:
        self.sql("INSERT INTO pins VALUES (?, ?)", (snapshot, time.time()))

    def unpin(self, snapshot: bytes) -> None:
        self.sql("DELETE FROM pins WHERE rowid = (SELECT min(rowid) FROM pins WHERE digest = ?)", (snapshot,))

    def prune_if_due(self) -> None:
        size = os.path.getsize(self.path)
        last_time, last_size = self.note("pruned", (0, 0))
        if last_time and time.time() - last_time < DAY and size - last_size < PRUNE_EVERY_BYTES:
            return
        if last_time:
            self.prune()
        self.set_note("pruned", (time.time(), size))

    def prune(self) -> None:
        newest = "SELECT rowid FROM pins ORDER BY rowid DESC LIMIT 16"
        self.sql(
            f"DELETE FROM pins WHERE time < ? OR rowid NOT IN ({newest})", (time.time() - PIN_DAYS * DAY,)
        )
        trees = {digest for (digest,) in self.sql("SELECT digest FROM pins")}
        trees |= {bytes.fromhex(known[1]) for known in self.note("folders", {}).values()}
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
