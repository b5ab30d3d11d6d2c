import http.client
import shutil
import socket
import threading
import tracemalloc
from contextlib import suppress

import pytest

from policies.permissions import Grant, Network
from sandbox.network import connection, gateway
from tests.support.servers import Server, Site, echo, free_port


def socks(host, port, command=1):
    name = host.encode()
    return b"\x05\x01\x00\x05" + bytes([command, 0, 3, len(name)]) + name + port.to_bytes(2)


def test_an_allowed_host_is_fetched_and_reported(rig, site):
    proxy = rig(site.address)
    assert proxy.get(f"{site.url}?q=1").endswith(b"hello")
    assert site.requests[0].path == "/?q=1"
    assert (proxy.reached, proxy.denials) == ([(site.host, site.port)], [])


def test_an_empty_list_denies_and_names_the_grant(rig, site):
    proxy = rig()
    answer = proxy.get(site.url)
    assert answer.startswith(b"HTTP/1.1 403 Blocked by the sandbox")
    assert f"--allow-host {site.address}".encode() in answer
    assert [(d.kind, d.grant) for d in proxy.denials] == [("host", Grant("host", site.address))]
    assert (site.connections, proxy.reached) == (0, [])


def test_a_grant_for_one_port_opens_no_other(rig, site, echoing):
    proxy = rig(site.address)
    assert [proxy.status(proxy.knock(server.address)) for server in (site, echoing)] == [200, 403]


def test_a_name_is_not_resolved_until_it_is_allowed(rig, dns):
    proxy = rig("app.example.com")
    assert b" 403 " in proxy.get("http://secret.example.org/")
    assert proxy.status(proxy.knock("secret.example.org:443")) == 403
    assert proxy.exchange(socks("secret.example.org", 443))[3] == 2
    assert dns.asked == []
    assert b"Cannot resolve app.example.com" in proxy.get("http://APP.example.com./")
    assert dns.asked == ["app.example.com"]


@pytest.mark.parametrize("policy", [{"hosts": ("app.example.com",)}, {"public": True}])
def test_a_name_that_resolves_to_a_private_address_is_refused(rig, site, dns, policy):
    dns.names["app.example.com"] = [site.host]
    proxy, network = rig(), Network(**policy)
    proxy.gateway.update(network)
    assert b"private address 127.0.0.2" in proxy.get(f"http://app.example.com:{site.port}/")
    assert site.connections == 0
    proxy.gateway.update(network._replace(hosts=(*network.hosts, proxy.denials[0].grant.target)))
    assert proxy.get(f"http://app.example.com:{site.port}/").endswith(b"hello")


def test_only_an_address_that_was_checked_is_dialled(rig, site, dns):
    with socket.create_server(("127.0.0.1", site.port)) as decoy:
        decoy.setblocking(False)
        dns.names["app.example.com"] = ["127.0.0.1", site.host]
        assert (
            rig("app.example.com", site.address).get(f"http://app.example.com:{site.port}").endswith(b"hello")
        )
        assert dns.asked == ["app.example.com"]
        with pytest.raises(BlockingIOError):
            decoy.accept()


def test_the_next_address_is_tried_when_one_is_dead(rig, site, dns):
    dns.names["app.example.com"] = ["127.0.0.3", site.host]
    proxy = rig("app.example.com", f"127.0.0.3:{site.port}", site.address)
    assert proxy.get(f"http://app.example.com:{site.port}").endswith(b"hello")


def test_each_request_on_a_kept_connection_is_checked(rig, site, stack):
    other = stack.enter_context(Site())
    urls = (site.url, site.url, other.url, site.url)
    answer = rig(site.address).exchange(
        "".join(f"GET {u} HTTP/1.1\r\nHost: x\r\n\r\n" for u in urls).encode()
    )
    assert (answer.count(b"hello"), answer.count(b" 403 "), other.connections) == (2, 1, 0)


