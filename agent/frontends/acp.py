"""`agent acp`: the Agent Client Protocol on stdin and stdout.

The editor's own file and terminal services are never used, since they act outside the sandbox.
"""

import asyncio
import base64
import os
import signal
import stat
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast
from urllib.parse import unquote, urlsplit

import acp
from acp import schema as s

from agent import config, exits, version
from agent import events as e
from agent.event_json import timestamp
from agent.frontends import acp_updates as updates
from agent.library import Agent
from agent.session import Session
from agent.text import element, printable
from agent.threads.branches import fork
from agent.threads.log import ThreadInfo, list_threads
from agent.tools.tool import new_item_id
from policies import Mode, PolicyError
from policies.paths import agent_home
from sandbox import SandboxError, UndoError, UndoResult

T = TypeVar("T")
INTERNAL_ERROR, INVALID_PARAMS = -32603, -32602
MODES = {
    updates.PLAN: "Read-only until you accept a plan",
    "read-only": "Commands and patches change nothing",
    "workspace-write": "Commands and patches can change the workspace",
    "danger-full-access": "No sandbox",
}
_previewed: dict[str, UndoResult] = {}  # by thread
COMMANDS: dict[str, tuple[str, Callable[[Session], str | None]]] = {
    "undo": ("Put back what the last turn changed", lambda session: _revert(session, redo=False)),
    "redo": ("Undo the last undo", lambda session: _revert(session, redo=True)),
    "compact": ("Summarise the thread to free context", lambda session: session.model.compact()),
}


def _revert(session: Session, *, redo: bool) -> str:
    """What two scans found may be the user's own work, so that is listed first, and done if asked again."""

    def confirm(preview: UndoResult) -> bool:
        return not preview.scanned or _previewed.pop(session.thread_id, None) == preview

    result = session.changes.undo(None, confirm=confirm, redo=redo)
    if result.dry_run:
        _previewed[session.thread_id] = result
    return result.summary + f"\nSend /{'redo' if redo else 'undo'} again to do it." * result.dry_run


def serve(flags: Mapping[str, Any], profile: str | None) -> int:
    if any(stat.S_ISREG(os.fstat(descriptor).st_mode) for descriptor in (0, 1)):
        raise PolicyError(
            "`agent acp` is for an editor to start. Its stdin and stdout must be pipes, not files."
        )
    return asyncio.run(Server(flags, profile).run())


