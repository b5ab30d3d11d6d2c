"""A tool of an MCP server, behind approvals."""

import json
from typing import TYPE_CHECKING

from agent.events import ItemCompleted, ItemStarted, McpToolCall, Question
from agent.items import Json, Output, clip, text_of
from agent.tools.tool import Action, Approval, Context, Tool, new_item_id
from policies.commands.decision import decide_tool

if TYPE_CHECKING:
    from agent.mcp import McpServers, McpTool

_SHOWN_CHARACTERS = 8000


class McpCall(Tool):
    def __init__(self, context: Context, servers: "McpServers", tool: "McpTool") -> None:
        self.definition = tool.definition
        self._context = context
        self._servers = servers
        self._tool = tool

    def check(self, arguments: Json) -> Json:
        return arguments  # the server checks them

    def parallel(self, arguments: Json) -> bool:
        return self._tool.read_only and not self._tool.needs_approval

    def prepare(self, arguments: Json) -> Action:
        context, tool = self._context, self._tool
        item = McpToolCall(new_item_id(), tool.server, tool.tool, arguments)
        subject = f"{tool.name} {json.dumps(arguments, ensure_ascii=False, indent=2)}"
        decision = decide_tool(
            tool.name, not tool.needs_approval, context.box.permissions, context.approvals.policy
        )

        def declined(reason: str) -> str:
            context.emit(ItemCompleted(item._replace(result=reason, status="declined")))
            return reason

        approval = Approval(decision, Question("mcp", subject, "", item_id=item.id))
        # It counts as a change even if it is marked read-only, which is only the server's claim.
        return Action(lambda _: self._call(item), approval, changes=True, declined=declined)

    def _call(self, item: McpToolCall) -> Output:
        context = self._context
        context.emit(ItemStarted(item))
        with context.interrupt.stopping(self._servers.abort):
            result = self._servers.call(self._tool, item.arguments)
        text = clip(text_of({"content": result.output}), _SHOWN_CHARACTERS)
        context.emit(
            ItemCompleted(item._replace(result=text, status="failed" if result.failed else "completed"))
        )
        return result.output
