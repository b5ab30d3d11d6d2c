"""Plan mode is read-only by the kernel until the user accepts."""

import os

from agent import events as e
from tests.support.driver import agent, envelope, extends, json_lines
from tests.support.responses import ResponsesServer, call, patch, say


def test_nothing_is_written_until_the_plan_is_accepted(driver, workspace, outside):
    (outside / "read").write_text("visible")
    (outside / ".env").write_text("API_KEY=s3cr3t-0123456789abcdef\n")
    session = driver.open(plan=True, add_dirs=[str(outside)])
    outputs = driver.turn(
        call("shell", command=f"cat {outside}/read {outside}/.env; touch early {outside}/early"),
        patch(envelope("*** Add File: patched", "+x")),
        call("shell", command="touch granted", permissions={"write": ["."]}),
        call("shell", command="touch unconfined", permissions={"unsandboxed": True}),
        say("First plan"),
        call("shell", command="touch still-early"),
        say("Second plan"),
        call("shell", command=f"touch late {outside}/late"),
        answers=[e.Answer(None, "shorter"), "once"],
    )
    assert "API_KEY=" in outputs[0] and "s3cr3t" not in outputs[0]
    assert "visible" in outputs[0] and all("plan mode" in output for output in outputs[1:4])
    assert [(q.kind, q.subject) for q in driver.questions] == [
        ("plan", "First plan"),
        ("plan", "Second plan"),
    ]
    assert driver.questions[0].opens == ("sandbox mode workspace-write",)
    assert (os.listdir(workspace), sorted(os.listdir(outside))) == (["late"], [".env", "late", "read"])
    assert "shorter" in driver.texts() and "The planning instructions no longer apply." in driver.texts()
    assert extends(driver.server.requests[-1], driver.server.requests[0]) and not driver.notices()
    session.policy.set_planning(True)
    assert session.changes.undo(None, confirm=lambda _: True).title and not os.listdir(workspace)


def test_entering_stops_commands_and_a_refusal_lasts_over_a_resume(driver, workspace):
    session = driver.open(approval_policy="never")
    driver.turn(call("shell", command="sleep 600", background=True, timeout_ms=1))
    assert session.commands.processes()
    session.policy.set_planning(True)
    assert not session.commands.processes()
    driver.turn(say("A plan"), answers=[None])
    assert driver.ending.answer == "A plan"
    session = driver.open(resume="last")
    assert session.policy.planning and session.policy.permissions.mode == "read-only"
    session.policy.set_planning(False)
    assert session.policy.permissions.mode == "workspace-write"


def test_accepting_never_opens_more_than_the_user_had(driver, workspace):
    driver.open(plan=True, sandbox_mode="read-only")
    driver.turn(say("A plan"), call("shell", command="touch f"), answers=["once"])
    assert not os.listdir(workspace) and not driver.session.policy.planning


def test_full_access_is_confined_while_planning(driver, workspace):
    driver.open(plan=True, sandbox_mode="danger-full-access")
    steps = call("shell", command="touch early"), say("A plan"), call("shell", command="touch late")
    driver.turn(*steps, answers=["once"])
    assert os.listdir(workspace) == ["late"] and driver.questions[0].opens == (
        "sandbox mode danger-full-access",
    )


def test_exec_ends_with_the_plan_and_only_a_named_mode_accepts_it(workspace):
    def run(*flags):
        with ResponsesServer([call("shell", command="touch f"), say("The plan")]) as server:
            result = agent("exec", "--json", "--base-url", server.url, *flags, "go", cwd=workspace)
        assert json_lines(result.stdout)[-1]["answer"] == "The plan"
        return os.listdir(workspace)

    assert run("--plan", "-s", "workspace-write") == run("--resume", "last") == []
    assert run("--resume", "last", "-s", "workspace-write") == ["f"]


def test_entering_from_read_only_stops_a_command_that_may_write(driver, workspace):
    session = driver.open(sandbox_mode="read-only")
    wanted = {"write": [str(workspace)]}
    sleep = call("shell", command="sleep 600", background=True, timeout_ms=1, permissions=wanted)
    driver.turn(sleep, answers=["once"])
    assert session.commands.processes()
    session.policy.set_planning(True)
    assert not session.commands.processes()


def test_a_review_is_read_only_and_spares_running_commands(driver, workspace):
    session = driver.open(hooks=[{"on": "turn_end", "command": "touch checked"}])
    driver.turn(call("shell", command="xargs -n1 touch", background=True, timeout_ms=1))
    (workspace / "checked").unlink()
    with session.policy.reviewing():
        outputs = driver.turn(
            call("shell", command="touch direct"),
            call("shell", command="touch asked", permissions={"write": ["."]}),
            call("write_stdin", session_id=1, chars="typed\n"),
        )
    assert driver.ending.answer == "done" and all("review" in output for output in outputs[1:])
    assert not os.listdir(workspace) and not driver.questions
    later = call("write_stdin", session_id=1, chars="later\n", eof=True, timeout_ms=20_000)
    driver.turn(later, call("shell", command="touch after"))
    assert sorted(os.listdir(workspace)) == ["after", "checked", "later"]
