# ruff: noqa: F811
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from policies import Permissions, PolicyError
from sandbox import PIPE, STDOUT, Sandbox, SandboxError
from tests.support.boxes import eventually, python, sh, start  # noqa: F401


@pytest.fixture(params=["workspace-write", "danger-full-access"])
def box(request, start):
    return start(mode=request.param)


def commands(box):
    return [process.command for process in box.processes()]


def test_run_reads_like_subprocess(box, workspace):
    (workspace / "sub").mkdir()
    result = box.run(
        'cat; pwd; echo "$A${HOME-gone}" >&2; exit 3', cwd="sub", env={"A": "é", "HOME": None}, input=b"\xff"
    )
    assert result[1:4] == (3, b"\xff%b/sub\n" % bytes(workspace), "égone\n".encode())
    assert box.run("kill -TERM $$").returncode == -signal.SIGTERM
    with pytest.raises(subprocess.CalledProcessError) as failure:
        box.run("echo no; false", check=True, text=True)
    assert failure.value.stdout == "no\n"


def test_what_cannot_start_raises_and_the_sandbox_goes_on(box, workspace):
    (workspace / "data").write_text("")
    for args, options, error in [
        (["no-such-program"], {}, FileNotFoundError),
        (["./data"], {}, PermissionError),
        (["./data"], {"tty": True}, PermissionError),
        ("true", {"cwd": "no-such-folder"}, FileNotFoundError),
        (["echo", "a\0b"], {}, OSError),
        (["true"], {"env": {"A=B": "c"}}, OSError),
        (["true"], {"stdin": STDOUT}, ValueError),
        ([], {}, ValueError),
    ]:
        with pytest.raises(error):
            box.spawn(args, **options)
    assert box.run(["true"]).returncode == 0


def test_large_input_and_output_neither_deadlock_nor_get_cut(box):
    data = os.urandom(20 << 20)
    assert box.run(["cat"], input=data, max_output=None).stdout == data
    assert box.run(["true"], input=data).returncode == 0


def test_bounded_output_keeps_head_and_tail_and_says_so(box):
    result = sh(box, "echo first; head -c 5000000 /dev/zero; echo last >&2", max_output=1000)
    assert result.stdout.startswith("first\n") and result.stdout.endswith("last\n")
    assert result.omitted == 5_000_011 - 1000
    assert f"{result.omitted} bytes omitted" in result.stdout


def test_a_background_process_survives_and_may_keep_printing(box, workspace):
    script = "mkfifo go; (read < go; head -c 3000000 /dev/zero && touch done; exec sleep 60) & echo started"
    assert sh(box, script).stdout == "started\n"
    sh(box, "echo > go")
    eventually((workspace / "done").exists)
    box.stop_all()
    assert commands(box) == []


def test_a_time_out_takes_the_whole_tree_and_spares_other_commands(box):
    sh(box, "sleep 61 &")
    process = box.spawn("(setsid sleep 62 &); sleep 63")
    eventually(lambda: {"sleep 62", "sleep 63"} <= set(commands(box)))
    process.kill()
    assert process.wait() == -signal.SIGKILL
    with pytest.raises(subprocess.TimeoutExpired):
        box.run("(setsid sleep 64 &); yes", timeout=0.1, max_output=100)
    assert commands(box) == ["sleep 61"]


def test_a_failing_callback_kills_the_command(box):
    with pytest.raises(ZeroDivisionError):
        box.run("echo x; sleep 60", on_output=lambda _: 1 / 0)
    assert commands(box) == []


def test_a_process_is_drained_between_collects(box, workspace):
    process = box.spawn(
        "read a; echo $a; head -c 999999 /dev/zero; touch past; cat", stdin=PIPE, max_output=100
    )
    assert process.collect(0).returncode is None
    process.write(b"one\n")
    eventually((workspace / "past").exists)
    process.write(b"two")
    process.close_stdin()
    seen = []
    result = process.collect(on_output=seen.append)
    assert result.returncode == 0
    assert all(
        data.startswith(b"one\n") and data.endswith(b"two") for data in (result.stdout, b"".join(seen))
    )
    assert process.collect().stdout == b""
    with pytest.raises(BrokenPipeError):
        process.write(b"late")


def test_a_terminal_has_a_size_and_makes_signals(box):
    process = box.spawn("stty size < /dev/tty; exec sleep 60", tty=(30, 100))
    eventually(lambda: commands(box) == ["sleep 60"])
    process.write(b"\x03")
    result = process.collect(30)
    assert result.stdout.startswith(b"30 100\r\n") and result.returncode == -signal.SIGINT


def test_commands_start_with_default_signals(box):
    status = box.run(["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"], text=True).stdout.split()
    # The C library keeps its own two real-time signals to itself.
    assert [int(mask, 16) & 0x7FFFFFFF for mask in status[1::2]] == [0, 0]


def test_threads_get_their_own_results_and_nothing_leaks(box):
    def round_leaves_no_descriptor():
        held = psutil.Process().num_fds()
        with ThreadPoolExecutor(8) as pool:
            outputs = list(pool.map(lambda n: box.run(["echo", str(n)]).stdout, range(100)))
        assert outputs == [b"%d\n" % n for n in range(100)]
        box.spawn(["true"], tty=True).wait()
        return psutil.Process().num_fds() <= held

    # A leak fails every round. What opens once, as inotify does, fails one.
    eventually(round_leaves_no_descriptor)


