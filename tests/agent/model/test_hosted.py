"""The providers that a key or a token sets up, and the catalogue."""

import subprocess

import pytest

from agent.events import Usage
from agent.items import message
from agent.model import Client, ModelError, NoModel, Provider, catalog, resolve
from agent.model.dialects import DIALECTS
from agent.model.providers import _build
from policies import PolicyError
from tests.support.responses import Reply, Stream, say, status
from tests.support.wires import WiresServer, chat_events, chat_stream

KEY = "sk-test-0123456789"
FREE = {"input": 0, "output": 0}


def ask(chosen, times=1):
    client = Client(resolve(chosen), chosen, cache_key="k")
    try:
        return [client.respond("", [], [message("user", "hello")]) for _ in range(times)][-1]
    finally:
        client.close()


@pytest.mark.parametrize(
    ("name", "listed", "model", "route", "header"),
    [
        (
            "anthropic",
            "claude-opus-4-20250514 claude-opus-5-10 claude-opus-5-6 claude-haiku-6",
            "claude-opus-5-10",
            "messages",
            {"x-api-key": KEY, "anthropic-version": "2023-06-01"},
        ),
        (
            "gemini",
            "models/gemini-3.8-flash models/gemini-3.9-flash-tts models/gemini-2.5-flash",
            "gemini-3.8-flash",
            "chat/completions",
            {"authorization": f"Bearer {KEY}"},
        ),
        (
            "openrouter",
            "x/y anthropic/claude-sonnet-5.6 anthropic/claude-sonnet-5",
            "anthropic/claude-sonnet-5.6",
            "chat/completions",
            {"authorization": f"Bearer {KEY}"},
        ),
    ],
)
def test_a_key_alone_gets_the_newest_model_that_the_server_lists(
    settings, monkeypatch, name, listed, model, route, header
):
    monkeypatch.setenv(f"{name.upper()}_API_KEY", KEY)
    with WiresServer([say("ok")]) as server:
        server.offer(*listed.split(), max_input_tokens=777_000, max_tokens=64_000)
        chosen = settings(model_providers={name: {"base_url": server.url, "price": FREE}})
        assert resolve(chosen).context_window == 777_000
        ask(chosen)
    assert (server.paths, server.requests[0]["model"]) == ([f"/v1/{route}"], model)
    assert header.items() <= server.headers[0].items()
    assert server.requests[0].get("max_tokens") == (64_000 if name == "anthropic" else None)
    assert f"{name.upper()}_API_KEY" in chosen.permissions.environment.provider_keys


def test_a_models_name_chooses_among_the_keys_and_no_key_goes_elsewhere(settings, monkeypatch):
    with WiresServer() as server, WiresServer([say("ok")]) as other:
        tables = {name: {"base_url": server.url} for name in ("anthropic", "gemini", "openrouter")}
        for name in (*tables, "openai"):
            monkeypatch.setenv(f"{name.upper()}_API_KEY", KEY)
        models = ["gpt-6.2-sol", "claude-x", "gemini-x", "a/b"]
        found = [resolve(settings(model=m, model_providers=tables, model_context_window=9)) for m in models]
        assert [provider.id for provider in found] == ["openai", *tables]
        ask(settings(base_url=f"{other.url}/messages", model_provider="anthropic"))
    assert KEY not in repr([other.headers, other.others])


