"""What every wire takes and gives, and the work that they share."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any, Literal, NamedTuple

from agent.events import Usage
from agent.items import CALL_TEXT, Json, text_of
from agent.model.errors import ModelError, Transient, classify
from agent.model.payload import at, encode
from agent.model.provider import Provider

Kind = Literal["message", "reasoning"]
OnDelta = Callable[[Kind, str, str], None]  # the kind, the item's id, and more of its text


class Request(NamedTuple):
    instructions: str
    tools: Sequence[Json]
    items: Sequence[Json]
    output_schema: Json | None = None


class Options(NamedTuple):
    """What stays the same from request to request."""

    cache_key: str = ""
    effort: str | None = None
    summary: str | None = None


class Response(NamedTuple):
    items: list[Json]
    usage: Usage
    incomplete: str | None = None  # why the model stopped short
    cache_writes: int = 0  # input tokens that were written to the cache, which can cost more


class Decoder(ABC):
    """Builds one whole response from its events. It returns nothing until the server says that it is over."""

    def __init__(self, on_delta: OnDelta) -> None:
        self._on_delta = on_delta

    def take(self, data: bytes) -> Response | None:
        """The response, if this event ends it."""
        if not (data := data.strip()):
            return None
        if data == b"[DONE]":
            return self.end()
        try:
            event = json.loads(data.decode(errors="replace"))
        except (ValueError, RecursionError):
            raise Transient("the stream held an event that is not JSON") from None
        if at(event, "type") == "error" or at(event, "error"):
            raise classify(event)
        return self._event(event) if isinstance(event, dict) else None

    def end(self) -> Response | None:
        """The response, if the end of the stream completes it."""
        return None

    def whole(self, reply: Any) -> Response:
        """Some gateways ignore `stream`, or send an error with status 200."""
        if at(reply, "error"):
            raise classify(reply)
        if isinstance(reply, dict) and (response := self._unstreamed(reply)):
            return response
        raise ModelError("the reply is no model's: check wire_api, and the base URL (usually ending in /v1)")

    @abstractmethod
    def _event(self, event: Json) -> Response | None: ...

    @abstractmethod
    def _unstreamed(self, reply: Json) -> Response | None: ...


class History(ABC):
    """A thread's items in a wire's form. That depends on earlier items alone, so requests only grow."""

    def __init__(self, provider: Provider) -> None:
        self._provider, self._dialect = provider, provider.dialect

    @abstractmethod
    def add(self, item: Json) -> None: ...

    @abstractmethod
    def encoded(self) -> bytes:
        """The members of a JSON list."""


class Wire(ABC):
    decoder: type[Decoder]
    history: type[History]
    history_field: str
    takes_schema = False  # whether a request can carry the answer's schema beside its tools

    def __init__(self, provider: Provider, options: Options) -> None:
        self._provider, self._dialect, self._options = provider, provider.dialect, options
        self._history = self.history(provider)
        self._items: list[Json] = []  # those in `_history`
        self._tools: Sequence[Json] = ()
        self._declared: list[Json] = []  # those tools, in the wire's form

    @property
    @abstractmethod
    def route(self) -> str: ...

    def encode(self, request: Request) -> bytes:
        """The body. Each item and tool is converted once, however many requests carry it."""
        self._update(request)
        return self._body(self._fields(request), self._history.encoded())

    def _update(self, request: Request) -> None:
        tools, items = request.tools, request.items
        if len(tools) != len(self._tools) or not all(map(is_, tools, self._tools)):
            self._tools, self._declared = tuple(tools), self._declare(tools)
        if len(items) < len(self._items) or not all(map(is_, items, self._items)):
            self._history, self._items = self.history(self._provider), []
        for item in items[len(self._items) :]:
            self._history.add(item)
            self._items.append(item)

    def _body(self, fields: Json, history: bytes) -> bytes:
        head = encode(fields | self._provider.extra_body)[:-1]
        return b"".join((head, b',"', self.history_field.encode(), b'":[', history, b"]}"))

    @abstractmethod
    def _declare(self, tools: Sequence[Json]) -> list[Json]: ...

    @abstractmethod
    def _fields(self, request: Request) -> Json:
        """All of the body but the history."""


def answer(item_id: str, text: str) -> Json:
    part = {"type": "output_text", "text": text, "annotations": []}
    return {"type": "message", "id": item_id, "role": "assistant", "content": [part]}


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


def usable(items: list[Json]) -> list[Json]:
    """Messages and calls in their full form; each call once, and with an id of its own."""
    kept: list[Json] = []
    calls: dict[str, tuple[str, str]] = {}
    for item in items:
        if item["type"] == "message":
            item.setdefault("role", "assistant")
            if not isinstance(item.get("content"), list):
                item["content"] = answer("", str(item.get("content") or ""))["content"]
        elif field := CALL_TEXT.get(item["type"]):
            if not isinstance(item.get(field), str) or not item[field]:
                item[field] = json.dumps(item.get(field) or {})
            item["name"], call_id = str(item.get("name") or ""), str(item.get("call_id") or "")
            if calls.get(call_id) == (item["name"], item[field]):
                continue
            item["call_id"] = call_id if call_id and call_id not in calls else new_id("call")
            calls[item["call_id"]] = (item["name"], item[field])
        kept.append(item)
    while kept and kept[-1]["type"] == "reasoning":  # refused without the item that it led to
        kept.pop()
    return kept


def split(content: str | list[Json]) -> tuple[str, list[Json]]:
    """The text and the images of a message or an output."""
    parts = [] if isinstance(content, str) else content
    return text_of({"content": content}), [part for part in parts if part.get("type") == "input_image"]
