"""Anthropic's Messages API.

A block that is no text and no call, such as signed thinking, is stored whole in a reasoning item's `block`,
and goes back untouched.
"""

from collections.abc import Sequence
from urllib.parse import quote

from agent.events import Usage
from agent.items import Json, arguments_of, is_call, is_output, parse_object, text_of
from agent.model.errors import ContextOverflow, Flagged, Transient
from agent.model.payload import at, count, encode, objects, string
from agent.model.provider import Provider
from agent.model.wires.base import Decoder, History, Kind, OnDelta, Request, Response, Wire, answer, usable
from agent.model.wires.conversions import CACHE_MARK, CallIds, functions, plain_name, visible

VERSION = "2023-06-01"
MAX_TOKENS = 32_000  # of one response, unless the server lists the model's own limit
_FINISHED = ("end_turn", "stop_sequence", "tool_use")
_SHOWN: dict[str, Kind] = {"text": "message", "thinking": "reasoning"}
_STREAMED_FIELDS = ("text", "thinking", "signature", "partial_json", "content")
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384, "xhigh": 24_576, "max": 30_000}
_COMBINATORS = ("anyOf", "oneOf", "allOf")  # refused at the top of a tool's schema


class _Decoder(Decoder):
    def __init__(self, on_delta: OnDelta) -> None:
        super().__init__(on_delta)
        self._id: str | None = None
        self._blocks: dict[int, tuple[Json, dict[str, list[str]]]] = {}  # each with its fields' pieces
        self._usage: Json = {}
        self._stop: Json = {}

    def _event(self, event: Json) -> Response | None:
        kind, index = event.get("type"), count(event, "index")
        if kind == "message_start":
            if self._id not in (None, string(event, "message", "id")):
                raise Transient("the stream began a second response within the first")
            self._id = string(event, "message", "id")
            self._count(at(event, "message", "usage"))
        elif kind == "content_block_start" and string(event, "content_block", "type"):
            self._blocks[index] = (event["content_block"], {})
        elif kind == "content_block_delta":
            self._delta(index, event.get("delta"))
        elif kind == "message_delta":
            self._stop = event["delta"] if at(event, "delta", "stop_reason") else self._stop
            self._count(event.get("usage"))
        elif kind == "message_stop":
            return self._finish()
        return None

    def _unstreamed(self, reply: Json) -> Response | None:
        self._id, self._stop = string(reply, "id"), reply
        self._blocks = {n: (block, {}) for n, block in enumerate(objects(reply, "content"))}
        self._count(reply.get("usage"))
        return self._finish() if "stop_reason" in reply else None

    def _count(self, usage: object) -> None:
        if isinstance(usage, dict):
            self._usage |= {key: value for key, value in usage.items() if value is not None}

    def _delta(self, index: int, delta: object) -> None:
        if index not in self._blocks:
            raise Transient("the stream added to a block that it had not begun")
        for field in _STREAMED_FIELDS:
            if text := string(delta, field):
                self._blocks[index][1].setdefault(field, []).append(text)
                if field in _SHOWN:
                    self._on_delta(_SHOWN[field], f"{self._id}_{index}", text)

    def _finish(self) -> Response:
        reason = string(self._stop, "stop_reason")
        if reason == "refusal":
            raise Flagged(string(self._stop, "stop_details", "explanation") or "the model refused to answer")
        if reason == "model_context_window_exceeded":
            raise ContextOverflow("the answer filled the context window")
        items = [_item(f"{self._id}_{index}", *block) for index, block in self._blocks.items()]
        lost_call = reason == "tool_use" and not any(map(is_call, items))
        if lost_call or reason in ("", "schema_enforcement_failed"):
            raise Transient("the response lacks its call or its ending")
        if reason not in _FINISHED and items and is_call(items[-1]):
            items.pop()  # it may have been cut
        read, written = (count(self._usage, f"cache_{kind}_input_tokens") for kind in ("read", "creation"))
        tokens_in = count(self._usage, "input_tokens") + read + written
        usage = Usage(tokens_in, read, count(self._usage, "output_tokens"))
        return Response(usable(items), usage, None if reason in _FINISHED else reason, written)


def _item(item_id: str, start: Json, pieces: dict[str, list[str]]) -> Json:
    block = start | {field: string(start, field) + "".join(texts) for field, texts in pieces.items()}
    arguments = block.pop("partial_json", "")
    if block.get("type") == "text":
        return answer(item_id, string(block, "text"))
    if block.get("type") == "tool_use":
        named = {"call_id": block.get("id"), "name": block.get("name")}
        return {"type": "function_call", **named, "arguments": arguments or block.get("input")}
    if arguments:
        block["input"] = parse_object(arguments) or {}
    return {"type": "reasoning", "id": item_id, "summary": string(block, "thinking"), "block": block}


