"""The registry of tools. It turns each of the model's calls into exactly one output."""

import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from agent.approvals import Refused
from agent.events import CommandExecution
from agent.interrupt import Stopped
from agent.items import Json, Output, output_for
from agent.model import Provider
from agent.patch import in_script
from agent.patch.envelope import PatchError
from agent.tools import pipeline
from agent.tools.apply_patch import ApplyPatch
from agent.tools.edit_file import EditFile, WriteFile
from agent.tools.hooks import run_hooks
from agent.tools.mcp_call import McpCall
from agent.tools.repeats import Repeats
from agent.tools.shell import Shell, judge
from agent.tools.tool import Context, Tool, ToolError, new_item_id
from agent.tools.update_plan import UpdatePlan
from agent.tools.view_image import ViewImage
from agent.tools.write_stdin import WriteStdin
from policies import PolicyError
from sandbox.common import threads
from sandbox.journal.scan import HEAD_START

if TYPE_CHECKING:
    from agent.mcp import McpServers

MAX_OUTPUT_BYTES = 40_000
MAX_PARALLEL_CALLS = 8
MAX_HOOK_REFUSALS = 5  # of one turn's end
_CALL_ERRORS = (ToolError, PatchError, PolicyError)  # the model is told, and the turn goes on


class Toolbox:
    def __init__(
        self,
        context: Context,
        servers: "McpServers | None",
        *,
        keep_plan: Callable[[list[Json]], None],
        redact: Callable[[str], str],
        extra: Sequence[Tool] = (),
    ) -> None:
        self._shell = Shell(context, MAX_OUTPUT_BYTES)
        self._context = context
        self._servers = servers
        self._redact = redact
        self._repeats = Repeats()
        tools = (
            self._shell,
            WriteStdin(context, self._shell),
            ApplyPatch(context),
            EditFile(context),
            WriteFile(context),
            UpdatePlan(context.emit, keep_plan),
            ViewImage(context),
            *extra,
        )
        self._tools: dict[str, Tool] = {}
        for tool in tools:
            if self._tools.setdefault(name := tool.definition["name"], tool) is not tool:
                raise ValueError(f"Two tools are named {name!r}. Rename yours.")

    def definitions(self, provider: Provider, web_search: str) -> list[Json]:
        offered = list(filter(None, (tool.offer(provider) for tool in self._tools.values())))
        if provider.dialect.web_search and web_search != "disabled":
            offered.append({"type": "web_search", "external_web_access": web_search == "live"})
        return offered + [tool.definition for tool in self._mcp_tools().values()]

    def run_for_user(self, script: str) -> str:
        """A command that the user typed: sandboxed, and never questioned."""
        self._context.before_change()
        item = CommandExecution(new_item_id(), script, self._context.cwd)
        return self._shell.execute(item, {"command": script})[1]

    def close(self) -> None:
        self._shell.close()

    def warm_up(self) -> None:
        """Loads the parser while the model thinks, so that the first command need not wait for it."""

        def load() -> None:
            time.sleep(HEAD_START)
            judge(self._context, "true && true", self._context.cwd)

        threads.start("load the shell parser", load)

    def fit(self, context_window: int) -> None:
        """No one output may fill more than about a fifth of the window."""
        self._shell.output_limit = min(MAX_OUTPUT_BYTES, context_window * 2 // 3)

    def answer(self, calls: list[Json]) -> Iterator[Json]:
        """Outputs in the order of `calls`. Neighbours that allow it run side by side."""
        self._context.seen.sent()
        if len(calls) == 1:
            yield self._run(calls[0])
            return
        from concurrent.futures import ThreadPoolExecutor

        for parallel, group in groupby(calls, key=self._parallel):
            with ThreadPoolExecutor(MAX_PARALLEL_CALLS) as pool:
                yield from (pool.map if parallel else map)(self._run, group)

    def end_turn(self, answer: str, refusals: int) -> str | None:
        """Why the turn must go on, if a `turn_end` hook refuses to let it end."""
        nothing_to_check = self._context.box.permissions.mode == "read-only"
        if nothing_to_check or not (objection := run_hooks(self._context, "turn_end", {"answer": answer})):
            self._repeats = Repeats()
            return None
        if objection.failed:
            raise Stopped("error", objection.text)
        if refusals + 1 == MAX_HOOK_REFUSALS:
            raise Stopped("limit", f"A turn_end hook refused {MAX_HOOK_REFUSALS} answers.")
        return self._redact(objection.text)

    def _parallel(self, call: Json) -> bool:
        try:
            return all(tool.parallel(arguments) for tool, arguments in self._parse(call))
        except _CALL_ERRORS:
            return False

    def _run(self, call: Json) -> Json:
        self._context.interrupt.check()
        outputs: list[Output] = []
        try:
            for tool, arguments in self._parse(call):
                outputs.append(pipeline.run(self._context, tool, arguments))
        except Refused as refusal:
            outputs.append(str(refusal))
        except _CALL_ERRORS as error:
            outputs.append(f"Error: {error}")
        if isinstance(parts := outputs[0], list):
            return output_for(
                call, [p | {"text": self._redact(p["text"])} if "text" in p else p for p in parts]
            )
        text = self._redact("\n".join(map(str, outputs)))
        return output_for(call, text + self._repeats.remark(call, text))

    def _parse(self, call: Json) -> list[tuple[Tool, Json]]:
        """One step, or several for a command that starts with patches. The first that fails is the last."""
        tool = self._find(str(call.get("name")))
        arguments = tool.check(_arguments(call))
        if tool is not self._shell:
            return [(tool, arguments)]
        if not (found := in_script.split(arguments["command"], arguments.get("workdir") or ".")):
            return [(tool, arguments)]
        steps = [(self._tools["apply_patch"], {"input": text, "workdir": at}) for text, at in found.patches]
        if found.rest:
            steps.append((tool, arguments | {"command": found.rest, "workdir": found.folder}))
        return steps

    def _find(self, name: str) -> Tool:
        # Some servers leave parts of the chat template in the name: `functions.shell<|channel|>commentary`.
        name = re.split(r"[<\s]", name.strip())[0].removeprefix("functions.")
        name = "apply_patch" if name in in_script.NAMES else name
        if tool := self._tools.get(name) or self._mcp_tools().get(name):
            return tool
        if name.startswith("mcp__"):
            raise ToolError(f"No running MCP server offers {name:.200} now.")
        raise ToolError(f"There is no tool {name!r:.200}. Use one of {', '.join(self._tools)}.")

    def _mcp_tools(self) -> dict[str, Tool]:
        servers = self._servers
        return {t.name: McpCall(self._context, servers, t) for t in servers.tools()} if servers else {}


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
