"""HTTP to one server, kept alive, and stoppable at once from any thread.

A name look-up or a connect cannot be interrupted, so each exchange runs in a thread of its own and the
caller waits on a queue. Redirects are never followed: they would carry a key elsewhere.
"""

import json
import os
import socket
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from functools import cache
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from agent.model.errors import Aborted, ModelError, Transient, classify
from sandbox.common import threads

if TYPE_CHECKING:
    import ssl

    import httpx

MAX_REPLY = 128 << 20  # bytes; the longest answers stream about a quarter of this
CONNECT_TIMEOUT = 15.0


class Exchange:
    """One request, and its reply as it arrives."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: Mapping[str, str] = {}
        self.finished = threading.Event()
        self.abandoned = False
        self.arrivals: SimpleQueue[bytes | Exception] = SimpleQueue()

    def read(self, timeout: float) -> bytes:
        """The next bytes, or none at the end. The status and headers are known once this returns."""
        try:
            arrival = self.arrivals.get(timeout=max(timeout, 0))
        except Empty:
            raise Transient("the server went silent (stream_idle_timeout_ms sets the wait)") from None
        if isinstance(arrival, Exception):
            raise arrival
        return arrival

    def json(self, timeout: float, start: bytes | None = None) -> Any:
        """The whole body, parsed if it is JSON. A status that is no success raises."""
        chunks = [self.read(timeout) if start is None else start]
        while chunks[-1]:
            chunks.append(self.read(timeout))
        body = b"".join(chunks)
        try:
            value = json.loads(body)
        except (ValueError, RecursionError):
            value = body.decode(errors="replace").strip()
        if self.status // 100 != 2:
            raise classify(value, self.status, self.headers)
        return value


class Transport:
    def __init__(self, url: str) -> None:
        # httpx would import its own command line, and with it rich, click and pygments.
        sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
        self._pool = _pool(url)
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._last: Exchange | None = None
        self._patience = 0.05

    def send(self, url: str, headers: Iterable[tuple[str, str]] = (), body: bytes | None = None) -> Exchange:
        """POST the body, or GET without one."""
        # The last reply's closing bytes may trail its last event. A server that withholds them is not
        # waited for twice.
        if (last := self._last) and not last.finished.wait(self._patience):
            self._patience /= 10
            self.hang_up()
        exchange = self._last = Exchange()
        fields = [*headers, ("accept-encoding", "identity")]
        threads.start("model", lambda: self._run(exchange, url, fields, body))
        return exchange

    def hang_up(self) -> None:
        """Ends the exchange in flight, and so tells the server to stop generating."""
        with self._lock:
            exchange, self._last = self._last, None
            if exchange is None:
                return
            exchange.abandoned = True
            exchange.arrivals.put(Aborted())
            for connection in self._sockets:
                _shut(connection)

    def close(self) -> None:
        self.hang_up()
        self._pool.close()

    def _run(self, exchange: Exchange, url: str, headers: list[tuple[str, str]], body: bytes | None) -> None:
        import httpx

        def trace(event: str, info: dict[str, Any]) -> None:
            if event.endswith(("connect_tcp.complete", "start_tls.complete")):
                self._track(exchange, info["return_value"].get_extra_info("socket"))

        end: bytes | Exception = b""
        try:
            extensions = {"timeout": {"connect": CONNECT_TIMEOUT}, "trace": trace}
            method = "GET" if body is None else "POST"
            request = httpx.Request(method, url, headers=headers, content=body, extensions=extensions)
            _receive(self._pool.handle_request(request), exchange)
        except (httpx.HTTPError, OSError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                end = ModelError(f"{error}\nIf you trust its authority, name that in SSL_CERT_FILE.")
            else:
                end = Transient(f"the connection failed: {error or type(error).__name__}")
        except Exception as error:  # the caller must hear of it, or would wait for nothing
            end = ModelError(str(error))
        exchange.finished.set()
        exchange.arrivals.put(end)

    def _track(self, exchange: Exchange, connection: socket.socket) -> None:
        with self._lock:
            self._sockets.add(connection)
            if exchange.abandoned:
                _shut(connection)


def _receive(response: "httpx.Response", exchange: Exchange) -> None:
    exchange.status, exchange.headers = response.status_code, response.headers
    size = 0
    try:
        for chunk in response.iter_raw():
            size += len(chunk)
            if size > MAX_REPLY:
                raise ModelError(f"the reply did not end within {MAX_REPLY >> 20} MiB")
            exchange.arrivals.put(chunk)
    finally:
        response.close()


def _shut(connection: socket.socket) -> None:
    try:
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath TLS, whose state is the reader's
    except OSError:  # it is closed already
        pass


def _pool(url: str) -> "httpx.HTTPTransport":
    from urllib.request import getproxies, proxy_bypass

    import httpx

    parts = urlsplit(url)
    host = parts.hostname or ""
    proxy = None
    if not is_loopback(host) and not proxy_bypass(parts.netloc):
        proxy = getproxies().get(parts.scheme) or getproxies().get("all")
    try:
        return httpx.HTTPTransport(
            verify=_tls(parts.scheme == "https", os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR")),
            proxy=proxy if not proxy or "://" in proxy else f"http://{proxy}",
            limits=httpx.Limits(keepalive_expiry=60),
        )
    except (ValueError, ImportError, httpx.InvalidURL):  # their text may hold the proxy's password
        raise ModelError("the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY must be an http(s) URL") from None
    except OSError as error:
        raise ModelError(f"cannot load the authorities in SSL_CERT_FILE or SSL_CERT_DIR: {error}") from None


@cache
def _tls(secure: bool, *authorities: str | None) -> "ssl.SSLContext":
    """Loading the authorities takes 20 ms, so it is done once. Plain http needs none."""
    import ssl

    import httpx

    return httpx.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def is_loopback(host: str) -> bool:
    from ipaddress import ip_address

    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
