"""Hands a command's connection to the agent's gateway, together with the command's tag.

The gateway has no port that a command could reach by itself. The broker connects the command's socket to a
listener of its own, and sends the other end. For each connection the two share a socket pair:

    gateway: ALLOWED, once the policy or the user has said yes
    gateway: 0, once it has reached the host; or at any time an errno, for the command
    broker:  the descriptor
"""

from __future__ import annotations

import _socket
import _thread
import ctypes
import errno
import fcntl
import os
import struct

from sandbox.broker.call import Slow, check, error
from sandbox.ipc import protocol
from sandbox.kernel.syscalls import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.broker.agent_link import AgentLink

# An event loop expects `connect` to return at once. It waits this long for a nearby host's refusal.
NON_BLOCKING_WAIT_MS = 50
ACCEPT_SECONDS = 10
_POLL_FD, _POLLIN = struct.Struct("ihh"), 1


class Handover:
    def __init__(self, agent: AgentLink) -> None:
        self._agent = agent
        self._lock = _thread.allocate_lock()  # for the listeners, from `connect` to `accept`
        self._listeners: dict[str, _socket.socket] = {}  # by address

    def tcp(self, client: _socket.socket, loopback: str, host: str, port: int) -> Slow:
        """`loopback` is an address that `client` can be connected to."""
        # First, as it fails for ::1 where IPv6 is off: the host would get a connection that nobody has.
        self._listener(loopback)
        gateway = self._ask(host, port)
        blocks = not fcntl.fcntl(client.fileno(), fcntl.F_GETFL) & os.O_NONBLOCK

        def work() -> int:
            try:
                # After a signal too the connection goes ahead, as the kernel's would. If the gateway then
                # refuses it, the command finds it closed.
                if (code := _reply(gateway, -1)) == protocol.ALLOWED:
                    code = _reply(gateway, -1 if blocks else NON_BLOCKING_WAIT_MS)
                if code:
                    raise error(code)
                result, far = self.pair(client, loopback)
                try:
                    protocol.send(gateway, b".", [far.fileno()])
                finally:
                    far.close()
                return result
            finally:
                gateway.close()

        return Slow(work)

    def unix(self, client: _socket.socket, path: str) -> Slow:
        """The gateway connects the socket itself, as the path may be out of our reach."""
        gateway = self._ask(path, 0)
        protocol.send(gateway, b".", [client.fileno()])

        def work() -> int:
            try:
                return -(_reply(gateway, -1) or 0)
            finally:
                gateway.close()

        return Slow(work)

    def _ask(self, host: str, port: int) -> _socket.socket:
        ours, theirs = _socket.socketpair()
        self._agent.send(("connect", self._agent.tag, host, port), [theirs.detach()])
        return ours

    def pair(self, client: _socket.socket, loopback: str) -> tuple[int, _socket.socket]:
        """Connects `client`. Returns the result of that for the command, and the connection's other end."""
        with self._lock:
            listener = self._listener(loopback)
            address = socket_address(client.family, loopback, listener.getsockname()[1])
            try:
                result = check(libc.connect(client.fileno(), address, len(address)))
            except (BlockingIOError, InterruptedError) as failure:
                if failure.errno not in (errno.EINPROGRESS, errno.EINTR):
                    raise
                result = -errno.EINPROGRESS if failure.errno == errno.EINPROGRESS else 0
            host, port = client.getsockname()[:2]
            while True:
                far = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
                if _peer(far) == (host.removeprefix("::ffff:"), port):
                    return result, far
                far.close()  # someone who found the listener

    def _listener(self, address: str) -> _socket.socket:
        if address not in self._listeners:
            listener = _socket.socket(_socket.AF_INET6 if ":" in address else _socket.AF_INET)
            listener.bind((address, 0))
            listener.listen(4096)
            listener.settimeout(ACCEPT_SECONDS)
            self._listeners[address] = listener
        return self._listeners[address]


def socket_address(family: int, host: str, port: int) -> bytes:
    head = struct.pack("H", family) + port.to_bytes(2)
    if family == _socket.AF_INET:
        return head + _socket.inet_pton(family, host) + bytes(8)
    return head + bytes(4) + _socket.inet_pton(family, host if ":" in host else f"::ffff:{host}") + bytes(4)


def _peer(connection: _socket.socket) -> tuple[str, int] | None:
    """None once it is reset: its port may then be another command's, while its bytes can still be read."""
    try:
        host, port = connection.getpeername()[:2]
    except OSError:
        return None
    return host, port


def _reply(gateway: _socket.socket, milliseconds: int) -> int | None:
    """None if the time runs out or the caller has a signal to handle, which Python's `poll` would sit out."""
    watched = ctypes.create_string_buffer(_POLL_FD.pack(gateway.fileno(), _POLLIN, 0))
    if libc.poll(watched, 1, milliseconds) <= 0:
        return None
    return (gateway.recv(1) or [errno.ECONNABORTED])[0]
