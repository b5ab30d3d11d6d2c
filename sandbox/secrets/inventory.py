"""The secrets found so far, and the verdict on each file that the scanner brings.

Commands may move a secret's folder, at any time. So each file is examined and then held by a descriptor, and
stays a secret wherever that leads, until it is removed or is seen to hold none.
"""

import os
import stat
import sys
from collections.abc import Callable, Mapping, Set
from typing import NamedTuple

from policies.paths import depth
from policies.permissions import NOT_READABLE, Permissions
from policies.tables.secret_files import Kind
from sandbox.common import files
from sandbox.common.open_files import is_open
from sandbox.secrets import stand_ins
from sandbox.secrets.monitor import Monitor
from sandbox.secrets.origin import Origins

# Untracked files, and their bytes, that are searched in one round: the nearest to the root first.
BUDGETS: dict[Kind, tuple[int, int]] = {"settings": (2000, 8 << 20), "other": (256, 1 << 20)}
_FEW = 64  # so many files are read sooner than git's index is
_MAX_PINNED = 128  # any further secret is closed, and then its folder cannot be moved


class Found(NamedTuple):
    file: str  # behind the name
    inode: int
    pin: int | None  # a descriptor that only names it
    stand_in: bytes | None

    @property
    def source(self) -> str:
        """A path that leads to this very file, whatever a command renames meanwhile."""
        return self.file if self.pin is None else f"/proc/self/fd/{self.pin}"

    def location(self) -> str | None:
        """Where the file is now. None if it was removed, or given another name, as only the user can do."""
        if self.pin is None:
            return None
        now = os.readlink(self.source)
        return now if os.path.basename(now) == os.path.basename(self.file) else None


