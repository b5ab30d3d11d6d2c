"""A live picture of the writable folders: their repositories, `.env` files and guarded paths.

One routine, `visit`, serves the first walk and every later change, and may be repeated. A guarded path is
the user's, and then protected, or a command's, and then judged.
"""

import os
import stat
from collections import deque
from collections.abc import Callable

from policies.paths import beneath, depth
from policies.permissions import Permissions
from policies.protected import AUTO_RUN, PACKAGE_FOLDERS, home_entry, is_protected_name
from policies.secrets import is_env_file
from sandbox.workspace import files, ledger, plants, repository
from sandbox.workspace.monitor import Change, Monitor
from sandbox.workspace.plants import Original, Role, Verdict

Blame = Callable[[str, os.stat_result], bool]  # whether a command may have made this

MAX_HOME_FOLDERS = 5000  # walked, nearest first, under a root that covers the home folder
# Large, and filled by tools. Only names count: a marker file could be planted to switch the survey off.
_SKIPPED = PACKAGE_FOLDERS | {"__pycache__", ".tox", ".nox", ".mypy_cache", ".gradle", "bower_components"}
_GIT_DATA = ("objects", "refs", "logs", "lfs", "rr-cache")
_GIT_SIGNS = ("head", "objects", "refs", "commondir")
_GIT_ROLES: dict[str, Role] = {
    "config": "config",
    "config.worktree": "config",
    "hooks": "hooks",
    "commondir": "commondir",
    "gitdir": "gitdir",
}
_SETTINGS_FOLDERS = frozenset(name.partition("/")[0] for name in AUTO_RUN if "/" in name)
_UNDOTTED = frozenset({"head", *(name for name in AUTO_RUN if name[0] != ".")})
_INITIALS = frozenset("." + "".join(name[0] + name[0].upper() for name in _UNDOTTED))


def nobody(path: str, status: os.stat_result) -> bool:
    return False


def anybody(path: str, status: os.stat_result) -> bool:
    return True