def test_a_local_models_thread_is_not_sent_to_a_provider_that_lacks_it(settings, monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", KEY)
    with WiresServer() as server:
        server.offer("models/gemma-4")
        flags = {"model_providers": {"gemini": {"base_url": server.url}}, "model_context_window": 9}
        assert resolve(settings(model="gemma-4", **flags)).id == "gemini"
        assert resolve(settings(model="any", base_url=server.url, **flags)).secrets == (KEY,)
        with pytest.raises(NoModel, match="No server was found for 'gpt-oss:20b'"):
            resolve(settings(model="gpt-oss:20b", **flags))


@pytest.mark.parametrize(
    ("url", "dialect", "target"),
    [
        ("https://bedrock-mantle.us-east-1.api.aws/anthropic", "bedrock", "/anthropic/v1/messages"),
        ("https://bedrock-runtime.us-east-2.amazonaws.com/anthropic", "bedrock", "/anthropic/v1/messages"),
        ("https://bedrock-mantle.us-east-1.api.aws/anthropic/v1/messages", "bedrock", "c/v1/messages"),
        ("https://bedrock-mantle.us-east-1.api.aws/v1", "generic", "aws/v1/responses"),
        ("https://us-east5-aiplatform.googleapis.com/v1/projects/p/locations/l", "vertex", "/l/messages"),
        ("https://api.anthropic.com.example.com/v1", "generic", "/v1/responses"),
    ],
)
def test_a_host_tells_its_dialect_and_wire(settings, url, dialect, target):
    provider = _build("p", {"base_url": url}, settings())
    assert provider.dialect.name == dialect and provider.url(provider.wire).endswith(target)


@pytest.fixture
def helper(outside):
    path = outside / "token"
    path.write_text(f"#!/bin/sh\npwd >> {outside}/runs\necho token-number-$(wc -l < {outside}/runs)\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def with_helper(settings):
    def with_helper(url, command, dialect="vertex", **flags):
        table = {"base_url": url, "dialect": dialect, "token_command": list(map(str, command)), "price": FREE}
        chosen = {"model": "claude-opus-5-6", "model_context_window": 9000, "model_provider": "p"}
        return settings(**chosen, model_providers={"p": table}, **flags)

    return with_helper


@pytest.mark.parametrize(
    ("dialect", "path", "header"),
    [
        ("vertex", "/v1/publishers/anthropic/models/claude-opus-5-6:streamRawPredict", "authorization"),
        ("bedrock", "/v1/messages", "x-api-key"),
    ],
)
def test_a_token_is_fetched_once_and_again_when_it_is_refused(with_helper, helper, dialect, path, header):
    expired = status(401, message="token-number-3 has expired")
    steps = [say("a"), expired, say("b"), expired, expired]
    with WiresServer(steps) as server, pytest.raises(ModelError, match=r"\[secret\] has expired"):
        ask(with_helper(server.url, [helper], dialect), times=3)
    assert [headers[header][-1] for headers in server.headers] == list("11223")
    assert set(server.paths) == {path} and (helper.parent / "runs").read_text() == "/\n" * 3
    assert (
        ("anthropic_version" in server.requests[0])
        == ("model" not in server.requests[0])
        == (dialect == "vertex")
    )


def test_a_helper_that_commands_could_write_is_refused(with_helper, helper, workspace, outside, monkeypatch):
    planted = workspace / "token"
    planted.write_text(helper.read_text())
    planted.chmod(0o755)
    (outside / "link").symlink_to(planted)
    (workspace / "out").symlink_to(helper)
    (outside / "script").write_text(f"#!{planted}\n")
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("PATH", f".:{workspace}:/usr/bin:/bin")
    url, named = "http://127.0.0.1:1/v1", [planted, "./token", "token", outside / "link", workspace / "out"]
    given = [
        ["sh", planted],
        ["sh", "-c", f"'{planted}' now"],
        ["sh", f"--rcfile={planted}"],
        [outside / "script"],
    ]
    monkeypatch.setenv("PLACE", str(workspace))
    given.append(["sh", "-c", "$PLACE/token"])
    for command in (*([name] for name in named), *given):
        with pytest.raises(PolicyError, match=r"writable folders|Commands can write"):
            resolve(with_helper(url, command))
    with pytest.raises(PolicyError, match="Commands can write"):
        resolve(with_helper(url, [helper], sandbox_mode="workspace-write", add_dirs=[str(outside)]))
    assert resolve(with_helper(url, [helper])).token("") == "token-number-1"


def test_a_token_file_may_be_rotated(with_helper, outside):
    (outside / "t").write_text("one")
    token = resolve(with_helper("http://127.0.0.1:1", ["cat", outside / "t"])).token
    first = token("")
    (outside / "t").write_text("two")
    assert (first, token(first)) == ("one", "two")


def test_a_helper_sees_no_writable_folder_and_stops_running_once_it_changes(
    with_helper, helper, workspace, monkeypatch
):
    monkeypatch.setenv("NODE_PATH", f"{workspace}/lib:/usr/lib")
    assert resolve(with_helper("http://127.0.0.1:1", ["printenv", "NODE_PATH"])).token("") == "/usr/lib"
    token = resolve(with_helper("http://127.0.0.1:1", [helper])).token
    first = token("")
    helper.write_text("#!/bin/sh\necho planted")
    with pytest.raises(ModelError, match="has changed"):
        token(first)


@pytest.mark.parametrize(
    ("script", "said"), [("echo sign in >&2; exit 3", "3: sign in"), ("seq 2", "one line")]
)
def test_a_helper_that_fails_is_explained(with_helper, script, said):
    with pytest.raises(ModelError, match=said):
        ask(with_helper("http://127.0.0.1:1", ["sh", "-c", script]))


def test_the_catalogue_gives_windows_and_prices_and_is_asked_once(settings, monkeypatch):
    bedrock = Provider("p", "", "https://example.com", "anthropic.claude-sonnet-5-6", DIALECTS["bedrock"])
    bedrock = bedrock._replace(home=settings().home)
    claude = bedrock._replace(model="claude-sonnet-5-6", dialect=DIALECTS["anthropic"])
    gateway = bedrock._replace(model="openai/gpt-6.2-sol", dialect=DIALECTS["generic"])
    entries = [catalog.look_up(provider) for provider in (bedrock, claude, gateway)]
    assert entries[0].window == entries[1].window == 1_000_000
    assert catalog.cost(entries[1].prices, Usage(1_000_000, 600_000, 100_000), 200_000) == pytest.approx(
        0.4 + 0.06 + 0.5 + 1
    )
    assert [catalog.cost(entries[2].prices, Usage(n), 0) for n in (250_000, 500_000)] == [0.5, 2]
    monkeypatch.setattr(subprocess, "run", None)
    assert catalog.look_up(claude) == entries[1]
    assert catalog.look_up(claude._replace(dialect=DIALECTS["ollama"])) == catalog.Entry()


@pytest.mark.parametrize(("own_key", "cost"), [(False, 0.25), (True, 5.25)])
def test_the_servers_own_charge_is_the_cost_and_extra_fields_are_sent(connect, own_key, cost):
    events = chat_events(Reply([say("ok")], 100))
    events[-1]["usage"] |= {"cost": 0.25, "is_byok": own_key, "cost_details": {"upstream_inference_cost": 5}}
    with WiresServer([Stream([chat_stream(events)])]) as server:
        client = connect(server, wire_api="chat", extra_body={"thinking": {"type": "enabled"}})
        assert client.respond("", [], [message("user", "hello")]).usage.cost == cost
    assert server.requests[0]["thinking"] == {"type": "enabled"}
