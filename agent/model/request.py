"""Puts a history in a dialect's terms, and encodes each item once.

An item's form depends only on the items before it, so each request extends the last exactly.
"""

import json
from collections.abc import Sequence
from operator import is_
from typing import Any

from agent.context.items import text_of
from agent.model.dialects import Dialect
from agent.model.errors import ModelError
from agent.model.schemas import accepted
from agent.model.stream import CALLS, Item

_NO_IMAGE = {"type": "input_text", "text": "[An image is left out here: this model cannot see images.]"}
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def encode(value: Any) -> bytes:
    return _encoder.encode(value).encode(errors="replace")  # servers refuse a lone surrogate


def declare(tools: Sequence[Item], dialect: Dialect) -> list[Item]:
    declared = []
    for tool in tools:
        if tool["type"] == "custom" and not dialect.freeform_patch:
            named = {"name": tool["name"], "description": tool.get("description", "")}
            declared.append({"type": "function", **named, "parameters": _ONE_STRING, "strict": False})
        elif tool["type"] == "function":
            parameters = accepted(tool.get("parameters"), type_lists=dialect.type_lists)
            strict = tool.get("strict", False)  # left out, it can mean true
            declared.append({**tool, "parameters": parameters, "strict": strict})
        elif tool["type"] != "web_search" or dialect.web_search:
            declared.append(tool)
    return declared


class History:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._seen: list[Item] = []
        self._encoded: list[bytes] = []
        self._orphaned = False  # the reasoning that led to the next items was left out

    def encoded(self, items: Sequence[Item]) -> list[bytes]:
        if len(items) < len(self._seen) or not all(map(is_, items, self._seen)):
            self._seen, self._encoded, self._orphaned = [], [], False
        for item in items[len(self._seen) :]:
            self._encoded += [encode(adapted) for adapted in self._adapt(item)]
            self._seen.append(item)
        return self._encoded

    def _adapt(self, item: Item) -> list[Item]:
        kind = item.get("type", "message")
        if kind == "reasoning":
            return self._reasoning(item)
        if kind in CALLS:
            return [self._call(item)]
        if item.get("role") == "assistant":
            return [self._answer(item)]
        if kind in _OUTPUTS or kind == "message":
            self._orphaned = False
            return self._output(item) if kind in _OUTPUTS else [self._message(item)]
        if self._dialect.compacts:
            return [] if self._orphaned and kind == "web_search_call" else [item]
        if kind == "compaction":
            raise ModelError("only the provider that compacted this thread can read it: start a new thread")
        return []  # a record of another provider's own tool

    def _reasoning(self, item: Item) -> list[Item]:
        """A bare id names something stored, and nothing is."""
        if self._dialect.reasoning == "encrypted" and item.get("encrypted_content"):
            return [{key: value for key, value in item.items() if key != "status"}]
        if self._dialect.reasoning == "text" and item.get("content"):
            return [{key: value for key, value in item.items() if key != "encrypted_content"}]
        self._orphaned = self._dialect.reasoning == "encrypted"
        return []

    def _call(self, item: Item) -> Item:
        if item["type"] == "custom_tool_call" and not self._dialect.freeform_patch:
            arguments = _encoder.encode({"input": item["input"]})
            named = {"call_id": item["call_id"], "name": item["name"]}
            return {"type": "function_call", **named, "arguments": arguments}
        if self._dialect.small and not _is_object(item["arguments"]):
            # A chat template parses the arguments, so one malformed call would fail every later request.
            item = {**item, "arguments": _encoder.encode({"malformed": item["arguments"]})}
        # An id ties an item to its reasoning, and is refused without it.
        return {key: value for key, value in item.items() if key != "id"} if self._orphaned else item

    def _answer(self, item: Item) -> Item:
        if item.get("id") and not self._orphaned:
            return {**item, "type": "message", "status": item.get("status") or "completed"}
        phase = {"phase": item["phase"]} if item.get("phase") else {}
        return {"type": "message", "role": "assistant", "content": text_of(item), **phase}

    def _message(self, item: Item) -> Item:
        role = self._dialect.developer_role if item["role"] == "developer" else item["role"]
        return {**item, "type": "message", "role": role, "content": self._visible(item["content"])}

    def _output(self, item: Item) -> list[Item]:
        kind = item["type"] if self._dialect.freeform_patch else "function_call_output"
        output = self._visible(item["output"])
        if isinstance(output, str) or self._dialect.rich_outputs:
            return [{**item, "type": kind, "output": output}]
        images = [part for part in output if part["type"] == "input_image"]
        shown = [{"type": "message", "role": "user", "content": images}] if images else []
        return [
            {**item, "type": kind, "output": text_of({"content": output}) or "The image follows."},
            *shown,
        ]

    def _visible(self, content: Any) -> Any:
        if isinstance(content, str) or self._dialect.images:
            return content
        return [_NO_IMAGE if part["type"] == "input_image" else part for part in content]


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
