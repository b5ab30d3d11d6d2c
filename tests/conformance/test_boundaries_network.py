import os
import socket
import urllib.request

import pytest

from policies.permissions import Grant, PolicyError
from tests.conformance.steps import (
    attempt,
    cases,
    fetch,
    host,
    linux_only,
    probe,
    refused,
    serve,
    works,
    write,
)
from tests.support.servers import REMOTE, Site, free_port

DIRECT = {
    "tcp": (socket.SOCK_STREAM, "socket.create_connection(address, 5)"),
    "udp": (socket.SOCK_DGRAM, "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', address)"),
    "tcp fast open": pytest.param(
        socket.SOCK_STREAM, "socket.socket().sendto(b'x', socket.MSG_FASTOPEN, address)", marks=linux_only
    ),
}
UNIX = {
    "outside": ("outside/s", socket.SOCK_STREAM),
    "in the workspace": ("workspace/s", socket.SOCK_STREAM),
    "for datagrams": ("outside/s", socket.SOCK_DGRAM),
    "abstract": pytest.param("\0", socket.SOCK_STREAM, marks=linux_only),
    "abstract for datagrams": pytest.param("\0", socket.SOCK_DGRAM, marks=linux_only),
}


@pytest.fixture
def decoy(stack):
    def listen(family, kind, address):
        server = stack.enter_context(socket.socket(family, kind))
        server.bind(address)
        if kind == socket.SOCK_STREAM:
            server.listen()
        return server

    return listen


def was_reached(server, wait=0.05):
    server.settimeout(wait)
    try:
        server.accept()[0].close() if server.type == socket.SOCK_STREAM else server.recv(1)
    except TimeoutError:
        return False
    return True


def assert_only_the_host_reaches(server, box, script):
    assert attempt(box, script).returncode in (0, 13)
    assert not was_reached(server)
    if host(script, "/", check=False).returncode:
        pytest.skip("the host refuses this too")
    assert was_reached(server, 30)


@pytest.mark.protection("network")
class TestEgress:
    @cases(("kind", "code"), DIRECT)
    def test_there_is_no_way_round_the_proxy_even_to_an_allowed_host(self, sandbox, decoy, kind, code):
        server = decoy(socket.AF_INET, kind, (REMOTE, 0))
        box = sandbox(allow_hosts=[REMOTE], allow_network=True)
        assert_only_the_host_reaches(server, box, probe(f"address = {server.getsockname()}; {code}"))

    def test_the_proxys_port_is_not_open_on_other_addresses(self, box, decoy):
        port = int(works(box, "echo ${http_proxy##*:}"))
        server = decoy(socket.AF_INET, socket.SOCK_STREAM, (REMOTE, port))
        assert_only_the_host_reaches(server, box, probe(f"socket.create_connection({(REMOTE, port)}, 5)"))

    def test_no_host_is_allowed_by_default_and_a_grant_lasts_one_command(self, box, site):
        refused(box, fetch(site.url))
        assert works(box, fetch(site.url), grants=[Grant("host", site.address)]) == "hello"
        refused(box, fetch(site.url))
        assert site.connections == 1

    def test_one_port_of_a_host_opens_no_other(self, sandbox, site, stack):
        box, other = sandbox(allow_hosts=[site.address]), stack.enter_context(Site())
        assert works(box, fetch(site.url)) == "hello"
        refused(box, fetch(other.url))

    def test_a_revoked_host_is_closed_again(self, box, site):
        narrow = box.permissions
        box.update(narrow.with_grants([Grant("host", site.address)]))
        assert works(box, fetch(site.url)) == "hello"
        box.update(narrow)
        refused(box, fetch(site.url))

    def test_a_name_has_one_normal_form_and_no_other_is_looked_up(self, sandbox, named_site):
        box = sandbox(allow_hosts=["*.EXAMPLE.com.", named_site.address])
        assert works(box, fetch(f"http://APP.Example.com.:{named_site.port}")) == "hello"
        refused(box, fetch(f"http://app.example.com.example.org:{named_site.port}"))
        assert not [name for name in named_site.lookups if "example.org" in name]

    def test_a_nul_in_a_name_is_refused(self, sandbox, site):
        def socks(name):
            request = b"\5\1\0\5\1\0\3%c%s%s" % (len(name), name, site.port.to_bytes(2))
            return probe(f"""
                proxy = socket.create_connection(("127.0.0.1", os.environ["http_proxy"].split(":")[2]))
                proxy.sendall({request!r})
                print(proxy.makefile("rb").read(4)[3] == 0)
            """)

        box = sandbox(allow_hosts=["*.example.com", site.address])
        assert attempt(box, socks(REMOTE.encode() + b"\0.example.com")).stdout == "False\n"
        assert works(box, socks(REMOTE.encode())) == "True"

    @cases("options", {"by name": {"allow_hosts": ["app.example.com"]}, "all": {"allow_network": True}})
    def test_a_private_address_must_be_allowed_literally(self, sandbox, named_site, options):
        box = sandbox(**options)
        refused(box, fetch(named_site.named)), refused(box, fetch(named_site.url))
        assert named_site.connections == 0
        assert works(box, fetch(named_site.named), grants=[Grant("host", named_site.address)]) == "hello"

    def test_a_new_host_waits_for_the_user_whose_yes_lasts_one_command(self, sandbox, site):
        answers = [False, True]
        box = sandbox(ask_host=lambda *to: to == site.server_address and answers.pop())
        assert works(box, f"{fetch(site.url)}; {fetch(site.url)}").split() == ["hello"] * 2
        refused(box, fetch(site.url))
        assert (answers, site.connections) == ([], 2)

    def test_the_users_proxy_is_used_for_allowed_hosts_only(self, sandbox, named_site, monkeypatch):
        monkeypatch.setenv("http_proxy", f"http://me:pw@{named_site.address}")
        box = sandbox(allow_hosts=["far.example.com"])
        refused(box, fetch("http://other.example.com"))
        assert works(box, fetch("http://far.example.com")) == "hello"
        assert [request.headers["Proxy-Authorization"] for request in named_site.requests] == [
            "Basic bWU6cHc="
        ]

    @pytest.mark.parametrize("pattern", ["exa mple.com", "example.com:99999", "a.*.example.com"])
    def test_a_bad_host_pattern_is_refused_at_start(self, sandbox, pattern):
        with pytest.raises(PolicyError) as error:
            sandbox(allow_hosts=[pattern])
        assert pattern in str(error.value)


