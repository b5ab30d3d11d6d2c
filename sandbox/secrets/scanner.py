"""Keeps a list of the secrets in the workspace and the other writable folders.

One routine, `_visit`, serves the first walk and every later change, and may be repeated. Nothing here has a
thread or a lock: the caller holds one around all calls.
"""

import os
import stat
from collections import deque
from collections.abc import Callable, Iterable

from policies.paths import beneath, depth, unique
from policies.permissions import HIDDEN, Permissions
from policies.tables.protected import AUTO_RUN, is_protected_name
from policies.tables.secret_files import Kind, file_kind
from sandbox.common import files
from sandbox.git import repository
from sandbox.secrets import git_rules, listings
from sandbox.secrets.inventory import Secrets
from sandbox.secrets.monitor import Monitor

MAX_WIDE_FOLDERS = 5000  # walked, nearest first, in the home folder or in the rest of a repository
MAX_PLAIN_FILES = 20_000  # considered in one round, of those whose names tell nothing
_SETTINGS_FOLDERS = frozenset(name.partition("/")[0] for name in AUTO_RUN if "/" in name)
_GIT_DATA = frozenset({"objects", "refs", "logs", "lfs", "rr-cache"})
_GIT_SIGNS = frozenset({"head", "objects", "refs", "commondir"})


