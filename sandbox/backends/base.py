"""What a backend provides: named protections, and confined launchers.

Commands, output, files, limits, the proxy and denials are written once, above this line. A backend's package
has a module `backend` with a subclass of `Backend`, which `sandbox.backends.registry` lists.
"""

import _socket
import _thread
import os
import select
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from policies.permissions import Permissions
from sandbox.ipc import interpreter, protocol
from sandbox.values import SandboxError

if TYPE_CHECKING:
    import socket

    from sandbox.home.private_home import View
    from sandbox.workspace.broker_link import Link
    from sandbox.workspace.shared_folders import SharedFolders

_REPLY_SECONDS = 60


class LauncherLost(SandboxError):
    """The launcher died, hung or sent nonsense."""


class Launcher:
    """The trusted end of one confined launcher. All that it sends is untrusted and bounded."""

    sees_package = False  # commands find our own files where we do
    broker: "Link | None" = None

    def __init__(
        self,
        control: _socket.socket,
        *,
        temp: str,
        pid: int | None = None,
        environment: Mapping[str, str] | None = None,
        notes: Sequence[str] = (),
        home: "View | None" = None,
    ) -> None:
        """Waits until the launcher is confined, or raises SandboxError with its reason."""
        self.control = control
        self.temp = temp  # the private temp folder, as commands see it
        self.pid = pid  # our own child, if there is one to reap
        self.environment = dict(environment or {})  # added to each command's
        self.notes = tuple(notes)  # what a command will notice, one sentence each
        self.home = home
        self.lost = False
        self._sending = _thread.allocate_lock()
        try:
            interpreter.await_ready(control)
        except SandboxError:
            Launcher.close(self)
            raise
        control.settimeout(_REPLY_SECONDS)

    def gone(self) -> bool:
        """It never speaks unasked, so anything on the control socket is its end."""
        if not self.lost:
            poll = select.poll()
            poll.register(self.control, select.POLLIN)
            self.lost = bool(poll.poll(0))
        return self.lost

    def stale(self) -> bool:
        """Asked before each command, so it must be cheap: has the host undone a protection?"""
        return False

    def repair(self, permissions: Permissions) -> bool:
        """Restores protection for commands that still run here. If False, they are killed."""
        return True

    def tcp_socket(self, family: int) -> _socket.socket:
        """A new socket in the sandbox's network."""
        fd = self.ask_for_fd("socket", family)
        try:
            return _socket.socket(family, _socket.SOCK_STREAM, 0, fd)
        except OSError:
            os.close(fd)
            raise

    def listen(self, port: int) -> "_socket.socket | None":
        """A listener on the sandbox's 127.0.0.1, for the proxy (port 0) or for a service of the host's.

        Asked once for each port: a backend's launchers share one loopback. None means that commands reach
        that port of the host's directly.
        """
        listener = self.tcp_socket(_socket.AF_INET)
        try:
            listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            listener.bind(("127.0.0.1", port))
            listener.listen(1024)
        except OSError:
            listener.close()
            raise
        return listener

    def connect(self, port: int) -> "socket.socket":
        """A connection to a server inside, for `--publish`."""
        import socket

        for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
            inside = socket.socket(fileno=self.tcp_socket(int(family)).detach())
            code = inside.connect_ex((address, port))
            if code == 0:
                return inside
            inside.close()
        raise OSError(code, os.strerror(code))

    def close(self) -> None:
        """Ends the launcher and all that it started."""
        self.lost = True
        pid, self.pid = self.pid, None
        if self.broker:
            self.broker.expect_end()  # It serves the launcher to the last, which may be finishing a patch.
        if pid is None:
            self.control.close()
        else:
            interpreter.finish(pid, self.control)
        if self.home:
            self.home.close()

    def send(self, request: tuple[object, ...], fds: Sequence[int] = ()) -> _socket.socket:
        """Sends one request, and returns the socket on which its replies come."""
        ours, theirs = _socket.socketpair()
        try:
            with self._sending:
                protocol.send_request(self.control, request, [theirs.fileno(), *fds])
        except BaseException as error:
            ours.close()
            self.lost = True  # half a request may have gone out
            if isinstance(error, OSError):
                raise LauncherLost("the sandbox's launcher has ended") from None
            raise
        finally:
            theirs.close()
        ours.settimeout(_REPLY_SECONDS)
        return ours

    def receive(self, channel: _socket.socket, limit: int = 1 << 14) -> tuple[int, bytes, list[int]]:
        """One reply's number, data and descriptors. Raises the OSError that the launcher met."""
        fds: list[int] = []
        try:
            kind, number, data = protocol.receive_reply(channel, limit, fds)
        except (EOFError, OSError):
            protocol.close_all(fds)
            self.lost = True
            raise LauncherLost("the sandbox's launcher ended before it answered") from None
        if kind == protocol.FAILED:
            protocol.close_all(fds)
            message, _, filename = os.fsdecode(data).partition("\0")
            raise OSError(number, message or os.strerror(number), filename or None)
        return number, data, fds

    def ask(
        self, *request: object, limit: int = 1 << 14, seconds: float = _REPLY_SECONDS
    ) -> tuple[int, bytes]:
        channel = self.send(request)
        try:
            channel.settimeout(seconds)
            number, data, fds = self.receive(channel, limit)
        finally:
            channel.close()
        protocol.close_all(fds)
        return number, data

    def ask_for_fd(self, *request: object, fds: Sequence[int] = ()) -> int:
        channel = self.send(request, fds)
        try:
            _, _, fds = self.receive(channel)
        finally:
            channel.close()
        if not fds:
            raise LauncherLost("the sandbox's launcher sent no descriptor")
        protocol.close_all(fds[1:])
        return fds[0]


