"""Decides about files. Every place given here is where a pinned descriptor really is."""

from __future__ import annotations

import errno
import os
import stat
from functools import lru_cache

from policies.paths import beneath, depth
from policies.permissions import NOT_READABLE, NOT_WRITABLE, PROTECTED, Permissions
from policies.protected import AUTO_RUN, GIT_NAMES, PACKAGE_FOLDERS, home_entry, protected_entry
from sandbox.broker.call import error
from sandbox.broker.owned import Owned
from sandbox.broker.resolve import handle

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

REMEMBERED = 4096
DELETED = " (deleted)"
KERNEL = ("/proc/", "/sys/")
SHARED_MEMORY = "/dev/shm"
SHARED_TEMP = ("/tmp", "/var/tmp", "/usr/tmp")
# Folders that are harmless themselves, but give a meaning to the names inside them.
HOLDERS = frozenset({".git", *(name.partition("/")[0] for name in AUTO_RUN if "/" in name)})


def _in_inner_git(names: list[str]) -> bool:
    """Among the git folders of submodules and worktrees, where any folder may hold a `config`."""
    return ".git" in names and not {"modules", "worktrees"}.isdisjoint(names[names.index(".git") :])


def _is_probe(place: str) -> bool:
    """Programs look for a temp folder by trying each, and `configure` tries `lib` too. That is no denial.

    One that cannot do without says so, and its error line is explained like any other.
    """
    folder, name = os.path.split(place)
    return folder in SHARED_TEMP or (folder.endswith("/lib") and name[:2] == "cf" and name[2:].isdecimal())