class Secrets:
    def __init__(
        self,
        permissions: Permissions,
        monitor: Monitor,
        scanned: list[str],
        workspace_of: Callable[[str], str],
    ) -> None:
        self.found: dict[str, Found] = {}
        self.origins = Origins(permissions.agent_home, workspace_of)
        self.included: set[str] = set()  # by a repository's settings
        self.being_written: dict[str, tuple[int, Kind]] = {}  # files that a command has open; their inodes
        self._permissions, self._monitor, self._scanned = permissions, monitor, scanned
        self._pins: set[int] = set()

    def judge(self, candidates: Mapping[str, Kind], by_commands: set[str], *, first_scan: bool) -> bool:
        """True if a secret came, went or changed."""
        before = dict(self.found)
        inodes = {found.inode for found in before.values()}
        open_files, self.being_written = self.being_written, {}
        candidates = {path: kind for path, (_, kind) in open_files.items()} | dict(candidates)
        budgets = {kind: list(budget) for kind, budget in BUDGETS.items()}
        suspects: dict[str, tuple[Kind, Found]] = {}
        examined = set()
        for path in self._in_order(candidates):
            kind, was_secret = candidates[path], self.found.pop(path, None)
            kind = "env" if path in self.origins.linked else kind
            budget = None if was_secret else budgets.get(kind)
            if (budget and min(budget) <= 0) or not (opened := self._open(path, kind)):
                continue
            found, size = opened
            if budget:
                budget[:] = budget[0] - 1, budget[1] - size * (size <= stand_ins.MAX_BYTES)
            # A secret stays one when a command moves its folder, or writes to it under a grant.
            if found.inode in inodes:
                self.origins.distrust(path)
            by_command = path in by_commands or open_files.get(path, (None,))[0] == found.inode
            by_command &= not was_secret and found.inode not in inodes
            examined.add(found.inode)
            if by_command and is_open(path, to_write=True):
                self.being_written[path] = found.inode, kind
            elif (secret := self._examine(path, kind, found)) and by_command:
                self.origins.note_written(path, found.source if found.file == path else None)
            elif secret:
                suspects[path] = kind, found._replace(stand_in=secret.stand_in)
                continue
            self._unpin({found.pin})
        self._admit(suspects, first_scan)
        for found in before.values():
            if found.inode not in examined and found not in self.found.values():
                self._relocate(found)
        self._unpin(self._pins - {found.pin for found in self.found.values()})
        return _outline(before) != _outline(self.found)

    def follow_moves(self) -> bool:
        """True if a secret's folder has moved."""
        moved = [path for path, found in self.found.items() if found.location() not in (None, found.file)]
        for found in [self.found.pop(path) for path in moved]:
            self._relocate(found)
        return bool(moved)

    def close(self) -> None:
        self.found.clear()
        self._unpin(set(self._pins))

    def _in_order(self, candidates: Mapping[str, Kind]) -> list[str]:
        """Without the tracked ones, where these would use up the budgets."""
        searched = [path for path, kind in candidates.items() if kind in BUDGETS and path not in self.found]
        tracked = self.origins.tracked(searched) if len(searched) > _FEW else {}
        distrusted = self.origins.records.distrusted_among(tracked)
        rest = (path for path in candidates if path not in tracked or path in distrusted)
        return sorted(rest, key=lambda path: path.count("/"))

    def _open(self, path: str, kind: Kind) -> tuple[Found, int] | None:
        """A regular file, and its size. A folder named `.env` is a virtualenv."""
        pin = None
        try:
            status = os.lstat(path)
            if sys.platform == "linux" and len(self._pins) < _MAX_PINNED:
                self._pins.add(pin := os.open(path, os.O_PATH))
            behind = os.stat(path if pin is None else pin)
        except OSError:
            return None
        is_link = stat.S_ISLNK(status.st_mode)
        if not stat.S_ISREG(behind.st_mode) or (is_link and kind == "other"):
            self._unpin({pin})
            return None
        self._monitor.add(path, status, folder=False)
        # From the pin, as a link on the way may lead elsewhere by now.
        file = files.real(path) if pin is None else os.readlink(f"/proc/self/fd/{pin}")
        if is_link:
            self._monitor.add(file, behind, folder=False)
        return Found(file, behind.st_ino, pin, None), behind.st_size

    def _examine(self, path: str, kind: Kind, found: Found) -> stand_ins.Secret | None:
        if path in self.included and self._permissions.blocks_read(path) == NOT_READABLE:
            return stand_ins.for_closed_include(found.source)
        secret = stand_ins.examine(found.source, ".env" if kind == "env" else path, kind, found.file)
        return stand_ins.Secret(None) if secret and found.pin is None else secret

    def _admit(self, suspects: Mapping[str, tuple[Kind, Found]], first_scan: bool) -> None:
        tracked = self.origins.tracked({*suspects, *(found.file for _, found in suspects.values())})
        for path, (kind, found) in suspects.items():
            names, trusting = {path, found.file}, first_scan or kind != "env"
            if kind == "env" and found.file in tracked:
                self.origins.distrust_if_filled_in(found.file, tracked[found.file], found.stand_in or b"")
            sources = {path: None, found.file: found.source}
            if not any(
                self.origins.holds_nothing_new(name, source, tracked.get(name), trusting=trusting)
                for name, source in sources.items()
            ):
                self.found[path] = found
                for name in names:
                    self.origins.distrust(name)
                if kind == "env" and found.file != path:
                    self.origins.note_linked(found.file)

    def _relocate(self, found: Found) -> None:
        if (now := found.location()) and depth(now, self._scanned):
            self.found[now] = found._replace(file=now)
            self.origins.distrust(now)
            if found.file in self.origins.linked:
                self.origins.note_linked(now)

    def _unpin(self, pins: Set[int | None]) -> None:
        for pin in self._pins & pins:
            self._pins.remove(pin)
            os.close(pin)


def _outline(found: Mapping[str, Found]) -> set[tuple[str, bytes | None]]:
    return {(secret.file, secret.stand_in) for secret in found.values()}
