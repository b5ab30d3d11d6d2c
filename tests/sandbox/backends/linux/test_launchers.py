# ruff: noqa: F811
"""Grants and changes on the host start a fresh launcher, in the same sandbox."""

import os
import signal
import socket
import subprocess
import tempfile

import psutil
import pytest

from policies import Grant, Permissions
from sandbox import PIPE, STDOUT, SandboxError
from tests.support.boxes import box, eventually, python, running, sh, start  # noqa: F401

SERVER = """
import socket
unix, tcp = socket.socket(socket.AF_UNIX), socket.create_server(("127.0.0.1", 80))
unix.bind("socket"); unix.listen(); print(flush=True); input()
"""
CLIENT = "import socket; socket.socket(socket.AF_UNIX).connect(%r)"
ABIS = ["1", "2", "5", "6", "8", "99"]


def ours():
    return [p for p in psutil.Process().children(recursive=True) if running([p.pid])]


@pytest.mark.parametrize("abi", ABIS)
def test_servers_and_temp_files_outlast_a_grant_and_the_hosts_sockets_stay_closed(
    start, workspace, outside, monkeypatch, abi
):
    monkeypatch.setenv("AGENT_LANDLOCK_ABI", abi)
    monkeypatch.chdir(workspace)
    box = start()
    server = box.spawn(python(SERVER), stdin=PIPE)
    eventually(lambda: server.collect(0.01).stdout)
    sh(box, "echo kept > /tmp/note")
    box.update(box.given.with_grants([Grant("write", str(outside))]))
    assert sh(box, f"cp /tmp/note {outside} && : < /dev/tcp/127.0.0.1/80").returncode == 0
    assert box.run(python(CLIENT % "socket")).returncode == 0
    with socket.socket(socket.AF_UNIX) as hosts:
        hosts.bind("hosts")
        hosts.listen()
        assert box.run(python(CLIENT % "hosts")).returncode == 1
        subprocess.run(python(CLIENT % "hosts"), check=True)
    sh(box, "for p in /proc/[0-9]*; do grep -qs 'unix[.]bind' $p/cmdline && kill ${p#/proc/}; done")
    assert server.wait(30) == -signal.SIGTERM


def test_without_landlock_it_refuses_unless_waived_and_mounts_still_hold(start, home, outside, monkeypatch):
    monkeypatch.setenv("AGENT_LANDLOCK_ABI", "0")
    with pytest.raises(SandboxError, match=r"host-sockets.*Landlock.*--without host-sockets"):
        start()
    (home / ".netrc").write_text("secret")
    box = start(without=["host-sockets"])
    assert "host-sockets" not in box.enforcement.protections
    assert sh(box, f"touch here && ! touch {outside}/no && ! cat ~/.netrc").returncode == 0
    with tempfile.NamedTemporaryFile(dir="/var/tmp") as closed:
        assert sh(box, f"cat {closed.name}").returncode == 1
        assert sh(box, f"cat {closed.name}", grants=[Grant("read", closed.name)]).returncode == 0


def test_a_grant_for_one_command_ends_with_it_and_so_does_its_launcher(box, outside):
    before = len(ours())
    for _ in range(3):
        assert sh(box, f"touch {outside}/yes", grants=[Grant("write", str(outside))]).returncode == 0
    assert sh(box, f"touch {outside}/no").returncode == 1
    eventually(lambda: len(ours()) <= before)


def test_a_command_cannot_borrow_the_rights_of_a_granted_one(box, outside):
    granted = box.spawn("echo $$; exec sleep 60", grants=[Grant("write", str(outside))])
    pid = int(eventually(lambda: granted.collect(0.01).stdout))
    assert sh(box, f"test -d /proc/{pid} && ! touch /proc/{pid}/root{outside}/no").returncode == 0
    assert os.listdir(outside) == []


def test_allowing_a_host_starts_no_launcher(box):
    def keeps_its_launcher(host):
        before = sh(box, "echo $PPID").stdout
        box.update(box.given.with_grants([Grant("host", host)]))
        assert box.permissions.network.hosts == (host,)
        return sh(box, "echo $PPID").stdout == before

    # A mount that goes away on the host starts one too, as when some container ends.
    assert any(keeps_its_launcher(f"host{number}.example.com") for number in range(5))