class Backend:
    """One sandbox's confinement. Its launchers share one loopback and one private temp folder.

    Any method may raise SandboxError, with the cause and the fix; `auto` then tries the next backend.
    """

    name: str
    shares_loopback = False  # servers inside are on the host's loopback already: `--publish` needs no relay
    separate_loopbacks = False  # each launcher has its own, and needs its own listeners

    def __init__(
        self,
        permissions: Permissions,
        *,
        image: str | None,
        shared: "SharedFolders",
        on_notice: Callable[[str], None],
    ) -> None:
        """`permissions` is as the user gave it: the survey of the workspace runs after this returns."""
        self.image = image
        self.shared = shared
        self.on_notice = on_notice

    def missing(self, permissions: Permissions) -> Mapping[str, str]:
        """The protections that it cannot enforce here, each with how to get it."""
        return {}

    def brokered(self, permissions: Permissions) -> bool:
        """Whether a broker makes every change to the writable folders."""
        return False

    def narrow(self, permissions: Permissions) -> Permissions:
        """What it really delivers, if that is less. Applied after the survey, before each launch."""
        return permissions

    def launch(self, permissions: Permissions) -> Launcher:
        """Starts one more launcher. Earlier ones keep running until they are closed."""
        raise SandboxError(f"the {self.name} backend starts no launcher")

    def admits(self, address: tuple[str, int]) -> bool:
        """Whether a client of one of its listeners is a command. Others are turned away."""
        return True

    def gone(self) -> bool:
        """Whether it was killed from outside, so that the sandbox must start afresh."""
        return False

    def close(self) -> None:
        """Called once, after every launcher was closed."""


class Unconfined(Backend):
    """`danger-full-access`: the same launcher, with nothing around it."""

    name = "none"
    shares_loopback = True

    def launch(self, permissions: Permissions) -> Launcher:
        pid, control = interpreter.start("sandbox.launcher.serve", None)
        return Launcher(control, pid=pid, temp=os.environ.get("TMPDIR") or "/tmp")
