"""Accepts connections on the sandbox's listeners, and gives each a thread.

This file is on the start-up path, so all that handles a connection is imported at the first one.
"""

from __future__ import annotations

import os
import select
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from policies.permissions import Network
from sandbox.common.log import log
from sandbox.values import Denial, SandboxError

if TYPE_CHECKING:
    from socket import socket

    from sandbox.network.connection import Link
    from sandbox.network.dialer import Access

    Handler = Callable[[Link, Access], None]

MAX_CONNECTIONS = 400  # two descriptors each: leaves room under the usual limit of 1,024


class Gateway:
    """Owns every listener that it is given. All methods are safe from any thread."""

    def __init__(
        self,
        network: Network,
        *,
        ask_host: Callable[[str, int], bool] | None = None,
        on_host: Callable[[str, int], None] | None = None,
        on_denial: Callable[[Denial], None] | None = None,
        on_failure: Callable[[str], None] | None = None,
    ) -> None:
        """`on_failure` is told why, if the gateway stops by itself. It is closed by then."""
        self._network = network
        self._on_failure = on_failure
        self._callbacks = ask_host, on_host, on_denial
        self._environ = {name: os.environ[name] for name in os.environ if name.lower().endswith("_proxy")}
        self._lock = threading.RLock()
        self._listeners: dict[int, tuple[socket, Handler]] = {}
        self._published: dict[int, socket] = {}
        self._links: set[Link] = set()
        self._access: Access | None = None
        self._acceptor: threading.Thread | None = None
        self._woken = self._wake = -1
        self._closed = threading.Event()

    def serve_proxy(self, listener: socket) -> None:
        """HTTP, CONNECT and SOCKS5, on a listener that commands can reach."""

        def handle(link: Link, access: Access) -> None:
            from sandbox.network import proxy

            proxy.serve(link, access)

        self._listen(listener, handle)

    def serve_port(self, listener: socket, port: int) -> None:
        """Leads to `port` on the host's loopback, while the policy allows that port."""

        def handle(link: Link, access: Access) -> None:
            access.open_port(link, port)
            link.relay()

        self._listen(listener, handle)

    def publish(self, port: int, connect_inside: Callable[[], socket]) -> None:
        """Listens on the host's loopback for a sandboxed server. Raises OSError if the port is taken."""
        from socket import create_server

        def handle(link: Link, access: Access) -> None:
            access.hold(link, lambda network: port in network.publish)
            link.attach(connect_inside())
            link.relay()

        with self._lock:
            if port not in self._published:
                self._published[port] = create_server(("127.0.0.1", port))
            self._listen(self._published[port], handle)

    def update(self, network: Network) -> None:
        """Takes effect at once: connections that rest on a removed grant are cut."""
        with self._lock:
            before, self._network = self._network, network
            if self._access:
                self._access.network = network
            if set(before.hosts) - set(network.hosts):
                self.forget_answers()  # the yes that made a grant must not outlive it
            for link in self._links:
                if link.permitted(before) and not link.permitted(network):
                    link.cut()
            for port in self._published.keys() - set(network.publish):
                self._drop(self._published.pop(port))

    def forget_answers(self) -> None:
        """The user's yes or no for a host stands until this is called, at the start and end of a command."""
        if self._access:
            self._access.questions.forget()

    def close(self) -> None:
        with self._lock:
            self._shut()
            acceptor, self._acceptor = self._acceptor, None
        if acceptor:
            os.write(self._wake, b".")  # not by closing the pipe: a forked child may hold it too
            acceptor.join()
            os.close(self._wake)
            os.close(self._woken)

    def _shut(self) -> None:
        with self._lock:
            self._closed.set()
            if self._access:
                self._access.questions.close()
            for link in self._links:
                link.cut()
            for listener, _ in list(self._listeners.values()):
                self._drop(listener)

    def _listen(self, listener: socket, handle: Handler) -> None:
        with self._lock:
            if self._closed.is_set():
                listener.close()
                return
            listener.listen(2 * MAX_CONNECTIONS)
            listener.setblocking(False)
            self._listeners[listener.fileno()] = listener, handle
            if self._acceptor:
                os.write(self._wake, b".")
                return
            self._woken, self._wake = os.pipe()
            self._acceptor = threading.Thread(target=self._run, name="gateway", daemon=True)
            self._acceptor.start()

    def _drop(self, listener: socket) -> None:
        self._listeners.pop(listener.fileno(), None)
        listener.close()
        os.write(self._wake, b".")

    def _run(self) -> None:
        try:
            self._watch()
        except BaseException as error:
            log("proxy: its thread failed", error=error)
            self._shut()
            if self._on_failure:
                # From another thread: `close` joins this one, perhaps under a lock that the callback takes.
                why = f"the network proxy failed ({type(error).__name__}: {error})"
                threading.Thread(target=self._on_failure, args=(why,), daemon=True).start()

    def _watch(self) -> None:
        while not self._closed.is_set():
            poller = select.poll()
            with self._lock:
                for descriptor in (self._woken, *self._listeners):
                    poller.register(descriptor, select.POLLIN)
            for descriptor, _ in poller.poll():
                if descriptor == self._woken:
                    os.read(descriptor, 4096)
                    continue
                try:
                    self._accept(descriptor)
                except (BlockingIOError, ConnectionError):
                    pass  # the client gave up first
                except (OSError, RuntimeError) as error:
                    log(f"proxy: cannot accept a connection: {error}")
                    self._closed.wait(0.1)  # out of descriptors or threads: the backlog waits

    def _accept(self, descriptor: int) -> None:
        with self._lock:
            if descriptor not in self._listeners:
                return
            from sandbox.network.connection import Link, make_room
            from sandbox.network.dialer import Access

            if not self._access:
                make_room()
                self._access = Access(self._network, self._environ, *self._callbacks)
            listener, handle = self._listeners[descriptor]
            link = Link(listener.accept()[0])
            if len(self._links) < MAX_CONNECTIONS:
                threading.Thread(target=self._serve, args=(link, handle, self._access), daemon=True).start()
                self._links.add(link)
                return
        self._access.deny("limit", "connections", f"at most {MAX_CONNECTIONS} at once", None)
        link.close()

    def _serve(self, link: Link, handle: Handler, access: Access) -> None:
        try:
            handle(link, access)
        except (OSError, SandboxError) as error:  # a peer went away or a forward was refused: closing says so
            log(f"proxy: a connection ended: {error}")
        except Exception as error:  # closing denies this connection, and no other depends on it
            log("proxy: a connection's thread failed", error=error)
        finally:
            with self._lock:
                self._links.discard(link)
            link.close()
