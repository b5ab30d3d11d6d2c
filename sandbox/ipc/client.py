"""The agent's end of a child that serves requests. All that the child sends is untrusted and bounded."""

import os
import select
import threading
from _socket import socket, socketpair
from collections.abc import Sequence
from typing import Generic, TypeVar

from sandbox.ipc import interpreter, protocol
from sandbox.values import SandboxError

Request = TypeVar("Request")
_REPLY_SECONDS = 60


class ChildLost(SandboxError):
    """The child died, hung or sent nonsense."""


class Client(Generic[Request]):
    """Safe from any thread. Each request has a socket of its own for its replies."""

    def __init__(self, control: socket, pid: int | None) -> None:
        self.control = control
        self.pid = pid  # if it is ours to reap
        self.lost = False  # only ever set
        self._sending = threading.Lock()

    def await_ready(self) -> None:
        """Waits until it has set itself up. Otherwise closes it, and raises SandboxError with its reason."""
        try:
            interpreter.await_ready(self.control)
        except SandboxError:
            self.close()
            raise
        self.control.settimeout(_REPLY_SECONDS)

    def gone(self) -> bool:
        """It never speaks unasked, so anything on the control socket is its end."""
        if not self.lost:
            poll = select.poll()
            poll.register(self.control, select.POLLIN)
            if poll.poll(0):
                self.lost = True
        return self.lost

    def close(self) -> None:
        """Ends it and all that it started."""
        self.lost = True
        pid, self.pid = self.pid, None
        if pid is None:
            self.control.close()
        else:
            interpreter.finish(pid, self.control)

    def send(self, request: Request, fds: Sequence[int] = ()) -> socket:
        """Returns the socket on which the replies come."""
        ours, theirs = socketpair()
        try:
            with self._sending:
                protocol.send_request(self.control, request, [theirs.fileno(), *fds])
        except BaseException as error:
            ours.close()
            self.lost = True  # half a request may have gone out
            if isinstance(error, OSError):
                raise ChildLost("the sandbox's launcher has ended") from None
            raise
        finally:
            theirs.close()
        ours.settimeout(_REPLY_SECONDS)
        return ours

    def receive(self, channel: socket, limit: int = 1 << 14) -> tuple[int, bytes, list[int]]:
        """One reply's number, data and descriptors. Raises the OSError that the child met."""
        fds: list[int] = []
        try:
            kind, number, data = protocol.receive_reply(channel, limit, fds)
        except (EOFError, OSError):
            protocol.close_all(fds)
            self.lost = True
            raise ChildLost("the sandbox's launcher ended before it answered") from None
        if kind == protocol.FAILED:
            protocol.close_all(fds)
            message, _, filename = os.fsdecode(data).partition("\0")
            raise OSError(number, message or os.strerror(number), filename or None)
        return number, data, fds

    def ask(
        self, request: Request, *, limit: int = 1 << 14, seconds: float = _REPLY_SECONDS
    ) -> tuple[int, bytes]:
        channel = self.send(request)
        try:
            channel.settimeout(seconds)
            number, data, fds = self.receive(channel, limit)
        finally:
            channel.close()
        protocol.close_all(fds)
        return number, data

    def ask_for_fd(self, request: Request, fds: Sequence[int] = ()) -> int:
        channel = self.send(request, fds)
        try:
            _, _, fds = self.receive(channel)
        finally:
            channel.close()
        if not fds:
            raise ChildLost("the sandbox's launcher sent no descriptor")
        protocol.close_all(fds[1:])
        return fds[0]
