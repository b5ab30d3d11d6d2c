import copy
import itertools
import json

import pytest

from agent.items import message, output_for
from agent.model import Client, ModelError, Provider
from agent.model.dialects import DIALECTS
from agent.model.wires import WIRES, responses
from agent.model.wires.base import Options, Request
from agent.model.wires.schemas import plain
from agent.tools.tool import function, table
from tests.support.api_schema import validator
from tests.support.responses import ResponsesServer, call, overflow, patch, raw_call, reasoning, say, status
from tests.support.tools import definitions
from tests.support.wires import WiresServer

IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,iVBORw0KGgo=", "detail": "auto"}
TOOLS = definitions(Provider("", "", "", dialect=DIALECTS["openai"]))
CALLS = [call("shell", command="ls"), patch("*** Begin Patch"), call("view_image", path="a.png")]
HISTORY = [
    message("developer", "<permissions instructions>"),
    message("user", "look at \udc80 é", IMAGE),
    reasoning("hm") | {"status": "completed"},
    say("I will") | {"phase": "commentary"},
    *CALLS,
    *map(output_for, CALLS, ["a.png", "Done", [IMAGE]]),
    message("developer", "<permissions instructions> again"),
    reasoning("bare") | {"encrypted_content": None},
    say("done"),
]


@pytest.fixture
def sent(settings):
    """The bodies that a dialect sends as the history grows by one item at a time."""

    def sent(dialect, history=HISTORY, **options):
        dialect = DIALECTS[dialect] if isinstance(dialect, str) else dialect
        with ResponsesServer(itertools.repeat(say("ok")), routes={"/api/chat": {}}) as server:
            client = Client(Provider("t", "T", server.url, "gpt-5.5", dialect), settings(), cache_key="key")
            for size in range(1, len(history) + 1):
                client.respond("Be useful.", TOOLS, history[:size], **options)
            client.close()
        return server

    return sent


@pytest.mark.parametrize("dialect", DIALECTS)
def test_requests_fit_the_schema_of_the_api(sent, shared_data, dialect):
    validator(shared_data).validate(sent(dialect, output_schema={"type": "object"}).requests[-1])


def test_the_schema_check_can_fail(sent, shared_data):
    good = sent("openai", HISTORY[:1]).requests[0]
    assert not validator(shared_data).is_valid(good | {"tools": [{"type": "function"}]})
    assert not validator(shared_data).is_valid(good | {"input": [{"type": "function_call_output"}]})


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_request_extends_the_last_byte_for_byte_and_the_history_is_untouched(sent, dialect):
    before = copy.deepcopy(HISTORY)
    for earlier, later in itertools.pairwise(sent(dialect).raw):
        assert later.startswith(earlier.removesuffix(b"]}"))
    assert before == HISTORY


@pytest.mark.parametrize("dialect", DIALECTS)
def test_no_dialect_loses_the_permissions_a_tool_or_an_image(sent, dialect):
    body = sent(dialect).raw[-1].decode()
    assert body.count("<permissions instructions>") == body.count(IMAGE["image_url"]) == 2
    head = body.partition('"type":"message"')[0]
    assert all(f'"name":"{tool["name"]}"' in head for tool in TOOLS if "name" in tool)


def test_openai_gets_a_stateless_request_with_items_as_they_came(sent):
    body = sent("openai").requests[-1]
    assert (body["store"], body["stream"], body["prompt_cache_key"]) == (False, True, "key")
    assert body["include"] == ["reasoning.encrypted_content"]
    assert "previous_response_id" not in body
    assert body["input"][2]["encrypted_content"] == HISTORY[2]["encrypted_content"]
    assert body["input"][3:11] == HISTORY[3:11]


