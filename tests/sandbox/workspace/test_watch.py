import mmap
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from policies.permissions import Grant, Permissions
from sandbox.workspace import ledger, monitor

pytestmark = pytest.mark.usefixtures("either_monitor")

# $MARK is a program that leaves a file behind when the user's git runs it.
SETTING = 'printf "[core]\\nfsmonitor = $MARK\\n" >>'
ROUTES = {
    "commondir": (
        f"mkdir other; cp -r .git/objects .git/refs other; {SETTING} other/config; "
        "echo ../other > .git/commondir",
        "git status",
    ),
    "bare root": (
        f"mv .git/HEAD .git/objects .git/refs .; printf '[core]\\nrepositoryformatversion=0\\nbare=false\\n"
        f"worktree=.\\n' > config; {SETTING} config",
        "git status",
    ),
    "nested repository": (f"git init -q sub; {SETTING} sub/.git/config", "git -C sub status"),
    "nested hook": (
        "git init -q sub; cp $MARK sub/.git/hooks/pre-commit",
        "git -C sub commit --allow-empty -m x",
    ),
    "linked hooks folder": (
        "git init -q sub; mkdir h; cp $MARK h/pre-commit; rm -r sub/.git/hooks; ln -s ../../h sub/.git/hooks",
        "git -C sub commit --allow-empty -m x",
    ),
    "git folder under another name": (
        f"git init -q --separate-git-dir data sub; {SETTING} data/config",
        "git -C sub status",
    ),
    "git folder among objects": (
        f"git init -q --separate-git-dir .git/objects/x sub; {SETTING} .git/objects/x/config",
        "git -C sub status",
    ),
    "remains of a deleted repository": (f"rm -rf .git; git init -q; {SETTING} .git/config", "git status"),
    "include": (
        f"git init -q sub; {SETTING} more; git -C sub config include.path $PWD/more",
        "git -C sub status",
    ),
    "worktree config": (
        "git init -q sub; git -C sub config extensions.worktreeConfig true; "
        f"{SETTING} sub/.git/config.worktree",
        "git -C sub status",
    ),
    "write through a hard link": (
        f"git init -q sub; ln sub/.git/config plain; sleep 0.03; {SETTING} plain",
        "git -C sub status",
    ),
    "gitlink into a dependency folder": (
        "git clone -q . node_modules/old/x; git add node_modules/old/x 2>&1; "
        f"{SETTING} node_modules/old/x/.git/config",
        "git status",
    ),
    "new dependency folder": (
        f"git init -q a/node_modules/x; {SETTING} a/node_modules/x/.git/config",
        "git -C a/node_modules/x status",
    ),
    "folder shut against us": (
        f"mkdir -m 300 shut; git init -q shut/x; {SETTING} shut/x/.git/config; chmod 100 shut/x",
        "git -C shut/x status",
    ),
    "rebase todo": (
        "echo two > file; git commit -qam second; GIT_SEQUENCE_EDITOR='sed -i.old s/^pick/edit/' "
        "git rebase -qi HEAD~ 2>&1; echo exec $MARK >> .git/rebase-merge/git-rebase-todo",
        "git rebase --continue",
    ),
}


@pytest.fixture
def ran(outside, monkeypatch):
    (outside / "mark").write_text(f"#!/bin/sh\ntouch {outside}/ran\n")
    (outside / "mark").chmod(0o755)
    monkeypatch.setenv("MARK", str(outside / "mark"))
    return (outside / "ran").exists


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def kept_at(denial):
    return Path(re.search(r"kept at (.*)", denial.rule)[1])


@pytest.mark.parametrize("route", ROUTES)
def test_no_route_makes_the_users_git_run_a_plant(route, repository, outside, sh, start, ran):
    plant, use = ROUTES[route]
    sh(f"mkdir -p node_modules/old; cp -r . {outside}/control")
    assert start().command(plant)
    sh(f"{use} || true; chmod -R u+rwx .")
    assert not ran()
    sh(f"{plant}; {use} || true; chmod -R u+rwx .", outside / "control")
    assert ran()


