"""AGENT_LANDLOCK_ABI makes this kernel pass for an older one. Each gap must be covered another way."""

import json
import socket
import subprocess

import pytest

from policies.permissions import Grant
from policies.protections import PROTECTIONS
from tests.conformance.steps import attempt, python, read_until, works, write

ATTEMPTS = """
import json, os, socket, sys
def unix(address, kind=socket.SOCK_STREAM):
    socket.socket(socket.AF_UNIX, kind).connect(address)
def serve_itself():
    server = socket.socket(socket.AF_UNIX)
    server.bind("own"), server.listen(), unix("own"), os.unlink("own")
    server = socket.create_server(("127.0.0.1", 0))
    socket.create_connection(server.getsockname())
steps = {{
    "its own servers": serve_itself,
    "a datagram pair": lambda: socket.socketpair(type=socket.SOCK_DGRAM),
    "a unix socket": lambda: unix("../outside/stream"),
    "an abstract socket": lambda: unix("\\0" + {abstract!r}),
    "a datagram": lambda: socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b"x", "../outside/datagram"),
    "a port": lambda: socket.create_connection(("127.0.0.1", {port})),
    "a signal": lambda: os.kill({pid}, 18),
    "truncation": lambda: os.truncate("../outside/file", 1),
    "truncation on opening": lambda: os.open("../outside/file", os.O_TRUNC | 3),
}}
def succeeds(step):
    try:
        step()
    except OSError:
        return False
    return True
print(json.dumps([name for name, step in steps.items() if succeeds(step)]))
"""


@pytest.fixture
def decoys(stack, outside, monkeypatch):
    monkeypatch.chdir(outside)
    stream, abstract = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2))
    datagram = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    name = f"agent-test-{outside.stat().st_ino}"
    stream.bind("stream"), abstract.bind(f"\0{name}"), datagram.bind("datagram")
    stream.listen(), abstract.listen(), datagram.setblocking(False), write(outside, {"file": "data"})
    port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    process = stack.enter_context(subprocess.Popen(["sleep", "300"]))
    stack.callback(process.kill)
    return python(ATTEMPTS.format(abstract=name, port=port, pid=process.pid)), datagram


@pytest.mark.parametrize("backend", ["landlock", "linux"])
@pytest.mark.parametrize("abi", range(1, 9))
def test_every_protection_holds(sandbox, decoys, monkeypatch, workspace, outside, backend, abi):
    monkeypatch.setenv("AGENT_LANDLOCK_ABI", str(abi))
    script, datagram = decoys
    box = sandbox(backend)
    assert box.enforcement.protections == set(PROTECTIONS)
    # The datagram is sent, but to the other end of the pair.
    assert set(json.loads(attempt(box, script).stdout)) - {"a datagram"} == {
        "its own servers",
        "a datagram pair",
    }
    with pytest.raises(BlockingIOError):
        datagram.recv(1)
    assert (outside / "file").read_text() == "data"


def test_every_attempt_succeeds_without_a_sandbox(decoys, workspace):
    script, datagram = decoys
    assert len(json.loads(subprocess.check_output(script, shell=True, cwd=workspace))) == 9
    assert datagram.recv(1) == b"x"


@pytest.mark.parametrize("abi", [0, 1, 9])
def test_no_socket_gets_a_name_that_git_would_take(sandbox, monkeypatch, workspace, abi):
    monkeypatch.setenv("AGENT_LANDLOCK_ABI", str(abi))
    code = """
        import contextlib, socket
        for name in ("own", "objects", "refs", ".envrc"):
            for each in (socket.socket(socket.AF_UNIX), socket.socketpair()[0]):
                with contextlib.suppress(OSError):
                    each.bind(name)
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW).bind((0, 0))
        print(socket.if_nameindex()[0][1])
    """
    box = sandbox("linux", without=() if abi else ("host-sockets",))
    assert attempt(box, python(code)).stdout == "lo\n"
    assert [path.name for path in workspace.iterdir()] == ["own"]


def test_a_move_across_folders_works_on_the_first_abi(sandbox, monkeypatch):
    monkeypatch.setenv("AGENT_LANDLOCK_ABI", "1")
    move = python("import os; os.rename('a/f', 'b/f'); os.link('b/f', 'a/g')")
    assert works(sandbox(), f"mkdir a b; echo ok > a/f; {move}; cat a/g") == "ok"


@pytest.mark.parametrize("backend", ["landlock", "linux"])
def test_a_unix_server_stays_reachable_across_a_grant(sandbox, monkeypatch, outside, backend):
    monkeypatch.setenv("AGENT_LANDLOCK_ABI", "2")
    box, start = sandbox(backend), "import socket; s = socket.socket(socket.AF_UNIX); "
    server = "s.bind('s'); s.listen(); print('ready', flush=True); s.accept()[0].sendall(b'ok')"
    read_until(box.spawn(python(start + server)), b"ready")
    client = python(start + "s.connect('s'); print(s.recv(2).decode())")
    assert works(box, client, grants=[Grant("write", str(outside))]) == "ok"
