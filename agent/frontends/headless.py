"""`agent exec`: one turn with nobody to ask. The answer goes to stdout, and progress to stderr."""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import NamedTuple, TextIO

from agent import events as e
from agent import exits
from agent.budget import Limits
from agent.config import Settings, checkouts
from agent.event_json import PUBLISHED, RECORDED, is_in, timestamp, to_json
from agent.frontends.lines import line, spent
from agent.frontends.output_file import OutputFile
from agent.items import Json, clip
from agent.library import Agent, AgentError
from agent.session import Session
from agent.text import printable
from policies import PolicyError
from policies.paths import beneath
from policies.tables.protected import is_protected_name
from sandbox import SandboxError
from sandbox.common import threads

_EXITS: dict[e.Failure, int] = {
    "error": exits.FAILED,
    "interrupted": exits.FAILED,
    "config": exits.USAGE,
    "sandbox": exits.NO_SANDBOX,
    "limit": exits.LIMIT,
    "schema": exits.OFF_SCHEMA,
}
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_FAILURE_CHARACTERS = 1000


class Job(NamedTuple):
    images: Sequence[str] = ()
    resume: str | None = None
    json: bool = False
    output_file: str | None = None
    patch_out: str | None = None
    output_schema: str | None = None
    max_steps: int | None = None
    max_tokens: int | None = None
    max_cost: float | None = None
    timeout: float | None = None
    fail_on_denial: bool = False
    ephemeral: bool = False
    review: bool = False


def run(load: Callable[[], tuple[Settings, str]], job: Job) -> int:
    """`load` gives the settings and the prompt. Its errors, too, end the event stream."""
    report = _Report(job.json)
    for number in _SIGNALS:
        signal.signal(number, report.on_signal)
    try:
        ending = _turn(*load(), job, report)
    except KeyboardInterrupt:
        ending = report.stop or e.TurnFailed("interrupted", "Interrupted.")
    except PolicyError as error:
        ending = e.TurnFailed("config", str(error))
    except SandboxError as error:
        ending = e.TurnFailed("sandbox", str(error))
    except Exception as error:  # a fault of ours still ends the stream properly
        report.end(e.TurnFailed("error", f"Internal error: {error!r}"))
        raise
    report.end(ending)
    if isinstance(ending, e.TurnFailed):
        return exits.SIGNALLED + report.signal if report.signal else _EXITS[ending.cause]
    return exits.DENIED if job.fail_on_denial and report.denied else exits.DONE


def _turn(settings: Settings, prompt: str, job: Job, report: "_Report") -> e.TurnCompleted | e.TurnFailed:
    limits, schema = Limits(job.max_steps, job.max_tokens, job.max_cost), None
    folders = (os.path.dirname(path or "") for path in (job.output_file, job.patch_out))
    for path in filter(None, (job.output_schema, *folders)):
        _refuse_link_out(path, settings)
    if job.output_schema:
        from agent.frontends.schema import AnswerSchema, bare

        schema = AnswerSchema(job.output_schema)
    answer_file = OutputFile("-o", job.output_file) if job.output_file else None
    patch_file = OutputFile("--patch-out", job.patch_out) if job.patch_out else None
    if job.timeout:
        signal.signal(signal.SIGALRM, report.on_signal)
        signal.setitimer(signal.ITIMER_REAL, job.timeout)
    with Agent(
        settings, on_event=report.show, resume=job.resume, ephemeral=job.ephemeral, journal=bool(patch_file)
    ) as agent:
        report.session = session = agent.session
        if job.review:
            session.mark_as_review()
        provider = session.model.provider
        report.say("model", f"{provider.model} on {provider.name} ({provider.why})")

        def turn() -> e.TurnCompleted | e.TurnFailed:
            try:
                return agent.run(prompt, images=job.images, limits=limits, answer_format=schema)
            except AgentError as error:
                return error.event

        if patch_file:
            from agent.frontends.patch_out import with_patch

            ending = with_patch(session, turn, patch_file)
        else:
            ending = turn()
    if isinstance(ending, e.TurnFailed):
        return ending
    ending = ending._replace(answer=session.redact(bare(ending.answer) if schema else ending.answer))
    if answer_file and (problem := answer_file.write(f"{ending.answer}\n".encode(errors="replace"))):
        report.say("answer", ending.answer)
        return e.TurnFailed("error", problem, ending.usage)
    return ending


def _refuse_link_out(path: str, settings: Settings) -> None:
    """These files are opened outside the sandbox, and a repository chooses where its links point."""
    named, real = os.path.abspath(path), os.path.realpath(path)
    project = checkouts.original(settings.project)
    if real != named and beneath(named, project):
        leaves = not beneath(real, project) or is_protected_name(real)
        if leaves or settings.permissions.blocks_read(real):
            raise PolicyError(f"{path} is behind a link in the workspace. If you mean {real}, name that.")


