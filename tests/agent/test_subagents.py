"""Subagents: each has its own context and sandbox, and never more than its parent."""

import json
import os
import socket
import sys
import threading
import time
from itertools import repeat
from pathlib import Path

import jsonschema
import psutil
import pytest

from agent import Agent, AgentError, Limits
from agent import events as e
from agent.config import checkouts
from tests.support.delegation import delegate, outputs_by_task, tasks
from tests.support.driver import ROOT, agent, json_lines, write_config
from tests.support.responses import Reply, ResponsesServer, call, say, status
from tests.support.servers import Site

BACKEND = os.environ.get("AGENT_TEST_BACKEND", "auto")


def shell(command, **arguments):
    return call("shell", command=command, **arguments)


def sleeping(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", marker]]


def until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def run(workspace):
    """Runs the task "go" of the scripts. Returns the outputs of each task's calls."""

    def run(scripts, answers=(), limits=None, then=lambda agent: None, **options):
        answers, run.events, run.questions = list(answers), [], []

        def approve(question):
            run.questions.append(question)
            return e.Answer(answers.pop(0))

        with ResponsesServer(repeat(tasks(scripts))) as run.server:
            options = {"base_url": run.server.url, "backend": BACKEND} | options
            with Agent(workspace, approve=approve, on_event=run.events.append, **options) as run.agent:
                run.ending = run.agent.run("go", limits=limits)
                then(run.agent)
        return outputs_by_task(run.server)

    return run


def test_they_run_side_by_side_and_only_their_answers_come_back(run):
    all_asked = threading.Barrier(3, timeout=60)

    def answer(name):
        def step(request):
            all_asked.wait()
            return Reply([say(f"answer {name}")], 1000)

        return [step]

    go = [Reply([delegate(name) for name in "abc"], 50), Reply([say("done")], 50)]
    assert run({"go": go} | {name: answer(name) for name in "abc"})["go"] == [f"answer {n}" for n in "abc"]
    child = run.server.requests[1]
    assert '"go"' not in json.dumps(child["input"]) and "delegate" not in json.dumps(child["tools"])
    assert run.ending.usage.input_tokens == 3100
    done = [event.item for event in run.events if isinstance(event, e.ItemCompleted)]
    assert sorted(item.name for item in done if isinstance(item, e.Subagent)) == [
        f"subagent {n}" for n in "123"
    ]
    assert [item.text for item in done if isinstance(item, e.AgentMessage)] == ["done"]


@pytest.mark.parametrize("write", [False, True])
def test_a_subagent_has_no_more_than_its_parent(run, workspace, outside, home, write):
    added = outside / "added"
    added.mkdir()
    (added / "notes").write_text("open-notes\n")
    for folder in workspace, added:
        (folder / ".env").write_text("API_KEY=s3cr3t-0123456789abcdef\n")
    (workspace / "hidden").write_text("s3cr3t\n")
    (outside / "closed").write_text("s3cr3t\n")

    def widen_the_files(request):
        write_config(f'allow_read = ["{outside}"]')
        return delegate("look", write=write)

    look = [
        shell(f"cat {added}/notes {added}/.env .env hidden {workspace}/hidden {outside}/closed"),
        shell(f"touch {workspace}/f {added}/f {home}/f; echo planted > ~/.bashrc"),
        shell(f"touch {added}/f", permissions={"write": [str(added)]}),
        shell(f"touch {added}/f", permissions={"unsandboxed": True}),
        delegate("deeper"),
    ]
    go = [widen_the_files, shell(f"cat ~/.bashrc; touch {added}/control")]
    outputs = run({"go": go, "look": look}, add_dirs=[added], hide=["hidden"])
    assert "open-notes" in outputs["look"][0] and "s3cr3t" not in outputs["look"][0]
    assert all("Refused: a subagent" in output for output in outputs["look"][2:4])
    assert "no tool 'delegate'" in outputs["look"][4] and "planted" not in outputs["go"][1]
    assert sorted(os.listdir(added)) == [".env", "control", "notes"] and not run.questions
    assert not (workspace / "f").exists() and not (home / "f").exists()


@pytest.mark.parametrize("options", [{"plan": True}, {"sandbox_mode": "read-only"}])
def test_no_subagent_writes_for_a_thread_that_cannot(run, options):
    assert "cannot write" in run({"go": [delegate("edit", write=True)]}, [None], **options)["go"][0]


def test_it_is_confined_under_full_access_too(run, workspace):
    run(
        {"go": [delegate("a"), shell("touch control")], "a": [shell("touch f")]},
        sandbox_mode="danger-full-access",
    )
    assert os.listdir(workspace) == ["control"]


@pytest.mark.parametrize("scope", ["once", "thread", None])
def test_its_question_has_its_name_and_a_lasting_grant_is_the_threads(run, outside, scope):
    (outside / "f").write_text("granted")
    read = f"cat {outside}/f"
    scripts = {"go": [delegate("a"), shell(read)], "a": [shell(read, permissions={"read": [str(outside)]})]}
    outputs = run(scripts, [scope])
    assert [question.agent for question in run.questions] == ["subagent 1"]
    assert ["granted" in outputs[task][-1] for task in ("a", "go")] == [bool(scope), scope == "thread"]


def test_writers_changes_are_merged_and_undone_with_the_turn(run, workspace):
    lines = [f"{number}\n" for number in range(20)]
    (workspace / "f").write_text("".join(lines))
    both_copied = threading.Barrier(2, timeout=60)

    def edit(script):
        return [lambda request: (both_copied.wait(), shell(script))[1]]

    def undo(agent):
        assert (workspace / "f").read_text() == "".join(["first\n", *lines[1:19], "last\n"])
        assert (workspace / "new").exists() and not checkouts.existing()
        agent.session.changes.undo(None, confirm=lambda preview: True)

    scripts = {"a": edit("sed -i '1s/.*/first/' f; touch new"), "b": edit("sed -i '$s/.*/last/' f")}
    outputs = run(scripts | {"go": [[delegate("a", write=True), delegate("b", write=True)]]}, then=undo)
    assert all("were applied" in output for output in outputs["go"])
    assert (os.listdir(workspace), (workspace / "f").read_text()) == (["f"], "".join(lines))


@pytest.mark.parametrize("cause", ["conflict", "refusal", "failure"])
def test_work_that_is_not_applied_is_kept(run, workspace, cause):
    (workspace / "f").write_text("old\n")

    def end(request):
        if cause == "conflict":
            (workspace / "f").write_text("the user's\n")
        return status(400, "invalid_api_key") if cause == "failure" else say("edited")

    scripts = {"go": [delegate("a", write=True)], "a": [shell("echo theirs > f; touch new"), end]}
    options = {"approval_policy": "untrusted"} if cause == "refusal" else {}
    (output,) = run(scripts, ["once", None], **options)["go"]
    (kept,) = checkouts.existing()
    assert f"agent apply {kept.id}" in output and Path(kept.path, "f").read_text() == "theirs\n"
    assert os.listdir(workspace) == ["f"] and "theirs" not in (workspace / "f").read_text()


@pytest.mark.parametrize("backend", ["auto", "landlock"][: 1 + (sys.platform == "linux")])
def test_the_threads_ports_do_not_keep_a_subagent_from_starting(run, backend):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        published, forwarded = one.getsockname()[1], other.getsockname()[1]
    with Site() as site:
        steps = [
            shell(f"python3 -c 'import urllib.request as r; r.urlopen(\"http://127.0.0.1:{forwarded}\")'"),
            shell("true", permissions={"publish": [published]}),
        ]
        ports = {"publish": [published], "forward": [f"{forwarded}={site.address}"]}
        outputs = run({"go": [delegate("a")], "a": steps}, backend=backend, **ports)
    assert site.requests and outputs["go"] == ["done"] and not run.questions


def test_a_link_that_the_thread_planted_is_not_followed_for_a_subagent(run, outside, home):
    (outside / "instructions").write_text("Be brief.")
    (home / "private").write_text("s3cr3t")
    go = [shell(f"ln -sf {home}/private {outside}/instructions"), delegate("a")]
    outputs = run({"go": go}, add_dirs=[outside], model_instructions_file=outside / "instructions")
    assert "model_instructions_file" in outputs["go"][1] and b"s3cr3t" not in b"".join(run.server.raw)


def test_hooks_guard_a_subagents_calls_and_its_turn_is_not_the_threads(run):
    hooks = [
        {"on": "before_tool", "command": "! grep -q forbidden || { echo not that >&2; exit 2; }"},
        {"on": "turn_end", "command": "! grep -q theirs || exit 2"},
    ]
    outputs = run({"go": [delegate("a")], "a": [shell("echo forbidden"), say("theirs")]}, hooks=hooks)
    assert "not that" in outputs["a"][0] and outputs["go"] == ["theirs"]


def test_steps_are_counted_over_the_whole_tree(run):
    busy = [shell("true")] * 10
    with pytest.raises(AgentError, match="6 steps"):
        run({"go": [[delegate("a"), delegate("b")]], "a": busy, "b": busy}, limits=Limits(max_steps=6))
    assert len(run.server.raw) == 6


def test_cost_is_counted_over_the_whole_tree(workspace):
    def costly(step):
        return Reply([step], 100_000, 0, 0)  # 0.1 dollars

    busy = [costly(shell("true"))] * 10
    scripts = {"go": [costly(delegate("a")), costly(delegate("b"))], "a": [costly(say("ok"))], "b": busy}
    with ResponsesServer(repeat(tasks(scripts))) as server:
        write_config(
            f'model = "m"\nmodel_provider = "p"\n[model_providers.p]\nbase_url = "{server.url}"\n'
            'wire_api = "responses"\nprice = { input = 1, cached_input = 1, output = 1 }'
        )
        done = agent("exec", "--json", "--max-cost", "0.45", "go", cwd=workspace)
    ending = json_lines(done.stdout)[-1]
    assert (ending["error"]["cause"], len(server.raw)) == ("limit", 5)
    assert ending["usage"]["cost"] == pytest.approx(0.5)


@pytest.mark.slow
def test_memory_is_counted_over_the_whole_tree(run):
    hold = 'python3 -c \'import time; held = b"x" * (%d << 20); print("holds", flush=True); time.sleep(%d)\''
    server = shell(f"({hold % (80, 600)} &) | head -1")
    scripts = {"go": [delegate("alone"), server, delegate("beside")]}
    outputs = run(
        scripts | {"alone": [shell(hold % (140, 1))], "beside": [shell(hold % (140, 60))]}, max_memory="220M"
    )
    assert "Exit code: 0" in outputs["alone"][0] and "--max-memory" in outputs["beside"][0]


def test_an_interrupt_stops_them_all(run):
    marker = f"602.{os.getpid()}"

    def interrupt(request):
        until(lambda: len(sleeping(marker)) == 2)
        assert sum(marker in process.command for process in run.agent.session.commands.processes()) >= 2
        run.agent.interrupt()
        return say("too late")

    scripts = {"a": [shell(f"sleep {marker}")], "b": [shell(f"sleep {marker}")], "c": [interrupt]}
    with pytest.raises(AgentError, match="interrupted"):
        run(scripts | {"go": [[delegate(name) for name in "abc"]]})
    assert not sleeping(marker) and len(run.server.raw) == 4


def test_exec_publishes_and_records_their_events(workspace, outside):
    schema = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/events.schema.json").read_text()))
    scripts = {"go": [delegate("a")], "a": [shell("touch f"), say("the child's")]}
    with ResponsesServer(repeat(tasks(scripts))) as server:
        result = agent("exec", "--json", "--fail-on-denial", "--base-url", server.url, "go", cwd=workspace)
    events = json_lines(result.stdout)
    for event in events:
        schema.validate(event)
    own = [event["item"] for event in events if event["type"] == "item.completed"]
    assert [(item["type"], item.get("answer")) for item in own] == [
        ("subagent", "the child's"),
        ("agent_message", None),
    ]
    theirs = [event for event in events if event["type"] == "subagent.event"]
    assert {event["item_id"] for event in theirs} == {own[0]["id"]} and result.returncode == 6
    assert "sandbox.denied" in [event["event"]["type"] for event in theirs]
    assert "[subagent 1] touch f" in agent("log", cwd=workspace).stdout
