"""Everything that a front end can see or be asked.

Text in these values comes from models and commands. Whoever shows it escapes it (`agent.text`).
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from policies import Grant
from sandbox import CredentialUse, Denial, GitRequest

Status = Literal["in_progress", "completed", "failed", "declined"]
Scope = Literal["once", "thread", "project"]
Failure = Literal["error", "interrupted", "limit", "schema", "sandbox", "config"]


class Usage(NamedTuple):
    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0  # US dollars; nothing where the price is not known

    def plus(self, other: "Usage") -> "Usage":
        return Usage._make(round(a + b, 9) for a, b in zip(self, other, strict=True))

    def minus(self, other: "Usage") -> "Usage":
        return Usage._make(round(a - b, 9) for a, b in zip(self, other, strict=True))


class Question(NamedTuple):
    """What the user is asked to approve."""

    kind: Literal["command", "patch", "host", "git", "mcp", "change", "function", "plan"]
    subject: str  # the exact command, diff, host or call
    reason: str  # ours, for asking
    justification: str = ""  # the model's
    cwd: str = ""
    grants: tuple[Grant, ...] = ()
    unsandboxed: bool = False
    scopes: tuple[Scope, ...] = ("once",)  # the answers on offer, besides a refusal
    item_id: str = ""
    opens: tuple[str, ...] = ()  # exactly what a yes opens, in words
    path: str = ""  # the protected file that a change is to
    agent: str = ""  # the name of the subagent that asks
    command: str = ""  # the one whose connection waits, if that is known


class Answer(NamedTuple):
    scope: Scope | None  # None refuses
    message: str = ""  # what the user wants instead
    by: Literal["user", "policy"] = "user"


class AgentMessage(NamedTuple):
    id: str
    text: str


class Reasoning(NamedTuple):
    id: str
    text: str


class CommandExecution(NamedTuple):
    id: str
    command: str
    cwd: str
    aggregated_output: str = ""
    exit_code: int | None = None
    status: Status = "in_progress"  # still so on completion if it was left running
    duration_ms: int = 0


class Change(NamedTuple):
    path: str
    kind: Literal["add", "update", "delete"]
    diff: str  # unified


class FileChange(NamedTuple):
    id: str
    changes: tuple[Change, ...]
    status: Status = "in_progress"
    error: str = ""


class McpToolCall(NamedTuple):
    id: str
    server: str
    tool: str
    arguments: dict[str, Any]
    result: str = ""
    status: Status = "in_progress"


class FunctionCall(NamedTuple):
    """Of a function that the library's caller gave as a tool."""

    id: str
    name: str
    arguments: dict[str, Any]
    result: str = ""
    status: Status = "in_progress"


class Subagent(NamedTuple):
    id: str
    name: str
    task: str
    write: bool
    answer: str = ""  # or why it failed
    status: Status = "in_progress"


class WebSearch(NamedTuple):
    id: str
    query: str


class Todo(NamedTuple):
    text: str
    status: Literal["pending", "in_progress", "completed"]
    completed: bool


class TodoList(NamedTuple):
    id: str
    items: tuple[Todo, ...]
    explanation: str = ""


Item = (
    AgentMessage
    | Reasoning
    | CommandExecution
    | FileChange
    | McpToolCall
    | FunctionCall
    | Subagent
    | WebSearch
    | TodoList
)


class ThreadStarted(NamedTuple):
    thread_id: str


class TurnStarted(NamedTuple):
    prompt: str


class MessageTaken(NamedTuple):
    """A message that was queued during the turn has gone to the model."""

    text: str


class Delta(NamedTuple):
    """More of an item's text. The completed item repeats it, or its head and tail."""

    item_id: str
    kind: Literal["message", "reasoning", "output"]
    text: str


class Retrying(NamedTuple):
    """The request starts again, so deltas since the last completed item are void."""

    message: str


class ItemStarted(NamedTuple):
    item: Item


class ItemCompleted(NamedTuple):
    item: Item


class SandboxDenied(NamedTuple):
    denial: Denial
    item_id: str = ""
    mattered: bool = True  # False if the command went on without a word about it


class HostReached(NamedTuple):
    host: str
    port: int


class Listening(NamedTuple):
    """A command has started a server that the user cannot reach until its port is published."""

    port: int
    command: str


class Decided(NamedTuple):
    """The policy's verdict on a call, before anyone is asked."""

    item_id: str
    subject: str
    decision: Literal["run", "ask", "refuse"]
    reason: str


class ApprovalDecided(NamedTuple):
    question: Question
    answer: Answer


class PermissionsSet(NamedTuple):
    """The policy in force from here on, for the record."""

    mode: str
    approval_policy: str
    backend: str
    writable: tuple[str, ...]
    planning: bool = False


class GrantRevoked(NamedTuple):
    grant: Grant


class FilesChanged(NamedTuple):
    """What the turn changed in the workspace, by command or by patch."""

    paths: tuple[str, ...]
    by: Literal["turn", "undo", "redo"] = "turn"
    unseen: tuple[str, ...] = ()  # changes that `git status` does not show
    commands: tuple[
        tuple[str, tuple[str, ...]], ...
    ] = ()  # each, with the paths that it was the last to change


class Rewound(NamedTuple):
    """The thread went back to before one of the user's messages."""

    prompt: str
    dropped: int  # of the user's messages


class UsageUpdated(NamedTuple):
    usage: Usage  # the thread's so far
    context_tokens: int
    context_window: int


class Notice(NamedTuple):
    message: str
    level: Literal["info", "warning"] = "warning"


class SubagentEvent(NamedTuple):
    """What a subagent does between its item's start and completion."""

    item_id: str
    name: str
    event: "Event"


class TurnCompleted(NamedTuple):
    usage: Usage
    answer: str


class TurnFailed(NamedTuple):
    cause: Failure
    message: str
    usage: Usage = Usage()


Event = (
    ThreadStarted
    | TurnStarted
    | MessageTaken
    | Delta
    | Retrying
    | ItemStarted
    | ItemCompleted
    | SandboxDenied
    | HostReached
    | Listening
    | CredentialUse
    | GitRequest
    | Decided
    | ApprovalDecided
    | PermissionsSet
    | GrantRevoked
    | FilesChanged
    | Rewound
    | UsageUpdated
    | Notice
    | SubagentEvent
    | TurnCompleted
    | TurnFailed
)
Emit = Callable[[Event], None]
Ask = Callable[[Question], Answer]


def unwrapped(event: Event) -> Event:
    """What happened, whether in the thread itself or in a subagent."""
    return event.event if isinstance(event, SubagentEvent) else event
