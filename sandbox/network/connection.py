"""One accepted connection, and the socket that it leads to."""

import resource
import socket
import threading
from collections.abc import Callable

from policies.permissions import Network

CHUNK = 64 * 1024  # all that is buffered for one direction
PATIENCE = 900.0  # seconds for a peer that owes us something; an open tunnel may idle for ever


def make_room() -> None:
    """macOS starts at 256 descriptors, which a package install would use up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 1024:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024 if hard < 0 else min(hard, 1024), hard))


def read_exactly(source: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := source.recv(count - len(data))):
            raise ConnectionError("the connection closed early")
        data += more
    return data


def finish(client: socket.socket, reply: bytes) -> None:
    """Sends last words. Closing with unread input would reset the connection and lose them."""
    client.settimeout(2)
    client.sendall(reply)
    _shutdown(client, socket.SHUT_WR)
    for _ in range(1024):
        if not client.recv(CHUNK):
            return


def _shutdown(peer: socket.socket, how: int) -> None:
    try:
        socket.socket.shutdown(peer, how)  # not an SSLSocket's own, which would go on in clear text
    except OSError:
        pass


def _prepare(peer: socket.socket) -> socket.socket:
    peer.settimeout(PATIENCE)
    try:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except OSError:
        pass  # a unix socket, or one that is already reset
    return peer


class Link:
    def __init__(self, near: socket.socket) -> None:
        self.near = _prepare(near)
        self.far: socket.socket | None = None
        self.permitted: Callable[[Network], bool] = lambda network: True
        self._cut = False
        self._lock = threading.Lock()  # keeps cut() off a descriptor that is closed and used again

    def attach(self, far: socket.socket) -> socket.socket:
        with self._lock:
            if self.far:
                self.far.close()
            self.far = _prepare(far)
            if self._cut:
                raise ConnectionAbortedError("the connection was cut")
        return far

    def replace_near(self, near: socket.socket) -> None:
        with self._lock:
            self.near.close()
            self.near = _prepare(near)
            if self._cut:
                raise ConnectionAbortedError("the connection was cut")

    def detach(self) -> None:
        with self._lock:
            if self.far:
                self.far.close()
            self.far = None

    def cut(self) -> None:
        """From any thread: wakes whatever waits on either socket."""
        with self._lock:
            self._cut = True
            for peer in filter(None, (self.near, self.far)):
                _shutdown(peer, socket.SHUT_RDWR)

    def close(self) -> None:
        self.detach()
        with self._lock:
            self.near.close()

    def relay(self) -> None:
        """Copies both ways until both have ended. Each direction ends by itself (half-close)."""
        assert self.far
        half_closed = threading.Event()
        outward = threading.Thread(target=self._copy, args=(self.near, self.far, half_closed), daemon=True)
        outward.start()
        self._copy(self.far, self.near, half_closed)
        outward.join()

    def _copy(self, source: socket.socket, sink: socket.socket, half_closed: threading.Event) -> None:
        how = socket.SHUT_WR
        while not self._cut:
            try:
                data = source.recv(CHUNK)
            except OSError as error:
                if error.errno is None and not half_closed.is_set():
                    continue  # our own time-out
                data, how = b"", socket.SHUT_RDWR
            if not data:
                break
            try:
                sink.sendall(data)
            except OSError:
                break  # what the sink sent before it closed is still delivered by the other direction
        half_closed.set()
        _shutdown(sink, how)
