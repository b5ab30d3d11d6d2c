"""The proxy's side of credentials, with the pitfalls that other products have met."""

import gzip
import http.client
import os
import socket
import ssl
import sys
import threading

import psutil
import pytest

from policies import Credential, Permissions
from policies.tables.presets import PRESETS
from sandbox.credentials import helpers
from sandbox.credentials import trust as trusted
from sandbox.credentials.keyring import Keyring
from sandbox.network.gateway import Gateway
from sandbox.network.shared import Callbacks
from tests.support.servers import Site
from tests.support.tls import TOKEN, Service, basic, trust

FETCH = "application/x-git-upload-pack-request"


class Proxy:
    """A gateway for these options, and a client that holds what a command would."""

    def __init__(self, stack, permissions):
        self.stack, self.permissions, self.denials, self.uses, self.learned = stack, permissions, [], [], []
        self.keyring = Keyring(lambda: permissions, lambda use: self.uses.append(use), self.learned.append)
        self.files = {}
        self.variables = self.keyring.variables(permissions, {}, self.put)
        self.placeholder = self.variables.get("TOKEN")
        callbacks = Callbacks(
            on_denial=lambda denial, _: self.denials.append(denial), keyring=lambda: self.keyring
        )
        self.gateway = Gateway(permissions.network, callbacks)
        stack.callback(self.gateway.close)
        stack.callback(self.keyring.close)
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.gateway.serve(listener)
        self.context = ssl.create_default_context(cadata=self.files["ca.pem"].decode())
        self.context.verify_flags |= ssl.VERIFY_X509_STRICT  # as in Python 3.13

    def put(self, name, data):
        self.files[name] = data
        return name

    def connect(self, address):
        client = http.client.HTTPSConnection("127.0.0.1", self.port, context=self.context, timeout=30)
        client.set_tunnel(address)
        self.stack.callback(client.close)
        return client

    def ask(self, service, method="GET", path="/", body=None, client=None, **headers):
        headers.setdefault("Authorization", f"Bearer {self.placeholder}")
        client = client or self.connect(service.named)
        client.request(method, path, body, {k.replace("_", "-"): v for k, v in headers.items() if v})
        response = client.getresponse()
        response.text = response.read().decode("latin-1")
        return response

    def raw(self, data):
        client = self.stack.enter_context(socket.create_connection(("127.0.0.1", self.port), 30))
        client.sendall(data)
        return client


@pytest.fixture
def new_service(stack, monkeypatch, outside):
    monkeypatch.setattr(trusted, "_SYSTEM_BUNDLES", (os.devnull,))  # loading them is most of a test's time
    monkeypatch.setattr(trusted, "_bundles", lambda given: (given.get("SSL_CERT_FILE", ""),))
    monkeypatch.setenv("TOKEN", TOKEN)

    def new(*args, **options):
        service = stack.enter_context(Service(*args, **options))
        trust(monkeypatch, outside, service)
        return service

    return new


@pytest.fixture
def service(new_service):
    return new_service()


@pytest.fixture
def start(stack, workspace, service):
    def start(*credentials, options=None, **fields):
        own = Credential("forge", (service.address,), **{"env": "TOKEN"} | fields)
        given = {"credentials": credentials or [own], "read": "all"} | (options or {})
        return Proxy(stack, Permissions.workspace_write(workspace, **given))

    return start


def test_the_placeholder_is_swapped_in_each_usual_form_over_one_connection(start, service):
    proxy = start()
    held, client = proxy.placeholder, proxy.connect(service.address)
    assert held != TOKEN and held.startswith("ghp_") and len(held) == len(TOKEN)
    for form in (
        "Bearer {}".format,
        "token {}".format,
        str,
        lambda t: basic("me", t),
        lambda t: basic(t, ""),
    ):
        assert proxy.ask(service, path="/?page=2", client=client, Authorization=form(held)).text == "private"
        assert service.requests[-1].headers["Authorization"] == form(TOKEN)
    proxy.ask(service, client=client, Authorization=None, X_Api_Key=held)
    assert service.requests[-1].headers["X-Api-Key"] == TOKEN
    assert service.connections == 1
    assert set(proxy.uses) == {("forge", service.host, service.port, "GET", "/")} and len(proxy.uses) == 6
    assert set(proxy.learned) == {TOKEN}


