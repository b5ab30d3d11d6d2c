"""Reads JSON of any shape, as servers send it, and writes JSON compactly."""

import json
from typing import Any

from agent.items import Json

_encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def encode(value: Any) -> bytes:
    return _encoder.encode(value).encode(errors="replace")  # servers refuse a lone surrogate


def at(value: Any, *keys: str) -> Any:
    """What lies at that path, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def string(value: Any, *keys: str) -> str:
    found = at(value, *keys)
    return found if isinstance(found, str) else ""


def count(value: Any, *keys: str) -> int:
    found = at(value, *keys)
    return found if isinstance(found, int) and found > 0 else 0


def objects(value: Any, *keys: str) -> list[Json]:
    found = at(value, *keys)
    return [row for row in found if isinstance(row, dict)] if isinstance(found, list) else []
