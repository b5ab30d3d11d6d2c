"""SIGKILL while subagents work, and while a thread plans."""

import os
import subprocess
import sys
from itertools import repeat

import psutil
import pytest

from agent.config import checkouts
from tests.faults.test_kills import family, still_there, wait_until_none
from tests.support.delegation import delegate, tasks
from tests.support.driver import AGENT, agent, assert_each_call_has_one_output, write_config
from tests.support.responses import ResponsesServer, call

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="kills the Linux backends' own processes")


def kill_when_sleeping(workspace, marker, count, *arguments):
    def sleepers():
        return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", marker]]

    with subprocess.Popen([*AGENT, "exec", *arguments], cwd=workspace, stderr=subprocess.DEVNULL) as process:
        try:
            assert not wait_until_none(lambda: len(sleepers()) != count)
            seen = family(process)
        finally:
            process.kill()
    assert not wait_until_none(lambda: still_there(workspace, seen) or sleepers())


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["linux", "landlock"])
def test_a_kill_leaves_no_subagent_running_and_a_writers_work_can_be_applied(workspace, backend):
    marker = f"603.{os.getpid()}"
    linger = f"(setsid sleep {marker} &); sleep {marker}"
    scripts = {
        "go": [[delegate("read"), delegate("write", write=True)]],
        "read": [call("shell", command=linger)],
        "write": [call("shell", command=f"echo work > made; {linger}")],
    }
    subprocess.run(["git", "init", "-q", workspace], check=True)
    with ResponsesServer(repeat(tasks(scripts))) as server:
        write_config(f'base_url = "{server.url}"\nbackend = "{backend}"\nsandbox_mode = "workspace-write"\n')
        kill_when_sleeping(workspace, marker, 4, "go")
        assert agent("exec", "--resume", "last", "go on", cwd=workspace).stdout == "done\n"
    assert_each_call_has_one_output(server.requests[-1])
    (kept,) = checkouts.existing()
    assert os.listdir(workspace) == [".git"]
    applied = agent("apply", kept.id, "--yes", cwd=workspace)
    assert (workspace / "made").read_text() == "work\n" and not checkouts.existing(), applied.stderr


def test_a_thread_that_was_killed_while_planning_is_still_read_only(workspace):
    marker = f"604.{os.getpid()}"
    steps = [call("shell", command=f"sleep {marker}"), call("shell", command="touch f")]
    with ResponsesServer(repeat(tasks({"go": steps}))) as server:
        write_config(f'base_url = "{server.url}"\nsandbox_mode = "workspace-write"\n')
        kill_when_sleeping(workspace, marker, 1, "--plan", "go")
        assert "denied" in agent("exec", "--resume", "last", "go on", cwd=workspace).stderr
    assert not os.listdir(workspace)
