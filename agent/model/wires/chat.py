"""Chat Completions, as the many servers that copy it really speak it.

Reasoning is stored in a reasoning item's `fields`, under the names that it came by, and goes back so. A call
keeps its `extra_content`, where Gemini signs it.
"""

import json
from collections.abc import Sequence

from agent.events import Usage
from agent.items import Json, arguments_of, is_call, is_output, parse_object, text_of
from agent.model.errors import Flagged, Transient, classify
from agent.model.payload import at, count, encode, objects, string
from agent.model.provider import Provider
from agent.model.wires.base import (
    Decoder,
    History,
    OnDelta,
    Request,
    Response,
    Wire,
    answer,
    new_id,
    split,
    usable,
)
from agent.model.wires.conversions import CACHE_MARK, CallIds, arguments_text, functions, plain_name, visible

_REASONING_FIELDS = ("reasoning_content", "reasoning")
_CUT = ("length", "model_length")
# Gemini's documented signature for a call that another model made.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class _Call:
    def __init__(self) -> None:
        self.item: Json = {"type": "function_call"}
        self.arguments: list[str] = []


class _Decoder(Decoder):
    def __init__(self, on_delta: OnDelta) -> None:
        super().__init__(on_delta)
        self._id = new_id("msg")
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field = ""
        self._details: list[Json] = []  # OpenRouter's
        self._calls: list[_Call] = []
        self._by_index: dict[int, _Call] = {}
        self._usage: object = None
        self._finish = ""

    def _event(self, event: Json) -> None:
        choice = next(iter(objects(event, "choices")), {})
        if choice.get("error"):
            raise classify(choice)
        self._usage = event.get("usage") or choice.get("usage") or self._usage
        self._finish = string(choice, "finish_reason") or self._finish
        delta = choice.get("delta") or choice.get("message")
        if field := next((field for field in _REASONING_FIELDS if string(delta, field)), None):
            self._reasoning_field = self._reasoning_field or field
            self._think(string(delta, field))
        self._say(string(delta, "content") or string(delta, "refusal"))
        for part in objects(delta, "content"):  # Mistral's form
            self._think(text_of({"content": objects(part, "thinking")}))
            self._say(string(part, "text"))
        for detail in objects(delta, "reasoning_details"):
            self._detail(detail)
        for call in objects(delta, "tool_calls"):
            self._call(call)

    def _unstreamed(self, reply: Json) -> Response | None:
        self._event(reply)
        return self.end()

    def end(self) -> Response | None:
        """Usage comes after the finish reason, so only the stream's end completes a response."""
        if not (reason := self._finish.lower()):
            return None
        if reason.startswith("content_filter"):  # Gemini adds its cause
            raise Flagged(f"the provider stopped the answer ({self._finish})")
        if reason == "error" or ("call" in reason and not self._calls):
            raise Transient(f"the response ended with {reason!r} and no call")
        items = []
        if self._reasoning or self._details:
            text = "".join(self._reasoning)
            fields: Json = {self._reasoning_field: text} if self._reasoning_field else {}
            fields |= {"reasoning_details": self._details} if self._details else {}
            items.append({"type": "reasoning", "id": f"{self._id}_r", "summary": text, "fields": fields})
        if self._text:
            items.append(answer(self._id, "".join(self._text)))
        whole = self._calls[:-1] if reason in _CUT else self._calls
        items += [call.item | {"arguments": "".join(call.arguments)} for call in whole]
        finished = reason not in _CUT and (self._calls or reason in ("stop", "eos", "end_turn"))
        writes = count(self._usage, "prompt_tokens_details", "cache_write_tokens")
        return Response(usable(items), _usage(self._usage), None if finished else reason, writes)

    def _say(self, text: str) -> None:
        if text:
            self._text.append(text)
            self._on_delta("message", self._id, text)

    def _think(self, text: str) -> None:
        if text:
            self._reasoning.append(text)
            self._on_delta("reasoning", f"{self._id}_r", text)

    def _detail(self, detail: Json) -> None:
        """A text comes in pieces with its signature last, and must go back as one."""
        last = self._details[-1] if self._details else {}
        field = string(detail, "type").removeprefix("reasoning.")
        same = all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if last and same and field in ("text", "summary") and not last.get("signature"):
            text = string(last, field) + string(detail, field)
            last |= {key: value for key, value in detail.items() if value} | {field: text}
        else:
            self._details.append(detail)

    def _call(self, delta: Json) -> None:
        """Servers differ over ids and indexes, and some send neither."""
        call_id, index, name = string(delta, "id"), delta.get("index"), string(delta, "function", "name")
        call = self._by_index.get(index) if isinstance(index, int) else next(reversed(self._calls), None)
        if call and call_id:
            another = call_id != call.item.get("call_id", call_id)
        else:
            another = bool(call and name and parse_object("".join(call.arguments)) is not None)
        if call is None or another:
            self._calls.append(call := _Call())
        if isinstance(index, int):
            self._by_index[index] = call
        given = {"call_id": call_id, "name": name, "extra_content": delta.get("extra_content")}
        call.item |= {key: value for key, value in given.items() if value}
        if arguments := at(delta, "function", "arguments"):
            call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))


