"""What belongs to this sandbox: listeners, socket files, terminals and brokers."""

import os
import select
import struct
from _blake2 import blake2b  # hashlib would load OpenSSL at every start

from sandbox.broker.call import check, read_whole
from sandbox.kernel.syscalls import libc

EPOLL_CTL_ADD, EPOLL_CTL_MOD = 1, 3
EVENT = struct.Struct("=IQ" if os.uname().machine == "x86_64" else "IQ")


class Owned:
    """A set of names, each of which lasts exactly as long as some process holds a certain file open.

    It is an epoll instance that nobody waits on. The kernel drops an entry when its file is closed
    for the last time, so a port or terminal that the host takes over is never still counted as
    ours. All brokers of one sandbox share it, so a server stays reachable after a grant.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def add(self, holder: int, *name: object) -> None:
        """A descriptor holds one name: the last that it was given."""
        event = EVENT.pack(select.EPOLLERR, _tag(name))
        try:
            check(libc.epoll_ctl(self.fd, EPOLL_CTL_ADD, holder, event))
        except FileExistsError:
            check(libc.epoll_ctl(self.fd, EPOLL_CTL_MOD, holder, event))

    def has(self, *name: object) -> bool:
        return b"data: %16x " % _tag(name) in read_whole(f"/proc/self/fdinfo/{self.fd}")


def _tag(name: tuple[object, ...]) -> int:
    return int.from_bytes(blake2b(ascii(name).encode(), digest_size=8).digest())
