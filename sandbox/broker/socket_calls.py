"""Makes and connects sockets for commands.

An address lies in the caller's memory, so the broker must do the connecting, and for that it needs the
socket. It makes each one, and keeps a copy until that is connected, listens, or is closed by everyone.
"""

from __future__ import annotations

import _socket
import errno
import os
import stat
import struct

from sandbox.broker.call import CONTINUE, Answer, Call, Descriptor, Slow, check, error
from sandbox.broker.ownership import Owned
from sandbox.broker.resolve import AT_FDCWD, handle, locate, pin, pin_parent, start
from sandbox.broker.tcp_listeners import MAPPED, listeners
from sandbox.kernel import syscalls
from sandbox.kernel.syscalls import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection

    from sandbox.broker.messages import Report

UNIX, INET, INET6 = _socket.AF_UNIX, _socket.AF_INET, _socket.AF_INET6
TYPE_MASK = 0xF
MAX_ADDRESS, MAX_FILE_NAME = 128, 108
MAX_COPIES = 256  # between sweeps
LOOPBACK = {4: bytes([127, 0, 0, 1]), 16: bytes(15) + b"\1"}
HOST_SOCKET = "the host's unix sockets are closed"
HOST_LOOPBACK = "the host's loopback is closed"
DIRECT = "only the proxy leads out, and this program did not use HTTPS_PROXY or ALL_PROXY"


class Sockets:
    def __init__(
        self,
        owned: Owned,
        report: Report,
        check_new: Callable[[int, str, str], None],
        ports: Collection[int] | None,
        proxy: int = 0,
        landlocked: bool = True,
    ) -> None:
        """`ports` of the host's are open. None means a network of our own, where only files lead out."""
        self.owned = owned
        self.report = report
        self.check_new = check_new
        self.ports = ports
        self.proxy = proxy
        self.landlocked = landlocked
        self.copies: dict[str, _socket.socket] = {}
        self._room = MAX_COPIES

    def keep(self, made: _socket.socket) -> None:
        if len(self.copies) >= self._room:
            self.sweep()
        self.copies[os.readlink(handle(made.fileno()))] = made

    def find(self, call: Call, fd: int) -> tuple[str, _socket.socket | None]:
        name = os.readlink(handle(call.pin(f"fd/{fd}")))
        if not name.startswith("socket:"):
            raise error(errno.ENOTSOCK)
        return name, self.copies.get(name)

    def sweep(self) -> None:
        """Drops each copy that no command has any more. It closes with its last reference."""
        unused = set(self.copies)
        for pid in reversed(os.listdir("/proc")):
            if unused and pid.isdigit() and int(pid) != os.getpid():
                unused -= _open_files(pid)
        for name in unused:
            self.copies.pop(name, None)
        self._room = 2 * len(self.copies) + MAX_COPIES


def _open_files(pid: str) -> set[str]:
    found = set()
    try:
        for fd in os.listdir(f"/proc/{pid}/fd"):
            try:
                found.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
            except FileNotFoundError:
                continue
    except OSError:
        pass  # It has ended, or is no command of ours.
    return found


def _connection_only(family: int, kind: int) -> int:
    """A datagram can name any of the host's sockets, in memory. A sequenced packet goes only to its peer."""
    if family == UNIX and kind & TYPE_MASK in (_socket.SOCK_DGRAM, _socket.SOCK_RAW):
        return kind & ~TYPE_MASK | _socket.SOCK_SEQPACKET
    return kind


def make(sockets: Sockets, call: Call, family: int, kind: int, protocol: int) -> Answer:
    on_host = family != UNIX and sockets.ports is not None
    if on_host and kind & TYPE_MASK != _socket.SOCK_STREAM:
        raise error(errno.EPROTONOSUPPORT)
    made = _socket.socket(family, _connection_only(family, kind), protocol)
    if on_host:
        # No other machine can reach it, whatever it binds. To undo this takes CAP_NET_RAW.
        made.setsockopt(_socket.SOL_SOCKET, _socket.SO_BINDTODEVICE, b"lo")
    sockets.keep(made)
    return Descriptor(made.fileno(), bool(kind & _socket.SOCK_CLOEXEC))


