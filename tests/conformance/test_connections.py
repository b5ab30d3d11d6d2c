"""What a broker adds: each connection has its command, no client needs the proxy, and grants of services."""

import os
import queue
import socket
import stat
import tempfile
import urllib.request

import pytest

from policies import Grant, Permissions, PolicyError
from sandbox import PIPE
from sandbox.backends import gpu
from tests.conformance.steps import (
    PATIENCE,
    attempt,
    cases,
    fetch,
    linux_only,
    need_inside,
    probe,
    python,
    read_until,
    refused,
    serve,
    works,
    write,
)
from tests.support.servers import Site, free_port

pytestmark = [linux_only, pytest.mark.protection("protected-paths")]
NO_PROXY = "unset http_proxy https_proxy all_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY\n"
MODES = {"workspace-write": Permissions.workspace_write, "read-only": Permissions.read_only}


def direct(url):
    return NO_PROXY + fetch(url)


def waiting(box, script, **options):
    """A command that has started, and runs `script` once it is sent a line."""
    process = box.spawn(f"echo ready; read\n{script}", stdin=PIPE, drain=False, **options)
    read_until(process, b"ready")
    return process


def finish(process):
    process.write(b"\n")
    return process.collect(PATIENCE)


@pytest.fixture
def allowed(sandbox, named_site):
    return sandbox(allow_hosts=["app.example.com", named_site.address])


class TestEachConnectionHasItsCommand:
    @cases("mode", MODES)
    def test_a_grant_and_a_denial_are_not_a_neighbours(self, sandbox, site, mode):
        box = sandbox(mode=mode)
        granted = waiting(box, fetch(site.url), grants=[Grant("host", site.address)])
        denied = refused(box, fetch(site.url)).denials
        assert [denial.grant for denial in denied] == [Grant("host", site.address)]
        result = finish(granted)
        assert (result.stdout, result.denials, site.connections) == (b"hello\n", (), 1)

    def test_a_port_grant_is_not_a_neighbours(self, box, stack):
        service = stack.enter_context(Site("127.0.0.1"))
        granted = waiting(box, fetch(service.url), grants=[Grant("port", str(service.port))])
        assert [denial.kind for denial in refused(box, fetch(service.url)).denials] == ["port"]
        assert (finish(granted).stdout, service.connections) == (b"hello\n", 1)

    def test_each_command_is_asked_about_by_name_and_keeps_its_own_answer(self, sandbox, site):
        asked = []
        box = sandbox(ask_connection=lambda to: asked.append(to) or "# good" in to.command.text)
        script = f"{fetch(site.url)}; echo asked; read; {fetch(site.url)} # good"
        good = box.spawn(script, stdin=PIPE)
        read_until(good, b"asked")
        refused(box, fetch(site.url))
        assert finish(good).stdout == b"hello\n"
        assert [to.command.text for to in asked] == [script, fetch(site.url)]
        assert (asked[0][:2], asked[0].command.tag) == (site.server_address, good.tag)

    def test_what_a_command_leaves_behind_has_its_name_but_not_its_grant(self, sandbox, site, workspace):
        asked = queue.SimpleQueue()
        box = sandbox(ask_connection=asked.put)
        os.mkfifo(workspace / "go")
        script = f"(read < go; {fetch(site.url)}) &> /dev/null &"
        box.run(script, grants=[Grant("host", site.address)])
        assert attempt(box, "echo > go").denials == ()
        assert asked.get(timeout=PATIENCE).command[1:] == (script, ())
        assert site.connections == 0


