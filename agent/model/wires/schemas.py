"""Valid JSON Schema that servers refuse. One such tool would fail every request of the thread."""

from typing import Any

_TABLES = ("properties", "patternProperties", "$defs", "definitions")  # names, each with a schema
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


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