class _History(History):
    """Each part is one block, with whatever opens its message or parts it from the block before."""

    def __init__(self, provider: Provider) -> None:
        super().__init__(provider)
        self._parts: list[bytes] = []
        self._role = ""
        self._ids = CallIds("[A-Za-z0-9_-]{1,64}")
        self._last_request_end: int | None = None

    def add(self, item: Json) -> None:
        if is_call(item):
            named = {"id": self._ids.of_call(item), "name": plain_name(item)}
            self._append("assistant", {"type": "tool_use", **named, "input": arguments_of(item)})
        elif is_output(item):
            content = item["output"] if isinstance(item["output"], str) else self._blocks(item["output"])
            result = {"type": "tool_result", "tool_use_id": self._ids.of_output(item), "content": content}
            self._append("user", result)
        elif "block" in item:
            self._append("assistant", item["block"])
        elif "role" in item:
            # Only the newest models take a system message in mid-thread, and none as the first.
            for block in self._blocks(item["content"]):
                self._append("assistant" if item["role"] == "assistant" else "user", block)

    def encoded(self) -> bytes:
        parts = self._parts.copy()
        if self._provider.cache_marks:
            # One mark finds what the last request cached, however much came since. One caches this request.
            for end in (self._last_request_end, len(parts) - 1 if self._role == "user" else None):
                if end is not None:
                    parts[end] = parts[end][:-1] + CACHE_MARK + b"}"
        return b"".join([*parts, b"]}"]) if parts else b""

    def _append(self, role: str, block: Json) -> None:
        lead = b","
        if role != self._role:
            lead = (b"]}," if self._parts else b"") + b'{"role":"%s","content":[' % role.encode()
            if self._role == "user":
                self._last_request_end = len(self._parts) - 1
        self._role = role
        self._parts.append(lead + encode(block))

    def _blocks(self, content: str | list[Json]) -> list[Json]:
        content, blocks = visible(content, self._dialect), list[Json]()
        for part in [{"text": content}] if isinstance(content, str) else content:
            if part.get("type") == "input_image":
                kind, _, data = part["image_url"].removeprefix("data:").partition(";base64,")
                blocks.append(
                    {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}
                )
            elif (text := text_of({"content": [part]})).strip():  # a blank one is refused
                blocks.append({"type": "text", "text": text})
        return blocks


class MessagesWire(Wire):
    decoder, history, history_field = _Decoder, _History, "messages"

    @property
    def route(self) -> str:
        if self._dialect.name == "vertex":
            return f"publishers/anthropic/models/{quote(self._provider.model, safe='@')}:streamRawPredict"
        return "messages"

    def _declare(self, tools: Sequence[Json]) -> list[Json]:
        declared = functions(tools, self._dialect)
        for tool in declared:
            schema = tool.pop("parameters") or {}
            tool["input_schema"] = {k: v for k, v in schema.items() if k not in _COMBINATORS} | {
                "type": "object"
            }
        return declared

    def _fields(self, request: Request) -> Json:
        provider = self._provider
        vertex = self._dialect.name == "vertex"
        fields: Json = {"anthropic_version": "vertex-2023-10-16"} if vertex else {"model": provider.model}
        # Some servers refuse a request that leaves less room than this in the window.
        most = provider.max_output or min(MAX_TOKENS, provider.context_window // 4 or MAX_TOKENS)
        fields |= {"max_tokens": most, "stream": True}
        if request.instructions:
            mark = {"cache_control": {"type": "ephemeral"}} if provider.cache_marks else {}
            fields["system"] = [{"type": "text", "text": request.instructions, **mark}]
        if self._declared:
            fields["tools"] = self._declared
        return fields | self._thinking(fields["max_tokens"])

    def _thinking(self, max_tokens: int) -> Json:
        effort = self._options.effort
        if not self._dialect.thinks or effort == "none":
            return {}
        if self._dialect.adaptive_thinking:
            chosen = {"output_config": {"effort": "low" if effort == "minimal" else effort}} if effort else {}
            return {"thinking": {"type": "adaptive", "display": "summarized"}, **chosen}
        budget = min(_BUDGETS.get(effort or "", 0), max_tokens - 1024)
        return {"thinking": {"type": "enabled", "budget_tokens": budget}} if budget >= 1024 else {}
