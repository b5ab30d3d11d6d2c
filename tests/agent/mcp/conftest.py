import pytest

from agent import config
from agent.mcp import McpServers


class Started(McpServers):
    def __init__(self, settings):
        self.notices = []
        super().__init__(settings, notice=self.notices.append)

    def use(self, name, /, **arguments):
        return self.call(next(tool for tool in self.tools() if tool.tool == name), arguments)


@pytest.fixture
def start(workspace):
    """Starts the servers whose tables are given as keywords."""
    started = []

    def start(flags=None, **tables):
        started.append(Started(config.load({"mcp_servers": tables, **(flags or {})}, cwd=str(workspace))))
        started[-1].start()
        return started[-1]

    yield start
    for servers in started:
        servers.close()