def test_host_comes_from_the_url_and_hop_headers_stay_behind(rig, site):
    rig(site.address).get(
        site.url, "Proxy-Authorization: a\r\nConnection: X-Hop\r\nX-Hop: 1\r\nX-Kept: 1\r\n"
    )
    assert dict(site.requests[0].headers) == {"Host": site.address, "X-Kept": "1", "Connection": "close"}


@pytest.mark.parametrize("chunked", [False, True])
def test_uploads_arrive_whole(rig, site, chunked):
    body = bytes(range(256)) * 4096
    client = http.client.HTTPConnection("127.0.0.1", rig(site.address).port)
    client.request("POST", site.url, iter([body]) if chunked else body, {"Expect": "100-continue"})
    assert client.getresponse().read() == body
    client.request("HEAD", site.url)
    assert client.getresponse().headers["Content-Length"] == "5"
    client.close()


def test_a_denial_is_heard_in_the_middle_of_an_upload(rig, site):
    head = f"POST {site.url} HTTP/1.1\r\nHost: x\r\nContent-Length: 9000000\r\n\r\n".encode()
    assert b" 403 " in rig().exchange(head + bytes(9_000_000))


def test_an_old_client_needs_no_host_header(rig, site):
    assert rig(site.address).exchange(f"GET {site.url} HTTP/1.0\r\n\r\n".encode()).endswith(b"hello")


def test_a_response_that_is_cut_short_does_not_look_whole(rig, stack):
    def cut_short(connection):
        connection.recv(65536)
        connection.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n")

    server = stack.enter_context(Server(cut_short))
    assert rig(server.address).get(server.url).endswith(b"2\r\nhi\r\n")


def test_a_dead_or_garbled_server_is_no_denial(rig, echoing):
    dead = f"127.0.0.2:{free_port()}"
    proxy = rig(dead, echoing.address)
    assert b"502 Bad Gateway" in proxy.get(f"http://{dead}")
    assert b"no valid HTTP answer" in proxy.get(echoing.url)
    assert proxy.denials == []


def test_an_https_url_in_the_clear_is_verified_by_no_file_that_commands_can_write(
    rig, secure_site, workspace, monkeypatch
):
    assert b"CERTIFICATE_VERIFY_FAILED" in rig(secure_site.address).get(secure_site.url)
    monkeypatch.setenv("SSL_CERT_FILE", shutil.copy(secure_site.certificate, workspace))
    assert b"CERTIFICATE_VERIFY_FAILED" in rig(secure_site.address).get(secure_site.url)
    monkeypatch.setenv("SSL_CERT_FILE", secure_site.certificate)
    assert rig(secure_site.address).get(secure_site.url).endswith(b"hello")


@pytest.mark.parametrize("size", [5, 16384])  # after a full record, the proxy reads ahead
@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize("end", ["length", "close_notify", "cut"])
def test_a_tls_reply_is_whole_only_by_its_length_or_close_notify(
    rig, secure_site, monkeypatch, end, version, size
):
    def answer(connection):
        connection.recv(65536)
        length = b"Content-Length: %d\r\n" % size if end == "length" else b""
        connection.sendall(b"HTTP/1.1 200 OK\r\n%s\r\n" % length)
        connection.sendall(bytes(size))
        if end == "close_notify":
            connection.unwrap()

    def fetch():
        request = f"GET {secure_site.url} HTTP/{version}\r\nHost: x\r\n\r\n"
        with http.client.HTTPResponse(rig(secure_site.address).connect(request.encode())) as response:
            response.begin()
            return response.read()

    secure_site.handle = answer
    monkeypatch.setenv("SSL_CERT_FILE", secure_site.certificate)
    if end == "cut":
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            fetch()
    else:
        assert fetch() == bytes(size)


def test_bytes_sent_with_the_connect_are_carried(rig, echoing):
    request = f"CONNECT {echoing.address} HTTP/1.1\r\nHost: x\r\n\r\nearly".encode()
    assert rig(echoing.address).exchange(request).endswith(b"\r\n\r\nearly")


