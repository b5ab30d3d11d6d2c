"""Our events and questions as the Agent Client Protocol's updates and tool calls."""

import json
import re
import time
from collections.abc import Iterator
from typing import Any, Literal

from acp import schema as s

from agent import events as e
from agent.frontends import approval
from agent.text import exact, printable
from sandbox.denials import describe

LIVE_OUTPUT, LIVE_SECONDS = (
    4000,
    0.25,
)  # each update replaces the last, so output is sent as a tail, and seldom
PLAN = "plan"  # the id of plan mode, beside the sandbox modes
_STATUSES: dict[e.Status, Literal["in_progress", "completed", "failed"]] = {
    "in_progress": "in_progress",
    "completed": "completed",
    "failed": "failed",
    "declined": "failed",
}
_KINDS = {"command": "execute", "patch": "edit", "change": "edit", "host": "fetch", "plan": "switch_mode"}


def text(value: str) -> s.TextContentBlock:
    return s.TextContentBlock(type="text", text=value)


def say(value: str) -> s.AgentMessageChunk:
    return s.AgentMessageChunk(session_update="agent_message_chunk", content=text(printable(value)))


def fenced(value: str) -> str:
    """Editors draw text as Markdown. Inside a fence that it cannot close, it is only text."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", value)), default=0))
    return f"{fence}\n{value.removesuffix(chr(10))}\n{fence}"


def _content(value: str) -> s.ContentToolCallContent:
    return s.ContentToolCallContent(type="content", content=text(fenced(value)))


def _diffs(change: e.Change) -> Iterator[s.FileEditToolCallContent]:
    """One for each hunk."""
    for hunk in re.split(r"(?m)^@@.*\n", change.diff.split("\n", 2)[-1])[1:] or [""]:
        lines = hunk.removesuffix("\n").split("\n")
        old, new = ("".join(f"{line[1:]}\n" for line in lines if line[:1] in (" ", sign)) for sign in "-+")
        created = change.kind == "add" and not old
        yield s.FileEditToolCallContent(
            type="diff",
            path=printable(change.path),
            old_text=None if created else printable(old),
            new_text=printable(new),
        )


def _fields(item: e.Item) -> dict[str, Any] | None:
    match item:
        case e.CommandExecution():
            ending = {None: "", 0: ""}.get(item.exit_code, f"\nExit code: {item.exit_code}")
            output = printable(item.aggregated_output) + ending
            return {
                "title": exact(item.command),
                "kind": "execute",
                "content": [_content(output)] * bool(output),
            }
        case e.FileChange():
            paths = [exact(change.path) for change in item.changes]
            diffs = [diff for change in item.changes for diff in _diffs(change)]
            return {
                "title": f"Edit {', '.join(paths) or 'files'}",
                "kind": "edit",
                "content": [*diffs, *[_content(printable(item.error))] * bool(item.error)],
                "locations": [s.ToolCallLocation(path=path) for path in paths],
            }
        case e.McpToolCall():
            shown = printable(f"{json.dumps(item.arguments, ensure_ascii=False)}\n{item.result}")
            return {
                "title": exact(f"{item.server} {item.tool}"),
                "kind": "other",
                "content": [_content(shown)],
            }
        case e.Subagent():
            title = printable(f"{item.name}: {' '.join(item.task.split())[:200]}")
            return {
                "title": title,
                "kind": "think",
                "content": [_content(printable(item.answer or item.task))],
            }
        case e.WebSearch():
            return {"title": printable(f"Search the web for {item.query}"), "kind": "search"}
    return None


def permission(question: e.Question, call_id: str) -> tuple[s.ToolCallUpdate, list[s.PermissionOption]]:
    """What a yes opens is in the title too, since some editors show nothing else."""
    opens = exact("; ".join(approval.opens(question)))
    facts = {
        "Model says": question.justification,
        "Command": question.command,
        "Reason": question.reason,
        "In": question.cwd,
        "Opens": opens,
    }
    details = "\n".join(
        f"{label}: {' '.join(exact(value).split(chr(10)))}" for label, value in facts.items() if value
    )
    subject = exact(question.subject)
    title = f"{approval.title(question)} (opens: {opens})" + f" {subject}" * (
        not approval.shows_diff(question) and question.kind != "plan"
    )
    call = {"tool_call_id": call_id, "kind": _KINDS.get(question.kind, "other"), "title": title}
    options = [
        s.PermissionOption(
            option_id=scope,
            name=approval.label(question, scope),
            kind="allow_once" if scope == "once" else "allow_always",
        )
        for scope in question.scopes
    ]
    options.append(s.PermissionOption(option_id="refuse", name="Refuse", kind="reject_once"))
    return s.ToolCallUpdate.model_validate(
        call | {"content": [_content(subject), _content(details)]}
    ), options


class Updates:
    def __init__(self) -> None:
        self._calls: set[str] = set()  # those that the editor has been told of, and that are still open
        self._streamed: set[str] = set()  # kinds of text that came as deltas in this response
        self._tails: dict[str, tuple[str, float]] = {}
        self._mode = ""

    def call(self, call_id: str, status: str, **fields: Any) -> s.ToolCallStart | s.ToolCallProgress:
        known = call_id in self._calls
        (self._calls.add if status in ("pending", "in_progress") else self._calls.discard)(call_id)
        fields |= {"tool_call_id": call_id, "status": status}
        if known:
            return s.ToolCallProgress(session_update="tool_call_update", **fields)
        return s.ToolCallStart(session_update="tool_call", **{"title": "", **fields})

    def of(self, event: e.Event) -> Iterator[Any]:
        match event:
            case e.Delta(call_id, "output", chunk):
                yield from self._output(call_id, chunk)
            case e.Delta(_, kind, chunk):
                self._streamed.add(kind)
                yield _prose(kind, chunk)
            case e.ItemCompleted(e.AgentMessage() | e.Reasoning() as item):
                kind = "message" if isinstance(item, e.AgentMessage) else "reasoning"
                yield _prose(kind, "\n\n" if kind in self._streamed else f"{item.text}\n\n")
            case e.ItemCompleted(e.TodoList(items=todos)):
                entries = [
                    s.PlanEntry(content=printable(t.text), priority="medium", status=t.status) for t in todos
                ]
                yield s.AgentPlanUpdate(session_update="plan", entries=entries)
            case e.ItemStarted(item) | e.ItemCompleted(item) if fields := _fields(item):
                status = _STATUSES[getattr(item, "status", "completed")]
                left_running = isinstance(event, e.ItemCompleted) and status == "in_progress"
                self._tails.pop(item.id, None)
                yield self.call(item.id, "completed" if left_running else status, **fields)
            case e.SubagentEvent(_, name, inner):
                yield from self._of_subagent(name, inner)
            case e.UsageUpdated(usage, used, size):
                self._streamed.clear()
                cost = s.Cost(amount=usage.cost, currency="USD") if usage.cost else None
                yield s.UsageUpdate(session_update="usage_update", used=used, size=size, cost=cost)
            case e.PermissionsSet(mode=mode, planning=planning):
                before, self._mode = self._mode, PLAN if planning else mode
                if before not in ("", self._mode):
                    yield s.CurrentModeUpdate(
                        session_update="current_mode_update", current_mode_id=self._mode
                    )
            case e.SandboxDenied(denial):
                yield say(f"\n\n{fenced(exact(describe(denial)))}\n\n")
            case e.Notice(message) | e.Retrying(message):
                yield say(f"\n\n{fenced(message)}\n\n")
            case e.TurnCompleted() | e.TurnFailed():
                self._streamed.clear()
                yield from [self.call(call_id, "failed") for call_id in list(self._calls)]

    def _of_subagent(self, name: str, event: e.Event) -> Iterator[Any]:
        """Its calls and denials, under its name. Its words and its checklist are not the thread's."""
        match event:
            case e.ItemStarted(item) | e.ItemCompleted(item) if _fields(item):
                for update in self.of(event):
                    yield update.model_copy(update={"title": f"{name}: {update.title}"})
            case e.SandboxDenied(denial):
                yield from self.of(e.Notice(f"{name}: {exact(describe(denial))}"))
            case e.Notice(message):
                yield from self.of(e.Notice(f"{name}: {message}"))

    def _output(self, call_id: str, chunk: str) -> Iterator[Any]:
        tail, sent = self._tails.get(call_id, ("", 0.0))
        tail = (tail + chunk[-LIVE_OUTPUT:])[-LIVE_OUTPUT:]
        if time.monotonic() - sent > LIVE_SECONDS:
            sent = time.monotonic()
            yield self.call(call_id, "in_progress", content=[_content(printable(tail))])
        self._tails[call_id] = tail, sent


def _prose(kind: str, value: str) -> s.AgentMessageChunk | s.AgentThoughtChunk:
    if kind == "message":
        return say(value)
    return s.AgentThoughtChunk(session_update="agent_thought_chunk", content=text(printable(value)))
