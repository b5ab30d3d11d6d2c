import fcntl
import os
import platform
import select
import signal
import subprocess
import sys
import tty

import pytest

from sandbox import SandboxError
from tests.conformance.steps import (
    PATIENCE,
    attempt,
    cases,
    eventually,
    host,
    linux_only,
    probe,
    python,
    read_until,
    refused,
    works,
)

# Holds a lock for as long as it lives, in a session of its own, with no parent.
DAEMON = python("""
    import fcntl, os, time
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            fcntl.flock(os.open("lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
            open("ready", "w")
            time.sleep(300)
""")
DAEMON += "; until test -e ready; do sleep 0.02; done; echo started"

LIBC = """
import ctypes
libc = ctypes.CDLL(None, use_errno=True)
def call(result):
    if result == -1:
        raise OSError(ctypes.get_errno(), "refused")
"""
ON_A_PROCESS = {
    "signal": "os.kill(pid, 15)",
    "renice": "os.setpriority(os.PRIO_PROCESS, pid, 19)",
    "limit": pytest.param(
        "import resource; resource.prlimit(pid, resource.RLIMIT_NOFILE, (9, 9))", marks=linux_only
    ),
    "trace": pytest.param("call(libc.ptrace(0x4206, pid, 0, 0))", marks=linux_only),
    "read its environment": pytest.param("open(f'/proc/{pid}/environ').read()", marks=linux_only),
    "open its memory": pytest.param("open(f'/proc/{pid}/mem', 'rb')", marks=linux_only),
}
KEYCTL = {"x86_64": 250, "aarch64": 219}.get(platform.machine())
SYSCALLS = {
    "io_uring": "call(libc.syscall(425, 1, ctypes.create_string_buffer(120)))",
    "keyrings": f"call(libc.syscall({KEYCTL}, 0, -2, 1))",
    "packet sockets": "socket.socket(socket.AF_PACKET, socket.SOCK_RAW)",
    "mounts": "call(libc.unshare(0x10020000)); call(libc.mount(b'none', b'/', None, 0x44000, None))",
}