class TestClientsThatIgnoreTheProxy:
    @cases("mode", MODES)
    def test_an_allowed_name_is_reached_and_no_other_is_looked_up(self, sandbox, named_site, mode):
        box = sandbox(mode=mode, allow_hosts=["app.example.com", named_site.address])
        assert works(box, direct(named_site.named)) == "hello"
        denials = refused(box, direct("http://other.example.com:81")).denials
        assert [denial.grant for denial in denials] == [Grant("host", "other.example.com:81")]
        assert "other.example.com" not in named_site.lookups

    def test_a_name_does_not_open_a_private_address(self, sandbox, named_site):
        denials = refused(sandbox(allow_hosts=["app.example.com"]), direct(named_site.named)).denials
        assert ("private address" in denials[0].rule, named_site.connections) == (True, 0)

    def test_the_connection_waits_for_the_user(self, sandbox, named_site):
        box = sandbox(allow_hosts=[named_site.address], ask_host=lambda host, port: port == named_site.port)
        assert works(box, direct(named_site.named)) == "hello"

    @pytest.mark.parametrize(("answer", "said"), [(True, b"b'HTTP'\n"), (False, b"b''\n")])
    def test_a_signal_during_the_question_neither_loses_nor_skips_it(self, sandbox, named_site, answer, said):
        answers = queue.SimpleQueue()
        box = sandbox(allow_hosts=[named_site.address], ask_host=lambda *_: answers.get())
        script = f"""
            import signal
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
            client = socket.create_connection(("app.example.com", {named_site.port}))
            print("connected", flush=True)
            client.send(b"GET / HTTP/1.0\\r\\n\\r\\n")
            input()
            try:
                print(client.recv(4))
            except ConnectionResetError:
                print(b"")
        """
        read_until(process := box.spawn(probe(script), stdin=PIPE), b"connected\n")
        assert named_site.connections == 0
        answers.put(answer)
        assert (finish(process).stdout, named_site.connections) == (said, int(answer))

    def test_an_address_needs_its_own_grant(self, box, site, monkeypatch):
        if box.enforcement.backend == "landlock":
            pytest.skip("this aims at an address that only the sandbox's own network may have")
        real = socket.getaddrinfo  # Whatever the gateway dials is the site.
        monkeypatch.setattr(socket, "getaddrinfo", lambda _, *args, **kw: real(site.host, *args, **kw))
        grant = Grant("host", f"198.19.0.9:{site.port}")
        script = direct(f"http://{grant.target}")
        assert [denial.grant for denial in refused(box, script).denials] == [grant]
        assert works(box, script, grants=[grant, Grant("host", site.address)]) == "hello"

    def test_a_closed_port_of_an_allowed_host_refuses_and_is_no_denial(self, sandbox, named_site):
        box = sandbox(allow_hosts=["app.example.com", named_site.host])
        result = refused(box, probe(f"socket.create_connection(('app.example.com', {free_port()}))"))
        assert ("Connection refused" in result.stdout, result.denials) == (True, ())

    def test_an_event_loop_makes_many_connections_at_once(self, allowed, named_site):
        script = f"""
            import asyncio
            async def get():
                reader, writer = await asyncio.open_connection("app.example.com", {named_site.port})
                writer.write(b"GET / HTTP/1.0\\r\\n\\r\\n")
                return (await reader.read())[-5:]
            async def main():
                print(set(await asyncio.gather(*(get() for _ in range(20)))))
            asyncio.run(main())
        """
        assert (works(allowed, python(script)), named_site.connections) == ("{b'hello'}", 20)

    def test_special_names_and_other_records(self, box):
        script = """
            print(socket.gethostbyname("app.localhost"))
            print(socket.gethostbyname("a.example.com") != socket.gethostbyname("b.example.com"))
            socket.gethostbyname("no.such.invalid")
        """
        assert refused(box, probe(script)).stdout.split()[:2] == ["127.0.0.1", "True"]

    @pytest.mark.toolchain
    def test_nodes_http_and_fetch(self, allowed, named_site):
        need_inside(allowed, "node")
        script = """
            const url = process.argv[1];
            require("http").get(url, (r) => r.pipe(process.stdout));
            fetch(url).then((r) => r.text()).then((text) => process.stdout.write(text));
        """
        assert works(allowed, f"{NO_PROXY}node -e '{script}' {named_site.named}") == "hellohello"

    @pytest.mark.slow
    @pytest.mark.toolchain
    def test_a_jvm(self, allowed, named_site, workspace):
        need_inside(allowed, "javac")
        body = "System.out.write(new java.net.URL(a[0]).openStream().readAllBytes()); System.out.flush();"
        write(
            workspace,
            {"G.java": f"class G {{ public static void main(String[] a) throws Exception {{ {body} }} }}"},
        )
        assert works(allowed, f"java G.java {named_site.named}") == "hello"


