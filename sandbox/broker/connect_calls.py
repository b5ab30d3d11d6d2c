"""Decides where a command's `connect` leads: to the sandbox's own servers, the resolver or the gateway."""

from __future__ import annotations

import _socket
import _thread
import errno
import os
import stat
import struct

from sandbox.broker import dns
from sandbox.broker.call import CONTINUE, Answer, Call, Slow, check, error
from sandbox.broker.handover import socket_address
from sandbox.broker.resolve import AT_FDCWD, handle, locate, pin, start
from sandbox.broker.socket_calls import INET, INET6, UNIX, Sockets, borrow, file_of, read_address
from sandbox.broker.tcp_listeners import MAPPED, listeners
from sandbox.kernel.syscalls import libc

LOOPBACK = {4: bytes([127, 0, 0, 1]), 16: bytes(15) + b"\1"}
HOST_SOCKET = "the host's unix sockets are closed"
HOST_LOOPBACK = "the host's loopback is closed"
# The C library asks the name services' sockets first, and then reads the files.
NAME_SERVICES = ("/run/nscd/", "/run/systemd/", "/var/lib/sss/")


def connect(sockets: Sockets, call: Call, fd: int, address: int, length: int) -> Answer:
    family, data = read_address(call, address, length)
    host, port = _destination(family, data) if family in (INET, INET6) else (b"", 0)
    path = _granted_path(sockets, call, file_of(data)) if family == UNIX and sockets.paths else ""
    to_gateway = port in sockets.ports and host in LOOPBACK.values()
    leaves = bool(host) and (to_gateway or port == dns.PORT or not _is_loopback(host))
    if not sockets.makes_all and not leaves and not path:
        return CONTINUE  # Whatever the address becomes, the network namespace and Landlock keep it inside.
    name, copy = sockets.find(call, fd)
    if copy is None and (sockets.makes_all or _is_connected(copy := borrow(call, fd))):
        raise error(errno.EISCONN)
    assert copy
    if family != copy.family and (leaves or path or sockets.on_host):
        raise error(errno.EAFNOSUPPORT)
    if path:
        answer = sockets.handover.unix(copy, path)
    elif leaves and (port == dns.PORT or copy.type == _socket.SOCK_STREAM):
        answer = _leave(sockets, copy, host, port, to_gateway)
    elif copy.family == UNIX:
        answer = _connecting(copy, _own_unix_address(sockets, call, copy, data))
    elif sockets.on_host:
        answer = _connecting(copy, _own_address(sockets, copy, host, port))
    else:
        answer = _connecting(copy, data)

    def work() -> int:
        result = answer.work()
        assert isinstance(result, int)
        if result in (0, -errno.EINPROGRESS) and copy.type != _socket.SOCK_DGRAM:  # which may connect again
            sockets.copies.pop(name, None)
        return result

    return Slow(work)


def _destination(family: int, data: bytes) -> tuple[bytes, int]:
    """The address as 4 or 16 bytes, and the port. "Any address" means the loopback."""
    at, size = (4, 4) if family == INET else (8, 16)
    if len(data) < max(at + size, 16):
        raise error(errno.EINVAL)
    host = data[at : at + size].removeprefix(MAPPED)
    return host if any(host) else LOOPBACK[len(host)], int.from_bytes(data[2:4])


def _is_loopback(host: bytes) -> bool:
    return host == LOOPBACK[16] or (len(host) == 4 and host[0] == 127)


def _text(host: bytes) -> str:
    return _socket.inet_ntop(INET if len(host) == 4 else INET6, host)


def _is_connected(copy: _socket.socket) -> bool:
    try:
        copy.getpeername()
    except OSError:
        return False
    return copy.type != _socket.SOCK_DGRAM


def _connecting(copy: _socket.socket, address: bytes) -> Slow:
    def work() -> int:
        try:
            return check(libc.connect(copy.fileno(), address, len(address)))
        except BlockingIOError as failure:
            return -(failure.errno or errno.EAGAIN)

    return Slow(work)


def _leave(sockets: Sockets, copy: _socket.socket, host: bytes, port: int, to_gateway: bool) -> Slow:
    loopback = _text(LOOPBACK[len(host)])
    if copy.type == _socket.SOCK_DGRAM:
        # c-ares takes a reply only from the address that it asked. We can bind one such as 127.0.0.53.
        server = _text(host) if host[:-1] == LOOPBACK[4][:-1] else loopback
        return _connecting(copy, socket_address(copy.family, server, sockets.resolver.udp_port(server)))
    if to_gateway or port != dns.PORT:
        name = "localhost" if to_gateway else sockets.resolver.name_of(host) or _text(host)
        return sockets.handover.tcp(copy, loopback, name, port)

    def work() -> int:
        result, far = sockets.handover.pair(copy, loopback)
        try:
            _thread.start_new_thread(sockets.resolver.serve_tcp, (far,))
        except RuntimeError:
            raise error(errno.EAGAIN) from None
        return result

    return Slow(work)


def _granted_path(sockets: Sockets, call: Call, path: str) -> str:
    """Only chooses the route. The gateway checks the grant, and opens the path without following links."""
    if not path:
        return ""
    folder = "/" if path.startswith("/") else locate(start(call, AT_FDCWD, path))
    place = os.path.realpath(os.path.join(folder, path))
    return place if place in sockets.paths else ""


def _own_unix_address(sockets: Sockets, call: Call, copy: _socket.socket, data: bytes) -> bytes:
    path = file_of(data)
    if not path:
        if sockets.on_host and not sockets.owned.has("abstract", copy.type, data[2:]):
            raise error(errno.ECONNREFUSED)
        return data
    fd, place = pin(call, start(call, AT_FDCWD, path), path)
    found = os.fstat(fd)
    if not stat.S_ISSOCK(found.st_mode):
        raise error(errno.ECONNREFUSED)
    if not sockets.owned.has("file", found.st_dev, found.st_ino):
        if sockets.on_host and not place.startswith(NAME_SERVICES):
            sockets.agent.report("socket", place, HOST_SOCKET, place)
        raise error(errno.ECONNREFUSED)  # Also right for a stale file, which its server then replaces.
    return struct.pack("H", UNIX) + handle(fd).encode()


def _own_address(sockets: Sockets, copy: _socket.socket, host: bytes, port: int) -> bytes:
    """On the host's loopback, where only the sandbox's own servers may answer."""
    if not _is_loopback(host):
        raise error(errno.ENETUNREACH)
    if copy.type == _socket.SOCK_STREAM:
        wildcards = (bytes(16), bytes(len(host)))
        found = [inode for address, inode in listeners(port) if address == host or address in wildcards]
        if not all(sockets.owned.has(f"socket:[{inode}]") for inode in found):
            grant = str(port) if host in LOOPBACK.values() else ""
            sockets.agent.report("port", str(port), HOST_LOOPBACK, grant)
            raise error(errno.ECONNREFUSED)
        if not found:
            raise error(errno.ECONNREFUSED)
    return socket_address(copy.family, _text(host), port)
