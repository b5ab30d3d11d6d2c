import socket
from urllib.parse import urlsplit

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from policies.grants import make_grant
from policies.permissions import Network, Permissions
from sandbox import Command
from sandbox.network import proxy
from sandbox.network.connection import Link
from sandbox.network.dialer import Access
from sandbox.network.http import Refusal, parse_target
from sandbox.network.shared import Callbacks, Shared

pieces = st.sampled_from(
    [*"@:/\\#?[].%-_ \0\t\xe9", "example.com", "A", "80", "0", "65536", "::1", "0x7f", "%00"]
)
authorities = st.lists(pieces, max_size=6).map(lambda parts: "".join(parts).encode("latin-1"))
headers = st.sampled_from(
    [b"Host: x", b"Content-Length: 3", b"Transfer-Encoding: chunked", b"Expect: 100-continue", b" x", b"\xff"]
)
requests = st.builds(
    lambda start, authority, version, lines: b"\r\n".join([start + authority + version, *lines, b"", b""]),
    st.sampled_from([b"CONNECT ", b"GET http://", b"POST https://", b"GET "]),
    authorities,
    st.sampled_from([b" HTTP/1.1", b":443 HTTP/1.0", b" HTTP/2.0"]),
    st.lists(headers, max_size=3),
)
socks_requests = authorities.map(lambda name: b"\x05\x01\x00\x05\x01\x00\x03%c%s\x00\x50" % (len(name), name))
noise = st.binary(max_size=30)


@given(authorities)
@settings(max_examples=500)
def test_a_url_that_is_accepted_means_the_same_to_another_parser(authority):
    url = b"http://" + authority
    try:
        target = parse_target(b"GET", url)
    except Refusal:
        return
    other = urlsplit(url.decode("latin-1"))
    assert (target.host.lower(), target.port) == (other.hostname, other.port or 80)
    assert target.path.startswith("/")


@given(requests | socks_requests | noise | noise.map(b"\x05\x01\x00\x05".__add__), noise)
@settings(max_examples=500, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_whatever_is_sent_to_a_closed_proxy_it_only_refuses(dns, workspace, request_bytes, tail):
    denials, (client, near) = [], socket.socketpair()
    with client, near:
        client.sendall(request_bytes + tail)
        client.shutdown(socket.SHUT_WR)
        link = Link(near)
        try:
            proxy.serve(
                link,
                Access(
                    Shared(Network(), Callbacks(on_denial=lambda denial, _: denials.append(denial))),
                    Command(0, ""),
                ),
            )
        except OSError:
            pass
        near.shutdown(socket.SHUT_WR)
        answer = client.recv(65536)
    assert answer == b"" or answer.startswith((b"HTTP/1.1 40", b"\x05"))
    assert (link.far, dns.asked) == (None, [])
    permissions = Permissions.read_only(str(workspace))
    for denial in denials:
        assert make_grant(*denial.grant, permissions, str(workspace)) == denial.grant


@pytest.mark.parametrize(
    "text",
    [
        "GET / HTTP/1.1\r\nHost: {0}\r\n\r\n",
        "GET ftp://{0}/ HTTP/1.0\r\n\r\n",
        "GET http://example.org@{0}/ HTTP/1.0\r\n\r\n",
        "GET http://{0}\\@example.org/ HTTP/1.0\r\n\r\n",
        "GET http://{0}#@example.org/ HTTP/1.0\r\n\r\n",
        "GET http://[1::2::3]/ HTTP/1.0\r\n\r\n",
        "CONNECT 127.0.0.2 HTTP/1.0\r\n\r\n",
        "CONNECT 127.0.0.2:65536 HTTP/1.0\r\n\r\n",
        "CONNECT {0}\0 HTTP/1.0\r\n\r\n",
        "CONNECT {0} HTTP/1.0\r\nContent-Length: 1\r\n\r\nx",
        "POST http://{0} HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
    ],
)
def test_an_ambiguous_request_is_refused(rig, site, text):
    assert rig(site.address).exchange(text.format(site.address).encode()).startswith(b"HTTP/1.1 400 ")
    assert site.connections == 0


def test_an_endless_head_is_refused(rig, site):
    assert b" 400 " in rig(site.address).exchange(f"GET {site.url} HTTP/1.1\r\nX: {'x' * 200_000}".encode())


def test_a_silent_client_is_dropped(rig, monkeypatch):
    monkeypatch.setattr("sandbox.network.http.REQUEST_TIMEOUT", 0.05)
    assert rig().connect().recv(1) == b""
