import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from agent import events
from agent.events import Answer
from tests.support.driver import extends
from tests.support.needs import need
from tests.support.responses import call


def touch(path, **permissions):
    return call("shell", command=f"touch {path}", permissions=permissions, justification="to save it")


def told(driver):
    return [text for text in driver.texts() if text.startswith("<permissions instructions>")]


def test_a_refusal_returns_the_users_words_and_the_turn_goes_on(driver, outside):
    (output,) = driver.turn(touch(outside / "f", write=[str(outside)]), answers=[Answer(None, "use build/")])
    assert "use build/" in output and driver.ending.answer == "done"
    assert not (outside / "f").exists()
    (question,) = driver.questions
    assert (question.justification, question.grants) == ("to save it", (("write", str(outside)),))


def test_once_opens_one_path_for_one_command(driver, outside, home):
    script = f"touch {outside}/a; touch {home}/b"
    driver.turn(
        call("shell", command=script, permissions={"write": [str(outside)]}),
        touch(outside / "c"),
        answers=["once"],
    )
    assert [path.name for path in outside.iterdir()] == ["a"] and not (home / "b").exists()
    assert len(told(driver)) == 1


def test_a_thread_grant_appends_a_message_and_comes_back_on_resume_only(driver, outside):
    driver.turn(
        touch(outside / "a", write=[str(outside)]),
        touch(outside / "b", write=[str(outside)]),
        answers=["thread"],
    )
    first, second = told(driver)
    assert str(outside) not in first and str(outside) in second
    assert extends(driver.server.requests[-1], driver.server.requests[0])
    driver.open(resume="last")
    driver.turn(touch(outside / "c"))
    driver.open()
    driver.turn(touch(outside / "d"))
    assert sorted(path.name for path in outside.iterdir()) == ["a", "b", "c"]


def test_a_project_grant_reaches_no_other_project_and_no_read_only_thread(driver, outside, tmp_path):
    (tmp_path / "other").mkdir()
    driver.turn(touch(outside / "a", write=[str(outside)]), answers=["project"])
    for name, options in {
        "b": {},
        "c": {"cwd": tmp_path / "other"},
        "d": {"sandbox_mode": "read-only"},
    }.items():
        driver.open(**options)
        driver.turn(touch(outside / name))
    assert sorted(path.name for path in outside.iterdir()) == ["a", "b"]


def test_a_thread_grant_does_not_outlast_a_change_to_read_only(driver, outside):
    driver.turn(touch(outside / "a", write=[str(outside)]), answers=["thread"])
    driver.session.policy.set("read-only")
    driver.turn(touch(outside / "b"))
    assert [path.name for path in outside.iterdir()] == ["a"]


def test_unsandboxed_lasts_once_whatever_the_front_end_answers(driver, outside):
    steps = (
        touch(outside / "a", unsandboxed=True),
        touch(outside / "b"),
        touch(outside / "c", unsandboxed=True),
    )
    driver.turn(*steps, answers=["once", "project"])
    assert [path.name for path in outside.iterdir()] == ["a"]
    assert [(q.unsandboxed, q.scopes) for q in driver.questions] == [(True, ("once",))] * 2


def test_an_allow_rule_skips_the_question_and_opens_nothing(driver, workspace, outside):
    driver.open(approval_policy="untrusted", rules=[{"pattern": ["touch"], "decision": "allow"}])
    driver.turn(touch("a"), touch(outside / "b"), touch(outside / "c", write=[str(outside)]), answers=[None])
    assert (workspace / "a").exists() and not list(outside.iterdir())


def test_untrusted_asks_for_all_but_reads(driver, workspace):
    driver.open(approval_policy="untrusted")
    driver.turn(call("shell", command="ls -l | wc -l"), touch("a"), touch("b"), answers=["once", None])
    assert [question.subject for question in driver.questions] == ["touch a", "touch b"]
    assert [path.name for path in workspace.iterdir()] == ["a"]


def test_on_failure_offers_the_smallest_grant_and_runs_again(driver, outside):
    driver.open(approval_policy="on-failure")
    ordinary, lifted = driver.turn(
        call("shell", command="cat sandbox/missing"), touch(outside / "a"), answers=["once"]
    )
    assert ordinary.startswith("Exit code: 1") and lifted.startswith("Exit code: 0")
    assert [question.grants for question in driver.questions] == [(("write", str(outside)),)]


