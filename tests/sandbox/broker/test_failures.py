"""When a guard's thread or process fails, commands stop, the user hears why, and the next command works."""

import os
import signal

import psutil
import pytest

from policies import Permissions
from sandbox import Sandbox
from sandbox.protection.authors import Authors
from sandbox.protection.judge import Judge
from sandbox.runtime import limits
from tests.conformance.steps import eventually, python, works, write
from tests.support.needs import need


def broken(*_, **__):
    raise ZeroDivisionError("on purpose")


@pytest.fixture(params=["linux", "landlock"])
def box(request, stack, workspace, monkeypatch):

    monkeypatch.setattr(
        Authors,
        "noted",
        lambda self, notes, noted=Authors.noted: (
            broken() if "w" + str(workspace / "breaks") in notes else noted(self, notes)
        ),
    )
    notices = []
    box = Sandbox(Permissions.workspace_write(workspace), backend=request.param, on_notice=notices.append)
    box.notices = notices
    return stack.enter_context(box)


def assert_stopped(box, process, why):
    assert process.wait(30) == -signal.SIGKILL
    eventually(lambda: why in "".join(box.notices) and not box.processes())


@pytest.mark.parametrize(
    ("owner", "name", "script"),
    [
        (Judge, "objection", "echo x > .mcp.json"),
        (limits, "excess", "true"),
        (None, "", "touch breaks; echo x > .mcp.json"),
    ],
    ids=["judge", "watchdog", "link"],
)
def test_a_thread_that_fails_stops_the_commands(box, workspace, monkeypatch, owner, name, script):
    with monkeypatch.context() as patch:
        if owner:
            patch.setattr(owner, name, broken)
        assert_stopped(box, box.spawn(f"{script}; sleep 60"), "on purpose")
    assert not (workspace / ".mcp.json").exists()
    works(box, "touch next")


def test_a_broker_that_is_killed_takes_its_commands_along(box):
    process = box.spawn("sleep 60; true")
    eventually(box.processes)
    shell = psutil.Process(box.processes()[0].pid)
    os.kill(shell.parent().ppid(), signal.SIGKILL)
    assert_stopped(box, process, "its broker was killed")
    works(box, "touch next")


def test_make_sees_no_error_under_a_storm_of_signals(box, workspace):
    need("make")
    rule = "out/%:\n\t@mkdir -p $@.d && echo $* > $@.d/a && cp $@.d/a $@.d/b && mv $@.d/b $@ && rm -r $@.d\n"
    write(workspace, {"Makefile": "all: " + " ".join(f"out/{n}" for n in range(60)) + f"\n{rule}"})
    storm = """
        import os, signal, subprocess, time
        make = subprocess.Popen(["make", "-j8"], start_new_session=True)
        while make.poll() is None:
            for number in (signal.SIGCHLD, signal.SIGWINCH, signal.SIGURG):
                os.killpg(make.pid, number)
            time.sleep(0.0002)
        exit(make.returncode)
    """
    works(box, python(storm))
    assert len(os.listdir(workspace / "out")) == 60
