"""Takes connections from the brokers and from its own listeners, and gives each a thread.

This file is on the start-up path, so all that handles a connection is imported at the first one.
"""

from __future__ import annotations

import _socket
import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from policies.permissions import Network
from sandbox.common import threads
from sandbox.common.log import log
from sandbox.network.shared import UNKNOWN, Callbacks, Shared, difference
from sandbox.values import SandboxError

if TYPE_CHECKING:
    from socket import socket

    from sandbox.network.connection import Link
    from sandbox.network.dialer import Access

    Handler = Callable[[Link, Access], None]

MAX_CONNECTIONS = 400  # two descriptors each: leaves room under the usual limit of 1,024
MAX_ANNOUNCING = 8


class Gateway(Shared):
    """Owns every socket that it is given. All methods are safe from any thread."""

    def __init__(self, network: Network, callbacks: Callbacks) -> None:
        super().__init__(network, callbacks)
        self._lock = threading.RLock()
        self._listeners: dict[int, tuple[_socket.socket, Handler]] = {}
        self._published: dict[int, _socket.socket] = {}
        self._links: dict[Link, int] = {}  # each with its command's tag
        self._announcing: set[int] = set()  # ports of which `on_listen` is being told
        self._acceptor: threading.Thread | None = None
        self._woken = self._wake = -1
        self._closed = threading.Event()

    def take(self, fd: int, tag: int, host: str, port: int) -> None:
        """A connection that a broker hands over. It does not block."""

        def handle(link: Link, access: Access) -> None:
            from sandbox.network import brokered

            brokered.serve(link, access, host, port)

        try:
            self._start(fd, tag, handle)
        except (OSError, RuntimeError) as error:  # Out of threads: the command finds its connection closed.
            log(f"proxy: cannot take a connection: {error}")

    def listening(self, tag: int, port: int) -> None:
        """A command starts a server. It does not block."""
        on_listen, command = self.callbacks.on_listen, self.commands.command(tag)

        def announce() -> None:
            try:
                assert on_listen
                on_listen(port, command)
            finally:
                with self._lock:
                    self._announcing.remove(port)

        with self._lock:
            known = port in self._published or port in self._announcing
            if on_listen and not known and len(self._announcing) < MAX_ANNOUNCING:
                self._announcing.add(port)
                threads.start("on_listen", announce)

    def serve(self, listener: _socket.socket, port: int = 0) -> None:
        """Where no broker runs: a listener that commands can reach, for that port or else for the proxy."""

        def handle(link: Link, access: Access) -> None:
            from sandbox.network import proxy

            if port:
                access.open_port(link, port)
                link.relay()
            else:
                proxy.serve(link, access)

        self._listen(listener, handle)

    def publish(self, port: int, connect_inside: Callable[[int], socket]) -> None:
        """Listens on the host's loopback for a sandboxed server. Raises OSError if the port is taken."""
        from socket import create_server

        def handle(link: Link, access: Access) -> None:
            access.hold(link, lambda network: port in network.publish)
            link.attach(connect_inside(port))
            link.relay()

        with self._lock:
            if port not in self._published:
                self._published[port] = create_server(("127.0.0.1", port))
            self._listen(self._published[port], handle)

    def update(self, network: Network) -> None:
        """Takes effect at once: connections that rest on a removed grant are cut."""
        if any(difference(self.commands.update(network), network)):
            self.questions.forget()  # the yes that made a grant must not outlive it
        self._cut_what_is_closed()

    def end(self, tag: int, *, leftovers: bool) -> bool:
        """A command's own grants and the answers that it got end with it. True if it had such grants."""
        self.questions.forget(tag)
        self.questions.forget(UNKNOWN)
        if had_grants := self.commands.end(tag, leftovers=leftovers):
            self._cut_what_is_closed()
        return had_grants

    def _cut_what_is_closed(self) -> None:
        with self._lock:
            for link, tag in self._links.items():
                if not link.permitted(self.commands.network(tag)):
                    link.cut()
            for port in self._published.keys() - set(self.commands.network(UNKNOWN).publish):
                self._drop(self._published.pop(port))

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
            self.questions.close()
            for link in self._links:
                link.cut()
            for listener, _ in list(self._listeners.values()):
                self._drop(listener)

    def _listen(self, listener: _socket.socket, handle: Handler) -> None:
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
            self._acceptor = threads.start("gateway", self._watch, self._failed)

    def _drop(self, listener: _socket.socket) -> None:
        self._listeners.pop(listener.fileno(), None)
        with suppress(OSError):  # macOS refuses this. On Linux, `poll` would keep it listening for a moment.
            listener.shutdown(_socket.SHUT_RDWR)
        listener.close()
        os.write(self._wake, b".")

    def _failed(self, why: str) -> None:
        self._shut()
        if on_failure := self.callbacks.on_failure:
            # From another thread: `close` joins this one, perhaps under a lock that the callback takes.
            threads.start("gateway-failure", lambda: on_failure(f"the network proxy failed ({why})"))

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
            listener, handle = self._listeners[descriptor]
            fd = listener._accept()[0]  # type: ignore[attr-defined]
        self._start(fd, UNKNOWN, handle)

    def _start(self, fd: int, tag: int, handle: Handler) -> None:
        from socket import socket

        from sandbox.network.connection import Link, make_room
        from sandbox.network.dialer import Access

        make_room()
        link, access = Link(socket(fileno=fd)), Access(self, self.commands.command(tag))
        with self._lock:
            if len(self._links) < MAX_CONNECTIONS and not self._closed.is_set():
                threads.start("connection", lambda: self._serve(link, handle, access))
                self._links[link] = tag
                return
        if not self._closed.is_set():
            access.deny("limit", "connections", f"at most {MAX_CONNECTIONS} at once", None)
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
                del self._links[link]
            link.close()
