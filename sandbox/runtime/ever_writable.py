"""What commands could write at any time in a sandbox's life. What they wrote outlasts the grant."""

import threading

from policies.paths import unique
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

    def distrusted_by(self, permissions: Permissions) -> Permissions:
        """For vetting what runs outside, and never for enforcing."""
        with self._lock:
            return permissions._replace(
                others_write=(*permissions.others_write, *self._roots),
                unprotected=(*permissions.unprotected, *self._unprotected),
            )
