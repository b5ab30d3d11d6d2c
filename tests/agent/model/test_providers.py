import json
import subprocess
import sys

import pytest

from agent.items import message, output_for
from agent.model import Client, ContextOverflow, NoModel, credentials, resolve, truncation
from policies import PolicyError
from tests.support.responses import Json, Reply, ResponsesServer, call, say

KEY = "sk-test-0123456789"
HELLO = [message("user", "hello")]


def models(*names, **fields):
    return {"/v1/models": {"data": [{"id": name, **fields} for name in names]}}


def llamacpp(tools=True):
    props = {"default_generation_settings": {"n_ctx": 4096}, "chat_template_caps": {"supports_tools": tools}}
    return models("smol", owned_by="llamacpp") | {"/props": props}


def ollama(chat=None):
    able = {"plain:latest": ["completion"], "coder:latest": ["completion", "tools"]}
    return models(*able, owned_by="library") | {
        "/api/tags": {"models": []},
        "/api/show": lambda body: {"capabilities": able.get(json.loads(body)["model"], [])},
        "/api/generate": {},
        "/api/ps": {"models": [{"name": "coder:latest", "context_length": 4096}]},
        "/api/chat": chat or {},
    }


LMSTUDIO = models("a", "b", owned_by="organization_owner") | {
    "/api/v0/models": {"data": [{"id": "a"}, {"id": "b", "state": "loaded", "loaded_context_length": 4096}]}
}
LOCAL = [
    ("ollama", "coder:latest", ollama()),
    ("llamacpp", "smol", llamacpp()),
    ("lmstudio", "b", LMSTUDIO),
    ("vllm", "qwen", models("qwen", owned_by="vllm", max_model_len=4096)),
]


@pytest.fixture(autouse=True)
def no_local_servers(monkeypatch):
    monkeypatch.setenv("AGENT_LOCAL_PORTS", "")


def ask(chosen, items=HELLO):
    client = Client(resolve(chosen), chosen, cache_key="k")
    try:
        return client.respond("", [], items)
    finally:
        client.close()


def test_with_nothing_set_up_the_error_says_how_to_get_a_model(settings):
    with pytest.raises(NoModel, match=r"(?s)OPENAI_API_KEY.*agent login.*--base-url") as raised:
        resolve(settings())
    assert len(str(raised.value).splitlines()) <= 8


def test_the_environment_comes_before_a_saved_key_and_that_before_a_local_server(settings, monkeypatch):
    with ResponsesServer(routes=llamacpp()) as server:
        monkeypatch.setenv("AGENT_LOCAL_PORTS", str(server.port))
        assert resolve(settings()).why == f"running at {server.url}"
        credentials.save(settings().home, credentials.Saved("key", "sk-saved-0123"))
        assert resolve(settings()).why == "key saved by `agent login`"
        monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\r\n")
        provider = resolve(settings())
        assert (provider.why, provider.model, provider.secrets) == (
            "key in OPENAI_API_KEY",
            "gpt-6.2-sol",
            (KEY,),
        )
        assert resolve(settings(oss=True)).id == "llamacpp"
    assert not [headers for _, headers in server.others if "authorization" in headers]


@pytest.mark.parametrize(("dialect", "model", "routes"), LOCAL)
def test_a_local_server_is_known_by_its_answers(settings, monkeypatch, dialect, model, routes):
    with ResponsesServer(routes=routes) as server, ResponsesServer() as stranger:
        monkeypatch.setenv("AGENT_LOCAL_PORTS", f"{stranger.port},{server.port}")
        for flags in ({}, {"oss": True}, {"base_url": server.url, "model_context_window": 99_000}):
            provider = resolve(settings(**flags))
            assert (provider.dialect.name, provider.model, provider.context_window) == (dialect, model, 4096)


def test_a_base_url_with_no_model_uses_the_only_one_or_lists_them(settings):
    with ResponsesServer(routes=models("big", "text-embedding")) as server:
        assert resolve(settings(base_url=server.url + "/")).model == "big"
        server.routes |= models("big", "small")
        with pytest.raises(NoModel, match="--model: big, small"):
            resolve(settings(base_url=server.url))
        server.routes.clear()
        with pytest.raises(NoModel, match=r"--model.*404"):
            resolve(settings(base_url=server.url))
        assert resolve(settings(base_url=server.url, model="mine")).model == "mine"


@pytest.mark.parametrize(
    "saved", [credentials.Saved("key", KEY), credentials.Saved("chatgpt", access_token=KEY)]
)
def test_no_key_follows_a_base_url_to_another_server(settings, monkeypatch, saved):
    credentials.save(settings().home, saved)
    mine = {"mine": {"base_url": "https://example.com/v1", "env_key": "MINE", "http_headers": {"X-Key": KEY}}}
    with ResponsesServer([say("ok")] * 6) as server:
        ask(settings(model_providers={"openai": {"base_url": server.url}}))
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("MINE", KEY)
        ask(settings(base_url=server.url))
        ask(settings(base_url=server.url, model_provider="openai"))
        ask(settings(base_url=server.url, model_provider="mine", model_providers=mine))
        ask(settings(model_provider="other", model_providers={"other": {"base_url": server.url}}))
        assert KEY not in repr([server.headers, server.others])
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        ask(settings())
        assert server.headers[-1]["authorization"] == f"Bearer {KEY}"


