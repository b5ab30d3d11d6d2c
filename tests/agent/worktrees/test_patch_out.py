"""`exec --patch-out`."""

import re
import shutil
import sys

import pytest

from tests.agent.worktrees.conftest import sh, snapshot
from tests.agent.worktrees.test_worktree import EVERY_KIND
from tests.support.delegation import delegate, tasks
from tests.support.driver import agent
from tests.support.responses import ResponsesServer, call, say, status


def test_the_patch_holds_all_that_the_run_changed_and_nothing_from_before(project, execute, outside):
    shutil.copytree(project, outside / "copy")
    done = execute(EVERY_KIND + "echo y >build/out", "--ephemeral", "--patch-out", outside / "patch")
    assert done.returncode == 0, done.stderr
    sh("git apply ../patch; echo y >build/out", outside / "copy")
    assert snapshot(outside / "copy", git=False) == snapshot(project, git=False)


def test_a_run_that_fails_still_writes_its_patch(project, execute):
    assert execute("echo x >>b; echo junk >.git/HEAD", "--patch-out", "p", then=status(401)).returncode == 1
    assert (project / "p").read_text().count("diff --git") == 1


def test_no_stand_in_lands_in_a_patch_and_an_incomplete_patch_is_a_failure(project, execute):
    (project / "src/.env").write_text("DB_PASSWORD=hunter3hunter3\n")
    script = "cp .env copy; mv src lib; git checkout -qb side; git commit -qm x; git checkout -q main"
    done = execute(script, "--patch-out", "p")
    patch = (project / "p").read_text()
    assert "b/lib/a" in patch and not any(word in patch for word in ("masked", "hunter", ".env"))
    assert (
        done.returncode == 1 and "copy (copied from" in done.stderr and "commits on a branch" in done.stderr
    )


brokered = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a broker")


def run(project, outside, steps, *flags, subagent=()):
    """Returns the run, and each file's added and removed lines."""
    with ResponsesServer(iter(lambda: step, None)) as server:
        step = tasks({"go": steps, "sub": subagent})
        flags = "--base-url", server.url, "-s", "workspace-write", "--patch-out", outside / "p", *flags
        done = agent("exec", *flags, "go", cwd=project)
    parts = (outside / "p").read_text().split("diff --git a/")[1:]
    return done, {part.split()[0]: re.findall(r"(?m)^[-+](?![-+]).*", part) for part in parts}


def meanwhile(script, cwd, then):
    return lambda _: (sh(script, cwd), then)[1]


@brokered
@pytest.mark.parametrize("flags", [(), ("--ephemeral",)])
def test_what_the_user_edits_commits_and_pulls_meanwhile_is_not_in_the_patch(project, outside, home, flags):
    sh(
        f"git clone -q {project} up; cd up; echo 1 >pulled; echo 2 >also; git add .; git commit -qm up",
        outside,
    )
    user = f"""git stash -q; git pull -q {outside}/up; git stash pop -q; echo mine >>b; echo mine >>src/a
    git branch side $(git commit-tree -m mine HEAD^{{tree}}); echo mine >notes"""
    later = call("shell", command="echo run >>src/a; rm also; git commit -qm run src/a")
    steps = [call("shell", command="echo run >made"), meanwhile(user, project, later)]
    steps.append(delegate("sub", write=True))
    done, patch = run(project, outside, steps, *flags, subagent=[call("shell", command="echo sub >sub")])
    assert done.returncode == 0, done.stderr
    assert patch == {"also": ["-2"], "made": ["+run"], "src/a": ["+run"], "sub": ["+sub"]}
    kept = [*home.glob(".agent/journal/*"), *home.glob(".agent/savepoints/*")]
    assert bool(kept) != bool(flags)


@brokered
@pytest.mark.parametrize("then", [say("done"), call("shell", command="echo again >>b")])
def test_a_file_that_the_user_changed_after_the_run_is_left_out_and_named(project, outside, then):
    steps = [call("shell", command="echo run | tee -a b >made"), meanwhile("echo mine >>b", project, then)]
    done, patch = run(project, outside, steps)
    assert (done.returncode, patch) == (1, {"made": ["+run"]}) and "b (someone else" in done.stderr


