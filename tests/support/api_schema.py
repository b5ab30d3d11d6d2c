"""Checks a request against OpenAI's own schema of the Responses API."""

import json
from functools import cache

from jsonschema import Draft202012Validator


def _loosened(node):
    """The schema's `oneOf` branches overlap, and `nullable` is not JSON Schema."""
    if isinstance(node, list):
        return [_loosened(child) for child in node]
    if not isinstance(node, dict):
        return node
    node = {"anyOf" if key == "oneOf" else key: _loosened(child) for key, child in node.items()}
    return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node


@cache
def validator(shared_data, name="CreateResponse"):
    components = json.loads((shared_data / "openai-openapi" / "openapi.json").read_text())["components"]
    return Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": _loosened(components)})
