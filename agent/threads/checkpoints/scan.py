"""Takes a snapshot. An unchanged file costs one `lstat`, and an unchanged folder one hash."""

import errno
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import NamedTuple

from agent.threads.checkpoints.checkout import find_checkout
from agent.threads.checkpoints.folders import READ_FILE, READ_FOLDER, parent_of, unlocked
from agent.threads.checkpoints.ignores import Ignores, Index
from agent.threads.checkpoints.store import CHUNK, Store, digest_of, encode
from agent.threads.checkpoints.trees import (
    FILE,
    FOLDER,
    LINK,
    UNKNOWN,
    CheckpointError,
    Entry,
    Tree,
    is_git_object,
    join,
)
from policies import Permissions
from policies.paths import beneath, outermost
from policies.secrets import is_env_file
from sandbox.files import CLOCK_SLACK

MAX_FILE = 64 << 20  # git's own files have no limit
MAX_NEW_BYTES = 4 << 30
MAX_ENTRIES = 1_000_000
MAX_DEPTH = 100
# A name that changed its kind, or lost its permissions, between being listed and being opened.
UNREADABLE = (errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENOTDIR, errno.EINVAL, errno.ENXIO)
CACHE_MARKS = ("CACHEDIR.TAG", "pyvenv.cfg")
CACHE_NAMES = ("node_modules", "__pycache__")  # often named only in a global ignore file, or in none

stamp_of = attrgetter("st_ctime_ns", "st_mtime_ns", "st_size", "st_ino", "st_mode")
Listing = dict[str, os.stat_result]


class Place(NamedTuple):
    path: str
    guide: bytes | None  # this folder's tree in the snapshot that the new one will be compared with
    tracked: Index
    ignores: Ignores | None = None
    in_git: bool = False
    depth: int = 0


def shared_git_folders(permissions: Permissions) -> list[str]:
    """A linked worktree's history lies outside the workspace, where the sandbox can write it too."""
    paths = [path for path in permissions.writable if not beneath(path, permissions.workspace)]
    found = [p for p in paths if ".git/" in f"{p}/" or os.path.exists(f"{p}/objects/pack")]
    return list(outermost(found))


