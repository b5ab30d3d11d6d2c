"""Bad streams, storms, hangs and SIGKILL on each wire, through the whole agent."""

import itertools
import random
import subprocess
import threading
from collections import Counter

import pytest

from agent.model import client
from tests.support.driver import AGENT, agent
from tests.support.responses import Reply, call, reasoning, say, status
from tests.support.wires import ROUTES, StrictServer, WireDriver

each_wire = pytest.mark.parametrize("wire", ["chat", "messages"])  # the other files here cover Responses


@each_wire
def test_cut_streams_and_storms_run_each_command_once_and_leave_the_thread_whole(
    workspace, monkeypatch, wire
):
    monkeypatch.setattr(client, "FIRST_BACKOFF", 0.001)
    with WireDriver(workspace, wire) as driver:
        for n in range(20):
            lost, kept = (call("shell", command=f"echo {word} >> ran") for word in ("lost", n))
            cut = driver.server.cut(wire, Reply([reasoning("hm"), lost], 9), n / 19.1)
            driver.turn(cut, status(529), [reasoning("hm"), kept])
        driver.turn(call("shell", command="echo 20 >> ran"), *[status(503)] * 5)
        assert "Gave up" in driver.ending.message
        driver.turn()
        assert driver.ending.answer == "done" and len(driver.outputs()) == 21
    assert (workspace / "ran").read_text().split() == list(map(str, range(21)))
    assert not driver.server.refusals


@pytest.mark.parametrize("wire", ROUTES)
def test_a_reply_that_hangs_can_be_interrupted_and_its_call_never_runs(workspace, wire):
    with WireDriver(workspace, wire) as driver:

        def hang(request):
            threading.Timer(0.05, driver.session.interrupt).start()
            lost = Reply([reasoning("hm"), call("shell", command="echo lost >> ran")], 9)
            return driver.server.cut(wire, lost, 0.8)._replace(then="hold")

        driver.turn(hang)
        assert driver.ending.cause == "interrupted"
        driver.turn(call("shell", command="echo kept >> ran"))
    assert (workspace / "ran").read_text() == "kept\n" and not driver.server.refusals


@pytest.mark.slow
@each_wire
def test_a_thread_that_is_killed_resumes_and_repeats_nothing(workspace, wire):
    chance, numbers, running = random.Random(wire), itertools.count(), []

    def step(request):
        if not running:
            return say("done")
        if (n := next(numbers)) % 3 == 2:
            threading.Timer(chance.uniform(0, 0.02), running[0].kill).start()
        return [reasoning("hm"), *(call("shell", command=f"echo {n}{c} >> ran; sleep 0.005") for c in "ab")]

    with StrictServer(itertools.repeat(step)) as server:
        flags = ["exec", "-s", "workspace-write", "--base-url", server.url + ROUTES[wire]]
        assert agent(*flags, "start", cwd=workspace).returncode == 0
        for _ in range(3):
            command = [*AGENT, *flags, "--resume", "last", "go on"]
            running[:] = [subprocess.Popen(command, cwd=workspace, stdin=subprocess.DEVNULL)]
            assert running[0].wait() == -9
        running.clear()
        assert agent(*flags, "--resume", "last", "finish", cwd=workspace).stdout == "done\n"
    assert set(Counter((workspace / "ran").read_text().split()).values()) == {1}
    last = server.raw[-1]
    assert last.count(b'"name":"shell"') - 1 == last.count(b"tool_call_id") + last.count(b"tool_use_id") > 10
    assert not server.refusals