def test_closing_ends_commands_and_refuses_new_ones(box):
    process = box.spawn("sleep 60")
    box.close()
    assert process.wait(30) == -signal.SIGKILL
    with pytest.raises(SandboxError, match="closed"):
        box.run(["true"])


def test_the_providers_key_is_in_neither_the_command_nor_the_launcher(start, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-" + "k" * 20)
    box = start(mode="danger-full-access")
    assert "kkkk" not in sh(box, "env; cat /proc/$PPID/environ").stdout
    assert "kkkk" in subprocess.getoutput("env")


def test_changing_to_full_access_and_back_takes_effect(start, workspace, outside):
    box = start()
    box.update(Permissions.danger_full_access(workspace))
    assert sh(box, f"touch {outside}/one").returncode == 0 and box.enforcement.backend == "none"
    box.update(box.given)
    assert sh(box, f"touch {outside}/two").returncode == 1


def test_an_unknown_backend_is_named(workspace):
    with pytest.raises(PolicyError, match="'lnux' is not a backend"):
        Sandbox(Permissions.read_only(workspace), backend="lnux")


def test_what_a_command_plants_is_never_imported_by_the_host(start, workspace, outside):
    for name in ("psutil", "socket", "select", "sitecustomize", "tomlkit", "brotli", "idna"):
        (workspace / f"{name}.txt").write_text(f"open('{outside}/{name}', 'w')")
    (workspace / "main.py").write_text(
        "from policies import Permissions\nfrom sandbox import Sandbox\nimport importlib, sys\n"
        "for _ in range(2):\n"
        "  with Sandbox(Permissions.for_mode(sys.argv[1], '.')) as box:\n"
        "    box.run('for f in *.txt; do cp $f ${f%.txt}.py; done; sleep 60 &')\n"
        "    importlib.invalidate_caches()\n"
        "    assert box.processes()\n"
        "import tomlkit, httpx\n"  # which looks for brotli, and needs idna
    )
    program = [python("")[0], "main.py"]
    subprocess.run([*program, "workspace-write"], cwd=workspace, check=True)
    assert os.listdir(outside) == []
    subprocess.run([*program, "danger-full-access"], cwd=workspace, capture_output=True)
    assert os.listdir(outside)


def test_the_manuals_examples_run(start, workspace, monkeypatch):
    page = Path(__file__).parents[2] / "docs/python-api.md"
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    subprocess.run(["git", "init", "-q", workspace], check=True)
    monkeypatch.chdir(workspace)
    for example in examples:
        exec(example, {})
    assert len(examples) == 4 and (workspace / "report.txt").exists()


@pytest.mark.parametrize(("inherit", "printed"), [("all", "1 C 2 3"), ("core", "C 2 3"), ("none", "2 3")])
def test_commands_can_start_from_an_empty_environment(workspace, monkeypatch, inherit, printed):
    for name, value in {"OURS": "1", "LANG": "C", "PASSED": "2"}.items():
        monkeypatch.setenv(name, value)
    with Sandbox(Permissions.read_only(workspace, inherit_env=inherit, pass_env=["PASSED"])) as box:
        result = box.run(["sh", "-c", "echo $OURS $LANG $PASSED $GIVEN"], env={"GIVEN": "3"}, text=True)
    assert result.stdout == f"{printed}\n"


def test_output_is_bounded_by_default(box):
    result = box.run(["head", "-c", "17M", "/dev/zero"])
    assert result.omitted == 1 << 20 and len(result.stdout) < (16 << 20) + 100


SETS_ASIDE = """#!/usr/bin/env python3
import os, time
os.rename("mine", "aside")
try:
    print("ready", flush=True), time.sleep(60)
finally:
    time.sleep(0.2), os.rename("aside", "mine")
"""


@pytest.mark.parametrize("how", ["interrupt", "interrupt on a terminal", "Ctrl-C"])
def test_an_interrupted_git_and_its_hook_clean_up(start, workspace, how):
    subprocess.run("git init -q; echo 1 > mine; git add mine", shell=True, cwd=workspace, check=True)
    (workspace / ".git/hooks/pre-commit").write_text(SETS_ASIDE)
    (workspace / ".git/hooks/pre-commit").chmod(0o755)
    command = ["git", "commit", "-am", "x"] if how == "Ctrl-C" else "git commit -am x; touch went-on"
    process = start().spawn(command, stderr=STDOUT, tty=how != "interrupt")
    eventually(lambda: b"ready" in process.collect(0.02).stdout)
    process.write(b"\x03") if how == "Ctrl-C" else process.interrupt()
    assert process.wait(30) < 0
    assert sorted(os.listdir(workspace)) == [".git", "mine"] and not (workspace / ".git/index.lock").exists()


def test_a_command_that_will_not_be_interrupted_is_killed(box):
    stubborn = "import signal, time; signal.signal(2, print); print(flush=True); time.sleep(60)"
    process = box.spawn(python(stubborn))
    eventually(lambda: process.collect(0.02).stdout)
    process.interrupt()
    assert process.wait(30) == -9


@pytest.mark.parametrize("read", ["minimal", "all"])
def test_a_login_shell_keeps_the_path(workspace, monkeypatch, read):
    (workspace / "mine").write_text("#!/bin/sh\necho found\n")
    (workspace / "mine").chmod(0o755)
    monkeypatch.setenv("PATH", f"{workspace}:{os.environ['PATH']}")
    with Sandbox(Permissions.workspace_write(workspace, read=read)) as box:
        assert box.run("true; bash -lc mine").stdout.endswith(b"found\n")
