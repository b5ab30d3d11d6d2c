"""The gateway's end of a connection that a broker hands over. `sandbox.broker.handover` has the steps."""

import errno
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from sandbox.ipc import protocol
from sandbox.kernel.landlock import open_exactly
from sandbox.network import proxy
from sandbox.network.connection import Link
from sandbox.network.dialer import Access
from sandbox.network.environment import PROXY_PORT
from sandbox.network.http import Refusal

_ERRORS = {403: errno.EACCES, 502: errno.ECONNREFUSED}


def serve(link: Link, access: Access, host: str, port: int) -> None:
    """At first `link.near` leads to the broker. With no port, `host` is the path of a unix socket."""
    if not port:
        _reply(link, _connect_unix(link, access, host))
        return
    try:
        carry = _route(link, access, host, port)
    except Refusal as refusal:
        _reply(link, _ERRORS.get(refusal.status, errno.EINVAL))
        return
    _reply(link, 0)
    link.replace_near(_receive(link))
    carry()


def _route(link: Link, access: Access, host: str, port: int) -> Callable[[], None]:
    if (host, port) == ("localhost", PROXY_PORT):
        return lambda: proxy.serve(link, access)
    if interception := proxy.interception_for(link, access, host, port):
        return interception.serve
    access.open_host(link, host, port, on_allowed=lambda: _reply(link, protocol.ALLOWED))
    return link.relay


def _reply(link: Link, code: int) -> None:
    with suppress(ConnectionError):  # The broker has gone ahead without it.
        protocol.send(link.near, bytes([code]))


def _receive(link: Link) -> socket.socket:
    fds: list[int] = []
    with suppress(EOFError):
        protocol.receive(link.near, 1, fds)
    if not fds:
        raise ConnectionAbortedError("the broker sent no socket")
    return socket.socket(fileno=fds[0])


def _connect_unix(link: Link, access: Access, path: str) -> int:
    with _receive(link) as client:
        try:
            access.check_socket(path)
            file = open_exactly(path)
        except Refusal:
            return errno.EACCES
        except OSError as error:
            return error.errno or errno.EIO
        try:
            return client.connect_ex(f"/proc/self/fd/{file}")
        finally:
            os.close(file)
