"""Credentials from the user's side: who may define one, the question, and the record."""

import json
import subprocess
import sys

import pytest

from agent import config
from agent.config import trust as trusted
from policies import Grant, PolicyError
from tests.support.driver import AGENT, agent, write_config
from tests.support.responses import call
from tests.support.tls import TOKEN, Service, trust

FORGE = '[credentials.forge]\nenv = "TOKEN"\nhosts = ["api.example.com"]\nallow = ["GET /a/**"]\n'
GET = (
    'python3 -c "import sys, urllib.request as r; '
    "print(r.urlopen(r.Request(sys.argv[1], headers={'Authorization': sys.argv[2]})).read())\""
)


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)


@pytest.fixture
def service(monkeypatch, outside):
    with Service() as service:
        trust(monkeypatch, outside, service)
        yield service


@pytest.fixture
def load(workspace, outside):
    def load(ceiling="", **flags):
        (outside / "ceiling.toml").write_text(ceiling)
        return config.load(flags, cwd=str(workspace), requirements=str(outside / "ceiling.toml"))

    return load


def names(settings):
    return [credential.name for credential in settings.permissions.network.credentials]


def test_a_project_defines_none_even_when_trusted(load, workspace):
    (workspace / ".agent").mkdir()
    text = f'{FORGE}[mcp_servers.s]\ncommand = "s"\ncredentials = ["TOKEN=api.example.com"]\n'
    (workspace / ".agent/config.toml").write_text(text)
    settings = load()
    trusted.accept(settings.home, settings.project, text.encode())
    settings = load()
    assert not names(settings) and "credentials" not in settings.mcp_servers["s"]
    assert "are ignored" in settings.warnings[0]
    write_config(FORGE)
    assert names(load(credentials=["TOKEN=b.example.com"])) == ["forge", "TOKEN=b.example.com:443"]


def test_a_missing_secret_is_a_warning_for_a_table_and_an_error_for_a_flag(load, monkeypatch):
    write_config(FORGE)
    monkeypatch.delenv("TOKEN")
    assert not names(load()) and "forge has no secret: TOKEN is not set" in load().warnings[0]
    with pytest.raises(PolicyError, match="TOKEN is not set"):
        load(credentials=["TOKEN=api.example.com"])


@pytest.mark.parametrize(
    "ceiling",
    [
        'allowed_credential_hosts = ["*.example.org"]',
        'allowed_hosts = ["a.example.org"]',
        "allowed_pass_env = []",
        FORGE,
    ],
)
def test_the_ceiling_bounds_them(load, ceiling):
    assert load(ceiling).ceiling.refuses([Grant("credential", "TOKEN=api.example.com:443")])
    with pytest.raises(PolicyError, match="does not allow credentials = TOKEN=api"):
        load(ceiling, credentials=["TOKEN=api.example.com"])
    if "example.org" in ceiling:
        assert names(load(ceiling, credentials=["TOKEN=a.example.org"]))
    assert names(load(ceiling)) == ["forge"] * (ceiling == FORGE)


def test_the_ceiling_bounds_presets(load):
    assert names(load("allowed_credential_hosts = []", allow_presets=["go"])) == ["go"]
    with pytest.raises(PolicyError, match="does not allow allow_presets = go"):
        load('allowed_hosts = ["example.com"]', allow_presets=["go"])


def test_one_approval_binds_a_masked_secret_and_each_use_is_recorded(driver, service, workspace, home):
    (workspace / ".env").write_text(f"API_KEY={TOKEN}\n")
    service.pages["/"] = lambda request: request.answer(200, f"hello {TOKEN}".encode())
    script = f". ./.env; {GET} {service.url} $API_KEY"
    asked = call("shell", command=script, permissions={"credentials": [f".env:API_KEY={service.address}"]})
    outputs = driver.turn(asked, call("shell", command=script), answers=["project"])
    assert all("hello ****" in output for output in outputs) and len(outputs) == 2
    (question,) = driver.questions
    assert question.opens == (f"use the secret {workspace}/.env:API_KEY in any request to {service.address}",)
    driver.open()  # a new thread, with the stored grant
    driver.turn()
    assert f"API_KEY to {service.address}" in "".join(driver.texts())
    driver.close()
    stored = b"".join(path.read_bytes() for path in (home / ".agent").rglob("*") if path.is_file())
    assert stored.count(b'"credential.used"') == 2
    assert TOKEN.encode() not in stored and TOKEN not in json.dumps(driver.server.requests)


def test_a_grant_only_reads_in_plan_mode_and_ends_when_revoked(driver, service):
    session = driver.open()
    grant = session.policy.grants.make("credential", f"TOKEN={service.address}")
    session.policy.grants.give(grant, "thread")
    put = call("shell", command=f"{GET.replace('headers=', 'bytes(1), headers=')} {service.url} $TOKEN")
    get = call("shell", command=f"{GET} {service.url} $TOKEN")
    assert "b'private'" in driver.turn(put)[0]
    session.policy.set_planning(True)
    read, written = driver.turn(get, put, answers=[None])
    assert "b'private'" in read and "does not allow POST /" in written
    session.policy.set_planning(False)
    session.policy.grants.take(grant)
    assert not session.policy.permissions.network.credentials
    assert driver.turn(call("shell", command='echo "[$TOKEN]"'))[0].endswith("[]\n")


def test_a_wrapped_program_uses_the_models_key_and_cannot_print_it(service, workspace):
    flag, env = ("--credential", f"OPENAI_API_KEY={service.address}"), {"OPENAI_API_KEY": TOKEN}
    done = agent("sandbox", *flag, "--", f"env; {GET} {service.url} $OPENAI_API_KEY", cwd=workspace, env=env)
    assert "b'private'" in done.stdout and "OPENAI_API_KEY=ghp_" in done.stdout and TOKEN not in done.stdout
    assert f"in GET {service.host}/" in agent("log", cwd=workspace).stdout
    shown = agent("policy", "show", *flag, cwd=workspace, env=env).stdout
    assert f"credentials  $OPENAI_API_KEY to {service.address}" in shown and TOKEN not in shown


def test_a_sandbox_with_no_credential_loads_none_of_this(workspace, service):
    words = [sys.executable, "-X", "importtime", *AGENT[1:], "sandbox", "--allow-host", service.address]
    done = subprocess.run(
        [*words, "--", f"{GET} {service.url} none"], cwd=workspace, capture_output=True, text=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "sandbox.network.proxy" in loaded
    assert not loaded & {"cryptography", "ssl", "policies.credentials", "sandbox.credentials"}


def test_a_subagents_use_of_a_secret_is_recorded(driver, service, workspace):
    driver.open(credentials=[f"TOKEN={service.address}"])
    driver.turn(call("delegate", task="look"), call("shell", command=f"{GET} {service.url} $TOKEN"))
    assert f"[subagent 1] TOKEN={service.address} in GET" in agent("log", cwd=workspace).stdout
