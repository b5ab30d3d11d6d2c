"""The configured servers. One that hangs, crashes or floods costs one call, and starts again at the next."""

import importlib
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from agent.items import Json, clip
from agent.mcp import spec, tools
from agent.mcp.known import KnownTools
from agent.mcp.tools import McpResult, McpTool
from policies import PolicyError
from policies.paths import depth
from sandbox import Denial, History
from sandbox.common import threads
from sandbox.common.log import log
from sandbox.journal.scan import HEAD_START
from sandbox.redaction import Redactor
from sandbox.values import CredentialUse

if TYPE_CHECKING:
    from agent.config import Settings
    from agent.mcp.sdk_client import Connection

STARTUP_TIMEOUT = 30.0  # seconds; npx may download the server first
TOOL_TIMEOUT = 60.0
STOP_TIMEOUT = 6.0
LIST_TIMEOUT = 5.0
MAX_FAILURE = 1200  # characters of a server's words


class McpStatus(NamedTuple):
    name: str
    state: Literal["starting", "running", "stopped", "disabled"]
    tools: tuple[str, ...]
    detail: str  # why it stopped


class _Failure(Exception):
    pass


class _Server:
    def __init__(
        self,
        name: str,
        table: spec.Table,
        settings: "Settings",
        notice: Callable[[str], None],
        redact: Redactor,
    ) -> None:
        self.name, self.table = name, table
        self.listed: list[Json] = []
        self.target: spec.Local | spec.Remote | None = None
        self.connection: Connection | None = None
        self.history: History | None = None
        self.on_credential: Callable[[CredentialUse], None] | None = None
        self.known = KnownTools(table, settings)
        self.failure = ""
        self.lock = threading.Lock()  # parallel calls share one restart
        self._settings, self._notice, self._redact = settings, notice, redact
        self._deadline = 0.0
        self._denials: set[Denial] = set()

    def running(self) -> bool:
        return self.connection is not None and not self.connection.ended.done()

    def resolve(self) -> spec.Local | spec.Remote:
        """Works out what the server is given. Raises PolicyError."""
        if not (target := self.target):
            target = spec.target(self.table, self._settings)
            if isinstance(target, spec.Local):
                shares = depth(self._settings.permissions.workspace, target.permissions.writable)
                history = self.history if shares else None
                target = target._replace(history=history, on_credential=self.on_credential)
            self.target = target
        return target

    def launch(self) -> None:
        from agent.mcp.sdk_client import Connection

        log(f"mcp {self.name}: starting")
        self.connection = Connection(
            self.resolve(), on_tools=self._keep, on_denial=self._denied, redact=self._redact
        )
        self._deadline = time.monotonic() + self.table.get("startup_timeout_sec", STARTUP_TIMEOUT)

    def await_ready(self, aborted: Future[None]) -> "Connection":
        connection = self.connection
        assert connection
        late = "it did not start in time (startup_timeout_sec)"
        self._await(connection, connection.ready, aborted, self._deadline - time.monotonic(), late)
        return connection

    def call(self, tool: str, arguments: Json, aborted: Future[None]) -> Json:
        from agent.mcp.sdk_client import cause, is_lost

        with self.lock:
            if not self.running():
                self.launch()
            connection = self.await_ready(aborted)
        if aborted.done():
            raise _Failure("the user interrupted the call")
        log(f"mcp {self.name}: calling {tool}")
        reply, timeout = connection.call(tool, arguments), self.table.get("tool_timeout_sec", TOOL_TIMEOUT)
        try:
            self._await(connection, reply, aborted, timeout, f"no answer in {timeout:g} s (tool_timeout_sec)")
        finally:
            reply.cancel()
        if reply.cancelled() or is_lost(reply.exception()):
            wait([connection.ended], 1)  # it knows the cause, if it is ending by itself
            raise self._stop(connection, "the connection was lost")
        if error := reply.exception():
            raise _Failure(clip(self._redact(cause(error)), MAX_FAILURE))
        return reply.result()

    def _await(
        self, connection: "Connection", work: Future[Any], aborted: Future[None], timeout: float, late: str
    ) -> None:
        waited: list[Future[Any]] = [work, connection.ended, aborted]
        wait(waited, max(timeout, 0), FIRST_COMPLETED)
        if not work.done():
            raise (
                _Failure("the user interrupted the call") if aborted.done() else self._stop(connection, late)
            )

    def _stop(self, connection: "Connection", reason: str) -> _Failure:
        reason = connection.ended.result() if connection.ended.done() else reason
        log(f"mcp {self.name}: stopped: {clip(self._redact(reason), MAX_FAILURE)}")
        connection.stop()
        wait([connection.ended], STOP_TIMEOUT)
        if said := connection.stderr.decode(errors="replace").strip():
            reason += f". The end of its stderr:\n{said}"
        self.failure = clip(self._redact(reason), MAX_FAILURE)
        return _Failure(self.failure)

    def _keep(self, listed: list[Json]) -> None:
        wanted, unwanted = self.table.get("enabled_tools"), self.table.get("disabled_tools", ())
        kept = []
        for tool in listed:
            if tool["name"] in unwanted or (wanted is not None and tool["name"] not in wanted):
                continue
            if len(json.dumps(tool["inputSchema"])) <= tools.MAX_SCHEMA:
                kept.append(tools.redacted(tool, self._redact) | {"name": tool["name"]})
            elif not self.listed:
                self._notice(
                    f"MCP server {self.name}: {tool['name']:.100} is left out: its schema is too large."
                )
        log(f"mcp {self.name}: lists {len(listed)} tools, of which {len(kept)} are kept")
        self.listed = kept
        self.known.save(kept)

    def _denied(self, denial: Denial) -> None:
        if denial not in self._denials and len(self._denials) < 20:
            self._denials.add(denial)
            what = f"{denial.kind} {denial.target} ({denial.rule})"
            self._notice(
                f"MCP server {self.name} was denied: {what}. Its grants are in [mcp_servers.{self.name}]."
            )


