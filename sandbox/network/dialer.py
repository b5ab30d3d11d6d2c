"""Decides a command's connections to hosts and ports, and dials them. `sandbox.remotes` dials for git."""

import socket
from collections.abc import Callable, Hashable
from contextlib import suppress

from policies import grants, hosts
from policies.permissions import Grant, Network, PolicyError
from sandbox.common import threads
from sandbox.common.log import log
from sandbox.network import upstream
from sandbox.network.connection import Link
from sandbox.network.http import Refusal
from sandbox.network.questions import Decision
from sandbox.network.shared import Shared
from sandbox.values import Command, Connection, Denial, DenialKind

CONNECT_TIMEOUT = 30.0
NEXT_ADDRESS_TIMEOUT = 3.0  # while other addresses remain, so that a dead IPv6 route costs little
RETRY_TIMEOUT = 0.25  # for the lookup of a name that did not resolve the last time
MAX_ADDRESSES = 8
_LOOPBACK = ["127.0.0.1", "::1"]


class Access:
    """What one connection may do, which is what its command may."""

    def __init__(self, shared: Shared, command: Command) -> None:
        self.command = command
        self.keyring = shared.callbacks.keyring
        self.git = shared.callbacks.git
        self._shared = shared

    @property
    def network(self) -> Network:
        """As it is now, with the command's own grants."""
        return self._shared.commands.network(self.command.tag)

    def ask_user(self, key: Hashable, ask: Callable[[], bool], *, use_up: bool = False) -> Decision:
        """Waits for `ask`. The answer stands for this command and this key."""
        return self._shared.questions.ask(self.command.tag, key, ask, use_up=use_up)

    def deny(self, kind: DenialKind, target: str, rule: str, grant: Grant | None) -> Refusal:
        """Reports before the client hears, so that the denial is known by the time its command ends."""
        log(f"proxy: denied {kind} {target}: {rule}")
        if on_denial := self._shared.callbacks.on_denial:
            on_denial(Denial(kind, target, rule, grant), self.command.tag or None)
        advice = f" The user can allow it with {grants.flag(grant)}" if grant else ""
        return Refusal(403, f"The sandbox blocked {target}: {rule}.{advice}")

    def hold(self, link: Link, permitted: Callable[[Network], bool]) -> None:
        """Ties the link to a grant. Tied first and checked second, so that no update slips between."""
        link.permitted = permitted
        if not permitted(self.network):
            raise Refusal(403, "The sandbox blocked the connection: its grant was removed.")

    def check_socket(self, path: str) -> None:
        if path not in self.network.sockets:
            raise self.deny("socket", path, "the host's unix sockets are closed", Grant("socket", path))

    def open_port(self, link: Link, port: int, on_allowed: Callable[[], None] = lambda: None) -> None:
        """A port of the sandbox's loopback that is forwarded, or that leads to the host's."""
        forward = next((f for f in self.network.forwards if hosts.split_forward(f)[0] == port), None)
        if not forward and port not in self.network.ports:
            raise self.deny("port", str(port), "not an allowed port", Grant("port", str(port)))
        self.hold(link, lambda network: forward in network.forwards if forward else port in network.ports)
        _, host, far_port = hosts.split_forward(forward) if forward else (port, "localhost", port)
        try:
            addresses = _LOOPBACK if host == "localhost" else self._forwarded_to(host, far_port)
            on_allowed()
            if forward and (on_host := self._shared.callbacks.on_host):
                on_host(host, far_port)
            far = _dial(addresses, far_port)
        except Refusal:
            raise
        except OSError as error:
            if forward:
                raise self._forward_failed(forward, error) from None
            raise Refusal(502, f"Nothing answers on the host's port {port}.") from None
        if forward:
            self._shared.failed_forwards.pop(forward, None)
        link.attach(far)

    def _forward_failed(self, forward: str, error: OSError) -> Refusal:
        """The client learns only that it was refused, so the user is told: once, as clients try again."""
        _, host, port = hosts.split_forward(forward)
        if isinstance(error, socket.gaierror):
            why = f"Cannot resolve {host}: {error.strerror}. Check its spelling."
        else:
            why = (
                f"Cannot reach {hosts.join(host, port)}: {error.strerror or error}. Check that it is running."
            )
        message = f"The forward {forward} failed. {why}"
        told, self._shared.failed_forwards[forward] = self._shared.failed_forwards.get(forward), why
        if told != why and (on_notice := self._shared.callbacks.on_notice):
            on_notice(message)
        return Refusal(502, message)

    def _forwarded_to(self, host: str, port: int) -> list[str]:
        """A name may lead to a private address, but not to the host's loopback unless that is allowed."""
        found = _resolve(host, port)
        for address in found:
            local = address != host and hosts.is_loopback(hosts.normalize(address.partition("%")[0]))
            if local and not hosts.allows(self.network, address, port):
                rule = f"it resolves to the loopback address {address}"
                raise self.deny(
                    "host", hosts.join(host, port), rule, Grant("host", hosts.join(address, port))
                )
        return found[:MAX_ADDRESSES]

    def open_host(
        self,
        link: Link,
        name: str,
        port: int,
        *,
        plain: bool = False,
        admitted: Callable[[Network], bool] | None = None,
        on_allowed: Callable[[], None] = lambda: None,
    ) -> upstream.Proxy | None:
        """Attaches a socket that leads to the host, or raises Refusal.

        For `plain` HTTP the socket may lead to the user's own proxy instead, which is then returned.
        A caller that judges each request itself passes `admitted`: the host is allowed while that holds.
        """
        try:
            host = hosts.normalize(name)
        except PolicyError as error:
            raise Refusal(400, str(error)) from None
        if host == "localhost" or (host in _LOOPBACK and not hosts.allows(self.network, host, port)):
            self.open_port(link, port, on_allowed)
            return None
        target = hosts.join(host, port)
        approved = () if admitted else self._approval(host, port)

        def widened(network: Network) -> Network:
            extra = (target,) if admitted and admitted(network) else approved
            return network._replace(hosts=network.hosts + extra)

        # Only now is the name looked up: a query is itself a message to the outside.
        proxy = upstream.choose(self._shared.environ, host, port, plain)
        lookup = self._addresses_behind_proxy if proxy else self._addresses_to_dial
        addresses = lookup(widened(self.network), host, port)

        def permitted(network: Network) -> bool:
            network = widened(network)
            return hosts.allows(network, host, port) and all(
                hosts.allows_address(network, host, port, address) for address in addresses
            )

        self.hold(link, permitted)
        log(f"proxy: connecting to {target} at {'the upstream proxy' if proxy else ', '.join(addresses)}")
        on_allowed()
        if on_host := self._shared.callbacks.on_host:
            on_host(host, port)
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
        if not (ask := self._shared.callbacks.ask):
            raise self.deny("host", target, "not an allowed host", Grant("host", target))
        decision = self.ask_user((host, port), lambda: ask(Connection(host, port, self.command)))
        if not decision.approved:
            raise self.deny(
                "host", target, f"not an allowed host, and {decision.reason}", Grant("host", target)
            )
        # An answer that became a lasting grant ends with that grant.
        return () if hosts.allows(self.network, host, port) else (target,)

    def _addresses_to_dial(self, network: Network, host: str, port: int) -> list[str]:
        """Resolves once. What is returned has been checked, and is dialled as it is."""
        try:
            found = _resolve(host, port)
        except OSError as error:
            raise Refusal(502, f"Cannot resolve {host}: {error.strerror}.") from None
        allowed = [address for address in found if hosts.allows_address(network, host, port, address)]
        if not allowed:
            raise self._deny_private(host, port, found[0])
        return allowed[:MAX_ADDRESSES]

    def _addresses_behind_proxy(self, network: Network, host: str, port: int) -> list[str]:
        """The proxy picks among them itself, so all must pass. Empty if the name does not resolve here."""
        found = self._try_to_resolve(host, port)
        for address in found:
            if not hosts.allows_address(network, host, port, address):
                raise self._deny_private(host, port, address)
        return found

    def _try_to_resolve(self, host: str, port: int) -> list[str]:
        """Where only the proxy can resolve, a lookup may take seconds to fail. That is waited out once."""
        shared, found = self._shared, list[str]()
        if host not in shared.unresolved:
            try:
                return _resolve(host, port)
            except OSError:
                shared.unresolved.append(host)
                return []

        def retry() -> None:
            try:
                with suppress(OSError, ValueError):  # it fails again, or another retry was first
                    found.extend(_resolve(host, port))
                    shared.unresolved.remove(host)
            finally:
                shared.retries.release()

        if shared.retries.acquire(blocking=False):
            threads.start("lookup", retry).join(RETRY_TIMEOUT)
        return found.copy()

    def _deny_private(self, host: str, port: int, address: str) -> Refusal:
        rule = f"it resolves to the private address {address}"
        return self.deny("host", hosts.join(host, port), rule, Grant("host", hosts.join(address, port)))


def _resolve(host: str, port: int) -> list[str]:
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    except OSError as error:
        log(f"proxy: cannot resolve {host}: {error}")
        raise


def _dial(addresses: list[str], port: int) -> socket.socket:
    for address in addresses[:-1]:
        try:
            return socket.create_connection((address, port), NEXT_ADDRESS_TIMEOUT)
        except OSError:
            continue
    return socket.create_connection((addresses[-1], port), CONNECT_TIMEOUT)
