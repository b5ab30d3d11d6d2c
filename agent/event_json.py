"""Events as JSON: what `agent exec --json` prints, and what the audit record stores."""

import time
from typing import Any

from agent import events as e
from agent.items import Json
from sandbox import CredentialUse, GitRequest

ITEM_TYPES: dict[type, str] = {
    e.AgentMessage: "agent_message",
    e.Reasoning: "reasoning",
    e.CommandExecution: "command_execution",
    e.FileChange: "file_change",
    e.McpToolCall: "mcp_tool_call",
    e.FunctionCall: "function_call",
    e.Subagent: "subagent",
    e.WebSearch: "web_search",
    e.TodoList: "todo_list",
}
PUBLISHED: dict[type, str] = {
    e.ThreadStarted: "thread.started",
    e.TurnStarted: "turn.started",
    e.ItemStarted: "item.started",
    e.ItemCompleted: "item.completed",
    e.SandboxDenied: "sandbox.denied",
    e.ApprovalDecided: "approval.decided",
    e.TurnCompleted: "turn.completed",
    e.TurnFailed: "turn.failed",
}
RECORDED = PUBLISHED | {
    e.MessageTaken: "message.taken",
    e.Decided: "policy.decided",
    CredentialUse: "credential.used",
    GitRequest: "git.used",
    e.HostReached: "host.reached",
    e.PermissionsSet: "permissions.set",
    e.GrantRevoked: "grant.revoked",
    e.FilesChanged: "files.changed",
    e.Rewound: "thread.rewound",
}


def plain(value: Any) -> Any:
    """Named tuples as objects, and other collections as lists."""
    if hasattr(value, "_fields"):
        kind = {"type": ITEM_TYPES[type(value)]} if type(value) in ITEM_TYPES else {}
        return kind | {name: plain(part) for name, part in zip(value._fields, value, strict=True)}
    if isinstance(value, frozenset):
        return sorted(value)
    return [plain(part) for part in value] if isinstance(value, tuple | list) else value


def timestamp(seconds: float | None = None) -> str:
    seconds = time.time() if seconds is None else seconds
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{int(seconds % 1 * 1000):03}Z"


def is_in(event: e.Event, table: dict[type, str]) -> bool:
    """A subagent's event is published or recorded if the thread's own would be."""
    return type(e.unwrapped(event)) in table


def to_json(event: e.Event) -> Json:
    if isinstance(event, e.SubagentEvent):
        inner = to_json(event.event)
        return {"type": "subagent.event", "time": inner["time"], **event._asdict(), "event": inner}
    record: Json = {"type": RECORDED[type(event)], "time": timestamp(), **plain(event)}
    if isinstance(event, e.TurnFailed):
        record["error"] = {"message": record.pop("message"), "cause": record.pop("cause")}
    return record


def from_json(record: Json) -> e.Event | None:
    """The events that a front end shows again when a thread is resumed."""
    if record.get("type") in ("turn.started", "message.taken"):
        return e.TurnStarted(record.get("prompt") or record.get("text", ""))
    if record.get("type") != "item.completed":
        return None
    fields = dict(record["item"])
    name = fields.pop("type")
    for key, kind in ("changes", e.Change), ("items", e.Todo):
        if key in fields:
            fields[key] = tuple(kind(**part) for part in fields[key])
    return e.ItemCompleted(next(kind for kind, known in ITEM_TYPES.items() if known == name)(**fields))