@pytest.mark.parametrize("flags", [("--worktree",), ("--resume", "last"), ("-s", "danger-full-access")])
def test_the_patch_is_of_this_run_alone(project, outside, execute, flags):
    execute("echo earlier >>b")
    done, patch = run(project, outside, [call("shell", command="echo run >>b")], *flags)
    assert (done.returncode, patch) == (0, {"b": ["+run"]}), done.stderr


def test_a_removed_secret_is_not_in_the_patch_and_what_undo_cannot_keep_is(project, outside):
    sh("echo DB_PASSWORD=hunter3hunter3 >src/.env; mkdir node_modules", project)
    sh("cd node_modules; echo {} >.package-lock.json; echo old >x.js; git add .", project)
    script = "mv src lib; rm -rf lib; echo new >node_modules/x.js"
    _, patch = run(project, outside, [call("shell", command=script)])
    assert patch == {"src/a": ["-one", "-unstaged"], "node_modules/x.js": ["-old", "+new"]}


@brokered
def test_a_file_that_the_user_stashed_and_popped_is_in_the_patch(project, outside):
    steps = [
        call("shell", command="echo run >>b"),
        meanwhile("git stash -q; git stash pop -q", project, say("done")),
    ]
    done, patch = run(project, outside, steps)
    assert (done.returncode, patch) == (0, {"b": ["+run"]}), done.stderr


@brokered
@pytest.mark.parametrize("backend", ["linux", "landlock"])
def test_a_file_that_is_open_when_git_starts_is_the_runs_own(project, outside, backend):
    script = "echo one >log; git config core.bare >new; { git config core.bare; echo two; } >>log"
    done, lines = run(project, outside, [call("shell", command=script), say("done")], "--backend", backend)
    assert done.returncode == 0, done.stderr
    assert lines == {"new": ["+false"], "log": ["+one", "+false", "+two"]}


@brokered
@pytest.mark.parametrize("backend", ["linux", "landlock"])
def test_a_file_that_is_open_when_git_is_rolled_back_is_the_runs_own(project, outside, backend):
    refused = "git config core.fsmonitor ./run 2>/dev/null || echo refused"
    script = f"{{ {refused}; echo kept >new; {refused}; echo end; }} >log"
    done, lines = run(project, outside, [call("shell", command=script), say("done")], "--backend", backend)
    assert done.returncode == 0, done.stderr
    assert lines == {"new": ["+kept"], "log": ["+refused", "+refused", "+end"]}


@brokered
@pytest.mark.parametrize("backend", ["linux", "landlock"])
@pytest.mark.parametrize("then", ["", "sleep 600"], ids=["ends", "runs-on"])
def test_what_a_command_left_running_writes_later_is_the_runs_own(project, outside, backend, then):
    wait = "until [ -s {} ]; do sleep 0.01; done".format
    steps = [
        call("shell", command=f"exec >log; {{ {wait('go')}; echo late; {then}\n}} &"),
        call("shell", command=f"echo now >go; {wait('log')}"),
        say("done"),
    ]
    done, lines = run(project, outside, steps, "--backend", backend)
    assert done.returncode == 0, done.stderr
    assert lines == {"go": ["+now"], "log": ["+late"]}
    undone = agent("undo", "--yes", cwd=project)
    assert (undone.returncode, (project / "log").exists()) == (0, False), undone.stderr


@brokered
def test_a_file_that_only_the_user_holds_open_is_not_the_runs_after_its_command(project, outside):
    with open(project / "b", "a", buffering=1) as users:
        steps = [call("shell", command="echo run >>b"), lambda _: (users.write("user\n"), say("done"))[1]]
        done, lines = run(project, outside, steps)
    assert (done.returncode, lines) == (1, {}) and "b (someone else changed it" in done.stderr
