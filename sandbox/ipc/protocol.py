"""The launcher protocol, on unix stream sockets.

Requests come from the trusted side, so they are marshalled. Replies come from the confined side, so they
are a fixed header and plain bytes, with a bound that the reader chooses.
"""

from __future__ import annotations

import _socket
import _struct
import errno
import marshal
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any, NoReturn

READY = b"\0"  # ends set-up; anything else on the control socket is the reason why set-up failed
DONE, FAILED, EXITED = range(3)  # a reply's kind; its number is then a result, an errno or an exit code
IDLE = b"idle"  # with an exit code: nothing that this launcher started is left
NULL, TERMINAL = -1, -2  # in a spawn's `stdio`; other numbers index the descriptors that came with it
ALLOWED = 255  # the gateway's first reply to a broker about a connection; no errno is so high
MAX_FDS = 80

_LENGTH = _struct.Struct("!I")
_REPLY = _struct.Struct("!BiI")
_FD = _struct.Struct("i")
_MARSHAL_VERSION = 4  # read by every Python 3, so a container may have another one


def send(sock: _socket.socket, data: bytes, fds: Sequence[int] = ()) -> None:
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, b"".join(map(_FD.pack, fds)))] if fds else []
    # Without the flag, a host that restored SIGPIPE's default would die with its launcher.
    flags = getattr(_socket, "MSG_NOSIGNAL", 0)
    sent = sock.sendmsg([data], rights, flags)
    if sent < len(data):
        sock.sendall(memoryview(data)[sent:], flags)


def receive(sock: _socket.socket, size: int, fds: list[int]) -> bytes:
    """Exactly `size` bytes, or EOFError. Descriptors that come with them are added to `fds`."""
    parts = []
    room, flags = _socket.CMSG_SPACE(MAX_FDS * _FD.size), getattr(_socket, "MSG_CMSG_CLOEXEC", 0)
    while size:
        try:
            data, ancillary, _, _ = sock.recvmsg(min(size, 1 << 18), room, flags)
        except ConnectionError:
            raise EOFError from None
        for level, kind, packed in ancillary:
            if (level, kind) == (_socket.SOL_SOCKET, _socket.SCM_RIGHTS):
                for (fd,) in _FD.iter_unpack(packed):
                    os.set_inheritable(fd, False)
                    fds.append(fd)
        if not data:
            raise EOFError
        parts.append(data)
        size -= len(data)
    return b"".join(parts)


def send_request(sock: _socket.socket, request: object, fds: Sequence[int] = ()) -> None:
    body = marshal.dumps(request, _MARSHAL_VERSION)  # type: ignore[arg-type]
    send(sock, _LENGTH.pack(len(body)) + body, fds)


def receive_request(sock: _socket.socket) -> tuple[Any, list[int]]:
    """Only ever called on a socket whose other end is more trusted than the caller."""
    fds: list[int] = []
    (size,) = _LENGTH.unpack(receive(sock, _LENGTH.size, fds))
    return marshal.loads(receive(sock, size, fds)), fds


def send_reply(
    sock: _socket.socket, kind: int, number: int, data: bytes = b"", fds: Sequence[int] = ()
) -> None:
    try:
        send(sock, _REPLY.pack(kind, number, len(data)) + data, fds)
    except OSError:
        pass  # whoever asked has stopped listening


def send_descriptor(sock: _socket.socket, fd: int) -> None:
    """Replies with it, and closes our copy."""
    send_reply(sock, DONE, 0, fds=[fd])
    os.close(fd)


def receive_reply(sock: _socket.socket, limit: int, fds: list[int]) -> tuple[int, int, bytes]:
    """The kind, number and data of one reply. A malformed one counts as a closed socket."""
    kind, number, size = _REPLY.unpack(receive(sock, _REPLY.size, fds))
    if kind > EXITED or size > limit:
        raise EOFError
    return kind, number, receive(sock, size, fds)


def answer(control: _socket.socket, handle: Callable[[Any, _socket.socket, list[int]], None]) -> None:
    """Calls `handle` with the next request, the socket for its replies, and its other descriptors."""
    request, fds = receive_request(control)
    if not fds:
        return  # out of descriptors: the caller sees its socket close
    reply = _socket.socket(fileno=fds[0])
    try:
        handle(request, reply, fds[1:])
    except OSError as error:
        detail = f"{error.strerror or ''}\0{error.filename or ''}"
        send_reply(reply, FAILED, error.errno or errno.EIO, os.fsencode(detail)[:8192])
    except ValueError as error:
        send_reply(reply, FAILED, errno.EINVAL, os.fsencode(str(error))[:8192])
    finally:
        close_all(fds[1:])
        reply.close()


def unknown(message: NoReturn) -> NoReturn:
    """`typing.assert_never`, which the confined side cannot afford to import."""
    raise TypeError(f"unknown message {message!r}")


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