class EditorSession:
    """One session. Its work runs on a thread of its own, and its updates leave in order through one queue."""

    session: Session

    def __init__(self, client: acp.Client) -> None:
        self._client, self._loop = client, asyncio.get_running_loop()
        self._worker = ThreadPoolExecutor(1, "session")
        self._updates = updates.Updates()
        self._outbox: asyncio.Queue[Any] = asyncio.Queue()
        self._sender: asyncio.Task[None] | None = None
        self._cancelled = asyncio.Event()
        self._turn: asyncio.Future[Any] | None = None

    async def work(self, job: Callable[[], T]) -> T:
        try:
            return await self._loop.run_in_executor(self._worker, job)
        except (PolicyError, SandboxError, UndoError) as error:
            raise acp.RequestError(INTERNAL_ERROR, printable(str(error))) from None

    async def open(self, load: Callable[[], config.Settings], resume: str | None) -> None:
        agent = await self.work(lambda: Agent(load(), on_event=self._emit, approve=self._ask, resume=resume))
        self.session = agent.session
        started_in = self.session.settings.sandbox_mode
        # An editor's menu can turn the sandbox off only if the user's own configuration has it off.
        self.modes = [mode for mode in MODES if mode != "danger-full-access" or mode == started_in]
        commands = [s.AvailableCommand(name=name, description=about) for name, (about, _) in COMMANDS.items()]
        commands += [  # `/name` goes to the model as any message does
            s.AvailableCommand(name=printable(skill.name), description=printable(skill.description))
            for skill in self.session.model.skills
            if skill.name not in COMMANDS
        ]
        self.send(
            s.AvailableCommandsUpdate(session_update="available_commands_update", available_commands=commands)
        )

    def mode_state(self) -> s.SessionModeState:
        modes = [s.SessionMode(id=mode, name=mode, description=MODES[mode]) for mode in self.modes]
        current = updates.PLAN if self.session.policy.planning else self.session.settings.sandbox_mode
        return s.SessionModeState(current_mode_id=current, available_modes=modes)

    def set_mode(self, mode: str) -> None:
        if mode == updates.PLAN:
            self.session.policy.set_planning(True)
        else:
            self.session.policy.set(cast(Mode, mode))

    def send(self, update: Any) -> None:
        self._outbox.put_nowait(update)

    def show(self, event: e.Event) -> None:
        for update in self._updates.of(event):
            self.send(update)

    def start_sending(self) -> None:
        self._sender = self._sender or self._loop.create_task(self._send_all())

    async def flush(self) -> None:
        self.start_sending()
        await self._outbox.join()

    async def _send_all(self) -> None:
        while True:
            update = await self._outbox.get()
            try:
                await self._client.session_update(session_id=self.session.thread_id, update=update)
            except OSError:
                pass  # the editor is gone, and the connection's end closes the session
            finally:
                self._outbox.task_done()

    def _emit(self, event: e.Event) -> None:
        self._loop.call_soon_threadsafe(self.show, event)

    def _ask(self, question: e.Question) -> e.Answer:
        return asyncio.run_coroutine_threadsafe(self._request_permission(question), self._loop).result()

    async def _request_permission(self, question: e.Question) -> e.Answer:
        """Anything but a chosen option refuses: a cancel, an error, a closed connection."""
        if self._cancelled.is_set():
            return e.Answer(None)
        call_id = question.item_id or new_item_id()
        call, options = updates.permission(question, call_id)
        self.send(self._updates.call(call_id, "pending", title=call.title, kind=call.kind))
        await self.flush()
        request = asyncio.ensure_future(
            self._client.request_permission(
                session_id=self.session.thread_id, tool_call=call, options=options
            )
        )
        cancelled = asyncio.ensure_future(self._cancelled.wait())
        await asyncio.wait((request, cancelled), return_when=asyncio.FIRST_COMPLETED)
        chosen = None
        if (
            request.done()
            and not request.cancelled()
            and not request.exception()
            and not self._cancelled.is_set()
        ):
            chosen = getattr(request.result().outcome, "option_id", None)
        request.cancel()
        cancelled.cancel()
        scope = next((scope for scope in question.scopes if scope == chosen), None)
        if not question.item_id:
            self.send(self._updates.call(call_id, "completed" if scope else "failed"))
        return e.Answer(scope)

    async def prompt(self, blocks: Sequence[Any]) -> s.PromptResponse:
        if self._turn:
            raise acp.RequestError(INVALID_PARAMS, "A turn is running. Wait for it, or cancel it.")
        self._cancelled.clear()
        self.start_sending()
        self._turn = asyncio.ensure_future(self.work(lambda: self._run(blocks)))
        try:
            ending = await asyncio.shield(self._turn)
        finally:
            self._turn = None
        await self.flush()
        if self._cancelled.is_set():
            self._cancelled.clear()
            return s.PromptResponse(stop_reason="cancelled")
        if isinstance(ending, e.TurnFailed) and ending.cause != "limit":
            raise acp.RequestError(INTERNAL_ERROR, printable(ending.message))
        return s.PromptResponse(stop_reason="max_tokens" if isinstance(ending, e.TurnFailed) else "end_turn")

    def _run(self, blocks: Sequence[Any]) -> e.TurnCompleted | e.TurnFailed | None:
        message = "\n".join(filter(None, map(_as_text, blocks)))
        if message.startswith("/") and (command := COMMANDS.get(message[1:].strip())):
            if summary := command[1](self.session):
                self._emit(e.Notice(summary, "info"))
            return None
        try:
            pictures = [base64.b64decode(b.data) for b in blocks if isinstance(b, s.ImageContentBlock)]
        except ValueError:
            raise acp.RequestError(INVALID_PARAMS, "An image's data must be base64.") from None
        links = (urlsplit(block.uri) for block in blocks if isinstance(block, s.ResourceContentBlock))
        self.session.policy.attach([unquote(link.path) for link in links if link.scheme == "file"])
        if not pictures:
            return self.session.run_turn(message)
        with tempfile.TemporaryDirectory() as folder:
            paths = [os.path.join(folder, str(number)) for number in range(len(pictures))]
            for path, picture in zip(paths, pictures, strict=True):
                with open(path, "wb") as file:
                    file.write(picture)
            return self.session.run_turn(message, paths)

    async def cancel(self) -> None:
        if turn := self._turn:
            self._cancelled.set()
            while not turn.done():  # a turn that is only starting forgets an interrupt
                await asyncio.to_thread(self.session.interrupt)
                await asyncio.wait([turn], timeout=0.05)

    async def close(self) -> None:
        await self.cancel()
        self._cancelled.set()
        await self.work(self.session.close)
        self._worker.shutdown()
        if self._sender:
            self._sender.cancel()


def _as_text(block: Any) -> str:
    """A link is only named: the model reads the file through the sandbox."""
    match block:
        case s.TextContentBlock():
            return block.text
        case s.ResourceContentBlock():
            return block.uri
        case s.EmbeddedResourceContentBlock(resource=s.TextResourceContents() as resource):
            return element("attachment", f"{resource.uri}\n{resource.text}")
        case s.EmbeddedResourceContentBlock():
            return block.resource.uri
    return ""


def _stored(cwd: str, session_id: str) -> ThreadInfo:
    for thread in list_threads(agent_home(), os.path.realpath(cwd)):
        if thread.id == session_id:
            return thread
    raise acp.RequestError.session_not_found(session_id)


def _server_table(server: Any) -> dict[str, Any]:
    if isinstance(server, s.McpServerStdio):
        return {"command": server.command, "args": server.args, "env": {v.name: v.value for v in server.env}}
    if isinstance(server, s.HttpMcpServer):
        return {"url": server.url, "http_headers": {header.name: header.value for header in server.headers}}
    raise acp.RequestError(INVALID_PARAMS, f"MCP server {server.name} must use stdio or HTTP.")


