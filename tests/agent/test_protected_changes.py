"""The question about a change to a protected file."""

import pytest

from agent import config, events
from agent.approvals import Approvals
from agent.events import Answer
from agent.frontends import acp_updates
from agent.frontends.terminal import views
from sandbox import ProtectedChange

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
    told = "".join(asker.end_command())
    assert (".envrc" in told) is not lands and (not answer or answer.message in told)


def test_the_ceiling_bounds_a_change(workspace, outside):
    (outside / "ceiling.toml").write_text(f'hide = ["{workspace}/.envrc"]')
    asker, _ = approvals(workspace, Answer("once"), outside / "ceiling.toml")
    assert not asker.ask_change(ProtectedChange(f"{workspace}/.envrc", "", DIFF))
    assert asker.ask_change(ProtectedChange(f"{workspace}/.mcp.json", "", DIFF))


def test_the_diff_and_the_path_are_shown_as_text():
    question = events.Question("change", DIFF, "direnv runs it", path="/w/\x1b[2J.envrc")
    terminal = "\n".join(line.plain for line in views.question(question, 100, 50))
    call = acp_updates.permission(question, "1")[0]
    for shown in terminal, call.title + call.content[0].content.text:
        assert r"+run \x1b[8mthis" in shown and r"/w/\x1b[2J.envrc" in shown and "\x1b" not in shown
