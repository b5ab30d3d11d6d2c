"""What commands could write at any time in a sandbox's life. What they wrote outlasts the grant."""

import threading

from policies.paths import depth, unique
from policies.permissions import Permissions


class EverWritable:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._roots: tuple[str, ...] = ()
        self._unprotected: tuple[str, ...] = ()

    def add(self, permissions: Permissions) -> None:
        with self._lock:
            self._roots = unique((*self._roots, *permissions.writable))
            self._unprotected = unique((*self._unprotected, *permissions.unprotected))

    def noted_in(self, permissions: Permissions) -> Permissions:
        """With the folders that are no longer writable among `others_write`, which nothing enforces."""
        with self._lock:
            roots = self._roots
        known = (permissions.workspace, *permissions.writable, *permissions.others_write)
        if closed := [root for root in roots if root != "/" and not depth(root, known)]:
            return permissions._replace(others_write=(*permissions.others_write, *closed))
        return permissions

    def for_vetting(self, permissions: Permissions) -> Permissions:
        """With each protected file that was ever opened. Never for enforcing."""
        with self._lock:
            return permissions._replace(unprotected=(*permissions.unprotected, *self._unprotected))