def test_a_named_header_is_the_only_one(start, service):
    proxy = start(header="X-Own")
    proxy.ask(service, X_Own=proxy.placeholder)
    headers = service.requests[0].headers
    assert (headers["X-Own"], headers["Authorization"]) == (TOKEN, f"Bearer {proxy.placeholder}")


def test_a_placeholder_anywhere_else_stays_one(start, service, new_service, monkeypatch):
    other = new_service()
    monkeypatch.setenv("OTHER", "another-secret-1234")
    proxy = start(f"TOKEN={service.address}", f"OTHER={other.address}")
    held = proxy.placeholder
    assert proxy.ask(other).status == 401
    proxy.ask(service, "POST", f"/{held}?t={held}", held, Authorization=None, User_Agent=held, Cookie=held)
    for value in (f"Bearer {held}x", f"Bearer x{held}", f'Digest a="b", {held}', basic("me", f"{held}!")):
        assert proxy.ask(service, Authorization=value).status == 401
    assert service.requests[0].text.count(held) == 5
    assert not any(TOKEN in seen.text for seen in (*service.requests, *other.requests)) and not proxy.uses


def test_requests_are_held_to_the_rules(start, service):
    proxy = start(allow=["GET /repos/acme/**", "POST /repos/acme/shop/pulls", "GET /@acme%2f*"])
    for method, path in ("GET", "/repos/acme/a"), ("POST", "/repos/acme/shop/pulls"), ("GET", "/@acme%2fui"):
        assert proxy.ask(service, method, path).status == 404
    refused = [
        {"method": "DELETE", "path": "/repos/acme/shop"},
        {"method": "DELETE", "path": "/repos/acme/shop", "Authorization": None},
        {"path": "/repos/acme/%2e%2e/other"},
        {"path": "/repos/acme/a", "X_HTTP_Method_Override": "DELETE"},
        {"path": "/repos/acme/a?x=1&%5Fmethod=DELETE"},
        {"path": "/repos/acme/a", "body": "a read has no body"},
    ]
    for request in refused:
        response = proxy.ask(service, **request)
        assert response.status == 403 and "the credential forge does not allow" in response.text
    assert len(service.requests) == len(proxy.uses) == 3 and len(proxy.denials) == len(refused)


def test_a_rule_for_gits_fetch_admits_no_other_post(start, service):
    proxy, path = start(allow=["POST /**/git-upload-pack"]), "/api/files/git-upload-pack"
    for ending in ("", "/"):
        assert proxy.ask(service, "POST", path + ending, "{}", Content_Type="application/json").status == 403
    assert proxy.ask(service, "POST", path.replace("-", "%2d"), "a=b").status == 403
    assert proxy.ask(service, "POST", f"{path}?content=x", Content_Type=FETCH).status == 403
    assert not service.requests
    assert proxy.ask(service, "POST", path, "0000", Content_Type=FETCH).status == 404


@pytest.mark.parametrize(
    ("line", "headers"),
    [
        ("POST /a/git-upload-pack", f"Content-Type: text/plain\r\nContent_Type: {FETCH}"),
        ("POST /a/git-upload-pack", f"Content-Type: text/plain\r\nContent-Type: {FETCH}"),
        ("POST /a/git-upload-pack", f"Content-Type: {FETCH}\r\nConnection: content-type"),
        ("GET /a", "Content_Length: 0"),
    ],
)
def test_the_headers_that_go_out_are_the_ones_judged(start, service, line, headers):
    proxy = start(allow=["GET /**", "POST /**/git-upload-pack"])
    (client := proxy.connect(service.named)).connect()
    head = f"{line} HTTP/1.1\r\nHost: {service.named}\r\nContent-Length: 14\r\n{headers}\r\n\r\n"
    client.sock.sendall(head.encode() + b"_method=DELETE")
    assert client.sock.recv(12) == b"HTTP/1.1 403" and not service.requests