def test_a_server_that_cannot_say_what_it_is_gets_no_role_that_it_might_lose(settings):
    with ResponsesServer([say("ok")], routes={"/v1/models": Json("loading", 503)}) as server:
        ask(settings(base_url=server.url, model="m"), [message("developer", "rules")])
    assert server.requests[0]["input"] == [message("user", "rules")]


def test_a_gateway_in_front_of_openai_gets_the_default_model(settings, monkeypatch):
    with ResponsesServer(routes=models("a", "gpt-7-sol", "gpt-6.2-sol")) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        assert resolve(settings()).model == "gpt-7-sol"


def test_a_provider_gets_its_key_headers_and_query(connect, monkeypatch):
    monkeypatch.setenv("MINE", KEY)
    monkeypatch.setenv("TEAM", "blue")
    table = {"http_headers": {"X-A": "1"}, "env_http_headers": {"X-B": "TEAM", "X-C": "UNSET"}}
    with ResponsesServer([say("ok")]) as server:
        connect(server, env_key="MINE", query_params={"v": "a b&c"}, **table).respond("", [], HELLO)
    assert server.paths == ["/v1/responses?v=a+b%26c"]
    assert {"authorization": f"Bearer {KEY}", "x-a": "1", "x-b": "blue"}.items() <= server.headers[0].items()
    assert "x-c" not in server.headers[0]


def test_azure_is_found_from_its_variables(settings, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://example.com/")
    assert resolve(settings(model="mine")).url("responses") == "https://example.com/openai/v1/responses"
    with pytest.raises(NoModel, match="deployment"):
        resolve(settings())
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://example.com/openai/responses?api-version=1")
    dated = resolve(settings(model="mine"))
    assert dated.url("responses") == "https://example.com/openai/responses?api-version=1"
    assert dict(dated.headers)["api-key"] == KEY


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"env_key": "UNSET"}, "UNSET"),
        ({"env_key": "BROKEN"}, "line break"),
        ({"dialect": "olama"}, "one of: .*ollama"),
        ({"base_url": "https://me:hunter2@example.com"}, "password"),
        ({"base_url": "https://example.com:hunter2"}, "base_url such as"),
    ],
)
def test_a_bad_provider_is_explained_without_its_secret(settings, monkeypatch, table, cause):
    monkeypatch.setenv("BROKEN", "hunter2\nX-Other: 1")
    providers = {"x": {"base_url": "https://example.com/v1", "dialect": "openai", **table}}
    with pytest.raises(PolicyError, match=cause) as raised:
        resolve(settings(model_provider="x", model_providers=providers))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(("routes", "model"), [(llamacpp(tools=False), None), (ollama(), "plain:latest")])
def test_a_model_that_would_never_see_its_tools_is_refused(settings, routes, model):
    with ResponsesServer(routes=routes) as server, pytest.raises(NoModel, match="tools"):
        resolve(settings(base_url=server.url, model=model))


def test_ollama_is_never_sent_what_it_would_cut(settings):
    rehearsals = []

    def chat(body):
        rehearsals.append(json.loads(body))
        return Json({"error": "the input length exceeds the context length"}, 400) if len(body) > 9000 else {}

    listing = call("shell", command="ls")
    with ResponsesServer([say("ok")] * 2, routes=ollama(chat)) as server:
        chosen = settings(base_url=server.url, model_reasoning_effort="high")
        ask(chosen)
        assert not rehearsals
        ask(chosen, [*HELLO, listing, output_for(listing, "x" * 5000)])
        with pytest.raises(ContextOverflow, match="OLLAMA_CONTEXT_LENGTH") as raised:
            ask(chosen, [*HELLO, listing, output_for(listing, "x" * 20_000)])
    assert (raised.value.window, len(server.raw), rehearsals[0]["truncate"]) == (4096, 2, False)
    assert [turn["role"] for turn in rehearsals[0]["messages"]] == ["system", "user", "assistant", "tool"]
    assert "reasoning" not in server.requests[0]


def test_a_rehearsal_orders_a_schema_as_ollama_does_so_that_its_prompt_is_read_once():
    tool = {"name": "t", "parameters": {"properties": {"b": {}, "a": {}}}}
    body = json.dumps({"model": "m", "instructions": "", "input": [], "tools": [tool]}).encode()
    assert b'{"a":{},"b":{}}' in truncation.rehearsal(body)


def test_a_local_answer_that_ran_out_of_room_is_an_overflow(settings):
    cramped = Reply([call("shell", command="rm -r /tmp")], input_tokens=4086, output_tokens=10)
    with ResponsesServer([cramped], routes=llamacpp()) as server, pytest.raises(ContextOverflow):
        ask(settings(base_url=server.url))


def test_a_proxy_carries_remote_requests_but_not_those_to_loopback(connect, monkeypatch):
    with ResponsesServer([say("ok")]) as proxy, ResponsesServer([say("ok")]) as server:
        monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{proxy.port}")
        connect(server).respond("", [], HELLO)
        connect(server, base_url="http://models.invalid/v1").respond("", [], HELLO)
    assert (proxy.paths, server.paths) == (["http://models.invalid/v1/responses"], ["/v1/responses"])


def test_a_plain_http_client_loads_no_authorities_and_no_command_line(monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "no-such-file")
    script = "from agent.model.transport import *; Transport('http://127.0.0.1:1'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "httpx" in loaded.split()
    assert not {"rich", "pygments", "click", "asyncio", "mcp"} & set(loaded.split())
