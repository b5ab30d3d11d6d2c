"""Undo runs unconfined, so it must not give a protected name to anything that a command wrote.

What stood at a protected name may go back there. These checks cover what has been elsewhere meanwhile.
They go by ctime, which no command can set.
"""

import os
import stat
from collections.abc import Callable

from policies.paths import beneath, depth
from policies.permissions import Permissions
from policies.tables.protected import AUTO_RUN, GIT_NAMES, home_entry, is_protected_name
from sandbox.journal.changes import Change, Changes
from sandbox.journal.descriptors import Folders

UNSAFE = "it runs outside the sandbox, and may have been written inside it"
_GIT_SHAPE = frozenset({"HEAD", "objects", "refs", "worktrees", *GIT_NAMES})
# What a folder's name can make protected. The others are protected in a folder of any name.
_PROBES = (
    *GIT_NAMES,
    "x/config",
    "modules/x/config",
    *AUTO_RUN,
    *(n.partition("/")[2] or n for n in AUTO_RUN),
)


def is_protected(permissions: Permissions, path: str) -> bool:
    """Whatever is writable or granted just now, since an undo may run under other permissions."""
    return bool(
        is_protected_name(path) or depth(path, permissions.protected) or _is_dot_file(permissions, path)
    )


def _is_dot_file(permissions: Permissions, path: str) -> bool:
    entry = home_entry(path, permissions.home)
    return bool(entry and not beneath(permissions.workspace, entry))


class Guard:
    def __init__(self, permissions: Permissions, folders: Folders, changes: Changes) -> None:
        self._permissions, self._folders, self._began = permissions, folders, changes.began
        self._returning = {change.path for change in changes.changes if change.before}

    def may_write(self, change: Change) -> bool:
        """Whether the kept content may go back. If it was kept from another place, it must be untouched."""
        before = change.before
        if not before or not before.seen or not self._would_run(before.seen, change.path, before.mode):
            return True
        if before.data is not None:
            return False  # It comes from a commit, which a command may have made.
        # What was kept by a hard link from an unprotected place could still be written through a descriptor.
        linked = (
            before.content[0] == "/" and str(os.lstat(before.content).st_ino) == before.stamp.split(",")[3]
        )
        return before.changed < self._began and (not linked or self._is_protected(before.seen))

    def may_move(self, at: str, path: str, mode: int, since: int, is_undone: Callable[[str], bool]) -> bool:
        """Whether what is at `at` may go back to `path` as it is. It left at the time `since`.

        `is_undone` tells whether the plan replaces or removes the file at a path.
        """
        if not stat.S_ISDIR(mode):
            return not self._would_run(at, path, mode)
        # Commands may write an editor's files in a folder that they made, and so in whatever they move there.
        left_its_parent = os.path.dirname(at) != os.path.dirname(path)
        if not left_its_parent and not self._protects_contents(at, path):
            return True
        for inner, status in self._folders.walk(at):
            if status.st_ctime_ns < since:
                continue
            target, is_folder = path + inner[len(at) :], stat.S_ISDIR(status.st_mode)
            if self._gains_protection(inner, target):
                return False
            if (is_folder or stat.S_ISLNK(status.st_mode)) and self._protects_contents(inner, target):
                return False
            if left_its_parent and not is_folder and self._is_protected(target) and not is_undone(inner):
                return False
        return True

    def mixed_git_folders(self, paths: set[str], removed: set[str]) -> set[str]:
        """Those of `paths` that would make a repository together with what was put beside them since.

        `removed` are those that are to go. A folder stays all the same if something else was put in it.
        """
        touched: dict[str, set[str]] = {}
        for path in paths:
            folder, _, name = path.rpartition("/")
            if name not in _GIT_SHAPE and folder.endswith("/hooks"):
                folder, name = folder.removesuffix("/hooks"), "hooks"
            if name in _GIT_SHAPE and not is_protected(self._permissions, f"{folder}/config"):
                touched.setdefault(folder, set()).add(path)
        mixed: set[str] = set()
        for folder, own in touched.items():
            head = f"{folder}/HEAD"
            if not any(path in own or self._folders.status(path) for path in (head, f"{folder}/worktrees")):
                continue
            parts = {path: self._folders.status(path) for path in (f"{folder}/{n}" for n in _GIT_SHAPE)}
            if (hooks := parts[f"{folder}/hooks"]) and stat.S_ISDIR(hooks.st_mode):
                parts |= dict(self._folders.walk(f"{folder}/hooks"))
            signs = {f"{folder}/{name}" for name in ("objects", "refs", "worktrees")}
            if own == {head} and parts[head]:  # then only what git would obey matters
                parts = {path: status for path, status in parts.items() if path not in signs}
            fresh = {path for path, status in parts.items() if status and status.st_ctime_ns >= self._began}
            if fresh - paths or any(self._is_kept(path, paths) for path in fresh & signs & removed):
                mixed |= own
        return mixed

    def _is_kept(self, folder: str, paths: set[str]) -> bool:
        try:
            return any(inner not in paths for inner, _ in self._folders.walk(folder))
        except OSError as error:
            return not isinstance(error, NotADirectoryError)

    def _is_protected(self, path: str) -> bool:
        """Also the settings and hooks of a repository that is not called `.git`."""
        names = path.split("/")
        heads = ("/".join([*names[:at], "HEAD"]) for at, name in enumerate(names) if name in GIT_NAMES)
        return is_protected(self._permissions, path) or any(
            head in self._returning or self._folders.status(head) for head in heads
        )

    def _would_run(self, at: str, path: str, mode: int) -> bool:
        """Whether a file from `at` is protected at `path`, or is a symlink on the way to such names."""
        return self._is_protected(path) or (stat.S_ISLNK(mode) and self._protects_contents(at, path))

    def _gains_protection(self, at: str, path: str) -> bool:
        return self._is_protected(path) and not self._is_protected(at)

    def _protects_contents(self, at: str, path: str) -> bool:
        """Whether something in a folder would be protected at `path` that is not at `at`."""
        listed = any(beneath(entry, path) for entry in self._permissions.protected)
        return listed or any(self._gains_protection(f"{at}/{name}", f"{path}/{name}") for name in _PROBES)
