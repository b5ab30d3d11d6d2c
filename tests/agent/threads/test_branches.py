"""Fork and rewind."""

import asyncio
import os

import pytest

from agent import events as e
from agent.frontends.acp_updates import text
from tests.agent.frontends.test_acp import Editor, connected
from tests.support.driver import AGENT, agent, assert_each_call_has_one_output, extends
from tests.support.responses import ResponsesServer, call, say
from tests.support.tmux import Terminal


def three_turns(driver):
    for word in ("alpha", "beta", "gamma"):
        driver.turn(call("shell", command=f"touch {word}"), prompt=f"make {word}")
    return driver.session.changes


def prompts(driver):
    return [said for said in driver.texts() if said.startswith("make ")]


def test_a_rewind_crosses_a_compaction_and_lasts(driver, workspace):
    changes = three_turns(driver)
    driver.session.model.compact()
    driver.session.policy.set("read-only")
    changes.rewind(changes.messages()[1])
    driver.turn(prompt="make delta")
    assert prompts(driver) == ["make alpha", "make delta"] and len(os.listdir(workspace)) == 3
    assert extends(driver.server.requests[-1], driver.server.requests[1])
    session = driver.open("last")
    assert session.policy.permissions.mode == "read-only"
    assert [m.text for m in session.changes.messages()] == ["make alpha", "make delta"]
    assert [x.prompt for x in session.replay() if isinstance(x, e.TurnStarted)] == [
        "make alpha",
        "make delta",
    ]
    session.changes.rewind(session.changes.messages()[0])
    driver.turn(prompt="make epsilon")
    assert prompts(driver) == ["make epsilon"]


def test_only_the_turns_since_the_message_are_undone(driver, workspace):
    changes = three_turns(driver)
    driver.turn(prompt="change nothing")
    (workspace / "mine").touch()
    assert not changes.changed_since(changes.messages()[3])
    while changes.changed_since(changes.messages()[1]):
        changes.undo(None)
    assert sorted(os.listdir(workspace)) == ["alpha", "mine"]


def test_a_fork_of_an_open_thread_goes_its_own_way(driver, workspace):
    three_turns(driver)
    parent = driver.session.thread_id
    assert "no message 9" in agent("fork", "--before", 9, cwd=workspace).stderr
    fork = agent("fork", parent[:8], "--before", 3, "--worktree", cwd=workspace).stdout.strip()
    session = driver.open(fork)
    assert [message.turn for message in session.changes.messages()] == [None, None]
    driver.turn(call("shell", command="touch delta; ls"), prompt="make delta")
    assert prompts(driver) == ["make alpha", "make beta", "make delta"]
    assert "delta\ngamma" in driver.outputs()[-1] and not (workspace / "delta").exists()
    assert_each_call_has_one_output(driver.server.requests[-1])
    driver.open(parent)
    driver.turn(prompt="make epsilon")
    assert prompts(driver) == ["make alpha", "make beta", "make gamma", "make epsilon"]


@pytest.mark.slow
def test_an_editor_forks_a_session(workspace, home):
    async def main(server):
        async with connected(Editor(), server, home) as connection:
            first = (await connection.new_session(cwd=str(workspace), mcp_servers=[])).session_id
            await connection.prompt(session_id=first, prompt=[text("one")])
            second = (await connection.fork_session(session_id=first, cwd=str(workspace))).session_id
            await connection.prompt(session_id=second, prompt=[text("two")])
            await connection.prompt(session_id=first, prompt=[text("three")])

    with ResponsesServer([say("a"), say("b"), say("c")]) as server:
        asyncio.run(main(server))
    one, two, three = (request["input"] for request in server.requests)
    assert two[:-1] == three[:-1] and two[: len(one)] == one and two[-1] != three[-1]


@pytest.mark.slow
def test_rewind_in_the_terminal(workspace):
    steps = [step for n in "123" for step in (call("shell", command=f"touch {n}"), say(f"Made {n}"))]
    with (
        ResponsesServer([*steps, say("Again")]) as server,
        Terminal([*AGENT, "--base-url", server.url], workspace) as terminal,
    ):
        terminal.see("agent in")
        terminal.idle()
        for n in "123":
            terminal.send(f"make {n}")
            terminal.see(f"Made {n}")
            terminal.idle()
        terminal.send("/rewind")
        terminal.see("Go back to before")
        terminal.keys("Down", "Enter")
        terminal.see("The conversation and the files")
        terminal.answer("1")
        terminal.see("Back to before message 2")
        assert os.listdir(workspace) == ["1"]
        terminal.send(" differently")
        terminal.see("Again")
        terminal.idle()
        terminal.send("/redo")
        terminal.answer("1")
        terminal.see('Redid the changes of "make 3"')
        assert sorted(os.listdir(workspace)) == ["1", "2", "3"]
    said = str(server.requests[-1]["input"])
    assert "make 2 differently" in said and "make 1" in said and "make 3" not in said
