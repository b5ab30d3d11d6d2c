"""`--worktree` and `agent apply`."""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from agent import config
from agent.config import checkouts, grants
from agent.worktrees.merge import ApplyError
from agent.worktrees.worktree import Worktree
from policies import Grant, PolicyError
from policies.helpers import helper_command
from sandbox import History, Sandbox
from sandbox.redaction import Redactor
from tests.agent.worktrees.conftest import LINES, sh, snapshot
from tests.support.driver import AGENT, agent, json_lines
from tests.support.responses import ResponsesServer, call, say
from tests.support.tmux import Terminal

EVERY_KIND = r"""
echo more >>src/a; rm old; mkdir old; echo in >old/file; chmod +x b; ln -s src/a link; : >empty
printf 'a\0b' >'bin ary'; printf 'x\r\ny' >crlf.txt; echo '*.txt text eol=lf' >.gitattributes
printf 'x' >$'odd\xff\nname'; git add -A; git commit -qm work; git checkout -qb topic; echo later >>untracked
"""


def new_tree(cwd, **flags):
    return Worktree.new(config.load({"backend": os.environ.get("AGENT_TEST_BACKEND"), **flags}, cwd=str(cwd)))


@contextmanager
def source_box(tree, **options):
    permissions = tree.source_settings.permissions
    backend = tree.source_settings.backend
    with (
        History(permissions) as history,
        Sandbox(permissions, backend=backend, history=history, **options) as box,
    ):
        yield box


@pytest.mark.slow
def test_a_run_starts_from_the_present_state_and_is_applied_whole(project, execute, outside):
    before, status = (
        snapshot(project),
        sh("git --no-optional-locks status -s; git log --oneline --decorate", project),
    )
    script = f"git status -s; git log --oneline --decorate; ls -A; {EVERY_KIND}"
    done = execute(script, "--worktree", "--json", "--fail-on-denial")
    assert done.returncode == 0, done.stdout
    assert json_lines(done.stdout)[-1]["type"] == "turn.completed"
    assert status.replace("?? .env\n", "") in done.output and ".env" not in done.output
    assert snapshot(project) == before
    (tree,) = json.loads(agent("apply", "--list", "--json", cwd=project).stdout)
    assert f"agent apply {tree['id']}" in done.stderr
    assert (
        f"  {tree['files']} files  go\n" in agent("apply", "--list", cwd=project).stdout
        and tree["files"] == 11
    )
    wanted = snapshot(Path(tree["path"]), git=False) | {name: before[name] for name in (".env", "build/out")}

    applied = agent("apply", cwd=project)
    assert applied.returncode == 0, applied.stderr
    assert "+more" in applied.stdout and snapshot(project, git=False) == wanted
    assert not os.path.exists(os.path.dirname(tree["path"]))
    assert agent("undo", cwd=project).returncode == 0 and snapshot(project) == before

    again = execute("cat src/a; pwd", "--resume", "last")
    assert f"unstaged\n{tree['path']}" in again.output and not checkouts.existing()


@pytest.mark.parametrize("flags", [{"read": "all"}, {"backend": "landlock"}])
def test_commands_in_a_worktree_cannot_reach_the_checkout(project, flags):
    (project / "private").write_text("hidden text")
    tree = new_tree(project, hide=[str(project / "private")], add_dirs=[str(project.parent)], **flags)
    settings, before = tree.settings(tree.source_settings), snapshot(project)
    with tree.in_use(), Sandbox(settings.permissions, backend=settings.backend) as box:
        assert not box.run("git log && echo x >src/a && git commit -am mine", check=True).denials
        for script in (
            f"cat {project}/.env",
            f"cat {project}/private || cat private",
            f"echo x >{project}/b",
            f"touch {project}/.git/objects/x",
            "git config core.fsmonitor ./x",
            "mkdir -p .git/hooks; cp b .git/hooks/pre-commit",
            f"ls {config.load({}, cwd=str(project)).home}/worktrees/{tree.id}",
        ):
            assert box.run(script).returncode, script
    assert snapshot(project) == before


