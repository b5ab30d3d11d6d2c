"""A tool of an MCP server, behind approvals."""

import json
from typing import TYPE_CHECKING

from agent.approvals import Refused
from agent.context.items import Json, Output, clip, text_of
from agent.events import ItemCompleted, ItemStarted, McpToolCall, Question
from agent.tools.tool import Context, new_item_id
from policies.decision import decide_tool

if TYPE_CHECKING:
    from agent.mcp import McpServers, McpTool

_SHOWN_CHARACTERS = 8000


class Mcp:
    def __init__(self, context: Context, servers: "McpServers", tool: "McpTool") -> None:
        self._context = context
        self._servers = servers
        self._tool = tool

    def read_only(self, arguments: Json) -> bool:
        return self._tool.read_only and not self._tool.needs_approval

    def run(self, arguments: Json) -> Output:
        context, tool = self._context, self._tool
        item = McpToolCall(new_item_id(), tool.server, tool.tool, arguments)
        subject = f"{tool.name} {json.dumps(arguments, ensure_ascii=False, indent=2)}"
        decision = decide_tool(
            tool.name, not tool.needs_approval, context.box.permissions, context.approvals.policy
        )
        try:
            context.approvals.settle(decision, Question("mcp", subject, "", item_id=item.id))
        except Refused as refusal:
            context.emit(ItemCompleted(item._replace(result=str(refusal), status="declined")))
            raise
        context.before_change()  # "read-only" is the server's own claim
        context.interrupt.check()
        context.emit(ItemStarted(item))
        with context.interrupt.stopping(self._servers.abort):
            result = self._servers.call(tool, arguments)
        text = clip(text_of({"content": result.output}), _SHOWN_CHARACTERS)
        context.emit(
            ItemCompleted(item._replace(result=text, status="failed" if result.failed else "completed"))
        )
        return result.output
