"""What the proxy reads and writes of HTTP, beyond what h11 does. Nothing here decides or dials."""

import re
import socket
from collections.abc import Iterable
from typing import NamedTuple

import h11

from sandbox.network.connection import CHUNK

MAX_HEAD = 64 * 1024
PORTS = {"http": 80, "https": 443}

Headers = list[tuple[bytes, bytes]]

# No user name, percent sign or backslash: those are what URL parsers disagree about.
_AUTHORITY = (
    r"(?:\[(?P<v6>[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*)\]|(?P<name>[A-Za-z0-9._-]+))(?::(?P<port>[0-9]{1,5}))?"
)
_TUNNEL = re.compile(_AUTHORITY)
_URL = re.compile(rf"(?P<scheme>(?i:https?))://(?P<authority>{_AUTHORITY})(?P<path>[/?].*)?")

_HOP_BY_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"upgrade",
}
_FRAMING = {b"content-length", b"transfer-encoding"}


class Refusal(OSError):
    """Ends a request, with an HTTP status and a sentence for whoever reads the client's output."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def response(self) -> bytes:
        # Many clients show only the status line, so a denial says there who denied.
        reason = {403: "Blocked by the sandbox", 502: "Bad Gateway"}.get(self.status, "Bad Request")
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
        scheme = "" if tunnel else match["scheme"].lower()
        port = int(match["port"] or PORTS.get(scheme, 0))
        if 0 < port < 65536:
            if tunnel:
                return Target(host, port)
            return Target(
                host, port, scheme, match["authority"], "/" + (match["path"] or "").removeprefix("/")
            )
    raise Refusal(400, "This is the sandbox's proxy. It takes CONNECT HOST:PORT, or a whole http(s) URL.")


def end_to_end(message: h11.Request | h11.Response, also: Iterable[bytes] = ()) -> Headers:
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

    def receive(self, size: int = CHUNK) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(self.stream.recv(size))
        return event

    def response(self, size: int = CHUNK) -> h11.Response:
        while isinstance(event := self.receive(size), h11.InformationalResponse):
            pass
        if not isinstance(event, h11.Response):
            raise ConnectionError("closed without an answer")
        return event

    def send(self, event: h11.Event) -> None:
        if data := self.http.send(event):
            self.stream.sendall(data)
