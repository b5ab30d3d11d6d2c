"""One connection to one server. The SDK is asynchronous, so each has a thread and an event loop to itself."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import anyio
from mcp import Client
from mcp.client.oauth import AuthorizationRequiredError
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types import Implementation, ToolListChangedNotification

from agent.items import Json
from agent.mcp import lenient, transports
from agent.mcp.spec import Local, Remote
from sandbox import Denial
from sandbox.common import threads
from sandbox.redaction import Redactor

MAX_TOOLS = 1000
_T = TypeVar("_T")

# With no handler, the SDK's log would put a server's raw words on the terminal.
for _name in ("mcp", "client", "asyncio"):
    logging.getLogger(_name).addHandler(logging.NullHandler())


class Connection:
    def __init__(
        self,
        target: Local | Remote,
        *,
        on_tools: Callable[[list[Json]], None],
        on_denial: Callable[[Denial], None],
        redact: Redactor,
    ) -> None:
        self.ready: Future[None] = Future()
        self.ended: Future[str] = Future()  # with the reason
        self.stderr = bytearray()  # its tail
        self._on_tools, self._redact = on_tools, redact
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._stale = asyncio.Event()
        self._refused_initialize = False
        threads.start("mcp", lambda: self._main(target, on_denial))

    def call(self, tool: str, arguments: Json) -> Future[Json]:
        """Cancelling the future tells the server."""

        async def call() -> Json:
            return _plain(await self._client.call_tool(tool, arguments))

        return self._submit(call())

    def list_again(self) -> Future[None]:
        async def list_again() -> None:
            self._on_tools(await self._list())

        return self._submit(list_again())

    def _submit(self, work: Coroutine[Any, Any, _T]) -> Future[_T]:
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop)
        except RuntimeError:  # it has just ended, and `ended` says why
            work.close()
            return Future()

    def stop(self) -> None:
        with suppress(RuntimeError):  # it has ended already
            self._loop.call_soon_threadsafe(self._stopping.set)

    def _main(self, target: Local | Remote, on_denial: Callable[[Denial], None]) -> None:
        reason = "it was stopped"
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                # Older servers exit or hang if `initialize` does not come first. Only a server that
                # refuses it is started again and asked with the newest protocol's `server/discover`.
                try:
                    self._run(runner, target, on_denial, "legacy")
                except Exception:
                    if not self._refused_initialize:
                        raise
                    self._run(runner, target, on_denial, "auto")
        except Exception as error:
            reason = cause(error)
        finally:
            self.ended.set_result(reason)

    def _run(
        self, runner: asyncio.Runner, target: Local | Remote, on_denial: Callable[[Denial], None], mode: str
    ) -> None:
        with ExitStack() as stack:
            if isinstance(target, Remote):
                transport = transports.http(target, self._redact)
            else:
                pipes = stack.enter_context(transports.sandboxed(target, on_denial, self._redact))
                transport = transports.Stdio(pipes, self.stderr, self._redact.stream()).streams()
            runner.run(self._until_stopped(transport, mode))

    async def _until_stopped(self, transport: Any, mode: str) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._serve, transport, mode)
            await self._stopping.wait()
            tasks.cancel_scope.cancel()

    async def _note_refusal(self, message: Any, call_next: Callable[[Any], Awaitable[Json]]) -> Json:
        try:
            return await call_next(message)
        except MCPError as error:
            self._refused_initialize |= message.method == "initialize" and not is_lost(error)
            raise

    async def _serve(self, transport: Any, mode: str) -> None:
        # No sampling, roots or elicitation: a server can ask nothing of the model or the user.
        client = Client(
            transport,
            mode=mode,
            client_info=Implementation(name="agent", version="1"),
            message_handler=self._on_message,
            middleware=[self._note_refusal, lenient.repair],
            validate_tool_results=False,
            cache=None,
        )
        async with client as self._client, anyio.create_task_group() as tasks:
            tasks.start_soon(self._subscribe)
            self._on_tools(await self._list())
            self.ready.set_result(None)
            while await self._stale.wait():
                self._stale.clear()
                with suppress(MCPError):  # the last list stays
                    self._on_tools(await self._list())
                await anyio.sleep(0.2)  # a server that announces changes without end cannot keep us busy

    async def _on_message(self, message: object) -> None:
        if isinstance(message, ToolListChangedNotification):
            self._stale.set()

    async def _subscribe(self) -> None:
        """The newest protocol tells of changes only when asked to."""
        with suppress(ListenNotSupportedError, SubscriptionLost, MCPError):
            async with self._client.listen(tools_list_changed=True) as changes:
                async for _ in changes:
                    self._stale.set()

    async def _list(self) -> list[Json]:
        if self._client.server_capabilities.tools is None:
            return []
        tools: dict[str, Json] = {}
        cursor: str | None = None
        asked: set[str | None] = set()
        while max(len(asked), len(tools)) <= MAX_TOOLS:
            # None ends the list. "" is a cursor, and if a server means the end by it, the pages repeat.
            if cursor in asked:
                return [tools[name] for name in sorted(tools)]
            asked.add(cursor)
            page = await self._client.list_tools(cursor=cursor)
            tools |= {tool.name: _plain(tool) for tool in page.tools}
            cursor = page.next_cursor
        raise ValueError(f"it lists more than {MAX_TOOLS} tools")


def _plain(model: Any) -> Json:
    return dict(model.model_dump(mode="json", by_alias=True, exclude_none=True))


def cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, AuthorizationRequiredError):
        return f"its sign-in has ended. {transports.SIGN_IN}"
    return str(error) or type(error).__name__


def is_lost(error: BaseException | None) -> bool:
    return isinstance(error, ConnectionClosedError | SessionNotFoundError)