def test_an_npm_token_stays_within_its_path(start, service, workspace):
    (workspace / ".npmrc").write_text(f"//{service.named}/team/:_authToken={TOKEN}\n")
    proxy = start(f".npmrc={service.named}")
    [entry] = proxy.keyring.entries(proxy.permissions.network.credentials[0], service.address)
    for path in ("/team", "/team/@a%2fb", "/team-b/x", "/team/../admin", "/team/%2e%2e/admin"):
        proxy.ask(service, path=path, Authorization=entry.placeholder.decode())
    assert [TOKEN in seen.text for seen in service.requests] == [True, True, False, False, False]


def test_one_rule_does_not_shadow_or_widen_another(start, service, monkeypatch):
    monkeypatch.setenv("OTHER", "another-secret-1234")
    reader = Credential("reader", (service.address,), env="TOKEN", allow=("GET /**",))
    writer = Credential("writer", (service.address,), env="OTHER", allow=("PUT /**",))
    proxy = start(reader, writer, options={"allow_hosts": [service.address]})
    assert proxy.ask(service).status == 200
    assert proxy.ask(service, "PUT").status == 403
    proxy.ask(service, "PUT", Authorization=proxy.variables["OTHER"])
    assert service.requests[-1].headers["Authorization"] == "another-secret-1234"
    assert proxy.ask(service, "DELETE", Authorization=None).status == 401  # the host itself is allowed


def test_an_echo_is_scrubbed_and_a_cookie_dropped(start, service):
    def echo(request):
        text = f"<{request.headers['Authorization']}|{TOKEN}>"
        request.answer(200, b"", {"Content-Length": len(text), "X-Echo": text, "Set-Cookie": "session=1"})
        for byte in text.encode():
            request.wfile.write(bytes([byte]))

    service.pages["/"] = echo
    proxy = start()
    response = proxy.ask(service, Accept_Encoding="gzip")
    stars = "*" * len(TOKEN)
    assert response.text == response.headers["X-Echo"] == f"<Bearer {stars}|{stars}>"
    assert (
        "Set-Cookie" not in response.headers and service.requests[0].headers["Accept-Encoding"] == "identity"
    )
    for user in ("a", "ab", "abc"):
        assert basic(user, TOKEN)[16:-8] not in (
            text := proxy.ask(service, Authorization=basic(user, proxy.placeholder)).text
        )
        assert text.count("*") > 2 * len(TOKEN)
    twice = proxy.ask(service, Authorization=basic(proxy.placeholder, proxy.placeholder), Range="bytes=7-26")
    assert twice.text.count("*") > 3 * len(TOKEN) and "Range" not in service.requests[-1].headers
    service.pages["/later"], service.public = TOKEN.encode(), {"/later"}
    assert proxy.ask(service, path="/later", Authorization=None).text == stars
    assert "WWW-Authenticate" in proxy.ask(service, Authorization=None).headers
    service.pages["/"] = lambda request: request.answer(
        200, gzip.compress(TOKEN.encode()), {"Content-Encoding": "gzip"}
    )
    assert "compressed" in proxy.ask(service).text