@pytest.mark.parametrize("dialect", ["llamacpp", "ollama", "vllm", "lmstudio"])
def test_local_servers_get_only_plain_messages_and_functions(sent, dialect):
    body = sent(dialect, [*HISTORY, raw_call("shell", "{broken")]).requests[-1]
    assert {tool["type"] for tool in body["tools"]} == {"function"}
    assert {item.get("role") for item in body["input"]} == {"user", "assistant", None}
    assert not [item for item in body["input"] if item["type"].startswith("custom")]
    assert all(isinstance(item.get("output", ""), str) for item in body["input"])
    assert all(isinstance(json.loads(item.get("arguments", "{}")), dict) for item in body["input"])


def test_a_plan_gets_its_functions_in_the_input(sent):
    body = sent("chatgpt", HISTORY[:2]).requests[-1]
    assert [tool["type"] for tool in body["tools"]] == ["web_search"]
    assert [item["type"] for item in body["input"]] == ["additional_tools", "message", "message"]


def test_a_model_without_sight_is_told_of_each_image(sent):
    body = sent(DIALECTS["llamacpp"]._replace(images=False)).raw[-1]
    assert (body.count(b"cannot see images"), body.count(b"base64")) == (2, 0)


def test_each_item_is_encoded_once_and_another_history_is_noticed(connect, monkeypatch):
    encoded, real = [], responses.encode
    monkeypatch.setattr(responses, "encode", lambda item: encoded.append(item) or real(item))
    history = [message("user", str(number)) for number in range(20)]
    with ResponsesServer(itertools.repeat(say("ok"))) as server:
        client = connect(server)
        for size in range(1, 21):
            client.respond("", [], history[:size])
        assert len(encoded) == 20
        for other in (history[::-1], history[:3]):
            client.respond("", [], other)
            assert server.requests[-1]["input"] == other


def test_compaction_uses_the_route_where_there_is_one(connect, shared_data):
    shorter = [message("user", "task"), {"type": "compaction", "encrypted_content": "sealed"}]
    with ResponsesServer([say("ok")], compact=[status(503), shorter, overflow()]) as server:
        client = connect(server)
        assert client.compact("Be useful.", TOOLS, HISTORY).items == shorter
        assert client.compact("Be useful.", TOOLS, HISTORY) is None
        client.respond("", [], shorter)
    validator(shared_data, "CompactResponseMethodPublicBody").validate(server.compactions[0])
    assert not server.compactions[0].keys() & {"stream", "store"}
    assert server.requests[0]["input"] == shorter


def test_a_missing_compaction_route_is_asked_once(connect):
    with ResponsesServer() as server:
        client = connect(server, dialect="generic")
        assert [client.compact("", [], HISTORY) for _ in range(2)] == [None, None]
    assert [path for path, _ in server.others] == ["/v1/responses/compact"]


def test_an_older_openai_model_is_sent_nothing_that_it_refuses(connect):
    with ResponsesServer([say("ok")]) as server:
        connect(server, "gpt-4.1", {"model_reasoning_effort": "high"}).respond("", TOOLS, HISTORY[:1])
    assert not server.requests[0].keys() & {"reasoning", "include"}
    assert b'"custom"' not in server.raw[0]


def test_a_model_whose_name_tells_nothing_goes_on_without_what_it_refuses(connect):
    refusals = [
        status(400, message="Invalid value: 'custom'. Supported values are: 'function'.", param="tools"),
        status(400, message="Hosted tool 'web_search_preview' is not supported.", param="tools"),
        status(400, message="Encrypted content is not supported with this model.", param="include"),
    ]
    notices = []
    with ResponsesServer([*refusals, say("ok"), refusals[0]]) as server:
        client = connect(server, "my-deployment")
        client.respond("", TOOLS, HISTORY, on_retry=notices.append)
        with pytest.raises(ModelError, match="custom"):
            client.respond("", TOOLS, HISTORY)
    assert len(notices) == 3 and "include" not in server.requests[3]
    assert {tool["type"] for tool in server.requests[3]["tools"]} == {"function"}
    assert b"custom" not in server.raw[3] and server.raw[4] == server.raw[3]