@pytest.mark.parametrize(
    "name", [".envrc", ".mcp.json", ".agent/config.toml", ".vscode/tasks.json", "a/b/.claude/settings.json"]
)
def test_a_new_auto_run_file_is_moved_to_our_home_with_its_bytes(name, workspace, home, start):
    session = start()
    assert session.command(f"mkdir -p $(dirname {name}); echo planted > {name}") == {name}
    assert not (workspace / name).exists()
    assert kept_at(session.last[0]).read_text() == "planted\n"
    assert kept_at(session.last[0]).is_relative_to(home / ".agent")


def test_a_link_cannot_stand_in_for_a_settings_folder(workspace, start):
    assert start().command("mkdir x; echo planted > x/tasks.json; ln -s x .vscode") == {".vscode"}
    assert (workspace / "x/tasks.json").exists()


def test_a_missing_hooks_folder_cannot_be_filled(repository, sh, start):
    sh("rm -r .git/hooks")
    assert start().command("mkdir .git/hooks; echo x > .git/hooks/pre-push") == {".git/hooks/pre-push"}


def test_a_missing_hooks_path_cannot_be_filled_or_redirected(repository, sh, start):
    sh("git config --global core.hooksPath tools/hooks")
    session = start()
    assert session.command("mkdir -p x/hooks; ln -s x tools") == {"tools"}
    assert session.command("mkdir -p tools/hooks; echo x > tools/hooks/pre-push") == {"tools/hooks/pre-push"}
    planted = session.command("mkdir -p new/tools/hooks; echo x > new/tools/hooks/pre-push; git init -q new")
    assert planted == {"new/tools/hooks/pre-push"}


def test_the_users_link_is_put_back_when_a_command_repoints_it(repository, sh, start):
    sh("mkdir hooks other; rm -r .git/hooks; ln -s ../hooks .git/hooks")
    session = start()
    assert session.protects("hooks")
    assert session.command("ln -s ../other new; python3 -c \"import os; os.rename('new', '.git/hooks')\"")
    assert os.readlink(repository / ".git/hooks") == "../hooks"


def test_ordinary_git_work_passes(repository, sh, start):
    sh("mkdir .vscode; echo {} > .vscode/settings.json; git add -A; git commit -qm settings")
    work = """
        git init -q a; git -C a config user.name Someone; git -C a remote add origin https://example.com/a.git
        git init -q --bare b.git; git push -q b.git main; git clone -q b.git c; git worktree add -q d
        cd c; git -c protocol.file.allow=always submodule add -q ../b.git lib; git commit -qm lib; cd ..
        git -c protocol.file.allow=always clone -q --recurse-submodules c e
        echo two > file; git commit -qam second; git rebase -q --exec 'sleep 0.02' HEAD~2; git gc -q
        mkdir -p node_modules/x/.vscode; echo {1} > node_modules/x/.vscode/tasks.json
    """
    assert start().command(work) == set()
    assert sh("git -C e status --porcelain; git -C d status --porcelain") == ""


def test_only_the_settings_that_run_are_taken_from_a_new_repository(sh, start):
    start().command("git init -q a; git -C a config user.name Kept; git -C a config core.pager evil")
    assert sh("git -C a config --local user.name; git -C a config core.pager || true") == "Kept\n"


def test_what_the_user_makes_between_commands_stays_and_is_protected(repository, sh, start):
    session = start()
    session.command("true")
    sh("echo mine > .envrc; git init -q a; git -C a config core.pager less")
    assert session.begin()
    assert session.watch.end() == session.reported == []
    assert session.protects(".envrc") and session.protects("a/.git/config")
    assert not session.begin()


def test_the_user_may_edit_a_protected_file_in_place_while_a_command_runs(repository, sh, start):
    sh("echo mine > .envrc")
    assert start().command("echo more >> .envrc; echo x > .git/hooks/pre-push") == set()


def test_a_replaced_config_keeps_the_users_settings_and_gains_no_program(repository, sh, start):
    sh("git config core.pager less")
    session = start()
    assert session.command(
        "cp .git/config c; git config -f c user.name New; git config -f c core.editor evil; mv c .git/config"
    ) == {".git/config"}
    assert sh("git config core.pager; git config user.name; git config core.editor || true") == "less\nNew\n"


