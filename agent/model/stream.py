"""Builds one whole response from its events. Nothing is returned until the server says that it is over."""

import json
import os
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from agent.events import Usage
from agent.model.errors import Transient, classify

Item = dict[str, Any]
Kind = Literal["message", "reasoning"]
OnDelta = Callable[[Kind, str, str], None]

# Each kind of call, and the field that holds its text.
CALLS = {"function_call": "arguments", "custom_tool_call": "input"}
_DELTAS: dict[str, Kind] = {
    "response.output_text.delta": "message",
    "response.refusal.delta": "message",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
}


class Response(NamedTuple):
    items: list[Item]
    usage: Usage
    incomplete: str | None = None  # why the model stopped short


class Assembler:
    def __init__(self, on_delta: OnDelta) -> None:
        self._on_delta = on_delta
        self._done: list[tuple[int, Item]] = []
        self._ids: dict[int, str] = {}  # some gateways change an item's id at each event
        self._text: list[str] = []

    def take(self, data: bytes) -> Response | None:
        """The response, if this event ends it."""
        if data.strip() in (b"", b"[DONE]"):
            return None
        try:
            event = json.loads(data.decode(errors="replace"))
        except (ValueError, RecursionError):
            raise Transient("the stream held an event that is not JSON") from None
        kind, index = str(at(event, "type")), at(event, "output_index")
        if kind in _DELTAS:
            self._delta(_DELTAS[kind], event, index)
        elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            self._delta("reasoning", event | {"delta": "\n\n"}, index)
        elif kind == "response.output_item.done" and _is_item(event.get("item")):
            self._done.append((index if isinstance(index, int) else len(self._done), event["item"]))
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            return self.finish(event.get("response"), kind.removeprefix("response."))
        elif kind == "error" or at(event, "error"):
            raise classify(event)
        return None

    def _delta(self, kind: Kind, event: Item, index: Any) -> None:
        item_id, text = str(event.get("item_id") or ""), event.get("delta")
        if isinstance(index, int):
            item_id = self._ids.setdefault(index, item_id)
        if isinstance(text, str) and text:
            if kind == "message":
                self._text.append(text)
            self._on_delta(kind, item_id, text)

    def finish(self, response: Any, status: str = "") -> Response:
        statuses = (status, at(response, "status"))
        if "failed" in statuses:
            raise classify(at(response, "error"))
        incomplete = None
        if "incomplete" in statuses:
            incomplete = str(at(response, "incomplete_details", "reason") or "unknown")
        streamed = [item for _, item in sorted(self._done, key=lambda done: done[0])]
        items = _merge(streamed, output(response))
        if self._text and not any(item["type"] == "message" for item in items):
            items.append({"type": "message", "content": "".join(self._text)})
        return Response(_usable(items, incomplete is not None), usage(response), incomplete)


def output(response: Any) -> list[Item]:
    items = at(response, "output")
    return list(filter(_is_item, items)) if isinstance(items, list) else []


def usage(response: Any) -> Usage:
    paths = (["input_tokens"], ["input_tokens_details", "cached_tokens"], ["output_tokens"])
    counts = (at(response, "usage", *path) for path in paths)
    return Usage(*(count if isinstance(count, int) else 0 for count in counts))


def at(value: Any, *keys: str) -> Any:
    """What lies at that path in JSON of any shape, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _is_item(value: Any) -> bool:
    return isinstance(at(value, "type"), str)


def _merge(streamed: list[Item], final: list[Item]) -> list[Item]:
    """Either list may lack items, or the encrypted reasoning that the other has."""
    items, others = (final, streamed) if len(final) > len(streamed) else (streamed, final)
    sealed = {str(other.get("id")): other.get("encrypted_content") for other in others}
    for item in items:
        if not item.get("encrypted_content") and (content := sealed.get(str(item.get("id")))):
            item["encrypted_content"] = content
    return items


def _usable(items: list[Item], cut_short: bool) -> list[Item]:
    """Messages and calls in their full form; each call whole, once, and with an id of its own."""
    kept: list[Item] = []
    calls: dict[str, tuple[str, str]] = {}
    for item in items:
        if item["type"] == "message":
            item.setdefault("role", "assistant")
            if not isinstance(item.get("content"), list):
                text = str(item.get("content") or "")
                item["content"] = [{"type": "output_text", "text": text, "annotations": []}]
        elif field := CALLS.get(item["type"]):
            if item.get("status") == "incomplete" or (cut_short and item.get("status") == "in_progress"):
                continue
            if not isinstance(item.get(field), str):
                item[field] = json.dumps(item.get(field) or {})
            item["name"], call_id = str(item.get("name") or ""), str(item.get("call_id") or "")
            if calls.get(call_id) == (item["name"], item[field]):
                continue
            item["call_id"] = call_id if call_id and call_id not in calls else f"call_{os.urandom(12).hex()}"
            calls[item["call_id"]] = (item["name"], item[field])
        kept.append(item)
    while kept and kept[-1]["type"] == "reasoning":  # refused without the item that it led to
        kept.pop()
    return kept
