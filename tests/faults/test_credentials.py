"""A helper that hangs while the agent ends, and a host that fails with the secret in its hands."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.support.boxes import eventually, running
from tests.support.driver import AGENT, agent, write_config
from tests.support.tls import TOKEN, Service, trust

GET = """python3 -c '
import os, sys, urllib.request as r
for path in sys.argv[1:]:
    request = r.Request(os.environ["URL"] + path, headers={"Authorization": os.environ["TOKEN"]})
    try:
        print(r.urlopen(request).read())
    except Exception as error:
        print(type(error).__name__, getattr(error, "partial", None) or getattr(error, "read", str)())
'"""


@pytest.fixture
def service(monkeypatch, outside):
    with Service() as service:
        trust(monkeypatch, outside, service)
        monkeypatch.setenv("URL", service.url)
        yield service


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_hung_helper_ends_with_the_agent(service, workspace, ending):
    helper = '["sh", "-c", "sleep 601 & wait"]'
    write_config(f'[credentials.c]\nenv = "TOKEN"\ncommand = {helper}\nhosts = ["{service.address}"]\n')

    def helpers():
        family = psutil.Process(process.pid).children(recursive=True)
        return any(child.name() == "sleep" for child in family) and [child.pid for child in family]

    with subprocess.Popen(
        [*AGENT, "sandbox", "--", f"{GET} /"], cwd=workspace, stdin=subprocess.DEVNULL
    ) as process:
        started = eventually(helpers)
        os.kill(process.pid, ending)
    eventually(lambda: not running(started))
    assert not service.requests


def test_a_failing_host_gives_errors_without_the_secret_and_the_next_request_works(service, workspace, home):
    def reply(text):
        def send(request):
            request.wfile.write(text.encode())
            request.close_connection = True

        return send

    chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    service.pages |= {
        "/silent": reply(""),
        "/garbled": reply(f"{TOKEN}\r\n\r\n"),
        "/bad-chunk": reply(f"{chunked}{TOKEN}\r\n"),
        "/cut": reply(f"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nstart\n{TOKEN[:-1]}"),
    }
    script = f"{GET} /silent /garbled /bad-chunk /cut /"
    flag = ("--credential", f"TOKEN={service.address}")
    done = agent(
        "sandbox", *flag, "--", script, cwd=workspace, env={"TOKEN": TOKEN, "AGENT_LOG": f"{home}/log"}
    )
    silent, garbled, bad_chunk, cut, after = done.stdout.splitlines()
    assert "gave no valid HTTP answer" in silent and "gave no valid HTTP answer" in garbled
    assert bad_chunk.startswith("IncompleteRead") and (cut, after) == (
        "IncompleteRead b'start\\n'",
        "b'private'",
    )
    stored = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert TOKEN[:-1] not in done.stdout + done.stderr + stored.decode("latin-1")
