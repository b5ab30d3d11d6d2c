"""SOCKS5 (RFC 1928), CONNECT only: as a server for commands, and as a client of the user's proxy."""

import socket

from sandbox.network.connection import read_exactly
from sandbox.network.http import Refusal

VERSION = b"\x05"
SUCCEEDED, FAILED = 0, 1
# The reply for a Refusal's status: not allowed, host unreachable, and no such command or kind of address.
CODES = {403: 2, 502: 4, 405: 7, 415: 8}
_NO_LOGIN, _PASSWORD, _NO_METHOD = b"\x00", b"\x02", b"\xff"
_CONNECT, _NAME = 1, 3
_ADDRESSES = {1: (socket.AF_INET, 4), 4: (socket.AF_INET6, 16)}


def reply(code: int) -> bytes:
    return VERSION + bytes([code, 0, 1]) + bytes(6)


def read_request(client: socket.socket) -> tuple[str, int]:
    read_exactly(client, 1)
    if _NO_LOGIN not in _read_counted(client):
        client.sendall(VERSION + _NO_METHOD)
        raise ConnectionError("no common SOCKS method")
    client.sendall(VERSION + _NO_LOGIN)
    command, host, port = _read_message(client)
    if command != _CONNECT or not port:
        raise Refusal(400 if command == _CONNECT else 405, "Only SOCKS CONNECT to a port is carried.")
    return host, port


def connect(proxy: socket.socket, login: tuple[bytes, bytes] | None, host: str, port: int) -> None:
    proxy.sendall(VERSION + _counted(_NO_LOGIN + (_PASSWORD if login else b"")))
    method = read_exactly(proxy, 2)[1:]
    if method == _PASSWORD and login:
        proxy.sendall(b"\x01" + _counted(login[0]) + _counted(login[1]))
        method = read_exactly(proxy, 2)[1:]  # zero for success, as for no login
    if method != _NO_LOGIN:
        raise ConnectionError("it refused the sign-in")
    proxy.sendall(VERSION + bytes([_CONNECT, 0, _NAME]) + _counted(host.encode()) + port.to_bytes(2))
    if code := _read_message(proxy)[0]:
        raise ConnectionError(f"it answered with SOCKS error {code}")


def _read_message(peer: socket.socket) -> tuple[int, str, int]:
    """A request and a reply have one shape: a code, an address and a port."""
    version, code, _, kind = read_exactly(peer, 4)
    if version != VERSION[0] or (kind != _NAME and kind not in _ADDRESSES):
        raise Refusal(415 if version == VERSION[0] else 400, "Not a SOCKS5 message.")
    if kind == _NAME:
        host = _read_counted(peer).decode("ascii", "backslashreplace")
    else:
        family, size = _ADDRESSES[kind]
        host = socket.inet_ntop(family, read_exactly(peer, size))
    return code, host, int.from_bytes(read_exactly(peer, 2))


def _read_counted(peer: socket.socket) -> bytes:
    return read_exactly(peer, read_exactly(peer, 1)[0])


def _counted(data: bytes) -> bytes:
    if len(data) > 255:
        raise ConnectionError("a SOCKS name or password is at most 255 bytes")
    return bytes([len(data)]) + data