def test_socks_carries_names_and_addresses_and_only_connects(rig, echoing):
    proxy, opened = rig(echoing.address), b"\x05\x00\x05\x00\x00\x01" + bytes(6)
    by_address = b"\x05\x01\x00\x05\x01\x00\x01" + socket.inet_aton(echoing.host) + echoing.port.to_bytes(2)
    assert proxy.exchange(by_address + b"hi") == opened + b"hi"
    assert proxy.exchange(socks(echoing.host, echoing.port) + b"hi") == opened + b"hi"
    assert proxy.exchange(socks(echoing.host, echoing.port, command=3))[3] == 7
    assert proxy.exchange(b"\x05\x01\x00\x05\x01\x00\x09")[3] == 8
    assert proxy.exchange(socks(echoing.host + "\0.example.com", echoing.port))[3] == 1
    assert proxy.exchange(b"\x05\x01\x02") == b"\x05\xff"
    assert echoing.connections == 2


def test_either_side_may_finish_sending_first(rig, stack):
    heard, done = [], threading.Event()

    def speak_first(connection):
        connection.sendall(b"greeting")
        connection.shutdown(socket.SHUT_WR)
        heard.append(connection.recv(100))
        done.set()

    server = stack.enter_context(Server(speak_first))
    proxy = rig(server.address)
    client = proxy.tunnel(server.address)
    assert proxy.rest(client) == b"greeting"
    client.sendall(b"late")
    assert done.wait(30) and heard == [b"late"]


def test_a_tunnel_may_idle_until_it_is_half_closed(rig, stack, monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE", 0.05)
    over = threading.Event()
    stack.callback(over.set)
    server = stack.enter_context(Server(lambda connection: (echo(connection), over.wait())))
    proxy = rig(server.address)
    client = proxy.tunnel(server.address)
    over.wait(0.2)
    client.sendall(b"still")
    assert client.recv(5) == b"still"
    client.shutdown(socket.SHUT_WR)
    assert proxy.rest(client) == b""


def test_removing_a_grant_cuts_its_connections_and_no_others(rig, echoing, stack):
    other = stack.enter_context(Server(echo))
    proxy = rig(echoing.address, other.address)
    removed, kept = proxy.tunnel(echoing.address), proxy.tunnel(other.address)
    proxy.gateway.update(Network(hosts=(other.address,)))
    kept.sendall(b"on")
    assert (removed.recv(1), kept.recv(2)) == (b"", b"on")
    assert proxy.status(proxy.knock(echoing.address)) == 403


def test_closing_ends_connections_and_frees_the_port(rig, echoing):
    proxy = rig(echoing.address)
    client = proxy.tunnel(echoing.address)
    proxy.gateway.close()
    assert client.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        proxy.connect()


def test_two_hundred_connections_are_served_at_once(rig, echoing):
    proxy = rig(echoing.address)
    clients = [proxy.knock(echoing.address) for _ in range(200)]
    assert {proxy.status(client) for client in clients} == {200}
    for number, client in enumerate(clients):
        client.sendall(bytes([number]))
    assert [client.recv(1)[0] for client in clients] == list(range(200))


def test_connections_past_the_limit_are_refused_at_once(rig, echoing, monkeypatch):
    monkeypatch.setattr(gateway, "MAX_CONNECTIONS", 2)
    proxy = rig(echoing.address)
    proxy.tunnel(echoing.address), proxy.tunnel(echoing.address)
    assert proxy.connect().recv(1) == b""
    assert [denial.kind for denial in proxy.denials] == ["limit"]


@pytest.mark.parametrize("tunnelled", [False, True])
def test_a_gigabyte_passes_in_constant_memory(rig, stack, tunnelled):
    block = bytes(1 << 20)

    def flood(connection):
        connection.recv(65536)
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (1 << 30))
        for _ in range(1024):
            connection.sendall(block)

    server = stack.enter_context(Server(flood))
    proxy = rig(server.address)
    client = proxy.tunnel(server.address) if tunnelled else proxy.connect()
    client.sendall(f"GET {server.url} HTTP/1.0\r\n\r\n".encode())
    assert proxy.status(client) == 200
    buffer = bytearray(1 << 20)
    tracemalloc.start()
    stack.callback(tracemalloc.stop)
    assert sum(iter(lambda: client.recv_into(buffer), 0)) == 1 << 30
    assert tracemalloc.get_traced_memory()[1] < 2 << 20


