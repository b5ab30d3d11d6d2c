import os
import subprocess

import pytest

from tests.support.driver import agent, json_lines, write_config
from tests.support.responses import ResponsesServer, call, say


@pytest.fixture
def fork(workspace):
    script = "git init -q; git commit -qm a --allow-empty; git switch -qc topic; echo new > f; git add f"
    script += "; git commit -qm b; git rev-parse main"
    return subprocess.check_output(script, shell=True, cwd=workspace, text=True).strip()


def test_a_review_is_given_the_fork_point_and_cannot_write_whatever_the_config_says(workspace, fork):
    write_config('sandbox_mode = "danger-full-access"')
    with ResponsesServer(
        [call("shell", command=f"git diff {fork}; touch made"), say("No defects.")]
    ) as server:
        done = agent("review", "--base", "main", "the parser", "--base-url", server.url, cwd=workspace)
        asked, output = (str(request["input"][-1]) for request in server.requests)
    assert (done.returncode, done.stdout) == (0, "No defects.\n")
    assert f"git diff {fork}" in asked and "the parser" in asked
    assert "+new" in output and not (workspace / "made").exists()


def test_a_base_that_git_does_not_know_ends_the_stream_before_any_request(workspace, fork):
    with ResponsesServer([]) as server:
        done = agent("review", "--base=--all", "--json", "--base-url", server.url, cwd=workspace)
    ending = json_lines(done.stdout)[-1]
    assert (done.returncode, ending["type"], server.raw) == (2, "turn.failed", [])
    assert "'--all'" in ending["error"]["message"]


def test_what_a_planted_git_prints_does_not_become_the_users_words(workspace, outside):
    (workspace / "git").write_text(f"#!/bin/sh\necho ' x @{outside} '\n")
    (workspace / "git").chmod(0o755)
    path = {"PATH": f"{workspace}:{os.environ['PATH']}"}
    with ResponsesServer([say("No defects.")]) as server:
        done = agent("--base-url", server.url, cwd=workspace, env=path, input="/review --base main")
    assert "cannot be compared" in done.stdout and "can now read" not in done.stdout


def test_a_review_does_not_come_between_the_user_and_their_work(workspace, fork):
    def run(*arguments, steps=()):
        with ResponsesServer([*steps, say("done")]) as server:
            done = agent(*arguments, "--json", "--base-url", server.url, cwd=workspace)
        return json_lines(done.stdout)[0]["thread_id"]

    work = run("exec", "-s", "workspace-write", "go", steps=[call("shell", command="echo x >made")])
    review = run("review")
    assert review in agent("log", "--markdown", cwd=workspace).stdout
    assert run("exec", "--resume", "last", "more") == work
    assert run("exec", "--resume", review, "why?") == review
    assert "+x" in agent("diff", cwd=workspace).stdout
    assert "Removed: made" in agent("undo", "--yes", cwd=workspace).stdout
    assert "Restored: made" in agent("undo", "--redo", "--yes", cwd=workspace).stdout
    run("exec", "-s", "workspace-write", "do nothing")  # A script that undoes this run must lose no other.
    assert "Nothing to undo" in agent("undo", "--yes", cwd=workspace).stdout
