"""Ollama answers an overflow by dropping the oldest messages, the permissions first, and says nothing.

Its compatible routes cannot be told not to. Its own chat route can, so a request that might not fit is
rehearsed there for one token. The server keeps the prompt that it has read, so little work is done twice.
"""

import json
from collections.abc import Callable
from typing import Any

from agent.items import Json, text_of
from agent.model.errors import ContextOverflow, ModelError
from agent.model.payload import encode
from agent.model.provider import Provider
from agent.model.wires.base import Options, Request
from agent.model.wires.responses import ResponsesWire

TEMPLATE_TOKENS = 1024  # more than a chat template adds of its own


class TruncationCheck:
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._prefix, self._tokens = b"", 0

    def counted(self, body: bytes, tokens: int) -> None:
        self._prefix, self._tokens = (body.rstrip(b"]}"), tokens) if tokens else (b"", 0)

    def check(self, request: Request, body: bytes, post: Callable[[str, bytes], object]) -> None:
        """Raises ContextOverflow if the server would cut the request."""
        limit = self._provider.context_limit
        if self._most_tokens(body) <= limit:
            return
        items = [
            _plain_reasoning(item) if item.get("type") == "reasoning" else item for item in request.items
        ]
        try:
            as_responses = ResponsesWire(self._provider, Options()).encode(request._replace(items=items))
            post("/api/chat", rehearsal(as_responses))
        except ContextOverflow as error:
            hint = "OLLAMA_CONTEXT_LENGTH sets the server's window."
            raise ContextOverflow(f"{error}\n{hint}", limit or None) from None
        except ModelError as error:
            # A call that is cut short after one token fails to parse, by which time the prompt has fitted.
            if error.status != 500:
                raise

    def _most_tokens(self, body: bytes) -> int:
        """An upper bound: the server's last count, and one for each byte since."""
        if self._prefix and body.startswith(self._prefix):
            return self._tokens + len(body) - len(self._prefix)
        return TEMPLATE_TOKENS + len(body)


def _plain_reasoning(item: Json) -> Json:
    return {
        "type": "reasoning",
        "encrypted_content": item.get("encrypted_content") or text_of(item, "summary"),
    }


def rehearsal(body: bytes) -> bytes:
    """The same request for /api/chat, which refuses what it would otherwise cut."""
    request = json.loads(body)
    messages: list[Json] = [{"role": "system", "content": request["instructions"]}]
    for item in request["input"]:
        _add(item, messages)
    # The Responses route sorts a schema's keys. The same order here gives the same prompt.
    tools = [
        {"type": "function", "function": t} for t in json.loads(json.dumps(request["tools"], sort_keys=True))
    ]
    options = {"stream": False, "truncate": False, "shift": False, "options": {"num_predict": 1}}
    return encode({"model": request["model"], "messages": messages, "tools": tools, **options})


def _add(item: Json, messages: list[Json]) -> None:
    kind = item["type"]
    if kind == "function_call_output":
        messages.append({"role": "tool", "content": item["output"], "tool_call_id": item["call_id"]})
    elif kind == "message" and item["role"] != "assistant":
        messages.append({"role": item["role"], "content": text_of(item), "images": _images(item)})
    else:  # the parts of one turn of the model's make one message
        if messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "thinking": "", "tool_calls": []})
        if kind == "function_call":
            function = {"name": item["name"], "arguments": json.loads(item["arguments"])}
            messages[-1]["tool_calls"].append({"id": item["call_id"], "function": function})
        elif kind == "reasoning":
            messages[-1]["thinking"] += item["encrypted_content"]
        else:
            messages[-1]["content"] += text_of(item)


def _images(item: Json) -> list[Any]:
    parts = item["content"] if isinstance(item["content"], list) else ()
    return [part["image_url"].partition(",")[2] for part in parts if part["type"] == "input_image"]