def test_a_port_leads_to_the_hosts_loopback_while_it_is_allowed(rig, stack):
    service = stack.enter_context(Server(echo, "127.0.0.1"))
    proxy, listener = rig(ports=(service.port,)), socket.create_server(("127.0.0.1", 0))
    proxy.gateway.serve(listener, service.port)
    client = proxy.connect(b"hi", listener.getsockname()[1])
    assert client.recv(2) == b"hi"
    proxy.gateway.update(Network())
    assert client.recv(1) == proxy.connect(port=listener.getsockname()[1]).recv(1) == b""
    assert [denial.grant for denial in proxy.denials] == [Grant("port", str(service.port))]
    assert service.connections == 1


def test_a_published_port_leads_inside_until_it_is_withdrawn(rig, echoing):
    port = free_port()
    proxy = rig(publish=(port,))
    proxy.gateway.publish(port, lambda _: socket.create_connection(echoing.server_address))
    client = proxy.connect(b"hi", port)
    assert client.recv(2) == b"hi"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", port))
    proxy.gateway.update(Network())
    assert client.recv(1) == b""
    with pytest.raises(ConnectionError):
        proxy.connect(port=port).recv(1)


def test_publishing_a_taken_port_raises(rig):
    proxy = rig()
    with pytest.raises(OSError, match="in use"):
        proxy.gateway.publish(proxy.port, socket.socket)


@pytest.mark.parametrize("name", ["localhost", "127.0.0.1"])
def test_the_hosts_loopback_by_way_of_the_proxy_needs_a_port_grant(rig, stack, name):
    port = stack.enter_context(Site("127.0.0.1")).port
    assert f"--allow-port {port}".encode() in rig(public=True, ask=lambda *_: True).get(
        f"http://{name}:{port}"
    )
    assert rig(ports=(port,)).get(f"http://{name}:{port}").endswith(b"hello")


def test_a_failure_of_the_acceptor_closes_the_gateway_and_says_why(rig, echoing, monkeypatch):
    proxy = rig(echoing.address)
    tunnel = proxy.tunnel(echoing.address)
    monkeypatch.setattr(proxy.gateway, "_accept", lambda descriptor: 1 / 0)
    with suppress(ConnectionResetError):  # the gateway may have closed before `connect` returns
        proxy.connect()
    assert proxy.failures.get(timeout=30) == "the network proxy failed (ZeroDivisionError: division by zero)"
    assert proxy.rest(tunnel) == b""
    with pytest.raises(ConnectionRefusedError):
        proxy.connect()


@pytest.mark.parametrize("scheme", ["ws", "http"])
def test_a_websocket_needs_no_connect(rig, stack, scheme):
    def switch(connection):
        assert b"Upgrade: websocket" in connection.recv(65536)
        connection.sendall(b"HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nfirst ")
        echo(connection)

    server = stack.enter_context(Server(switch))
    head = (
        f"GET {scheme}://{server.address}/ HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket"
    )
    request = f"{head}\r\n\r\n".encode()
    assert rig().exchange(request).startswith(b"HTTP/1.1 403")
    proxy = rig(server.address)
    client = proxy.connect(request)
    assert proxy.status(client) == 101
    client.sendall(b"second")
    client.shutdown(socket.SHUT_WR)
    assert proxy.rest(client) == b"first second"