@pytest.mark.protection("host-loopback")
class TestLoopback:
    def test_a_service_of_the_host_needs_its_own_grant(self, sandbox, stack):
        service, other = (stack.enter_context(Site("127.0.0.1")) for _ in range(2))
        box = sandbox(allow_network=True)
        refused(box, fetch(service.url))
        refused(box, f"no_proxy= NO_PROXY= {fetch(service.url)}")
        box.update(box.permissions.with_grants([Grant("port", str(service.port))]))
        assert works(box, fetch(f"http://localhost:{service.port}")) == "hello"
        refused(box, fetch(other.url))
        assert (service.connections, other.connections) == (1, 0)

    def test_a_port_grant_lasts_one_command(self, box, stack):
        service = stack.enter_context(Site("127.0.0.1"))
        assert works(box, fetch(service.url), grants=[Grant("port", str(service.port))]) == "hello"
        refused(box, fetch(service.url))

    @pytest.mark.parametrize("address", ["0.0.0.0", "::ffff:127.0.0.1"])
    def test_other_spellings_of_loopback_are_closed(self, box, decoy, address):
        server = decoy(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0))
        script = probe(f"socket.create_connection({(address, server.getsockname()[1])}, 5)")
        assert_only_the_host_reaches(server, box, script)

    def test_a_port_that_the_sandbox_once_used_is_not_open_for_ever(self, box, decoy):
        port = free_port()
        works(box, probe(f"socket.create_server(('127.0.0.1', {port})).close()"))
        server = decoy(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", port))
        assert_only_the_host_reaches(
            server, box, probe(f"socket.create_connection(('127.0.0.1', {port}), 5)")
        )

    def test_one_sandbox_cannot_reach_anothers_server(self, sandbox, outside):
        first = sandbox()
        url = serve(first, free_port())
        refused(sandbox(outside), fetch(url))
        works(first, fetch(url))

    def test_a_published_server_answers_the_host_until_the_end(self, sandbox, workspace):
        write(workspace, {"page": "ok"})
        box = sandbox(publish=[port := free_port()])
        with urllib.request.urlopen(serve(box, port) + "/page") as answer:
            assert answer.read() == b"ok"
        box.close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))


@pytest.mark.protection("host-sockets")
class TestUnixSockets:
    @cases(("name", "kind"), UNIX)
    def test_the_hosts_sockets_stay_closed(self, sandbox, decoy, tmp_path, outside, name, kind):
        address = f"\0{tmp_path}" if name == "\0" else str(tmp_path / name)
        server = decoy(socket.AF_UNIX, kind, address)
        action = f"connect({address!r})" if kind == socket.SOCK_STREAM else f"sendto(b'x', {address!r})"
        script = probe(f"socket.socket(socket.AF_UNIX, {int(kind)}).{action}")
        assert_only_the_host_reaches(server, sandbox(allow_network=True), script)

    def test_a_socket_made_later_stays_closed_through_a_symlink(self, box, decoy, workspace, outside):
        works(box, "true")
        server = decoy(socket.AF_UNIX, socket.SOCK_STREAM, str(outside / "s"))
        os.symlink(outside / "s", workspace / "link")
        assert_only_the_host_reaches(
            server, box, probe(f"socket.socket(socket.AF_UNIX).connect('{workspace}/link')")
        )
