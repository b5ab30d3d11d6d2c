"""Builds a session's parts and connects them. A new part, or a new tool, is wired in here."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from agent import events as e
from agent.approvals import Approvals
from agent.attachments import Attachments
from agent.config import Settings, checkouts
from agent.context.briefing import Briefing
from agent.interrupt import Interrupt
from agent.model import Client, Provider, resolve
from agent.session import planning
from agent.session.changes import Changes
from agent.session.commands import Commands
from agent.session.core import Session
from agent.session.inbox import Inbox
from agent.session.model import Model
from agent.session.policy import Policy
from agent.session.reporter import Reporter
from agent.session.servers import Servers
from agent.session.subagents import Subagents
from agent.threads import resume as resuming
from agent.threads.audit import Audit
from agent.threads.log import Thread, find_thread
from agent.threads.recording import Recording
from agent.tools.command import mattered
from agent.tools.delegate import Delegate
from agent.tools.seen import Seen
from agent.tools.tool import Context, Tool
from agent.tools.toolbox import Toolbox
from policies import Grant, Permissions
from sandbox import Denial, History, Sandbox
from sandbox.denials import describe
from sandbox.journal.journal import Journal
from sandbox.redaction import Redactor, passwords


class Parent(NamedTuple):
    """What a subagent's parts are tied to."""

    approvals: Approvals
    box: Sandbox
    name: str  # the subagent's


def open_session(
    given: Settings,
    *,
    emit: e.Emit,
    ask: e.Ask | None,
    resume: str | None = None,
    ephemeral: bool = False,
    journal: bool = False,
    functions: Sequence[Callable[..., object]] = (),
) -> Session:
    """Starts a thread, or goes on with the one that `resume` names. With no `ask`, nobody can be asked.

    With `journal`, even an ephemeral thread's changes are recorded, until it is closed.
    """
    workspace = given.permissions.workspace
    if resume:
        resume, workspace, *_ = find_thread(given.home, workspace, resume)
    with ExitStack() as closers:
        thread = closers.enter_context(closing(Thread(given.home, workspace, resume, stored=not ephemeral)))
        redact = Redactor()
        audit = closers.enter_context(closing(Audit(None if ephemeral else given.home, thread.id, redact)))
        reporter = Reporter(emit, audit, redact)
        settings = resuming.restore(thread, workspace, given) if resume else given
        provider = resolve(settings)
        if (model := resuming.own_model(thread, given, provider.id)) not in (None, provider.model):
            provider = resolve(settings._replace(model=model))
        for warning in settings.warnings:
            reporter.warn_once(warning)
        if checkout := checkouts.holding(workspace):
            from agent.worktrees.worktree import Worktree

            closers.enter_context(Worktree.of(checkout, settings).in_use())
            reporter.info(
                f"This is a worktree. `agent apply {checkout.id}` brings its changes to your checkout."
            )
        session = assemble(
            settings,
            provider,
            thread,
            reporter,
            Interrupt(),
            ask,
            closers,
            stored=not ephemeral,
            journal=journal,
            functions=functions,
        )
    reporter.emit(e.ThreadStarted(thread.id))
    session.policy.announce()
    if resume and functions:
        session.model.refresh_tools()
    return session


