"""Puts tools, calls and images in the narrower forms that some servers take."""

import re
from collections.abc import Sequence

from agent.items import Json
from agent.model.dialects import Dialect
from agent.model.payload import encode
from agent.model.wires.schemas import accepted, plain

CACHE_MARK = b',"cache_control":{"type":"ephemeral"}'
_NO_IMAGE = {"type": "input_text", "text": "[An image is left out here: this model cannot see images.]"}
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def as_function(tool: Json, dialect: Dialect) -> Json:
    """The name, description and parameters of a function or of a freeform tool."""
    schema = _ONE_STRING if tool["type"] == "custom" else tool.get("parameters")
    parameters = plain(schema) if dialect.plain_schemas else accepted(schema, type_lists=dialect.type_lists)
    return {"name": tool["name"], "description": tool.get("description", ""), "parameters": parameters}


def functions(tools: Sequence[Json], dialect: Dialect) -> list[Json]:
    return [as_function(tool, dialect) for tool in tools if tool["type"] in ("function", "custom")]


def visible(content: str | list[Json], dialect: Dialect) -> str | list[Json]:
    if isinstance(content, str) or dialect.images:
        return content
    return [_NO_IMAGE if part["type"] == "input_image" else part for part in content]


def plain_name(call: Json) -> str:
    """A model may have called a tool by a name that no server takes back."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", call["name"])[:64] or "unnamed"


class CallIds:
    """Gives each call an id that fits a server's pattern and that no earlier call has."""

    def __init__(self, pattern: str) -> None:
        self._fits = re.compile(pattern).fullmatch
        self._used: set[str] = set()
        self._latest: dict[str, str] = {}

    def of_call(self, call: Json) -> str:
        given, number = str(call["call_id"]), len(self._used)
        while given in self._used or not self._fits(given):
            given, number = f"c{number:08}", number + 1
        self._used.add(given)
        self._latest[call["call_id"]] = given
        return given

    def of_output(self, output: Json) -> str:
        return self._latest.get(output["call_id"], str(output["call_id"]))


def arguments_text(arguments: Json) -> str:
    return encode(arguments).decode()
