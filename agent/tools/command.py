"""One command of the model's, from its start to the text that the model gets back."""

import codecs
import shlex
from collections.abc import Sequence

from agent.events import CommandExecution, Delta, ItemCompleted, ItemStarted, SandboxDenied, Status
from agent.exits import TIMED_OUT
from agent.tools.command_output import CommandOutput
from agent.tools.tool import Context
from policies import Grant
from policies.permissions import PROTECTED
from sandbox import Denial, Process
from sandbox.denials import describe

_REAP_SECONDS = 5.0
_STREAMED_WHOLE = 1 << 20  # bytes. Past them, front ends get only the end of each piece
_PIECE_END = 4096


def as_script(command: str | Sequence[str]) -> str:
    return command if isinstance(command, str) else shlex.join(command)


def mattered(denial: Denial, output: str = "") -> bool:
    """For a command that has not failed. Telemetry and update checks are denied without a word.

    A failure in the middle of a script names its target. A shell's `>` cannot report a refused change.
    """
    name = denial.target.rpartition("/")[2].partition(":")[0]
    return denial.kind == "limit" or denial.rule.startswith(PROTECTED) or name in output


class Command:
    def __init__(
        self, context: Context, process: Process, item: CommandExecution, output: CommandOutput
    ) -> None:
        self.item = item
        self.process = process
        self.denials: list[Denial] = []
        self.grants: tuple[Grant, ...] = ()  # those that it alone has
        self.unfinished_line = ""  # typed to it so far
        self._context = context
        self._output = output
        self._streamed = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._started = context.approvals.clock()

    def follow(self, seconds: float, *, session: int | None = None) -> str:
        """Waits that long at most. Then the command is killed, unless it is a `session`."""
        context = self._context
        context.emit(ItemStarted(self.item))
        self.denials = []
        deadline = context.approvals.clock() + seconds
        with context.interrupt.stopping(self.process.interrupt):
            code = self._collect(seconds)
            while code is None and (left := deadline - context.approvals.clock()) > 0:
                code = self._collect(max(left, 0.05))
        if code is None and session is None:
            self.process.interrupt()
            self._collect(_REAP_SECONDS)
            code, ending = TIMED_OUT, f"Killed after {seconds:g} s. Raise timeout_ms, or use background."
        elif code is None:
            ending = f"Still running as session {session}."
        elif context.interrupt.reason:
            ending = "Killed: the turn was interrupted."
        else:
            ending = f"Exit code: {code}"
        return self._report(code, ending)

    def grants_that_would_help(self) -> tuple[Grant, ...]:
        """Not for a change that the broker judged, nor for git's remotes: the user has answered already."""
        unasked = (denial for denial in self.denials if not denial.rule.startswith(f"{PROTECTED}: "))
        return tuple(dict.fromkeys(d.grant for d in unasked if d.grant and d.kind != "git"))

    def _collect(self, seconds: float) -> int | None:
        result = self.process.collect(seconds, on_output=self._stream)
        self.denials += [denial for denial in result.denials if denial not in self.denials]
        return (
            result.returncode
            if result.returncode is None or result.returncode >= 0
            else 128 - result.returncode
        )

    def _stream(self, data: bytes) -> None:
        self._streamed += len(data)
        data = data if self._streamed <= _STREAMED_WHOLE else data[-_PIECE_END:]
        self._context.emit(Delta(self.item.id, "output", self._decoder.decode(data)))

    def _report(self, code: int | None, ending: str) -> str:
        context = self._context
        status: Status = "in_progress" if code is None else "failed" if code else "completed"
        elapsed = round((context.approvals.clock() - self._started) * 1000)
        output, shortened = self._output.take()
        done = self.item._replace(
            aggregated_output=output, exit_code=code, status=status, duration_ms=elapsed
        )
        context.emit(ItemCompleted(done))
        for denial in self.denials:
            context.emit(SandboxDenied(denial, self.item.id, bool(code) or mattered(denial, output)))
        # Ours comes first, so that nothing a command prints can pass for it.
        notes = [describe(denial, context.box.permissions) for denial in self.denials]
        notes += context.approvals.take_refusals(self.process.tag)
        if code is not None and any(grant.kind != "host" for grant in self.grants):
            notes.append("Its grant was for once, so anything that it left in the background was ended.")
        notes += filter(None, [shortened])
        return "\n".join([ending, *notes, f"Output:\n{output}" if output else "No output."])
