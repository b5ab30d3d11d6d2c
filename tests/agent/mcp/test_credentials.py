import sys
from pathlib import Path

import pytest

from sandbox.values import CredentialUse
from tests.support import mcp_server, tls
from tests.support.driver import agent
from tests.support.responses import call

SERVER = {"command": sys.executable, "args": ["-ISc", Path(mcp_server.__file__).read_text()]}


def fetch(service):
    script = f'curl -sS -H "Authorization: Bearer $FORGE" {service.url}/; echo " $FORGE" | rev'
    return call("mcp__s__run", code=f"os.popen({script!r}).read()")


@pytest.fixture
def service(monkeypatch, tmp_path):
    with tls.Service() as service:
        tls.trust(monkeypatch, tmp_path, service)
        yield service


def test_a_server_uses_a_secret_that_neither_it_nor_a_command_can_see(
    driver, service, workspace, monkeypatch
):
    monkeypatch.setenv("FORGE", "plain-words-here")  # nothing about it looks like a secret
    service.token = "plain-words-here"
    added = agent(
        "mcp",
        "add",
        "s",
        "--credential",
        f"FORGE={service.named}",
        "--",
        SERVER["command"],
        *SERVER["args"],
        cwd=workspace,
    )
    assert f"uses FORGE={service.named}" in added.stdout
    used, seen = driver.turn(fetch(service), call("shell", command='echo "[$FORGE]"'), answers=["once"])
    assert "private" in used and service.token[::-1] not in used and seen.endswith("[]\n")
    assert [question.kind for question in driver.questions] == ["mcp"]
    assert [use.port for use in driver.seen(CredentialUse)] == [service.port]


@pytest.mark.slow
def test_a_servers_secret_file_is_closed_and_its_helper_is_not_one_that_commands_can_write(
    driver, service, workspace, outside
):
    (secret := workspace / "notes").write_text(tls.TOKEN)
    (helper := outside / "helper").write_text(f"#!/bin/sh\necho {tls.TOKEN}\n")
    helper.chmod(0o755)

    def attempt(source, **flags):
        table = {"credentials": {"forge": {"env": "FORGE", "hosts": [service.named], **source}}}
        driver.open(mcp_servers={"s": SERVER | table}, **flags)
        driver.turn(fetch(service), call("shell", command="rev notes"), answers=["once"])
        return driver.outputs()

    used, read = attempt({"file": str(secret)})
    assert "private" in used and not read.startswith("Exit code: 0")
    assert "private" in attempt({"command": [str(helper)]})[0]
    assert "Commands can write" in attempt({"command": [str(helper)]}, add_dirs=[str(outside)])[0]
