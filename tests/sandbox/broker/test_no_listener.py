"""Beneath a supervisor that holds the one seccomp listener, as WSL2's init does with mirrored networking."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conformance.steps import fetch, host
from tests.support.driver import AGENT
from tests.support.servers import Site

SUPERVISOR = """
import subprocess, sys
from sandbox.kernel import filters, seccomp, syscalls
syscalls.prctl(38, 1)  # PR_SET_NO_NEW_PRIVS
seccomp.load(filters.compiled([("vhangup", filters.NOTIFY, ())], sys.argv[1]), listener=True)
sys.exit(subprocess.call(sys.argv[2:]))
"""


@pytest.fixture
def supervised(workspace, tmp_path):
    def run(*words):
        agent = [*AGENT, "sandbox", "-C", workspace, *words]
        command = [sys.executable, "-c", SUPERVISOR, tmp_path / "cache", *agent]
        return subprocess.run(
            command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=120
        )

    return run


@pytest.mark.parametrize("abi", ["3", ""], ids=["WSL2's kernel", "this kernel"])
def test_the_waivers_that_the_message_names_run(supervised, workspace, outside, stack, monkeypatch, abi):
    if abi:
        monkeypatch.setenv("AGENT_LANDLOCK_ABI", abi)
    host("git init -q; mkdir -p .git/hooks", workspace)
    refusal = supervised("--backend", "linux", "--", "touch ran")
    assert (refusal.returncode, "your git or editor runs" in refusal.stderr) == (125, True)
    waivers = " ".join(re.findall(r"--without [a-z-]+", refusal.stderr)).split()
    site = stack.enter_context(Site())
    script = f"touch ran .git/hooks/pre-commit {outside}/file; {fetch(site.url)}"
    done = supervised(*waivers, "--allow-host", site.address, "--", script)
    assert (done.returncode, done.stdout) == (0, "hello\n"), done.stderr
    made = (workspace / "ran", workspace / ".git/hooks/pre-commit", outside / "file")
    assert [path.exists() for path in made] == [True, False, False]
