"""The broker's end of its link to the agent: asks about protected files, and holds commands meanwhile.

The broker never blocks on an answer. It raises `Wait`, serves other commands, and handles the call again from
the start when the answer comes. A verdict is for one exact change, so nothing that moved meanwhile gets past.
"""

from __future__ import annotations

import errno

from sandbox.broker import git_processes
from sandbox.broker.call import Wait, error
from sandbox.ipc import protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket
    from collections.abc import Callable, Sequence

    from sandbox.broker.call import Call
    from sandbox.broker.messages import Change, ToAgent
    from sandbox.journal.recorder import Recorder
    from sandbox.values import DenialKind

CHANGED_MEANWHILE = "someone else changed it meanwhile"
MAX_NOTES = 4096  # sent in one message
MAX_REPORTS = 256  # denials for one command


class AgentLink:
    def __init__(self, agent: _socket.socket) -> None:
        self.socket = agent
        self.recorder: Recorder | None = None
        self.gits = git_processes.GitProcesses()
        self.notes: list[str] = []  # what commands have changed, for the agent
        self.outbox: list[tuple[list[str], ToAgent, Sequence[int]]] = []
        self.tag = 0  # of the command whose call is being handled
        self.waiting: dict[int, list[Call]] = {}  # commands that wait for the agent, with their calls
        self.verdicts: dict[int, dict[Change, bool]] = {}  # for the call that each command is in
        self.answers: dict[int, bool] = {}  # from the agent, and not yet acted on
        self.abandoned = False  # the agent has gone, and the launcher is finishing a set of writes
        self.rolling_back: set[int] = set()
        self.on_stopped: Callable[[git_processes.GitProcess], None] = lambda git: None
        self._asked: dict[int, tuple[Change, git_processes.GitProcess | None]] = {}
        self._reported: dict[int, set[tuple[str, ...]]] = {}

    def send(self, message: ToAgent, fds: Sequence[int] = ()) -> None:
        """The notes go first, so that the agent knows of every change that came before. Closes `fds`."""
        self.outbox.append((self.notes, message, fds))
        self.notes = []

    def deliver(self) -> None:
        """Never under the brokers' lock: an agent that is suspended would hold up every other sandbox."""
        messages, self.outbox = self.outbox, []
        for notes, message, fds in messages:
            try:
                protocol.send_request(self.socket, (notes, message), fds)
            except OSError:
                pass  # The agent has gone, which the loop finds out.
            protocol.close_all(fds)

    def lose_agent(self) -> list[int]:
        """From now on all that would be asked is refused. Returns the commands that were waiting."""
        self.abandoned = True
        self.answers |= dict.fromkeys(self._asked, False)
        self.rolling_back.clear()
        return list(self.waiting)

    def note(self, kind: str, place: str) -> None:
        if len(self.notes) >= MAX_NOTES:
            self.send(("notes",))
        self.notes.append(kind + place)

    def retract(self) -> None:
        """The change that was noted last did not happen."""
        del self.notes[-1:]

    def report(self, kind: DenialKind, target: str, rule: str, grant: str) -> None:
        denial = kind, target, rule, grant
        reported = self._reported.setdefault(self.tag, set())
        if denial not in reported and len(reported) < MAX_REPORTS:
            reported.add(denial)
            self.send(("denied", self.tag, *denial))

    def require(self, change: Change, git: git_processes.GitProcess | None) -> None:
        """Returns if the change may land."""
        verdicts = self.verdicts.get(self.tag, {})
        verdict = verdicts.get(change)
        if verdict is None and any(old[1] == change[1] and old[2] != change[2] for old in verdicts):
            self.report("write", change[1], CHANGED_MEANWHILE, "")  # as by the user, before they answered
            raise error(errno.ESTALE)
        if verdict is None and not self.abandoned:
            self._asked[self.tag] = change, git
            self.waiting.setdefault(self.tag, [])
            self.send(("judge", self.tag, change, git is not None))
            raise Wait
        if not verdict:
            raise error(errno.EACCES)

    def may_go_on(self, tag: int) -> bool:
        """Acts on any answer for a command. A git that was refused is first stopped and rolled back."""
        if tag in self.answers:
            allowed, (change, git) = self.answers.pop(tag), self._asked.pop(tag)
            self.verdicts.setdefault(tag, {})[change] = allowed
            if git and self.recorder and not allowed and not self.abandoned:
                self.gits.kill(tag, git)
                self.on_stopped(git)
                self.recorder.before_roll_back(tag)
                self.rolling_back.add(tag)
                self.send(("roll_back", tag, git.savepoint))
        return tag not in self._asked and tag not in self.rolling_back

    def ended(self, tag: int) -> None:
        self._reported.pop(tag, None)
        self.verdicts.pop(tag, None)
        self.gits.forget(tag)
        if self.recorder:
            self.recorder.ended(tag)
        self.send(("settled", tag))

    def starting_git(self, call: Call) -> None:
        if self.recorder and not self.gits.around(self.tag, call.thread):
            self.gits.add(self.tag, call.status(b"Tgid"), self.recorder.savepoint(self.tag))