class _Report:
    def __init__(self, as_json: bool) -> None:
        self.session: Session | None = None
        self.stop: e.TurnFailed | None = None
        self.signal = 0
        self.denied = False
        self._as_json = as_json
        self._said = ""  # the model's last message, held back in case it is the answer
        self._lock = threading.Lock()
        self._ended = False
        self._stops: SimpleQueue[e.TurnFailed] = SimpleQueue()  # its `put` is safe in a signal handler
        threads.start("interrupt", self._interrupt_when_told)

    def on_signal(self, number: int, _frame: object) -> None:
        if self.stop or self._ended:
            return
        if number == signal.SIGALRM:
            self.stop = e.TurnFailed("limit", "The time limit was reached (--timeout).")
        else:
            self.signal, self.stop = (
                number,
                e.TurnFailed("interrupted", f"Stopped by {signal.Signals(number).name}."),
            )
        if self.session is None:
            raise KeyboardInterrupt
        self._stops.put(self.stop)

    def _interrupt_when_told(self) -> None:
        """On its own thread, since the code that a signal breaks into may hold a lock that stopping needs."""
        stop = self._stops.get()
        if self.session:
            self.session.interrupt(stop.cause, stop.message)

    def show(self, event: e.Event) -> None:
        match inner := e.unwrapped(event):
            case e.Delta() | e.TurnCompleted() | e.TurnFailed():
                return  # `end` sends the turn's event, once nothing can follow it
            case e.TurnStarted() if self.stop and self.session:
                self.session.interrupt(*self.stop[:2])
            case e.SandboxDenied(mattered=True) | e.Decided(decision="refuse"):
                self.denied = True
            case e.Notice() | e.Retrying():
                self.say(inner.level if isinstance(inner, e.Notice) else "retry", inner.message)
        if self._as_json:
            if is_in(event, PUBLISHED):
                self._publish(to_json(event))
        elif is_in(event, RECORDED):
            self._narrate(event)

    def end(self, ending: e.TurnCompleted | e.TurnFailed) -> None:
        self._ended = True
        if isinstance(ending, e.TurnFailed):
            self._say_held()
            self.say("error", ending.message)
        if self._as_json:
            if isinstance(ending, e.TurnFailed):
                self._publish({"type": "error", "time": timestamp(), "message": ending.message})
            self._publish(to_json(ending))
        elif isinstance(ending, e.TurnCompleted):
            self.say(*line(to_json(ending)) or ("", ""))
            # A file or a pipe gets the answer as it is; CI logs and terminals are where stderr goes.
            self._write(sys.stdout, printable(ending.answer) if sys.stdout.isatty() else ending.answer)
        elif ending.usage.input_tokens:
            self.say("spent", spent(ending.usage._asdict()))

    def say(self, label: str, text: str) -> None:
        """Each line is indented, so that none can pass for a label of ours or a CI runner's command."""
        body = (
            printable(self._redact(text))
            .rstrip()
            .replace("\n", "\n" + " " * 8 + "| ")
            .replace("##[", "##\\[")
        )
        self._write(sys.stderr, f"{label:<8}| {body}")

    def _narrate(self, event: e.Event) -> None:
        match event:
            case e.ThreadStarted():
                self.say("thread", event.thread_id)
            case (
                e.TurnStarted() | e.Decided(decision="run") | e.SubagentEvent(event=e.Decided(decision="run"))
            ):
                pass
            case e.ItemCompleted(e.AgentMessage(text=text)):
                self._say_held()
                self._said = text
            case _ if shown := line(to_json(event)):
                if not isinstance(event, e.FilesChanged):
                    self._say_held()
                self.say(shown[0], clip(self._redact(shown[1]), _FAILURE_CHARACTERS))
        match event:
            case e.ItemCompleted(e.CommandExecution(status="failed", aggregated_output=output)) if output:
                self.say("", self._redact(output)[-_FAILURE_CHARACTERS:])

    def _say_held(self) -> None:
        said, self._said = self._said, ""
        if said:
            self.say("agent", said)

    def _redact(self, text: str) -> str:
        """Before text is cut or indented, after which a secret would not be recognised."""
        return self.session.redact(text) if self.session else text

    def _publish(self, record: Json) -> None:
        self._write(sys.stdout, json.dumps(record, separators=(",", ":")))

    def _write(self, stream: TextIO, text: str) -> None:
        with self._lock:
            try:
                stream.write(self._redact(text) + "\n")
                stream.flush()
            except OSError:  # nobody reads any more, so the turn stops as it would on SIGPIPE
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
                self.stop = self.stop or e.TurnFailed("interrupted", "The output was closed.")
                self.signal = self.signal or signal.SIGPIPE
                self._stops.put(self.stop)
