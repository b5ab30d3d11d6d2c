"""What a tool is, and what it is given. To add one, subclass `Tool` and list it in `Toolbox`."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from agent.approvals import Approvals
from agent.events import Emit, Question
from agent.interrupt import Interrupt
from agent.items import Json, Output
from agent.model import Provider
from agent.tools.seen import Seen
from policies import Grant
from policies.commands.decision import Decision
from sandbox import Sandbox

_TYPES: dict[str, type] = {"string": str, "integer": int, "boolean": bool, "array": list, "object": dict}


class ToolError(Exception):
    """The call cannot be carried out. The message tells the model what to change."""


class Context(NamedTuple):
    box: Sandbox
    approvals: Approvals
    emit: Emit
    interrupt: Interrupt
    before_change: Callable[[], None]  # returns once what follows can be undone
    outside_sandbox: Callable[[], AbstractContextManager[None]]  # around an unsandboxed command
    seen: Seen

    @property
    def cwd(self) -> str:
        return self.approvals.settings.cwd


class Approval(NamedTuple):
    """The policy's decision on an action, and what the user sees if that decision is to ask."""

    decision: Decision
    question: Question
    may_last: bool = True  # the user may give its grants for the thread or the project


class Action(NamedTuple):
    """A call that is prepared and has had no effect yet."""

    # Takes the grants that were given once. A further Action is authorized in its turn.
    execute: "Callable[[tuple[Grant, ...]], Output | Action]"
    approval: Approval | None = None
    changes: bool = True  # it may change files, so undo and the audit record must be ready first
    declined: Callable[[str], str] = str  # takes the reason for a refusal; returns the model's output
    edits: tuple[str, ...] = ()  # the files that it writes or deletes, if it is an edit


class Tool(ABC):
    definition: Json

    def offer(self, provider: Provider) -> Json | None:
        """The definition that this model is sent, if any."""
        return self.definition

    def check(self, arguments: Json) -> Json:
        """The arguments in the form that the other methods take. Raises ToolError."""
        checked: Json = conform(arguments, self.definition["parameters"], self.definition["name"])
        return checked

    def parallel(self, arguments: Json) -> bool:
        """Whether the call may run beside its neighbours that say the same."""
        return False

    @abstractmethod
    def prepare(self, arguments: Json) -> Action:
        """Works out what the call would do, and changes nothing. Raises ToolError."""


def new_item_id() -> str:
    return f"item_{os.urandom(6).hex()}"


def function(name: str, description: str, parameters: Json) -> Json:
    return {"type": "function", "name": name, "description": description, "strict": False} | {
        "parameters": parameters
    }


def table(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


def field(kind: str | list[str], description: str = "", **more: Any) -> Json:
    return {"type": kind} | ({"description": description} if description else {}) | more


def conform(value: Any, schema: Json, name: str) -> Any:
    """`value` without its nulls, if it fits one of our own tools' schemas.

    They use five keywords, and importing jsonschema would take longer than twenty whole steps.
    """
    kinds = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
    if isinstance(value, str) and "string" not in kinds:
        value = _unquoted(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) not in (_TYPES[kind] for kind in kinds):
        raise ToolError(f"`{name}` must be of type {' or '.join(kinds)}, not {value!r:.80}.")
    if value not in schema.get("enum", [value]):
        raise ToolError(f"`{name}` must be one of {', '.join(schema['enum'])}, not {value!r:.80}.")
    if isinstance(value, list):
        return [conform(part, schema["items"], f"{name}[{n}]") for n, part in enumerate(value)]
    if not isinstance(value, dict):
        return value
    known, given = schema["properties"], {key: part for key, part in value.items() if part is not None}
    for key in given.keys() - known.keys():
        raise ToolError(f"`{name}` has no `{key:.80}`. It takes {', '.join(known)}.")
    for key in set(schema.get("required", ())) - given.keys():
        raise ToolError(f"`{name}` needs `{key}`.")
    return {key: conform(part, known[key], key) for key, part in given.items()}


def _unquoted(text: str) -> Any:
    """Some models put every value in a string: "5000", "True", "[...]"."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text, strict=False)
    except (ValueError, RecursionError):
        return text
