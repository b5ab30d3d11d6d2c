import os
import re
import subprocess
import sys

import pytest

from tests.support.driver import ROOT, agent
from tests.support.responses import ResponsesServer, say


def run(script, path):
    return subprocess.run(
        [sys.executable, "-c", f"from sandbox.common.log import conceal, log\n{script}"],
        env=os.environ | {"AGENT_LOG": str(path)},
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    )


def test_an_entry_is_one_private_line_with_its_traceback_and_no_secret(outside):
    script = r"""
conceal("hunter2hunter2")
log("a\nb\x1b[2J https://me:p@ss@host/x?key=k1&b=c")
try:
    raise ValueError("hunter2" * 2 + "\nforged")
except ValueError as error:
    log("failed", error=error)
"""
    run(script, outside / "log")
    first, second, *trace = (outside / "log").read_text().splitlines()
    said = re.escape(r"a\nb\x1b[2J https://[redacted]@host/x?[redacted]")
    assert re.fullmatch(rf"[\d-]+T[\d:.]+Z \d+ \[MainThread\] {said}", first)
    assert second.endswith("] failed") and trace[-2:] == ["    ValueError: [redacted]", "    forged"]
    assert (outside / "log").stat().st_mode & 0o777 == 0o600


def test_unset_it_loads_nothing():
    script = (
        "import sys; before = set(sys.modules); log('x', error=OSError()); print(set(sys.modules) - before)"
    )
    assert run(script, "").stdout == "set()\n"


@pytest.mark.parametrize("trick", ["link", "linked folder", "hard link", "pipe"])
def test_what_a_command_left_on_the_path_sends_no_line_elsewhere(trick, workspace, outside):
    (outside / "log").write_text("mine\n")
    path = workspace / "logs/log"
    path.parent.symlink_to(outside) if trick == "linked folder" else path.parent.mkdir()
    if make := {"link": os.symlink, "hard link": os.link, "pipe": lambda _, to: os.mkfifo(to)}.get(trick):
        make(outside / "log", path)
    assert run("log('a'); log('b')", path).stderr.count("nothing is logged") == 1
    assert (outside / "log").read_text() == "mine\n"


def test_a_run_logs_its_backend_and_requests_but_not_its_key_or_prompt(workspace, outside):
    with ResponsesServer([say("done")]) as server:
        env = {
            "AGENT_LOG": str(outside / "log"),
            "OPENAI_BASE_URL": server.url,
            "OPENAI_API_KEY": "sk-" + "x" * 20,
        }
        assert agent("exec", "my prompt", cwd=workspace, env=env).returncode == 0
    text = (outside / "log").read_text()
    assert re.search(r"(?s)backend \w+: started.*model: POST.*model: answered", text)
    assert "sk-x" not in text and "my prompt" not in text
