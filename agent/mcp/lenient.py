"""Middleware that repairs a server's replies. The SDK would reject a whole reply for one bad part."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from jsonschema import Draft202012Validator
from mcp_types import ContentBlock
from pydantic import TypeAdapter, ValidationError

from agent.items import Json

_CONTENT: TypeAdapter[ContentBlock] = TypeAdapter(ContentBlock)
_METASCHEMA = Draft202012Validator(Draft202012Validator.META_SCHEMA)


async def repair(message: Any, call_next: Callable[[Any], Awaitable[Json]]) -> Json:
    reply = await call_next(message)
    return _REPAIRS[message.method](reply) if message.method in _REPAIRS else reply


def _typed(value: object, **kinds: type) -> Json:
    """The named members of `value` that have the right type."""
    members = value if isinstance(value, dict) else {}
    return {key: members[key] for key, kind in kinds.items() if isinstance(members.get(key), kind)}


def _without(reply: Json, *keys: str) -> Json:
    return {key: value for key, value in reply.items() if key not in keys}


def _greeting(reply: Json) -> Json:
    about = {"name": "", "version": ""} | _typed(reply.get("serverInfo"), name=str, version=str)
    offers = reply.get("capabilities")
    has_tools = not isinstance(offers, dict) or offers.get("tools") not in (None, False)
    capabilities: Json = {"tools": {}} if has_tools else {}
    return _typed(reply, protocolVersion=str) | {"serverInfo": about, "capabilities": capabilities}


def _list(reply: Json) -> Json:
    listed = _typed(reply, tools=list).get("tools", ())
    tools = [_tool(tool) for tool in listed if _typed(tool, name=str)]
    return _without(reply, "nextCursor") | _typed(reply, nextCursor=str) | {"tools": tools}


def _tool(tool: Json) -> Json:
    return _typed(tool, name=str, title=str, description=str) | {
        "inputSchema": _schema(_typed(tool, inputSchema=dict).get("inputSchema", {})),
        "annotations": _typed(tool.get("annotations"), readOnlyHint=bool),
    }


def _schema(schema: Json) -> Json:
    """Providers refuse a request in which any schema is invalid. A bad parameter keeps its description."""
    if _METASCHEMA.is_valid(schema):
        return schema | {"type": "object"}
    kept = {key: value for key, value in schema.items() if _METASCHEMA.is_valid({key: value})}
    for key, named in _typed(schema, **{"properties": dict, "$defs": dict, "definitions": dict}).items():
        kept[key] = {
            name: part if _METASCHEMA.is_valid(part) else _typed(part, description=str)
            for name, part in named.items()
        }
    return kept | {"type": "object"}


def _result(reply: Json) -> Json:
    if reply.get("resultType", "complete") != "complete":
        return reply
    content = reply.get("content") or []
    parts = [_part(part) for part in (content if isinstance(content, list) else [content])]
    if not parts and reply.get("structuredContent") is not None:
        parts = [_part(json.dumps(reply["structuredContent"], ensure_ascii=False))]
    failed = reply.get("isError") in (True, "true")
    return _without(reply, "structuredContent", "_meta") | {"content": parts, "isError": failed}


def _part(part: object) -> Json:
    text = part if isinstance(part, str) else _typed(part, text=str).get("text")
    if text is None and isinstance(part, dict):
        try:
            _CONTENT.validate_python(plain := _without(part, "annotations", "_meta"), by_name=False)
            if "type" in plain:
                return plain
        except ValidationError:
            pass  # the model gets it as text
    return {"type": "text", "text": json.dumps(part, ensure_ascii=False) if text is None else text}


_REPAIRS = {"initialize": _greeting, "tools/list": _list, "tools/call": _result}
