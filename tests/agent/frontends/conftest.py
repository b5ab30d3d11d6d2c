import json
from contextlib import ExitStack

import pytest

from tests.support.driver import AGENT
from tests.support.responses import ResponsesServer
from tests.support.tmux import Terminal


class Stage:
    def __init__(self, stack, workspace):
        self._stack, self._workspace, self.steps = stack, workspace, []
        self.server = stack.enter_context(ResponsesServer(iter(lambda: self.steps.pop(0), None)))
        self.flags = ["--base-url", self.server.url]

    def start(self, *steps, arguments=(), prelude="pass", **options):
        self.steps += steps
        program = [*AGENT[:-1], AGENT[-1].replace("import agent.cli", f"{prelude}; import agent.cli")]
        terminal = Terminal([*program, *arguments, *self.flags], self._workspace, **options)
        return self._stack.enter_context(terminal)

    def told(self):
        return json.dumps(self.server.requests[-1]["input"][1:])


@pytest.fixture
def stage(workspace):
    with ExitStack() as stack:
        yield Stage(stack, workspace)