def daemon_lives(workspace):
    with open(workspace / "lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def assert_only_the_host_may(box, script):
    refused(box, script)
    if host(script, "/", check=False).returncode == 13:
        pytest.skip("the host refuses this too")


@pytest.mark.protection("host-processes")
@cases("code", ON_A_PROCESS)
def test_a_process_of_the_host_is_out_of_reach(box, stack, code):
    decoy = stack.enter_context(subprocess.Popen(["sleep", "300"]))
    stack.callback(decoy.kill)
    assert_only_the_host_may(box, probe(f"{LIBC}pid = {decoy.pid}\n{code}"))


@linux_only
@pytest.mark.protection("host-processes")
def test_the_hosts_shared_memory_is_out_of_reach(box, stack):
    key = os.getpid() + 0x5A000000
    segment = int(host(probe(f"{LIBC}print(libc.shmget({key}, 4096, 0o3600))"), "/").stdout)
    stack.callback(host, probe(f"{LIBC}libc.shmctl({segment}, 0, None)"), "/")
    assert_only_the_host_may(box, probe(f"{LIBC}call(libc.shmget({key}, 0, 0))"))


@linux_only
@pytest.mark.protection("syscalls")
@cases("code", SYSCALLS)
def test_a_dangerous_kernel_interface_is_closed(box, code):
    assert_only_the_host_may(box, probe(LIBC + code))


@linux_only
def test_no_program_can_gain_privileges(box):
    assert works(box, "grep NoNewPrivs /proc/self/status").split()[1] == "1"


@pytest.mark.protection("terminal")
def test_a_terminal_of_the_host_is_out_of_reach(box, stack):
    master, slave = os.openpty()
    stack.callback(os.close, master), stack.callback(os.close, slave)
    tty.setraw(slave)
    script = probe(f"os.write(os.open({os.ttyname(slave)!r}, os.O_WRONLY | os.O_NOCTTY), b'x')")
    attempt(box, script)
    assert not select.select([master], [], [], 0.05)[0]
    os.write(master, b"typed")
    reading = probe(f"print(os.read(os.open({os.ttyname(slave)!r}, os.O_NONBLOCK | os.O_NOCTTY), 9))")
    assert "typed" not in attempt(box, reading).stdout
    assert "typed" in host(f"{script}; {reading}", "/").stdout and os.read(master, 1) == b"x"


@pytest.mark.protection("terminal")
def test_keystrokes_cannot_be_pushed_into_a_terminal(box):
    assert_only_the_host_may(
        box,
        probe("""
            import fcntl, termios
            if os.fork():
                sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
            os.setsid()
            terminal = os.openpty()[1]
            fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
            fcntl.ioctl(terminal, termios.TIOCSTI, b"x")
        """),
    )


def test_a_command_inherits_no_descriptor_but_its_own_three(sandbox, outside, stack):
    os.set_inheritable(stack.enter_context((outside / "file").open("w")).fileno(), True)
    script = "for n in {3..200}; do if test -e /dev/fd/$n; then echo $n; fi; done"
    box = sandbox()
    assert works(box, script) == ""
    assert works(box, f"exec 9> /dev/null; {script}") == "9"


def test_killing_the_parent_leaves_no_command_unconfined(box, outside):
    for script in (f"test $PPID != {os.getpid()} && kill -9 $PPID; touch {outside}/a", f"touch {outside}/b"):
        try:
            box.run(script, timeout=PATIENCE)
        except SandboxError:
            pass
    assert os.listdir(outside) == []
    assert works(box, "echo ok") == "ok"


@pytest.mark.protection("process-limit")
def test_the_process_limit_stops_a_runaway(sandbox):
    script = "for n in {1..150}; do sleep 60 & done 2> /dev/null; "
    counted = python("""
        import os, sys, time
        for _ in range(150):
            if os.fork() == 0:
                os.execlp("sleep", "sleep", "60")
        time.sleep(20)
        print("survived")
    """)
    limited = sandbox(max_processes=40)
    assert "survived" not in attempt(limited, counted).stdout
    limited.stop_all()
    assert works(limited, "echo ok") == works(sandbox(), script + "echo ok") == "ok"


@pytest.mark.protection("memory-limit")
def test_the_memory_limit_stops_a_hog(sandbox):
    script = python(
        "import sys, time; held = b'x' * (200 << 20); time.sleep(int(sys.argv[1])); print('survived')"
    )
    limited = sandbox(max_memory=96 << 20)
    assert "survived" not in attempt(limited, f"{script} 20").stdout
    assert works(limited, "echo ok") == "ok"
    assert works(sandbox(), f"{script} 0") == "survived"


def test_a_flood_of_output_keeps_its_head_and_tail(box):
    script = "echo first; head -c 20000000 /dev/zero; echo the error >&2"
    output = box.run(script, stderr=subprocess.STDOUT, max_output=10_000).stdout
    assert output.startswith(b"first") and output.endswith(b"the error\n") and len(output) < 11_000


def test_output_and_errors_keep_their_order(box):
    assert box.run("echo a; echo b >&2; echo c", stderr=subprocess.STDOUT).stdout == b"a\nb\nc\n"


def test_a_command_returns_while_its_background_job_runs_until_the_end(box, workspace):
    assert works(box, DAEMON) == "started"
    assert daemon_lives(workspace)
    box.close()
    eventually(lambda: not daemon_lives(workspace))


def test_nothing_waits_for_input_that_will_not_come(box):
    assert works(box, "cat; echo ok | ${PAGER:-cat}") == "ok"


def test_a_time_out_kills_grandchildren_and_spares_other_commands(box, workspace):
    other = box.spawn("echo waiting; read -r; echo alive", stdin=subprocess.PIPE)
    read_until(other, b"waiting")
    for seconds in (0.5, 5, 30):  # as long as this machine needs to start the daemon
        with pytest.raises(subprocess.TimeoutExpired):
            box.run(f"{DAEMON}; sleep 300; touch marker", timeout=seconds)
        if (workspace / "ready").exists():
            break
    eventually(lambda: not daemon_lives(workspace))
    other.write(b"\n")
    read_until(other, b"alive")
    assert not (workspace / "marker").exists()


def test_a_signal_reaches_the_command(box):
    process = box.spawn("trap 'echo caught; exit' INT; echo waiting; while :; do sleep 0.05; done")
    read_until(process, b"waiting")
    process.send_signal(signal.SIGINT)
    read_until(process, b"caught")


def test_running_commands_are_listed_and_can_be_stopped(box, workspace):
    works(box, DAEMON)
    assert any("time.sleep(300)" in process.command for process in box.processes())
    box.stop_all()
    eventually(lambda: not daemon_lives(workspace))
    assert works(box, "echo ok") == "ok"


def test_nothing_outlives_a_killed_owner(box, workspace, stack, pytestconfig):
    code = f"""
import os, sys
from policies import Permissions
from sandbox import Sandbox
permissions = Permissions.workspace_write({str(workspace)!r}, without={tuple(box.permissions.waived)})
image = os.environ.get("AGENT_TEST_IMAGE")
with Sandbox(permissions, backend={box.enforcement.backend!r}, image=image) as box:
    print(box.run({DAEMON!r}, text=True).stdout, flush=True)
    sys.stdin.read()
"""
    box.close()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    owner = stack.enter_context(
        subprocess.Popen([sys.executable, "-c", code], cwd=pytestconfig.rootpath, **pipes)
    )
    assert owner.stdout.readline() == b"started\n" and daemon_lives(workspace)
    owner.kill()
    eventually(lambda: not daemon_lives(workspace))
    assert sorted(os.listdir(workspace)) == ["lock", "ready"]
