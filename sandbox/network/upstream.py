"""The user's own proxy. Its login stays on this side: no command sees it."""

import base64
import ipaddress
import re
import socket
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

import h11

from policies.hosts import join
from sandbox.network import socks
from sandbox.network.http import PORTS, Answer, Headers, Peer, Refusal
from sandbox.redaction import masked_stream

_PORTS = {"http": 80, "socks5": 1080, "socks5h": 1080}
_ALWAYS_DIRECT = ("localhost", "127.0.0.0/8", "::1")  # to a proxy, these would mean its own machine
_LONGEST_ESCAPE = len("&#x2F;")


class Proxy(NamedTuple):
    host: str
    port: int
    socks: bool
    login: tuple[bytes, bytes] | None

    @property
    def _basic(self) -> bytes:
        assert self.login
        return b"Basic " + base64.b64encode(b":".join(self.login))

    def headers(self) -> Headers:
        return [(b"Proxy-Authorization", self._basic)] if self.login else []

    def masked(self, response: Answer, body: Iterable[bytes]) -> tuple[Answer, Iterator[bytes]]:
        """A reply to a plain request, without the login: the proxy's own pages may quote the request."""
        status, fields = response.status_code, dict(response.headers)
        if status >= 400 and fields.get(b"content-encoding", b"").lower() not in (b"", b"identity"):
            raise Refusal(502, f"The upstream proxy answered {status} with a compressed page.")
        # Each sign may be escaped, for an address or for HTML.
        pattern = re.compile(
            (b".{1,%d}" % _LONGEST_ESCAPE).join(re.split(b"[ +/]", self._basic.rstrip(b"=")))
        )

        def mask(data: bytes) -> bytes:
            return pattern.sub(lambda match: b"*" * len(match[0]), data)

        pieces = masked_stream(body, mask, len(self._basic) * _LONGEST_ESCAPE)
        headers = [(name, mask(value)) for name, value in response.headers.raw_items()]
        return type(response)(status_code=status, reason=mask(response.reason), headers=headers), pieces


def choose(environ: Mapping[str, str], host: str, port: int, plain: bool) -> Proxy | None:
    """For a `plain` HTTP request, or else a tunnel. As in curl, a variable in lower case comes first."""

    def setting(name: str) -> str:
        return environ.get(name, environ.get(name.upper(), "")).strip()

    exceptions = (*_ALWAYS_DIRECT, *setting("no_proxy").lower().replace(",", " ").split())
    if any(_matches(entry, host, port) for entry in exceptions):
        return None
    for name in _variables(port, plain):
        if url := setting(name):
            return _parse(name, url)
    return None


def _variables(port: int, plain: bool) -> tuple[str, ...]:
    """The scheme's own, then all_proxy. A tunnel to any port but TLS's may carry either scheme."""
    if plain:
        return "http_proxy", "all_proxy"
    if port == PORTS["https"]:
        return "https_proxy", "all_proxy"
    if port == PORTS["http"]:
        return "http_proxy", "all_proxy", "https_proxy"
    return "https_proxy", "all_proxy", "http_proxy"


def tunnel(stream: socket.socket, proxy: Proxy, host: str, port: int) -> None:
    if proxy.socks:
        socks.connect(stream, proxy.login, host, port)
        return
    target = join(host, port).encode()
    peer = Peer(stream, h11.CLIENT)
    try:
        peer.send(h11.Request(method="CONNECT", target=target, headers=[(b"Host", target), *proxy.headers()]))
        # A byte at a time: what follows the head belongs to the tunnel.
        status = peer.response(size=1).status_code
    except h11.ProtocolError:
        raise ConnectionError("its answer is not HTTP") from None
    if status // 100 != 2:
        raise ConnectionError(f"it answered {status}")


def _parse(name: str, url: str) -> Proxy:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port or _PORTS[parts.scheme]
        if parts.hostname and parts.hostname.encode("idna") and parts.scheme in _PORTS:
            login = unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or "")
            return Proxy(parts.hostname, port, parts.scheme != "http", login if any(login) else None)
    except (ValueError, KeyError):
        pass
    # Never go round the user's proxy, and never quote a value that may hold a password.
    raise Refusal(502, f"Outside the sandbox, {name} must be http://HOST:PORT or socks5://HOST:PORT.")


def _matches(entry: str, host: str, port: int) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        suffix = "." + entry.lstrip("*.").rstrip(".")
        return entry == "*" or any(f".{name}".endswith(suffix) for name in (host, join(host, port)))
