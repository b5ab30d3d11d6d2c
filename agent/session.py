"""All that a front end touches: one thread, its sandbox, its model and its tools."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Self, get_args

from agent import attachments
from agent import events as e
from agent.approvals import Approvals
from agent.config import Settings
from agent.context.briefing import Briefing
from agent.context.images import ImageError, attachment
from agent.context.items import message, note
from agent.context.skills import Skill
from agent.conversation import Conversation
from agent.interrupt import Interrupt, Stopped
from agent.loop import Terms, run_turn
from agent.model import Aborted, Client, ModelError, resolve
from agent.threads import resume as resuming
from agent.threads.audit import Audit, read_audit
from agent.threads.journal import StorageError
from agent.threads.log import Thread, find_thread
from agent.threads.recording import Recording
from agent.threads.undo import report
from agent.tools.tool import Context, ToolError
from agent.tools.toolbox import Toolbox
from agent.wire import from_json
from policies import ApprovalPolicy, Grant, Mode, Permissions, PolicyError, paths
from sandbox import Denial, History, Sandbox, SandboxError, UndoResult
from sandbox.denials import describe
from sandbox.redaction import Redactor, passwords

if TYPE_CHECKING:
    from agent.mcp import McpServers
    from sandbox.journal.undo import Confirm, Resolve

_MODES = get_args(Mode)  # narrowest first


class Session:
    """`interrupt` and `queue` are for any thread. The rest is called by one at a time."""

    def __init__(
        self,
        settings: Settings,
        *,
        emit: e.Emit,
        ask: e.Ask | None,
        resume: str | None = None,
        ephemeral: bool = False,
    ) -> None:
        self.redact = Redactor()
        self._show = emit
        self._ephemeral = ephemeral
        self._interrupt = Interrupt()
        self._queued: deque[str] = deque()
        self._warned: set[str] = set()
        self._denials: deque[str] = deque(maxlen=20)
        with ExitStack() as self._closers:
            settings = self._open_thread(settings, resume)
            grants = (Grant(*grant) for grant in self._thread.state.get("grants", ()))
            self._approvals = Approvals(
                settings,
                grants,
                ask=ask,
                emit=self._emit,
                enforce=self._enforce,
                enforced=lambda: self.box.permissions,
            )
            # First, so that httpx loads while the launcher's interpreter boots.
            client = Client(self.provider, settings, cache_key=self.thread_id)
            self._open_tools(settings)
            self._open_conversation(settings, client, self._brief())
            self._closers.callback(lambda: self._conversation.client.close())
            self._closers = self._closers.pop_all()
        self._toolbox.warm_up()
        self._emit(e.ThreadStarted(self.thread_id))
        self._record_policy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closers.close()

    @property
    def thread_id(self) -> str:
        return self._thread.id

    @property
    def settings(self) -> Settings:
        return self._approvals.settings

    @property
    def usage(self) -> e.UsageUpdated:
        return self._conversation.status()

    @property
    def skills(self) -> list[Skill]:
        return self._conversation.briefing.skills

    def run_turn(
        self, text: str, images: Sequence[str] = (), terms: Terms | None = None
    ) -> e.TurnCompleted | e.TurnFailed:
        conversation, before = self._conversation, self._conversation.usage
        ending: e.TurnCompleted | e.TurnFailed
        try:
            with self._working():
                self._emit(e.TurnStarted(text))
                self._drop_revoked_grants()
                parts = [attachment(self.box, path, self.settings.cwd) for path in images]
                conversation.brief()
                self._thread.append("user", message("user", text, *parts))
                with self.recording.turn(text):
                    answer = run_turn(
                        conversation, self._toolbox, self._interrupt, self._take_news, terms or Terms()
                    )
                self._keep_temp_files(answer)
            ending = e.TurnCompleted(conversation.usage.minus(before), answer)
        except Stopped as stop:
            ending = e.TurnFailed(stop.cause, str(stop), conversation.usage.minus(before))
        self._emit(ending)
        return ending

    def attach(self, names: list[str]) -> None:
        """Lets commands read the paths that the user attached, for the rest of the thread."""
        grants = attachments.read_grants(names, self.box.permissions, self.settings.cwd)
        for grant in self._approvals.give(grants):
            self._emit(e.Notice(f"Commands can now read {grant.target}, which you attached.", "info"))

    def interrupt(self, cause: e.Failure = "interrupted", why: str = "The turn was interrupted.") -> None:
        self._interrupt.set(Stopped(cause, why))

    def queue(self, text: str) -> None:
        """A message for the model's next step."""
        self._queued.append(text)

    def take_queued(self) -> list[str]:
        return [self._queued.popleft() for _ in range(len(self._queued))]

    def tell(self, text: str) -> None:
        """A note that the model reads with the next message."""
        with self._errand():
            self._note(text)

    def run_command(self, script: str) -> None:
        """The user's own command: sandboxed, never questioned, and shown to the model."""
        with self._errand(), self.recording.turn(f"!{script}"):
            self._thread.begin(f"!{script}")
            self._drop_revoked_grants()
            self._before_change()
            output = self._toolbox.run_for_user(script)
            self._note(self.redact(f"The user ran:\n{script}\n{output}"))

    def undo(
        self, resolve: "Resolve | None", *, confirm: "Confirm | None" = None, redo: bool = False
    ) -> UndoResult:
        revert = self.history.redo if redo else self.history.undo
        return report(revert(resolve, confirm=confirm), self.tell, self._emit)

    def compact(self) -> None:
        with self._errand():
            self._conversation.compact()

    def refresh_tools(self) -> None:
        with self._errand():
            self._conversation.refresh_tools()

    def set_permissions(
        self, mode: Mode | None = None, approval_policy: ApprovalPolicy | None = None
    ) -> None:
        settings = self._reload(sandbox_mode=mode, approval_policy=approval_policy)
        narrower = _MODES.index(settings.permissions.mode) < _MODES.index(self.settings.permissions.mode)
        if narrower or self._approvals.revoked():
            self.box.stop_all()  # a running command would keep the rights that it started with
        self._approvals.adopt(settings)
        self._conversation.briefing.approval_policy = self._approvals.policy
        self._record_policy()

    def set_model(self, name: str, effort: str | None = None) -> None:
        settings = self._reload(model=name, model_reasoning_effort=effort)
        old = self._conversation
        client = Client(resolve(settings), settings, cache_key=self.thread_id)
        self._open_conversation(settings, client, old.briefing)
        self._approvals.settings = settings._replace(permissions=self.settings.permissions)
        old.client.close()
        self._record_policy()

    def change_directory(self, path: str) -> None:
        """Moves where commands start. The writable folders stay as they are."""
        cwd = paths.resolve(path, self.settings.cwd)
        if not os.path.isdir(cwd):
            raise PolicyError(f"{cwd} is not a folder.")
        if rule := self.box.permissions.blocks_read(cwd):
            raise PolicyError(f"{cwd} is {rule}. Start the agent there, or with --allow-read.")
        self._approvals.settings = self.settings._replace(cwd=cwd)
        self._conversation.briefing = self._brief()
        self._record_policy()

    def replay(self) -> list[e.Event]:
        return list(filter(None, map(from_json, read_audit(self.settings.home, self.thread_id))))

    def _open_thread(self, given: Settings, resume: str | None) -> Settings:
        settings, workspace = given, given.permissions.workspace
        if resume:
            resume, workspace, *_ = find_thread(given.home, workspace, resume)
        self._thread = Thread(given.home, workspace, resume, stored=not self._ephemeral)
        self._closers.callback(self._thread.close)
        self._audit = Audit(None if self._ephemeral else given.home, self.thread_id, self.redact)
        self._closers.callback(self._audit.close)
        if resume:
            settings = resuming.restore(self._thread, workspace, given)
        self.provider = resolve(settings)
        if (model := resuming.own_model(self._thread, given, self.provider.id)) not in (
            None,
            self.provider.model,
        ):
            self.provider = resolve(settings._replace(model=model))
        for warning in settings.warnings:
            self._warn(warning)
        return settings

    def _open_tools(self, settings: Settings) -> None:
        environment = self._approvals.permissions().environment
        self.redact.learn(
            os.environ.get(name, "") for name in (*environment.provider_keys, *environment.keep)
        )
        self.redact.learn(part for _, value in environment.set for part in passwords(value))
        self.history = History(
            settings.permissions, self.thread_id, limit=settings.undo_max_size, on_unkept=self._unkept
        )
        self.history.managed = True
        kept = None if self._ephemeral else self.history
        self._closers.enter_context(self.history)
        self.box: Sandbox = Sandbox(
            self._approvals.permissions(),
            backend=settings.backend,
            image=settings.container_image,
            history=kept,
            ask_host=self._approvals.ask_host,
            ask_change=self._approvals.ask_change,
            on_host=lambda host, port: self._emit(e.HostReached(host, port)),
            on_denial=self._denied_meanwhile,
            on_notice=lambda text: self._emit(e.Notice(text, "info")),
            redact=self.redact,
        )
        self._closers.enter_context(self.box)
        self.recording = Recording(kept, self.box, self._emit, self._interrupt)
        self.mcp: McpServers | None = None
        if settings.mcp_servers:
            from agent import mcp

            self.mcp = mcp.McpServers(settings, notice=self._warn, redact=self.redact, history=kept)
            self._closers.callback(self.mcp.close)
            self.mcp.start()
        context = Context(
            self.box,
            self._approvals,
            self._emit,
            self._interrupt,
            self._before_change,
            self.recording.outside_sandbox,
        )
        self._toolbox = Toolbox(
            context, self.mcp, keep_plan=lambda p: self._thread.remember(plan=p), redact=self.redact
        )

    def _open_conversation(self, settings: Settings, client: Client, briefing: Briefing) -> None:
        provider = client.provider
        self.redact.learn(provider.secrets)
        self._conversation: Conversation = Conversation(
            self._thread,
            settings,
            client,
            briefing,
            tools=lambda: self._toolbox.definitions(provider, settings.web_search),
            emit=self._emit,
        )
        self.provider = provider

    def _brief(self) -> Briefing:
        return Briefing(self.box, self.settings, self._approvals.policy, self._warn)

    def _reload(self, **changes: Any) -> Settings:
        return resuming.reload(self.settings, **changes)._replace(cwd=self.settings.cwd)

    def _drop_revoked_grants(self) -> None:
        if self._approvals.revoked():
            self.set_permissions()
            self._emit(e.Notice("A grant was revoked, so any running commands were stopped.", "info"))

    def _enforce(self, permissions: Permissions) -> None:
        self.box.update(permissions)
        self._thread.remember(grants=[list(grant) for grant in self._approvals.grants])

    def _record_policy(self) -> None:
        permissions = self.box.permissions
        resuming.remember(self._thread, self.settings)
        if self.mcp:
            self.mcp.follow(permissions.mode, self._approvals.policy)
        self._emit(
            e.PermissionsSet(
                permissions.mode, self._approvals.policy, self.box.enforcement.backend, permissions.writable
            )
        )
        try:
            self._thread.save()
        except StorageError as error:
            self._emit(e.Notice(str(error)))

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Every failure that we expect leaves as Stopped, with the history whole."""
        self._interrupt.clear()
        self._conversation.client.reset()
        if self.mcp:
            self.mcp.reset()
        try:
            with self._interrupt.stopping(self._conversation.client.abort):
                try:
                    yield
                finally:
                    self._thread.close_open_calls()
                    self._thread.save()
        except Aborted:
            raise self._interrupt.reason or Stopped("interrupted", "The turn was interrupted.") from None
        except SandboxError as error:
            raise Stopped("sandbox", str(error)) from None
        except (ModelError, StorageError, ImageError, PolicyError, ToolError) as error:
            raise Stopped("error", str(error)) from None

    @contextmanager
    def _errand(self) -> Iterator[None]:
        try:
            with self._working():
                yield
        except Stopped as stop:
            self._emit(e.Notice(str(stop)))

    def _before_change(self) -> None:
        """Nothing is changed off the record."""
        self._audit.save()
        self.recording.before_change()

    def _unkept(self, text: str) -> bool:
        self._emit(e.Notice(text))
        return True

    def _keep_temp_files(self, answer: str | None) -> None:
        if answer and not self._ephemeral:
            folder = os.path.join(self.settings.home, "files", self.thread_id)
            for path, copy in attachments.keep_temp_files(answer, self.box, folder):
                self._emit(e.Notice(f"{path} is the sandbox's own. Your copy is {copy}", "info"))

    def _note(self, text: str) -> None:
        self._conversation.brief()
        self._thread.append("note", note(text))

    def _take_news(self) -> bool:
        if self._denials:
            self._note("\n".join(self._denials.popleft() for _ in range(len(self._denials))))
        queued = [] if self._interrupt.reason else self.take_queued()
        for text in queued:
            self._thread.append("user", message("user", text))
            self._emit(e.MessageTaken(text))
        return bool(queued)

    def _denied_meanwhile(self, denial: Denial) -> None:
        self._denials.append(describe(denial, self.box.permissions))
        self._emit(e.SandboxDenied(denial))

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._emit(e.Notice(text))

    def _emit(self, event: e.Event) -> None:
        if isinstance(event, e.ApprovalDecided) and event.answer.scope:
            self.redact.learn(os.environ.get(g.target, "") for g in event.question.grants if g.kind == "env")
        self._audit.record(event)
        self._show(event)
