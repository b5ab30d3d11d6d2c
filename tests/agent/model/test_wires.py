"""Messages and Chat Completions: what they read, and what they send."""

import copy
import itertools
import json
import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.events import Usage
from agent.items import is_call, message, output_for, text_of
from agent.model import ContextOverflow, Flagged, ModelError, Provider
from agent.model.dialects import DIALECTS, for_model, for_wire
from agent.model.errors import Transient
from agent.model.sse import EventParser
from agent.model.wires import WIRES
from agent.model.wires.base import Options, Request
from tests.agent.model.test_requests import HISTORY, IMAGE, TOOLS
from tests.support.responses import Json, Reply, Stream, call, frame, raw_call, reasoning, say
from tests.support.wires import WiresServer, blocks, broken_rule, chat_stream, messages_events

HELLO = [message("user", "hello")]
ODD = [raw_call("shell<|channel|>x", "{broken") | {"call_id": "a:" * 40}, call("shell"), call("shell")]
ODD[2]["call_id"] = ODD[1]["call_id"]
LONG = [*HISTORY, *HELLO, say(" "), *(i for c in ODD for i in (c, output_for(c, ""))), *HELLO]
KINDS = [
    ("anthropic", "messages", "claude-opus-5-6"),
    ("anthropic", "messages", "claude-haiku-4-5"),
    ("llamacpp", "messages", "smol"),
    ("openai", "chat", "gpt-6.2-sol"),
    ("gemini", "chat", "gemini-3.8-flash"),
    ("openrouter", "chat", "anthropic/claude-sonnet-5.6"),
    ("mistral", "chat", "devstral"),
    ("deepseek", "chat", "deepseek-chat"),
    ("llamacpp", "chat", "smol"),
]


def wire_for(dialect, wire, model, effort=None):
    dialect = for_wire(for_model(DIALECTS[dialect], model), wire)
    return WIRES[wire](Provider("t", "T", "", model, dialect, wire), Options(effort=effort))


def body(kind, items=LONG, effort=None):
    return json.loads(wire_for(*kind, effort).encode(Request("Be useful.", TOOLS, items)))


def ignore(*delta):
    pass


def decode(wire, *chunks):
    decoder, parser = WIRES[wire].decoder(ignore), EventParser()
    for data in itertools.chain.from_iterable(map(parser.feed, [*filter(None, chunks), b""])):
        if response := decoder.take(data):
            return response
    return decoder.end()


def gist(response):
    """Less the ids that we make up."""
    return [
        (i["type"], text_of(i), i.get("summary"), i.get("name"), i.get("arguments")) for i in response.items
    ]


def recordings(shared_data):
    """The name, wire and bytes of each recorded response."""
    for path in sorted((shared_data / "other-wires").glob("*/*.*")):
        lines = [line.removeprefix(b"data: ") for line in path.read_bytes().splitlines() if b"{" in line]
        wire, responses = "chat" if path.parent.name == "chat" else "messages", [[]]
        for event, following in itertools.pairwise([*map(json.loads, lines), None]):
            responses[-1].append(event)
            ended = event.get("type") == "message_stop" or (path.name.startswith("cere") and "usage" in event)
            responses += [[]] if ended and following else []
        for events in responses:
            data = chat_stream(events) if wire == "chat" else b"".join(map(frame, events))
            yield path.name.partition(".")[0], wire, data


