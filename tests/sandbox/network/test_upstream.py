import base64
import gzip
import threading
from urllib.parse import quote

import h11
import pytest

from sandbox.network import dialer, upstream
from sandbox.network.connection import read_exactly
from tests.support.servers import Server, echo

LOGIN = "Basic " + base64.b64encode(b"me:p@ss").decode()


@pytest.fixture
def corporate(site, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"http://me:p%40ss@{site.address}")
    return site


def answering(data):
    return lambda connection: (connection.recv(65536), connection.sendall(data))


def test_plain_requests_go_to_the_users_proxy_with_its_password(corporate, rig):
    answer = rig("app.example.com").get("http://app.example.com", "Proxy-Authorization: forged\r\n")
    assert answer.endswith(b"hello")
    assert corporate.requests[0].path == "http://app.example.com/"
    assert corporate.requests[0].headers["Accept-Encoding"] == "identity"
    assert corporate.requests[0].headers.get_all("Proxy-Authorization") == [LOGIN]


def test_tunnels_go_through_it_and_the_far_end_sees_no_password(corporate, rig):
    proxy = rig("app.example.com")
    client = proxy.tunnel("APP.example.com:443")
    client.sendall(b"GET / HTTP/1.0\r\n\r\n")
    assert proxy.rest(client).endswith(b"hello")
    seen = [(request.path, request.headers["Proxy-Authorization"]) for request in corporate.requests]
    assert seen == [("app.example.com:443", LOGIN), ("/", None)]


def test_it_never_hears_of_what_is_denied(corporate, rig, dns):
    dns.names["inner.example.com"] = ["127.0.0.1"]
    proxy = rig("*.example.com")
    assert b" 403 " in proxy.get("http://example.org")
    assert b"private address" in proxy.get("http://inner.example.com")
    assert b" 400 " in proxy.exchange(b"TRACE http://app.example.com HTTP/1.0\r\n\r\n")
    assert corporate.connections == 0


def test_a_failed_lookup_does_not_end_the_check_for_private_addresses(corporate, rig, dns, monkeypatch):
    monkeypatch.setattr(dialer, "RETRY_TIMEOUT", 30)
    proxy = rig("app.example.com")
    assert proxy.get("http://app.example.com").endswith(b"hello")
    dns.names["app.example.com"] = [corporate.host]
    assert b"private address" in proxy.get("http://app.example.com")
    assert (corporate.connections, list(proxy.gateway.unresolved)) == (1, [])


def test_a_silent_resolver_holds_up_only_the_first_connection(corporate, rig, stack, monkeypatch):
    proxy, over = rig("app.example.com"), threading.Event()
    assert proxy.get("http://app.example.com").endswith(b"hello")
    stack.callback(over.set)
    monkeypatch.setattr(dialer, "_resolve", lambda *_: over.wait() and [])
    assert proxy.get("http://app.example.com").endswith(b"hello")


@pytest.mark.parametrize("status", ["503 Unavailable", "200 OK"])
@pytest.mark.parametrize("escape", [str, quote, lambda text: quote(text, "")])
def test_a_page_that_quotes_the_request_arrives_without_the_login(rig, stack, monkeypatch, status, escape):
    token = base64.b64encode(b"me:???>>>secret").decode()
    assert {"+", "/"} < set(token)
    quoted = escape(f"Basic {token}")
    page = f"You sent {quoted}, sorry"
    reply = f"HTTP/1.1 {status} {quoted}\r\nX-Sent: {quoted}\r\nContent-Length: {len(page)}\r\n\r\n{page}"
    server = stack.enter_context(Server(answering(reply.encode())))
    monkeypatch.setenv("http_proxy", f"me:{quote('???>>>')}secret@{server.address}")
    answer = rig("app.example.com").get("http://app.example.com").decode()
    assert answer.startswith(f"HTTP/1.1 {status}") and token[-8:] not in answer
    assert answer.endswith(f"You sent {'*' * len(quoted)}, sorry")


def test_the_login_is_masked_across_pieces_and_a_stream_is_not_held_up():
    proxy = upstream.Proxy("proxy.example.com", 3128, False, (b"me", b"p@ss"))
    page = f"{'.' * 200}{LOGIN}{'.' * 200}".encode()
    _, body = proxy.masked(h11.Response(status_code=503, headers=[]), (bytes([byte]) for byte in page))
    digits = LOGIN.rstrip("=").encode()
    assert b"".join(body) == page.replace(digits, b"*" * len(digits))
    _, body = proxy.masked(h11.Response(status_code=200, headers=[]), [b"data: Basic b\n", b"more"])
    assert next(body) == b"data: Basic b\n"