def test_the_users_later_edits_are_merged_and_a_conflict_applies_nothing(project):
    (redact := Redactor()).learn(["line 10\nline 11"])
    with (tree := new_tree(project)).in_use(), source_box(tree, redact=redact) as box:
        sh("sed -i s/'line 1$'/theirs/ long.txt; echo theirs >>b; echo x >added", tree.path)
        sh("sed -i s/'line 18'/mine/ long.txt; cp b b.saved; echo mine >>b", project)
        before = snapshot(project)
        with pytest.raises(ApplyError, match="b: both sides changed the same lines"):
            tree.apply(tree.changes(), box)
        assert snapshot(project) == before
        sh("mv b.saved b", project)
        tree.apply(tree.changes(), box)
        assert not tree.changes()
    assert (project / "long.txt").read_text() == LINES.replace("line 1\n", "theirs\n").replace(
        "line 18", "mine"
    )
    assert not os.path.exists(tree.path)


@pytest.mark.parametrize("allowed", [False, True])
def test_a_protected_file_is_asked_about_and_a_no_applies_nothing(project, allowed):
    asked, before = [], snapshot(project)
    with (
        (tree := new_tree(project)).in_use(),
        source_box(tree, ask_change=lambda c: asked.append((c.path, snapshot(project))) or allowed) as box,
    ):
        sh("echo x >>b; rm old; echo {} >src/.mcp.json; chmod +x src/.mcp.json; echo x >z", tree.path)
        if allowed:
            tree.apply(tree.changes(), box)
            assert os.access(project / "src/.mcp.json", os.X_OK) and (project / "z").exists()
        else:
            with pytest.raises(ApplyError, match="Nothing was applied"):
                tree.apply(tree.changes(), box)
            assert snapshot(project) == before
    assert asked == [(str(project / "src/.mcp.json"), before)]
    assert os.path.exists(tree.path) != allowed


def test_apply_neither_replaces_a_secret_nor_follows_a_link(project, outside):
    with (tree := new_tree(project)).in_use(), source_box(tree, ask_change=lambda _: True) as box:
        with Sandbox(tree.settings(tree.source_settings).permissions) as inside:
            inside.run("echo PORT=1 >.env; git add -f .env", check=True)
        with pytest.raises(ApplyError, match=r"\.env: it is hidden"):
            tree.apply(tree.changes(), box)
        sh("rm .env; echo {} >.mcp.json; mkdir out; echo x >out/file", tree.path)
        (project / "out").symlink_to(outside)
        with pytest.raises(ApplyError):
            tree.apply(tree.changes(), box)
    assert not list(outside.iterdir()) and "hunter2" in (project / ".env").read_text()
    assert not (project / ".mcp.json").exists()


def test_a_worktree_stays_while_it_holds_any_work(project):
    with (tree := new_tree(project)).in_use():
        with pytest.raises(PolicyError, match="in use"):
            tree.discard()
        sh("mkdir build __pycache__; echo result >build/data; touch __pycache__/x.pyc", tree.path)
    assert tree.remove() == ["build/data"]
    sh("rm -r build; git stash -q; git stash apply -q", tree.path)
    assert "in a stash" in tree.remove()[0]
    sh("git stash drop", tree.path)
    assert tree.remove() == [] and not os.path.exists(tree.path)


def test_git_settings_in_a_worktree_never_run_outside_the_sandbox(project, outside):
    with (tree := new_tree(project)).in_use():
        program = f"touch {outside}/ran; cat"
        sh(f"git config core.fsmonitor '{program}'; git config filter.x.clean '{program}'", tree.path)
        sh(f"git config filter.x.smudge '{program}'", project)
        sh("echo '* filter=x' >.gitattributes; echo x >>b", tree.path)
        with source_box(tree) as box:
            tree.apply(tree.changes(), box)
    assert (project / ".gitattributes").exists() and not list(outside.iterdir())


