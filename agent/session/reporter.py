"""The one way out for events: to the audit record, then to the front end."""

import os
import threading

from agent import events as e
from agent.threads.audit import Audit
from sandbox.redaction import Redactor


class Reporter:
    """Safe from any thread."""

    def __init__(
        self, show: e.Emit, audit: Audit, redact: Redactor, parent: "Reporter | None" = None
    ) -> None:
        self.audit, self.redact = audit, redact
        self._show, self._parent = show, parent
        self._lock = threading.Lock()
        self._warned: set[str] = set()

    def emit(self, event: e.Event) -> None:
        if isinstance(event, e.ApprovalDecided) and event.answer.scope:
            self.redact.learn(os.environ.get(g.target, "") for g in event.question.grants if g.kind == "env")
        if not self._parent:
            self.audit.record(event)
        self._show(event)

    def for_subagent(self, pass_on: e.Emit) -> "Reporter":
        """It records nothing itself: `pass_on` hands its events to this one."""
        return Reporter(pass_on, self.audit, self.redact, self)

    def info(self, text: str) -> None:
        self.emit(e.Notice(text, "info"))

    def warn_once(self, text: str) -> None:
        if self._parent:
            self._parent.warn_once(text)
            return
        with self._lock:
            if text in self._warned:
                return
            self._warned.add(text)
        self.emit(e.Notice(text))
