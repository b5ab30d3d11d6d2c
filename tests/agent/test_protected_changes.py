"""The question about a change to a protected file."""

import subprocess
import time
from pathlib import Path

import pytest

from agent import config, events
from agent.approvals import Approvals
from agent.events import Answer
from agent.frontends import acp_updates
from agent.frontends.terminal import views
from agent.threads.audit import audit_path
from sandbox import ProtectedChange
from tests.support.driver import AGENT, envelope
from tests.support.responses import call, patch
from tests.support.tmux import Terminal

DIFF = "--- a\n+++ b\n@@ -0,0 +1 @@\n+run \x1b[8mthis\n"


def approvals(workspace, answer, ceiling=config.ceiling.PATH, **flags):
    seen = []
    settings = config.load(flags, cwd=str(workspace), requirements=str(ceiling))
    return Approvals(
        settings,
        (),
        ask=answer and (lambda _: answer),
        emit=seen.append,
        enforce=None,
        enforced=lambda: settings.permissions,
    ), seen


@pytest.mark.parametrize(
    ("policy", "answer", "lands"),
    [
        *((policy, Answer("once"), True) for policy in ("untrusted", "on-failure", "on-request")),
        ("never", Answer("once"), False),
        ("untrusted", None, False),
        ("on-request", Answer("thread"), False),
        ("on-request", Answer(None, "leave my hooks"), False),
    ],
)
def test_only_a_yes_for_once_lets_a_change_land(workspace, policy, answer, lands):
    asker, seen = approvals(workspace, answer, approval_policy=policy)
    assert asker.ask_change(ProtectedChange(f"{workspace}/.envrc", "direnv runs it", DIFF)) is lands
    assert seen[-1].question.subject == DIFF and not asker.grants
    told = "".join(asker.take_refusals())
    assert (".envrc" in told) is not lands and (not answer or answer.message in told)


def test_the_ceiling_bounds_a_change(workspace, outside):
    (outside / "ceiling.toml").write_text(f'hide = ["{workspace}/.envrc"]')
    asker, _ = approvals(workspace, Answer("once"), outside / "ceiling.toml")
    assert not asker.ask_change(ProtectedChange(f"{workspace}/.envrc", "", DIFF))
    assert asker.ask_change(ProtectedChange(f"{workspace}/.mcp.json", "", DIFF))


def test_the_diff_and_the_path_are_shown_as_text():
    question = events.Question("change", DIFF, "direnv runs it", opens=("/w/\x1b[2J.envrc",))
    terminal = "\n".join(line.plain for line in views.question(question, 100, 50))
    call = acp_updates.permission(question, "1")[0]
    for shown in terminal, call.title + call.content[0].content.text:
        assert r"+run \x1b[8mthis" in shown and r"/w/\x1b[2J.envrc" in shown and "\x1b" not in shown


@pytest.fixture
def brokered(driver, workspace):
    subprocess.run("git init -q && git config core.hooksPath tools", shell=True, cwd=workspace, check=True)
    if not driver.open().policy.enforcement.brokered:
        pytest.skip("this backend has no broker")
    return driver


def test_a_command_waits_for_the_answer_and_its_time_out_stands_still(brokered, workspace):
    ask = brokered._ask
    brokered._ask = lambda question: (time.sleep(0 if brokered.questions else 1.2), ask(question))[1]
    brokered.open()
    allowed, refused = brokered.turn(
        call("shell", command="echo one > .envrc; cat .envrc", timeout_ms=1000),
        call("shell", command="echo two > .envrc"),
        answers=["once", Answer(None, "keep the first")],
    )
    assert [(q.kind, q.scopes) for q in brokered.questions] == [("change", ("once",))] * 2
    assert "-one\n+two\n" in brokered.questions[1].subject and (workspace / ".envrc").read_text() == "one\n"
    assert "waits for the user's yes" in brokered.texts()[0]
    assert allowed.startswith("Exit code: 0") and "keep the first" in refused
    assert (
        "keep the first"
        in Path(audit_path(brokered.session.settings.home, brokered.session.thread_id)).read_text()
    )


def test_on_failure_does_not_ask_again_after_a_no(brokered, workspace):
    brokered.open(approval_policy="on-failure")
    brokered.turn(call("shell", command="echo ran >> log; echo x > .envrc"), answers=[None, "once"])
    assert len(brokered.questions) == 1 and (workspace / "log").read_text() == "ran\n"


@pytest.mark.parametrize("policy", ["untrusted", "on-request"])
def test_a_patch_to_protected_files_asks_once(brokered, workspace, outside, policy):
    paths = [workspace / name for name in (".vscode/tasks.json", "tools/pre-commit", "plain")] + [
        outside / "f"
    ]
    text = envelope(*(line for path in paths for line in (f"*** Add File: {path}", "+run me")))
    brokered.open(approval_policy=policy)
    brokered.turn(patch(text), answers=[None])
    assert not any(path.exists() for path in paths)
    brokered.turn(patch(text), answers=["once"])
    assert [path.read_text() for path in paths] == ["run me\n"] * 4
    _, asked = brokered.questions
    assert asked.subject.count("+run me") == 4 and "is protected: " in asked.reason
    assert asked.opens[:2] == tuple(f"this one change to {path}" for path in paths[:2])


def test_a_harmless_patch_to_a_protected_file_asks_nothing(brokered, workspace):
    brokered.turn(
        patch(envelope("*** Update File: .git/config", "@@", "+[pull]", "+\trebase = true", " [core]"))
    )
    assert "rebase = true" in (workspace / ".git/config").read_text() and not brokered.questions


def test_agent_sandbox_asks_on_a_terminal(brokered, workspace):
    script = r"printf 'one\033[8m\n' > .envrc; echo two > .mcp.json"
    with Terminal([*AGENT, "sandbox", "--", script], workspace) as terminal:
        assert r"| +one\x1b[8m" in terminal.see("[y/N]")
        terminal.send("y")
        terminal.see("[y/N]", 2)
        terminal.send("")
        terminal.see("[exit ")
    assert (workspace / ".envrc").exists() and not (workspace / ".mcp.json").exists()
