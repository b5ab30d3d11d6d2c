"""A server's tools and results, in the model's terms and within bounds."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from agent.items import Json, Output, clip

MAX_NAME = 64  # the strictest provider's
MAX_DESCRIPTION = 4_000  # characters
MAX_SCHEMA = 64_000
MAX_TEXT = 40_000  # characters of one result
MAX_IMAGES = 4
MAX_IMAGE = 7_000_000  # characters of base64: 5 MB
# How the images that providers take begin, in base64. Any other would fail every later request.
_IMAGES = {"iVBORw0KGg": "png", "/9j/": "jpeg", "R0lGOD": "gif", "UklGR": "webp"}
# Providers refuse these at the top of a function's schema. The server still checks its arguments.
_NOT_AT_TOP = ("$schema", "anyOf", "oneOf", "allOf", "enum", "not")


class McpTool(NamedTuple):
    name: str  # mcp__SERVER__TOOL
    server: str
    tool: str
    definition: Json
    needs_approval: bool
    read_only: bool = False  # by the server's own word


class McpResult(NamedTuple):
    output: Output
    failed: bool = False


def names(pairs: Sequence[tuple[str, str]]) -> list[str]:
    """A valid name for each (server, tool). One that is too long or not unique ends in a digest."""
    plain = [re.sub(r"[^a-zA-Z0-9_-]", "_", f"mcp__{server}__{tool}") for server, tool in pairs]
    counts = Counter(plain)
    return [
        name if counts[name] == 1 and len(name) <= MAX_NAME else f"{name[: MAX_NAME - 13]}_{_digest(pair)}"
        for name, pair in zip(plain, pairs, strict=True)
    ]


def _digest(pair: tuple[str, str]) -> str:
    from hashlib import sha256

    return sha256(json.dumps(pair).encode()).hexdigest()[:12]


def redacted(value: Any, redact: Callable[[str], str]) -> Any:
    """JSON, with no secret in any of its strings."""
    if isinstance(value, dict):
        return {key: redacted(part, redact) for key, part in value.items()}
    if isinstance(value, list):
        return [redacted(part, redact) for part in value]
    return redact(value) if isinstance(value, str) else value


def definition(name: str, listed: Json) -> Json:
    schema = {key: value for key, value in listed["inputSchema"].items() if key not in _NOT_AT_TOP}
    return {
        "type": "function",
        "name": name,
        "description": (listed.get("description") or listed.get("title") or "")[:MAX_DESCRIPTION],
        "parameters": {**schema, "type": "object", "properties": schema.get("properties") or {}},
        "strict": False,
    }


def result(reply: Json, redact: Callable[[str], str]) -> McpResult:
    texts: list[str] = []
    images: list[Json] = []
    for part in reply.get("content", ()):
        if part["type"] == "image" and len(images) < MAX_IMAGES and (url := _image_url(part["data"])):
            images.append({"type": "input_image", "image_url": url, "detail": "auto"})
        else:
            texts.append(_text(part))
    text, failed = clip(redact("\n".join(texts)), MAX_TEXT), bool(reply.get("isError"))
    text = f"Error: {text}" if failed else text
    if not images:
        return McpResult(text or "The tool returned nothing.", failed)
    return McpResult([{"type": "input_text", "text": text}, *images] if text else images, failed)


def _image_url(data: str) -> str | None:
    kind = next((kind for start, kind in _IMAGES.items() if data.startswith(start)), None)
    if kind and len(data) <= MAX_IMAGE and re.fullmatch(r"[A-Za-z0-9+/]+={0,2}", data):
        return f"data:image/{kind};base64,{data}"
    return None


def _text(part: Json) -> str:
    inner = part.get("resource", part)
    if "text" in inner:
        return str(inner["text"])
    facts = " ".join(str(inner[key]) for key in ("name", "uri", "mimeType", "description") if key in inner)
    return (
        f"[{part['type']}: {facts}]"
        if part["type"] == "resource_link"
        else f"[{part['type']} left out: {facts}]"
    )
