import threading
from pathlib import Path

import pytest

import agent.tools
from agent.events import Question
from agent.model import Provider
from agent.tools.tool import Action, Approval, Tool, function, table
from agent.tools.toolbox import Toolbox
from policies.commands.decision import Decision
from tests.support.responses import call
from tests.support.tools import definitions


class Probe(Tool):
    definition = function("probe", "", table())

    def __init__(self, action):
        self.action = action

    def parallel(self, arguments):
        return True

    def prepare(self, arguments):
        return self.action


@pytest.fixture
def register(monkeypatch):
    def register(tool):
        real = Toolbox.__init__
        monkeypatch.setattr(Toolbox, "__init__", lambda *a, **k: real(*a, **k | {"extra": [tool]}))

    return register


def test_only_the_pipeline_asks_for_approval():
    sources = Path(agent.tools.__file__).parent.glob("*.py")
    assert [path.name for path in sources if ".authorize(" in path.read_text()] == ["pipeline.py"]


def test_a_registered_tool_is_offered_and_runs_only_once_approved(driver, register):
    ran = []
    approval = Approval(Decision("ask", "it probes"), Question("mcp", "probe", ""))
    register(Probe(Action(lambda grants: ran.append(grants) or "probed", approval)))
    refused, done = driver.turn(call("probe"), call("probe"), answers=[None, "once"])
    assert "refused" in refused and done == "probed" and ran == [()]
    assert "probe" in [tool.get("name") for tool in driver.server.requests[0]["tools"]]


def test_calls_that_allow_it_run_side_by_side(driver, register):
    together = threading.Barrier(3, timeout=30)
    register(Probe(Action(lambda _: str(together.wait()), changes=False)))
    assert sorted(driver.turn([call("probe") for _ in range(3)])) == ["0", "1", "2"]


@pytest.mark.parametrize("name", ["shell<|channel|>commentary", "functions.shell", " shell json"])
def test_a_name_or_a_value_that_a_chat_template_garbled_is_understood(driver, name):
    (output,) = driver.turn(call(name, command="echo 1", timeout_ms="5000", tty="False", permissions="{}"))
    assert output == "Exit code: 0\nOutput:\n1\n"


def test_a_circle_of_calls_is_pointed_out_and_progress_is_not(driver):
    look, other, grow = (call("shell", command=c) for c in ("echo a", "echo b", "echo >>f; wc -l f"))
    outputs = driver.turn(look, other, look, other, grow, look, grow, look)
    assert ["repeated earlier ones" in output for output in outputs] == [False] * 3 + [True] + [False] * 4


def test_a_model_is_offered_one_way_to_edit():
    for model, expected in {"gpt-5.5": {"apply_patch"}, "qwen3": {"edit_file", "write_file"}}.items():
        names = {tool.get("name") for tool in definitions(Provider("", "", "", model))}
        assert names & {"apply_patch", "edit_file", "write_file"} == expected
