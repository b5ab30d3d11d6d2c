"""Runs a thread's turns. Whatever else a front end needs belongs to one of the parts that it is handed."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Self

from agent import events as e
from agent.attachments import Attachments
from agent.budget import Budget
from agent.config import Settings
from agent.event_json import from_json
from agent.interrupt import Interrupt, Stopped
from agent.items import message
from agent.loop import AnswerFormat, run_turn
from agent.session.changes import Changes
from agent.session.commands import Commands
from agent.session.inbox import Inbox, drain
from agent.session.model import Model
from agent.session.policy import Policy
from agent.session.reporter import Reporter
from agent.session.servers import Servers
from agent.threads.audit import not_rewound, read_audit
from agent.threads.log import Thread
from agent.tools.toolbox import Toolbox


class Session:
    """`interrupt` and `queue` are for any thread. The rest is called by one at a time."""

    def __init__(
        self,
        *,
        policy: Policy,
        model: Model,
        commands: Commands,
        changes: Changes,
        servers: Servers,
        files: Attachments,
        thread: Thread,
        toolbox: Toolbox,
        inbox: Inbox,
        interrupt: Interrupt,
        reporter: Reporter,
        review_plan: Callable[[str], str | None],
        closers: ExitStack,
    ) -> None:
        self.policy, self.model, self.commands = policy, model, commands
        self.changes, self.servers = changes, servers
        self.thread_id, self.redact = thread.id, reporter.redact
        self._files, self._thread, self._toolbox, self._inbox = files, thread, toolbox, inbox
        self._interrupt, self._emit, self._closers = interrupt, reporter.emit, closers
        self._review_plan = review_plan
        self.mark_as_review = thread.mark_as_review
        self.budget = Budget()  # of the running turn, which its subagents share

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closers.close()

    @property
    def settings(self) -> Settings:
        return self.policy.settings

    def run_turn(
        self,
        text: str,
        images: Sequence[str] = (),
        budget: Budget | None = None,
        answer_format: AnswerFormat | None = None,
    ) -> e.TurnCompleted | e.TurnFailed:
        conversation, before = self.model.conversation, self.model.conversation.usage
        ending: e.TurnCompleted | e.TurnFailed
        self.budget = budget or Budget()
        self.servers.reset()
        try:
            with self.model.working():
                self._emit(e.TurnStarted(text))
                if self.budget.limits.max_cost:
                    self.model.require_price()
                self.policy.drop_revoked_grants()
                parts = self._files.images(images, self.settings.cwd)
                conversation.brief()
                self._thread.append("user", message("user", text, *parts))
                answer = self._loop(text, answer_format)
                while reply := self._review_plan(answer):
                    conversation.brief()
                    self._thread.append("user", message("user", reply))
                    self._emit(e.MessageTaken(reply))
                    answer = self._loop(text, answer_format)
                self._files.keep_named_in(answer)
            ending = e.TurnCompleted(conversation.usage.minus(before), answer)
        except Stopped as stop:
            ending = e.TurnFailed(stop.cause, str(stop), conversation.usage.minus(before))
        self._emit(ending)
        return ending

    def run_command(self, script: str) -> None:
        """The user's own command: sandboxed, never questioned, and shown to the model."""
        with self.model.between_turns(), self.changes.turn(f"!{script}"):
            self._thread.begin(f"!{script}")
            self.policy.drop_revoked_grants()
            output = self._toolbox.run_for_user(script)
            self.model.add_note(f"The user ran:\n{script}\n{output}")

    def interrupt(self, cause: e.Failure = "interrupted", why: str = "The turn was interrupted.") -> None:
        self._interrupt.set(Stopped(cause, why))

    def queue(self, text: str) -> None:
        """A message for the model's next step."""
        self._inbox.messages.append(text)

    def take_queued(self) -> list[str]:
        return drain(self._inbox.messages)

    def replay(self) -> list[e.Event]:
        records = not_rewound(read_audit(self.settings.home, self.thread_id))
        return list(filter(None, map(from_json, records)))

    def _loop(self, title: str, answer_format: AnswerFormat | None) -> str:
        conversation = self.model.conversation
        with self.changes.turn(title):
            return run_turn(
                conversation, self._toolbox, self._interrupt, self.budget, self._deliver, answer_format
            )

    def _deliver(self) -> bool:
        if notes := drain(self._inbox.notes):
            self.model.add_note("\n".join(notes))
        queued = [] if self._interrupt.reason else self.take_queued()
        for text in queued:
            self._thread.append("user", message("user", text))
            self._emit(e.MessageTaken(text))
        return bool(queued)
