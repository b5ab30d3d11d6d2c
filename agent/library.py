"""`Agent`: one thread with a model, for a program. The command line is built on it too."""

import os
import threading
from collections.abc import Callable, Generator, Sequence
from queue import SimpleQueue
from typing import Any, Self

from agent import config
from agent import events as e
from agent.budget import Budget, Limits
from agent.loop import AnswerFormat
from agent.session import open_session
from policies.paths import StrPath
from sandbox.common import threads

_INTERRUPT_EVERY = 0.05  # seconds; a turn that is only starting forgets an interrupt, so it is repeated


class AgentError(Exception):
    """A turn ended with no answer. The thread can go on."""

    def __init__(self, event: e.TurnFailed) -> None:
        super().__init__(event.message)
        self.event = event


class Agent:
    """A context manager. It runs one turn at a time, and `interrupt` is for any thread."""

    def __init__(
        self,
        workspace: StrPath | config.Settings = ".",
        *,
        tools: Sequence[Callable[..., object]] = (),
        approve: e.Ask | None = None,
        on_event: e.Emit | None = None,
        resume: str | None = None,
        ephemeral: bool = False,
        journal: bool = False,
        profile: str | None = None,
        **options: Any,
    ) -> None:
        """`options` are keys of config.toml. Raises PolicyError for a bad one, and SandboxError."""
        if not isinstance(workspace, config.Settings):
            settings = config.load(_as_flags(options), cwd=os.fspath(workspace), profile=profile)
        elif options or profile:
            raise TypeError("Settings are complete. Pass options with a workspace's path.")
        else:
            settings = workspace
        self._on_event = on_event
        self._on_turn_event: e.Emit | None = None
        self._in_turn = threading.Lock()
        self.session = open_session(
            settings,
            emit=self._emit,
            ask=approve,
            resume=resume,
            ephemeral=ephemeral,
            journal=journal,
            functions=tools,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def thread_id(self) -> str:
        return self.session.thread_id

    def run(
        self,
        prompt: str,
        *,
        images: Sequence[StrPath] = (),
        limits: Limits | None = None,
        answer_format: AnswerFormat | None = None,
    ) -> e.TurnCompleted:
        """One turn, on the calling thread. Raises AgentError if it fails."""
        ending = self._turn(prompt, images, limits, answer_format, None)
        if isinstance(ending, e.TurnFailed):
            raise AgentError(ending)
        return ending

    def stream(
        self, prompt: str, *, images: Sequence[StrPath] = (), limits: Limits | None = None
    ) -> Generator[e.Event, None, None]:
        """One turn's events, up to TurnCompleted or TurnFailed. Closing it early interrupts the turn."""
        queue: SimpleQueue[e.Event | BaseException | None] = SimpleQueue()

        def work() -> None:
            try:
                self._turn(prompt, images, limits, None, queue.put)
            except BaseException as error:  # raised again below, on the caller's thread
                queue.put(error)
            queue.put(None)

        worker = threads.start("turn", work)
        try:
            while (event := queue.get()) is not None:
                if isinstance(event, BaseException):
                    raise event
                yield event
        finally:
            while worker.is_alive():
                if self._on_turn_event == queue.put:  # the running turn is this one
                    self.interrupt()
                worker.join(_INTERRUPT_EVERY)

    def interrupt(self) -> None:
        """Stops the running turn, with its commands and subagents."""
        self.session.interrupt()

    def close(self) -> None:
        """Stops a turn that still runs, and ends every process that the thread started."""
        while not self._in_turn.acquire(timeout=_INTERRUPT_EVERY):
            self.interrupt()
        try:
            self.session.close()
        finally:
            self._in_turn.release()

    def _turn(
        self,
        prompt: str,
        images: Sequence[StrPath],
        limits: Limits | None,
        answer_format: AnswerFormat | None,
        on_event: e.Emit | None,
    ) -> e.TurnCompleted | e.TurnFailed:
        if not self._in_turn.acquire(blocking=False):
            raise RuntimeError("This Agent is in a turn. Wait for it, or open another Agent.")
        self._on_turn_event = on_event
        try:
            paths = [os.fspath(image) for image in images]
            return self.session.run_turn(prompt, paths, Budget(limits), answer_format)
        finally:
            self._on_turn_event = None
            self._in_turn.release()

    def _emit(self, event: e.Event) -> None:
        for listener in filter(None, (self._on_event, self._on_turn_event)):
            listener(event)


def _as_flags(value: Any) -> Any:
    """Paths and tuples as config.toml would have them."""
    if isinstance(value, dict):
        return {key: _as_flags(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_as_flags(part) for part in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
