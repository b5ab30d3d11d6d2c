"""Eight subagents that wait on the model, against one."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.peers import row
from benchmarks.rig import Rig, Row, medians
from tests.support.delegation import delegate, task_of
from tests.support.responses import ResponsesServer, call, say

WAIT = 2.0  # seconds, for each of a subagent's two responses


def model(request: dict[str, Any]) -> object:
    task, outputs = task_of(request), [item["output"] for item in request["input"] if "output" in item]
    if task.isdigit():
        return say(" ".join(outputs)) if outputs else [delegate("look") for _ in range(int(task))]
    time.sleep(WAIT)
    return say(outputs[0]) if outputs else call("shell", command="cat p0/m0/f7.py | head -1")


def waiting_subagents(rig: Rig) -> Iterator[Row]:
    workspace = rig.repository()

    def run(count: int) -> None:
        answer = rig.run([rig.programs["agent"], "exec", str(count)], workspace)
        assert answer.count("value = 7") == count, answer

    with ResponsesServer(itertools.repeat(model)) as server:
        rig.configure("agent", server.url)
        eight, one = medians(5, lambda: run(8), lambda: run(1))
    yield row(f"Eight subagents that each wait {WAIT:g} s twice", eight, one, 1.2, "one subagent")
