"""Only the user widens: not a link, not a command that is left running, and not a grant that is gone."""

import os

import pytest

from agent import events
from agent.events import Answer
from policies import PolicyError
from sandbox import Command, Connection
from tests.support.driver import agent, envelope, write_config
from tests.support.responses import ResponsesServer, call, patch, say


def type_to(session, text):
    return call("write_stdin", session_id=session, chars=text, timeout_ms=200)


@pytest.mark.parametrize("flag", ["--add-dir", "--allow-read"])
def test_a_link_in_the_workspace_does_not_choose_what_a_flag_opens(workspace, outside, home, flag):
    (workspace / "build").symlink_to(outside)
    (home / "mine").symlink_to(outside)
    refused = agent("sandbox", flag, "build", "--", "true", cwd=workspace)
    assert refused.returncode == 2 and "behind a link" in refused.stderr
    assert agent("sandbox", flag, home / "mine", "--", "ls", outside, cwd=workspace).returncode == 0


@pytest.mark.parametrize("flags", [("--output-schema", "link/config.json"), ("-o", "link/config.json")])
def test_exec_follows_no_link_out_of_the_workspace_for_its_own_files(workspace, home, flags):
    (home / ".docker").mkdir()
    (home / ".docker/config.json").write_text(secret := '{"auths": "hunter2"}')
    (workspace / "link").symlink_to(home / ".docker")
    with ResponsesServer([say("{}")]) as server:
        refused = agent("exec", *flags, "--base-url", server.url, "go", cwd=workspace)
        assert (refused.returncode, server.raw) == (2, []) and "link" in refused.stderr
        assert (home / ".docker/config.json").read_text() == secret
        (workspace / "real").mkdir()
        (workspace / "real/config.json").write_text("{}")
        (workspace / "link").unlink()
        (workspace / "link").symlink_to("real")
        assert agent("exec", *flags, "--base-url", server.url, "go", cwd=workspace).returncode == 0


def test_an_instructions_file_that_commands_can_write_is_read_by_the_sandbox(driver, workspace, home):
    (home / ".netrc").write_text("hunter2")
    (workspace / "prompt.md").write_text("Be brief.")
    write_config(f'model_instructions_file = "{workspace}/prompt.md"')
    driver.turn(call("shell", command=f"ln -sf {home}/.netrc prompt.md"))
    assert driver.server.requests[0]["instructions"] == "Be brief."
    with pytest.raises(PolicyError, match="model_instructions_file"):
        driver.server.offer("other")
        driver.session.model.switch("other")
    assert "other" not in (driver.session.model.provider.model, driver.session.settings.model)
    driver.close()
    result = agent("exec", "--base-url", driver.server.url, "go", cwd=workspace)
    assert result.returncode == 2 and b"hunter2" not in b"".join(driver.server.raw)


def test_a_path_that_becomes_a_link_while_the_user_decides_opens_nothing(driver, outside):
    asked, other = outside / "asked", outside / "other"
    asked.mkdir()
    other.mkdir()

    class Answers(list):
        def pop(self, at):
            asked.rmdir()
            asked.symlink_to(other)
            return super().pop(at)

    driver.answers = Answers()
    for scope in ("once", "thread", "project"):
        wanted = {"write": [str(asked)]}
        driver.turn(call("shell", command=f"touch {other}/f", permissions=wanted), answers=[scope])
        assert not os.listdir(other) and driver.ending.answer == "done"
        asked.unlink()
        asked.mkdir()


def test_a_grant_given_once_does_not_cover_what_is_typed_to_that_command_later(driver, outside):
    wanted = {"write": [str(outside)]}
    driver.turn(
        call("shell", command="xargs -n1 touch", background=True, timeout_ms=1, permissions=wanted),
        type_to(1, f"{outside}/refused\n"),
        type_to(1, f"{outside}/allowed\n"),
        call("write_stdin", session_id=1, eof=True, timeout_ms=20_000),
        answers=["once", None, "once"],
    )
    assert os.listdir(outside) == ["allowed"]
    assert [(q.grants, q.scopes) for q in driver.questions[1:]] == [
        ((("write", str(outside)),), ("once",))
    ] * 2


