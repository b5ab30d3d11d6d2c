"""Owns the session, and does what the user typed, one thing at a time, off the screen's thread."""

import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from agent import events as e
from agent.attachments import attached
from agent.config import Settings
from agent.frontends import approval
from agent.frontends.terminal import commands
from agent.frontends.terminal.channel import Channel, Dialog, Draft, Option
from agent.frontends.terminal.header import header
from policies import Grant, PolicyError
from sandbox import SandboxError, UndoError
from sandbox.common import threads

if TYPE_CHECKING:
    from agent.session import Session

EXPECTED = (PolicyError, SandboxError, UndoError, OSError)
REPLAYED_EVENTS = 100
CLOSING_SECONDS = 10
_IMAGE = re.compile(r'(?<!\S)@"?((?:(?<=")[^"\n]+|\S+)\.(?:png|jpe?g|gif|webp))\b', re.IGNORECASE)


class Driver:
    def __init__(self, settings: Settings, channel: Channel, images: Sequence[str]) -> None:
        self.given, self.channel = settings, channel
        self.session: Session | None = None
        self.failure: Exception | None = None  # what ended the worker
        self.finished = False
        self.resumable = ""  # the thread's id, once it has a turn
        self.busy_since: float | None = time.monotonic()
        self.stopping = False
        self.queued: list[str] = []  # handed to the running turn, which has not taken them yet
        self.offers: list[Grant] = []  # for /allow; only ever appended to
        self.undone_together = 0  # turns, by the last undo or rewind; /redo takes them all back
        self._images = list(images)
        self._inputs: deque[str] = deque()
        self._in_turn = False
        self._changed = threading.Condition()

    @property
    def waiting(self) -> list[str]:
        return [*self.queued, *self._inputs]

    def workspace(self) -> str:
        return (self.session.settings if self.session else self.given).permissions.workspace

    def start(self, resume: str | None, prompt: str | None) -> None:
        self._worker = threads.start("session", lambda: self._work(resume, prompt))

    def submit(self, text: str) -> None:
        command = commands.find(text)
        with self._changed:
            at_once = command and (command.any_time or (command.in_turn and self._in_turn))
            if at_once and self.busy_since and self.session:
                threads.start("slash command", lambda: self._attempt(lambda: self._do(text)))
            elif self._in_turn and self.session and not commands.is_command(text, self.session):
                self.queued.append(text)
                self.session.queue(text)
            else:
                self._inputs.append(text)
                self.busy_since = self.busy_since or time.monotonic()
                self._changed.notify_all()

    def interrupt(self) -> None:
        with self._changed:
            if self.busy_since and not self.stopping:
                self.stopping = True
                self.channel.refuse_all()
                threads.start("interrupt", self._keep_interrupting)

    def _keep_interrupting(self) -> None:
        """Work that is only starting forgets an interrupt, so it is repeated until the work has ended."""
        with self._changed:
            while self.stopping:
                if self.session:
                    self.session.interrupt()
                self._changed.wait(0.05)

    def finish(self) -> None:
        with self._changed:
            self.finished = True
            self.channel.refuse_all()
            self._changed.notify_all()
        self.channel.wake()

    def close(self) -> None:
        self.finish()
        self.interrupt()
        self._worker.join(CLOSING_SECONDS)

    def _work(self, resume: str | None, prompt: str | None) -> None:
        try:
            if resume == "":
                resume = commands.pick_thread(self)
            if not self.finished:
                self.open(self.given, resume)
            if prompt and not self.finished:
                self._attempt(lambda: self.converse(prompt))
            while (text := self._next_input()) is not None:
                self._attempt(lambda: self._do(text))
        except Exception as error:
            self.failure = error
        finally:
            if self.session:
                self.session.close()
            with self._changed:
                self.stopping, self.busy_since = False, None
            self.finish()

    def _next_input(self) -> str | None:
        with self._changed:
            if self.stopping and self._inputs:
                self.channel.post(Draft("\n".join(self._inputs)))
                self._inputs.clear()
            self.stopping = False
            self.channel.refuse_all(self.finished)
            if not self._inputs:
                self.busy_since = None
                self.channel.wake()
            self._changed.wait_for(lambda: self._inputs or self.finished)
            self.busy_since = time.monotonic()
            return None if self.finished else self._inputs.popleft()

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except EXPECTED as error:
            if self.session is None:
                raise
            self.channel.post(e.Notice(str(error)))

    def _do(self, text: str) -> None:
        assert self.session
        if not commands.is_command(text, self.session):
            self.converse(text)
            return
        self.channel.post(e.MessageTaken(text))
        commands.run(self, self.session, text)

    def converse(self, text: str) -> None:
        assert self.session
        cwd = self.session.settings.cwd
        named = [name for name in _IMAGE.findall(text) if os.path.isfile(os.path.join(cwd, name))]
        images, self._images = [*self._images, *named], []
        self.session.policy.attach(attached(text))
        self._in_turn = True
        try:
            ending = self.session.run_turn(text, images)
        finally:
            with self._changed:
                self._in_turn, self.queued = False, []
                left = self.session.take_queued()
                self._inputs.extendleft(reversed(left))
        self.resumable = self.session.thread_id
        if isinstance(ending, e.TurnFailed) and left:
            self.stopping = True  # they were meant for a turn that failed, so they go back to the input

    def open(self, settings: Settings, resume: str | None) -> None:
        from agent.library import Agent  # on the worker, while the screen's libraries load

        if self.session:
            self.session.close()  # first, since it holds its thread and its published ports
            self.session = None
        self.offers, self.undone_together = [], 0
        agent = Agent(settings, on_event=self._emit, approve=self._ask, resume=resume)
        self.session = session = agent.session
        self.resumable = session.thread_id if resume else ""
        self.channel.post(header(session))
        if resume:
            past = session.replay()
            if len(past) > REPLAYED_EVENTS:
                self.channel.post(e.Notice("`agent log` shows the earlier part of this thread.", "info"))
            for event in past[-REPLAYED_EVENTS:]:
                self.channel.post(self._with_usable_grant(event))
            self.channel.post(session.model.usage)
        session.changes.warm_up()

    def _emit(self, event: e.Event) -> None:
        match event := self._with_usable_grant(event):
            case e.MessageTaken(text) if self._unqueue(text) and self.session:
                self.session.policy.attach(attached(text))
            case e.SandboxDenied(denial) | e.SubagentEvent(event=e.SandboxDenied(denial)) if denial.grant:
                self.offers.append(denial.grant)
            case e.Listening(port):
                self.offers.append(Grant("publish", str(port)))
        self.channel.post(event)

    def _with_usable_grant(self, event: e.Event) -> e.Event:
        """A denial must not offer an /allow that would be refused."""
        match event:
            case e.SubagentEvent():
                return event._replace(event=self._with_usable_grant(event.event))
            case e.SandboxDenied(denial) if denial.grant and self.session:
                if way_out := self.session.policy.grants.needed_first(denial.grant):
                    return event._replace(denial=denial._replace(grant=None, rule=f"read-only; {way_out}"))
        return event

    def _unqueue(self, text: str) -> bool:
        with self._changed:
            if was_queued := text in self.queued:
                self.queued.remove(text)
        return was_queued

    def _ask(self, question: e.Question) -> e.Answer:
        # Digits, since a sentence that is typed at the question begins with a letter.
        keys = "9" if question.unsandboxed else "123"  # not the key that habit presses
        options = [
            Option(k, approval.label(question, s), s) for k, s in zip(keys, question.scopes, strict=False)
        ]
        no = (
            "Keep planning, and say what to change"
            if question.kind == "plan"
            else "Refuse, and say what to do instead"
        )
        options.append(Option("n", no, "", wants_words=True))
        value, words = self.channel.ask(Dialog(question, options))
        return e.Answer(next((scope for scope in question.scopes if scope == value), None), words)
