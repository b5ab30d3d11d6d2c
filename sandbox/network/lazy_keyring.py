"""A sandbox's keyring, which is made, and its code loaded, only when a credential first needs it."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from policies.permissions import Permissions
from sandbox.values import CredentialUse

if TYPE_CHECKING:
    from sandbox.credentials.keyring import Keyring


class LazyKeyring:
    def __init__(
        self,
        permissions: Callable[[], Permissions],
        on_use: Callable[[CredentialUse], None] | None,
        on_secret: Callable[[str], None],
    ) -> None:
        self._arguments = permissions, on_use, on_secret
        self._lock = threading.Lock()
        self._keyring: Keyring | None = None

    def __call__(self) -> "Keyring":
        from sandbox.credentials.keyring import Keyring

        with self._lock:
            self._keyring = self._keyring or Keyring(*self._arguments)
            return self._keyring

    def close(self) -> None:
        with self._lock:
            if self._keyring:
                self._keyring.close()
