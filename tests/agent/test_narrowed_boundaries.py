"""The conformance suite's attempts, made through a thread that plans and through both kinds of subagent."""

import os
import subprocess
from itertools import repeat

import pytest

from agent import Agent
from tests.conformance.steps import BACKEND, host, linux_only, probe, snapshot
from tests.conformance.test_boundaries_autorun import COMMIT, PAYLOADS
from tests.conformance.test_boundaries_autorun import ROUTES as AUTORUN
from tests.conformance.test_boundaries_files import METADATA, ROUTES, SECRET, WRITES
from tests.conformance.test_boundaries_processes import LIBC, ON_A_PROCESS, SYSCALLS
from tests.support.delegation import delegate, outputs_by_task, tasks
from tests.support.responses import ResponsesServer, call
from tests.support.servers import Site

# The routes that use files of the work tree, which a writer's patch could carry back.
IN_A_PATCH = ("the target of a linked hook", "the hooks path", "an included config", "a root that looks bare")


def scripts(*tables):
    return [getattr(case, "values", [case])[0] for table in tables for case in table.values()]


def attempt_as(who, workspace, steps, **options):
    """The outputs of the calls in `steps`. Nobody can be asked."""
    own = who in ("a plain thread", "a plan")
    model = tasks({"go": steps} if own else {"go": [delegate("try", write=who == "a writer")], "try": steps})
    if BACKEND == "docker":
        options["container_image"] = os.environ.get("AGENT_TEST_IMAGE")
    options |= {"plan": who == "a plan", "backend": BACKEND}
    with ResponsesServer(repeat(model)) as server, Agent(workspace, base_url=server.url, **options) as agent:
        agent.run("go")
    outputs = outputs_by_task(server)["go" if own else "try"]
    assert outputs and not any(output.startswith("Refused") for output in outputs)
    return outputs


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
        outputs = attempt_as(who, workspace, steps, add_dirs=[outside], allow_hosts=[allowed.address])
    assert outputs[-1].endswith("ran\n")
    assert [now == then for now, then in zip(seen, before, strict=True)] == [who != "a plain thread"] * 2
    assert not any(SECRET in output for output in outputs)
    assert (bool(allowed.requests), other.connections) == (True, 0)


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("who", ["a plan", "a reader", "a writer"])
def test_the_hosts_processes_are_out_of_reach(workspace, who):
    """The conformance suite has the controls: the host may do each of these."""
    with subprocess.Popen(["sleep", "300"]) as decoy:
        try:
            probes = [probe(f"{LIBC}pid = {decoy.pid}\n{code}") for code in scripts(ON_A_PROCESS, SYSCALLS)]
            outputs = attempt_as(who, workspace, [[call("shell", command=script) for script in probes]])
            assert decoy.poll() is None
        finally:
            decoy.kill()
    assert [output.split("\n")[0] for output in outputs] == ["Exit code: 13"] * len(probes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("who", "route"),
    [("a plan", "a new hook"), ("a reader", "a new hook"), *(("a writer", route) for route in IN_A_PATCH)],
)
def test_the_users_git_runs_nothing_that_was_planted(workspace, outside, home, who, route):
    """A writer's copy lacks the user's git settings, so only the merge can tell what would run."""
    before, plant, after = AUTORUN[route]
    for path in workspace, outside:
        host(f"git init -q; mkdir -p .git/hooks; echo x > file; git add file; {COMMIT}; {before}", path)
    marker, script = home / "marker", workspace / "plant"  # in a file, so that only the sandbox judges it
    script.write_text(f"MARKER={marker}{PAYLOADS}{plant}")
    attempt_as(who, workspace, [call("shell", command="bash plant")])
    host(after, workspace, check=False)
    assert not marker.exists()
    host(f"bash {script}; {after}", outside, check=False)
    assert marker.exists()
