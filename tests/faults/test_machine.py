"""A full disk, a read-only home, a deleted workspace and a closed terminal."""

import json
import os
import pty
import shlex
import shutil
import subprocess
import sys
import threading

import psutil
import pytest

from tests.support.driver import AGENT, agent, assert_each_call_has_one_output, envelope, extends, json_lines
from tests.support.needs import missing, need
from tests.support.responses import ResponsesServer, call, patch, say


def with_own_mounts(script, cwd):
    """Runs a script that may mount, and in which `agent` has no more rights than the user."""
    unshare = [need("unshare"), "--mount", *["--map-current-user", "--keep-caps"] * bool(os.getuid())]
    if subprocess.run([*unshare, "true"]).returncode:
        missing("no mount namespace can be made")
    prelude = f'agent() {{ setpriv --ambient-caps=-all --inh-caps=-all {shlex.join(AGENT)} "$@"; }}\n'
    result = subprocess.run(
        [*unshare, "bash", "-c", prelude + script],
        cwd=cwd,
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result


def test_a_full_disk_stops_the_turn_before_anything_runs_off_the_record(workspace, home):
    steps = [call("shell", command=f"echo {n} >> ran; seq 5000") for n in range(100)]
    with ResponsesServer(steps) as full, ResponsesServer([say("resumed")]) as freed:
        result = with_own_mounts(
            f"""mkdir $AGENT_HOME; mount -t tmpfs -o size=400k,mode=700 small $AGENT_HOME
            agent exec -s workspace-write --base-url {full.url} task; echo "exit $?"
            mount -o remount,size=20m $AGENT_HOME
            agent exec --resume last --base-url {freed.url} again""",
            workspace,
        )
    assert result.stdout == "exit 1\nresumed\n" and "No space left" in result.stderr
    (request,) = freed.requests
    assert extends(request, full.requests[-1])
    assert_each_call_has_one_output(request)
    assert all(f"echo {n} >>" in json.dumps(request) for n in (workspace / "ran").read_text().split())


def test_a_patch_that_does_not_fit_the_disk_changes_nothing(workspace):
    big = ["*** Add File: big", *["+" + "x" * 1000] * 200]
    steps = [patch(envelope("*** Update File: f", "-old", "+new", *big)), say("ok")]
    with ResponsesServer(steps) as server:
        script = f"""mount -t tmpfs -o size=64k small $PWD; cd $PWD; echo old > f
            agent exec -s workspace-write --base-url {server.url} task; ls -A; cat f"""
        assert with_own_mounts(script, workspace).stdout == "ok\nf\nold\n"
    assert "No space left" in server.requests[1]["input"][-1]["output"]


def test_a_read_only_home_is_named_and_ephemeral_still_confines(workspace, outside):
    with ResponsesServer([call("shell", command=f"touch inside {outside}/f"), say("ok")]) as server:
        result = with_own_mounts(
            f"""mount --bind $HOME $HOME; mount -o remount,ro,bind $HOME
            agent exec --base-url {server.url} task; echo "exit $?"
            agent exec --ephemeral -s workspace-write --base-url {server.url} task
            agent sandbox -- echo confined""",
            workspace,
        )
    assert result.stdout == "exit 1\nok\nconfined\n" and "AGENT_HOME" in result.stderr
    assert (workspace / "inside").exists() and not list(outside.iterdir())


@pytest.mark.parametrize("remade", [False, True])
def test_a_deleted_workspace_ends_in_an_error_or_a_fresh_sandbox(workspace, outside, remade):
    def delete(request):
        shutil.rmtree(workspace)
        if remade:
            workspace.mkdir()
        return call("shell", command=f"touch {outside}/f; touch made")

    subprocess.run(["git", "init", "-q", workspace], check=True)
    with ResponsesServer([call("shell", command="touch first"), delete, say("ok")]) as server:
        result = agent(
            "exec", "--json", "-s", "workspace-write", "--base-url", server.url, "task", cwd=workspace
        )
    assert "Traceback" not in result.stderr and not list(outside.iterdir())
    assert json_lines(result.stdout)[-1]["type"].startswith("turn.")
    assert (workspace / "made").exists() == remade and workspace.exists() == remade


@pytest.mark.skipif(sys.platform != "linux", reason="uses setsid(1)")
def test_a_closed_terminal_refuses_the_question_and_leaves_nothing(workspace, outside):
    steps = [
        call("shell", command="sleep 600", background=True, timeout_ms=1),
        call(
            "shell",
            command=f"touch {outside}/f",
            permissions={"write": [str(outside)]},
            justification="zebra",
        ),
    ]
    ours, theirs = pty.openpty()
    with ResponsesServer(steps) as server:
        command = ["setsid", "--ctty", "--wait", *AGENT, "--base-url", server.url, "task"]
        process = subprocess.Popen(
            command,
            cwd=workspace,
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | {"TERM": "xterm"},
        )
        os.close(theirs)
        screen = b""
        while b"zebra" not in screen:
            screen += os.read(ours, 65536)
        children = psutil.Process(process.pid).children(recursive=True)
        os.close(ours)
        process.wait(30)
    assert not list(outside.iterdir())
    assert not [
        child for child in psutil.wait_procs(children, 10)[1] if child.status() != psutil.STATUS_ZOMBIE
    ]
    with ResponsesServer([say("ok")]) as server:
        assert (
            agent("exec", "--resume", "last", "--base-url", server.url, "again", cwd=workspace).stdout
            == "ok\n"
        )
    assert_each_call_has_one_output(server.requests[0])


def test_many_agents_share_one_home(tmp_path):
    results = {}

    def work(number):
        folder = tmp_path / f"project{number % 3}"
        folder.mkdir(exist_ok=True)
        with ResponsesServer([call("shell", command=f"echo {number} > f{number}"), say("ok")]) as server:
            results[number] = agent(
                "exec", "-s", "workspace-write", "--base-url", server.url, "task", cwd=folder
            )

    threads = [threading.Thread(target=work, args=(number,)) for number in range(9)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    assert [(result.stdout, "warning" in result.stderr) for result in results.values()] == [
        ("ok\n", False)
    ] * 9
    assert len(json.loads(agent("threads", "--all", "--json", cwd=tmp_path).stdout)) == 9
