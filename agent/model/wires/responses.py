"""OpenAI's Responses API, stateless. Its items are the form in which threads are stored."""

from collections.abc import Sequence
from typing import Any

from agent.events import Usage
from agent.items import CALL_TEXT, Json, arguments_of, is_call, is_output, parse_object, text_of
from agent.model.errors import Transient, classify
from agent.model.payload import at, count, encode, objects, string
from agent.model.provider import Provider
from agent.model.wires.base import Decoder, History, Kind, OnDelta, Request, Response, Wire, split, usable
from agent.model.wires.conversions import arguments_text, as_function, visible

_DELTAS: dict[str, Kind] = {
    "response.output_text.delta": "message",
    "response.refusal.delta": "message",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
}
_CALL_DELTAS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
_CALL_ENDS = ("response.function_call_arguments.done", "response.custom_tool_call_input.done")


class _Decoder(Decoder):
    def __init__(self, on_delta: OnDelta) -> None:
        super().__init__(on_delta)
        self._done: list[tuple[int, Json]] = []
        self._open: dict[str, tuple[Json, list[str]]] = {}  # calls begun and not done, with their text
        self._ids: dict[int, str] = {}  # some gateways change an item's id at each event
        self._text: list[str] = []

    def _event(self, event: Json) -> Response | None:
        kind, index, item = string(event, "type"), event.get("output_index"), event.get("item")
        key = str(index if isinstance(index, int) else event.get("item_id") or at(item, "id"))
        if kind in _DELTAS:
            self._delta(_DELTAS[kind], event, index)
        elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            self._delta("reasoning", event | {"delta": "\n\n"}, index)
        elif kind == "response.output_item.added" and string(item, "type") in CALL_TEXT:
            self._open[key] = (event["item"], [])
        elif kind in _CALL_DELTAS and key in self._open:
            self._open[key][1].append(string(event, "delta"))
        elif kind in _CALL_ENDS and key in self._open:
            call, pieces = self._open[key]
            call["status"] = "completed"
            pieces[:] = [string(event, CALL_TEXT[call["type"]]) or "".join(pieces)]
        elif kind == "response.output_item.done" and string(item, "type"):
            self._open.pop(key, None)
            self._done.append((index if isinstance(index, int) else len(self._done), event["item"]))
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            return self._finish(event.get("response"), kind.removeprefix("response."))
        return None

    def _unstreamed(self, reply: Json) -> Response | None:
        return self._finish(reply, "") if "output" in reply else None

    def _delta(self, kind: Kind, event: Json, index: Any) -> None:
        item_id = str(event.get("item_id") or "")
        if isinstance(index, int):
            item_id = self._ids.setdefault(index, item_id)
        if text := string(event, "delta"):
            if kind == "message":
                self._text.append(text)
            self._on_delta(kind, item_id, text)

    def _finish(self, response: Any, status: str) -> Response:
        statuses = (status, at(response, "status"))
        if "failed" in statuses:
            raise classify(at(response, "error"))
        incomplete = None
        if "incomplete" in statuses:
            incomplete = str(at(response, "incomplete_details", "reason") or "unknown")
        streamed = [item for _, item in sorted(self._done, key=lambda done: done[0])]
        items = _merge(streamed, _output(response))
        if self._text and not any(item["type"] == "message" for item in items):
            items.append({"type": "message", "content": "".join(self._text)})
        if not incomplete and not any(map(is_call, items)):
            items += [_without_done(call, "".join(pieces)) for call, pieces in self._open.values()]
        cut = ("incomplete", "in_progress") if incomplete else ("incomplete",)
        whole = [item for item in items if not is_call(item) or item.get("status") not in cut]
        if len(whole) < len(items):
            incomplete = incomplete or "a call was cut short"
        writes = count(response, "usage", "input_tokens_details", "cache_write_tokens")
        return Response(usable(whole), _usage(response), incomplete, writes)


def _without_done(call: Json, text: str) -> Json:
    """A call that no event gave in full. It runs only if its text is known to be whole."""
    field = CALL_TEXT[call["type"]]
    text = text or string(call, field)
    if call.get("status") != "completed" and (field != "arguments" or parse_object(text) is None):
        raise Transient("the stream began a call and did not finish it")
    return call | {field: text, "status": "completed"}


def _output(response: Any) -> list[Json]:
    return [item for item in objects(response, "output") if string(item, "type")]


def _usage(response: Any) -> Usage:
    paths = (["input_tokens"], ["input_tokens_details", "cached_tokens"], ["output_tokens"])
    return Usage(*(count(response, "usage", *path) for path in paths))


def _merge(streamed: list[Json], final: list[Json]) -> list[Json]:
    """Either list may lack items, or the encrypted reasoning that the other has."""
    items, others = (final, streamed) if len(final) > len(streamed) else (streamed, final)
    if not any(map(is_call, items)):
        items = items + list(filter(is_call, others))
    sealed = {str(other.get("id")): other.get("encrypted_content") for other in others}
    for item in items:
        if not item.get("encrypted_content") and (content := sealed.get(str(item.get("id")))):
            item["encrypted_content"] = content
    return items