class Access:
    def __init__(
        self,
        permissions: Permissions,
        private: Sequence[str],
        devices: Sequence[str],
        shared_memory: str,
        owned: Owned,
        report: Callable[[str, str, str, str], None],
        reparent: Callable[[Callable[[], int]], int],
    ) -> None:
        """`private` folders are the sandbox's own, where everything is allowed. The first is $TMPDIR."""
        self.permissions = permissions
        self.private = private
        self.devices = devices
        self.shared_memory = shared_memory
        self.owned = owned
        self.report = report
        self.reparent = reparent  # runs a link or rename
        self.pinned: set[str] = set()  # case-folded
        self.tighten((), ())

    def tighten(self, hidden: Sequence[str], protected: Sequence[str]) -> None:
        old = self.permissions
        self.permissions = new = old._replace(
            hidden=(*old.hidden, *hidden), protected=(*old.protected, *protected)
        )
        # Some file systems ignore letter case, and report a name as it was asked for.
        lists = ("writable", "protected", "unprotected", "hidden", "revealed")
        folded: Any = {name: tuple(path.casefold() for path in getattr(new, name)) for name in lists}
        self._folded = new._replace(home=new.home.casefold(), readable=None, **folded)
        # A build asks about the same few places again and again.
        self.blocks_read = lru_cache(REMEMBERED)(self._blocks_read)
        self.blocks_write = lru_cache(REMEMBERED)(self._blocks_write)
        # Rules name paths, so to move a folder above one would carry a file out from under its rule.
        for path in map(str.casefold, (*new.hidden, *new.protected, *new.writable, *self.private)):
            while path not in self.pinned:
                self.pinned.add(path)
                path = os.path.dirname(path)

    def redirect(self, path: str) -> str:
        """POSIX semaphores and shared memory are files with fixed names. Each sandbox gets its own."""
        folder, _, name = path.rpartition("/")
        if folder == SHARED_MEMORY and not depth(path, self.permissions.writable):
            return f"{self.shared_memory}/{name}"
        return self.shared_memory if path == SHARED_MEMORY else path

    def _blocks_read(self, place: str) -> str | None:
        if depth(place, self.private):
            return None
        permissions = self.permissions
        if beneath(place, SHARED_MEMORY) and not depth(place, (*permissions.writable, *permissions.revealed)):
            return NOT_READABLE
        return permissions.blocks_read(place) or self._folded.blocks_read(place.casefold())

    def _blocks_write(self, place: str) -> str | None:
        if depth(place, self.private):
            return None
        if place.startswith(KERNEL):  # even if / is the workspace
            return NOT_WRITABLE
        rule = self.permissions.blocks_write(place) or self._folded.blocks_write(place.casefold())
        return None if rule == PROTECTED and self._in_new_repository(place) else rule

    def _in_new_repository(self, place: str) -> bool:
        """`git init`, `clone` and `worktree add` must work. The workspace's watch inspects what they make."""
        entry = protected_entry(place) or ""
        folder, name = os.path.split(entry)
        if name != ".git" and name not in GIT_NAMES:
            return False
        permissions = self.permissions
        if name != ".git" and ".git" not in folder.split("/"):
            return False  # another program's `hooks`
        git_folder = entry if name == ".git" else folder
        if git_folder.casefold() in self.pinned or depth(place.casefold(), self._folded.protected):
            return False
        return home_entry(entry, permissions.home) is None and self.blocks_write(folder) is None

    def blocks_pinned(self, fd: int, place: str, writes: bool) -> str | None:
        blocks = self.blocks_write if writes else self.blocks_read
        if place.startswith(("pipe:", "socket:")):
            return None  # It has no name, so it came from a command's own descriptor.
        if not place.endswith(DELETED):
            return blocks(place)
        if place.startswith("/memfd:") and os.fstat(fd).st_nlink == 0:
            return None
        # The kernel adds these words once a file is unlinked, but a name may end in them too.
        return blocks(place.removesuffix(DELETED)) or blocks(place)

    def check_pinned(self, fd: int, place: str, writes: bool) -> None:
        if rule := self.blocks_pinned(fd, place, writes):
            raise self._refusal("write" if writes else "read", place, rule, handle(fd), place)

    def check_device(self, fd: int, place: str) -> None:
        """To root, a disk is every file on it. So a device is open only by a grant in /dev."""
        grants = [path for path in self.permissions.writable if path.startswith("/dev/")]
        if place not in self.devices and not depth(place, grants):
            raise self._refusal("write", place, NOT_WRITABLE, handle(fd), place)

    def check_new(self, parent: int, name: str, place: str) -> None:
        if rule := self.blocks_write(place):
            # `mkdir -p` walks through folders that it could not have made.
            if os.path.lexists(f"{handle(parent)}/{name}"):
                raise error(errno.EEXIST)
            if rule == NOT_WRITABLE and _is_probe(place):
                raise error(errno.EACCES)
            door = place if rule == PROTECTED else os.path.dirname(place)
            raise self._refusal("write", place, rule, handle(parent), door)

    def check_old(self, parent: int, name: str, place: str) -> None:
        if rule := self.blocks_write(place):
            os.lstat(name, dir_fd=parent)  # If it is not there, that is the answer.
            door = place if rule == PROTECTED else os.path.dirname(place)
            raise self._refusal("write", place, rule, handle(parent), door)

    def check_stand_in(self, place: str) -> None:
        """A symlink here would make a protected path lead to a file that commands can write."""
        names = place.casefold().split("/")
        holds = (names[-1] in HOLDERS and PACKAGE_FOLDERS.isdisjoint(names)) or _in_inner_git(names)
        if (holds or place.casefold() in self.pinned) and not depth(place, self.private):
            raise self._refusal("write", place, PROTECTED, os.path.dirname(place), "")

    def check_move(self, parent: int, name: str, place: str, new_place: str) -> None:
        mode = os.lstat(name.rstrip("/"), dir_fd=parent).st_mode
        self.check_old(parent, name, place)
        if place.casefold() in self.pinned:
            raise self._refusal("write", place, PROTECTED, handle(parent), "")
        self._check_arrival(new_place, stat.S_ISLNK(mode))
        if not stat.S_ISDIR(mode) or not self._gives_new_meaning(place, new_place):
            return
        folders = [""]
        while folders:
            inside = folders.pop()
            with os.scandir(f"{handle(parent)}/{name}{inside}") as entries:
                for entry in entries:
                    self._check_arrival(f"{new_place}{inside}/{entry.name}", entry.is_symlink())
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(f"{inside}/{entry.name}")

    def _check_arrival(self, place: str, is_symlink: bool) -> None:
        if rule := self.blocks_write(place):
            folder = os.path.dirname(place)
            raise self._refusal("write", place, rule, folder, place if rule == PROTECTED else folder)
        if is_symlink:
            self.check_stand_in(place)

    def _gives_new_meaning(self, place: str, new_place: str) -> bool:
        """Whether a name that was free beneath one folder could be protected beneath the other."""
        if depth(new_place, self.private):
            return False
        names, new_names = place.casefold().split("/"), new_place.casefold().split("/")
        return bool(
            new_names[-1] in HOLDERS
            or ".git" in new_names
            or new_place.casefold() in self.pinned
            or (PACKAGE_FOLDERS.isdisjoint(new_names) and not PACKAGE_FOLDERS.isdisjoint(names))
            or depth(place, (*self.private, *self.permissions.unprotected))
            or depth(place, self.permissions.writable) != depth(new_place, self.permissions.writable)
        )

    def _refusal(self, kind: str, place: str, rule: str, needed: str, door: str) -> OSError:
        """`door` is what a grant would have to open. What fails outside the sandbox too is no denial."""
        works_outside = os.access(needed, os.R_OK if kind == "read" else os.W_OK, effective_ids=True)
        # Programs try these in passing and carry on, as npm does with ~/.npmrc.
        in_passing = "/__pycache__" in place or place.startswith(KERNEL)
        in_passing |= kind == "read" and not beneath(place, self.permissions.workspace)
        if (works_outside or not os.path.lexists(needed)) and not in_passing:
            self.report(kind, place, rule, door)
        return error(errno.EACCES)