def official(wire, data):
    """The text and the calls, as Anthropic's SDK gathers them or, for Chat, by plain joining."""
    events = [json.loads(line[6:]) for line in data.split(b"\n") if line.startswith(b"data: {")]
    if wire == "chat":
        deltas = [choice["delta"] for event in events for choice in event["choices"]]
        texts = [text_of({"content": delta.get("content")}) for delta in deltas]
        pieces = [each["function"] for delta in deltas for each in delta.get("tool_calls") or ()]
        name, arguments = ("".join(piece.get(key) or "" for piece in pieces) for key in ("name", "arguments"))
        return "".join(texts), [(name, json.loads(arguments))] if pieces else []
    from anthropic.lib.streaming._messages import accumulate_event

    snapshot, buffers = None, {}
    for event in events:
        snapshot = accumulate_event(event=event, current_snapshot=snapshot, json_bufs=buffers)
    texts = [block.text for block in snapshot.content if block.type == "text"]
    return "".join(texts), [
        (block.name, block.input) for block in snapshot.content if block.type == "tool_use"
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # the SDK's, of blocks that only its betas know
def test_every_recorded_stream_is_read(shared_data):
    failures = {"anthropic-refusal": Flagged, "spliced-message-start": Transient}
    found = list(recordings(shared_data))
    assert len(found) == 37
    for name, wire, data in found:
        if name in failures:
            with pytest.raises(failures[name]):
                decode(wire, data)
            continue
        items, usage, incomplete, _ = decode(wire, data)
        text = "".join(text_of(item) for item in items if item["type"] == "message")
        calls = [(item["name"], json.loads(item["arguments"])) for item in items if is_call(item)]
        assert (text, calls) == official(wire, data), name
        assert not incomplete and (usage.output_tokens or b"usage" not in data), name


@pytest.mark.slow
def test_a_recorded_stream_split_at_every_byte_is_the_same_and_cut_is_whole_or_nothing(shared_data):
    """It cuts at the last 40 bytes and 20 others. AGENT_TEST_EVERY_BYTE=1 cuts at all, in about 10 s."""
    for name, wire, data in recordings(shared_data):
        if name in ("anthropic-refusal", "spliced-message-start"):
            continue
        whole = gist(decode(wire, data))
        assert gist(decode(wire, *(data[at : at + 1] for at in range(len(data))))) == whole, name
        stride = 1 if os.environ.get("AGENT_TEST_EVERY_BYTE") else len(data) // 20
        sizes = sorted({*range(0, len(data), stride), *range(len(data) - 40, len(data))})
        decoder, parser = WIRES[wire].decoder(ignore), EventParser()
        for start, size in itertools.pairwise(sizes):
            if any(map(decoder.take, parser.feed(data[start:size]))):
                break
            last, cut = copy.deepcopy(parser).feed(b""), pickle.loads(pickle.dumps(decoder))
            try:
                response = next(filter(None, map(cut.take, last)), None) or cut.end()
            except Transient:
                continue
            assert response is None or gist(response) == whole, (name, size)


@pytest.mark.slow
def test_the_official_sdks_types_accept_our_requests():
    from anthropic.types.message_create_params import MessageCreateParamsStreaming
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

    from tests.support.sdk_types import fits

    thought = decode("messages", *map(frame, messages_events(Reply([reasoning("hm"), say("so")], 9)))).items
    for kind, effort in itertools.product(KINDS, (None, "minimal", "high")):
        if kind[0] in ("gemini", "openrouter", "deepseek"):  # these add fields of their own
            continue
        sdk = MessageCreateParamsStreaming if kind[1] == "messages" else CompletionCreateParamsStreaming
        sent = body(kind, [*LONG, *thought, *HELLO], effort)
        assert fits(sent, sdk), (kind, effort)
        assert not fits(sent | {"stor": False}, sdk)
        assert not fits(sent | {"messages": [{"role": "user", "content": [{"type": "input_text"}]}]}, sdk)


@pytest.mark.parametrize("kind", KINDS)
def test_each_request_extends_the_last_and_nothing_is_lost(kind):
    wire, before = wire_for(*kind), copy.deepcopy(LONG)
    ends = [size for size in range(1, len(LONG) + 1) if LONG[size - 1].get("role") == "user"]
    sent = [wire.encode(Request("Be useful.", TOOLS, LONG[:size])) for size in ends]
    for earlier, later in itertools.pairwise(
        b.replace(b',"cache_control":{"type":"ephemeral"}', b"") for b in sent
    ):
        assert later.startswith(earlier.rstrip(b"]}"))
    assert json.loads(sent[-1]) == body(kind) and before == LONG
    assert sent[-1].count(b"<permissions instructions>") == sent[-1].count(b"iVBORw0KGgo=") == 2
    assert all(f'"name":"{tool["name"]}"'.encode() in sent[0] for tool in TOOLS if "name" in tool)


def test_messages_follow_anthropics_rules_whatever_wrote_the_history():
    sent = body(KINDS[0])
    assert broken_rule(sent) is None
    marked = [block.get("text", block["type"]) for _, block, mark in blocks(sent) if mark]
    assert marked == ["Be useful.", "tool_result", "hello"]
    sent["messages"][2]["content"].reverse()
    assert "tool_result" in broken_rule(sent)


@pytest.mark.parametrize(
    ("model", "effort", "thinking"),
    [
        ("claude-opus-5-6", None, "adaptive"),
        ("anthropic.claude-sonnet-4-6", "max", "adaptive"),
        ("claude-opus-5-6", "none", None),
        ("claude-haiku-4-5@20251001", "high", "enabled"),
        ("claude-sonnet-4-20250514", None, None),
        ("glm-5", None, None),
    ],
)
def test_thinking_is_asked_for_as_the_model_takes_it(model, effort, thinking):
    assert body(("anthropic", "messages", model), HELLO, effort).get("thinking", {}).get("type") == thinking


def test_thinking_and_unknown_blocks_go_back_untouched_and_in_order():
    given = [
        {"type": "thinking", "thinking": "", "signature": "s"},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "novel", "any": [1]},
        {"type": "tool_use", "id": "t", "name": "shell", "input": {}},
    ]
    usage = {"input_tokens": 1, "cache_read_input_tokens": 2, "cache_creation_input_tokens": 4}
    reply = {"content": copy.deepcopy(given), "stop_reason": "tool_use", "usage": usage}
    items, *counts = WIRES["messages"].decoder(ignore).whole(reply)
    assert body(KINDS[0], [*HELLO, *items, output_for(items[-1], "")])["messages"][1]["content"] == given
    assert counts == [Usage(7, 2, 0), None, 4]