def make_pair(sockets: Sockets, call: Call, family: int, kind: int, value: int) -> Answer:
    pair = [call.hold(end.detach()) for end in _socket.socketpair(family, _connection_only(family, kind))]
    numbers = [call.give(Descriptor(end, bool(kind & _socket.SOCK_CLOEXEC))) for end in pair]
    call.write(value, struct.pack("2i", *numbers))
    return 0


def _read_address(call: Call, address: int, length: int) -> tuple[int, bytes]:
    if not 2 <= length <= MAX_ADDRESS:
        raise error(errno.EINVAL)
    data = call.read(address, length)
    return struct.unpack_from("H", data)[0], data


def _file_of(data: bytes) -> str:
    """Empty for an abstract name."""
    return os.fsdecode(data[2:].partition(b"\0")[0])


def bind(sockets: Sockets, call: Call, fd: int, address: int, length: int) -> Answer:
    name, copy = sockets.find(call, fd)
    if copy is None and not sockets.landlocked:
        raise error(errno.EINVAL)  # It is connected or bound already.
    family, data = _read_address(call, address, length)
    if family == UNIX and (path := _file_of(data)):
        _bind_file(sockets, call, copy or _borrow(call, fd), path)
        return 0
    if copy is None:
        return CONTINUE  # Whatever the address becomes, Landlock lets it make no name in a shared folder.
    try:
        check(libc.bind(copy.fileno(), data, length))
    except OSError as failure:
        if failure.errno != errno.EADDRINUSE:
            raise
        sockets.sweep()  # One of our copies may be all that still holds the address.
        check(libc.bind(copy.fileno(), data, length))
    _claim(sockets, name, copy)
    return 0


def _borrow(call: Call, fd: int) -> _socket.socket:
    """A copy of a socket that the command made itself."""
    process = call.hold(syscalls.pidfd_open(call.status(b"Tgid")))
    call.confirm()
    return _socket.socket(fileno=syscalls.call("pidfd_getfd", process, fd, 0))


def _bind_file(sockets: Sockets, call: Call, copy: _socket.socket, path: str) -> None:
    if copy.family != UNIX:
        raise error(errno.EAFNOSUPPORT)
    parent, name, place = pin_parent(call, base := start(call, AT_FDCWD, path), path)
    if os.path.lexists(f"{handle(parent)}/{name}"):
        raise error(errno.EADDRINUSE)
    sockets.check_new(parent, name, place)
    call.adopt_umask()
    is_plain = base != AT_FDCWD and place == f"{locate(base)}/{path.removeprefix('./')}"
    os.fchdir(base if is_plain else parent)
    try:
        # Programs ask for the name back, so one with no link in it stays as it is. Its folders cannot move
        # meanwhile, because a rename needs the brokers' lock; or else the mounts decide where it lands.
        is_absolute = path.startswith("/") and len(os.fsencode(place)) < MAX_FILE_NAME
        copy.bind(path if is_plain else place if is_absolute else name)
    finally:
        os.chdir("/")
    # Ours cannot listen yet. If the file leads to one that does, it was swapped for a socket of the host's.
    made = call.hold(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent))
    probe = _socket.socket(UNIX, copy.type | _socket.SOCK_NONBLOCK)
    if probe.connect_ex(handle(made)) == errno.ECONNREFUSED:
        found = os.fstat(made)
        sockets.owned.add(copy.fileno(), "file", found.st_dev, found.st_ino)


def _claim(sockets: Sockets, name: str, copy: _socket.socket) -> None:
    if copy.family != UNIX:
        sockets.owned.add(copy.fileno(), name)
    elif isinstance(abstract := copy.getsockname(), bytes):
        sockets.owned.add(copy.fileno(), "abstract", copy.type, abstract)