class TestServices:
    def test_a_forward_leads_to_its_host_until_it_is_revoked(self, sandbox, named_site):
        box, port = sandbox(allow_hosts=[named_site.address]), free_port()
        narrow, url = box.permissions, f"http://localhost:{port}"
        running = waiting(box, fetch(url))
        box.update(narrow.with_grants([Grant("forward", f"{port}=app.example.com:{named_site.port}")]))
        assert (works(box, fetch(url)), finish(running).stdout) == ("hello", b"hello\n")
        refused(box, fetch(named_site.named))
        assert "in use" in refused(box, probe(f"socket.create_server(('127.0.0.1', {port}))")).stdout
        box.update(narrow)
        refused(box, fetch(url))
        assert named_site.connections == 2

    def test_a_service_sees_no_connection_that_the_command_did_not_get(self, sandbox, stack):
        service = stack.enter_context(Site("127.0.0.1"))
        box = sandbox(allow_ports=[service.port])
        failed = attempt(box, fetch(f"http://[::1]:{service.port}")).returncode  # where IPv6 is off
        assert works(box, fetch(service.url)) == "hello"
        assert service.connections == (1 if failed else 2)

    @cases(("name", "why"), {"down": ("app", "Connection refused"), "misspelt": ("ap", "Cannot resolve")})
    def test_a_forward_that_fails_says_why_once_and_offers_no_port_of_the_host(
        self, sandbox, named_site, stack, name, why
    ):
        own, notices = stack.enter_context(Site("127.0.0.1")), []
        forward = f"{own.port}={name}.example.com:{free_port()}"
        box = sandbox(forward=[forward], allow_hosts=[named_site.host], on_notice=notices.append)
        assert [refused(box, fetch(own.url)).denials for _ in range(2)] == [(), ()]
        assert ([why in notice for notice in notices if forward in notice], own.connections) == ([True], 0)

    def test_a_forward_to_a_name_does_not_reach_the_hosts_loopback(self, sandbox, named_site):
        box = sandbox(forward=[f"{(port := free_port())}=app.example.com:{named_site.port}"])
        denials = refused(box, fetch(f"http://127.0.0.1:{port}")).denials
        assert (denials[0].grant, named_site.connections) == (Grant("host", named_site.address), 0)

    def test_a_server_is_announced_and_can_be_published_while_it_runs(self, sandbox, workspace):
        heard, port = queue.SimpleQueue(), free_port()
        box = sandbox(on_listen=lambda *what: heard.put(what))
        write(workspace, {"page": "ok"})
        serve(box)  # on a port that it did not choose
        url = serve(box, port)
        if box.enforcement.backend != "landlock":
            number, command = heard.get(timeout=PATIENCE)
            assert (number, "TCPServer" in command.text) == (port, True)
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port))
        box.update(box.permissions.with_grants([Grant("publish", str(port))]))
        with urllib.request.urlopen(f"{url}/page") as answer:
            assert (answer.read(), heard.empty()) == (b"ok", True)

    def test_a_port_that_is_published_for_one_command_closes_with_it(self, box):
        port = free_port()
        script = f"s = socket.create_server(('127.0.0.1', {port})); print('ready', flush=True); s.accept()"
        process = box.spawn(probe(script), grants=[Grant("publish", str(port))])
        read_until(process, b"ready")
        with socket.create_connection(("127.0.0.1", port)):
            assert process.collect(PATIENCE).returncode == 0
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))

    @pytest.mark.protection("host-sockets")
    def test_one_unix_socket_for_one_command_and_not_through_a_link(self, box, workspace, outside, stack):
        def talk(path):
            return probe(f"s = socket.socket(socket.AF_UNIX); s.connect({str(path)!r}); s.send(b'hi')")

        servers = {name: stack.enter_context(socket.socket(socket.AF_UNIX)) for name in ("open", "closed")}
        for name, server in servers.items():
            server.bind(str(outside / name))
            server.listen()
            server.setblocking(False)
        grants = [Grant("socket", str(outside / "open"))]
        granted = waiting(box, talk(outside / "open"), grants=grants)
        refused(box, talk(outside / "open"))
        assert finish(granted).returncode == 0
        with servers["open"].accept()[0] as client:
            assert client.recv(2) == b"hi"
        refused(box, talk(outside / "closed"), grants=grants)
        os.remove(outside / "open")
        os.symlink(outside / "closed", outside / "open")
        refused(box, talk(outside / "open"), grants=grants)
        with pytest.raises(BlockingIOError):
            servers["closed"].accept()

    def test_the_gpus_devices_open_with_a_grant(self, box, stack, monkeypatch):
        """No real GPU: these nodes stand in for one, and are copies of /dev/zero."""
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev", prefix="agent-test-"))
            for name in ("gpu0", "gpu-modeset", "other"):
                os.mknod(f"{folder}/{name}", stat.S_IFCHR | 0o600, os.stat("/dev/zero").st_rdev)
        except PermissionError:
            pytest.skip("only root can make a device")
        monkeypatch.setattr(gpu, "PREFIXES", (f"{folder}/gpu",))
        share = [Grant("share", "gpu")]

        def use(name):
            return probe(f"print(os.read(os.open('{folder}/{name}', os.O_RDWR), 1))")

        refused(box, use("gpu0"))
        assert works(box, use("gpu0"), grants=share) == r"b'\x00'"
        refused(box, use("other"), grants=share), refused(box, use("gpu-modeset"), grants=share)

    def test_a_gpu_that_is_not_there_is_an_error(self, box, monkeypatch):
        monkeypatch.setattr(gpu, "PREFIXES", ())
        with pytest.raises(PolicyError, match="no GPU"):
            box.run("true", grants=[Grant("share", "gpu")])


def test_a_grant_revoked_while_a_command_starts_does_not_become_its_own(sandbox, site, monkeypatch):
    box = sandbox(allow_hosts=[site.address])
    works(box, fetch(site.url))
    narrow = box._permissions._replace(network=box.permissions.network._replace(hosts=()))
    monkeypatch.setattr(box, "_announce", lambda *_: box.update(narrow))
    assert attempt(box, fetch(site.url)).denials[0].grant == Grant("host", site.address)
