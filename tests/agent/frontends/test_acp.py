"""`agent acp`, driven by the SDK's own client."""

import asyncio
import base64
import json
import os
import sys
from contextlib import asynccontextmanager

import acp
import pytest
from acp import schema as s

from agent.frontends.acp_updates import fenced, text
from tests.support.driver import AGENT, envelope, write_config
from tests.support.growing_server import GROWING
from tests.support.hooks import EACH_KIND, HOOKED_STEPS, OBJECTIONS
from tests.support.responses import ResponsesServer, call, patch, reasoning, say, status


class Editor:
    def __init__(self, *answers):
        self.updates, self.requests, self._answers = [], [], list(answers)
        self.asked = asyncio.Event()

    async def session_update(self, session_id, update, **_):
        self.updates.append(update)

    async def request_permission(self, session_id, tool_call, options, **_):
        self.requests.append((tool_call, options))
        self.asked.set()
        answer = self._answers.pop(0)
        if answer is None:
            await asyncio.Event().wait()
        if isinstance(answer, Exception):
            raise answer
        return s.RequestPermissionResponse(outcome=s.AllowedOutcome(outcome="selected", option_id=answer))

    def of(self, kind):
        return [update for update in self.updates if update.session_update == kind]

    def said(self, kind="agent_message_chunk"):
        return "".join(update.content.text for update in self.of(kind))


@asynccontextmanager
async def connected(editor, server, home):
    command = [*AGENT, "acp", "--base-url", server.url]
    async with acp.spawn_agent_process(editor, *command, env=dict(os.environ), cwd=home) as (connection, _):
        assert (
            await connection.initialize(protocol_version=acp.PROTOCOL_VERSION)
        ).agent_capabilities.load_session
        yield connection


def ask_to_write(folder, name):
    return call("shell", command=f"touch {folder}/{name}", permissions={"write": [str(folder)]})


def test_a_turn_with_approvals_completes_and_the_session_loads_again(workspace, outside, home):
    (workspace / "a.txt").write_text("old\n")
    (workspace / ".claude/skills/release").mkdir(parents=True)
    (workspace / ".claude/skills/release/SKILL.md").write_text("---\ndescription: Cuts one\n---\n")
    steps = [
        [reasoning("Hmm"), call("update_plan", plan=[{"step": "Edit", "status": "in_progress"}])],
        patch(envelope("*** Update File: a.txt", "@@", "-old", "+new")),
        call("shell", command=f"touch {outside}/unasked"),
        *(ask_to_write(outside, name) for name in ("refused", "unknown", "error", "allowed")),
        say("Finished."),
        say("Again."),
    ]

    async def main(server):
        editor = Editor("refuse", "no such option", acp.RequestError.internal_error(), "once")
        async with connected(editor, server, home) as connection:
            session = (await connection.new_session(cwd=str(workspace), mcp_servers=[])).session_id
            assert (
                await connection.prompt(session_id=session, prompt=[text("go")])
            ).stop_reason == "end_turn"
        assert os.listdir(outside) == ["allowed"]
        assert editor.of("available_commands_update")[0].available_commands[-1].name == "release"
        tool_call, options = editor.requests[-1]
        assert f"touch {outside}/allowed" in tool_call.title
        assert f"write {outside})" in tool_call.title
        assert [option.kind for option in options] == [
            "allow_once",
            "allow_always",
            "allow_always",
            "reject_once",
        ]
        assert (editor.said().count("Finished."), editor.said("agent_thought_chunk").strip()) == (1, "Hmm")
        assert editor.of("plan")[0].entries[0].content == "Edit"
        diff = editor.of("tool_call")[0].content[0]
        assert (diff.path, diff.old_text, diff.new_text) == (str(workspace / "a.txt"), "old\n", "new\n")
        endings = {
            u.tool_call_id: u.status for u in editor.updates if u.session_update.startswith("tool_call")
        }
        assert list(endings.values()) == ["completed", *["failed"] * 4, "completed"]

        editor = Editor()
        async with connected(editor, server, home) as connection:
            listed = (await connection.list_sessions(cwd=str(workspace))).sessions
            assert [(info.session_id, info.title) for info in listed] == [(session, "go")]
            with pytest.raises(acp.RequestError):
                await connection.load_session(cwd=str(outside), session_id=session, mcp_servers=[])
            await connection.load_session(cwd=str(workspace), session_id=session, mcp_servers=[])
            await connection.prompt(session_id=session, prompt=[text("/undo")])
            await connection.prompt(session_id=session, prompt=[text("more")])
        assert (editor.said("user_message_chunk"), "Finished." in editor.said()) == ("go", True)
        assert (workspace / "a.txt").read_text() == "old\n"
        assert "Finished." in json.dumps(server.requests[-1]["input"])

    with ResponsesServer(steps) as server:
        asyncio.run(main(server))


