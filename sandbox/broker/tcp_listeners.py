"""Asks the kernel who listens on a TCP port. Reading /proc/net/tcp takes a hundred times as long."""

import _socket
import struct
from collections.abc import Iterator

from sandbox.broker.call import error

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, DUMP_REQUEST, LISTENING = 4, 20, 0x301, 1 << 10
HEADER = struct.Struct("=IHH8x")
REQUEST = struct.Struct("=BB2xI2s46x")
MESSAGE = struct.Struct("=4x2s2x16s44xI")
MAPPED = bytes(10) + b"\xff\xff"  # how an IPv4 address begins when written as IPv6


def listeners(port: int) -> Iterator[tuple[bytes, int]]:
    """Each listener's address, as 4 or 16 bytes, and its inode."""
    for family, size in ((_socket.AF_INET, 4), (_socket.AF_INET6, 16)):
        request = REQUEST.pack(family, _socket.IPPROTO_TCP, LISTENING, port.to_bytes(2))
        for message in _dump(request):
            found, address, inode = MESSAGE.unpack_from(message)
            if int.from_bytes(found) == port:
                yield address[:size].removeprefix(MAPPED), inode


def _dump(request: bytes) -> Iterator[bytes]:
    link = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, NETLINK_SOCK_DIAG)
    try:
        link.send(HEADER.pack(HEADER.size + len(request), SOCK_DIAG_BY_FAMILY, DUMP_REQUEST) + request)
        while data := link.recv(65536):
            while data:
                size, kind, _ = HEADER.unpack_from(data)
                if kind != SOCK_DIAG_BY_FAMILY:  # The end, or an error: both begin with a number.
                    if failure := struct.unpack_from("=i", data, HEADER.size)[0]:
                        raise error(-failure)
                    return
                yield data[HEADER.size : size]
                data = data[(size + 3) & ~3 :]
    finally:
        link.close()
