"""Keeps a list of the secrets in the workspace and the other writable folders.

One routine, `_visit`, serves the first walk and every later change, and may be repeated. Nothing here has a
thread or a lock: the caller holds one around all calls.
"""

import os
import stat
from collections import deque
from collections.abc import Callable, Iterable

from policies.paths import beneath, depth, entries, unique
from policies.permissions import Permissions
from policies.protected import AUTO_RUN, is_protected_name
from policies.secrets import is_env_file
from sandbox import files
from sandbox.git import repository
from sandbox.secrets import ignoring, listings
from sandbox.secrets.monitor import Monitor
from sandbox.secrets.origin import Origins, is_open_for_writing

MAX_HOME_FOLDERS = 5000  # walked, nearest first, under a root that covers the home folder
_SETTINGS_FOLDERS = frozenset(name.partition("/")[0] for name in AUTO_RUN if "/" in name)
_GIT_DATA = frozenset({"objects", "refs", "logs", "lfs", "rr-cache"})
_GIT_SIGNS = frozenset({"head", "objects", "refs", "commondir"})


class Survey:
    def __init__(self, permissions: Permissions) -> None:
        self.tops: set[str] = set()  # work trees, and bare git folders
        self.links: set[str] = set()  # symlinks with a protected name, or that of a settings folder
        self._permissions = permissions
        self._monitor = Monitor()
        self._origins = Origins(permissions.agent_home, self._workspace_of)
        self._roots: list[str] = []
        self._closed = {*permissions.hidden, *permissions.caches, "/proc", "/sys", "/dev"}
        self._folders: dict[str, dict[str, None]] = {}  # each that was listed, with its listed subfolders
        self._inodes: dict[str, int] = {}  # of those
        self._queue: deque[str] = deque()  # folders to list
        self._candidates: set[str] = set()  # secret-looking names that may have changed
        self._secrets: dict[str, tuple[str, int]] = {}  # name: (the file behind it, its inode)
        self._unreadable: set[str] = set()  # folders that their owner could open from inside
        self._being_written: dict[str, int] = {}  # by a command that has yet to close them; with the inode
        self._indexes: dict[str, str] = {}  # each index file's work tree
        self._staged: set[str] = set()  # work trees whose index may have changed
        self._changed = False

    def expand(self, permissions: Permissions) -> Permissions:
        """Surveys any new root, and adds the secrets found to `hidden`."""
        if permissions.mode == "danger-full-access":
            return permissions
        for root in (permissions.workspace, *permissions.writable):
            if root not in self._roots and os.path.isdir(root):
                self._add_root(root)
        hidden = sorted(self._hidden().difference(permissions.revealed))
        return permissions._replace(hidden=unique((*permissions.hidden, *hidden)))

    def refresh(self, written: Callable[[], Iterable[str]]) -> bool:
        """Catches up with the host. True if the set of secrets differs from what the last call left.

        `written` gives the paths that commands have created, opened to write or renamed to since it was
        last called.
        """
        self._catch_up()
        if self._candidates or self._being_written:
            self._judge(self._by_commands(written()))
        changed, self._changed = self._changed, False
        return changed

    def settle(self, written: Iterable[str]) -> None:
        """After a command, with the paths that it wrote. The next `refresh` reports any change."""
        # Other changes wait for `refresh`, which can ask about the commands that are still running.
        by_commands = self._by_commands(written)
        waiting, self._candidates = self._candidates - by_commands, set()
        self._judge(by_commands)
        self._candidates = waiting

    def ignore_rules(self) -> bytes:
        """A `core.excludesFile` for commands, so that `git add -A` passes over secrets. Often empty."""
        permissions = self._permissions
        return ignoring.rules_for(self._hidden(), permissions.workspace, permissions.home, self._roots)

    def close(self) -> None:
        self._monitor.postpone()
        self._catch_up()
        self._monitor.close()

    def _hidden(self) -> set[str]:
        return {file for file, _ in self._secrets.values()} | self._unreadable

    def _workspace_of(self, path: str) -> str:
        """The folder whose record is to hold facts about this path."""
        root = path[: depth(path, self._roots)] or self._permissions.workspace
        top = repository.top_of(root)
        return top if top and beneath(path, top) else root

    def _add_root(self, root: str) -> None:
        self._roots.append(root)
        waiting, self._candidates, self._staged = (self._candidates, self._staged), set(), set()
        if top := repository.top_of(root):
            self._add_top(top)
            for folder in files.lineage(os.path.dirname(root)):  # a subfolder's project keeps its secrets
                for entry in entries(folder) if beneath(folder, top) else ():
                    if is_env_file(entry.name):
                        self._visit(entry.path)
        if root not in self._folders:
            self._queue.append(root)
        remembered = listings.Listings(self._permissions.agent_home, root)
        self._walk(remembered, MAX_HOME_FOLDERS if beneath(self._permissions.home, root) else -1)
        remembered.save()
        self._judge(set(), first_survey=True)
        self._candidates, self._staged = waiting
        self._changed &= len(self._roots) > 1
        self._monitor.postpone()

    def _catch_up(self) -> None:
        for path, listing in dict.fromkeys(self._monitor.changes()):
            self._visit(path, gone_or_new=not listing)
            if listing:
                self._queue.append(path)
                self._visit_known(path)
        self._walk()
        while self._staged:
            self._origins.doubt_new_names(self._staged.pop())

    def _by_commands(self, written: Iterable[str]) -> set[str]:
        named = (path for path in written if is_env_file(path.rpartition("/")[2]))
        return {path for path in named if depth(path, self._roots)}

    def _judge(self, by_commands: set[str], *, first_survey: bool = False) -> None:
        if not (self._candidates or self._being_written or by_commands):
            return
        before = self._hidden()
        # A secret stays one when a command moves its folder, or writes to it under a grant.
        inodes = {inode for _, inode in self._secrets.values()}
        candidates, self._candidates = {*self._candidates, *self._being_written, *by_commands}, set()
        for path in candidates:
            was_secret, open_inode = self._secrets.pop(path, None), self._being_written.pop(path, None)
            try:
                status, behind = os.lstat(path), os.stat(path)
            except OSError:
                continue
            if not stat.S_ISREG(behind.st_mode):  # a folder of this name is a virtualenv
                continue
            self._monitor.add(path, status, folder=False)
            ours = path in by_commands or open_inode == status.st_ino
            if ours and not was_secret and behind.st_ino not in inodes:
                if is_open_for_writing(path):
                    self._being_written[path] = status.st_ino
                else:
                    self._origins.note_written(path, status)
            elif not self._origins.is_known(path, status, first_survey=first_survey):
                self._secrets[path] = files.real(path), behind.st_ino
                self._origins.doubt(path)
        self._changed |= before != self._hidden()

    def _walk(self, remembered: listings.Listings | None = None, budget: int = -1) -> None:
        while self._queue and budget:
            budget -= 1
            folder = self._queue.popleft()
            try:
                if not stat.S_ISDIR((status := os.lstat(folder)).st_mode):
                    continue
                self._inodes[folder] = status.st_ino
                self._folders.setdefault(folder, {})
                self._folders.get(os.path.dirname(folder), {})[folder] = None
                self._monitor.add(folder, status, folder=True)
                names = remembered.notable(folder, status) if remembered else listings.notable(folder)
            except PermissionError:
                self._close_unreadable(folder)
                continue
            except OSError:
                continue  # it changed as we looked, and the monitor reports that
            for name in names:
                self._visit(f"{folder.rstrip('/')}/{name}")
        self._queue.clear()

    def _visit(self, path: str, *, gone_or_new: bool = False) -> None:
        """`gone_or_new`: a folder here may be another than before, though its inode's number is the same."""
        folder, _, name = path.rpartition("/")
        try:
            status = files.look(path)
        except PermissionError:
            self._close_unreadable(folder)
            return
        mode, lower = status.st_mode if status else 0, name.lower()
        if path in self._folders and (gone_or_new or not status or status.st_ino != self._inodes[path]):
            self._forget_folder(path)
        if stat.S_ISLNK(mode) and (lower in _SETTINGS_FOLDERS or is_protected_name(path)):
            self.links.add(path)
        else:
            self.links.discard(path)
        if lower == ".git" or lower in _GIT_SIGNS:
            self._check_top(folder)
        if path in self._indexes:
            self._add_top(self._indexes[path])
        if is_env_file(name):
            self._candidates.add(path)
        if stat.S_ISDIR(mode) and self._is_walked(path, folder, name):
            self._queue.append(path)

    def _is_walked(self, path: str, folder: str, name: str) -> bool:
        if path in self._closed or path in self._folders:
            return False
        if name in _GIT_DATA and repository.is_git_folder(folder):
            return False
        return not ignoring.is_skipped(path, self._permissions.home)

    def _known(self) -> list[str]:
        return [*self._secrets, *self.links, *(f"{top}/.git" for top in self.tops)]

    def _visit_known(self, folder: str) -> None:
        """A listing shows what came, not what went."""
        for path in self._known():
            if os.path.dirname(path) == folder:
                self._visit(path)

    def _forget_folder(self, folder: str) -> None:
        gone = [folder]
        for path in gone:
            gone += self._folders.pop(path, ())
            self._inodes.pop(path, None)
        for path in self._known():
            if path != folder and beneath(path, folder):
                self._visit(path)

    def _check_top(self, folder: str) -> None:
        bare = "/.git/" not in f"{folder}/" and repository.is_git_folder(folder)
        if bare or os.path.lexists(f"{folder}/.git"):
            self._add_top(folder)
        else:
            self.tops.discard(folder)
        if folder.endswith("/.git"):
            self._check_top(os.path.dirname(folder))

    def _add_top(self, top: str) -> None:
        self.tops.add(top)
        if git_folder := repository.git_folder_of(top):
            self._staged.add(top)
            self._indexes[index := f"{git_folder}/index"] = top
            if os.path.lexists(index) and (status := files.look(index)):
                self._monitor.add(index, status, folder=False)

    def _close_unreadable(self, folder: str) -> None:
        try:
            if os.lstat(folder).st_uid == os.geteuid() and folder not in self._unreadable:
                self._unreadable.add(folder)
                self._changed = True
        except OSError:
            pass