def test_a_compressed_error_page_is_withheld(rig, stack, monkeypatch):
    reply = b"HTTP/1.1 503 No\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(LOGIN.encode())
    monkeypatch.setenv("http_proxy", f"me:p%40ss@{stack.enter_context(Server(answering(reply))).address}")
    assert b"answered 503 with a compressed page" in rig("app.example.com").get("http://app.example.com")


def test_http_proxy_alone_carries_tunnels_and_websockets(site, rig, monkeypatch):
    monkeypatch.setenv("http_proxy", site.url)
    proxy = rig("app.example.com")
    proxy.tunnel("app.example.com:80")
    assert proxy.get("http://app.example.com:8080", "Upgrade: websocket\r\n").endswith(b"hello")
    assert [request.path for request in site.requests] == ["app.example.com:80", "app.example.com:8080", "/"]


@pytest.mark.parametrize(
    ("names", "port", "plain", "chosen"),
    [
        ("http https all", 8080, True, "http"),
        ("http https all", 80, False, "http"),
        ("http https all", 8080, False, "https"),
        ("http all", 8080, False, "all"),
        ("https", 80, False, "https"),
        ("http", 22, False, "http"),
        ("http", 443, False, None),
        ("https", 80, True, None),
    ],
)
def test_which_variable_names_the_proxy(names, port, plain, chosen):
    proxy = upstream.choose({f"{name}_proxy": name for name in names.split()}, "example.com", port, plain)
    assert (proxy and proxy.host) == chosen


def test_its_refusal_is_explained_without_its_page(rig, stack, monkeypatch):
    page = f"HTTP/1.1 407 No\r\n\r\nYou sent {LOGIN}".encode()
    monkeypatch.setenv("all_proxy", f"me:p%40ss@{stack.enter_context(Server(answering(page))).address}")
    proxy = rig("app.example.com")
    for answer in (proxy.get("http://app.example.com"), proxy.rest(proxy.knock("app.example.com:443"))):
        assert b"502" in answer and b"407" in answer and LOGIN.encode() not in answer


def test_a_server_that_speaks_first_loses_nothing(rig, stack, monkeypatch):
    monkeypatch.setenv(
        "https_proxy", stack.enter_context(Server(answering(b"HTTP/1.1 200 OK\r\n\r\nSSH"))).url
    )
    proxy = rig("app.example.com")
    assert proxy.rest(proxy.tunnel("app.example.com:22")) == b"SSH"


def test_a_socks_proxy_gets_the_login_and_the_name(rig, stack, monkeypatch):
    script = [
        (b"\x05\x02\x00\x02", b"\x05\x02"),
        (b"\x01\x02me\x02pw", b"\x01\x00"),
        (b"\x05\x01\x00\x03\x0fapp.example.com\x01\xbb", b"\x05\x00\x00\x01" + bytes(6)),
    ]

    def follow(connection):
        for expected, answer in script:
            assert read_exactly(connection, len(expected)) == expected
            connection.sendall(answer)
        echo(connection)

    monkeypatch.setenv("all_proxy", f"socks5h://me:pw@{stack.enter_context(Server(follow)).address}")
    client = rig("app.example.com").tunnel("app.example.com:443")
    client.sendall(b"hi")
    assert client.recv(2) == b"hi"


@pytest.mark.parametrize(
    "url", ["https://me:hunter2@127.0.0.2:9", "http://me:hunter2@127.0.0.2:x", "http://a..b"]
)
def test_a_proxy_that_cannot_be_used_is_named_and_not_bypassed(rig, monkeypatch, url):
    monkeypatch.setenv("HTTP_PROXY", url)
    answer = rig("app.example.com").get("http://app.example.com")
    assert b"http_proxy must be" in answer and b"hunter2" not in answer


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("", "example.com", False),
        ("", "127.0.0.2", True),
        ("*", "example.com", True),
        ("a.org, Example.com", "app.example.com", True),
        (".example.com", "example.com", True),
        ("*.example.com", "app.example.com", True),
        ("example.com", "badexample.com", False),
        ("example.com:443", "example.com", True),
        ("example.com:80", "example.com", False),
        ("10.0.0.0/8", "10.1.2.3", True),
        ("10.0.0.0/8", "11.1.2.3", False),
        ("[fd00::1]", "fd00::1", True),
    ],
)
def test_no_proxy_names_the_hosts_that_are_dialled_directly(no_proxy, host, direct):
    environ = {"HTTPS_PROXY": "proxy.example.com:3128", "NO_PROXY": no_proxy}
    assert (upstream.choose(environ, host, 443, plain=False) is None) == direct
