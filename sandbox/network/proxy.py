"""Speaks to a command: SOCKS5, CONNECT, or plain HTTP in which each request is checked by itself."""

import socket

import h11

from sandbox.network import socks
from sandbox.network.connection import PATIENCE, Link
from sandbox.network.dialer import Access
from sandbox.network.http import Peer, Refusal, Target, end_to_end, parse_target

REQUEST_TIMEOUT = 120.0  # silence before or within a request's head


def serve(link: Link, access: Access) -> None:
    link.near.settimeout(REQUEST_TIMEOUT)
    if link.near.recv(1, socket.MSG_PEEK) == socks.VERSION:
        _serve_socks(link, access)
        return
    client = Peer(link.near, h11.SERVER)
    try:
        while _serve_request(client, link, access):
            link.detach()
            link.near.settimeout(REQUEST_TIMEOUT)
            client.http.start_next_cycle()
    except (Refusal, h11.ProtocolError) as error:
        refusal = error if isinstance(error, Refusal) else Refusal(400, f"Not valid HTTP: {error!s:.200}")
        if client.http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            link.finish(refusal.response())


def _serve_socks(link: Link, access: Access) -> None:
    try:
        access.open_host(link, *socks.read_request(link.near))
    except Refusal as refusal:
        codes = {403: socks.NOT_ALLOWED, 502: socks.UNREACHABLE}
        link.finish(socks.reply(codes.get(refusal.status, socks.FAILED)))
        return
    link.near.settimeout(PATIENCE)
    link.near.sendall(socks.reply(socks.SUCCEEDED))
    link.relay()


def _serve_request(client: Peer, link: Link, access: Access) -> bool:
    """True if the connection can take another request."""
    request = client.receive()
    if not isinstance(request, h11.Request):
        return False
    target = parse_target(request.method, request.target)
    link.near.settimeout(PATIENCE)
    if target.scheme:
        _forward(client, request, target, link, access)
        return client.http.our_state is h11.DONE and client.http.their_state is h11.DONE
    if not isinstance(client.receive(), h11.EndOfMessage):
        raise Refusal(400, "CONNECT takes no body.")
    access.open_host(link, target.host, target.port)
    assert link.far
    link.near.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
    link.far.sendall(client.http.trailing_data[0])
    link.relay()
    return False


def _forward(client: Peer, request: h11.Request, target: Target, link: Link, access: Access) -> None:
    if request.method.upper() == b"TRACE":
        raise Refusal(400, "TRACE is not carried.")  # it would echo the upstream proxy's password
    # Host comes from the URL that is checked, so that it cannot name another site on the same server.
    headers = [(b"Host", target.authority.encode()), *end_to_end(request, (b"host", b"expect"))]
    headers.append((b"Connection", b"close"))
    path = target.path
    if proxy := access.open_host(link, target.host, target.port, plain=target.scheme == "http"):
        path = f"http://{target.authority}{path}"
        headers += proxy.headers()
    origin = Peer(_stream(link, target), h11.CLIENT)
    _upload(client, origin, h11.Request(method=request.method, target=path, headers=headers))
    try:
        response = origin.response()
        headers = end_to_end(response)
    except (OSError, h11.ProtocolError):
        raise Refusal(502, f"{target.authority} gave no valid HTTP answer.") from None
    if response.status_code == 407:  # its page may quote our request
        raise Refusal(
            502, "The upstream proxy answered 407: it needs a user name and password that it knows."
        )
    client.send(h11.Response(status_code=response.status_code, reason=response.reason, headers=headers))
    while isinstance(event := origin.receive(), h11.Data):
        client.send(event)
    client.send(h11.EndOfMessage())
    if client.http.their_state is h11.SEND_BODY:
        link.finish(b"")


def _stream(link: Link, target: Target) -> socket.socket:
    """Some clients (axios, BusyBox wget) send an https URL in the clear, and leave TLS to the proxy."""
    assert link.far
    if target.scheme == "http":
        return link.far
    import ssl

    try:
        context = ssl.create_default_context()
        return link.attach(context.wrap_socket(link.far, server_hostname=target.host.rstrip(".")))
    except OSError as error:
        raise Refusal(502, f"TLS to {target.authority} failed: {error}") from None


def _upload(client: Peer, origin: Peer, request: h11.Request) -> None:
    if client.http.they_are_waiting_for_100_continue:
        client.send(h11.InformationalResponse(status_code=100, headers=[]))
    event: h11.Event = request
    while True:
        try:
            origin.send(event)
        except OSError:
            return  # a server may answer and close before it has read all
        if isinstance(event, h11.EndOfMessage):
            return
        received = client.receive()
        event = received if isinstance(received, h11.Data) else h11.EndOfMessage()