class SecretScanner:
    def __init__(self, permissions: Permissions) -> None:
        self.tops: set[str] = set()  # work trees, and bare git folders
        self.links: set[str] = set()  # symlinks with a protected name, or that of a settings folder
        self._permissions = permissions
        self._monitor = Monitor()
        self._roots: list[str] = []
        self._closed = {*permissions.hidden, *permissions.caches, "/proc", "/sys", "/dev"}
        self._folders: dict[str, dict[str, None]] = {}  # each that was listed, with its listed subfolders
        self._inodes: dict[str, int] = {}  # of those
        self._queue: deque[str] = deque()  # folders to list
        self._candidates: dict[str, Kind] = {}  # files that may have changed, and may hold a secret
        self._scanned: list[str] = []  # the roots, and the repository around each
        self._secrets = Secrets(permissions, self._monitor, self._scanned, self._workspace_of)
        self._locked: set[str] = set()  # folders that cannot be listed, until their owner opens them
        self._unreadable: set[str] = set()  # those of them that hold a secret, or may
        self._starting = False  # a root's first walk is under way
        # The user's tool settings that commands read in place, and what each was when last looked at.
        readable = (files.real(path) for _, path in permissions.settings if permissions.readable is None)
        self._settings: dict[str, files.Stamp | None] = dict.fromkeys(
            path for path in readable if not permissions.blocks_read(path)
        )
        self._indexes: dict[str, str] = {}  # each index file's work tree
        self._staged: set[str] = set()  # work trees whose index may have changed
        self._configs: set[str] = set()  # the repositories' settings, and the files that they include
        self._changed = False

    def expand(self, permissions: Permissions) -> Permissions:
        """Scans any new root, and adds the secrets found to `hidden` and `stand_ins`."""
        if not permissions.confined:
            return permissions
        for root in (permissions.workspace, *permissions.writable, *permissions.searched):
            if root not in self._roots and os.path.isdir(root):
                self._add_root(root)
        self._changed |= self._secrets.follow_moves()
        for found in self._secrets.found.values():
            self._check_reachable(found.file)
        hidden = sorted(self._hidden().difference(permissions.revealed))
        stand_ins = {
            found.file: found.stand_in
            for found in self._secrets.found.values()
            if found.stand_in is not None and self._gets_stand_in(found.file, permissions)
        }
        # To reveal a secret is not to let it be changed.
        revealed = self._hidden().intersection(permissions.revealed).difference(permissions.unprotected)
        protected = sorted(path for path in revealed if permissions.blocks_write(path) is None)
        return permissions._replace(
            hidden=unique((*permissions.hidden, *hidden)),
            protected=unique((*permissions.protected, *protected)),
            stand_ins=tuple(sorted(stand_ins.items())),
        )

    def refresh(self, written: Callable[[], Iterable[str]]) -> bool:
        """Catches up with the host. True if a secret has come, gone or changed since the last call.

        `written` gives the paths that commands have created, opened to write or renamed to since it was
        last called.
        """
        self._catch_up()
        if self._candidates or self._secrets.being_written:
            self._judge(self._by_commands(written()))
        changed, self._changed = self._changed, False
        return changed

    def settle(self, written: Iterable[str]) -> None:
        """After a command, with the paths that it wrote. The next `refresh` reports any change."""
        self._catch_up(start=False)
        by_commands = self._by_commands(written)
        # Other changes wait for `refresh`, which can ask about the commands that are still running.
        waiting = {path: kind for path, kind in self._candidates.items() if path not in by_commands}
        self._candidates = {}
        self._judge(by_commands)
        self._candidates = waiting

    def ignore_rules(self) -> bytes:
        """A `core.excludesFile` for commands, so that `git add -A` passes over secrets. Often empty."""
        permissions = self._permissions
        return git_rules.rules_for(self._hidden(), permissions.workspace, permissions.home, self._roots)

    def close(self) -> None:
        self._catch_up(start=False)
        self._monitor.close()
        self._secrets.close()

    def _hidden(self) -> set[str]:
        return {found.file for found in self._secrets.found.values()} | self._unreadable

    def _gets_stand_in(self, file: str, permissions: Permissions) -> bool:
        """What is closed anyway stays so: a link in the workspace opens nothing."""
        if file in permissions.revealed:
            return False
        # The permissions may have been expanded before.
        others = tuple(set(permissions.hidden).difference(dict(permissions.stand_ins)))
        rule = permissions._replace(hidden=others).blocks_read(file)
        return rule is None or (rule != HIDDEN and file in self._secrets.included)

    def _workspace_of(self, path: str) -> str:
        """The folder whose record is to hold facts about this path."""
        root = path[: depth(path, self._roots)] or self._permissions.workspace
        top = repository.top_of(root)
        return top if top and beneath(path, top) else root

    def _add_root(self, root: str) -> None:
        self._roots.append(root)
        self._scanned.append(root)
        waiting, self._candidates, self._staged = (self._candidates, self._staged), {}, set()
        home, top = self._permissions.home, repository.top_of(root)
        self._starting = True
        self._walk_from(root, MAX_WIDE_FOLDERS if beneath(home, root) else -1)
        if top:
            self._add_top(top)
        if top and top != root and not beneath(home, top):  # its other projects are readable too
            self._scanned.append(top)
            self._walk_from(top, MAX_WIDE_FOLDERS)
        self._starting = False
        # An earlier secret may lie where no walk goes, as a command can move its folder.
        for path in self._secrets.origins.recall(self._workspace_of(root)):
            if depth(path, self._scanned) and not os.path.isdir(path):
                self._check_reachable(path)
                self._consider(path)
        self._judge({}, first_scan=True)
        self._candidates, self._staged = waiting
        self._changed &= len(self._roots) > 1
        self._monitor.postpone()

    def _walk_from(self, folder: str, budget: int) -> None:
        if folder not in self._folders:
            self._queue.append(folder)
            remembered = listings.Listings(self._permissions.agent_home, folder)
            self._walk(remembered, budget)
            remembered.save()

    def _catch_up(self, *, start: bool = True) -> None:
        for path, listing in dict.fromkeys(self._monitor.changes(start=start)):
            self._visit(path, gone_or_new=not listing)
            if listing:
                self._queue.append(path)
                self._visit_known(path)
        for folder in [folder for folder in self._locked if not _is_locked(folder)]:
            self._locked.remove(folder)
            self._changed |= folder in self._unreadable
            self._unreadable.discard(folder)
            self._queue.append(folder)
        self._walk()
        for path, before in self._settings.items():
            if os.access(path, os.R_OK) and (status := files.look(path)) and files.stamp(status) != before:
                self._settings[path], self._candidates[path] = files.stable_stamp(status), "settings"
        self._changed |= self._secrets.follow_moves()
        while self._staged:
            self._secrets.origins.distrust_new_names(self._staged.pop())

    def _kind(self, path: str) -> Kind | None:
        name = path.rpartition("/")[2]
        if path in self._secrets.origins.linked:
            return "env"
        if path in self._secrets.included or path in self._settings:
            return "settings"
        return file_kind(name) if "/.git/" not in path or name in repository.CONFIGS else None

    def _consider(self, path: str) -> None:
        if kind := self._kind(path):
            self._candidates[path] = kind

    def _by_commands(self, written: Iterable[str]) -> dict[str, Kind]:
        """Only those that the scanner would come across."""
        seen = (path for path in written if ".env" in path or path.rpartition("/")[0] in self._folders)
        return {path: kind for path in seen if (kind := self._kind(path)) and depth(path, self._roots)}

    def _judge(self, by_commands: dict[str, Kind], *, first_scan: bool = False) -> None:
        candidates, self._candidates = self._candidates | by_commands, {}
        if candidates or self._secrets.being_written:
            self._changed |= self._secrets.judge(candidates, set(by_commands), first_scan=first_scan)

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
                names, plain = remembered.notable(folder, status) if remembered else listings.notable(folder)
            except PermissionError:
                self._note_locked(folder)
                continue
            except OSError:
                continue  # it changed as we looked, and the monitor reports that
            for name in names:
                self._visit(f"{folder.rstrip('/')}/{name}")
            if len(self._candidates) < MAX_PLAIN_FILES and "/.git/" not in f"{folder}/":
                self._candidates.update((f"{folder.rstrip('/')}/{name}", "other") for name in plain)
        self._queue.clear()

    def _visit(self, path: str, *, gone_or_new: bool = False) -> None:
        """`gone_or_new`: a folder here may be another than before, though its inode's number is the same."""
        folder, _, name = path.rpartition("/")
        try:
            status = files.look(path)
        except PermissionError:
            self._note_locked(folder)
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
        if lower in _GIT_SIGNS and folder.endswith("/.git"):
            self._check_top(os.path.dirname(folder))
        if path in self._indexes:
            self._add_top(self._indexes[path])
        if path in self._configs:
            self._read_settings(path)
        if path in self._secrets.found or (mode and not stat.S_ISDIR(mode)):
            self._consider(path)
        if stat.S_ISDIR(mode) and self._is_walked(path, folder, name):
            self._queue.append(path)

    def _is_walked(self, path: str, folder: str, name: str) -> bool:
        if path in self._closed or path in self._folders or (name == ".git" and "/.git/" in path):
            return False
        if name in _GIT_DATA and repository.is_git_folder(folder):
            return False
        return not git_rules.is_skipped(path, self._permissions.home)

    def _known(self) -> list[str]:
        return [*self._secrets.found, *self.links, *(f"{top}/.git" for top in self.tops)]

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

    def _add_top(self, top: str) -> None:
        self.tops.add(top)
        if git_folder := repository.git_folder_of(top):
            self._staged.add(top)
            self._indexes[index := f"{git_folder}/index"] = top
            if os.path.lexists(index) and (status := files.look(index)):
                self._monitor.add(index, status, folder=False)
            for config in (f"{repository.common_folder(git_folder)}/config", f"{git_folder}/config.worktree"):
                if config not in self._configs:
                    self._configs.add(config)
                    self._read_settings(config)

    def _read_settings(self, config: str) -> None:
        self._consider(config)
        for key, path in repository.path_settings([config], self._permissions.home):
            if key == "include" and (path := files.real(path)) not in self._configs:
                self._configs.add(path)
                self._secrets.included.add(path)
                self._consider(path)

    def _check_reachable(self, secret: str) -> None:
        """A command can lock a folder above a secret, and unlock it once a launcher has started."""
        for folder in files.lineage(os.path.dirname(secret)):
            if not depth(folder, self._roots):
                break
            status = files.look(folder) if os.path.lexists(folder) else None
            if status and not status.st_mode & stat.S_IXUSR:
                self._close_unreadable(folder)

    def _note_locked(self, folder: str) -> None:
        """One that was locked before any command ran may hold a secret, and a command could unlock it."""
        self._locked.add(folder)
        origins = self._secrets.origins
        if not self._starting:
            origins.note_locked(folder)
        elif not origins.records.has(folder, f"locked {folder}"):
            self._close_unreadable(folder)

    def _close_unreadable(self, folder: str) -> None:
        self._locked.add(folder)
        try:
            if os.lstat(folder).st_uid == os.geteuid() and folder not in self._unreadable:
                self._unreadable.add(folder)
                self._changed = True
        except OSError:
            pass  # It has gone, and the monitor reports that.


def _is_locked(folder: str) -> bool:
    try:
        return not os.lstat(folder).st_mode & stat.S_IXUSR or not os.access(folder, os.R_OK | os.X_OK)
    except OSError as error:
        return isinstance(error, PermissionError)
