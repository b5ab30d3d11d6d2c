"""Takes a snapshot. An unchanged file costs one `lstat`, and an unchanged folder one hash."""

import errno
import marshal
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from operator import attrgetter

from policies import Permissions
from policies.paths import beneath, outermost
from policies.tables.secret_stores import is_env_file
from sandbox.common.files import CLOCK_SLACK
from sandbox.journal import rebuilt
from sandbox.journal.descriptors import Folders
from sandbox.journal.gitignore import Shown
from sandbox.journal.results import UndoError
from sandbox.journal.scan.snapshots import (
    FILE,
    FOLDER,
    LEFT_OUT,
    LINK,
    UNKNOWN,
    Entry,
    Snapshots,
    Tree,
    digest_of,
)
from sandbox.journal.segment import CHUNK, READ_FILE, READ_FOLDER

MAX_FILE = 64 << 20  # git's own files have no limit
MAX_NEW_BYTES = 4 << 30
MAX_ENTRIES = 1_000_000
MAX_DEPTH = 100
# A name that changed its kind, or lost its permissions, between being listed and being opened.
UNREADABLE = (errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENOTDIR, errno.EINVAL, errno.ENXIO)

stamp_of = attrgetter("st_ctime_ns", "st_mtime_ns", "st_size", "st_ino", "st_mode", "st_uid", "st_gid")
Listing = dict[str, os.stat_result]


