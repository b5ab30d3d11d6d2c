"""The one place that asks the user, and the one place that widens the sandbox.

Lock order: a subagent's `_one_at_a_time`, its parent's, `_granting`, then the sandbox's own.
"""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable

from agent.config import Settings
from agent.config import grants as stored
from agent.events import Answer, ApprovalDecided, Ask, Decided, Emit, Notice, Question, Scope
from policies import ApprovalPolicy, Grant, Permissions, PolicyError, hosts
from policies.commands.decision import Decision
from policies.grant_effects import opened_by
from policies.grants import make_grant, needed
from policies.narrowing import writing_only_in
from sandbox import Connection, GitRequest, ProtectedChange, SandboxError


class Refused(Exception):
    """The policy or the user said no. The message is for the model."""


def one_change(path: str) -> str:
    return f"this one change to {path}"


def _asks_to_write(question: Question) -> bool:
    writing = ("write", "credential", "push")
    return question.unsandboxed or any(grant.kind in writing for grant in question.grants)


class Approvals:
    def __init__(
        self,
        settings: Settings,
        grants: Iterable[Grant],
        *,
        ask: Ask | None,
        emit: Emit,
        enforce: Callable[[Permissions], None],
        enforced: Callable[[], Permissions],
    ) -> None:
        self.settings = settings
        self.grants = list(grants)  # those that last for the thread
        self._stored = set(stored.load(settings.home, settings.project))  # and for the project
        self._ask = ask
        self._emit = emit
        self._enforce = enforce
        self._enforced = enforced
        self._parent: Approvals | None = None
        self._name = ""  # of the subagent that these are for
        self._one_at_a_time = threading.RLock()
        self._granting = threading.RLock()  # for `grants`, and until the sandbox enforces them
        self._noting = threading.Lock()  # for `_refusals`; nothing is called under it
        self._refusals: list[tuple[int, str]] = []  # each with its command's tag, or 0
        self._asking: tuple[float, float | None] = (0.0, None)  # seconds so far; since when

    def answer_to(self, parent: "Approvals", name: str) -> None:
        """Makes these a subagent's. Its questions join the parent's, and it never loads settings itself."""
        self._parent, self._name, self._stored = parent, name, set()
        self._ask = self._ask and parent._relay

    @property
    def policy(self) -> ApprovalPolicy:
        """With nobody to ask, the model is not told that it can ask."""
        chosen = self.settings.approval_policy
        return chosen if self._ask or chosen == "untrusted" else "never"

    def permissions(self) -> Permissions:
        """The configured value, and each of the thread's grants that the mode and the ceiling admit."""
        grants = list(filter(self._still_holds, self.grants))
        if not grants:
            return self.settings.permissions
        widened = self.settings.permissions.with_grants(grants)
        return writing_only_in(widened, None) if self.settings.plan else widened

    def revoked(self) -> set[Grant]:
        """The project's grants that this thread has had, and that are no longer stored."""
        return self._stored and self._stored - set(stored.load(self.settings.home, self.settings.project))

    def adopt(self, settings: Settings) -> None:
        """Enforces freshly loaded settings. On an error, nothing changes."""
        with self._granting:
            previous, self.settings = self.settings, settings
            try:
                held = set(stored.load(settings.home, settings.project))
                self._enforce(self.permissions())
            except (SandboxError, PolicyError):
                self.settings = previous
                raise
            self._stored = held

    def settle(self, decision: Decision, question: Question, *, may_last: bool = True) -> tuple[Grant, ...]:
        """Returns the grants that hold for this call alone, or raises Refused."""
        verdict, reason = decision.decision, decision.reason
        question = question._replace(agent=self._name or question.agent)
        if forbidden := self.forbidden(question):
            verdict, reason = "refuse", forbidden
        elif verdict == "run" and (question.grants or question.unsandboxed):
            verdict = "ask"  # whatever a rule allows, only the user widens
        if verdict == "ask" and (self._ask is None or self.policy == "never"):
            verdict, reason = "refuse", f"{reason}, and nobody can be asked"
        self._emit(Decided(question.item_id, question.subject, verdict, reason))
        if verdict == "run":
            return ()
        if verdict == "refuse":
            self._emit(ApprovalDecided(question._replace(reason=reason), Answer(None, by="policy")))
            raise Refused(f"Refused: {reason.rstrip('.')}. Go on without it, or say what you need.")
        scopes = self._scopes(question) if may_last else ("once",)
        opens = (*question.opens, *opened_by(question.grants, self._enforced()))
        answer = self._ask_and_record(question._replace(reason=reason, scopes=scopes, opens=opens))
        if answer.scope is None:
            words = f" They said: {answer.message}" if answer.message else " Do not try it another way."
            raise Refused(f"The user refused.{words}")
        if answer.scope == "once":
            return question.grants
        self._add_grants(question.grants, answer.scope)
        return ()

    def confirm(self, question: Question) -> Answer:
        """A question that is about no call, so that the approval policy has no say."""
        return self._ask_and_record(question) if self._ask else Answer(None, by="policy")

    def give(self, grants: Iterable[Grant], scope: Scope = "thread") -> tuple[Grant, ...]:
        """On the user's own word. Returns those that the ceiling admits."""
        given = tuple(grant for grant in grants if not self.settings.ceiling.refuses([grant]))
        if given:
            self._add_grants(given, scope)
        return given

    def forget(self, grants: Collection[Grant]) -> None:
        """Of the thread's. They hold until permissions are next enforced."""
        with self._granting:
            self.grants = [grant for grant in self.grants if grant not in grants]

    def ask_connection(self, connection: Connection) -> bool:
        """Called by the gateway, which holds the connection, and keeps the answer for its command."""
        if self.policy != "on-request":
            return False
        target, command = hosts.join(connection.host, connection.port), connection.command
        try:
            grant = make_grant("host", target, self.settings.permissions, self.settings.cwd)
            reason = "a command is connecting to a host that is not allowed"
            question = Question("host", target, "", grants=(grant,), command=command.text)
            self.settle(Decision("ask", reason, False), question)
        except PolicyError:
            return False
        except Refused as refusal:
            self._note_refusal(command.tag, f"{target}: {refusal}")
            return False
        return True

    def ask_git(self, request: GitRequest) -> bool:
        """Called by the gateway while git waits."""
        subject = "\n".join((request._replace(details=()).summary(), *request.details))
        opens = ("this one push, exactly as shown",) * request.each_time
        question = Question(
            "git", subject, "", grants=request.grants, opens=opens, command=request.command.text
        )
        reason = (
            f"it needs your {'key' if request.action == 'sign' else 'login'}, which stays outside the sandbox"
        )
        try:
            self.settle(Decision("ask", reason, False), question, may_last=not request.each_time)
        except Refused as refusal:
            self._note_refusal(request.command.tag, f"git {request.action}: {refusal}")
            return False
        return True

    def ask_change(self, change: ProtectedChange) -> bool:
        """Called by the broker while the command waits. A yes covers this content, this once."""
        question = Question("change", change.diff, "", opens=(one_change(change.path),), path=change.path)
        try:
            self.settle(Decision("ask", change.reason, False), question)
        except Refused as refusal:
            self._note_refusal(0, f"The change to the protected file {change.path!r} was not made. {refusal}")
            return False
        return True

    def end_command(self, tag: int = 0) -> list[str]:
        """The refusals that this command met, and those that belong to no one command, for the model."""
        with self._noting:
            due = [text for owner, text in self._refusals if owner in (0, tag)]
            self._refusals = [refusal for refusal in self._refusals if refusal[0] not in (0, tag)]
        return due

    def clock(self) -> float:
        """Seconds on a clock that stands still while the user is asked, for commands' time-outs."""
        spent, since = self._asking
        return (time.monotonic() if since is None else since) - spent

    def forbidden(self, question: Question) -> str | None:
        """Why not even the user's yes would open this."""
        if self.settings.plan and _asks_to_write(question):
            return "plan mode is read-only until the user accepts a plan"
        if self._parent and _asks_to_write(question):
            return "a subagent writes only in its own worktree"
        if self._parent and any(grant.kind == "publish" for grant in question.grants):
            return "a subagent's servers end with it, so none is published"
        return self.settings.ceiling.refuses(question.grants, question.unsandboxed, question.path)

    def _note_refusal(self, tag: int, text: str) -> None:
        with self._noting:
            self._refusals.append((tag, text))

    def _ask_and_record(self, question: Question) -> Answer:
        answer = self._await_answer(question)
        self._emit(ApprovalDecided(question, answer))
        return answer

    def _relay(self, question: Question) -> Answer:
        """A subagent's question. A grant that lasts becomes this thread's first, so no subagent has more."""
        with self._one_at_a_time:
            if question.kind == "host" and not any(needed(g, self.permissions()) for g in question.grants):
                return Answer("once", by="policy")  # the user has since allowed it for the thread
            answer = self._await_answer(question)
            if answer.scope not in (None, "once"):
                self._add_grants(question.grants, answer.scope)
            return answer

    def _await_answer(self, question: Question) -> Answer:
        assert self._ask is not None
        with self._one_at_a_time:
            spent, since = self._asking[0], time.monotonic()
            self._asking = spent, since
            try:
                answer = self._ask(question)
            except (OSError, EOFError):  # the terminal is gone
                answer = Answer(None)
            finally:
                self._asking = spent + time.monotonic() - since, None
        return answer if answer.scope in (None, *question.scopes) else Answer(None)

    def _still_holds(self, grant: Grant) -> bool:
        relinked = (
            grant.kind in ("read", "write", "socket") and os.path.realpath(grant.target) != grant.target
        )
        return self.may_last(grant) and not relinked and not self.settings.ceiling.refuses([grant])

    def may_last(self, grant: Grant) -> bool:
        if grant.kind == "push":
            return not self.settings.plan
        return grant.kind != "write" or self.settings.permissions.mode != "read-only"

    def _scopes(self, question: Question) -> tuple[Scope, ...]:
        lasting = question.grants and not question.unsandboxed and all(map(self.may_last, question.grants))
        return ("once", "thread", "project") if lasting else ("once",)

    def _add_grants(self, grants: tuple[Grant, ...], scope: Scope) -> None:
        """What cannot be enforced, such as a published port that is taken, is neither kept nor stored."""
        with self._granting:
            before, self.grants = self.grants, [*self.grants, *grants]
            try:
                self._enforce(self.permissions())
            except (SandboxError, PolicyError):
                self.grants = before
                raise
            if scope == "project":
                self._store(grants)

    def _store(self, grants: tuple[Grant, ...]) -> None:
        try:
            stored.add(self.settings.home, self.settings.project, grants)
            self._stored.update(grants)
            # Not the thread's too, or it would outlive `agent policy revoke`.
            widened = self.settings.permissions.with_grants(grants)
            self.settings = self.settings._replace(permissions=widened)
            self.forget(grants)
            self._enforce(self.permissions())
        except (OSError, PolicyError) as error:
            self._emit(Notice(f"The grant was not stored, so it lasts for this thread only: {error}"))
