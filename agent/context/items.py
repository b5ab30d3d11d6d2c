"""Items of a request's `input`. They stay opaque JSON; these are the few things we need of them."""

from typing import Any, Literal

from agent.text import element

Json = dict[str, Any]
Output = str | list[Json]

_OUTPUT_TYPES = {"function_call": "function_call_output", "custom_tool_call": "custom_tool_call_output"}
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


def text_of(item: Json, field: str = "content") -> str:
    parts = item.get(field) or []
    if isinstance(parts, str):
        return parts
    texts = (part.get("text") or part.get("refusal") for part in parts if isinstance(part, dict))
    return "\n".join(str(text) for text in texts if text)


def portable(items: list[Json], *, same_provider: bool) -> list[Json | None]:
    """Each item as another model can take it, or None for what only its maker can read."""
    kept = {"message", *_OUTPUT_TYPES, *_OUTPUT_TYPES.values()}
    return [
        {key: value for key, value in item.items() if key != "id"}  # an id ties an item to its reasoning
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
        return sum(estimate_tokens(part) for key, part in value.items() if key != "encrypted_content")
    return sum(map(estimate_tokens, value)) if isinstance(value, list) else 1


def clip(text: str, most: int) -> str:
    """The head and tail of `text`, with a line that says how much is missing."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half} characters left out ...]\n{text[len(text) - half :]}"