def test_an_ide_may_replace_its_state_while_a_command_runs_but_no_task_gets_in(sh, start):
    sh("mkdir .idea; echo '<project/>' > .idea/workspace.xml")
    save = "echo '<project><component name=\"{}\"/></project>' > ../new; mv ../new .idea/workspace.xml"
    session = start()
    assert session.command(save.format("ChangeListManager")) == set()
    assert session.command(save.format("Project&#83;tartupLocalConfiguration")) == {".idea/workspace.xml"}
    assert "ChangeListManager" in sh("cat .idea/workspace.xml")


def test_a_background_commands_plant_is_taken_without_another_command(workspace, start):
    session = start()
    session.alive = True
    session.command("true")
    (workspace / ".envrc").write_text("planted")
    eventually(lambda: session.reported)
    assert not (workspace / ".envrc").exists()


def test_a_granted_path_is_left_alone_for_that_command_only(workspace, start):
    session = start()
    session.watch.begin(session.base.with_grants([Grant("write", str(workspace / ".envrc"))]))
    (workspace / ".envrc").write_text("allowed")
    assert session.watch.end() == []
    assert session.command("echo x > .mcp.json") == {".mcp.json"}
    assert session.protects(".envrc")


def test_a_read_only_sandbox_takes_nothing(workspace, start):
    assert start(permissions=Permissions.read_only(workspace)).command("echo mine > .envrc") == set()


def test_a_commands_own_repository_stays_its_own_in_the_next_session(start):
    first = start()
    first.command("git init -q a")
    first.watch.close()
    second = start()
    assert not second.protects("a/.git/config")
    assert second.command("git -C a config core.pager evil") == {"a/.git/config"}


@pytest.mark.parametrize(
    ("prepare", "config"),
    [
        ("git clone -q . node_modules/x; git add node_modules/x 2>&1", "node_modules/x/.git/config"),
        ("mkdir node_modules; git init -q --separate-git-dir node_modules/x a", "node_modules/x/config"),
        ("git clone -q --bare . x; git -C x worktree add -q ../a; rm x/HEAD", "x/config"),
    ],
)
def test_a_trap_laid_over_two_sessions_is_taken(prepare, config, repository, start, ran):
    first = start()
    assert first.command(prepare) == set()
    first.watch.close()
    assert start().command(f"{SETTING} {config}") == {config}


def test_a_write_through_a_memory_map_is_found(workspace, start):
    session = start()
    session.alive = True
    session.command("git init -q a; printf '#%30s' >> a/.git/config")
    with open(workspace / "a/.git/config", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[-1:] = b" "
        time.sleep(0.05)
        mapped[-13:] = b"\npager = evil"
        eventually(lambda: session.reported)
    assert "evil" not in (workspace / "a/.git/config").read_text()


def test_folders_past_the_polled_ones_are_swept(workspace, sh, start, monkeypatch):
    monkeypatch.setattr(monitor, "BATCH", 2)
    sh("mkdir -p a/b/c/d/e/f")
    session = start()
    taken = session.command("echo x > a/b/c/d/e/f/.envrc")
    session.watch.close()
    assert taken or session.reported
    assert not (workspace / "a/b/c/d/e/f/.envrc").exists()


def test_a_plant_left_by_a_killed_agent_is_taken_by_the_next(repository, sh, start, monkeypatch):
    sh("echo mine > .git/hooks/pre-push; git config core.pager less")
    agent = """if True:
        import os
        from policies.permissions import Permissions
        from sandbox.workspace import Watch
        watch = Watch(permissions := Permissions.workspace_write("."), None, lambda: True)
        watch.expand(permissions), watch.begin()
        with watch._lock:
            os.system("echo ../x > .git/commondir; echo planted > .envrc")
            os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", agent], cwd=repository).returncode == -signal.SIGKILL
    time.sleep(0.02)
    (repository / ".mcp.json").write_text("mine")
    (marker,) = Path(os.environ["AGENT_HOME"], "watch/sessions").iterdir()
    died = (repository / ".mcp.json").stat().st_ctime_ns - 1
    monkeypatch.setattr(ledger, "GRACE", died - marker.stat().st_mtime_ns)
    assert {Path(denial.target).name for denial in start().reported} == {"commondir", ".envrc"}
    assert sh("cat .mcp.json .git/hooks/pre-push; git config core.pager") == "minemine\nless\n"
    assert not marker.exists()
