"""Items of a request's `input`. They stay opaque JSON; these are the few things we need of them."""

import json
from typing import Any, Literal

from agent.text import element

Json = dict[str, Any]
Output = str | list[Json]

CALL_TEXT = {"function_call": "arguments", "custom_tool_call": "input"}  # the field that holds it
_OUTPUT_TYPES = {"function_call": "function_call_output", "custom_tool_call": "custom_tool_call_output"}
_MAKERS_FIELDS = ("id", "extra_content")  # they tie an item to its reasoning
_SEALED = ("encrypted_content", "block", "fields")  # reasoning as its maker takes it back
_IMAGE_TOKENS = 1500
_CHARACTERS_PER_TOKEN = 4


def message(role: Literal["user", "developer"], text: str, *parts: Json) -> Json:
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}, *parts]}


def note(text: str) -> Json:
    """Something that happened outside the model's own calls."""
    return message("user", element("note", text))


def is_call(item: Json) -> bool:
    return item.get("type") in _OUTPUT_TYPES


def is_output(item: Json) -> bool:
    return item.get("type") in _OUTPUT_TYPES.values()


def output_for(call: Json, output: Output) -> Json:
    return {"type": _OUTPUT_TYPES[call["type"]], "call_id": call["call_id"], "output": output}


def parse_object(text: str) -> Json | None:
    """The object that `text` holds, if it is strict JSON."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def arguments_of(call: Json) -> Json:
    """A call's arguments as an object, whatever the model wrote."""
    if call["type"] == "custom_tool_call":
        return {"input": call["input"]}
    arguments = parse_object(call["arguments"])
    return {"malformed": call["arguments"]} if arguments is None else arguments


def text_of(item: Json, field: str = "content") -> str:
    parts = item.get(field) or []
    if isinstance(parts, str):
        return parts
    texts = (part.get("text") or part.get("refusal") for part in parts if isinstance(part, dict))
    return "\n".join(str(text) for text in texts if text)


def is_bound(item: Json) -> bool:
    """Whether its signature covers all that came before it, so that it is refused if any of that changes."""
    return "block" in item


def portable(items: list[Json], *, same_provider: bool) -> list[Json | None]:
    """Each item as another model can take it, or None for what only its maker can read."""
    kept = {"message", *_OUTPUT_TYPES, *_OUTPUT_TYPES.values()}
    return [
        {key: value for key, value in item.items() if key not in _MAKERS_FIELDS}
        if item.get("type", "message") in kept or (same_provider and item["type"] == "compaction")
        else None
        for item in items
    ]


def estimate_tokens(value: object) -> int:
    if isinstance(value, str):
        return len(value) // _CHARACTERS_PER_TOKEN + 1
    if isinstance(value, dict):
        if value.get("type") == "input_image":
            return _IMAGE_TOKENS
        return sum(estimate_tokens(part) for key, part in value.items() if key not in _SEALED)
    return sum(map(estimate_tokens, value)) if isinstance(value, list) else 1


def clip(text: str, most: int) -> str:
    """The head and tail of `text`, with a line that says how much is missing."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half} characters left out ...]\n{text[len(text) - half :]}"
