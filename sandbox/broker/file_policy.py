"""Decides about files by where they are. Every place given here is where a pinned descriptor really is."""

from __future__ import annotations

import errno
import os
from functools import lru_cache

from policies.paths import beneath, depth, unique
from policies.permissions import NOT_READABLE, NOT_WRITABLE, PROTECTED, Permissions
from policies.tables.protected import AUTO_RUN_ENDINGS
from sandbox.broker.call import error
from sandbox.broker.masked_files import StandIns
from sandbox.broker.resolve import handle
from sandbox.kernel.syscalls import mount_id
from sandbox.protection import roles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from sandbox.broker.confinement import Confinement
    from sandbox.broker.messages import Report
    from sandbox.protection.roles import Role
    from sandbox.values import DenialKind

REMEMBERED = 4096
DELETED = " (deleted)"
KERNEL = ("/proc/", "/sys/")
SHARED_MEMORY = "/dev/shm"
SHARED_TEMP = ("/tmp", "/var/tmp", "/usr/tmp")
PART_OF_A_WORK_TREE = "git could change only a part of its work tree"
_ENDINGS = tuple(AUTO_RUN_ENDINGS)

ANY_CHILD = "\0"  # a name that no file has, to ask about a folder's ordinary entries

# Zones: how a change to a place is made. From SHARED on, the user can see the place.
UNCACHED = 0  # in the cache of zones: it depends on the name
DIRECT = 1  # by the kernel: it is not shared with the user, and Landlock keeps the call from all that is
PRIVATE = 2  # by the broker, with no record: it is not shared, but Landlock cannot tell it from what is
SHARED = 3  # by the broker, on the record
NOTABLE = 4  # the same, after a look at whether it is protected
CLOSED = 5  # not at all


def _is_probe(place: str) -> bool:
    """Programs look for a temp folder by trying each, and `configure` tries `lib` too. That is no denial.

    One that cannot do without says so, and its error line is explained like any other.
    """
    folder, name = os.path.split(place)
    return folder in SHARED_TEMP or (folder.endswith("/lib") and name[:2] == "cf" and name[2:].isdecimal())


