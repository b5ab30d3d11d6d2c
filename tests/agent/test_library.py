import os
import re
import socket
import subprocess
import sys
import time
from itertools import repeat
from typing import Literal

import httpx
import psutil
import pytest
from pydantic import BaseModel

from agent import Agent, AgentError, Limits, ToolError
from agent import events as e
from policies import PolicyError
from tests.support.driver import ROOT, json_lines
from tests.support.responses import ResponsesServer, call, say

EXAMPLES = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/library.md").read_text(), re.S | re.M)


class Place(BaseModel):
    city: str


@pytest.fixture
def server():
    with ResponsesServer([]) as server:
        yield server


def outputs(server):
    return [item["output"] for item in server.requests[-1]["input"] if "output" in item]


def running(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", marker]]


def test_typed_functions_are_tools(server, workspace):
    def forecast(place: Place, schema: Literal["short", "long"] = "short", *, days: int = 1) -> dict:
        """The weather."""
        if days > 7:
            raise ToolError("A week at most.")
        return {"city": place.city, "days": days, "schema": schema}

    async def later() -> str:
        return "awaited"

    oslo = {"city": "Oslo"}
    wrong = [{"place": oslo, "days": 9}, {"place": {}}, {"place": oslo, "other": 1}]
    calls = [call("forecast", **arguments) for arguments in ({"place": oslo, "days": "2"}, *wrong)]
    server.steps += [[*calls, call("later")], say("fine")]
    with Agent(workspace, tools=[forecast, later], base_url=server.url) as agent:
        assert agent.run("go").answer == "fine"
    assert outputs(server) == [
        '{"city":"Oslo","days":2,"schema":"short"}',
        "Error: A week at most.",
        "Error: place.city: Field required",
        "Error: other: Extra inputs are not permitted",
        "awaited",
    ]
    (declared,) = (tool for tool in server.requests[0]["tools"] if tool.get("name") == "forecast")
    assert (declared["description"], declared["parameters"]["required"]) == ("The weather.", ["place"])


def test_a_functions_exception_reaches_the_caller_and_not_the_model(server, workspace):
    def broken() -> str:
        raise KeyError("private detail")

    server.steps += [call("broken"), call("broken"), say("again")]
    with Agent(workspace, tools=[broken], base_url=server.url) as agent:
        for turn in (agent.run, lambda prompt: list(agent.stream(prompt))):
            with pytest.raises(KeyError):
                turn("go")
        assert agent.run("go on").answer == "again"
    assert len(outputs(server)) == 2 and b"private detail" not in server.raw[-1]


def test_bad_arguments_are_named(server, workspace):
    def untyped(a): ...

    def shell(): ...

    for options, error, words in [
        ({"tools": [untyped]}, TypeError, "give `a` a type"),
        ({"tools": [lambda: 1]}, TypeError, "cannot be a tool"),
        ({"tools": [shell]}, ValueError, "Two tools"),
        ({"alow_hosts": ["a.example"]}, PolicyError, "allow_hosts"),
    ]:
        with pytest.raises(error, match=words):
            Agent(workspace, base_url=server.url, **options)


@pytest.mark.parametrize("scope", ["once", None, "nobody"])
def test_only_the_callback_widens(server, workspace, outside, scope):
    server.steps += [call("shell", command=f"touch {outside}/f", permissions={"write": [str(outside)]})]
    server.steps += [say("done")]
    approve = None if scope == "nobody" else lambda question: e.Answer(scope)
    with Agent(workspace, approve=approve, base_url=server.url, allow_read=[outside]) as agent:
        agent.run("go")
    assert (outside / "f").exists() is (scope == "once")


@pytest.mark.parametrize("options", [{"plan": True}, {"approval_policy": "untrusted"}, {}])
def test_a_function_needs_approval_where_commands_cannot_write_unasked(server, workspace, options):
    called = []

    def note() -> None:
        called.append(1)

    server.steps += [call("note"), say("done")]
    with Agent(workspace, tools=[note], base_url=server.url, **options) as agent:
        agent.run("go")
    assert bool(called) is not bool(options)


def test_a_failed_turn_raises_and_the_thread_resumes_with_new_tools(server, workspace):
    def added() -> None: ...

    server.steps += [call("shell", command="true"), say("resumed")]
    with Agent(workspace, base_url=server.url) as agent, pytest.raises(AgentError) as raised:
        agent.run("go", limits=Limits(max_steps=1))
    assert raised.value.event.cause == "limit"
    with Agent(workspace, resume=agent.thread_id, tools=[added]) as agent:
        assert list(agent.stream("go on"))[-1].answer == "resumed"
    assert "added" in [tool.get("name") for tool in server.requests[-1]["tools"]]


def test_closing_a_stream_stops_its_command(server, workspace):
    marker = f"600.{os.getpid()}"
    server.steps += [call("shell", command=f"echo up; sleep {marker}"), say("next")]
    with Agent(workspace, base_url=server.url) as agent:
        events = agent.stream("go")
        next(event for event in events if isinstance(event, e.Delta))
        with pytest.raises(RuntimeError, match="in a turn"):
            list(agent.stream("another"))
        events.close()
        assert not running(marker) and agent.run("go on").answer == "next"


def test_importing_the_package_loads_nothing_else():
    code = "import sys, agent; print([m for m in sys.modules if m.startswith(('agent.', 'sandbox'))])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"[]\n"


def test_the_first_example_runs(server, workspace, monkeypatch, capsys):
    server.steps += [call("open_tickets", label="bug"), say("fixed"), say("tested")]
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.chdir(workspace)
    exec(EXAMPLES[0], {})
    assert capsys.readouterr().out.startswith("fixed\n") and "greeting" in outputs(server)[0]


@pytest.mark.slow
def test_the_service_streams_and_a_hang_up_stops_the_turn(outside):
    marker = f"601.{os.getpid()}"

    def model(request):
        if "output" in (last := request["input"][-1]):
            return say(last["output"])
        return call("shell", command=last["content"][0]["text"])

    def until(holds):
        deadline = time.monotonic() + 30
        while not holds():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    (outside / "service.py").write_text(EXAMPLES[1])
    with ResponsesServer(repeat(model)) as server, socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}/tasks", listener.fileno()
        environment = os.environ | {"OPENAI_BASE_URL": server.url, "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-m", "uvicorn", "service:app", "--fd", str(fd)]
        with subprocess.Popen(command, cwd=outside, env=environment, pass_fds=[fd]) as service:
            try:
                reply = httpx.post(url, json={"prompt": "echo $((6 * 7)) > f; cat f"}, timeout=60)
                assert json_lines(reply.text)[-1]["answer"].endswith("42\n")
                with httpx.stream("POST", url, json={"prompt": f"sleep {marker}"}, timeout=60):
                    until(lambda: running(marker))
                until(lambda: not running(marker))
            finally:
                service.kill()