class Survey:
    def __init__(
        self,
        permissions: Permissions,
        record: ledger.Ledger,
        on_env_file: Callable[[str, os.stat_result], None],
        on_plant: Callable[[str, Verdict], None],
    ) -> None:
        self.monitor = Monitor()
        self.roots: list[str] = []
        self.git_folders: set[str] = set()
        self.tops: set[str] = set()  # of work trees
        self.originals: dict[str, Original] = {}
        self.users: set[files.Stamp] = set()  # of the originals, so that one is known after a move
        self.passed: dict[str, files.Stamp] = {}  # a command's, and harmless
        self.wanted: set[str] = set()  # guarded because a setting or a link leads there
        self.mounted: dict[str, int] = {}  # inodes that no live command can write
        self.opened: set[str] = set()  # by the user, for the commands now running
        self.changed = False  # the user's guarded paths are not as the launcher has them
        self.locked: set[str] = set()  # folders that could not be read
        self.indexes: set[str] = set()  # git folders whose index a command wrote
        self.rebases: set[str] = (
            set()
        )  # judged when the command ends, as `rebase --exec` needs them till then
        self._permissions, self._ledger = permissions, record
        self._on_env_file, self._on_plant = on_env_file, on_plant
        self._folders: dict[str, int] = {}  # inodes of those seen, whether walked or skipped
        self._guarded: dict[str, Role] = {}  # folders, with the role of what is in them
        self._passages: set[str] = set()  # where a link would redirect a guarded path
        self._shut = {
            *permissions.hidden,
            *permissions.caches,
            *permissions.protected,
            "/proc",
            "/sys",
            "/dev",
        }
        self._queue: deque[tuple[str, Blame, bool]] = deque()
        self._unread: dict[str, Blame] = {}  # work trees whose settings may name new paths

    def root_of(self, path: str) -> str:
        return path[: depth(path, self.roots)]

    def add_root(self, root: str, blame: Blame) -> None:
        self.roots.append(root)
        if root not in self._folders or os.path.basename(root) in _SKIPPED:
            self._queue.append((root, blame, True))
        if top := repository.top_of(root):
            self._add_top(top, blame)
        self.finish(MAX_HOME_FOLDERS if beneath(self._permissions.home, root) else -1)

    def apply(self, change: Change, blame: Blame) -> None:
        if change.replaced:
            self.mounted.pop(change.path, None)
        if change.listing:
            self._queue.append((change.path, blame, False))
        else:
            self.visit(change.path, blame, change.replaced)

    def reread_settings(self) -> None:
        self._unread.update(dict.fromkeys(self.tops, nobody))

    def finish(self, budget: int = -1) -> None:
        """Walks the folders that visits have found, then follows the settings found there."""
        while self._queue or self._unread:
            if not self._queue:
                self._follow_settings(*self._unread.popitem())
            elif budget:
                budget -= 1
                self._list(*self._queue.popleft())
            else:
                self._queue.clear()
                budget = -1

    def visit(self, path: str, blame: Blame, afresh: bool = False) -> None:
        folder, _, name = path.rpartition("/")
        name = name.lower()
        try:
            status = files.look(path)
        except PermissionError:
            self.locked.add(folder)
            return
        if status is None:
            return self._forget(path, blame)
        if name in _GIT_SIGNS and folder not in self.git_folders and repository.is_git_folder(folder):
            self._queue.append((folder, blame, False))
        role = self._role(path, folder, name, status.st_mode)
        if name == ".git":
            self._add_top(folder, blame)
        if folder in self.git_folders and name in ("index", "commondir") and blame(path, status):
            self.indexes.add(folder)
        if stat.S_ISDIR(status.st_mode):
            return self._visit_folder(path, role, status, blame, afresh)
        if role:
            self.monitor.add(path, status, False, urgent=True)
            self._visit_guarded(path, role, status, blame)
        elif is_env_file(name):
            self.monitor.add(path, status, False, urgent=True)
            self._on_env_file(path, status)

    def keep_clear(self, *paths: str) -> None:
        """Watches each folder on the way to these paths, skipped ones too, and allows no new link there."""
        for path in paths:
            steps = [
                step for step in files.lineage(path) if step not in self._passages and self.root_of(step)
            ]
            self._passages.update(steps)
            self._queue.extend((step, anybody, False) for step in steps[:1] if step not in self._folders)
            for step in steps[1:]:
                self._watch(step)

    def judge(self, path: str, role: Role, status: os.stat_result) -> None:
        if verdict := plants.judge(self, path, role, status):
            self._on_plant(path, verdict)
        elif path in self.originals:
            self._accept(path, role, status)
        else:
            self.passed[path] = files.stamp(status)

    def _role(self, path: str, folder: str, name: str, mode: int) -> Role | None:
        if folder in self._guarded:
            return self._guarded[folder]
        if path in self.wanted:
            return "auto-run"
        if folder in self.git_folders and name in _GIT_ROLES:
            return _GIT_ROLES[name]
        if name == ".git":
            return None if stat.S_ISDIR(mode) else "pointer"
        above, _, parent = folder.rpartition("/")
        parent = parent.lower()
        if parent == "rebase-merge" and name in ("git-rebase-todo", "strategy") and above in self.git_folders:
            return "rebase"
        if (name in AUTO_RUN or f"{parent}/{name}" in AUTO_RUN) and is_protected_name(path):
            return "auto-run"
        if folder == self._permissions.home and home_entry(path, folder):
            return "auto-run"
        in_git = above in self.git_folders and parent in ("modules", "worktrees")
        in_git = in_git or (
            folder in self.git_folders and name in ("modules", "worktrees", "rebase-merge", "index")
        )
        if stat.S_ISLNK(mode) and (in_git or path in self._passages or name in _SETTINGS_FOLDERS):
            return "passage"
        return None

    def _visit_folder(
        self, path: str, role: Role | None, status: os.stat_result, blame: Blame, afresh: bool
    ) -> None:
        if path in self._shut or (self._folders.get(path) == status.st_ino and not afresh):
            return
        self._folders[path] = status.st_ino
        self.git_folders.discard(path)
        folder, _, name = path.rpartition("/")
        if role in ("hooks", "auto-run"):
            self._guarded[path] = "hook" if role == "hooks" else role
            self._visit_guarded(path, role, status, blame)
        if folder in self.git_folders and name in _GIT_DATA and "/.git/" in path:
            return
        skipped = name in _SKIPPED or (name == "target" and os.path.exists(f"{path}/CACHEDIR.TAG"))
        if not skipped or (afresh and blame is anybody):
            self._queue.append((path, blame, afresh))

    def _watch(self, folder: str) -> bool:
        status = files.look(folder)
        if status is None or not stat.S_ISDIR(status.st_mode):
            return False
        self._folders[folder] = status.st_ino
        self.monitor.add(folder, status, True, urgent="/.git" in folder)
        return True

    def _list(self, folder: str, blame: Blame, afresh: bool) -> None:
        try:
            if not self._watch(folder):
                return
            with os.scandir(folder) as scan:
                found = list(scan)
        except PermissionError:
            self.locked.add(folder)
            return
        except OSError:
            return
        name = os.path.basename(folder).lower()
        notable = [e for e in found if e.name[0] in _INITIALS or not e.is_file(follow_symlinks=False)]
        if name == ".git" or (
            any(e.name.lower() == "head" for e in notable) and repository.is_git_folder(folder)
        ):
            self.git_folders.add(folder)
            self._unread.setdefault(folder, blame)
        whole = folder in self.git_folders or folder in self._guarded or folder in self._passages
        if whole or name in _SETTINGS_FOLDERS or name == "rebase-merge" or folder == self._permissions.home:
            notable = found
        else:
            notable = [
                e
                for e in notable
                if e.name[0] == "." or e.name.lower() in _UNDOTTED or not e.is_file(follow_symlinks=False)
            ]
        for entry in notable:
            if not (entry.name.endswith(".sample") and self._guarded.get(folder) == "hook"):
                self.visit(entry.path, blame, afresh)

    def _visit_guarded(self, path: str, role: Role, status: os.stat_result, blame: Blame) -> None:
        stamp = _identity(status)
        if (original := self.originals.get(path)) and original.stamp == stamp:
            return
        folder = stat.S_ISDIR(status.st_mode)
        if blame(path, status) and (folder or stamp not in self.users) and self._is_writable(path):
            if folder:
                self.passed[path] = stamp
            elif role == "rebase" and not stat.S_ISLNK(status.st_mode):
                self.rebases.add(path)
            else:
                self.judge(path, role, status)
        elif original is None and (
            self.passed.get(path) == stamp or self._ledger.has("made", path, ledger.text(stamp))
        ):
            self.passed[path] = stamp
        else:
            self._accept(path, role, status)

    def _is_writable(self, path: str) -> bool:
        """Whether a command could have written it against the user's will."""
        for step in files.lineage(path):
            if step in self.opened:
                return False
            if step in self.mounted and (status := files.look(step)) and status.st_ino == self.mounted[step]:
                return False
            if os.path.dirname(step) not in self._guarded:
                break
        return True

    def _accept(self, path: str, role: Role, status: os.stat_result) -> None:
        link = stat.S_ISLNK(status.st_mode)
        content = os.readlink(path) if link else files.read(path)
        self.originals[path] = Original(_identity(status), status.st_mode, content)
        self.users.add(_identity(status))
        self.passed.pop(path, None)
        self.changed = True
        name = os.path.basename(path).lower()
        if link and name in _SETTINGS_FOLDERS:
            for inner in (key[len(name) :] for key in AUTO_RUN if key.startswith(f"{name}/")):
                self._want(path + inner, nobody)
        elif link and role not in ("passage", "pointer"):
            self._want(path, nobody)
        if role == "config" or path in self.wanted:
            self.reread_settings()

    def _forget(self, path: str, blame: Blame) -> None:
        self._folders.pop(path, None)
        self._guarded.pop(path, None)
        self.git_folders.discard(path)
        self.passed.pop(path, None)
        if path.endswith("/.git"):
            self.tops.discard(os.path.dirname(path))
        if path in self.originals:
            self.changed = True
            if blame is nobody:  # else it is kept, to judge what takes its place
                del self.originals[path]

    def _add_top(self, top: str, blame: Blame) -> None:
        self.tops.add(top)
        self._unread.setdefault(top, blame)
        if blame is not nobody and (folder := repository.git_folder_of(top)) and blame is anybody:
            self.indexes.add(folder)

    def _follow_settings(self, top: str, blame: Blame) -> None:
        home = self._permissions.home
        folder = top if top in self.git_folders else repository.git_folder_of(top)
        if folder is None or (folder == top and "/.git/" in f"{top}/"):
            return
        configs = [f"{repository.common_folder(folder)}/config", f"{folder}/config.worktree"]
        # A command's config names nothing: such settings are taken out of it.
        configs = [path for path in configs if path in self.originals or not self.root_of(path)]
        user = repository.user_configs(home)
        settings = list(repository.path_settings(user + configs, home))
        for path in (*user, *repository.obeyed_paths(settings, top)):
            self._want(path, blame)

    def _want(self, path: str, blame: Blame) -> None:
        *links, end = files.trail(path)
        for step in (*links, end):
            if not self.root_of(step) or step in self.wanted or self._role_above(step):
                continue
            if step == end:
                self.wanted.add(end)
                self.changed = self.changed or blame is not anybody
            self._passages.add(step)
            self.keep_clear(os.path.dirname(step))
            self._watch(os.path.dirname(step))
            self.visit(step, blame, afresh=True)

    def _role_above(self, path: str) -> bool:
        return any(step in self._guarded or step in self._shut for step in files.lineage(path))


def _identity(status: os.stat_result) -> files.Stamp:
    """A folder stays the same folder while its entries change."""
    return (status.st_ino, 0, 0) if stat.S_ISDIR(status.st_mode) else files.stamp(status)