def test_only_an_effort_that_the_user_did_not_choose_is_dropped(connect):
    refusal = status(400, "unsupported_value", param="reasoning.effort")
    with ResponsesServer([refusal, say("ok"), refusal]) as server:
        connect(server, "gpt-5-pro").respond("", [], HISTORY[:1])
        with pytest.raises(ModelError):
            connect(server, "gpt-5-pro", {"model_reasoning_effort": "low"}).respond("", [], HISTORY[:1])
    assert [request["reasoning"].get("effort") for request in server.requests] == ["medium", None, "low"]


@pytest.mark.parametrize("code", [400, 401, 403, 408, 429, 500])
def test_a_compaction_route_that_fails_leaves_it_to_a_summary(connect, code):
    with ResponsesServer(compact=[status(code)] * 5) as server:
        assert connect(server).compact("", [], HISTORY) is None


@pytest.mark.parametrize(("dialect", "lists"), [("openai", True), ("generic", False), ("llamacpp", False)])
def test_schemas_are_put_as_servers_take_them(dialect, lists):
    given = table(
        command={"type": ["string", "array"], "items": {"type": "string"}},
        type={"anyOf": [{"type": ["null", "array"]}], "default": {"type": "array"}},
        items=True,
    )
    before = copy.deepcopy(given)
    wire = WIRES["responses"](Provider("", "", "", dialect=DIALECTS[dialect]), Options())
    (tool,) = json.loads(wire.encode(Request("", [function("f", "", given)], [])))["tools"]
    assert given == before
    assert tool["parameters"] == table(
        command=given["properties"]["command"] if lists else {"type": "string"},
        type={
            "anyOf": [{"type": ["null", "array"] if lists else "array", "items": {}}],
            "default": {"type": "array"},
        },
        items={},
    )


@pytest.mark.parametrize(
    ("wire", "said"),
    [
        ("chat", "Unknown name \"const\" at 'tools[0].function_declarations[5].parameters'"),
        ("messages", "tools.7.custom.input_schema.properties: Property keys should match pattern"),
        ("responses", "Invalid schema for function 'f'"),
    ],
)
def test_a_schema_that_is_refused_is_sent_in_plain_form_even_in_mid_thread(connect, wire, said):
    tools, refusal = [function("f", "", table(mode={"const": "fast"}))], status(400, message=said)
    with WiresServer([say("ok"), refusal, say("ok"), refusal]) as server:
        client, notices = connect(server, wire_api=wire), []
        for _ in range(2):
            client.respond("", tools, HISTORY[:1], on_retry=notices.append)
        with pytest.raises(ModelError, match="HTTP 400"):
            client.respond("", tools, HISTORY[:1])
    assert [b'"const"' in body for body in server.raw] == [True, True, False, False]
    assert b'"enum":["fast"]' in server.raw[2] and len(notices) == 1


def test_a_plain_schema_keeps_what_a_model_needs_to_make_the_call():
    node = table(
        "name", "gone", name={"type": ["null", "string"], "format": "uri"}, next={"$ref": "#/$defs/n"}
    )
    given = table(
        "tree",
        "$top",
        tree={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/n"}], "description": "A tree"},
        sizes={"items": {"type": "integer", "enum": [1, 2], "exclusiveMinimum": 0}},
        **{"$top": {"type": "integer"}},
    ) | {"$defs": {"n": node}, "additionalProperties": False}
    assert plain(given) == table(
        "tree",
        tree=table("name", name={"type": "string"}, next={"type": "object"}) | {"description": "A tree"},
        sizes={"type": "array", "items": {"type": "integer"}},
    )


def test_references_that_multiply_give_a_small_plain_schema():
    levels = {str(n): table(**{key: {"$ref": f"#/$defs/{n + 1}"} for key in "abc"}) for n in range(2000)}
    assert len(json.dumps(plain(levels["0"] | {"$defs": levels}))) < 20_000