class Scan:
    def __init__(
        self, snapshots: Snapshots, permissions: Permissions, stop: threading.Event, *, thorough: bool = False
    ) -> None:
        """A thorough scan also looks inside folders of git objects whose listing has not changed."""
        self._snapshots, self._permissions, self._stop, self._thorough = (
            snapshots,
            permissions,
            stop,
            thorough,
        )
        self._hidden = {*permissions.hidden, permissions.agent_home}
        self._hiding = set(map(os.path.dirname, self._hidden))
        self._known: dict[str, list[str]] = snapshots.note("folders", {})  # path: signature, tree
        self._found: dict[str, list[str]] = {}
        self._started = time.time_ns()
        self._entries = self._new_bytes = 0

    def take(self) -> bytes:
        """Of the workspace, and of a git folder outside it that commands can write."""
        workspace, roots = self._permissions.workspace, {}
        outside = [path for path in self._permissions.writable if not beneath(path, workspace)]
        with closing(Folders()) as folders, closing(Folders()) as others:
            self._git = Shown(workspace, others)
            for path in (workspace, *outermost(path for path in outside if ".git/" in f"{path}/")):
                if (status := folders.status(path)) and stat.S_ISDIR(status.st_mode):
                    roots[path] = self._folder(*folders.parent_of(path), status, path)
        if self._found != self._known:
            self._snapshots.set_note("folders", self._found)
        return self._snapshots.put_tree(roots)

    def _settled(self, changed_ns: int) -> bool:
        """Within one tick of the file system's clock, a file can change again and keep its times."""
        return self._started - changed_ns > (CLOCK_SLACK if changed_ns % 10**9 else 2 * 10**9)

    def _folder(self, outer: int, name: str, status: os.stat_result, path: str) -> Entry:
        signature, digest = self._known.get(path, ("", ""))
        frozen = path[-16:-2] == "/.git/objects/"
        if frozen and not self._thorough and signature == str(stamp_of(status)):
            self._found[path] = [signature, digest]
        else:
            folder = os.open(name, READ_FOLDER, dir_fd=outer)
            try:
                digest = self._tree(folder, path)
            finally:
                os.close(folder)
            if frozen and self._settled(status.st_ctime_ns):
                self._found[path] = [str(stamp_of(status)), digest]
        owner = (0, 0, 0, 0, status.st_mode, status.st_uid, status.st_gid)
        return Entry(FOLDER, stat.S_IMODE(status.st_mode), bytes.fromhex(digest), owner)

    def _tree(self, folder: int, path: str) -> str:
        listing = self._list(folder)
        tree = (
            {name: UNKNOWN for name in listing if f"{path}/{name}" in self._hidden}
            if path in self._hiding
            else {}
        )
        for name in [name for name in listing if name[0] == "." and is_env_file(name)]:
            if not stat.S_ISDIR(listing[name].st_mode) and not self._git.tracks(f"{path}/{name}"):
                tree[name] = UNKNOWN
        for name in [name for name, status in listing.items() if status.st_mode & 0o170000 == stat.S_IFDIR]:
            self._add(tree, name, self._subfolder, folder, listing[name], path)
        stamps = list(map(stamp_of, listing.values()))
        # Only ever compared. If another Python gives other bytes, the folder is merely looked at again.
        summary = marshal.dumps((list(listing), stamps, [(name, *entry) for name, entry in tree.items()]), 2)
        signature, (known_signature, digest) = digest_of(summary).hex(), self._known.get(path, ("", ""))
        if signature != known_signature:
            for name, status in listing.items():
                self._add(tree, name, self._file, folder, status, path)
            digest = self._snapshots.put_tree(tree).hex()
            if not all(self._settled(stamp[0]) for stamp in stamps):
                signature = ""
        self._found[path] = [signature, digest]
        return digest

    def _list(self, folder: int) -> Listing:
        self._check()
        listing, lstat = {}, os.lstat
        for name in os.listdir(folder):
            try:
                listing[name] = lstat(name, dir_fd=folder)
            except FileNotFoundError:
                continue  # It went during the scan.
        self._entries += len(listing)
        if self._entries > MAX_ENTRIES:
            raise UndoError(f"The workspace has over {MAX_ENTRIES:,} files. Add folders to .gitignore.")
        return listing

    def _add(
        self,
        tree: Tree,
        name: str,
        take: Callable[[int, str, os.stat_result, str], Entry],
        folder: int,
        status: os.stat_result,
        path: str,
    ) -> None:
        try:
            if name not in tree and (take != self._file or not stat.S_ISDIR(status.st_mode)):
                tree[name] = take(folder, name, status, f"{path}/{name}")
        except FileNotFoundError:
            pass  # It went during the scan.
        except OSError as error:
            if error.errno not in (*UNREADABLE, None):
                raise
            tree[name] = UNKNOWN

    def _may_leave_out(self, path: str) -> bool:
        """A folder that the last scan took is taken again, so the two compare whatever is ignored now."""
        inside = path.startswith(f"{self._permissions.workspace}/")
        return inside and path not in self._known and "/.git/" not in f"{path}/"

    def _subfolder(self, folder: int, name: str, status: os.stat_result, path: str) -> Entry:
        if path.count("/") - self._permissions.workspace.count("/") > MAX_DEPTH:
            return UNKNOWN
        if self._may_leave_out(path) and (
            self._git.hidden_by(path, is_folder=True)
            or (rebuilt.is_rebuilt(path, time.time_ns()) and not self._git.tracks(path))
        ):
            return UNKNOWN
        return self._folder(folder, name, status, path)

    def _file(self, folder: int, name: str, status: os.stat_result, path: str) -> Entry:
        _, last_tree = self._known.get(os.path.dirname(path), ("", ""))
        last = self._snapshots.tree(bytes.fromhex(last_tree)).get(name) if last_tree else None
        if last and last.stamp == stamp_of(status):
            return last
        stamp = stamp_of(status) if self._settled(status.st_ctime_ns) else (0, *stamp_of(status)[1:])
        if stat.S_ISLNK(status.st_mode):
            return Entry(LINK, 0, self._snapshots.put(os.readlink(os.fsencode(name), dir_fd=folder)), stamp)
        if not stat.S_ISREG(status.st_mode):
            return UNKNOWN
        if status.st_size > MAX_FILE and "/.git/" not in path:
            return Entry(LEFT_OUT, 0, b"", stamp)
        file = os.open(name, READ_FILE, dir_fd=folder)
        try:
            if not stat.S_ISREG((fresh := os.fstat(file)).st_mode):
                return UNKNOWN
            return Entry(FILE, status.st_mode & 0o1777, self._content(file, fresh.st_size, path), stamp)
        finally:
            os.close(file)

    def _content(self, file: int, size: int, path: str) -> bytes:
        self._new_bytes += 0 if "/.git/" in path else size
        if self._new_bytes > MAX_NEW_BYTES:
            raise UndoError(f"Over {MAX_NEW_BYTES >> 30} GiB of files are new. Add folders to .gitignore.")
        if size <= CHUNK:
            return self._snapshots.put(os.read(file, size))
        disk = os.statvfs(self._snapshots.path)
        if size * 2 > disk.f_bavail * disk.f_frsize:
            raise OSError(errno.ENOSPC, f"No room for a copy of {path}")
        return self._snapshots.put_large(lambda: self._chunks(file, size))

    def _chunks(self, file: int, size: int) -> Iterator[bytes]:
        for offset in range(0, size, CHUNK):
            self._check()
            yield os.pread(file, min(CHUNK, size - offset), offset)

    def _check(self) -> None:
        if self._stop.is_set():
            raise UndoError("The scan was cancelled.")
