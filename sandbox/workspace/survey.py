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
from policies.protected import AUTO_RUN, PACKAGE_FOLDERS, hook_manager_files
from policies.secrets import is_env_file
from sandbox import files
from sandbox.git import repository
from sandbox.workspace import ledger, listings, plants
from sandbox.workspace.monitor import Change, Monitor
from sandbox.workspace.mounts import Mounts
from sandbox.workspace.places import SETTINGS_FOLDERS, Places, Role
from sandbox.workspace.plants import Original, Verdict

Blame = Callable[[str, os.stat_result], bool]  # whether a command may have made this

MAX_HOME_FOLDERS = 5000  # walked, nearest first, under a root that covers the home folder
# Large, and filled by tools. Only names count: a marker file could be planted to switch the survey off.
SKIPPED = PACKAGE_FOLDERS | {
    "target",
    "__pycache__",
    ".tox",
    ".nox",
    ".mypy_cache",
    ".gradle",
    "bower_components",
}
_GIT_DATA = ("objects", "refs", "logs", "lfs", "rr-cache")
_GIT_SIGNS = frozenset({"head", "objects", "refs", "commondir", "worktrees"})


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
        self.places = Places(permissions.home)
        self.roots: list[str] = []
        self.tops: dict[str, str | None] = {}  # of work trees, with their git folders
        self.originals: dict[str, Original] = {}
        self.users: set[files.Stamp] = set()  # of the originals, so that one is known after a move
        self.passed: dict[str, files.Stamp] = {}  # a command's, and harmless
        self.mounts = Mounts()
        self.opened: set[str] = set()  # by the user, for the commands now running
        self.granted: set[files.Stamp] = set()  # of what they wrote there
        self.deferred: dict[str, files.Stamp] = {}  # another sandbox's to judge, while its commands run
        self.edition = 0  # grows when the user's guarded paths change
        self.locked: set[str] = set()  # folders that could not be read
        self.indexes: set[str] = set()  # git folders whose index a command wrote
        self.rebases: set[str] = set()  # judged when the command ends: `rebase --exec` needs them
        self._permissions, self._ledger = permissions, record
        self._on_env_file, self._on_plant = on_env_file, on_plant
        self._folders: dict[str, int] = {}  # inodes of those seen, whether walked or skipped
        self._listings: listings.Listings | None = None  # during the first walk of a root
        self._others: list[ledger.Session] | None = None  # the same
        self._listed: set[str] = set()
        self._stamps: dict[str, files.Stamp] = {}  # of indexes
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

    def others(self) -> list[ledger.Session]:
        """One reading serves the first walk of a root."""
        return self._ledger.sessions() if self._others is None else self._others

    def root_of(self, path: str) -> str:
        return path[: depth(path, self.roots)]

    def add_root(self, root: str, blame: Blame, others: list[ledger.Session]) -> None:
        self._others = others
        self.roots.append(root)
        if root not in self._listed:
            self._queue.append((root, blame, True))
        if top := repository.top_of(root):
            self._add_top(top, blame)
        self._listings = listings.Listings(self._ledger, root)
        self.finish(MAX_HOME_FOLDERS if beneath(self._permissions.home, root) else -1)
        self._listings.save()
        self._listings = self._others = None
        for path in self._ledger.paths("reached"):
            if beneath(path, root):
                self.keep_clear(path, blame)
        self.finish()

    def apply(self, change: Change, blame: Blame) -> None:
        if change.listing:
            self._queue.append((change.path, blame, False))
        else:
            self.visit(change.path, blame, change.replaced)

    def reread_settings(self, blame: Blame = nobody, tops: list[str] | None = None) -> None:
        self._unread.update(dict.fromkeys(tops or self.tops, blame))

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
        """`afresh`: walk it again, even if it seems to be a folder that is known."""
        try:
            if status := files.look(path):
                self._visit(path, status, blame, afresh)
            else:
                self._forget(path, blame)
        except PermissionError:
            self.locked.add(os.path.dirname(path))
        except OSError:
            pass  # it changed as we looked, and the monitor reports that

    def keep_clear(self, path: str, blame: Blame | None = anybody) -> None:
        """Watches this folder and those above it, even in a skipped one, and allows no new link there.

        With no `blame`, what they hold now is left unwalked.
        """
        if blame is anybody and not SKIPPED.union(_GIT_DATA).isdisjoint(path.split("/")):
            self._ledger.put("reached", path)  # git will still go there in the next session
        for step in files.lineage(path):
            if not self.root_of(step):
                break
            self.places.passages.add(step)
            if step in self._listed:
                continue
            if blame and (step == path or repository.is_git_folder(step)):
                self._queue.append((step, blame, True))
            else:
                self._glance(step)

    def judge(self, path: str, role: Role, status: os.stat_result) -> None:
        content = files.content(path, status)  # read once: the bytes judged are the bytes remembered
        if content is None and (not (now := files.look(path)) or files.stamp(now) != files.stamp(status)):
            return  # it went away as we read, and the monitor reports what comes next
        verdict = plants.judge(self, path, role, content)
        if verdict and any(other.was_granted(path, status) for other in self.others()):
            self._accept(path, role, status, content)
        elif verdict:
            self._on_plant(path, verdict)
        elif path not in self.originals:
            self.passed[path] = files.stamp(status)
        elif self.originals[path].stamp != files.stamp(status):
            self._accept(path, role, status, content)

    def take_as_users(
        self, path: str, status: os.stat_result, content: bytes | str | None, guard: str | None
    ) -> None:
        """None of our commands wrote it against the user's will. `guard` is the path that shows this."""
        proof = self.originals.get(guard or "")
        if guard in self.opened:
            self.granted.add(files.identity(status))
        elif any(
            other.may_have_planted(path, status) and not (proof and ledger.text(proof.stamp) in other.known)
            for other in self.others()
            if other.alive
        ):
            self.deferred[path] = files.identity(status)
            return
        if role := self.places.role(path, status.st_mode):
            self._accept(path, role, status, content)

    def _visit(self, path: str, status: os.stat_result, blame: Blame, afresh: bool) -> None:
        folder, _, name = path.rpartition("/")
        name = name.lower()
        if name in _GIT_SIGNS and folder not in self.places.git_folders and repository.is_git_folder(folder):
            self._queue.append((folder, blame, False))
        if name == ".git":
            self._add_top(folder, blame)
        if (
            folder in self.places.git_folders
            and name in ("index", "commondir")
            and self._is_new(path, status, blame)
        ):
            self.indexes.add(folder)
        role = self.places.role(path, status.st_mode)
        if stat.S_ISDIR(status.st_mode):
            self._visit_folder(path, role, status, blame, afresh)
        elif role or is_env_file(name):
            self.monitor.add(path, status, False, urgent=True)
            if is_env_file(name):
                self._on_env_file(path, status)
            if role:
                self._visit_guarded(path, role, status, blame)

    def _is_new(self, path: str, status: os.stat_result, blame: Blame) -> bool:
        """Whether a command changed this since the last visit. It is watched for writes in place."""
        self.monitor.add(path, status, False, urgent=True)
        before, self._stamps[path] = self._stamps.get(path), files.stamp(status)
        return before != self._stamps[path] and blame(path, status)

    def _visit_folder(
        self, path: str, role: Role | None, status: os.stat_result, blame: Blame, afresh: bool
    ) -> None:
        if path in self._shut or (self._folders.get(path) == status.st_ino and not afresh):
            return
        self._folders[path] = status.st_ino
        self.places.git_folders.discard(path)
        self._listed.discard(path)
        folder, _, name = path.rpartition("/")
        if role in ("hooks", "auto-run"):
            self.places.guarded[path] = "hook" if role == "hooks" else role
            self._visit_guarded(path, role, status, blame)
        if folder in self.places.git_folders and name in _GIT_DATA and "/.git/" in path:
            return
        skipped = name in SKIPPED and (name != "target" or os.path.exists(f"{path}/CACHEDIR.TAG"))
        if not skipped or blame is anybody:
            self._queue.append((path, blame, afresh))

    def _scan(self, folder: str, whole: bool) -> list[str]:
        """Starts to watch the folder, then lists it."""
        try:
            if not stat.S_ISDIR((status := os.lstat(folder)).st_mode):
                return []
            self._folders[folder] = status.st_ino
            self.monitor.add(folder, status, True, urgent="/.git" in folder)
            if whole:
                return os.listdir(folder)
            return self._listings.notable(folder, status) if self._listings else listings.notable(folder)
        except PermissionError:
            self.locked.add(folder)
        except OSError:
            pass
        return []

    def _glance(self, folder: str) -> None:
        """Watches a skipped folder for new entries, and leaves the present ones unwalked."""
        for name in self._scan(folder, False):
            if os.path.isdir(path := f"{folder}/{name}") and (status := files.look(path)):
                self._folders.setdefault(path, status.st_ino)

    def _list(self, folder: str, blame: Blame, afresh: bool) -> None:
        names = self._scan(folder, self.places.is_special(folder))
        self._listed.add(folder)
        is_git = folder.lower().endswith("/.git") or (
            not _GIT_SIGNS.isdisjoint(map(str.lower, names)) and repository.is_git_folder(folder)
        )
        if is_git and folder not in self.places.git_folders:
            self.places.git_folders.add(folder)
            self._unread.setdefault(folder, blame)
            names = self._scan(folder, True)
        hooks = self.places.guarded.get(folder) == "hook"
        for name in names:
            if not (hooks and name.endswith(".sample")):
                self.visit(f"{folder.rstrip('/')}/{name}", blame, afresh)

    def _visit_guarded(self, path: str, role: Role, status: os.stat_result, blame: Blame) -> None:
        stamp, original = files.identity(status), self.originals.get(path)
        unchanged = original is not None and original.stamp == stamp
        folder = stat.S_ISDIR(status.st_mode)
        moved = original is None and not folder and stamp in self.users
        settled = self.deferred.pop(path, None) == stamp or moved
        if not settled and blame(path, status) and not self._guard(path):
            # A write through a memory map can leave the stamp as it was, so the bytes decide.
            if original and unchanged and (folder or original.content is None):
                return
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
        elif not unchanged:
            self.take_as_users(path, status, files.content(path, status), self._guard(path))

    def _guard(self, path: str) -> str | None:
        """The mount or grant because of which no command could have written it against the user's will."""
        for step in files.lineage(path):
            if step in self.opened or self.mounts.holds(step):
                return step
            if os.path.dirname(step) not in self.places.guarded:
                break
        return None

    def _accept(self, path: str, role: Role, status: os.stat_result, content: bytes | str | None) -> None:
        link = stat.S_ISLNK(status.st_mode)
        before = self.originals.get(path)
        earlier = before and (before.earlier if before.content == content else before.content)
        self.originals[path] = Original(files.identity(status), status.st_mode, content, earlier)
        self.users.add(files.identity(status))
        self.passed.pop(path, None)
        self.edition += 1
        name = os.path.basename(path).lower()
        if link and name in SETTINGS_FOLDERS:
            for inner in (key[len(name) :] for key in AUTO_RUN if key.startswith(f"{name}/")):
                self._want(path + inner, nobody)
        elif link and role not in ("passage", "pointer"):
            self._want(path, nobody)
        if role in ("config", "hook") or path in self.places.wanted:
            self.reread_settings()

    def _forget(self, path: str, blame: Blame) -> None:
        self._folders.pop(path, None)
        self.places.guarded.pop(path, None)
        self._listed.discard(path)
        self.places.git_folders.discard(path)
        self.passed.pop(path, None)
        self.deferred.pop(path, None)
        if path.endswith("/.git"):
            self.tops.pop(os.path.dirname(path), None)
        if path in self.originals:
            self.edition += 1
            if blame is nobody:  # else it is kept, to judge what takes its place
                del self.originals[path]

    def _add_top(self, top: str, blame: Blame) -> None:
        folder = repository.git_folder_of(top)
        if top not in self.tops or self.tops[top] != folder:
            self.tops[top] = folder
            self._unread.setdefault(top, blame)
            if folder and blame is anybody:
                self.indexes.add(folder)

    def _follow_settings(self, top: str, blame: Blame) -> None:
        home = self._permissions.home
        folder = top if top in self.places.git_folders else repository.git_folder_of(top)
        if folder is None or (folder == top and "/.git/" in f"{top}/"):
            return
        configs = [f"{repository.common_folder(folder)}/config", f"{folder}/config.worktree"]
        # A command's config names nothing: such settings are taken out of it.
        configs = [path for path in configs if path in self.originals or not self.root_of(path)]
        user = repository.user_configs(home)
        settings = list(repository.path_settings(user + configs, home))
        hooks = f"{repository.common_folder(folder)}/hooks/"
        scripts = [found.content for path, found in self.originals.items() if path.startswith(hooks)]
        managed = (f"{top}/{name}" for script in scripts for name in hook_manager_files(script))
        for path in (*user, *repository.obeyed_paths(settings, top), *managed):
            self._want(path, blame)

    def _want(self, path: str, blame: Blame) -> None:
        *links, end = files.trail(path)
        for step in (*links, end):
            if not self.root_of(step) or step in self.places.wanted or self._role_above(step):
                continue
            if step == end:
                self.places.wanted.add(end)
                self.edition += blame is not anybody
            self.places.passages.add(step)
            self.keep_clear(os.path.dirname(step), None)
            self.visit(step, blame, afresh=True)

    def _role_above(self, path: str) -> bool:
        return any(step in self.places.guarded or step in self._shut for step in files.lineage(path))
