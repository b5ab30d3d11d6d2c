"""The permissions for one command or one set of writes, given its own grants."""

import errno
import os
from collections.abc import Sequence

from policies.paths import depth
from policies.permissions import PROTECTED, Grant, Permissions, PolicyError
from sandbox.values import FileWrite


def with_grants(permissions: Permissions, grants: Sequence[Grant]) -> Permissions:
    if not grants or permissions.mode == "danger-full-access":
        return permissions
    wanted = permissions.with_grants(grants)
    # The policy lets the host's temp folders be read, yet a backend may show only what is named in them.
    shown = [
        path
        for kind, path in grants
        if kind == "read" and path.startswith(("/tmp/", "/dev/shm/")) and path not in wanted.revealed
        if wanted.blocks_write(path) and not wanted.blocks_read(path)
    ]
    return wanted._replace(revealed=(*wanted.revealed, *shown))


def for_command(permissions: Permissions, grants: Sequence[Grant]) -> Permissions:
    wanted = with_grants(permissions, grants)
    for path in set(wanted.writable) - set(permissions.writable):
        if not os.path.exists(path):
            raise PolicyError(f"Cannot grant {path!r}: it does not exist. Create it, or grant its folder.")
    return wanted


def resolved(change: FileWrite) -> FileWrite:
    """A write goes through a link; a deletion takes the link itself."""
    folder, name = os.path.split(change.path)
    if change.data is None or change.expect is None:
        return change._replace(path=os.path.join(os.path.realpath(folder), name))
    return change._replace(path=os.path.realpath(change.path))


def for_writing(wanted: Permissions, changes: Sequence[FileWrite]) -> Permissions | None:
    """To create or delete a granted file takes its folder, which these resolved writes alone may have.

    None if they need no more than `wanted`. Raises PermissionError for what the kernel would not refuse:
    a protected name that no mount covers yet, or another file in such a folder.
    """
    rules = {change.path: wanted.blocks_write(change.path) for change in changes}
    folders = []
    for path, data, expect, _ in changes:
        if rules[path] is None and (data is None or expect is None):
            folder = os.path.dirname(path)
            while not os.path.isdir(folder):
                folder = os.path.dirname(folder)
            named = path in wanted.unprotected and wanted.blocks_write(folder)
            if named or not depth(folder, (*wanted.writable, *wanted.caches)):
                folders.append(folder)
    for path, rule in rules.items():
        if rule == PROTECTED or (rule and folders):
            raise PermissionError(errno.EACCES, f"Permission denied ({rule})", path)
    if not folders:
        return None
    return wanted.with_grants(Grant("write", folder) for folder in folders)
