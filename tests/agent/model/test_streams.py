import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.events import Usage
from agent.items import message, text_of
from agent.model import ModelError
from agent.model.sse import EventParser
from agent.model.wires import WIRES
from tests.support.responses import Json, Reply, ResponsesServer, Stream, call, events, frame, reasoning, say

HELLO = [message("user", "hello")]


def streamed(found, then="end"):
    return Stream([frame(event) for event in found], then)


def recorded_responses(path):
    """A recording may hold several responses, one after another."""
    responses = []
    for line in filter(None, path.read_bytes().splitlines()):
        unclosed = path.name.startswith("parallel-tool-call-wrapper") and b'"response":{' in line
        event = json.loads(line + b"}" * unclosed)  # two lines of that recording lack their last brace
        if event["type"] == "response.created":
            responses.append([])
        responses[-1].append(event)
    return responses


def test_every_recorded_stream_is_read(connect, shared_data):
    paths = sorted((shared_data / "streams").glob("*/*.chunks.txt"))
    assert len(paths) > 40
    with ResponsesServer([]) as server:
        client = connect(server, stream_max_retries=0)
        for path, found in [(each, one) for each in paths for one in recorded_responses(each)]:
            server.steps.append(streamed(found))
            if found[-1]["type"] == "response.failed":
                with pytest.raises(ModelError, match="quota is spent"):
                    client.respond("", [], HELLO)
                continue
            response = client.respond("", [], HELLO)
            done = [event["item"] for event in found if event["type"] == "response.output_item.done"]
            for item in done:
                assert any(item.items() <= got.items() for got in response.items), path
            assert len(response.items) == max(len(done), len(found[-1]["response"]["output"])), path
            assert response.usage.input_tokens == found[-1]["response"]["usage"]["input_tokens"], path


def test_text_and_reasoning_arrive_as_deltas_and_usage_is_read(connect):
    items, deltas = [reasoning("think"), say("a\u2028b\u2029c\x85d")], []
    with ResponsesServer([Reply(items, 70, 64, 5)]) as server:
        response = connect(server).respond("", [], HELLO, on_delta=lambda *delta: deltas.append(delta))
    assert deltas == [
        ("reasoning", items[0]["id"], "think"),
        ("message", items[1]["id"], "a\u2028b\u2029c\x85d"),
    ]
    assert response == (items, Usage(70, 64, 5), None, 0)


@pytest.mark.parametrize("output", [None, []])
def test_streamed_items_are_kept_when_the_final_event_has_none(connect, output):
    items = [say("hi"), call("shell", command="ls")]
    found = events(items)
    found[-1]["response"] |= {"output": output, "usage": None}
    with ResponsesServer([streamed(found)]) as server:
        assert connect(server).respond("", [], HELLO).items == items


def test_items_that_only_the_final_event_holds_are_kept(connect):
    items = [say("hi"), call("shell", command="ls")]
    with ResponsesServer([streamed(events(items)[-1:]), Json(events(items)[-1]["response"])]) as server:
        client = connect(server)
        assert client.respond("", [], HELLO).items == items
        assert client.respond("", [], HELLO).items == items


def test_encrypted_reasoning_from_the_final_event_is_filled_in(connect):
    thought, answer = reasoning("think"), say("hi")
    found = events([thought | {"encrypted_content": None}, answer])
    found[-1]["response"]["output"] = [thought, answer]
    with ResponsesServer([streamed(found)]) as server:
        assert connect(server).respond("", [], HELLO).items == [thought, answer]


def test_a_bare_reasoning_id_is_never_sent_back_nor_the_ids_tied_to_it(connect):
    items = [reasoning("think") | {"encrypted_content": None}, say("hi"), call("shell", command="ls")]
    with ResponsesServer([items, say("done")]) as server:
        client = connect(server)
        client.respond("", [], [*HELLO, *client.respond("", [], HELLO).items])
    sent = server.requests[1]["input"]
    assert [item["type"] for item in sent] == ["message", "message", "function_call"]
    assert not any("id" in item for item in sent)


def test_a_response_cut_short_yields_no_half_call_and_no_dangling_reasoning(connect):
    found = events(
        [say("so"), reasoning("hm"), call("shell", command="rm -rf /tm") | {"status": "incomplete"}]
    )
    found[-1]["type"] = "response.incomplete"
    found[-1]["response"]["incomplete_details"] = {"reason": "max_output_tokens"}
    with ResponsesServer([streamed(found)]) as server:
        response = connect(server).respond("", [], HELLO)
    assert ([text_of(item) for item in response.items], response.incomplete) == (["so"], "max_output_tokens")


def test_a_repeated_call_counts_once_and_each_call_gets_its_own_id(connect):
    first = call("shell", command="a")
    others = [
        call("shell", command="b") | {"call_id": first["call_id"]},
        call("shell", command="c") | {"call_id": None},
    ]
    with ResponsesServer([[first, first, *others]]) as server:
        items = connect(server).respond("", [], HELLO).items
    assert [json.loads(item["arguments"])["command"] for item in items] == ["a", "b", "c"]
    assert len({item["call_id"] for item in items}) == 3


def test_a_web_page_in_place_of_a_stream_points_to_the_base_url(connect):
    with (
        ResponsesServer([Json(b"<html>Welcome</html>")]) as server,
        pytest.raises(ModelError, match="base URL"),
    ):
        connect(server).respond("", [], HELLO)


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r"), max_size=12), max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 20),
)
def test_events_survive_any_line_ending_and_any_chunking(texts, ending, size):
    blocks = [
        ["".join(("data: ", line)) for line in text.split("\n")] + [": ping", "id: 1", ""] for text in texts
    ]
    wire = ("\ufeff" + "".join(line + ending for block in blocks for line in block)).encode()
    parser = EventParser()
    found = [data for at in range(0, len(wire), size) for data in parser.feed(wire[at : at + size])]
    assert found + parser.feed(b"") == [text.encode() for text in texts]


KEYS = "type item response output content delta id call_id name arguments usage status error output_index"
TYPES = "message function_call reasoning error response.completed "
TYPES += "response.output_item.done response.output_text.delta"
JUNK = st.recursive(
    st.none() | st.integers(0, 3) | st.sampled_from(TYPES.split()),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4)
    ),
    max_leaves=8,
)
ITEMS = st.fixed_dictionaries(
    {"type": st.sampled_from(TYPES.split()[:3])},
    optional=dict.fromkeys(["id", "call_id", "name", "content"], JUNK),
)


@given(st.sampled_from(TYPES.split()), ITEMS, JUNK)
def test_events_of_any_shape_give_a_usable_response_or_a_model_error(kind, item, junk):
    assembler = WIRES["responses"].decoder(lambda *delta: None)
    try:
        assembler.take(json.dumps(junk).encode())
        assembler.take(json.dumps({"type": kind, "item": item, "response": junk, "delta": junk}).encode())
    except ModelError:
        return
    for got in assembler.whole({"output": [item, junk], "usage": junk}).items:
        assert got["type"] != "function_call" or all(
            isinstance(got[k], str) for k in ("name", "call_id", "arguments")
        )
        assert got["type"] != "message" or isinstance(text_of(got), str)