@pytest.mark.parametrize(
    "setup",
    [
        "rm -rf .git",
        "rm -rf .git; git init -q",
        "git update-index --split-index; git checkout -q --detach",
        "git init -q src/inner; echo x >src/inner/file",
        "git worktree add -q ../linked; rm -rf ../linked/*; cp -r * ../linked",
    ],
)
def test_every_layout_is_copied_from_a_subfolder(project, setup):
    sh(setup, project)
    top = project.with_name("linked") if "linked" in setup else project
    with (tree := new_tree(top / "src")).in_use():
        source, settings = Path(tree.source), tree.settings(tree.source_settings)
        wanted = {k: v for k, v in snapshot(source, git=False).items() if k not in (".env", "build/out")}
        assert snapshot(Path(tree.path), git=False) == wanted and Path(settings.cwd, "a").exists()
        if (source / ".git").exists():
            listing = "git ls-files --stage; git branch --show-current; git fsck --no-dangling 2>/dev/null"
            assert sh(listing, tree.path) == sh(listing, source)
    assert not os.path.exists(tree.path)


def test_what_a_kill_left_half_made_goes_with_the_next_worktree(project):
    half = Path(new_tree(project).path + ".partial")
    half.mkdir(parents=True)
    new_tree(project)
    assert not half.parent.exists()


def test_no_helper_is_run_from_the_checkout_that_a_worktree_copies(project):
    (project / "helper").touch(0o755)
    tree = new_tree(project)
    with pytest.raises(PolicyError):
        helper_command([str(project / "helper")], tree.settings(tree.source_settings).permissions, os.environ)


def test_a_worktree_has_its_projects_grants(project, home):
    tree = new_tree(project)
    grants.add(str(home / ".agent"), tree.path, [Grant("host", "example.com")])
    for cwd in (tree.path, str(project)):
        assert config.load({}, cwd=cwd).permissions.network.hosts == ("example.com",)


@pytest.mark.slow
def test_a_kill_loses_no_work_and_leaves_nothing_running(project):
    script = "echo work >>b; exec -a worktree-sleeper-$$-" + (mark := os.urandom(4).hex()) + " sleep 60"

    def running():
        return subprocess.run(["pgrep", "-f", f"^worktree-sleeper.*{mark}"], capture_output=True).stdout

    with ResponsesServer([call("shell", command=script)]) as server:
        command = [*AGENT, "exec", "--base-url", server.url, "--worktree", "-s", "workspace-write", "go"]
        with subprocess.Popen(command, cwd=project, stderr=subprocess.DEVNULL) as process:
            while not running():
                assert process.poll() is None
                time.sleep(0.02)
            process.kill()
    deadline = time.monotonic() + 20
    while running():
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert agent("apply", cwd=project).returncode == 0
    assert (project / "b").read_text().endswith("work\n")


@pytest.mark.slow
def test_in_the_terminal(project):
    with ResponsesServer([call("shell", command="echo work >>b"), say("All finished")]) as server:
        script = '"$@" --worktree --base-url "$0"; "$@" apply; echo "exit $?"; read'
        with Terminal(["bash", "-c", script, server.url, *AGENT], project) as terminal:
            terminal.see("This is a worktree")
            terminal.send("go")
            terminal.see("All finished")
            terminal.idle()
            terminal.send("/quit")
            terminal.see("Apply to")
            assert "+work" in terminal.text() and "work" not in (project / "b").read_text()
            terminal.keys("Enter")
            terminal.see("exit 0")
    assert (project / "b").read_text().endswith("work\n")


def test_mistakes_name_their_fix(project):
    assert "no worktree" in agent("apply", cwd=project).stderr
    assert "-s workspace-write" in agent("exec", "--worktree", "go", cwd=project).stderr