def _with_ancestors(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in map(str.casefold, paths):
        while path and path not in found:
            found.add(path)
            path = path.rpartition("/")[0]
    return found


class FilePolicy:
    def __init__(self, plan: Confinement, report: Report) -> None:
        self.permissions = Permissions(**plan["permissions"])
        self.private = tuple(plan["private"])  # the sandbox's own folders; the first is $TMPDIR
        self.direct = tuple(plan["direct"])  # those of them that Landlock lets commands write
        self.host = plan["host"]  # set on `landlock` alone: no mount closes anything there
        self._private_mounts = {mount_id(-1, path) for path in self.private if os.path.exists(path)}
        self.landlocked = plan["abi"] > 0
        self.report = report
        # These five are case-folded.
        self.referenced: set[str] = set()  # protected because the user's settings, home or PATH name them
        self.link_sensitive: set[str] = set()  # where a link or a moved folder would lead past a protection
        self.gitdir_routes: set[str] = set()  # those of them by which a `.git` file leads to its git folder
        self.unmovable: set[str] = set()  # folders above a hidden or read-only path
        self.index_locks = {path.casefold(): top for path, top in plan["locked"].items()}
        self.stand_ins = StandIns()
        self.tighten((), (), self.permissions.stand_ins)

    def tighten(
        self, hidden: Iterable[str], protected: Iterable[str], stand_ins: Iterable[tuple[str, bytes]] = ()
    ) -> None:
        self.stand_ins.add(stand_ins)
        old = self.permissions
        self.permissions = new = old._replace(
            hidden=unique((*old.hidden, *hidden)), protected=(*old.protected, *protected)
        )
        # Some file systems ignore letter case, and report a name as it was asked for.
        lists = ("writable", "protected", "unprotected", "hidden", "revealed")
        folded: Any = {name: tuple(path.casefold() for path in getattr(new, name)) for name in lists}
        self._folded = new._replace(home=new.home.casefold(), readable=None, **folded)
        self.blocks_read = lru_cache(REMEMBERED)(self._blocks_read)
        # Rules name paths, so to move a folder above one would carry a file out from under its rule.
        # The rule of a file with a stand-in goes with it, unless it is one of git's settings.
        followed = {place for _, place in self.stand_ins.pins.values() if "/.git/" not in place}
        closed = (path for path in new.hidden if path not in followed)
        self.unmovable = _with_ancestors((*closed, *new.protected, *new.writable, *self.private))
        self._forget_folders()

    def follow_moves(self) -> None:
        if moves := self.stand_ins.moved():
            hidden = tuple(path for path in self.permissions.hidden if path not in moves)
            self.permissions = self.permissions._replace(hidden=hidden)
            self.tighten(moves.values(), ())

    def protect(self, named: Iterable[str], routes: Iterable[str]) -> None:
        self.referenced.update(map(str.casefold, named))
        self.gitdir_routes |= _with_ancestors(routes)
        self.link_sensitive |= self.gitdir_routes | _with_ancestors(self.referenced)
        self._forget_folders()

    def _forget_folders(self) -> None:
        self._folders: dict[str, tuple[int, frozenset[str]]] = {}
        self._exceptions: dict[str, set[str]] = {}
        for path in (
            *self.unmovable,
            *self.link_sensitive,
            *self.index_locks,
            *self._folded.revealed,
            *self._folded.hidden,
        ):
            folder, _, name = path.rpartition("/")
            self._exceptions.setdefault(folder, set()).add(name)

    def zone(self, place: str) -> int:
        """Asked for every change, so the answer for most names of a folder is kept."""
        folder, _, name = place.rpartition("/")
        zone, exceptions = self._folders.get(folder) or self._learn(folder)
        name = name.casefold()
        if zone != UNCACHED and name not in exceptions and not name.endswith(_ENDINGS):
            return zone
        return self._zone(place, notable=True)

    def zone_at(self, fd: int, place: str) -> int:
        """`fd` pins the place or its folder.

        Another launcher's command can rename a mount point in a private folder, and so give a shared folder a
        private name here.
        """
        zone = self.zone(place)
        if zone != PRIVATE or not depth(place, self.private) or mount_id(fd) in self._private_mounts:
            return zone
        if not os.fstatvfs(fd).f_flag & os.ST_RDONLY:
            raise error(errno.EROFS)
        return zone

    def _learn(self, folder: str) -> tuple[int, frozenset[str]]:
        if len(self._folders) >= REMEMBERED:
            self._folders.clear()
        folded = folder.casefold()
        notable = roles.may_hold_roles(folder) or bool(roles.named_entry(folded, self.referenced))
        # In the home folder, the first letter of a name decides.
        zone = UNCACHED if folded == self._folded.home else self._zone(f"{folder}/{ANY_CHILD}", notable)
        more = self._exceptions.get(folded)
        self._folders[folder] = found = zone, roles.NOTABLE.union(more) if more else roles.NOTABLE
        return found

    def _zone(self, place: str, notable: bool) -> int:
        shared, private = depth(place, self.permissions.writable), depth(place, self.private)
        if place.startswith(KERNEL):  # even if / is the workspace
            return DIRECT if self.landlocked and self.host is None else CLOSED
        if shared > private:
            return CLOSED if self.blocks_write(place) else NOTABLE if notable else SHARED
        if private:
            return DIRECT if depth(place, self.direct) else PRIVATE
        return CLOSED if self.host else DIRECT if self.landlocked else PRIVATE

    def role(self, place: str, link: bool = False) -> Role | None:
        """Why a change to a NOTABLE place must be judged. None if it need not, or if the user opened it."""
        folded, opened = place.casefold(), (*self._folded.writable, *self._folded.unprotected)
        role = roles.judged_role(place, opened, self.referenced, link)
        if role or not link or folded in opened:
            return role
        if folded in self.link_sensitive:
            return "link"
        granted = depth(folded, self._folded.unprotected)
        return "output" if not granted and roles.is_git_output(place) else None

    def is_cache(self, place: str) -> bool:
        """Whether it lies in a private folder other than those for temporary files."""
        root = place[: depth(place, self.private)]
        return root != "" and root != self.private[0] and not root.endswith("/shm")

    def redirect(self, path: str) -> str:
        """POSIX semaphores and shared memory are files with fixed names. Each sandbox gets its own."""
        if not self.host or not path.startswith(SHARED_MEMORY):
            return path
        folder, _, name = path.rpartition("/")
        if folder == SHARED_MEMORY and not depth(path, self.permissions.writable):
            return f"{self.host['shared_memory']}/{name}"
        return self.host["shared_memory"] if path == SHARED_MEMORY else path

    def _blocks_read(self, place: str) -> str | None:
        permissions = self.permissions
        if not self.host or depth(place, self.private) > depth(place, permissions.writable):
            return None
        if beneath(place, SHARED_MEMORY) and not depth(place, (*permissions.writable, *permissions.revealed)):
            return NOT_READABLE
        return permissions.blocks_read(place) or self._folded.blocks_read(place.casefold())

    def blocks_write(self, place: str) -> str | None:
        """The rule that closes a place, whatever is written there."""
        if place.startswith(KERNEL):
            return NOT_WRITABLE
        folded = place.casefold()
        rule = self.permissions.blocks_write(place, names=False) or self._folded.blocks_write(
            folded, names=False
        )
        return rule or (PART_OF_A_WORK_TREE if folded in self.index_locks else None)

    def zone_of_pinned(self, fd: int, place: str) -> int:
        if place[0] != "/" or (place.startswith("/memfd:") and os.fstat(fd).st_nlink == 0):
            return PRIVATE  # It has no name, so it came from a command's own descriptor.
        if self.stand_ins.pins:
            self.follow_moves()
        if not place.endswith(DELETED):
            return self.zone_at(fd, place)
        # The kernel adds these words once a file is unlinked, but a name may end in them too.
        former = place.removesuffix(DELETED)
        zone = max(self.zone_at(fd, former), self.zone(place))
        return CLOSED if zone == NOTABLE and self.role(former) else zone  # The journal may hold it.

    def check_read(self, fd: int, place: str) -> None:
        if place[0] != "/" or (place.startswith("/memfd:") and os.fstat(fd).st_nlink == 0):
            return
        if rule := self.blocks_read(place.removesuffix(DELETED)) or self.blocks_read(place):
            raise self._refusal("read", place, rule, handle(fd), place)

    def check_device(self, fd: int, place: str) -> None:
        """To root, a disk is every file on it. So a device is open only by a grant in /dev."""
        grants = [path for path in self.permissions.writable if path.startswith("/dev/")]
        if self.host and place not in self.host["devices"] and not depth(place, grants):
            raise self._refusal("write", place, NOT_WRITABLE, handle(fd), place)

    def refuse_file(self, fd: int, place: str) -> OSError:
        if ".git/objects/" in place:  # Git tries to touch an object that it borrows, then writes its own.
            return error(errno.EACCES)
        return self._refusal("write", place, self.blocks_write(place) or PROTECTED, handle(fd), place)

    def refuse_new(self, parent: int, name: str, place: str) -> OSError:
        if os.path.lexists(f"{handle(parent)}/{name}"):
            return error(errno.EEXIST)  # `mkdir -p` walks through folders that it could not have made.
        return error(errno.EACCES) if _is_probe(place) else self.refuse_name(parent, place)

    def refuse_old(self, parent: int, name: str, place: str) -> OSError:
        os.lstat(name, dir_fd=parent)  # If it is not there, that is the answer.
        return self.refuse_name(parent, place)

    def refuse_name(self, parent: int, place: str) -> OSError:
        rule = self.blocks_write(place) or NOT_WRITABLE
        by_name = rule == PROTECTED or place in self.permissions.hidden
        grantable = self.index_locks.get(place.casefold()) or (place if by_name else os.path.dirname(place))
        return self._refusal("write", place, rule, handle(parent), grantable)

    def check_movable(self, parent: int, place: str) -> None:
        if place.casefold() in self.unmovable:
            raise self._refusal("write", place, PROTECTED, handle(parent), "")

    def _refusal(self, kind: DenialKind, place: str, rule: str, needed: str, grantable: str) -> OSError:
        """`grantable` is what a grant would have to open. What fails outside the sandbox too is no denial."""
        works_outside = os.access(needed, os.R_OK if kind == "read" else os.W_OK, effective_ids=True)
        # Programs try these in passing and carry on, as npm does with ~/.npmrc.
        in_passing = "/__pycache__" in place or place.startswith(KERNEL)
        in_passing |= kind == "read" and not beneath(place, self.permissions.workspace)
        if (works_outside or not os.path.lexists(needed)) and not in_passing:
            self.report(kind, place, rule, grantable)
        return error(errno.EACCES)