class Server:
    def __init__(self, flags: Mapping[str, Any], profile: str | None) -> None:
        self._flags, self._profile = flags, profile
        self._open: dict[str, EditorSession] = {}
        self._code: int = exits.DONE

    async def run(self) -> int:
        serving = asyncio.ensure_future(acp.run_agent(cast(acp.Agent, self), use_unstable_protocol=True))

        def stop(number: int) -> None:
            self._code = exits.SIGNALLED + number
            serving.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        await asyncio.wait([serving])
        await asyncio.gather(*(opened.close() for opened in self._open.values()))
        if not serving.cancelled():
            serving.result()
        return self._code

    def on_connect(self, conn: acp.Client) -> None:
        self._client = conn

    async def initialize(self, **_: Any) -> s.InitializeResponse:
        info = s.Implementation(name="agent", version=version())
        capabilities = s.AgentCapabilities(
            load_session=True,
            prompt_capabilities=s.PromptCapabilities(image=True, embedded_context=True),
            mcp_capabilities=s.McpCapabilities(http=True),
            session_capabilities=s.SessionCapabilities(
                list=s.SessionListCapabilities(),
                close=s.SessionCloseCapabilities(),
                fork=s.SessionForkCapabilities(),
            ),
        )
        return s.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION, agent_capabilities=capabilities, agent_info=info
        )

    async def _start(self, cwd: str, servers: Sequence[Any] | None, resume: str | None) -> EditorSession:
        if not os.path.isabs(cwd):
            raise acp.RequestError(INVALID_PARAMS, "cwd must be an absolute path.")
        tables = {server.name: _server_table(server) for server in servers or ()}
        flags = {**self._flags, "mcp_servers": tables} if tables else self._flags
        opened = EditorSession(self._client)
        await opened.open(
            lambda: config.load(flags, cwd=cwd, profile=self._profile, command="interactive"), resume
        )
        self._open[opened.session.thread_id] = opened
        return opened

    def _find(self, session_id: str) -> EditorSession:
        if session_id not in self._open:
            raise acp.RequestError.session_not_found(session_id)
        return self._open[session_id]

    async def new_session(
        self, cwd: str, mcp_servers: Sequence[Any] | None = None, **_: Any
    ) -> s.NewSessionResponse:
        opened = await self._start(cwd, mcp_servers, None)
        # An editor drops updates for a session whose id it has not been given yet.
        asyncio.get_running_loop().call_later(0.05, opened.start_sending)
        return s.NewSessionResponse(session_id=opened.session.thread_id, modes=opened.mode_state())

    async def load_session(
        self, cwd: str, session_id: str, mcp_servers: Sequence[Any] | None = None, **_: Any
    ) -> s.LoadSessionResponse:
        _stored(cwd, session_id)
        opened = self._open.get(session_id) or await self._start(cwd, mcp_servers, session_id)
        for event in await opened.work(opened.session.replay):
            if isinstance(event, e.TurnStarted):
                said = updates.text(printable(event.prompt))
                opened.send(s.UserMessageChunk(session_update="user_message_chunk", content=said))
            opened.show(event)
        await opened.flush()
        return s.LoadSessionResponse(modes=opened.mode_state())

    async def fork_session(
        self, cwd: str, session_id: str, mcp_servers: Sequence[Any] | None = None, **_: Any
    ) -> s.ForkSessionResponse:
        thread_id = await asyncio.to_thread(fork, agent_home(), _stored(cwd, session_id))
        opened = await self._start(cwd, mcp_servers, thread_id)
        return s.ForkSessionResponse(session_id=thread_id, modes=opened.mode_state())

    async def list_sessions(self, cwd: str | None = None, **_: Any) -> s.ListSessionsResponse:
        sessions = [
            s.SessionInfo(
                session_id=t.id, cwd=t.workspace, title=printable(t.title), updated_at=timestamp(t.updated)
            )
            for t in list_threads(agent_home(), cwd and os.path.realpath(cwd))
            if t.workspace
        ]
        return s.ListSessionsResponse(sessions=sessions)

    async def set_session_mode(self, session_id: str, mode_id: str, **_: Any) -> s.SetSessionModeResponse:
        opened = self._find(session_id)
        if mode_id not in opened.modes:
            raise acp.RequestError(INVALID_PARAMS, f"The mode must be one of: {', '.join(opened.modes)}.")
        await opened.work(lambda: opened.set_mode(mode_id))
        return s.SetSessionModeResponse()

    async def prompt(self, session_id: str, prompt: Sequence[Any], **_: Any) -> s.PromptResponse:
        return await self._find(session_id).prompt(prompt)

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session_id in self._open:
            await self._open[session_id].cancel()

    async def close_session(self, session_id: str, **_: Any) -> s.CloseSessionResponse:
        opened = self._find(session_id)
        del self._open[session_id]
        await opened.close()
        return s.CloseSessionResponse()