def test_a_running_command_is_protected_again_when_the_host_replaces_files(start, workspace, home):
    subprocess.run("git init -q; mkdir app; echo old > .env", shell=True, cwd=workspace, check=True)
    box = start(read="all")
    script = "cd app; echo; read; cat ../.env .env ~/.netrc; echo [core] x >> ../.git/config; >ok"
    waiting = box.spawn(script, stdin=PIPE, stderr=STDOUT)
    eventually(lambda: waiting.collect(0.01).stdout)
    sh(box, "true")
    change = "git config a.b c; sed -i s/old/secret/ .env; echo secret | tee app/.env > ~/.netrc"
    subprocess.run(change, shell=True, cwd=workspace, check=True)
    assert "secret" not in sh(box, "cat .env app/.env ~/.netrc").stdout
    waiting.close_stdin()
    output = waiting.collect().stdout.decode()
    assert "secret" not in output and output.count("masked-by-sandbox") == 2
    assert "] x" not in (workspace / ".git/config").read_text()
    assert (workspace / "app/ok").exists() and ".netrc: Permission denied" in output


def test_the_watchdog_restores_a_mask_with_no_command_to_prompt_it(start, home):
    (home / ".netrc").write_text("old")
    box = start(read="all")
    waiting = box.spawn("read; until ! cat ~/.netrc; do sleep 0.02; done", stdin=PIPE)
    (home / "new").write_text("new")
    (home / "new").replace(home / ".netrc")
    waiting.close_stdin()
    assert waiting.wait(30) == 0


@pytest.mark.parametrize("attack", ["kill -9 $PPID", "kill -9 -1"])
def test_a_killed_launcher_costs_only_that_command(box, attack):
    assert sh(box, f"echo kept > /tmp/note; {attack}; sleep 60").returncode == -signal.SIGKILL
    assert sh(box, "cat /tmp/note").stdout == "kept\n" and box.processes() == []


def test_the_launcher_shrugs_off_signals_limits_and_tracing(box):
    script = """
        for signal in INT TERM HUP STOP; do kill -$signal $PPID 1; done
        ! ls /proc/1/root/ 2>&- && ! echo 2>&- > /proc/$PPID/mem && ! grep -q python /proc/$PPID/cmdline &&
            ! ulimit -x 5 && echo $PPID && cat
    """
    held = box.spawn(script, stdin=PIPE)
    launcher = int(eventually(lambda: held.collect(0.01).stdout))
    starve = f"import resource; resource.prlimit({launcher}, resource.RLIMIT_NOFILE, (0, 0))"
    assert b"PermissionError" in box.run(python(starve)).stderr
    seize = "import ctypes; print(ctypes.CDLL(None).ptrace(0x4206, %s, 0, 0))"
    assert box.run(python(seize % launcher)).stdout == b"-1\n"
    assert box.run(python(seize % "__import__('subprocess').Popen(['sleep', '1']).pid")).stdout == b"0\n"
    assert box.run(python(starve.replace(f"({launcher},", "(0,"))).returncode == 0
    held.close_stdin()
    assert held.wait(30) == 0  # only a launcher that lives can report that


@pytest.mark.parametrize("victim", [0, 1])
def test_a_sandbox_killed_from_outside_starts_again_confined(start, outside, victim):
    others = set(ours())
    box = start()
    process = box.spawn("sleep 60")
    family = [found for found in ours() if found not in others]
    family[victim].kill()
    assert process.wait(30) == -signal.SIGKILL
    eventually(lambda: not running(found.pid for found in family))
    assert sh(box, f"touch here && ! touch {outside}/no").returncode == 0
    assert "starts again" in "".join(box.notices)


def test_a_failed_update_changes_nothing(box, workspace, outside):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SandboxError, match="Cannot publish"):
        box.update(
            Permissions.workspace_write(workspace, add_dirs=[outside], publish=[taken.getsockname()[1]])
        )
    assert sh(box, f"touch here && ! touch {outside}/no").returncode == 0


def test_a_deleted_workspace_is_named(box, workspace):
    workspace.rmdir()
    with pytest.raises(SandboxError, match="is gone"):
        box.run("true")
    workspace.mkdir()
    assert sh(box, "touch here").returncode == 0
