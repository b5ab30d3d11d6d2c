"""What the proxy reads and writes of HTTP, beyond what h11 does. Nothing here decides or dials."""

import re
import socket
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import h11

from sandbox.network.connection import CHUNK, PATIENCE, Link, finish

if TYPE_CHECKING:
    import ssl

MAX_HEAD = 64 * 1024
REQUEST_TIMEOUT = 120.0  # silence before or within a request's head
PORTS = {"http": 80, "https": 443}
WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]

Headers = list[tuple[bytes, bytes]]
Answer = h11.Response | h11.InformationalResponse  # the second only for a change of protocol

# No user name, percent sign or backslash: those are what URL parsers disagree about.
_AUTHORITY = (
    r"(?:\[(?P<v6>[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*)\]|(?P<name>[A-Za-z0-9._-]+))(?::(?P<port>[0-9]{1,5}))?"
)
_TUNNEL = re.compile(_AUTHORITY)
_URL = re.compile(rf"(?P<scheme>(?i:https?|ws))://(?P<authority>{_AUTHORITY})(?P<path>[/?].*)?")

_HOP_BY_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"upgrade",
}
_REASONS = {
    403: "Blocked by the sandbox",
    421: "Misdirected Request",
    426: "No WebSocket",
    502: "Bad Gateway",
}
_TLS_RECORD, _RECORDS = 16384, 16
_FRAMING = {b"content-length", b"transfer-encoding"}


