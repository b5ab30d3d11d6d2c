"""What one command or sandbox does to itself holds up no other, and spoils no record."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from policies import Permissions
from sandbox import History, Sandbox
from sandbox.broker.agent_link import MAX_NOTES
from tests.conformance.steps import eventually, python, works, write


def test_an_agent_that_is_suspended_holds_up_no_other(box, outside, pytestconfig):
    fill = python(f"""
        import os, time
        while not os.path.exists("go"):
            time.sleep(0.01)
        for n in range({MAX_NOTES} * 2):
            os.close(os.open(str(n).zfill(200), os.O_CREAT))
    """)
    code = f"""
from policies import Permissions
from sandbox import Sandbox
with Sandbox(Permissions.workspace_write({str(outside)!r}), backend="landlock") as box:
    box.spawn({fill!r})
    print(flush=True)
    input()
"""
    options = {"cwd": pytestconfig.rootpath, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **options) as agent:
        try:
            agent.stdout.readline()
            agent.send_signal(signal.SIGSTOP)
            write(outside, {"go": ""})
            eventually((outside / str(MAX_NOTES - 1).zfill(200)).exists)
            moved = box.spawn("touch a; mv a b; mv b c")
            assert moved.wait(20) == 0
        finally:
            agent.send_signal(signal.SIGCONT)
            agent.communicate(b"\n")


@pytest.mark.parametrize("mask", ["077", "777"])
def test_a_commands_umask_is_not_the_journals(sandbox, workspace, mask):
    write(workspace, {"old": "mine"})
    permissions = Permissions.workspace_write(workspace)
    with History(permissions) as history, Sandbox(permissions, backend="landlock", history=history) as box:
        works(box, f"umask {mask}; : > new; echo other > old")
    assert (workspace / "new").stat().st_mode & 0o777 == 0o666 & ~int(mask, 8)
    kept = list(Path(permissions.agent_home).rglob("*"))
    assert any(path.is_file() and path.read_bytes() == b"mine" for path in kept)
    assert all(path.stat().st_mode & 0o400 and os.access(path, os.X_OK) >= path.is_dir() for path in kept)
