"""The permissions for one command or one set of writes, given its own grants."""

import errno
import os
from collections.abc import Callable, Sequence

from policies.permissions import PROTECTED, Grant, Permissions, PolicyError
from sandbox.launcher.file_access import ANYTHING
from sandbox.values import FileWrite


def with_grants(permissions: Permissions, grants: Sequence[Grant]) -> Permissions:
    if not grants or not permissions.confined:
        return permissions
    return permissions.with_grants(grants)


def adding(grants: Sequence[Grant]) -> Callable[[Permissions], Permissions] | None:
    """For `Pool.acquire`."""
    return (lambda enforced: for_command(enforced, grants)) if grants else None


def for_command(permissions: Permissions, grants: Sequence[Grant]) -> Permissions:
    wanted = with_grants(permissions, grants)
    for path in set(wanted.writable) - set(permissions.writable):
        if not os.path.exists(path):
            raise PolicyError(f"Cannot grant {path!r}: it does not exist. Create it, or grant its folder.")
    return wanted


class Writes:
    """To create or delete a granted file takes its folder, which these writes alone may have."""

    def __init__(
        self, changes: Sequence[FileWrite], grants: Sequence[Grant], brokered: Callable[[Permissions], bool]
    ) -> None:
        self.changes = changes
        self.resolved = [_resolved(change) for change in changes]
        self._brokered = brokered
        self.exact = False  # the changes are resolved, and the launcher must follow no link
        self._grants = grants

    def widen(self, permissions: Permissions) -> Permissions:
        """Also refuses what the kernel would not: a protected name where there is no broker, or another
        file in such a folder."""
        wanted = with_grants(permissions, self._grants)
        resolved, names = self.resolved, not self._brokered(wanted)
        rules = {change.path: wanted.blocks_write(change.path, names=names) for change in resolved}
        entries = [c.path for c in resolved if _changes_folder(c) and rules[c.path] is None]
        folders = [folder for path in entries if (folder := _folder_needed(wanted, path))]
        for path, rule in rules.items():
            if rule == PROTECTED or (rule and folders):
                raise PermissionError(errno.EACCES, f"Permission denied ({rule})", path)
        if not folders:
            return wanted
        self.changes, self.exact = resolved, True
        return wanted.with_grants(Grant("write", folder) for folder in folders)


def _changes_folder(change: FileWrite) -> bool:
    if change.expect is ANYTHING:
        return not os.path.lexists(change.path)
    return change.data is None or change.expect is None


def _resolved(change: FileWrite) -> FileWrite:
    """A write goes through a link; a deletion takes the link itself."""
    folder, name = os.path.split(change.path) if _changes_folder(change) else (change.path, ".")
    return change._replace(path=os.path.normpath(os.path.join(os.path.realpath(folder), name)))


def _folder_needed(permissions: Permissions, path: str) -> str | None:
    folder = os.path.dirname(path)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return folder if permissions.blocks_write(folder) else None
