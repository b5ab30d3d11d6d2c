"""The agent's end of one broker."""

import _socket
import marshal
import os
import select
import threading
from collections.abc import Callable
from typing import Any

from policies.permissions import Grant, Permissions
from sandbox.denials import path_denial
from sandbox.values import Denial


class Link:
    """Refusals come in, and paths that the host added go out."""

    def __init__(
        self, sock: _socket.socket, permissions: Permissions, on_denial: Callable[[Denial], None]
    ) -> None:
        sock.setblocking(False)
        self.permissions = permissions
        self._socket, self._on_denial = sock, on_denial
        self._lock = threading.RLock()
        threading.Thread(target=self._watch, name="broker", daemon=True).start()

    def _watch(self) -> None:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        while not poll.poll()[0][1] & select.POLLHUP:
            self.drain()
        with self._lock:
            self._socket.close()

    def drain(self) -> None:
        with self._lock:
            while message := self._next():
                self._on_denial(self._denial(*os.fsdecode(message).split("\0")))

    def _next(self) -> bytes:
        try:
            return self._socket.recv(1 << 15)
        except OSError:
            return b""

    def _denial(self, kind: Any, target: str, rule: str, door: str) -> Denial:
        if door and kind in ("read", "write"):
            return path_denial(kind, target, rule, door, self.permissions)
        return Denial(kind, target, rule, Grant(kind, door) if door else None)

    def tighten(self, hidden: list[str], protected: list[str]) -> bool:
        try:
            self._socket.send(marshal.dumps((hidden, protected)))
        except OSError:
            return False
        old = self.permissions
        self.permissions = old._replace(hidden=(*old.hidden, *hidden), protected=(*old.protected, *protected))
        return True

    def close(self) -> None:
        with self._lock:
            if self._socket.fileno() >= 0:
                self._socket.shutdown(_socket.SHUT_RDWR)