def test_a_chunked_reply_arrives_whole_and_the_connection_goes_on(start, service):
    pieces = [TOKEN[:5], TOKEN[5:], TOKEN[:5], "x" * 300_000, ""]

    def chunked(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for piece in pieces if request.command == "GET" else ():
            request.wfile.write(f"{len(piece):x}\r\n{piece}\r\n".encode())

    service.pages["/"] = chunked
    proxy = start()
    client, whole = proxy.connect(service.address), "".join(pieces).replace(TOKEN, "*" * len(TOKEN))
    for method in ("GET", "HEAD", "GET"):
        assert proxy.ask(service, method, client=client).text == whole * (method == "GET")


def test_a_stream_is_not_held_back(start, service):
    heard = threading.Event()

    def events(request):
        request.answer(200, b"data: 1\n\n", {"Content-Length": 10})
        heard.wait(30) and request.wfile.write(b"!")

    service.pages["/"] = events
    proxy = start()
    client = proxy.connect(service.address)
    client.request("GET", "/", headers={"Authorization": proxy.placeholder})
    response = client.getresponse()
    assert response.read(9) == b"data: 1\n\n"
    heard.set()
    assert response.read() == b"!"


def test_the_host_is_the_one_connected_to(start, new_service, dns):
    service = new_service("api.example.com")
    dns.names["api.example.com"] = [service.host]
    assert "private address" in (proxy := start(f"TOKEN={service.named}")).ask(service).text
    proxy = start(f"TOKEN={service.named}", options={"allow_hosts": [service.address]})
    assert proxy.ask(service, Host="other.example.com").status == 421
    assert proxy.ask(service, path="https://other.example.com/", Host=service.named).status == 400
    assert proxy.ask(service, "TRACE").status == 400
    assert proxy.ask(service, Connection="Upgrade", Upgrade="websocket").status == 426
    assert proxy.ask(service, "POST", Content_Length="1", Transfer_Encoding="chunked").status == 400
    tunnel = proxy.raw(f"CONNECT {service.named} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    tunnel.recv(1000)
    with pytest.raises(ssl.SSLCertVerificationError):
        proxy.context.wrap_socket(tunnel, server_hostname="other.example.com")
    assert not service.requests
    assert proxy.ask(service).status == 200


def test_an_impostor_gets_nothing_even_if_a_command_vouches_for_it(start, service, monkeypatch, workspace):
    trust(monkeypatch, workspace, service)
    proxy = start()
    response = proxy.ask(service)
    assert response.status == 502 and "CERTIFICATE_VERIFY_FAILED" in response.text
    assert not service.requests and not proxy.uses


def test_no_other_way_in_passes_by_the_rules(start, service):
    proxy = start(allow=["GET /"])
    tail = f"HTTP/1.1\r\nHost: {service.address}\r\nAuthorization: {proxy.placeholder}\r\n\r\n"
    assert b" 403 " in proxy.raw(f"GET http://{service.address}/ {tail}".encode()).recv(99)
    for method, status in ("GET", b" 200 "), ("PUT", b" 403 "):
        assert status in proxy.raw(f"{method} https://{service.address}/ {tail}".encode()).recv(99)
        socks = proxy.raw(b"\5\1\0\5\1\0\1" + socket.inet_aton(service.host) + service.port.to_bytes(2))
        assert socks.makefile("rb").read(12)[3] == 0
        with proxy.context.wrap_socket(socks, server_hostname=service.host) as inside:
            inside.sendall(f"{method} / {tail}".encode())
            assert status in inside.recv(99)
    assert [seen.method for seen in service.requests] == ["GET", "GET"]


def test_a_client_that_pins_or_speaks_no_tls_is_told_why(start, service):
    from tests.support.boxes import eventually

    proxy = start()
    tunnel = proxy.raw(f"CONNECT {service.address} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    tunnel.recv(1000)
    tunnel.sendall(b"SSH-2.0-client\r\n")
    eventually(lambda: proxy.denials)
    proxy.context = ssl.create_default_context(cadata=service.authority.decode())
    with pytest.raises(ssl.SSLCertVerificationError):
        proxy.ask(service)
    eventually(lambda: len(proxy.denials) == 2)
    assert (
        all("must speak TLS and trust" in denial.rule for denial in proxy.denials) and not service.connections
    )


def test_the_users_own_proxy_is_used(start, new_service, stack, monkeypatch):
    service, upstream = new_service("api.example.com"), stack.enter_context(Site())
    upstream.tunnel_to = service.server_address
    monkeypatch.setenv("https_proxy", upstream.url)
    assert start(f"TOKEN={service.named}").ask(service).text == "private"
    assert [request.path for request in upstream.requests] == [service.named]
    assert TOKEN not in str(upstream.requests[0].headers)


def test_a_preset_only_reads_and_opens_nothing_that_is_allowed_anyway(start, new_service, stack, monkeypatch):
    service, upstream = new_service("forge.example.com"), stack.enter_context(Site())
    service.named, service.public = "forge.example.com:443", {"/", "/a/b.git/git-upload-pack"}
    upstream.tunnel_to = service.server_address
    monkeypatch.setenv("https_proxy", upstream.url)
    monkeypatch.setitem(PRESETS, "forge", (("forge.example.com",), PRESETS["github"][1]))
    options = {"credentials": [], "allow_presets": ["forge"]}
    proxy = start(options=options)
    assert proxy.ask(service).text == "private"
    assert proxy.ask(service, "POST", "/a/b.git/git-upload-pack", "want", Content_Type=FETCH).status == 404
    for method, path in ("PUT", "/"), ("POST", "/a/b.git/git-receive-pack"):
        assert "the preset forge only reads" in proxy.ask(service, method, path, "data").text
    assert len(service.requests) == 2 and proxy.denials[0].grant == ("host", service.named)
    proxy = start(options=options | {"allow_hosts": ["forge.example.com"]})
    proxy.context = ssl.create_default_context(cadata=service.authority.decode())  # so the tunnel is blind
    assert proxy.ask(service, "PUT").status == 200


def test_a_removed_credential_ends_its_connections(start, service):
    proxy = start()
    client = proxy.connect(service.address)
    assert proxy.ask(service, client=client).status == 200
    proxy.gateway.update(proxy.permissions.network._replace(credentials=()))
    with pytest.raises(OSError):
        proxy.ask(service, client=client)
    assert len(service.requests) == 1


def test_a_connection_that_the_server_closed_is_made_again(start, service):
    service.pages["/"] = lambda request: request.answer(200, request.body, {"Connection": "close"})
    proxy = start()
    client = proxy.connect(service.address)
    for body in ("one", iter([b"t", b"wo" * 100_000])):
        assert proxy.ask(service, "POST", body=body, client=client, Expect="100-continue").text[:3] in (
            "one",
            "two",
        )
    assert service.connections == 2 and len(service.requests[1].body) == 200_001


def test_a_file_is_read_at_each_use_and_never_through_a_new_link(start, service, outside):
    (path := outside / "token").write_text("\ufeffan-old-secret-123\r\n")
    proxy = start(file=str(path))
    assert proxy.permissions.blocks_read(str(path))
    proxy.ask(service)
    assert service.requests[0].headers["Authorization"] == "Bearer an-old-secret-123"
    path.write_text(TOKEN)
    assert proxy.ask(service).status == 200
    path.write_text(f"{TOKEN}\nHost: other")
    assert "must be one line" in (text := proxy.ask(service).text) and TOKEN not in text
    path.unlink()
    (outside / "key").write_text("another-secret")
    path.symlink_to(outside / "key")
    assert "is missing or empty" in proxy.ask(service).text and len(service.requests) == 2


def test_a_helper_runs_once_and_only_for_a_request_that_may_have_its_secret(start, service):
    count = f"import os; print({TOKEN!r})"
    proxy = start(command=[sys.executable, "-ISc", count], allow=["GET /"])
    runs, run = [], proxy.keyring._helpers._run
    proxy.keyring._helpers._run = lambda *given: runs.append(1) or run(*given)
    assert (proxy.ask(service, "PUT").status, proxy.ask(service, Authorization=None).status) == (403, 401)
    assert not runs
    assert [proxy.ask(service).status for _ in range(2)] == [200, 200] and runs == [1]


@pytest.mark.parametrize(
    ("script", "error"),
    [
        (f"echo {TOKEN}; echo {TOKEN} >&2; exit 3", "its helper sh exited 3"),
        ("true", "its helper sh printed nothing"),
        ("sleep 61.5 & wait", "its helper sh did not end within 0.3 s"),
    ],
)
def test_a_helper_that_fails_or_hangs_gives_a_clear_error(start, service, monkeypatch, script, error):
    monkeypatch.setattr(helpers, "TIMEOUT", 0.3 if "sleep" in script else 30)
    proxy = start(command=["sh", "-c", script])
    text = proxy.ask(service).text
    assert error in text and error in proxy.denials[0].rule and TOKEN not in text
    assert not service.requests and not any(
        "61.5" in child.cmdline() for child in psutil.Process().children(True)
    )


def test_a_helper_that_commands_can_write_never_runs(start, service, workspace):
    (helper := workspace / "helper").write_text(f"#!/bin/sh\ntouch {workspace}/ran; echo {TOKEN}\n")
    helper.chmod(0o755)
    assert "can write" in start(command=[str(helper)]).ask(service).text
    assert not (workspace / "ran").exists()


def test_a_use_that_cannot_be_recorded_is_not_made(start, service):
    proxy = start()
    proxy.uses = None
    with pytest.raises(OSError):
        proxy.ask(service)
    assert not service.requests
