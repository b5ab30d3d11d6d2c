"""The agent's side of all the brokers of one sandbox, and the descriptors that they share."""

import _socket
import errno
import fcntl
import os
import select
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from policies.permissions import Permissions
from sandbox.ipc import protocol
from sandbox.journal.store import BROKERS_LOCK
from sandbox.workspace.broker_link import BrokerEvents, BrokerLink


class Brokers:
    def __init__(self, agent_home: str, listener: BrokerEvents) -> None:
        self.owned = select.epoll()  # see sandbox.broker.ownership
        self.links: tuple[BrokerLink, ...] = ()
        self._listener = listener
        self._changing = threading.Lock()
        self._rules: tuple[list[str], list[str]] = [], []
        self._lock_file = _open_lock(agent_home)

    @contextmanager
    def starting(
        self, permissions: Permissions, journal: list[int]
    ) -> Iterator[tuple[BrokerLink, list[int]]]:
        """Gives a link, and the descriptors that its broker must be sent meanwhile. Closes `journal`."""
        fds = list(journal)
        try:
            ours, theirs = _socket.socketpair()
            fds.insert(0, theirs.detach())
            fds.insert(0, self._own_lock())
            fds.insert(0, os.dup(self.owned.fileno()))
            link = BrokerLink(ours, permissions, self._listener)
            yield link, fds
        finally:
            protocol.close_all(fds)
        link.start()
        with self._changing:
            self.links = (*(other for other in self.links if not other.closed), link)
            link.send(("protect", *self._rules))

    def protect(self, named: list[str], routes: list[str]) -> None:
        """Returns once no broker can still finish a move or a link by the rules from before."""
        with self._changing:
            self._rules = named, routes
            if not [link for link in self.links if link.send(("protect", *self._rules))]:
                return
        with self.hold(fcntl.LOCK_SH):
            pass

    @contextmanager
    def hold(self, how: int = fcntl.LOCK_EX) -> Iterator[None]:
        lock = self._own_lock()
        try:
            fcntl.flock(lock, how)
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child may hold a copy of the descriptor.
            os.close(lock)

    def flush(self) -> bool:
        """True once the agent has heard of every change that a broker which still runs has made."""
        return all([link.flush() or link.closed for link in self.links])  # noqa: C419 - each is asked

    def close(self) -> None:
        self.owned.close()
        os.close(self._lock_file)

    def _own_lock(self) -> int:
        """A lock belongs to an open file, so each holder opens the file anew."""
        return os.open(f"/proc/self/fd/{self._lock_file}", os.O_RDWR)


def _open_lock(agent_home: str) -> int:
    """One for all of the user's sandboxes, as they may share a folder."""
    try:
        os.makedirs(agent_home, 0o700, exist_ok=True)
        return os.open(os.path.join(agent_home, BROKERS_LOCK), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT):
            raise
        # Where our home cannot be written, only this sandbox's brokers exclude each other.
        from sandbox.kernel.syscalls import memfd_create

        return memfd_create("lock")