class McpServers:
    def __init__(
        self,
        settings: "Settings",
        *,
        notice: Callable[[str], None],
        redact: Redactor | None = None,
        history: History | None = None,
        on_credential: Callable[[CredentialUse], None] | None = None,
    ) -> None:
        self._redact = redact = redact or Redactor()
        tables = sorted(settings.mcp_servers.items())
        self._servers = {name: _Server(name, table, settings, notice, redact) for name, table in tables}
        for server in self._servers.values():
            server.history, server.on_credential = history, on_credential
        self._notice = notice
        self._aborted: Future[None] = Future()
        self._closed: Future[None] = Future()
        self._lock = threading.Lock()
        self._tools: list[McpTool] = []
        self._tools_from: list[list[Json]] | None = None
        redact.learn(secret for _, table in tables for secret in spec.secrets(table))
        self.follow(settings.permissions.mode, settings.approval_policy)

    def follow(self, mode: str, approval_policy: str) -> None:
        """Takes the thread's sandbox mode and approval policy, which decide what needs approval."""
        self._mode, self._approval_policy, self._tools_from = mode, approval_policy, None

    def start(self, *, wait_for_known: bool = True) -> None:
        """Starts all side by side. One that fails is reported and left out, unless it is `required`.

        Without `wait_for_known`, one that has listed its tools before starts in the background.
        """
        now: list[_Server] = []
        later: list[_Server] = []
        for server in self._servers.values():
            if not server.table.get("enabled", True):
                continue
            try:
                server.resolve()
            except PolicyError as error:
                self._left_out(server, error)
                continue
            known = None if wait_for_known or server.table.get("required") else server.known.load()
            server.listed = known or []
            (later if known else now).append(server)
        if later:
            threads.start("start MCP servers", lambda: self._start_later(later))
        self._launch(now)

    def _start_later(self, servers: list[_Server]) -> None:
        if wait([self._closed], HEAD_START).done:  # loading the SDK would slow the first request
            return
        importlib.import_module("agent.mcp.sdk_client")  # with no lock held, so that `close` need not wait
        offered = [server.listed for server in servers]
        self._launch(servers)
        for server, before in zip(servers, offered, strict=True):
            if server.listed != before:
                self._notice(f"MCP server {server.name} has other tools now. `/mcp refresh` offers them.")

    def _launch(self, servers: list[_Server]) -> None:
        for server in servers:
            with server.lock:
                if self._closed.done():
                    return
                if not server.connection:  # a call may have come first
                    server.launch()
        for server in servers:
            try:
                server.await_ready(self._closed)
            except _Failure as error:
                if not self._closed.done():
                    self._left_out(server, error)

    def _left_out(self, server: _Server, error: Exception) -> None:
        server.failure = str(error)
        server.known.save(None)
        message = f"MCP server {server.name} did not start: {error}"
        if isinstance(server.target, spec.Local):
            message += f"\nIt ran in {server.target.cwd}, with the grants in [mcp_servers.{server.name}]."
        if server.table.get("required"):
            raise PolicyError(message)
        self._notice(message)

    def list_again(self) -> None:
        """Asks each running server for its tools, since not all announce a change."""
        connections = [s.connection for s in self._servers.values() if s.connection and s.running()]
        wait([connection.list_again() for connection in connections], LIST_TIMEOUT)

    def tools(self) -> list[McpTool]:
        if (lists := [server.listed for server in self._servers.values()]) != self._tools_from:
            pairs = [
                (s, tool) for s, listed in zip(self._servers.values(), lists, strict=True) for tool in listed
            ]
            names = tools.names([(server.name, tool["name"]) for server, tool in pairs])
            found = (self._tool(name, *pair) for name, pair in zip(names, pairs, strict=True))
            self._tools, self._tools_from = sorted(found, key=lambda tool: tool.name), lists
        return self._tools

    def _tool(self, name: str, server: _Server, listed: Json) -> McpTool:
        read_only = listed.get("annotations", {}).get("readOnlyHint") is True
        target = server.target
        confined = isinstance(target, spec.Local) and not target.reaches_out
        writes = isinstance(target, spec.Local) and bool(target.permissions.writable)
        wary = self._mode == "read-only" or self._approval_policy == "untrusted"
        asks = {
            "auto": not read_only and (not confined or (writes and wary)),
            "writes": not read_only,
            "prompt": True,
            "approve": False,
        }[server.table.get("default_tools_approval_mode", "auto")]
        return McpTool(name, server.name, listed["name"], tools.definition(name, listed), asks, read_only)

    def call(self, tool: McpTool, arguments: Json) -> McpResult:
        """Never repeats a call: one that failed may still have had its effect."""
        try:
            reply = self._servers[tool.server].call(tool.tool, arguments, self._aborted)
        except _Failure as failure:
            return McpResult(f"Error: MCP server {tool.server}: {failure}", True)
        return tools.result(reply, self._redact)

    def status(self) -> list[McpStatus]:
        found = []
        for name, server in self._servers.items():
            offered = tuple(tool["name"] for tool in server.listed)
            if not server.table.get("enabled", True):
                found.append(McpStatus(name, "disabled", (), ""))
            elif server.running():
                found.append(McpStatus(name, "running", offered, ""))
            elif not (server.connection or server.failure):
                found.append(McpStatus(name, "starting", offered, ""))
            else:
                found.append(McpStatus(name, "stopped", offered, server.failure))
        return found

    def abort(self) -> None:
        """Calls in flight return at once, and so does each later one until `reset`."""
        with self._lock:
            if not self._aborted.done():
                self._aborted.set_result(None)

    def reset(self) -> None:
        with self._lock:
            if self._aborted.done():
                self._aborted = Future()

    def close(self) -> None:
        self.abort()
        with self._lock:
            if not self._closed.done():
                self._closed.set_result(None)
        connections: list[Connection] = []
        for server in self._servers.values():
            with server.lock:  # one may be in the middle of its launch
                connections += filter(None, [server.connection])
        for connection in connections:
            connection.stop()
        wait([connection.ended for connection in connections], STOP_TIMEOUT)