class Refusal(OSError):
    """Ends a request, with an HTTP status and a sentence for whoever reads the client's output."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def response(self) -> bytes:
        # Many clients show only the status line, so a denial says there who denied.
        reason = _REASONS.get(self.status, "Bad Request")
        body = f"{self}\n".encode("ascii", "backslashreplace")
        head = (
            f"HTTP/1.1 {self.status} {reason}\r\nContent-Type: text/plain\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + body


class Target(NamedTuple):
    host: str
    port: int
    scheme: str = ""  # empty for a tunnel
    authority: str = ""
    path: str = ""


def parse_target(method: bytes, target: bytes) -> Target:
    tunnel = method == b"CONNECT"
    if match := (_TUNNEL if tunnel else _URL).fullmatch(target.decode("latin-1")):
        host = match["v6"] or match["name"]
        scheme = "" if tunnel else match["scheme"].lower().replace("ws", "http")
        port = int(match["port"] or PORTS.get(scheme, 0))
        if 0 < port < 65536:
            if tunnel:
                return Target(host, port)
            return Target(
                host, port, scheme, match["authority"], "/" + (match["path"] or "").removeprefix("/")
            )
    raise Refusal(400, "This is the sandbox's proxy. It takes CONNECT HOST:PORT, or a whole http(s) URL.")


def end_to_end(message: h11.Request | Answer, also: Iterable[bytes] = ()) -> Headers:
    """The headers that are meant for the other end."""
    if {name for name, _ in message.headers} >= _FRAMING:
        raise h11.RemoteProtocolError("both Content-Length and Transfer-Encoding")
    named = b",".join(value for name, value in message.headers if name == b"connection")
    dropped = {*_HOP_BY_HOP, *also, *(name.strip() for name in named.lower().split(b","))} - _FRAMING
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]


class Peer:
    """One side of an HTTP exchange."""

    def __init__(self, stream: socket.socket, role: type[h11.CLIENT | h11.SERVER]) -> None:
        self.stream = stream
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD)
        self._failure: OSError | None = None  # met while reading ahead, where the body may be whole already

    def receive(self, size: int = CHUNK) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(self.stream.recv(size))
        return event

    def response(self, size: int = CHUNK) -> Answer:
        while isinstance(event := self.receive(size), h11.InformationalResponse) and event.status_code != 101:
            pass
        if not isinstance(event, Answer):
            raise ConnectionError("closed without an answer")
        return event

    def body(self) -> Iterator[bytes]:
        while (event := self.http.next_event()) is h11.NEED_DATA or isinstance(event, h11.Data):
            if isinstance(event, h11.Data):
                yield event.data
            else:
                self.http.receive_data(self._available())

    def _available(self) -> bytes:
        """TLS gives one record a read. Gathering those that have arrived saves most of the work per piece."""
        if self._failure:
            raise self._failure
        pieces = [self.stream.recv(CHUNK)]
        if len(pieces[0]) == _TLS_RECORD:
            import ssl  # a tunnel needs none

            timeout = self.stream.gettimeout()
            self.stream.setblocking(False)
            try:
                while len(pieces) < _RECORDS and (more := self.stream.recv(_TLS_RECORD)):
                    pieces.append(more)
            except (ssl.SSLWantReadError, BlockingIOError):
                pass  # nothing more yet
            except OSError as error:
                self._failure = error
            self.stream.settimeout(timeout)
        return b"".join(pieces)

    def finished(self) -> bool:
        """Whether the exchange is complete, and the connection can carry another."""
        return self.http.our_state is h11.DONE and self.http.their_state is h11.DONE

    def send(self, event: h11.Event) -> None:
        if data := self.http.send(event):
            self.stream.sendall(data)


def serve(client: Peer, handle: Callable[[Peer, h11.Request], None]) -> None:
    """Hands over each request of one connection, and answers a Refusal."""
    try:
        while True:
            client.stream.settimeout(REQUEST_TIMEOUT)
            if not isinstance(request := client.receive(), h11.Request):
                return
            client.stream.settimeout(PATIENCE)
            handle(client, request)
            if not client.finished():
                break
            client.http.start_next_cycle()
        if client.http.their_state is h11.SEND_BODY:
            finish(client.stream, b"")
    except (Refusal, h11.ProtocolError) as error:
        refusal = error if isinstance(error, Refusal) else Refusal(400, f"Not valid HTTP: {error!s:.200}")
        if client.http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            finish(client.stream, refusal.response())


def wants_websocket(request: h11.Request) -> bool:
    return any(name == b"upgrade" and value.lower() == b"websocket" for name, value in request.headers)


def onward(request: h11.Request, authority: str) -> Headers:
    """The headers to pass on. Host is the one that was checked, so it can name no other site there."""
    if request.method.upper() == b"TRACE":  # it would echo a secret, or the upstream proxy's password
        raise Refusal(400, "TRACE is not carried.")
    return [(b"Host", authority.encode()), *end_to_end(request, (b"host", b"expect"))]


def secure(link: Link, host: str, context: "ssl.SSLContext") -> socket.socket:
    """Starts TLS with the far end, which must prove that it is `host`."""
    import ssl  # a tunnel needs none

    assert link.far
    # An end without close_notify is an error: anyone on the path could have cut the reply (RFC 9112, 9.8).
    context.options &= ~getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)
    try:
        return link.attach(context.wrap_socket(link.far, server_hostname=host, suppress_ragged_eofs=False))
    except OSError as error:
        raise Refusal(502, f"TLS to {host} failed: {error}") from None


def upload(client: Peer, origin: Peer, request: h11.Request) -> None:
    if client.http.they_are_waiting_for_100_continue:
        client.send(h11.InformationalResponse(status_code=100, headers=[]))
    event: h11.Event = request
    while True:
        try:
            origin.send(event)
        except OSError:
            origin.http.send_failed()
            return  # a server may answer and close before it has read all
        if isinstance(event, h11.EndOfMessage):
            return
        received = client.receive()
        event = received if isinstance(received, h11.Data) else h11.EndOfMessage()


def response_of(origin: Peer, authority: str) -> Answer:
    """The head of the answer, as the client should get it."""
    try:
        response = origin.response()
        headers = end_to_end(response)
    except (OSError, h11.ProtocolError):
        raise Refusal(502, f"{authority} gave no valid HTTP answer.") from None
    if response.status_code == 407:  # its page may quote our request
        raise Refusal(
            502, "The upstream proxy answered 407: it needs a user name and password that it knows."
        )
    if response.status_code == 101:
        headers += WEBSOCKET
    return type(response)(status_code=response.status_code, reason=response.reason, headers=headers)


def download(origin: Peer, client: Peer, response: Answer, body: Iterable[bytes] | None = None) -> None:
    """`body` takes the place of the origin's."""
    client.send(response)
    try:
        for data in origin.body() if body is None else body:
            client.send(h11.Data(data))
    except (OSError, h11.ProtocolError):
        if client.http.their_http_version == b"1.0":  # It has no chunks, so only a reset shows the cut.
            client.stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        raise
    client.send(h11.EndOfMessage())
