"""Valid JSON Schema that servers refuse. One such tool would fail every request of the thread."""

import re
from typing import Any

from agent.items import Json
from agent.model.payload import at, objects, string

_TABLES = ("properties", "patternProperties", "$defs", "definitions")  # names, each with a schema
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
# A few references that name each other can stand for a schema of any size and depth.
_MAX_REFERENCES, _MAX_DEPTH = 100, 20
_PLAIN_NAME = "[A-Za-z0-9_.-]{1,64}"


def accepted(schema: Any, *, type_lists: bool) -> Any:
    """A copy that says the same, or without `type_lists` allows only the first of several types."""
    if isinstance(schema, list):
        return [accepted(part, type_lists=type_lists) for part in schema]
    if not isinstance(schema, dict):
        return schema
    found = schema | {key: accepted(schema[key], type_lists=type_lists) for key in _NESTED if key in schema}
    for key in _TABLES:
        if isinstance(table := schema.get(key), dict):  # typed parsers take no `true` for a schema
            found[key] = {
                name: {} if part is True else accepted(part, type_lists=type_lists)
                for name, part in table.items()
            }
    kinds = found.get("type")
    if not isinstance(kinds, list):
        kinds = [kinds]
    elif not type_lists:
        found["type"] = next((kind for kind in kinds if kind != "null"), "null")
        kinds = [found["type"]]
    if "array" in kinds:
        found.setdefault("items", {})  # OpenAI refuses an array without it, strict or not
    elif "type" in found:
        found.pop("items", None)
    return found


def plain(root: Any) -> Json:
    """What every server takes: types, descriptions, enums of strings, and parameters with plain names.

    References are written out, and the first alternative stands for all. The tool still checks its arguments.
    """
    followed = 0

    def convert(schema: Any, depth: int, within: tuple[str, ...]) -> Json:
        nonlocal followed
        own = dict(schema) if isinstance(schema, dict) and depth < _MAX_DEPTH else {}
        if target := string(own, "$ref"):
            del own["$ref"]
            followed += 1
            found = at(root, *target.split("/")[1:])
            if not isinstance(found, dict) or target in within or followed > _MAX_REFERENCES:
                found = {"type": "object"}
            return convert(found | own, depth + 1, (*within, target))
        for key in "anyOf", "oneOf", "allOf":
            if options := [option for option in objects(own, key) if option.get("type") != "null"]:
                del own[key]
                return convert(options[0] | own, depth + 1, within)
        implied = "object" if "properties" in own else "array" if "items" in own else "string"
        kind = next((kind for kind in _strings(own.get("type")) if kind != "null"), implied)
        result: Json = {"type": kind}
        if description := string(own, "description"):
            result["description"] = description
        if kind == "string" and (choices := _strings(own.get("enum", own.get("const")))):
            result["enum"] = choices
        if kind == "array":
            result["items"] = convert(own.get("items"), depth + 1, within)
        if kind == "object" and isinstance(named := own.get("properties"), dict):
            names = [name for name in named if re.fullmatch(_PLAIN_NAME, name)]
            result["properties"] = {name: convert(named[name], depth + 1, within) for name in names}
            if required := [name for name in _strings(own.get("required")) if name in names]:
                result["required"] = required
        return result

    return convert(root, 0, ())


def _strings(value: Any) -> list[str]:
    return [
        part for part in (value if isinstance(value, list) else [value]) if part and isinstance(part, str)
    ]
