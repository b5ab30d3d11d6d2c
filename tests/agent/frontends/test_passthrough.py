# ruff: noqa: F811
import os
import select
import signal
import subprocess
import sys
import termios

import psutil
import pytest

from tests.support.boxes import eventually, running, start  # noqa: F401

MAIN = """
import os, sys
from policies import Permissions
from agent.frontends import passthrough
from sandbox import Sandbox
tell = lambda denial: print("denied", denial.kind, file=sys.stderr)
with Sandbox(Permissions.workspace_write("."), on_denial=tell) as box:
    argv = sys.argv[1:] if sys.argv[2:] else sys.argv[1]
    sys.exit(passthrough.run(box, argv, timeout=float(os.environ.get("LIMIT", 60))))
"""


@pytest.fixture
def program(start, workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    return [sys.executable, "-c", MAIN]


def test_pipes_exit_codes_and_denials_pass_through(program):
    done = subprocess.run([*program, "cat; touch ../no; exit 7"], input="in", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "in")
    assert "Read-only" in done.stderr and done.stderr.endswith("denied write\n")
    assert subprocess.run([*program, "no-such-program", "x"], capture_output=True).returncode == 127
    assert subprocess.run([*program, "sleep 60"], env=os.environ | {"LIMIT": "0.05"}).returncode == 124


def test_redirected_files_work_but_cannot_be_changed_otherwise(program, outside):
    (outside / "in").write_text("one\ntwo\n")
    with open(outside / "in", "rb", buffering=0) as stdin, open(outside / "out", "w") as stdout:
        script = "read a; echo $a > /dev/stdout; echo err >&2; chmod 777 /dev/stdin /dev/stdout"
        subprocess.run([*program, script], stdin=stdin, stdout=stdout, stderr=stdout, check=True)
        assert stdin.read() == b"two\n"
    assert (outside / "out").read_text() == "one\nerr\n"
    assert not any(path.stat().st_mode & 0o111 for path in outside.iterdir())


def test_a_signal_reaches_the_command(program):
    script = "trap 'exit 9' TERM; echo ready; while :; do sleep 0.05; done"
    with subprocess.Popen([*program, script], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.terminate()
        assert child.wait() == 9


def test_a_terminal_is_relayed_and_restored(program):
    master, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (33, 99))
    before, seen = termios.tcgetattr(terminal), bytearray()

    def shows(text):
        if select.select([master], [], [], 0)[0]:
            seen.extend(os.read(master, 4096))
        return text in seen

    ends = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen([*program, "stty size; read a; echo got $a; sleep 60"], **ends) as child:
        eventually(lambda: shows(b"33 99"))
        os.write(master, b"typed\r")
        eventually(lambda: shows(b"got typed"))
        os.write(master, b"\x03")
        assert child.wait() == 128 + signal.SIGINT
    assert termios.tcgetattr(terminal) == before
    os.close(master)
    os.close(terminal)


def test_nothing_is_left_after_sigkill(program, workspace):
    with subprocess.Popen(
        [*program, "(setsid sleep 60 &); echo ready; sleep 60"], stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        family = [process.pid for process in psutil.Process(child.pid).children(recursive=True)]
        assert len(running(family)) >= 5
        child.kill()
    eventually(lambda: not running(family))
    assert os.listdir(workspace) == []