def test_a_line_typed_to_a_shell_in_pieces_meets_the_rules_whole(driver, workspace):
    write_config('[[rules]]\npattern = ["touch", "no"]\ndecision = "deny"\n')
    outputs = driver.turn(
        call("shell", command="bash", background=True, timeout_ms=1),
        type_to(1, "tou"),
        type_to(1, "ch no\n"),
        call("write_stdin", session_id=1, chars="ch yes; exit\n", timeout_ms=20_000),
        answers=["once"],
    )
    assert "deny rule" in outputs[2] and os.listdir(workspace) == ["yes"]


def test_a_revoked_grant_ends_by_the_open_threads_next_turn(driver, workspace, outside):
    wanted = {"write": [str(outside)]}
    driver.turn(
        call("shell", command=f"touch {outside}/a", permissions=wanted),
        call("shell", command="bash", background=True, timeout_ms=1),
        answers=["project"],
    )
    assert agent("policy", "revoke", "--all", cwd=workspace).returncode == 0
    driver.turn(call("shell", command=f"touch {outside}/b"), type_to(1, f"touch {outside}/c\n"))
    assert os.listdir(outside) == ["a"] and "revoked" in driver.notices()
    assert str(outside) not in [text for text in driver.texts() if text.startswith("<permissions")][-1]


def test_a_patch_writes_the_private_temp_folder_as_a_command_does(driver):
    path = f"{driver.open(command='exec').policy.enforcement.temp}/scratch-{os.urandom(6).hex()}.py"
    outputs = driver.turn(
        patch(envelope(f"*** Add File: {path}", "+hello")), call("shell", command=f"cat {path}")
    )
    assert outputs[0].startswith("Applied") and outputs[1].endswith("hello\n")


def test_an_image_that_the_user_names_is_read_but_not_one_that_a_link_leads_to(workspace, outside):
    (outside / "a.png").write_bytes(b"\x89PNG..")
    (workspace / "link.png").symlink_to(outside / "a.png")
    with ResponsesServer([say("seen")]) as server:
        flags = "exec", "--read", "minimal", "--base-url", server.url, "go", "-i"
        assert "Cannot read the image" in agent(*flags, "link.png", cwd=workspace).stderr
        assert agent(*flags, outside / "a.png", cwd=workspace).stdout == "seen\n"


def test_a_question_about_a_host_shows_its_command_and_only_that_hears_the_refusal(driver):
    approvals = driver.open().policy._approvals
    driver.answers[:] = [Answer(None, "use the mirror")]
    # As the gateway asks; nothing is dialled.
    assert not approvals.ask_connection(Connection("example.com", 443, Command(7, "npm ci")))
    assert driver.seen(events.ApprovalDecided)[-1].question.command == "npm ci"
    assert approvals.take_refusals(8) == []
    assert "use the mirror" in approvals.take_refusals(7)[0]


@pytest.mark.parametrize("scope", ["thread", "project"])
def test_the_record_names_a_revoked_grant_once(driver, workspace, scope):
    grants = driver.open().policy.grants
    grants.give(grant := grants.make("host", "example.com"), scope)
    grants.take(grant)
    driver.turn()
    lines = [line.split() for line in agent("log", cwd=workspace).stdout.splitlines() if "revoked" in line]
    assert [line[-4:] for line in lines] == [["revoked", "connect", "to", "example.com"]]


def test_a_variable_that_is_granted_from_outside_the_thread_is_redacted(driver, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "s3cr3t-0123456789")
    policy = driver.open().policy
    write_config('pass_env = ["MY_TOKEN"]')
    policy.set()
    assert driver.turn(call("shell", command="echo $MY_TOKEN"))[0].endswith("[redacted]\n")
    driver.session.model.tell("A command was denied /x/s3cr3t-0123456789")
    driver.turn()
    assert b"s3cr3t" not in b"".join(driver.server.raw)


def test_the_model_can_ask_for_a_part_of_the_host(driver):
    asks = (call("shell", command="true", permissions={"share": [name]}) for name in ("gpu", "disk"))
    outputs = driver.turn(*asks, answers=[None])
    assert [q.grants for q in driver.questions] == [(("share", "gpu"),)] and "one of" in outputs[1]
