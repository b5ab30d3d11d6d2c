"""`AsyncSandbox`."""

import asyncio
import os
import re
import subprocess
import threading

import pytest

from policies import Permissions
from sandbox import AsyncSandbox, SandboxError
from sandbox.async_box import WORKERS
from tests.support.driver import ROOT
from tests.support.responses import Json, ResponsesServer, call, events, say


@pytest.fixture
def with_box(workspace):
    async def opened(work):
        backend = os.environ.get("AGENT_TEST_BACKEND", "auto")
        async with AsyncSandbox(Permissions.workspace_write(workspace), backend=backend) as box:
            await asyncio.wait_for(work(box), 60)

    return lambda work: asyncio.run(opened(work))


def test_run_behaves_as_the_blocking_one_does(with_box, outside):
    async def work(box):
        data, seen = os.urandom(1 << 20), []
        result = await box.run("cat; echo $A >&2; exit 3", input=data, env={"A": "é"})
        assert (result.returncode, result.stdout, result.stderr) == (3, data, "é\n".encode())
        await box.run("echo hi", on_output=lambda piece: seen.append((piece, threading.current_thread())))
        assert seen == [(b"hi\n", threading.main_thread())]
        await box.write_file("a", "text")
        assert (await box.run(["cat", "a"], text=True)).stdout == "text"
        with pytest.raises(subprocess.CalledProcessError) as failed:
            await box.run(["touch", outside / "x"], check=True)
        assert not os.listdir(outside) and failed.value.returncode == 1
        with pytest.raises(subprocess.TimeoutExpired) as late:
            await box.run("sleep 60", timeout=0.05)
        assert late.value.timeout == 0.05 and not box.sync.processes()
        with pytest.raises(FileNotFoundError):
            await box.run(["no-such-program"])
        await box.close()
        with pytest.raises(SandboxError):
            await box.run("true")

    with_box(work)


def test_cancelling_at_any_point_leaves_no_process(with_box):
    async def gone(box):
        while box.sync.processes():  # a killed process takes a moment to go
            await asyncio.sleep(0.01)

    async def work(box):
        started = asyncio.Event()
        script = "setsid sleep 600 & echo go; sleep 600"
        task = asyncio.create_task(box.run(script, on_output=lambda _: started.set()))
        await started.wait()
        assert box.sync.processes()
        task.cancel()
        for delay in (0, 0.001, 0.003):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(box.run(script), delay)
        with pytest.raises(asyncio.CancelledError):
            await task
        with pytest.raises(ZeroDivisionError):
            await box.run(script, on_output=lambda _: 1 / 0)
        await gone(box)

    with_box(work)


@pytest.mark.slow
def test_200_commands_run_at_once_and_are_cancelled_on_a_few_threads(with_box):
    async def work(box):
        await box.run("true")
        before, started = threading.active_count(), asyncio.Semaphore(0)
        descriptors = len(os.listdir("/proc/self/fd"))
        run = lambda: box.run("echo; exec sleep 600", on_output=lambda _: started.release())  # noqa: E731
        tasks = [asyncio.create_task(run()) for _ in range(200)]
        for _ in tasks:
            await started.acquire()
        assert len(box.sync.processes()) == 200
        for task in tasks:
            task.cancel()
        while not all(task.done() for task in tasks):
            assert threading.active_count() <= before + WORKERS
            await asyncio.sleep(0.01)
        assert not box.sync.processes() and len(os.listdir("/proc/self/fd")) < descriptors + 10

    with_box(work)


@pytest.mark.skipif("AGENT_TEST_AGENTS_SDK" not in os.environ, reason="names a Python with openai-agents")
def test_the_manuals_tool_for_the_openai_agents_sdk(workspace, outside):
    (example,) = re.findall(
        r"```py\n(import asyncio\n\nfrom agents.*?)```", (ROOT / "docs/python-api.md").read_text(), re.S
    )
    steps = [call("shell", script=f"touch made {outside}/denied"), say("Finished")]
    with ResponsesServer([Json(events([step])[-1]["response"]) for step in steps]) as server:
        env = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "k", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
        command = [os.environ["AGENT_TEST_AGENTS_SDK"], "-P", "-c", example]
        env |= {"PYTHONPATH": str(ROOT)}
        assert subprocess.check_output(command, cwd=workspace, env=os.environ | env) == b"Finished\n"
    assert (workspace / "made").exists()
    assert f"blocked writing {outside}/denied" in server.requests[-1]["input"][-1]["output"]