def test_a_cancel_refuses_the_open_question_and_the_session_goes_on(workspace, outside, home):
    steps = [
        ask_to_write(outside, "f"),
        status(401, message="Bad key"),
        [call("shell", command="touch f"), call("mcp__An_editor__grow")],
        say("Done."),
    ]
    picture = s.ImageContentBlock(
        type="image", mime_type="image/png", data=base64.b64encode(b"\x89PNG..").decode()
    )
    link = s.ResourceContentBlock(type="resource_link", name="a", uri="file:///a.py")

    async def main(server):
        editor = Editor(None)
        async with connected(editor, server, home) as connection:
            own = s.McpServerStdio(name="An editor", command=sys.executable, args=["-ISc", GROWING], env=[])
            session = (await connection.new_session(cwd=str(workspace), mcp_servers=[own])).session_id
            turn = asyncio.ensure_future(connection.prompt(session_id=session, prompt=[text("go")]))
            await editor.asked.wait()
            await connection.cancel(session_id=session)
            assert (await turn).stop_reason == "cancelled"
            with pytest.raises(acp.RequestError, match="Bad key"):
                await connection.prompt(session_id=session, prompt=[text("fail")])
            with pytest.raises(acp.RequestError, match="base64"):
                await connection.prompt(session_id=session, prompt=[picture.model_copy(update={"data": "a"})])
            with pytest.raises(acp.RequestError, match="must be one of"):
                await connection.set_session_mode(session_id=session, mode_id="danger-full-access")
            await connection.set_session_mode(session_id=session, mode_id="read-only")
            assert (
                await connection.prompt(session_id=session, prompt=[link, picture])
            ).stop_reason == "end_turn"

    with ResponsesServer(steps) as server:
        asyncio.run(main(server))
    assert os.listdir(outside) == os.listdir(workspace) == []
    assert server.requests[-1]["input"][-1]["output"] == "grown"
    assert "file:///a.py" in json.dumps(server.requests[-1]["input"])


def test_text_cannot_close_the_fence_around_it():
    assert fenced("a\n````\n![x](y)\n") == "`````\na\n````\n![x](y)\n`````"


def test_plan_mode_ends_when_the_editor_accepts_the_plan(workspace, home):
    async def main(server):
        editor = Editor("once")
        async with connected(editor, server, home) as connection:
            session = (await connection.new_session(cwd=str(workspace), mcp_servers=[])).session_id
            await connection.set_session_mode(session_id=session, mode_id="plan")
            await connection.prompt(session_id=session, prompt=[text("go")])
        return editor

    steps = [
        call("shell", command="touch early"),
        say("A plan"),
        call("shell", command="touch late"),
        say("ok"),
    ]
    with ResponsesServer(steps) as server:
        editor = asyncio.run(main(server))
    assert os.listdir(workspace) == ["late"] and editor.requests[0][0].kind == "switch_mode"
    assert [update.current_mode_id for update in editor.of("current_mode_update")] == [
        "plan",
        "workspace-write",
    ]


def test_a_subagents_calls_and_questions_carry_its_name(workspace, outside, home):
    async def main(server):
        editor = Editor("once")
        async with connected(editor, server, home) as connection:
            session = (await connection.new_session(cwd=str(workspace), mcp_servers=[])).session_id
            await connection.prompt(session_id=session, prompt=[text("go")])
        return editor

    asking = call("shell", command=f"ls {outside}", permissions={"read": [str(outside)]})
    with ResponsesServer([call("delegate", task="look"), asking, say("Its words"), say("Mine")]) as server:
        editor = asyncio.run(main(server))
    assert editor.requests[0][0].title.startswith("subagent 1: Run this command?")
    done = [update.title for update in editor.of("tool_call_update") if update.status == "completed"]
    assert done == [f"subagent 1: ls {outside}", "subagent 1: look"] and editor.said().strip() == "Mine"


@pytest.mark.slow
def test_a_hook_refuses_a_call_before_the_editor_is_asked(workspace, outside, home):
    write_config('[[hooks]]\non = "before_tool"\ncommand = "echo $((6 * 7))x >&2; exit 2"\n')
    editor = Editor("once")

    async def main(server):
        async with connected(editor, server, home) as connection:
            session = (await connection.new_session(cwd=str(workspace), mcp_servers=[])).session_id
            await connection.prompt(session_id=session, prompt=[text("go")])

    with ResponsesServer([ask_to_write(outside, "f"), say("Finished.")]) as server:
        asyncio.run(main(server))
    assert not editor.requests and not os.listdir(outside) and "42x" in editor.said()
    assert [update.status for update in editor.of("tool_call")] == ["failed"]


def test_each_kind_of_hook_is_heard_in_the_editor(workspace, home):
    async def main(server):
        async with connected(editor, server, home) as connection:
            session = (await connection.new_session(cwd=str(workspace), mcp_servers=[])).session_id
            return await connection.prompt(session_id=session, prompt=[text("go")])

    write_config(EACH_KIND)
    editor = Editor()
    with ResponsesServer(HOOKED_STEPS) as server:
        assert asyncio.run(main(server)).stop_reason == "end_turn"
    assert all(words in str(editor.updates) and words in str(server.requests[-1]) for words in OBJECTIONS)
    assert not editor.requests and sorted(os.listdir(workspace)) == ["f", "tested"]
