"""SIGKILL at random points. AGENT_TEST_KILLS sets how many times; CI asks for 40."""

import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from tests.support.driver import (
    AGENT,
    agent,
    assert_each_call_has_one_output,
    envelope,
    extends,
    write_config,
)
from tests.support.growing_server import as_table
from tests.support.responses import ResponsesServer, call, patch, say

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="kills the Linux backends' own processes")

KILLS = int(os.environ.get("AGENT_TEST_KILLS", "10"))
# The victim, the backend, and its share of the kills. A helper is a launcher, a broker or a janitor.
CASES = [
    ("agent", "linux", 0.35),
    ("agent", "landlock", 0.2),
    ("helper", "linux", 0.15),
    ("helper", "landlock", 0.2),
    ("mcp", "linux", 0.1),
]
STEPS = 8


class Model:
    """Takes numbered steps, each of which leaves a mark, and says when it is asked for the nth."""

    def __init__(self, outside, with_mcp):
        self.outside, self.with_mcp = outside, with_mcp
        self.numbers = itertools.count()
        self.begin(0)

    def begin(self, moment):
        self.left, self.moment, self.reached = STEPS, moment, threading.Event()

    def __call__(self, request):
        self.left -= 1
        if STEPS - self.left >= self.moment:
            self.reached.set()
        n = next(self.numbers)
        if self.left < 0:
            return say("done")
        if self.with_mcp and n % 2:
            return call("mcp__s__grow")
        if n % 3 == 0:
            return patch(envelope(f"*** Add File: {n}.a", "+whole", f"*** Add File: {n}.b", "+whole"))
        script = f"echo {n} >> ran; touch {self.outside}/{n}; (setsid sleep 600 &); sleep 0.01"
        return call("shell", command=script)


def still_there(workspace, seen):
    """What we saw the agent start, and whatever else runs in its workspace."""
    found = []
    for process in psutil.process_iter():
        try:
            if process.status() != psutil.STATUS_ZOMBIE and (
                process in seen or process.cwd() == str(workspace)
            ):
                found.append(process.cmdline())
        except psutil.Error:
            pass
    return found


def wait_until_none(find):
    deadline = time.monotonic() + 20
    while (found := find()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return found


def family(process):
    lines = {}
    try:
        for child in psutil.Process(process.pid).children(recursive=True):
            lines[child] = " ".join(child.cmdline())
    except psutil.Error:
        pass
    return lines


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("victim", "backend", "share"), CASES)
def test_a_kill_loses_nothing_repeats_nothing_and_leaves_nothing(
    workspace, outside, home, tmp_path, victim, backend, share
):
    chance, model = random.Random(f"{victim} {backend}"), Model(outside, victim == "mcp")
    subprocess.run(["git", "init", "-q", workspace], check=True)
    temp = Path(tempfile.mkdtemp(dir=tmp_path))
    with ResponsesServer(itertools.repeat(model)) as server:
        config = f'base_url = "{server.url}"\nbackend = "{backend}"\nsandbox_mode = "workspace-write"\n'
        write_config(config + as_table() * (victim == "mcp"))
        assert agent("exec", "start", cwd=workspace).returncode == 0
        kills = 0
        while kills < max(1, round(KILLS * share)):
            model.begin(moment := chance.randrange(victim != "agent", STEPS + 1))
            command = [*AGENT, "exec", "--resume", "last", "go on"]
            process = subprocess.Popen(
                command,
                cwd=workspace,
                env=os.environ | {"TMPDIR": str(temp)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
            assert not moment or model.reached.wait(60), process.communicate()[1]
            time.sleep(chance.uniform(0, 0.02 if moment else 0.2))  # moment 0 is during start-up
            seen = family(process)
            word = {"helper": "sandbox.ipc", "mcp": "listChanged"}.get(victim)
            targets = [child for child, line in seen.items() if word in line] if word else [process]
            try:
                if targets and process.poll() is None:
                    chance.choice(targets).kill()
                    kills += 1
            except psutil.NoSuchProcess:
                pass
            errors = process.communicate(timeout=60)[1]
            assert "Traceback" not in errors, errors
            assert process.returncode in {"agent": (0, -9), "helper": (0, 3), "mcp": (0,)}[victim], errors
            assert not wait_until_none(lambda seen=seen: still_there(workspace, seen))
        model.begin(0)
        assert agent("exec", "--resume", "last", "finish", cwd=workspace).stdout == "done\n"
    for earlier, later in itertools.pairwise(map(json.loads, filter(is_whole, server.raw))):
        assert extends(later, earlier)
    assert_each_call_has_one_output(json.loads(server.raw[-1]))
    assert set(Counter((workspace / "ran").read_text().split()).values()) == {1}
    assert not list(outside.iterdir()) and not wait_until_none(lambda: list(temp.iterdir()))
    names = {path.name for path in workspace.iterdir()} - {"ran", ".git"}
    whole = {name for name in names if (workspace / name).read_text() == "whole\n"}
    applied = set(re.findall(r"\\nA (\d+\.[ab])", server.raw[-1].decode()))
    assert applied and applied <= whole and all(name.endswith((".a", ".b")) for name in names)
    if victim != "helper":  # A launcher that lives finishes the patch that it has begun.
        assert names == whole and set(Counter(name[:-2] for name in names).values()) == {2}
    assert agent("log", cwd=workspace).returncode == agent("diff", "--thread", cwd=workspace).returncode == 0


def is_whole(body):
    """A kill can cut a request short."""
    return body.endswith((b'"}]}', b'"}]}]}'))
