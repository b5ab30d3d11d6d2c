"""Decides each connection and dials it. Every byte that leaves the sandbox leaves by a socket made here."""

import socket
from collections import deque
from collections.abc import Callable, Mapping
from typing import Literal

from policies import hosts
from policies.permissions import Grant, Network, PolicyError
from sandbox.common.log import log
from sandbox.network import upstream
from sandbox.network.connection import Link
from sandbox.network.http import Refusal
from sandbox.network.questions import Questions
from sandbox.values import Denial

CONNECT_TIMEOUT = 30.0
NEXT_ADDRESS_TIMEOUT = 3.0  # while other addresses remain, so that a dead IPv6 route costs little
MAX_ADDRESSES = 8
_LOOPBACK = ["127.0.0.1", "::1"]


class Access:
    def __init__(
        self,
        network: Network,
        environ: Mapping[str, str],
        ask_host: Callable[[str, int], bool] | None,
        on_host: Callable[[str, int], None] | None,
        on_denial: Callable[[Denial], None] | None,
    ) -> None:
        self.network = network
        self.questions = Questions(ask_host)
        self._environ = environ
        self._unresolved: deque[str] = deque(maxlen=256)
        self._on_host = on_host
        self._on_denial = on_denial

    def deny(
        self, kind: Literal["host", "port", "limit"], target: str, rule: str, grant: Grant | None
    ) -> Refusal:
        """Reports before the client hears, so that the denial is known by the time its command ends."""
        log(f"proxy: denied {kind} {target}: {rule}")
        if self._on_denial:
            self._on_denial(Denial(kind, target, rule, grant))
        advice = f" The user can allow it with --allow-{grant.kind} {grant.target}" if grant else ""
        return Refusal(403, f"The sandbox blocked {target}: {rule}.{advice}")

    def hold(self, link: Link, permitted: Callable[[Network], bool]) -> None:
        """Ties the link to a grant. Tied first and checked second, so that no update slips between."""
        link.permitted = permitted
        if not permitted(self.network):
            raise Refusal(403, "The sandbox blocked the connection: its grant was removed.")

    def open_port(self, link: Link, port: int) -> None:
        if port not in self.network.ports:
            raise self.deny("port", str(port), "not an allowed port", Grant("port", str(port)))
        self.hold(link, lambda network: port in network.ports)
        try:
            link.attach(_dial(_LOOPBACK, port))
        except OSError:
            raise Refusal(502, f"Nothing answers on the host's port {port}.") from None

    def open_host(self, link: Link, name: str, port: int, *, plain: bool = False) -> upstream.Proxy | None:
        """Attaches a socket that leads to the host, or raises Refusal.

        For `plain` HTTP the socket may lead to the user's own proxy instead, which is then returned.
        """
        try:
            host = hosts.normalize(name)
        except PolicyError as error:
            raise Refusal(400, str(error)) from None
        if host == "localhost" or (host in _LOOPBACK and not hosts.allows(self.network, host, port)):
            self.open_port(link, port)  # from a client that ignores no_proxy
            return None
        target = hosts.join(host, port)
        approved = self._approval(host, port)

        def widened(network: Network) -> Network:
            return network._replace(hosts=network.hosts + approved)

        # Only now is the name looked up: a query is itself a message to the outside.
        proxy = upstream.choose(self._environ, host, port, plain)
        addresses = self._addresses(widened(self.network), host, port, required=not proxy)

        def permitted(network: Network) -> bool:
            network = widened(network)
            return hosts.allows(network, host, port) and all(
                hosts.allows_address(network, host, port, address) for address in addresses
            )

        self.hold(link, permitted)
        log(f"proxy: connecting to {target} at {'the upstream proxy' if proxy else ', '.join(addresses)}")
        if self._on_host:
            self._on_host(host, port)
        try:
            if proxy is None:
                link.attach(_dial(addresses, port))
                return None
            far = link.attach(socket.create_connection((proxy.host, proxy.port), CONNECT_TIMEOUT))
            if plain and not proxy.socks:
                return proxy
            upstream.tunnel(far, proxy, host, port)
        except Refusal:
            raise
        except OSError as error:
            log(f"proxy: cannot reach {target}: {error}")
            way = " through the upstream proxy" if proxy else ""
            raise Refusal(502, f"Cannot reach {target}{way}: {error.strerror or error}.") from None
        return None

    def _approval(self, host: str, port: int) -> tuple[str, ...]:
        """The patterns that the user's answer adds for this connection: none if it needs no question."""
        if hosts.allows(self.network, host, port):
            return ()
        target = hosts.join(host, port)
        if rule := self.questions.refusal(host, port):
            raise self.deny("host", target, rule, Grant("host", target))
        # An answer that became a lasting grant ends with that grant.
        return () if hosts.allows(self.network, host, port) else (target,)

    def _addresses(self, network: Network, host: str, port: int, *, required: bool) -> list[str]:
        """Resolves once. What is returned has been checked, and is dialled as it is."""
        if not required and host in self._unresolved:
            return []
        try:
            found = [str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        except OSError as error:
            log(f"proxy: cannot resolve {host}: {error}")
            if required:
                raise Refusal(502, f"Cannot resolve {host}: {error.strerror}.") from None
            # Behind a proxy, often only the proxy can resolve, and a lookup here takes seconds to fail.
            self._unresolved.append(host)
            return []
        allowed = [address for address in found if hosts.allows_address(network, host, port, address)]
        # A proxy picks among the addresses itself, so there all of them must pass.
        if not allowed or (not required and allowed != found):
            private = next(address for address in found if address not in allowed)
            rule = f"it resolves to the private address {private}"
            raise self.deny("host", hosts.join(host, port), rule, Grant("host", hosts.join(private, port)))
        return allowed[:MAX_ADDRESSES]


def _dial(addresses: list[str], port: int) -> socket.socket:
    for address in addresses[:-1]:
        try:
            return socket.create_connection((address, port), NEXT_ADDRESS_TIMEOUT)
        except OSError:
            continue
    return socket.create_connection((addresses[-1], port), CONNECT_TIMEOUT)
