"""Tools from MCP servers. The SDK is imported only when a server starts."""

from agent.mcp.servers import McpServers, McpStatus
from agent.mcp.tools import McpResult, McpTool

__all__ = ["McpResult", "McpServers", "McpStatus", "McpTool"]