def _usage(usage: object) -> Usage:
    tokens_in = count(usage, "prompt_tokens")
    paths = (["prompt_tokens_details", "cached_tokens"], ["prompt_cache_hit_tokens"], ["cached_tokens"])
    # Some count reasoning in the total alone.
    tokens_out = max(count(usage, "completion_tokens"), count(usage, "total_tokens") - tokens_in)
    # OpenRouter's. With the user's own key to the model's maker, `cost` is only its fee.
    charges = at(usage, "cost"), at(usage, "is_byok") and at(usage, "cost_details", "upstream_inference_cost")
    cost = sum((charge for charge in charges if isinstance(charge, int | float) and 0 < charge < 1e6), 0.0)
    return Usage(tokens_in, max(count(usage, *path) for path in paths), tokens_out, cost)


class _History(History):
    def __init__(self, provider: Provider) -> None:
        super().__init__(provider)
        self._messages: list[bytes] = []
        self._role = ""  # of the last of them
        self._turn: Json = {}  # the assistant's message that its items are being gathered in
        self._unanswered = 0
        self._images: list[Json] = []  # of outputs: they go in a user message after the last
        self._ids = CallIds("[A-Za-z0-9]{9}" if self._dialect.name == "mistral" else ".{1,40}")
        self._last_text: int | None = None  # the last message that can take a cache mark
        self._last_request_end: int | None = None

    def add(self, item: Json) -> None:
        if is_output(item):
            self._output(item)
        elif is_call(item):
            self._call(item)
        elif "fields" in item:
            self._extend_turn(item["fields"])
        elif item.get("role") == "assistant":
            self._extend_turn(
                {"content": "\n".join(filter(None, (self._turn.get("content"), text_of(item))))}
            )
        elif "role" in item:
            role = "user" if item["role"] == "user" else self._dialect.developer_role
            self._append({"role": role}, *split(visible(item["content"], self._dialect)))

    def encoded(self) -> bytes:
        messages = self._messages.copy()
        if self._provider.cache_marks:
            for end in {self._last_request_end, self._last_text}:
                if end is not None:
                    messages[end] = messages[end].removesuffix(b"}]}") + CACHE_MARK + b"}]}"
        return b",".join(messages)

    def _call(self, item: Json) -> None:
        arguments = item.get("arguments", "")
        if parse_object(arguments) is None:
            arguments = arguments_text(arguments_of(item))
        function = {"name": plain_name(item), "arguments": arguments}
        call = {"id": self._ids.of_call(item), "type": "function", "function": function}
        earlier = self._turn.get("tool_calls", [])
        if extra := item.get("extra_content") or (
            self._dialect.name == "gemini" and not earlier and _UNSIGNED
        ):
            call["extra_content"] = extra
        self._unanswered += 1
        self._extend_turn({"tool_calls": [*earlier, call]})

    def _extend_turn(self, fields: Json) -> None:
        if not self._turn:
            self._turn = {"role": "assistant", "content": ""}
            if self._dialect.name == "deepseek":  # it wants the field on every one
                self._turn["reasoning_content"] = ""
        self._turn |= fields
        if self._role == "assistant":
            self._messages[-1] = encode(self._turn)
        elif self._turn["content"] or "tool_calls" in self._turn:  # an empty one is refused
            self._role, self._last_request_end = "assistant", self._last_text
            self._messages.append(encode(self._turn))

    def _output(self, item: Json) -> None:
        text, images = split(visible(item["output"], self._dialect))
        head = {"role": "tool", "tool_call_id": self._ids.of_output(item)}
        self._append(head, text or ("The image follows." if images else "(no output)"), [])
        self._images += images
        self._unanswered -= 1
        if self._images and self._unanswered <= 0:
            self._append({"role": "user"}, "", self._images)
            self._images = []

    def _append(self, head: Json, text: str, images: list[Json]) -> None:
        if self._dialect.name == "mistral" and (self._role, head["role"]) == ("tool", "user"):
            self._messages.append(encode({"role": "assistant", "content": "Noted."}))  # it refuses that order
        parts: list[Json] = [{"type": "image_url", "image_url": {"url": i["image_url"]}} for i in images]
        if text:
            parts.append({"type": "text", "text": text})
        as_parts = bool(images or (text and self._provider.cache_marks))
        if text and as_parts:
            self._last_text = len(self._messages)
        self._role, self._turn = head["role"], {}
        self._messages.append(encode(head | {"content": parts if as_parts else text}))


class ChatWire(Wire):
    decoder, history, history_field = _Decoder, _History, "messages"
    route = "chat/completions"

    def encode(self, request: Request) -> bytes:
        self._update(request)
        content: str | list[Json] = request.instructions
        if content and self._provider.cache_marks:
            content = [{"type": "text", "text": content, "cache_control": {"type": "ephemeral"}}]
        system = encode({"role": "system", "content": content}) if content else b""
        return self._body(self._fields(request), b",".join(filter(None, (system, self._history.encoded()))))

    def _declare(self, tools: Sequence[Json]) -> list[Json]:
        return [{"type": "function", "function": tool} for tool in functions(tools, self._dialect)]

    def _fields(self, request: Request) -> Json:
        fields: Json = {"model": self._provider.model, "stream": True}
        if self._dialect.name != "mistral":  # it sends usage unasked, and refuses the field
            fields["stream_options"] = {"include_usage": True}
        if self._declared:
            fields["tools"] = self._declared
        if self._options.effort and self._dialect.thinks:
            fields["reasoning_effort"] = self._options.effort
        return fields