def assemble(
    settings: Settings,
    provider: Provider,
    thread: Thread,
    reporter: Reporter,
    interrupt: Interrupt,
    ask: e.Ask | None,
    closers: ExitStack,
    *,
    stored: bool,
    journal: bool = False,
    functions: Sequence[Callable[..., object]] = (),
    parent: Parent | None = None,
) -> Session:
    """Adds to `closers` all that it opens, and moves them to the session when it succeeds."""
    emit, inbox = reporter.emit, Inbox()
    # First, so that httpx loads while the launcher's interpreter boots.
    client = Client(provider, settings, cache_key=thread.id)

    def enforce(permissions: Permissions) -> None:
        _learn_secrets(reporter.redact, permissions)
        box.update(permissions)
        thread.remember(grants=[list(grant) for grant in approvals.grants])

    def denied_in_background(denial: Denial) -> None:
        inbox.notes.append(describe(denial, box.permissions))
        emit(e.SandboxDenied(denial, mattered=mattered(denial)))

    def listening(port: int, command: str) -> None:
        if approvals.policy == "on-request" and not parent:
            inbox.unpublished(port)
        emit(e.Listening(port, command))

    def not_kept_for_undo(text: str) -> bool:
        emit(e.Notice(text))
        return True

    def before_change() -> None:
        reporter.audit.save()  # raises if it cannot be written, so that nothing changes off the record
        recording.before_change()

    def open_subagent(given: Settings, reporter: Reporter, interrupt: Interrupt, name: str) -> Session:
        own = Thread(given.home, given.permissions.workspace, stored=False)
        tie = Parent(approvals, box, name)
        with ExitStack() as stack:
            return assemble(
                given, model.provider, own, reporter, interrupt, ask, stack, stored=False, parent=tie
            )

    grants = (Grant(*grant) for grant in thread.state.get("grants", ()))
    approvals: Approvals = Approvals(
        settings, grants, ask=ask, emit=emit, enforce=enforce, enforced=lambda: box.permissions
    )
    if parent:
        approvals.answer_to(parent.approvals, parent.name)
    _learn_secrets(reporter.redact, approvals.permissions())
    scratch = _scratch(settings.permissions, closers) if journal and not stored else None
    history = History(
        settings.permissions._replace(agent_home=scratch) if scratch else settings.permissions,
        thread.id,
        limit=settings.undo_max_size,
        on_unkept=not_kept_for_undo,
    )
    history.permissions = settings.permissions  # only its store lies in `scratch`
    history.managed = True
    closers.enter_context(history)
    kept = history if stored or scratch else None
    box: Sandbox = Sandbox(
        approvals.permissions(),
        backend=settings.backend,
        image=settings.container_image,
        history=kept,
        ask_connection=approvals.ask_connection,
        ask_change=approvals.ask_change,
        on_host=lambda host, port: emit(e.HostReached(host, port)),
        on_listen=lambda port, command: listening(port, command.text),
        on_credential=emit,
        ask_git=approvals.ask_git,
        on_git=emit,
        on_denial=denied_in_background,
        on_notice=reporter.info,
        redact=reporter.redact,
        group_with=parent.box if parent else None,
    )
    closers.enter_context(box)
    recording = Recording(None if scratch and not box.records_changes else kept, box, thread, emit, interrupt)
    policy = Policy(approvals, box, thread, reporter)
    servers = closers.enter_context(closing(Servers(policy, reporter, kept)))
    servers.start()
    context = Context(box, approvals, emit, interrupt, before_change, recording.outside_sandbox, Seen())
    subagents = Subagents(open_subagent, reporter, interrupt)
    toolbox = Toolbox(
        context,
        servers.mcp,
        keep_plan=lambda p: thread.remember(plan=p),
        redact=reporter.redact,
        extra=[] if parent else [Delegate(context, subagents.run), *_function_tools(context, functions)],
    )
    closers.callback(toolbox.close)
    model: Model = Model(
        client,
        thread,
        policy,
        reporter,
        interrupt,
        new_briefing=lambda: Briefing(box, approvals.settings, approvals.policy, reporter.warn_once),
        tools=lambda provider: toolbox.definitions(provider, approvals.settings.web_search),
    )
    closers.callback(model.close)
    toolbox.warm_up()
    subagents.parent = Session(
        policy=policy,
        model=model,
        commands=Commands(box, policy),
        changes=Changes(history, recording, thread, model, reporter, context.seen),
        servers=servers,
        files=Attachments(box, os.path.join(settings.home, "files", thread.id) if stored else None, emit),
        thread=thread,
        toolbox=toolbox,
        inbox=inbox,
        interrupt=interrupt,
        reporter=reporter,
        review_plan=lambda answer: planning.review(answer, policy, approvals),
        closers=closers.pop_all(),
    )
    return subagents.parent


def _scratch(permissions: Permissions, closers: ExitStack) -> str | None:
    try:
        return closers.enter_context(closing(Journal(permissions))).open_scratch()
    except OSError:
        return None  # an ephemeral thread runs even where our home cannot be written


def _function_tools(context: Context, functions: Sequence[Callable[..., object]]) -> list[Tool]:
    if not functions:
        return []
    from agent.tools.functions import FunctionTool  # loads pydantic

    return [FunctionTool(context, function) for function in functions]


def _learn_secrets(redact: Redactor, permissions: Permissions) -> None:
    environment = permissions.environment
    redact.learn(os.environ.get(name, "") for name in (*environment.provider_keys, *environment.keep))
    redact.learn(os.environ.get(credential.env, "") for credential in permissions.network.credentials)
    redact.learn(part for _, value in environment.set for part in passwords(value))