@pytest.mark.parametrize(
    "options", [{"approval_policy": "never"}, {"command": "exec", "approval_policy": "on-request"}]
)
def test_with_nobody_to_ask_a_question_is_a_refusal(driver, workspace, outside, options):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    driver.open(sandbox_mode="workspace-write", **options)
    outputs = driver.turn(
        touch(outside / "a", write=[str(outside)]), call("shell", command="git reset --hard"), touch("a")
    )
    assert [output.split()[0] for output in outputs] == ["Refused:", "Refused:", "Exit"]
    assert not driver.questions and not list(outside.iterdir())


def test_our_home_cannot_even_be_asked_for(driver, home):
    (output,) = driver.turn(touch(home / ".agent/config.toml", write=[str(home / ".agent")]))
    assert "never opened" in output and not driver.questions


@pytest.fixture
def site():
    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"the page")

    with HTTPServer(("127.0.0.2", 0), Page) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"127.0.0.2:{server.server_port}"
        server.shutdown()


def fetch(site, **more):
    code = f"import urllib.request as r; print(r.urlopen('http://{site}/').read())"
    return call("shell", command=[sys.executable, "-c", code], **more)


def test_a_new_host_holds_the_connection_while_the_user_is_asked(driver, site):
    outputs = driver.turn(
        *[fetch(site) for _ in range(4)], answers=[Answer(None, "not that"), "once", "thread"]
    )
    assert "not that" in outputs[0]
    assert ["the page" in output for output in outputs] == [False, True, True, True]
    assert [question.grants for question in driver.questions] == [(("host", site),)] * 3
    assert driver.seen(events.HostReached)


def test_the_time_out_waits_for_the_user(driver, site):
    class Slow(list):
        def pop(self, index):
            time.sleep(3.2)
            return super().pop(index)

    driver.answers = Slow()
    (output,) = driver.turn(fetch(site, timeout_ms=3000), answers=["once"])
    assert "the page" in output


def test_the_question_says_all_that_a_grant_opens(driver, outside):
    driver.open(hide=[str(outside)])
    refused, _ = driver.turn(
        touch(outside / "new", write=[str(outside / "new")]),
        touch(outside / "new", write=[str(outside)]),
        answers=[None],
    )
    assert "The user must create it" in refused
    assert [q.opens for q in driver.questions] == [(f"read and write {outside} (hidden until now)",)]


def test_an_unsandboxed_command_finds_no_program_that_a_command_could_write(
    driver, workspace, outside, monkeypatch
):
    (workspace / "bin").mkdir()
    (workspace / "bin/uname").write_text("#!/bin/sh\necho planted")
    (workspace / "bin/uname").chmod(0o755)
    (outside / "linked").symlink_to(workspace / "bin")
    (workspace / "hop").symlink_to(outside)  # a command can aim this anywhere later
    monkeypatch.setenv("PATH", f"{workspace}/bin:bin::{outside}/linked:{workspace}/hop:/usr/bin:/bin")
    inside, script, listed = driver.turn(
        call("shell", command="uname"),
        call("shell", command="uname; echo $PATH", permissions={"unsandboxed": True}),
        call("shell", command=["uname"], permissions={"unsandboxed": True}),
        answers=["once", "once"],
    )
    assert "planted" in inside and "planted" not in script + listed
    assert script.endswith("\n/usr/bin:/bin\n")


@pytest.mark.parametrize(("scope", "lasts"), [("once", False), ("thread", True)])
def test_a_grant_given_once_ends_with_its_command_daemons_included(driver, outside, scope, lasts):
    tmux = f"{need('tmux')} -f /dev/null"
    started, _ = driver.turn(
        call("shell", command=f"{tmux} new -d sleep 600 && {tmux} ls", permissions={"write": [str(outside)]}),
        call("shell", command=f"{tmux} run-shell 'touch {outside}/later'"),
        answers=[scope],
    )
    assert "1 windows" in started and ("was ended" in started) is not lasts
    assert (outside / "later").exists() is lasts and bool(driver.session.commands.processes()) is lasts
