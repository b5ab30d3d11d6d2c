"""Undo, diff and the record, as a user meets them."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from agent import events
from sandbox import Conflict
from tests.support.driver import ROOT, agent
from tests.support.histories import repository, sh  # noqa: F401
from tests.support.responses import ResponsesServer, call, say

RELEASED = "ed86549"
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a broker")


@linux
def test_a_run_of_agent_sandbox_has_a_record_a_diff_and_an_undo(workspace, outside, driver):
    (workspace / "a").write_text("old\n")
    driver.turn(call("shell", command="touch by-the-thread"))
    driver.close()
    agent("sandbox", "--", f"echo new >a; touch b {outside}/c", cwd=workspace)
    record = agent("log", cwd=workspace).stdout
    assert "command  echo new >a" in record and f"denied   write {outside}/c" in record
    assert "exit     1 after" in record and "changed  a, b" in record
    agent("sandbox", "--", "true", cwd=workspace)
    assert "-old\n+new\n" in agent("diff", cwd=workspace).stdout
    preview = json.loads(agent("undo", "--dry-run", "--json", cwd=workspace).stdout)
    assert (preview["restored"], preview["removed"], (workspace / "b").exists()) == (["a"], ["b"], True)
    assert "Restored: a\nRemoved: b\nPassed over 1 later turn" in agent("undo", cwd=workspace).stdout
    assert "Removed: by-the-thread" in agent("undo", cwd=workspace).stdout
    assert (os.listdir(workspace), (workspace / "a").read_text()) == (["a"], "old\n")


@linux
def test_undo_and_diff_say_when_a_later_turn_is_not_the_one_that_they_take(repository):  # noqa: F811
    sh(repository, "mkdir src; echo dist >.gitignore")
    agent("sandbox", "--", "echo 1 >>a", cwd=repository)
    agent("sandbox", "--", "touch dist", cwd=repository)
    assert 'This is "echo 1 >>a"' in agent("diff", cwd=repository).stderr
    agent("sandbox", "--", "touch new", cwd=repository / "src")
    stopped = agent("undo", cwd=repository)
    assert stopped.returncode and f"A later turn ran in {repository}/src" in stopped.stderr
    assert "Removed: new" in agent("undo", "-C", "src", cwd=repository).stdout
    assert "Removed: dist" in agent("undo", cwd=repository).stdout


def test_an_ephemeral_run_keeps_nothing(workspace, home):
    assert agent("sandbox", "--ephemeral", "--", "touch a", cwd=workspace).returncode == 0
    assert not (home / ".agent/journal").exists()


@linux
def test_the_record_names_each_changes_command_and_what_git_does_not_show(repository, driver):  # noqa: F811
    sh(repository, "echo out/ >.gitignore; mkdir out")
    driver.turn(call("shell", command="echo 1 >>a"), call("shell", command="touch out/tool"))
    driver.turn(call("shell", command="mkdir .pytest_cache; cd $_; echo '*' >.gitignore; touch README.md"))
    (changed,) = driver.seen(events.FilesChanged)
    assert changed == (
        ("a",),
        "turn",
        ("out/tool",),
        (("echo 1 >>a", ("a",)), ("touch out/tool", ("out/tool",))),
    )
    shown = "a; not shown by git status: out/tool; `echo 1 >>a` changed a; `touch out/tool` changed out/tool"
    assert shown in agent("log", cwd=repository).stdout


@linux
def test_on_failure_rolls_a_command_back_before_it_runs_again(driver, workspace, outside):
    driver.open(approval_policy="on-failure")
    (output,) = driver.turn(call("shell", command=f"echo ran >>log; touch {outside}/a"), answers=["once"])
    assert output.startswith("Exit code: 0") and (workspace / "log").read_text() == "ran\n"


@linux
def test_what_an_mcp_server_writes_in_the_workspace_is_undone(driver, workspace):
    server = {"command": sys.executable, "args": ["-ISc", (ROOT / "tests/support/mcp_server.py").read_text()]}
    driver.open(mcp_servers={"files": server | {"sandbox_mode": "workspace-write"}})
    assert driver.turn(call("mcp__files__run", code="os.mkdir('made')"), answers=["once"]) == ["None"]
    assert (driver.session.changes.undo(None).removed, os.listdir(workspace)) == (("made",), [])


def test_what_an_unsandboxed_command_changed_is_scanned_and_asked_about(driver, workspace):
    unsandboxed = call("shell", command="touch outer", permissions={"unsandboxed": True})
    driver.turn(call("shell", command="touch inner"), unsandboxed, answers=["once"])
    with pytest.raises(Conflict, match="two scans"):
        driver.session.changes.undo(None)
    driver.close()
    stopped = agent("undo", cwd=workspace)
    assert stopped.returncode and "Remove: inner, outer" in stopped.stderr and "--yes" in stopped.stderr
    assert agent("undo", "--yes", cwd=workspace).returncode == 0 and not os.listdir(workspace)


@linux
def test_what_the_released_version_stored_still_opens(repository, outside, driver, tmp_path):  # noqa: F811
    (old := tmp_path / "released").mkdir()
    archive = (
        f"git -c safe.directory='*' -C {shlex.quote(str(ROOT))} archive {RELEASED} agent sandbox policies"
    )
    if subprocess.run(f"{archive} | tar x", shell=True, cwd=old, capture_output=True).returncode:
        pytest.skip(f"commit {RELEASED} is not in this clone")

    def released(*arguments, code="import agent.cli; agent.cli.main()"):
        code = f"import sys; sys.path.insert(0, {str(old)!r}); {code}"
        command = [sys.executable, "-I", "-c", code, *map(str, arguments)]
        subprocess.run(command, cwd=repository, stdin=subprocess.DEVNULL, capture_output=True, check=True)

    scripts = ["echo 1 >>a; rm b; git commit -qam agent", "echo 2 >>a; mkdir d; touch d/new", "echo 3 >>a"]
    steps = [step for script in scripts for step in (call("shell", command=script), say("done"))]
    with ResponsesServer(steps) as server:
        for number in range(3):
            resume = ["--resume", "last"] * bool(number)
            released("exec", "-s", "workspace-write", "--base-url", server.url, *resume, f"task {number}")
    released("undo")
    grant = "from agent.config.grants import *; add(*sys.argv[1:3], [Grant('write', sys.argv[3])])"
    released(os.environ["AGENT_HOME"], repository, outside, code=grant)

    assert "+2\n" in agent("diff", cwd=repository).stdout
    assert "task 1" in agent("log", cwd=repository).stdout
    driver.open(resume="last", base_url=driver.server.url)
    assert [m.text for m in driver.session.changes.messages()] == ["task 0", "task 1", "task 2"]
    history, states = driver.session.changes._history, []
    assert history.redo(confirm=lambda preview: True).title == "task 2"
    *_, output = driver.turn(call("shell", command=f"echo 4 >>a; touch {outside}/granted"))
    assert output.startswith("Exit code: 0") and "task 0" in driver.texts()
    for _ in range(4):
        history.undo(confirm=lambda preview: True)
        states.append(sh(repository, "cat a; ls; git log --format=%s").replace("\n", " "))
    assert states == [
        "one 1 2 3 a d agent first ",
        "one 1 2 a d agent first ",
        "one 1 a agent first ",
        "one a b first ",
    ]
    assert sh(repository, "git fsck --no-dangling; git status -s") == ""
