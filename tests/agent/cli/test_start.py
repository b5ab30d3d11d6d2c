"""The installed command: agent.sh in front of the entry point, as pyproject.toml lays them out."""

import os
import shutil
import subprocess
import sys

from tests.support.driver import AGENT, ROOT


def test_nothing_loads_from_the_workspace_and_commands_keep_their_variables(workspace, outside, home):
    shutil.copy(ROOT / "agent/cli/agent.sh", outside / "agent")
    (outside / "agent-main").write_text(f"#!{sys.executable}\n{AGENT[-1]}\n")
    (outside / "agent-main").chmod(0o755)
    (home / "agent").symlink_to(outside / "agent")
    for name in "agent", "sandbox", "sitecustomize", "usercustomize", "tomllib":
        (workspace / f"{name}.py").write_text(f"open({str(outside / 'ran')!r}, 'w')")
    given = {"PYTHONPATH": ".:a 'b' $(c)", "PYTHONPYCACHEPREFIX": str(workspace / "pyc"), "PYTHONHOME": ""}

    def start(program):
        command = [program, "sandbox", "--", "env"]
        return subprocess.run(command, cwd=workspace, env=os.environ | given, capture_output=True, text=True)

    for program in outside / "agent", home / "agent":
        printed = start(program).stdout
        assert {f"{name}={value}" for name, value in given.items()} <= set(printed.splitlines())
        assert "ASIDE" not in printed and "PYTHONUSERBASE" not in printed
    assert not (outside / "ran").exists() and not (workspace / "pyc").exists()
    subprocess.run([sys.executable, "-Bc", ""], cwd=workspace, env=os.environ | given, check=True)
    assert (outside / "ran").exists()  # the control
