"""Makes and binds sockets for commands.

An address lies in the caller's memory, so the broker must do the binding and connecting, and for that it
needs the socket. Where the kernel keeps every other connection inside, it borrows the few that lead out.
Elsewhere it makes each one, and keeps a copy until that is connected, listens, or is closed by everyone.
"""

from __future__ import annotations

import _socket
import errno
import os
import struct

from sandbox.broker.call import CONTINUE, Answer, Call, Descriptor, check, error
from sandbox.broker.dns import Resolver
from sandbox.broker.handover import Handover
from sandbox.broker.ownership import Owned
from sandbox.broker.resolve import AT_FDCWD, handle, locate, pin_parent, start
from sandbox.kernel import syscalls
from sandbox.kernel.syscalls import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from sandbox.broker.agent_link import AgentLink
    from sandbox.broker.confinement import Confinement

UNIX, INET, INET6 = _socket.AF_UNIX, _socket.AF_INET, _socket.AF_INET6
TYPE_MASK = 0xF
MAX_ADDRESS, MAX_FILE_NAME = 128, 108
MAX_COPIES = 256  # between sweeps


class Sockets:
    def __init__(
        self, plan: Confinement, agent: AgentLink, owned: Owned, check_new: Callable[[int, str, str], None]
    ) -> None:
        self.agent, self.owned, self.check_new = agent, owned, check_new
        self.makes_all = plan["makes_sockets"]
        self.on_host = bool(plan["host"])  # there is no network namespace
        self.has_udp = not plan["host"] or plan["host"]["udp"]
        self.landlocked = plan["abi"] > 0 or not plan["files"]
        self.ports: list[int] = []  # on the loopback, these lead to the gateway
        self.paths: list[str] = []  # and so do these unix sockets
        self.handover, self.resolver = Handover(agent), Resolver()
        self.chosen_ports: dict[str, int] = {}  # of sockets that are bound, and may yet listen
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
    on_host = family != UNIX and sockets.on_host
    if on_host and kind & TYPE_MASK != _socket.SOCK_STREAM and not sockets.has_udp:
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


def read_address(call: Call, address: int, length: int) -> tuple[int, bytes]:
    if not 2 <= length <= MAX_ADDRESS:
        raise error(errno.EINVAL)
    data = call.read(address, length)
    return struct.unpack_from("H", data)[0], data


def file_of(data: bytes) -> str:
    """Empty for an abstract name."""
    return os.fsdecode(data[2:].partition(b"\0")[0])


def bind(sockets: Sockets, call: Call, fd: int, address: int, length: int) -> Answer:
    name, copy = sockets.find(call, fd)
    if copy is None and not sockets.landlocked:
        raise error(errno.EINVAL)  # It is connected or bound already.
    family, data = read_address(call, address, length)
    if family == UNIX and (path := file_of(data)):
        _bind_file(sockets, call, copy or borrow(call, fd), path)
        return 0
    if family in (INET, INET6) and (port := int.from_bytes(data[2:4])):
        if len(sockets.chosen_ports) >= MAX_COPIES:
            del sockets.chosen_ports[next(iter(sockets.chosen_ports))]
        sockets.chosen_ports[name] = port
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


def borrow(call: Call, fd: int) -> _socket.socket:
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
    if (port := sockets.chosen_ports.pop(name, 0)) in sockets.ports:
        raise error(errno.EADDRINUSE)  # Its clients would go to the gateway.
    if port and not sockets.on_host:
        sockets.agent.send(("listening", sockets.agent.tag, port))
    if copy is not None:
        _claim(sockets, name, copy)
        sockets.copies.pop(name, None)  # A thread that connects it may be first.
    return CONTINUE  # Every socket that can listen is bound to the loopback device or to a local name.
