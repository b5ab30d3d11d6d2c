"""Runs a subagent: a session of its own for one turn, tied to its parent's interrupt, budget and user."""

import threading
from collections.abc import Callable

from agent import events as e
from agent.config import Settings
from agent.interrupt import Interrupt
from agent.session.core import Session
from agent.session.reporter import Reporter
from sandbox import CredentialUse, GitRequest

OpenChild = Callable[[Settings, Reporter, Interrupt, str], Session]  # the str is its name

# Its text as it streams, and the start and end of its turn, would read as the parent's own.
_PASSED_ON = (
    e.ItemStarted
    | e.ItemCompleted
    | e.SandboxDenied
    | e.HostReached
    | CredentialUse
    | GitRequest
    | e.Decided
    | e.ApprovalDecided
    | e.PermissionsSet
    | e.Notice
    | e.Retrying
)


class Subagents:
    parent: Session  # set once the session that holds the tool is built

    def __init__(self, open_child: OpenChild, reporter: Reporter, interrupt: Interrupt) -> None:
        self._open_child, self._reporter, self._interrupt = open_child, reporter, interrupt
        self._counting = threading.Lock()

    def run(self, item: e.Subagent, settings: Settings) -> e.TurnCompleted | e.TurnFailed:
        """Safe from several threads. When it returns, nothing of the subagent's is left running."""
        if stop := self._interrupt.reason:  # it came while the worktree was made
            return e.TurnFailed(stop.cause, str(stop))
        counted = e.Usage()

        def pass_on(event: e.Event) -> None:
            nonlocal counted
            if isinstance(event, e.UsageUpdated):
                with self._counting:
                    self.parent.model.conversation.count(event.usage.minus(counted))
                    counted = event.usage
            elif isinstance(event, _PASSED_ON):
                if isinstance(event, e.SandboxDenied) and event.denial.kind == "write":
                    event = event._replace(denial=event.denial._replace(grant=None))  # none would lift it
                self._reporter.emit(e.SubagentEvent(item.id, item.name, event))

        with (
            self._interrupt.child() as interrupt,
            self._open_child(settings, self._reporter.for_subagent(pass_on), interrupt, item.name) as child,
        ):
            child.policy.announce()
            return child.run_turn(item.task, budget=self.parent.budget)
