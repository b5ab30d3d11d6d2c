"""The one place that asks the user, and the one place that widens the sandbox.

Lock order: a subagent's `_one_at_a_time`, its parent's, `_granting`, then the sandbox's own.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

from agent.config import Settings
from agent.config import grants as stored
from agent.events import Answer, ApprovalDecided, Ask, Decided, Emit, Notice, Question, Scope
from policies import ApprovalPolicy, Grant, Permissions, PolicyError, hosts
from policies.commands.decision import Decision
from policies.grant_effects import opened_by
from policies.grants import is_relinked, make_grant, needed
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
        self.reviewing = False
        self._ask = ask
        self._emit = emit
        self._enforce = enforce
        self._enforced = enforced
        self._parent: Approvals | None = None
        self._name = ""  # of the subagent that these are for
        self._one_at_a_time = threading.RLock()
        self._granting = threading.RLock()  # for all that `permissions` reads, until it is enforced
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

    @property
    def held_read_only(self) -> bool:
        """For a plan or a review, whatever the sandbox mode."""
        return self.settings.plan or self.reviewing

    def permissions(self) -> Permissions:
        """The configured value, and each of the thread's grants that the mode and the ceiling admit."""
        with self._granting:
            permissions = self.settings.permissions
            if grants := list(filter(self._still_holds, self.grants)):
                permissions = permissions.with_grants(grants)
            return writing_only_in(permissions, None) if self.held_read_only else permissions

    def revoked(self) -> set[Grant]:
        """The project's grants that this thread has had, and that are no longer stored."""
        return self._stored and self._stored - set(stored.load(self.settings.home, self.settings.project))

    def adopt(self, settings: Settings, without: Collection[Grant] = ()) -> None:
        """Enforces freshly loaded settings, less some of the thread's grants. An error changes nothing."""
        with self._granting:
            held = set(stored.load(settings.home, settings.project))
            with self._changing():
                self.settings = settings
                self.grants = [grant for grant in self.grants if grant not in without]
            self._stored = held

    def replace_settings(self, settings: Settings) -> None:
        """Takes all but the permissions."""
        with self._granting:
            self.settings = settings._replace(permissions=self.settings.permissions)

    def set_reviewing(self, reviewing: bool) -> None:
        with self._changing():
            self.reviewing = reviewing

    def authorize(
        self, decision: Decision, question: Question, *, may_last: bool = True
    ) -> tuple[Grant, ...]:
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

    def ask_connection(self, connection: Connection) -> bool:
        """Called by the gateway, which holds the connection, and keeps the answer for its command."""
        if self.policy != "on-request":
            return False
        target, command = hosts.join(connection.host, connection.port), connection.command
        try:
            grant = make_grant("host", target, self.settings.permissions, self.settings.cwd)
            reason = "a command is connecting to a host that is not allowed"
            question = Question("host", target, "", grants=(grant,), command=command.text)
            self.authorize(Decision("ask", reason, False), question)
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
        secret = "key" if request.action == "sign" else "login"
        reason = f"it needs your {secret}, which stays outside the sandbox"
        if request.each_time:
            reason = "force, delete and push options need your yes each time"
        elif request.action == "push":
            reason = "no grant covers this push with your login"
        try:
            self.authorize(Decision("ask", reason, False), question, may_last=not request.each_time)
        except Refused as refusal:
            self._note_refusal(request.command.tag, f"git {request.action}: {refusal}")
            return False
        return True

    def ask_change(self, change: ProtectedChange) -> bool:
        """Called by the broker while the command waits. A yes covers this content, this once."""
        question = Question("change", change.diff, "", opens=(one_change(change.path),), path=change.path)
        try:
            self.authorize(Decision("ask", change.reason, False), question)
        except Refused as refusal:
            self._note_refusal(0, f"The change to the protected file {change.path!r} was not made. {refusal}")
            return False
        return True

    def take_refusals(self, tag: int = 0) -> list[str]:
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
        if self.reviewing and _asks_to_write(question):
            return "a review is read-only"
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
        ruled_out = grant.kind == "write" and self.settings.sandbox_mode == "read-only"
        return not (ruled_out or is_relinked(grant) or self.settings.ceiling.refuses([grant]))

    def may_last(self, grant: Grant) -> bool:
        """Whether it would be in force at once, if given for the thread."""
        if grant.kind == "push":
            return not self.settings.plan
        return grant.kind != "write" or self.settings.permissions.mode != "read-only"

    def _scopes(self, question: Question) -> tuple[Scope, ...]:
        lasting = question.grants and not question.unsandboxed and all(map(self.may_last, question.grants))
        return ("once", "thread", "project") if lasting else ("once",)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Enforces what the block changes. If that fails, as for a port that is taken, it is put back."""
        with self._granting:
            before = self.settings, self.grants, self.reviewing
            try:
                yield
                self._enforce(self.permissions())
            except (SandboxError, PolicyError):
                self.settings, self.grants, self.reviewing = before
                raise

    def _add_grants(self, grants: tuple[Grant, ...], scope: Scope) -> None:
        with self._granting:
            with self._changing():
                self.grants = [*self.grants, *grants]
            if scope == "project":
                self._store(grants)

    def _store(self, grants: tuple[Grant, ...]) -> None:
        try:
            stored.add(self.settings.home, self.settings.project, grants)
            self._stored = {*self._stored, *grants}
            # Not the thread's too, or it would outlive `agent policy revoke`.
            widened = self.settings.permissions.with_grants(grants)
            with self._changing():
                self.settings = self.settings._replace(permissions=widened)
                self.grants = [grant for grant in self.grants if grant not in grants]
        except (OSError, PolicyError) as error:
            self._emit(Notice(f"The grant was not stored, so it lasts for this thread only: {error}"))
