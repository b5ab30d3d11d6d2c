"""What a backend provides: named protections, and confined launchers.

Commands, output, files, limits, the proxy and denials are written once, for all backends.
docs/architecture.md has the steps to add one.
"""

import _socket
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from policies.permissions import Enforced, Permissions
from policies.protections import PROTECTIONS
from sandbox.home.private_home import View
from sandbox.ipc import interpreter
from sandbox.ipc.client import Client
from sandbox.values import SandboxError
from sandbox.workspace.broker_link import BrokerLink
from sandbox.workspace.shared_folders import SharedFolders

if TYPE_CHECKING:
    import socket

    from sandbox.ipc.requests import LauncherRequest  # noqa: F401 - named in a string below


class Surroundings(NamedTuple):
    """What a launcher's commands find around them."""

    temp: str  # the private temp folder, as they see it
    home: View | None = None
    environment: Mapping[str, str] = {}  # added to each one's
    notes: Sequence[str] = ()  # what they will notice on this backend, one sentence each


class Launcher(Client["LauncherRequest"]):
    """The agent's end of one confined launcher."""

    has_udp = True

    def __init__(
        self,
        control: _socket.socket,
        around: Surroundings,
        *,
        pid: int | None = None,
        broker: BrokerLink | None = None,
    ) -> None:
        """Waits until the launcher is confined, or raises SandboxError with its reason."""
        super().__init__(control, pid)
        self.temp, self.home, self.environment = around.temp, around.home, around.environment
        self.notes = tuple(around.notes)
        self.broker = broker
        self.await_ready()

    def stale(self) -> bool:
        """Asked before each command, so it must be cheap: has the host undone a protection?"""
        return False

    def repair(self, permissions: Enforced) -> bool:
        """Restores protection for commands that still run here. If False, they are killed."""
        return True

    def tcp_socket(self, family: int) -> _socket.socket:
        """A new socket in the sandbox's network."""
        fd = self.ask_for_fd(("socket", family))
        try:
            return _socket.socket(family, _socket.SOCK_STREAM, 0, fd)
        except OSError:
            os.close(fd)
            raise

    def listen(self, port: int) -> "_socket.socket | None":
        """Where no broker runs: a listener on the sandbox's 127.0.0.1, for the proxy (port 0) or a service.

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
        if self.broker:
            self.broker.expect_end()  # It serves the launcher to the last, which may be finishing a patch.
        super().close()
        if self.home:
            self.home.close()


class Setup(NamedTuple):
    """What every backend is started with."""

    permissions: Permissions  # as the user gave them
    shared: SharedFolders
    image: str | None
    on_notice: Callable[[str], None]


class Backend:
    """One sandbox's confinement. Its launchers share one loopback and one private temp folder.

    Any method may raise SandboxError, with the cause and the fix; `auto` then tries the next backend.
    """

    name: str
    shares_loopback = False  # servers inside are on the host's loopback already: `--publish` needs no relay
    opens_sockets = False  # it lets commands connect to the granted unix sockets, with no broker
    separate_loopbacks = False  # each launcher has its own, and needs its own listeners

    def missing(self, permissions: Permissions) -> Mapping[str, str]:
        """The protections that it cannot enforce here, each with how to get it."""
        return dict.fromkeys(PROTECTIONS, "this backend does not say what it enforces")

    def brokered(self, permissions: Permissions) -> bool:
        """Whether a broker makes every change to the writable folders."""
        return False

    def narrow(self, permissions: Permissions) -> Permissions:
        """What it really delivers, if that is less. Applied before each launch."""
        return permissions

    def launch(self, permissions: Enforced) -> Launcher:
        """Starts one more launcher. Earlier ones keep running until they are closed."""
        raise SandboxError(f"the {self.name} backend starts no launcher")

    def gone(self) -> bool:
        """Whether it was killed from outside, so that the sandbox must start afresh."""
        return False

    def close(self) -> None:
        """Called once, after every launcher was closed."""


class Unconfined(Backend):
    """`danger-full-access`: the same launcher, with nothing around it."""

    name = "none"
    shares_loopback = True

    def missing(self, permissions: Permissions) -> Mapping[str, str]:
        return {}  # Nothing was promised.

    def launch(self, permissions: Enforced) -> Launcher:
        pid, control = interpreter.start("sandbox.launcher.serve", None)
        return Launcher(control, Surroundings(os.environ.get("TMPDIR") or "/tmp"), pid=pid)
