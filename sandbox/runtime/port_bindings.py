"""Connects a sandbox's loopback to the gateway: the proxy, allowed ports and published ones."""

import _socket
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from policies.paths import unique
from policies.permissions import Network
from sandbox.backends.base import Backend, Launcher
from sandbox.network import Gateway
from sandbox.values import SandboxError

if TYPE_CHECKING:
    from socket import socket


class _Listener(_socket.socket):
    """Puts off importing `socket`, which is slow, until someone connects."""

    admits: Callable[[Any], bool]

    def accept(self) -> tuple["socket", Any]:
        from socket import socket

        fd, address = self._accept()  # type: ignore[attr-defined]
        if not self.admits(address):
            os.close(fd)
            raise ConnectionRefusedError
        connection = socket(fileno=fd)
        connection.setblocking(True)
        return connection, address


class PortBindings:
    """The caller holds the sandbox's lock."""

    def __init__(self, backend: Backend, connect: Callable[[int], "socket"], **callbacks: Any) -> None:
        self.gateway = Gateway(Network(), **callbacks)
        self._backend = backend
        self._connect = connect
        self._network = Network()
        self._lent: list[Network] = []  # by commands that run with a grant of their own
        self._listening: dict[tuple[Launcher | None, int], int] = {}  # where, and the port that it got

    def open(self, launcher: Launcher, network: Network) -> int:
        """Makes the listeners that `network` needs, and returns the proxy's port."""
        for port in network.ports:
            self._listen(launcher, port)
        return self._listen(launcher, 0)

    def set(self, network: Network) -> None:
        for port in () if self._backend.shares_loopback else network.publish:
            try:
                self.gateway.publish(port, lambda port=port: self._connect(port))  # type: ignore[misc]
            except OSError as error:
                raise SandboxError(f"Cannot publish port {port}: {_why(error)}. Choose another.") from None
        self._network = network
        self._apply()

    def lend(self, network: Network) -> None:
        self._lent.append(network)
        self._apply()

    def take_back(self, network: Network) -> None:
        self._lent.remove(network)
        self._apply()

    def _apply(self) -> None:
        networks = (self._network, *self._lent)
        hosts = unique(host for network in networks for host in network.hosts)
        ports = tuple(sorted({port for network in networks for port in network.ports}))
        self.gateway.update(self._network._replace(hosts=hosts, ports=ports))

    def _listen(self, launcher: Launcher, port: int) -> int:
        place = launcher if self._backend.separate_loopbacks else None, port
        if place not in self._listening:
            try:
                made = launcher.listen(port)
            except OSError as error:
                raise SandboxError(
                    f"Cannot open port {port} inside the sandbox: {_why(error)}. Stop what listens there."
                ) from None
            self._listening[place] = made.getsockname()[1] if made else port
            if made:
                guarded = _Listener(fileno=made.detach())
                guarded.admits = self._backend.admits
                listener = cast("socket", guarded)
                self.gateway.serve_port(listener, port) if port else self.gateway.serve_proxy(listener)
        return self._listening[place]


def _why(error: OSError) -> str:
    return os.strerror(error.errno or 0).lower()
