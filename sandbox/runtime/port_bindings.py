"""Connects a sandbox's loopback to the gateway: the proxy, and allowed, forwarded or published ports."""

import _socket
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from policies import hosts
from policies.permissions import Network
from sandbox.backends.base import Backend, Launcher
from sandbox.network.environment import PROXY_PORT
from sandbox.network.gateway import Gateway
from sandbox.network.shared import UNKNOWN, Callbacks
from sandbox.values import Command, SandboxError
from sandbox.workspace.broker_link import BrokerLink

if TYPE_CHECKING:
    from socket import socket


class PortBindings:
    """The caller holds the sandbox's lock."""

    def __init__(self, backend: Backend, connect: Callable[[int], "socket"], callbacks: Callbacks) -> None:
        self.gateway = Gateway(Network(), callbacks)
        self._backend = backend
        self._connect = connect
        self._brokers: list[BrokerLink] = []
        self._listening: dict[tuple[Launcher | None, int], int] = {}  # where, and the port that it got

    def open(self, launcher: Launcher, network: Network) -> int:
        """Leads a new launcher's commands to the gateway, and returns the proxy's port."""
        if broker := launcher.broker:
            broker.gateway = self.gateway
            self._brokers = [*(other for other in self._brokers if not other.closed), broker]
            self._route()
            return PROXY_PORT
        sockets = network.sockets and not self._backend.opens_sockets
        if sockets or (network.forwards and self._backend.shares_loopback):
            flag = "--allow-socket" if sockets else "--forward"
            raise SandboxError(f"{flag} needs a broker, and none runs here. Do without it.")
        for port in _ports(network):
            self._listen(launcher, port)
        return self._listen(launcher, 0)

    def set(self, network: Network) -> None:
        self._publish(network)
        self.gateway.update(network)
        self._route()

    def begin(self, command: Command, own: Network) -> None:
        """`own` is what the command's grants add."""
        self._publish(own)
        self.gateway.commands.begin(command, own)
        if any(own):
            self._route()

    def end(self, tag: int, *, leftovers: bool) -> None:
        if self.gateway.end(tag, leftovers=leftovers):
            self._route()

    def _route(self) -> None:
        """Tells the brokers what any command may reach. The gateway decides for each command."""
        network = self.gateway.commands.network(UNKNOWN)
        for broker in self._brokers:
            broker.send(("routes", [PROXY_PORT, *_ports(network)], list(network.sockets)))

    def _publish(self, network: Network) -> None:
        for port in () if self._backend.shares_loopback else network.publish:
            try:
                self.gateway.publish(port, self._connect)
            except OSError as error:
                raise SandboxError(f"Cannot publish port {port}: {_why(error)}. Choose another.") from None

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
                self.gateway.serve(_socket.socket(fileno=made.detach()), port)
        return self._listening[place]


def _ports(network: Network) -> list[int]:
    return [*network.ports, *(hosts.split_forward(forward)[0] for forward in network.forwards)]


def _why(error: OSError) -> str:
    return os.strerror(error.errno or 0).lower()