def listen(sockets: Sockets, call: Call, fd: int) -> Answer:
    name, copy = sockets.find(call, fd)
    if copy is not None:
        _claim(sockets, name, copy)
        sockets.copies.pop(name, None)  # A thread that connects it may be first.
    return CONTINUE  # Every socket that can listen is bound to the loopback device or to a local name.


def connect(sockets: Sockets, call: Call, fd: int, address: int, length: int) -> Answer:
    name, copy = sockets.find(call, fd)
    if copy is None:
        raise error(errno.EISCONN)
    family, data = _read_address(call, address, length)
    if copy.family == UNIX:
        data = _own_unix_address(sockets, call, copy, data)
    elif sockets.ports is not None:
        if family != copy.family:
            raise error(errno.EAFNOSUPPORT)
        data = _own_tcp_address(sockets, copy, data)

    def work() -> int:
        try:
            check(libc.connect(copy.fileno(), data, len(data)))
        except OSError as failure:
            if failure.errno == errno.EINPROGRESS:
                sockets.copies.pop(name, None)
            raise
        if copy.type != _socket.SOCK_DGRAM:  # which may connect again
            sockets.copies.pop(name, None)
        return 0

    return Slow(work)


def _own_unix_address(sockets: Sockets, call: Call, copy: _socket.socket, data: bytes) -> bytes:
    path = _file_of(data)
    if not path:
        if sockets.ports is not None and not sockets.owned.has("abstract", copy.type, data[2:]):
            raise error(errno.ECONNREFUSED)
        return data
    fd, place = pin(call, start(call, AT_FDCWD, path), path)
    found = os.fstat(fd)
    if not stat.S_ISSOCK(found.st_mode):
        raise error(errno.ECONNREFUSED)
    if not sockets.owned.has("file", found.st_dev, found.st_ino):
        # The C library asks the name services' sockets first, and then reads the files.
        if not place.startswith(("/run/nscd/", "/run/systemd/", "/var/lib/sss/")):
            sockets.report("host", place, HOST_SOCKET, "")
        raise error(errno.ECONNREFUSED)  # Also right for a stale file, which its server then replaces.
    return struct.pack("H", UNIX) + handle(fd).encode()


def _own_tcp_address(sockets: Sockets, copy: _socket.socket, data: bytes) -> bytes:
    """Returns the address spelt out, as the kernel may read "any address" as another than 127.0.0.1."""
    at, size = (4, 4) if copy.family == INET else (8, 16)
    if len(data) < max(at + size, 16):
        raise error(errno.EINVAL)
    port, host = int.from_bytes(data[2:4]), data[at : at + size].removeprefix(MAPPED)
    host = host if any(host) else LOOPBACK[len(host)]
    if host != LOOPBACK[16] and not (len(host) == 4 and host[0] == 127):
        sockets.report("host", _socket.inet_ntop(INET if len(host) == 4 else INET6, host), DIRECT, "")
        raise error(errno.ENETUNREACH)
    if port == sockets.proxy and host == LOOPBACK[4]:
        _introduce(sockets, copy)
    elif port not in (sockets.ports or ()) or host not in LOOPBACK.values():
        _check_listeners(sockets, host, port)
    return data[:at] + (MAPPED + host)[-size:] + data[at + size :]


def _introduce(sockets: Sockets, copy: _socket.socket) -> None:
    """The proxy listens on the host's loopback, and serves only clients whose address is entered here."""
    if not copy.getsockname()[1]:
        copy.bind(("127.0.0.1" if copy.family == INET else "::ffff:127.0.0.1", 0))
    sockets.owned.add(copy.fileno(), "client", copy.getsockname()[1])


def _check_listeners(sockets: Sockets, host: bytes, port: int) -> None:
    wildcards = (bytes(16), bytes(len(host)))
    found = [inode for address, inode in listeners(port) if address == host or address in wildcards]
    if not all(sockets.owned.has(f"socket:[{inode}]") for inode in found):
        sockets.report("port", str(port), HOST_LOOPBACK, str(port) if host in LOOPBACK.values() else "")
        raise error(errno.ECONNREFUSED)
    if not found:
        raise error(errno.ECONNREFUSED)
