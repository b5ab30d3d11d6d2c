"""Declares the tools, and turns each call into exactly one output."""

import json
import threading
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from agent.approvals import Refused
from agent.context.items import Json, Output, output_for
from agent.model import Provider
from agent.tools import image, patch, plan, shell
from agent.tools.mcp import Mcp
from agent.tools.tool import Context, Tool, ToolError, conform
from policies import PolicyError
from sandbox.journal.scan import HEAD_START

if TYPE_CHECKING:
    from agent.mcp import McpServers

MAX_OUTPUT_BYTES = 40_000
MAX_PARALLEL_CALLS = 8


def definitions(provider: Provider, web_search: str, servers: "McpServers | None") -> list[Json]:
    dialect = provider.dialect
    tools = [shell.SHELL, shell.WRITE_STDIN, patch.FREEFORM if dialect.freeform_patch else patch.DEFINITION]
    tools.append(plan.DEFINITION)
    if dialect.images:
        tools.append(image.DEFINITION)
    if dialect.web_search and web_search != "disabled":
        tools.append({"type": "web_search", "external_web_access": web_search == "live"})
    return tools + [tool.definition for tool in (servers.tools() if servers else ())]


class Toolbox:
    def __init__(
        self,
        context: Context,
        servers: "McpServers | None",
        *,
        keep_plan: Callable[[list[Json]], None],
        redact: Callable[[str], str],
    ) -> None:
        self.shell = shell.Shell(context, MAX_OUTPUT_BYTES)
        self._context = context
        self._servers = servers
        self._redact = redact
        own: list[tuple[Json, Tool]] = [
            (shell.SHELL, self.shell),
            (shell.WRITE_STDIN, shell.WriteStdin(context, self.shell)),
            (patch.DEFINITION, patch.ApplyPatch(context)),
            (plan.DEFINITION, plan.Plan(context.emit, keep_plan)),
            (image.DEFINITION, image.ViewImage(context)),
        ]
        self._own = {definition["name"]: (definition["parameters"], tool) for definition, tool in own}

    def warm_up(self) -> None:
        """Loads the parser while the model thinks, so that the first command need not wait for it."""
        timer = threading.Timer(HEAD_START, shell.judge, (self._context, "true && true", self._context.cwd))
        timer.daemon = True
        timer.start()

    def fit(self, context_window: int) -> None:
        """No one output may fill more than about a fifth of the window."""
        self.shell.output_limit = min(MAX_OUTPUT_BYTES, context_window * 2 // 3)

    def answer(self, calls: list[Json]) -> Iterator[Json]:
        """Outputs in the order of `calls`. Neighbours that only read run at once."""
        if len(calls) == 1:
            yield self._run(calls[0])
            return
        from concurrent.futures import ThreadPoolExecutor

        for read_only, group in groupby(calls, key=self._read_only):
            with ThreadPoolExecutor(MAX_PARALLEL_CALLS) as pool:
                yield from (pool.map if read_only else map)(self._run, group)

    def _read_only(self, call: Json) -> bool:
        try:
            tool, arguments = self._parse(call)
            return tool.read_only(arguments)
        except (ToolError, PolicyError):
            return False

    def _run(self, call: Json) -> Json:
        self._context.interrupt.check()
        output: Output
        try:
            tool, arguments = self._parse(call)
            output = tool.run(arguments)
        except Refused as refusal:
            output = str(refusal)
        except (ToolError, PolicyError) as error:
            output = f"Error: {error}"
        if isinstance(output, str):
            return output_for(call, self._redact(output))
        return output_for(call, [p | {"text": self._redact(p["text"])} if "text" in p else p for p in output])

    def _parse(self, call: Json) -> tuple[Tool, Json]:
        name, arguments = str(call.get("name")), _arguments(call)
        if name in self._own:
            schema, tool = self._own[name]
            arguments = conform(arguments, schema, name)
            if tool is self.shell and (as_patch := patch.sent_as_command(arguments)):
                return self._own["apply_patch"][1], as_patch
            return tool, arguments
        for offered in self._servers.tools() if self._servers else ():
            if self._servers and offered.name == name:
                return Mcp(self._context, self._servers, offered), arguments
        if name.startswith("mcp__"):
            raise ToolError(f"No running MCP server offers {name:.200} now.")
        raise ToolError(f"There is no tool {name!r:.200}. Use one of {', '.join(self._own)}.")


def _arguments(call: Json) -> Json:
    if call["type"] == "custom_tool_call":
        return {"input": call.get("input")}
    try:
        arguments = json.loads(call.get("arguments") or "{}", strict=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise ToolError(f"The arguments are not valid JSON ({error}). Send the call again.") from None
    if not isinstance(arguments, dict):
        raise ToolError("The arguments must be one JSON object. Send the call again.")
    return arguments
