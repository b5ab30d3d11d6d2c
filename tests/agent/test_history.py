"""Invariant 7 over random threads."""

import itertools
import os
import sys
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agent import events
from tests.support.driver import Driver, assert_each_call_has_one_output, envelope, extends
from tests.support.growing_server import GROWING
from tests.support.responses import call, patch, raw_call, reasoning, say

numbers = itertools.count()
CALLS = {
    "read": lambda outside: call("shell", command="ls"),
    "write": lambda outside: call("shell", command="touch f"),
    "grant": lambda outside: call("shell", command="true", permissions={"write": [str(outside)]}),
    "patch": lambda outside: patch(envelope(f"*** Add File: n{next(numbers)}", "+x")),
    "plan": lambda outside: call("update_plan", plan=[{"step": "s", "status": "pending"}]),
    "malformed": lambda outside: raw_call("shell", "{"),
    "mcp": lambda outside: call("mcp__s__grow"),
}
TURNS = st.tuples(
    st.just("turn"),
    st.lists(st.lists(st.sampled_from(list(CALLS)), min_size=1, max_size=3), max_size=3),
    st.none() | st.integers(0, 12),  # the event at which the user interrupts
    st.sampled_from([None, "once", "thread"]),
)
CHANGES = (
    st.tuples(
        st.just("policy"),
        st.sampled_from(["read-only", "workspace-write"]),
        st.sampled_from(["never", "on-request", "untrusted"]),
    )
    | st.tuples(st.just("cd"), st.sampled_from([".", "sub"]))
    | st.tuples(st.just("model"), st.sampled_from("ab"))
    | st.tuples(st.sampled_from(["resume", "compact", "note"]))
)


class Fuse(list):
    """Interrupts the session at the nth event from now."""

    left = None

    def append(self, event):
        if self.left is not None and not isinstance(event, events.TurnStarted):
            self.left -= 1
            if self.left == -1:
                self.driver.session.interrupt()


@settings(max_examples=20, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(CHANGES, TURNS), min_size=3, max_size=7), st.booleans())
def test_every_request_extends_the_last_and_every_call_has_one_output(tmp_path, outside, rounds, with_mcp):
    workspace = Path(os.path.realpath(tempfile.mkdtemp(dir=tmp_path)))
    (workspace / "sub").mkdir()
    (workspace / "sub/AGENTS.md").write_text("nested")
    flags = (
        {"mcp_servers": {"s": {"command": sys.executable, "args": ["-IS", "-c", GROWING]}}}
        if with_mcp
        else {}
    )
    afresh = set()
    with Driver(workspace) as driver:
        driver.events = fuse = Fuse()
        fuse.driver = driver
        driver.open(**flags)
        driver.turn()
        for (action, *details), (_, steps, interrupt_at, answer) in rounds:
            session = driver.session
            if action == "policy":
                session.policy.set(*details)
            elif action == "cd":
                session.policy.change_directory(str(workspace / details[0]))
            elif action == "resume":
                driver.open(resume="last")
            elif action == "note":
                session.model.tell("something happened")
            elif action == "compact":
                driver.steps[:] = [say("summary")]
                session.model.compact()
            else:
                driver.server.offer(details[0])
                session.model.switch(details[0])
            if action in ("compact", "model"):
                afresh.add(len(driver.server.raw))
            fuse.left = interrupt_at
            script = [[reasoning("hm"), *(CALLS[name](outside) for name in step)] for step in steps]
            driver.turn(*script, answers=[answer] * 9)
            fuse.left = None
            assert isinstance(driver.ending, events.TurnCompleted) or driver.ending.cause == "interrupted"
        driver.turn()
    requests = driver.server.requests
    for number, request in enumerate(requests):
        assert_each_call_has_one_output(request)
        assert not number or number in afresh or extends(request, requests[number - 1])
