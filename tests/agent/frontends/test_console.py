import os
import select
import subprocess
import sys

import pytest

from tests.support.boxes import eventually
from tests.support.driver import ROOT

# Asks as soon as the command has made the file `ask`, and leaves the answer in the file `answer`.
MAIN = f"""
import os, sys, threading, time
sys.path.insert(0, {str(ROOT)!r})
from policies import Permissions
from agent.frontends import console, passthrough
from sandbox import Sandbox
console.QUIET_SECONDS = 0.2
screen = console.Console()
def ask():
    while not os.path.exists("ask"):
        time.sleep(0.01)
    answer = screen.confirm("the diff\\n", "Allow?")
    open("answer", "w").write(str(answer))
threading.Thread(target=ask, daemon=True).start()
with Sandbox(Permissions.workspace_write(".")) as box:
    sys.exit(passthrough.run(box, sys.argv[1], timeout=60, console=screen))
"""
ASKS = "touch ask; until [ -s answer ]; do echo noise; sleep 0.02; done; cat answer"


@pytest.mark.parametrize(
    ("keys", "answer"), [(b"y\r", b"True"), (b"\r", b"False"), (b"\x1b[?1;2$y\r", b"False")]
)
def test_only_a_yes_that_is_typed_at_the_prompt_answers(workspace, keys, answer):
    master, terminal = os.openpty()
    seen = bytearray()

    def shows(text, typing=b""):
        os.write(master, typing)
        if select.select([master], [], [], 0)[0]:
            seen.extend(os.read(master, 1 << 16))
        return text in seen

    ends = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen([sys.executable, "-c", MAIN, ASKS], cwd=workspace, **ends) as child:
        eventually(lambda: shows(b"the diff", typing=b"y\r"))
        eventually(lambda: shows(b"[y/N] "))
        assert seen.endswith(b"the diff\r\nAllow? [y/N] ")
        os.write(master, keys)
        eventually(lambda: shows(answer))
        assert child.wait() == 0
    os.close(master)
    os.close(terminal)


def test_with_no_terminal_the_answer_is_no(workspace):
    done = subprocess.run(
        [sys.executable, "-c", MAIN, ASKS], cwd=workspace, input=b"y\n", capture_output=True
    )
    assert done.stdout.endswith(b"False") and b"the diff" not in done.stdout
