"""Speaks to a command: SOCKS5, CONNECT, or plain HTTP in which each request is checked by itself."""

import socket
from functools import partial
from typing import TYPE_CHECKING

import h11

from policies import hosts
from policies.errors import PolicyError
from sandbox.network import http, socks
from sandbox.network.connection import PATIENCE, Link, finish
from sandbox.network.dialer import Access
from sandbox.network.http import Peer, Refusal, Target
from sandbox.network.shared import GIT_HOST

if TYPE_CHECKING:
    from sandbox.network.interception import Interception


def serve(link: Link, access: Access) -> None:
    link.near.settimeout(http.REQUEST_TIMEOUT)
    if link.near.recv(1, socket.MSG_PEEK) == socks.VERSION:
        _serve_socks(link, access)
    else:
        http.serve(Peer(link.near, h11.SERVER), partial(_serve_request, link, access))


def _tunnel(link: Link, access: Access, host: str, port: int, accepted: bytes, early: bytes = b"") -> None:
    """Carries a whole connection. Raises Refusal only before `accepted` is sent.

    `early` is what the client sent before it heard that.
    """
    if interception := interception_for(link, access, host, port):
        if early:
            raise Refusal(400, "Wait for the answer to CONNECT before starting TLS.")
        link.near.sendall(accepted)
        interception.serve()
        return
    access.open_host(link, host, port)
    assert link.far
    link.near.settimeout(PATIENCE)
    link.near.sendall(accepted)
    link.far.sendall(early)
    link.relay()


def interception_for(link: Link, access: Access, name: str, port: int) -> "Interception | None":
    """TLS is opened only where a secret may be needed, or where a preset is all that allows the host."""
    try:
        host = hosts.normalize(name)
    except PolicyError as error:
        raise Refusal(400, str(error)) from None
    held = hosts.credentials(access.network, host, port)
    needed = any(each.has_secret for each in held) or (held and not hosts.allows(access.network, host, port))
    if not (needed and access.keyring):
        return None
    from sandbox.network.interception import Interception  # loads `cryptography`

    return Interception(link, access, access.keyring(), host, port)


def _serve_socks(link: Link, access: Access) -> None:
    try:
        _tunnel(link, access, *socks.read_request(link.near), socks.reply(socks.SUCCEEDED))
    except Refusal as refusal:
        finish(link.near, socks.reply(socks.CODES.get(refusal.status, socks.FAILED)))


def _serve_request(link: Link, access: Access, client: Peer, request: h11.Request) -> None:
    target = http.parse_target(request.method, request.target)
    if not target.scheme:
        if not isinstance(client.receive(), h11.EndOfMessage):
            raise Refusal(400, "CONNECT takes no body.")
        accepted = b"HTTP/1.1 200 Connection established\r\n\r\n"
        _tunnel(link, access, target.host, target.port, accepted, client.http.trailing_data[0])
    elif target.host == GIT_HOST and access.git:
        access.git(client, request, link, access)
    # Some clients (axios, BusyBox wget) send an https URL in the clear, and leave TLS to the proxy.
    elif target.scheme == "https" and (
        interception := interception_for(link, access, target.host, target.port)
    ):
        interception.forward(client, request, target.path)
    else:
        _forward(client, request, target, link, access)
    link.detach()


def _forward(client: Peer, request: h11.Request, target: Target, link: Link, access: Access) -> None:
    headers, path = http.onward(request, target.authority), target.path
    plain = target.scheme == "http"
    websocket = plain and http.wants_websocket(request)
    headers += http.WEBSOCKET if websocket else [(b"Connection", b"close")]
    if proxy := access.open_host(link, target.host, target.port, plain=plain and not websocket):
        path = f"http://{target.authority}{path}"
        if proxy.login:  # a compressed reply could not be masked
            headers = [(name, value) for name, value in headers if name.lower() != b"accept-encoding"]
            headers += [(b"Accept-Encoding", b"identity"), *proxy.headers()]
    assert link.far
    stream = link.far
    if not plain:
        assert access.keyring
        stream = http.secure(link, target.host.rstrip("."), access.keyring().origin_context())
    origin = Peer(stream, h11.CLIENT)
    http.upload(client, origin, h11.Request(method=request.method, target=path, headers=headers))
    response, body = http.response_of(origin, target.authority), origin.body()
    if proxy and proxy.login:
        response, body = proxy.masked(response, body)
    if isinstance(response, h11.Response):
        http.download(origin, client, response, body)
        return
    client.send(response)  # 101: from here on it is a tunnel
    link.near.sendall(origin.http.trailing_data[0])
    stream.sendall(client.http.trailing_data[0])
    link.relay()