def chat(*deltas, finish="stop"):
    choices = [*({"delta": delta} for delta in deltas), {"finish_reason": finish}]
    return decode("chat", chat_stream([{"choices": [choice]} for choice in choices]))


def piece(name="", arguments="", **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]}


@pytest.mark.parametrize(
    "deltas",
    [
        [piece("a", '{"n":1}', id=""), piece("b", "{}", id="")],
        [piece("a", '{"n":1}', index=0), piece("b", "{}", index=0)],
        [piece("a", '{"n"', id="1", index=1), piece("b", id="2", index=2), piece("", ":1}", id="", index=1)],
        [piece("a", '{"n"', id="1"), piece("a", ":1}", id="1"), piece("b", "{}", id="2")],
    ],
)
def test_calls_are_told_apart_with_or_without_ids_and_indexes(deltas):
    items = chat(*deltas).items
    assert [(item["name"], item["arguments"]) for item in items] == [("a", '{"n":1}'), ("b", "{}")]
    assert len({item["call_id"] for item in items} - {""}) == 2


def test_chat_reasoning_and_signatures_go_back_under_their_own_names():
    signed, detail = {"google": {"thought_signature": "s"}}, {"type": "reasoning.text", "index": 0}
    items = chat(
        {"reasoning": "a", "reasoning_details": [detail | {"text": "a"}]},
        {"reasoning": "b", "reasoning_details": [detail | {"text": "b", "signature": "s"}]},
        {"reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}]},
        piece("f", "{}", id="1"),
        piece(extra_content=signed),
    ).items
    sent = body(KINDS[4], [*HELLO, *items, output_for(items[-1], "")])["messages"][2]
    whole = [detail | {"text": "ab", "signature": "s"}, {"type": "reasoning.encrypted", "data": "x"}]
    assert (sent["reasoning"], sent["reasoning_details"]) == ("ab", whole)
    assert sent["tool_calls"][0]["extra_content"] == signed


def test_each_chat_server_gets_what_it_insists_on():
    gemini, router, mistral, deepseek = (body(kind)["messages"] for kind in KINDS[4:8])
    assert all("extra_content" in m["tool_calls"][0] for m in gemini if "tool_calls" in m)
    assert json.dumps(router).count("cache_control") == 3 and "cache_control" not in json.dumps(gemini)
    assert {len(m["tool_call_id"]) for m in mistral if m["role"] == "tool"} == {9}
    assert ("tool", "user") not in itertools.pairwise(m["role"] for m in mistral)
    assert all("reasoning_content" in m for m in deepseek if m["role"] == "assistant")
    assert [m["role"] for m in gemini].count("system") == 1


def test_a_tools_image_follows_the_last_output_in_chat():
    calls = [call("view_image"), call("shell")]
    sent = body(KINDS[4], [*HELLO, *calls, *map(output_for, calls, [[IMAGE], "text"])])["messages"]
    assert [m["role"] for m in sent[2:]] == ["assistant", "tool", "tool", "user"]


def test_a_call_that_was_cut_by_the_token_limit_never_runs():
    cut = Reply([say("so"), raw_call("shell", '{"command": "rm -r /tm')], 9)
    for response in (
        decode("messages", *map(frame, messages_events(cut, stop="max_tokens"))),
        chat({"content": "so"}, piece("shell", "{}", id="1"), finish="length"),
    ):
        assert [text_of(item) for item in response.items] == ["so"] and response.incomplete


@pytest.mark.parametrize(
    ("wire", "fault"),
    [
        ("messages", Json({"type": "error", "error": {"type": "overloaded_error"}}, 529)),
        ("messages", Stream([frame({"type": "error", "error": {"type": "overloaded_error"}})])),
        ("messages", Stream(list(map(frame, messages_events(Reply([say("so")], 9), stop="tool_use"))))),
        ("chat", Stream([b": busy\n\n", chat_stream([{"error": {"code": 502, "message": "upstream"}}])])),
        ("chat", Stream([chat_stream([{"choices": [{"finish_reason": "MALFORMED_FUNCTION_CALL"}]}])])),
        ("chat", Stream([chat_stream([{"choices": [{"delta": {"content": "half"}}]}])])),
    ],
)
def test_a_failure_within_a_reply_is_retried(connect, wire, fault):
    with WiresServer([fault, say("done")]) as server:
        assert text_of(connect(server, wire_api=wire).respond("", [], HELLO).items[0]) == "done"


@pytest.mark.parametrize("reason", ["content_filter", "content_filter: PROHIBITED_CONTENT"])
def test_a_call_in_a_filtered_answer_never_runs(reason):
    with pytest.raises(Flagged, match=reason):
        chat(piece("shell", "{}", id="1"), finish=reason)


def test_a_full_window_is_an_overflow():
    with pytest.raises(ContextOverflow):
        decode("messages", *map(frame, messages_events(Reply([], 9), stop="model_context_window_exceeded")))


KEYS = (
    "type index delta content_block message id name text usage choices tool_calls function arguments content "
)
KEYS += "stop_reason finish_reason reasoning_details thinking partial_json"
WORDS = "content_block_start content_block_delta message_delta text tool_use thinking stop end_turn"
JUNK = st.recursive(
    st.none() | st.integers(0, 1) | st.sampled_from(WORDS.split()),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4)
    ),
    max_leaves=8,
)


@settings(max_examples=50)
@given(st.sampled_from(WORDS.split()), JUNK, JUNK)
def test_events_of_any_shape_give_a_response_that_can_be_sent_back_or_a_model_error(kind, one, other):
    start = {
        "type": "content_block_start",
        "content_block": {"type": kind, "id": one, "name": other, "input": one},
    }
    events = [start, {"type": "content_block_delta", "delta": other}, *messages_events(Reply([], 9))]
    delta = {
        "content": one,
        "tool_calls": [other, {"function": one, "id": other}],
        "reasoning_details": [one],
    }
    streams = {
        KINDS[0]: b"".join(map(frame, events)),
        KINDS[4]: chat_stream(
            [one, {"choices": [{"delta": delta, "finish_reason": "stop"}], "usage": other}]
        ),
    }
    for provider, data in streams.items():
        try:
            items = decode(provider[1], data).items
        except ModelError:
            continue
        assert body(provider, [*HELLO, *items])["messages"]
