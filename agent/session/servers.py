"""A thread's MCP servers, if it has any."""

from typing import TYPE_CHECKING

from agent.session.policy import Policy
from agent.session.reporter import Reporter
from sandbox import History

if TYPE_CHECKING:
    from agent.mcp import McpServers, McpStatus


class Servers:
    def __init__(self, policy: Policy, reporter: Reporter, history: History | None) -> None:
        self.mcp: McpServers | None = None
        if policy.settings.mcp_servers:
            from agent import mcp  # most threads have no server

            self.mcp = servers = mcp.McpServers(
                policy.settings,
                notice=reporter.warn_once,
                redact=reporter.redact,
                history=history,
                on_credential=reporter.emit,
            )
            policy.listeners.append(lambda: servers.follow(policy.permissions.mode, policy.approval_policy))

    def start(self) -> None:
        if self.mcp:
            self.mcp.start(wait_for_known=False)

    def status(self) -> "list[McpStatus]":
        return self.mcp.status() if self.mcp else []

    def list_again(self) -> None:
        if self.mcp:
            self.mcp.list_again()

    def reset(self) -> None:
        """Lets calls run again after an interrupt."""
        if self.mcp:
            self.mcp.reset()

    def close(self) -> None:
        if self.mcp:
            self.mcp.close()
