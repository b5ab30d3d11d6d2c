"""Bad streams, floods and sheer length, through the whole agent."""

import itertools
import os
import subprocess

import psutil
import pytest

from tests.support.driver import AGENT, envelope
from tests.support.responses import ResponsesServer, call, cut, events, patch, reasoning, say, status

STEPS = int(os.environ.get("AGENT_TEST_STEPS", "400"))  # CI asks for 2000
NOW = {"retry-after-ms": "1"}


@pytest.mark.parametrize("after", range(len(events([reasoning("hm"), call("shell")]))))
def test_a_stream_cut_at_any_event_runs_its_command_once(driver, workspace, after):
    items = [reasoning("hm"), call("shell", command="echo x >> ran")]
    driver.turn(cut(items, after), items)
    assert (workspace / "ran").read_text() == "x\n" and driver.ending.answer == "done"


def test_a_storm_is_ridden_out_or_given_up_on_with_the_thread_whole(driver, workspace):
    storm = [status(code, headers=NOW) for code in (429, 500, 503)]
    driver.turn(*storm, call("shell", command="echo x >> ran"), *storm * 20)
    assert driver.ending.cause == "error" and len(driver.server.raw) < 15
    driver.turn()
    assert driver.ending.answer == "done" and len(driver.outputs()) == 1
    assert (workspace / "ran").read_text() == "x\n"


def watch(workspace, script):
    """Runs a turn. A None in the script is a point at which the agent is measured."""
    samples, steps = [], iter(script)

    def step(request):
        if "Write that summary" in str(request["input"][-1]):
            samples.append(None)
            return say("a summary")
        while (item := next(steps, say("done"))) is None:
            family = [agent := psutil.Process(process.pid), *agent.children(recursive=True)]
            memory = sum(member.memory_info().rss for member in family)
            samples.append((memory, agent.num_fds() + agent.num_threads(), len(family)))
        return item

    with ResponsesServer(itertools.repeat(step)) as server:
        command = [*AGENT, "exec", "--json", "-s", "workspace-write", "--base-url", server.url, "task"]
        process = subprocess.Popen(command, cwd=workspace, stdout=subprocess.DEVNULL)
        assert process.wait() == 0
    return list(filter(None, samples)), samples.count(None)


def test_a_flood_of_output_costs_no_memory(workspace):
    flood = call("shell", command="yes | head -c 200000000")
    (before, after), _ = watch(workspace, [call("shell", command="touch f"), None, flood, None])
    assert after[0] < before[0] + 20e6


@pytest.mark.timeout(600)
def test_a_long_thread_with_compactions_stays_flat(workspace, home):
    def script():
        for n in range(STEPS):
            yield (
                patch(envelope(f"*** Add File: f{n}", "+x"))
                if n % 10 == 0
                else call("shell", command="seq 300")
            )
            if n in (STEPS // 4, STEPS - 1):
                yield None

    (home / ".agent").mkdir()
    (home / ".agent/config.toml").write_text("model_auto_compact_token_limit = 20000\n")
    (early, late), compactions = watch(workspace, script())
    assert compactions >= STEPS // 100
    assert late[0] < early[0] + 4e6 and late[1] <= early[1] + 2 and late[2] <= early[2]