class Scan:
    def __init__(
        self, store: Store, permissions: Permissions, stop: threading.Event, *, thorough: bool = False
    ) -> None:
        """A thorough scan also looks inside folders of git objects whose listing has not changed."""
        self._store, self._permissions, self._stop, self._thorough = store, permissions, stop, thorough
        inside = permissions.workspace.rstrip("/") + "/"
        self._hidden = {path.removeprefix(inside) for path in (*permissions.hidden, permissions.agent_home)}
        self._hiding = {os.path.dirname(path) or "." for path in self._hidden}
        self._known: dict[str, tuple[bytes, bytes]] = store.note("folders", {})  # path: signature, tree
        self._known_verdicts: dict[bytes, bool] = store.note("verdicts", {})
        self._folders: dict[str, tuple[bytes, bytes]] = {}
        self._verdicts: dict[bytes, bool] = {}
        self._started = time.time_ns()
        self._entries = self._new_bytes = 0

    def take(self, guide: bytes | None = None) -> bytes:
        """A folder that `guide` holds is taken even if it is now ignored, so that the two compare."""
        store, workspace = self._store, self._permissions.workspace
        guides = store.tree(guide) if guide else {}
        roots: Tree = {}
        for path in guides.keys() - {"."} if guide else shared_git_folders(self._permissions):
            roots[path] = self._root(
                path, guides.get(path), Place(path, None, Index(store, ".", None), in_git=True)
            )
        ignores, index = find_checkout(workspace).rules(store, store.put_tree(roots))
        roots["."] = self._root(workspace, guides.get("."), Place(".", None, index, ignores))
        if self._folders != self._known:
            self._store.set_note("folders", self._folders)
        if self._verdicts != self._known_verdicts:
            self._store.set_note("verdicts", self._verdicts)
        return self._store.put_tree(roots)

    def _root(self, path: str, known: Entry | None, place: Place) -> Entry:
        try:
            with parent_of(path) as (folder, name):
                place = place._replace(guide=known.digest if known else None)
                return self._folder(folder, name, os.lstat(name, dir_fd=folder), place)
        except (FileNotFoundError, NotADirectoryError):
            return Entry(FOLDER, 0o755, self._store.put_tree({}))

    def _settled(self, changed_ns: int) -> bool:
        """Within one tick of the file system's clock, a file can change again and keep its times."""
        return self._started - changed_ns > (CLOCK_SLACK if changed_ns % 10**9 else 2 * 10**9)

    def _folder(self, outer: int, name: str, status: os.stat_result, place: Place) -> Entry:
        mode, (signature, digest) = stat.S_IMODE(status.st_mode), self._known.get(place.path, (b"", b""))
        frozen = place.in_git and is_git_object(place.path) and place.path[-11:-2] == "/objects/"
        if frozen and not self._thorough and signature == encode(stamp_of(status)):
            self._folders[place.path] = signature, digest
            return Entry(FOLDER, mode, digest)
        with unlocked(outer, name, status, 0o500 if place.guide else 0):
            folder = os.open(name, READ_FOLDER, dir_fd=outer)
            try:
                digest = self._tree(folder, place)
            finally:
                os.close(folder)
        if frozen and self._settled(status.st_ctime_ns):
            self._folders[place.path] = encode(stamp_of(status)), digest
        return Entry(FOLDER, mode, digest) if digest else UNKNOWN

    def _tree(self, folder: int, place: Place) -> bytes:
        listing = self._list(folder)
        is_cache = any(mark in listing for mark in CACHE_MARKS) and place.depth and not place.in_git
        if is_cache and not place.guide and not self._tracked(place, place.path):
            return b""
        tree, place = self._read_first(folder, listing, place)
        names = [name for name, status in listing.items() if status.st_mode & 0o170000 == stat.S_IFDIR]
        for name in names:
            self._add(tree, name, self._subfolder, folder, listing[name], place)
        stamps = list(map(stamp_of, listing.values()))
        signature = digest_of(
            encode((list(listing), stamps, [(name, *entry) for name, entry in tree.items()]))
        )
        known_signature, digest = self._known.get(place.path, (b"", b""))
        if signature != known_signature:
            for name, status in listing.items():
                if not stat.S_ISDIR(status.st_mode):
                    self._add(tree, name, self._file, folder, status, place)
            digest = self._store.put_tree(tree)
            if not all(self._settled(stamp[0]) for stamp in stamps) or self._doubtful(tree, listing):
                signature = b""
        self._folders[place.path] = signature, digest
        return digest

    def _doubtful(self, tree: Tree, listing: Listing) -> bool:
        """A file that could not be read now may be readable to a scan that has a guide."""
        return any(e is UNKNOWN and not listing[name].st_mode & 0o400 for name, e in tree.items())

    def _list(self, folder: int) -> Listing:
        if self._stop.is_set():
            raise CheckpointError("The checkpoint was cancelled.")
        listing, lstat = {}, os.lstat
        for name in os.listdir(folder):
            try:
                listing[name] = lstat(name, dir_fd=folder)
            except FileNotFoundError:
                continue
        self._entries += len(listing)
        if self._entries > MAX_ENTRIES:
            raise CheckpointError(f"The workspace has over {MAX_ENTRIES:,} files. Add folders to .gitignore.")
        return listing

    def _read_first(self, folder: int, listing: Listing, place: Place) -> tuple[Tree, Place]:
        """Takes what decides the fate of the rest: hidden names, the index and `.gitignore`."""
        tree: Tree = {}
        if place.path in self._hiding:
            tree = {name: UNKNOWN for name in listing if join(place.path, name) in self._hidden}
        if place.in_git:
            return tree, place
        if ".git" in listing and stat.S_ISDIR(listing[".git"].st_mode):
            self._add(tree, ".git", self._subfolder, folder, listing[".git"], place)
            index = self._store.children(tree.get(".git")).get("index")
            place = place._replace(tracked=Index(self._store, place.path, index), ignores=None)
        if ".gitignore" in listing and stat.S_ISREG(listing[".gitignore"].st_mode):
            self._add(tree, ".gitignore", self._file, folder, listing[".gitignore"], place)
            if (entry := tree.get(".gitignore", UNKNOWN)).kind == FILE:
                place = place._replace(ignores=Ignores(self._store, place.path, entry.digest, place.ignores))
        for name in [name for name in listing if name[0] == "." and is_env_file(name)]:
            if not stat.S_ISDIR(listing[name].st_mode) and not self._tracked(place, join(place.path, name)):
                tree[name] = UNKNOWN
        return tree, place

    def _add(
        self,
        tree: Tree,
        name: str,
        take: Callable[[int, str, os.stat_result, Place], Entry],
        folder: int,
        status: os.stat_result,
        place: Place,
    ) -> None:
        try:
            if name not in tree:
                tree[name] = take(folder, name, status, place)
        except FileNotFoundError:
            pass
        except OSError as error:
            if error.errno not in (*UNREADABLE, None):
                raise
            tree[name] = UNKNOWN

    def _subfolder(self, folder: int, name: str, status: os.stat_result, place: Place) -> Entry:
        path = join(place.path, name)
        known = self._store.tree(place.guide).get(name) if place.guide else None
        guide = known.digest if known and known.kind == FOLDER else None
        in_git = place.in_git or name == ".git"
        if place.depth >= MAX_DEPTH or (not in_git and self._ignored(place, path) and not guide):
            return UNKNOWN
        inner = Place(path, guide, place.tracked, place.ignores, in_git, place.depth + 1)
        return self._folder(folder, name, status, inner)

    def _ignored(self, place: Place, path: str) -> bool:
        ignores, is_cache = place.ignores, path.rpartition("/")[2] in CACHE_NAMES
        named = is_cache or bool(ignores and self._recall(ignores.key, f"{path}/", ignores.match))
        return named and not self._tracked(place, path)

    def _tracked(self, place: Place, path: str) -> bool:
        return self._recall(place.tracked.key, path, place.tracked.tracks)

    def _recall(self, source: bytes, path: str, judge: Callable[[str], bool]) -> bool:
        key = source[:12] + os.fsencode(path)
        verdict = self._known_verdicts.get(key)
        self._verdicts[key] = verdict = judge(path) if verdict is None else verdict
        return verdict

    def _file(self, folder: int, name: str, status: os.stat_result, place: Place) -> Entry:
        _, last_tree = self._known.get(place.path, (b"", b""))
        last = self._store.tree(last_tree).get(name) if last_tree else None
        if last and last.stamp == stamp_of(status):
            return last
        stamp = stamp_of(status) if self._settled(status.st_ctime_ns) else None
        if stat.S_ISLNK(status.st_mode):
            return Entry(LINK, 0, self._store.put(os.readlink(os.fsencode(name), dir_fd=folder)), stamp)
        if not stat.S_ISREG(status.st_mode) or (status.st_size > MAX_FILE and not place.in_git):
            return UNKNOWN
        if place.guide and not status.st_mode & 0o400:
            with unlocked(folder, name, status, 0o400):
                file = os.open(name, READ_FILE, dir_fd=folder)
        else:
            file = os.open(name, READ_FILE, dir_fd=folder)
        try:
            if not stat.S_ISREG((fresh := os.fstat(file)).st_mode):
                return UNKNOWN
            return Entry(FILE, status.st_mode & 0o1777, self._content(file, fresh.st_size, place), stamp)
        finally:
            os.close(file)

    def _content(self, file: int, size: int, place: Place) -> bytes:
        self._new_bytes += 0 if place.in_git else size
        if self._new_bytes > MAX_NEW_BYTES:
            raise CheckpointError(
                f"Over {MAX_NEW_BYTES >> 30} GiB of files are new. Add folders to .gitignore."
            )
        if size <= CHUNK:
            return self._store.put(os.read(file, size))
        disk = os.statvfs(self._store.path)
        if size * 2 > disk.f_bavail * disk.f_frsize:
            raise OSError(errno.ENOSPC, f"No room for a copy of a large file in {place.path}")
        return self._store.put_large(lambda: self._chunks(file, size))

    def _chunks(self, file: int, size: int) -> Iterator[bytes]:
        for offset in range(0, size, CHUNK):
            if self._stop.is_set():
                raise CheckpointError("The checkpoint was cancelled.")
            yield os.pread(file, min(CHUNK, size - offset), offset)
