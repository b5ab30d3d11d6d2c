"""The broker is more privileged than its commands. They cannot get at it, and do not outlive it."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from sandbox import SandboxError
from sandbox.explain.blocked_connections import listening_ports
from tests.conformance.steps import cases, eventually, probe, read_until, refused, works

LIBC = """
import ctypes, fcntl, resource, signal
libc = ctypes.CDLL(None, use_errno=True)
def call(result):
    if result == -1:
        raise OSError(ctypes.get_errno(), "refused")
"""
ON_A_PROCESS = {
    "kill": "os.kill(pid, 9)",
    "kill its group": "os.killpg(os.getpgid(pid), 9)",
    "kill its thread": "call(libc.tgkill(pid, pid, 9))",
    "kill by descriptor": "call(libc.syscall(424, libc.syscall(434, pid, 0), 9, None, 0))",
    "aim SIGIO": "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
    "trace": "call(libc.ptrace(0x4206, pid, 0, 0))",
    "renice": "os.setpriority(os.PRIO_PROCESS, pid, 19)",
    "pin to a processor": "os.sched_setaffinity(pid, os.sched_getaffinity(0))",
}
ON_THE_BROKER = {
    "read its memory": "open(f'/proc/{pid}/mem', 'rb')",
    "write its memory": "open(f'/proc/{pid}/mem', 'r+b')",
    "list its descriptors": "os.listdir(f'/proc/{pid}/fd')",
    "start from its entry": "os.open('environ', 0, dir_fd=os.open(f'/proc/{pid}', os.O_PATH))",
    "follow a link to it": "os.symlink(f'/proc/{pid}/cwd', 'link'); os.listdir('link')",
    "reopen it": "open(f\"/dev/fd/{os.open(f'/proc/{pid}/mem', os.O_PATH)}\")",
    "limit it": "resource.prlimit(pid, resource.RLIMIT_NOFILE, (9, 9))",
}

pytestmark = pytest.mark.usefixtures("one_launcher")


def family(box):
    launcher = psutil.Process(int(works(box, "echo $PPID")))
    return {"launcher": launcher, "broker": launcher.parent(), "keeper": launcher.parent().parent()}


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("abi", ["5", "99"])
def test_a_command_can_act_on_its_own_processes_only(sandbox, monkeypatch, abi):
    monkeypatch.setenv("AGENT_LANDLOCK_ABI", abi)
    box = sandbox()
    ours = family(box)
    for name, code in ON_A_PROCESS.items():
        script = f"""{LIBC}
import subprocess
child = subprocess.Popen(["sleep", "9"], process_group=0)
for pid in *{[process.pid for process in ours.values()]}, child.pid:
    try:
        {code}
        print("done")
    except PermissionError:
        print("refused")
"""
        assert box.run(probe(script), text=True).stdout.split() == [*["refused"] * 3, "done"], name
    assert family(box) == ours


def test_the_broker_does_not_open_itself_for_a_command(guarded):
    pid = family(guarded)["broker"].pid
    for code in ON_THE_BROKER.values():
        refused(guarded, probe(f"{LIBC}pid = {pid}\n{code}"))
    works(guarded, probe(f"{LIBC}pid = os.getpid()\nopen(f'/proc/{{pid}}/mem', 'rb')"))


def test_the_broker_does_not_open_the_agent_for_a_command(guarded):
    for entry in ("environ", "mem", "fd/0", "cwd/."):
        refused(guarded, probe(f"os.open('/proc/{os.getpid()}/{entry}', os.O_RDONLY)"))
    works(guarded, "cat /proc/$$/environ > /dev/null")


WAYS_ROUND = {
    "shed its tag": "call(libc.prlimit(0, 10, bytes(8) + b'\\xff' * 8, None))",
    "openat2": "call(libc.syscall(437, -100, b'.', bytes(24), 24))",
    "set a file's flags": "fd = os.open('.', 0); "
    "fcntl.ioctl(fd, 0x40086602, fcntl.ioctl(fd, 0x80086601, bytes(8)))",
}


@cases("code", WAYS_ROUND)
def test_no_call_goes_round_the_broker(box, workspace, code):
    refused(box, probe(LIBC + code))
    if subprocess.run(probe(LIBC + code), shell=True, cwd=workspace).returncode:
        pytest.skip("the host refuses this too")


@pytest.mark.parametrize("victim", ["launcher", "broker", "keeper"])
def test_when_one_part_is_killed_every_command_ends_and_the_next_one_runs(box, victim):
    ours = family(box)
    daemon = psutil.Process(int(works(box, "setsid sleep 300 > /dev/null 2>&1 & echo $!")))
    ours[victim].kill()
    eventually(lambda: all(map(gone, (daemon, *ours.values()))))
    try:
        box.run("true")
    except SandboxError:
        pass
    assert works(box, "echo ok") == "ok"


def test_a_killed_agent_leaves_no_process_and_no_temp_folder(sandbox, workspace, stack, pytestconfig):
    code = f"""
from policies import Permissions
from sandbox import Sandbox
with Sandbox(Permissions.workspace_write({str(workspace)!r}), backend="landlock") as box:
    print(box.run("touch $TMPDIR/x; setsid sleep 300 & echo $TMPDIR", text=True).stdout, end="", flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    agent = stack.enter_context(
        subprocess.Popen([sys.executable, "-c", code], cwd=pytestconfig.rootpath, **pipes)
    )
    temp = agent.stdout.readline().strip()
    processes = psutil.Process(agent.pid).children(recursive=True)
    assert len(processes) >= 4 and "x" in os.listdir(temp)
    agent.send_signal(signal.SIGKILL)
    eventually(lambda: all(map(gone, processes)))
    assert not os.path.exists(os.path.dirname(temp))


def test_the_proxy_serves_no_program_of_the_host(box):
    port = int(works(box, "echo ${http_proxy##*:}"))
    greet = (
        f"s = socket.create_connection(('127.0.0.1', {port})); s.send(b'\\5\\1\\0'); print(len(s.recv(2)))"
    )
    assert works(box, probe(greet)) == "2"
    assert port not in listening_ports()


def test_a_server_on_every_address_is_tied_to_the_loopback_device(box):
    tie = "s = socket.socket(); print(s.getsockopt(1, socket.SO_BINDTODEVICE, 16)[:2].decode())"
    assert works(box, probe(tie)) == "lo"
    refused(box, probe("socket.socket().setsockopt(1, socket.SO_BINDTODEVICE, b'')"))


def test_a_running_command_never_reads_a_secret_that_the_host_adds(box, workspace):
    process = box.spawn("echo waiting; read; cat .env", stdin=subprocess.PIPE)
    read_until(process, b"waiting")
    works(box, "true")  # so that the file is not taken for the first command's own
    (workspace / ".env").write_text("SECRET")
    works(box, "true")
    assert process.collect(timeout=30).returncode == -signal.SIGKILL


def test_a_command_cannot_share_the_port_of_a_server_of_the_host(box, stack):
    server = stack.enter_context(socket.create_server(("127.0.0.1", 0), reuse_port=True))
    join = probe(f"socket.create_server({server.getsockname()}, reuse_port=True)")
    refused(box, join)
    assert subprocess.run(join, shell=True).returncode == 0
