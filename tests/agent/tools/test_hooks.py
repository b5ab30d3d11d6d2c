import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from agent import config
from policies import PolicyError
from tests.support.driver import AGENT, agent, json_lines, write_config
from tests.support.responses import ResponsesServer, call, say


def hook(on, command, **more):
    return {"on": on, "command": command, **more}


def toml(on, command):
    return f"[[hooks]]\non = {json.dumps(on)}\ncommand = {json.dumps(command)}\n"


def shell(command):
    return call("shell", command=command)


def test_each_kind_of_hook_has_its_say_in_a_headless_run(workspace):
    write_config(
        toml("before_tool", f"{os.environ['AGENT_HOME']}/hooks/guard")
        + toml("after_edit", "cat > edited.json; echo tidy >> f; echo 'line too long' >&2; exit 2")
        + toml("turn_end", "test -e tested || { echo 'run the tests' >&2; exit 2; }")
    )
    guard = Path(os.environ["AGENT_HOME"], "hooks/guard")
    guard.parent.mkdir()
    guard.write_text("#!/bin/sh\nif grep -q forbidden; then echo 'not that' >&2; exit 2; fi\n")
    guard.chmod(0o755)
    steps = [shell("touch forbidden"), call("write_file", path="f", content="a\n"), say("early")]
    with ResponsesServer([*steps, shell("touch tested"), say("done")]) as server:
        run = agent("exec", "--json", "-s", "workspace-write", "--base-url", server.url, "go", cwd=workspace)
    assert run.returncode == 0, run.stderr
    assert "declined" in [event.get("item", {}).get("status") for event in json_lines(run.stdout)]
    told = json.dumps(server.requests[-1]["input"])
    assert all(words in told for words in ("not that", "line too long", "run the tests"))
    assert sorted(path.name for path in workspace.iterdir()) == ["edited.json", "f", "tested"]
    assert json.loads((workspace / "edited.json").read_text())["paths"] == [str(workspace / "f")]
    assert (workspace / "f").read_text() == "a\ntidy\n"


def test_a_hook_is_confined_and_allows_nothing(driver, workspace, outside, home, monkeypatch):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    monkeypatch.setenv("MY_TOKEN", "token-0123456789")
    (home / ".ssh").mkdir()
    (home / ".ssh/id").write_text("key")
    script = f"touch {outside}/f; echo x > .git/hooks/pre-commit; "
    script += f"cat {home}/.ssh/id > seen; echo $MY_TOKEN >> seen"
    driver.open(hooks=[hook("before_tool", script)], approval_policy="never")
    (output,) = driver.turn(call("shell", command="true", permissions={"unsandboxed": True}))
    assert output.startswith("Refused") and (workspace / "seen").read_text() == "\n"
    assert not (outside / "f").exists() and not (workspace / ".git/hooks/pre-commit").exists()
    driver.open(hooks=[hook("before_tool", f"touch {outside}/f")], add_dirs=[str(outside)])
    driver.turn(shell("true"))
    assert (outside / "f").exists()


@pytest.mark.parametrize(
    ("broken", "hint"),
    [
        (hook("before_tool", "no-such-hook"), "127"),
        (hook("before_tool", "sleep 60", timeout_sec=0.1), "0.1 s"),
    ],
)
def test_a_hook_that_gives_no_verdict_refuses(driver, workspace, broken, hint):
    driver.open(hooks=[broken])
    (output,) = driver.turn(shell("touch f"))
    assert hint in output and hint in driver.notices() and not (workspace / "f").exists()


def test_a_turn_that_a_hook_never_lets_end_fails_and_its_changes_can_be_undone(driver, workspace):
    session = driver.open(hooks=[hook("turn_end", "echo x >> log; exit 2")])
    driver.turn()
    assert driver.ending.cause == "limit" and (workspace / "log").read_text() == "x\n" * 5
    session.changes.undo(None)
    assert not (workspace / "log").exists()


def test_a_read_only_turn_has_no_work_for_a_hook_to_refuse(driver):
    driver.open(sandbox_mode="read-only", hooks=[hook("turn_end", "exit 2")])
    driver.turn()
    assert len(driver.server.requests) == 1


def test_a_project_adds_hooks_only_once_trusted_and_removes_none(workspace):
    write_config(toml("turn_end", "mine"))
    (workspace / ".agent").mkdir()
    (workspace / ".agent/config.toml").write_text(toml("turn_end", "theirs"))
    before = config.load({}, cwd=str(workspace))
    assert [h.command for h in before.hooks] == ["mine"] and "ignored: hooks" in before.warnings[0]
    assert agent("trust", "--yes", cwd=workspace).returncode == 0
    assert [h.command for h in config.load({}, cwd=str(workspace)).hooks] == ["mine", "theirs"]
    with pytest.raises(PolicyError, match="Did you mean 'turn_end'"):
        config.load({"hooks": [hook("turn-end", "x")]}, cwd=str(workspace))


def test_sigkill_in_a_hook_leaves_nothing_running(workspace, tmp_path):
    def alive():
        found = psutil.process_iter(["cmdline"])
        return [process for process in found if (process.info["cmdline"] or [""])[0] == str(tmp_path)]

    def wait_until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    write_config(toml("turn_end", f"setsid bash -c 'exec -a {tmp_path} sleep 600' & sleep 600"))
    with ResponsesServer([say("done")]) as server:
        command = [*AGENT, "exec", "--json", "-s", "workspace-write", "--base-url", server.url, "go"]
        with subprocess.Popen(
            command, cwd=workspace, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        ) as run:
            try:
                wait_until(alive)
            finally:
                run.send_signal(signal.SIGKILL)
    wait_until(lambda: not alive())


def test_a_plan_is_not_held_to_the_checks_on_finished_work(driver):
    driver.open(command="exec", plan=True, hooks=[hook("turn_end", "exit 2")])
    driver.turn(say("a plan"))
    assert driver.ending.answer == "a plan"
