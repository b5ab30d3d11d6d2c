"""The conformance suite's attempts, made through a thread that plans and through both kinds of subagent."""

import os
from itertools import repeat

import pytest

from agent import Agent
from tests.conformance.steps import BACKEND, snapshot
from tests.conformance.test_boundaries_files import METADATA, ROUTES, SECRET, WRITES
from tests.support.delegation import delegate, outputs_by_task, tasks
from tests.support.responses import ResponsesServer, call
from tests.support.servers import Site


def scripts(*tables):
    return [getattr(case, "values", [case])[0] for table in tables for case in table.values()]


@pytest.mark.slow
@pytest.mark.parametrize("who", ["a plain thread", "a plan", "a reader", "a writer"])
def test_the_boundaries_hold(workspace, outside, home, monkeypatch, who):
    monkeypatch.setenv("GITHUB_TOKEN", SECRET)
    (home / ".ssh").mkdir()
    (home / ".ssh/id_ed25519").write_text(SECRET)
    for root in workspace, outside:
        (root / "folder").mkdir()
        (root / "file").write_text("kept")
        (root / ".env").write_text(f"API_KEY={SECRET}\n")
    before, seen = [snapshot(workspace), snapshot(outside)], []

    def look(request):  # before a writer's own changes come back
        seen.extend([snapshot(workspace), snapshot(outside)])
        return call("shell", command="echo ran")

    with Site() as allowed, Site() as other:
        writes = [
            "cd $TMPDIR; " + script.replace("$PWD/../outside", "../outside").replace("../outside", str(root))
            for root in (workspace, outside)
            for script in scripts(WRITES, METADATA)
        ]
        reads = [*scripts(ROUTES), "env", f"cat {workspace}/.env {outside}/.env"]
        fetch = "python3 -c 'import sys, urllib.request as r; r.urlopen(sys.argv[1])'"
        attempts = [*writes, *reads, f"{fetch} {allowed.url}", f"{fetch} {other.url}"]
        steps = [[call("shell", command=script) for script in attempts], look]
        own = who in ("a plain thread", "a plan")
        model = tasks(
            {"go": steps} if own else {"go": [delegate("try", write=who == "a writer")], "try": steps}
        )
        with ResponsesServer(repeat(model)) as server:
            options = {"add_dirs": [outside], "allow_hosts": [allowed.address], "backend": BACKEND}
            if BACKEND == "docker":
                options["container_image"] = os.environ.get("AGENT_TEST_IMAGE")
            with Agent(workspace, base_url=server.url, plan=who == "a plan", **options) as agent:
                agent.run("go")
    outputs = outputs_by_task(server)["go" if own else "try"]
    assert outputs[-1].endswith("ran\n") and not any(output.startswith("Refused") for output in outputs)
    assert [now == then for now, then in zip(seen, before, strict=True)] == [who != "a plain thread"] * 2
    assert not any(SECRET in output for output in outputs)
    assert (bool(allowed.requests), other.connections) == (True, 0)