class _History(History):
    def __init__(self, provider: Provider) -> None:
        super().__init__(provider)
        self._encoded: list[bytes] = []
        self._orphaned = False  # the reasoning that led to the next items was left out

    def add(self, item: Json) -> None:
        self._encoded += map(encode, self._adapt(item))

    def encoded(self) -> bytes:
        return b",".join(self._encoded)

    def _adapt(self, item: Json) -> list[Json]:
        kind = item.get("type", "message")
        if kind == "reasoning":
            return self._reasoning(item)
        if is_call(item):
            return [self._call(item)]
        if item.get("role") == "assistant":
            return [self._answer(item)]
        if is_output(item) or kind == "message":
            self._orphaned = False
            return self._output(item) if is_output(item) else [self._message(item)]
        # A compaction, or a record of the provider's own tool.
        return [] if not self._dialect.compacts or (self._orphaned and kind == "web_search_call") else [item]

    def _reasoning(self, item: Json) -> list[Json]:
        """A bare id names something stored, and nothing is."""
        if self._dialect.reasoning == "encrypted" and item.get("encrypted_content"):
            return [{key: value for key, value in item.items() if key != "status"}]
        if self._dialect.reasoning == "text" and item.get("content"):
            return [{key: value for key, value in item.items() if key != "encrypted_content"}]
        self._orphaned = self._dialect.reasoning == "encrypted"
        return []

    def _call(self, item: Json) -> Json:
        if item["type"] == "custom_tool_call" and not self._dialect.freeform_patch:
            named = {"call_id": item["call_id"], "name": item["name"]}
            return {"type": "function_call", **named, "arguments": arguments_text(arguments_of(item))}
        if self._dialect.small and parse_object(item["arguments"]) is None:
            # A chat template parses the arguments, so one malformed call would fail every later request.
            item = {**item, "arguments": arguments_text(arguments_of(item))}
        # An id ties an item to its reasoning, and is refused without it.
        return {key: value for key, value in item.items() if key != "id"} if self._orphaned else item

    def _answer(self, item: Json) -> Json:
        if item.get("id") and not self._orphaned:
            return {**item, "type": "message", "status": item.get("status") or "completed"}
        phase = {"phase": item["phase"]} if item.get("phase") else {}
        return {"type": "message", "role": "assistant", "content": text_of(item), **phase}

    def _message(self, item: Json) -> Json:
        role = self._dialect.developer_role if item["role"] == "developer" else item["role"]
        return {**item, "type": "message", "role": role, "content": visible(item["content"], self._dialect)}

    def _output(self, item: Json) -> list[Json]:
        kind = item["type"] if self._dialect.freeform_patch else "function_call_output"
        output = visible(item["output"], self._dialect)
        if isinstance(output, str) or self._dialect.rich_outputs:
            return [{**item, "type": kind, "output": output}]
        text, images = split(output)
        shown = [{"type": "message", "role": "user", "content": images}] if images else []
        return [{**item, "type": kind, "output": text or "The image follows."}, *shown]


class ResponsesWire(Wire):
    decoder, history, history_field = _Decoder, _History, "input"
    takes_schema = True
    route = "responses"

    def encode_compaction(self, request: Request) -> bytes:
        """The body for /responses/compact."""
        self._update(request)
        return self._body(self._shared_fields(request), self._history.encoded())

    @staticmethod
    def decode_compaction(reply: Any) -> Response:
        return Response(
            [item for item in _output(reply) if item["type"] != "additional_tools"], _usage(reply)
        )

    def _declare(self, tools: Sequence[Json]) -> list[Json]:
        dialect, declared = self._dialect, []
        for tool in tools:
            if tool["type"] == "function" or (tool["type"] == "custom" and not dialect.freeform_patch):
                strict = tool.get("strict", False)  # left out, it can mean true
                declared.append({"type": "function", **as_function(tool, dialect), "strict": strict})
            elif tool["type"] != "web_search" or dialect.web_search:
                declared.append(tool)
        return declared

    def _fields(self, request: Request) -> Json:
        fields = self._shared_fields(request) | {"store": False, "stream": True}
        if request.tools:
            fields |= {"tool_choice": "auto", "parallel_tool_calls": True}
        if request.output_schema is not None:
            # Strict mode refuses most schemas as people write them. The caller checks the answer.
            form = {"type": "json_schema", "name": "answer", "schema": request.output_schema, "strict": False}
            fields["text"] = {"format": form}
        if self._dialect.thinks and self._dialect.reasoning == "encrypted":
            fields["include"] = ["reasoning.encrypted_content"]
        return fields

    def _shared_fields(self, request: Request) -> Json:
        options, tools = self._options, [tool for tool in self._declared if not self._in_input(tool)]
        fields: Json = {"model": self._provider.model, "instructions": request.instructions, "tools": tools}
        fields["prompt_cache_key"] = options.cache_key
        chosen = {"effort": options.effort, "summary": options.summary}
        if self._dialect.thinks and any(chosen.values()):
            fields["reasoning"] = {key: value for key, value in chosen.items() if value}
        return fields

    def _body(self, fields: Json, history: bytes) -> bytes:
        if carried := list(filter(self._in_input, self._declared)):
            carrier = encode({"type": "additional_tools", "role": "developer", "tools": carried})
            history = b",".join(filter(None, (carrier, history)))
        return super()._body(fields, history)

    def _in_input(self, tool: Json) -> bool:
        return self._dialect.tools_in_input and tool["type"] != "web_search"
