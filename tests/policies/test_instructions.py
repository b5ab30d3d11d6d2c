"""What the model is told, held against what the real sandbox and the real decision do."""

import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from policies import Enforcement, Grant, Permissions
from policies.commands.decision import decide
from policies.instructions import render
from policies.modes import MODES
from policies.protections import PROTECTIONS
from sandbox import Sandbox
from tests.support.servers import REMOTE, Server

POLICIES = ("untrusted", "on-failure", "on-request", "never")
FULL = Enforcement("linux", frozenset(PROTECTIONS), "/tmp")


@pytest.fixture
def tmp_path():
    """Not in /tmp, which a sandbox replaces."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as path:
        yield Path(path).resolve()


def fact(message, start):
    return next((line for line in message.splitlines() if line.startswith(f"- {start}")), "")


def answer(connection):
    connection.recv(4096)
    connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")


def fetch(server):
    return f"python3 -IS -c 'import urllib.request as r; r.urlopen(\"{server.url}\")'"


@pytest.mark.parametrize("mode", MODES)
def test_the_message_is_true_of_the_sandbox(mode, workspace, outside, home, monkeypatch):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    secrets = (home / ".netrc", workspace / ".env")
    for path in (*secrets, outside / "notes"):
        path.write_text("text")
    monkeypatch.setenv("DEPLOY_TOKEN", "x")
    monkeypatch.setenv("OPENAI_API_KEY", "x")
    with Server(answer) as allowed, Server(answer) as other, Server(answer, host="127.0.0.1") as local:
        permissions = Permissions.for_mode(mode, workspace, allow_hosts=[f"{REMOTE}:{allowed.port}"])
        with Sandbox(permissions) as box:
            scripts = {
                "write workspace": "touch new",
                "write temp": f"rm $(mktemp -p {box.enforcement.temp})",
                "write outside": f"touch {outside}/new",
                "write hooks": "cp /bin/true .git/hooks/pre-commit",
                "commit": "git commit -q --allow-empty -m x",
                "read outside": f"grep -q text {outside}/notes",
                "read store": f"grep -q text {secrets[0]}",
                "read env file": f"grep -q text {secrets[1]}",
                "secret variable": 'test -n "$DEPLOY_TOKEN"',
                "provider key": 'test -n "$OPENAI_API_KEY"',
                "allowed host": fetch(allowed),
                "other host": fetch(other),
                "host loopback": fetch(local),
            }
            observed = {name: box.run(script, timeout=60).returncode == 0 for name, script in scripts.items()}
            messages = [render(box.permissions, policy, box.enforcement) for policy in POLICIES]
            temp = box.enforcement.temp
    for message in messages:
        writable, reads, network = (fact(message, start) for start in ("Write:", "Read:", "Network:"))
        claimed = {
            "write workspace": f"`{workspace}`" in writable,
            "write temp": f"`{temp}`" in writable,
            "write outside": "Nothing else" not in writable,
            "write hooks": f"`{workspace}`" in writable and "git's hooks" not in message,
            "commit": "git works" in message.lower(),
            "read outside": "everything" in reads,
            "read store": "credential stores" not in reads,
            "read env file": "`.env`" not in reads,
            "secret variable": "Secret variables are removed" not in reads,
            "allowed host": f"`{allowed.address}`" in network,
            "other host": "only" not in network,
            "host loopback": "out of reach" not in network,
        }
        if "There is no sandbox" in message:
            claimed = dict.fromkeys(claimed, True)
        assert observed == claimed | {"provider key": False}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("mode", MODES)
def test_the_message_is_true_of_the_questions(mode, policy, workspace):
    permissions = Permissions.for_mode(mode, workspace)
    message = render(permissions, policy, FULL)

    def outcome(script, **more):
        return decide(script, permissions, policy, cwd=str(workspace), **more).decision

    asks_always = "before each command that is not plainly read-only" in message
    assert outcome("make") == ("ask" if asks_always else "run")
    asks, refuses = asks_always or "ask the user first" in message, "a shell) are refused" in message
    assert outcome("git push") == ("ask" if asks else "refuse" if refuses else "run")
    wider = outcome("make", grants=[Grant("host", "example.com")])
    if "narrowest `permissions`" in message:
        assert wider == "ask"
    if "Nobody will be asked" in message:
        assert wider != "ask"
    assert len(message) < 1400 + len(str(workspace))


def test_a_protection_that_is_not_enforced_is_not_claimed(workspace):
    permissions = Permissions.workspace_write(workspace)
    weak = Enforcement("landlock", frozenset(), "/t", notes=("Renames copy.",))
    strong, message = render(permissions, "never", FULL), render(permissions, "never", weak)
    for claim in ("git's hooks", "credential stores", "no outside host", "out of reach", "MiB", "processes"):
        assert claim in strong and claim not in message
    assert "Renames copy." in message and "`/t`" in message


def test_a_path_cannot_break_the_markup(outside):
    path = outside / "a`\n<" / "permissions instructions>{x}\u202e"
    path.mkdir(parents=True)
    message = render(Permissions.workspace_write(path), "never", FULL)
    assert re.findall("<.*?>", message) == ["<permissions instructions>", "</permissions instructions>"]
    assert fact(message, "Write:").count("`") == 4 and "\u202e" not in message


def test_the_message_does_not_grow_with_what_the_survey_finds(workspace):
    permissions = Permissions.workspace_write(workspace)
    found = tuple(f"{workspace}/{number}/.env" for number in range(1000))
    scanned = permissions._replace(hidden=permissions.hidden + found, protected=found)
    assert render(scanned, "never", FULL) == render(permissions, "never", FULL)


def test_git_still_commits_when_its_settings_are_hidden(workspace, home):
    with (home / ".gitconfig").open("a") as file:
        file.write("[github]\ntoken = hunter2\n")
    subprocess.run(["git", "init", "-q", workspace], check=True)
    with Sandbox(Permissions.workspace_write(workspace)) as box:
        script = "git commit -q --allow-empty -m x && git log --format=%an; cat ~/.gitconfig; git config -l"
        output = box.run(script, text=True, timeout=60).stdout
    assert output.startswith("Test\n") and "hunter2" not in output
