"""Undo, redo and diff on real folders and real git repositories."""

import os
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agent.threads.checkpoints import CheckpointError, Checkpoints, Conflict, scan, store
from policies import Permissions
from tests.support.driver import Driver, agent
from tests.support.responses import call


def checkpoints_for(workspace, thread="thread", **fields):
    home = os.environ["AGENT_HOME"]
    permissions = Permissions("workspace-write", str(workspace), os.environ["HOME"], home, **fields)
    return Checkpoints(home, str(workspace), thread, permissions)


@pytest.fixture
def checkpoints(workspace):
    return checkpoints_for(workspace)


@contextmanager
def turn(checkpoints, title="a task"):
    checkpoints.begin_turn(title)
    checkpoints.wait()
    yield
    checkpoints.end_turn()


def sh(folder, script):
    return subprocess.run(
        ["bash", "-ec", script], cwd=folder, check=True, capture_output=True
    ).stdout.decode()


def run_turn(checkpoints, folder, script):
    with turn(checkpoints, script):
        sh(folder, script)


@pytest.fixture
def repository(workspace):
    sh(workspace, "git init -q; echo one >a; echo two >b; git add .; git commit -qm first; git branch side")
    return workspace


def picture(folder, skip=()):
    found = {}
    for entry in os.scandir(folder):
        mode = stat.S_IMODE(entry.stat(follow_symlinks=False).st_mode)
        if entry.name in skip:
            continue
        if entry.is_symlink():
            found[entry.name] = os.readlink(entry)
            continue
        os.chmod(entry, mode | 0o500)
        found[entry.name] = mode, picture(entry) if entry.is_dir() else Path(entry).read_bytes()
        os.chmod(entry, mode)
    return found


def stored(home):
    (path,) = (home / ".agent/checkpoints").glob("*.sqlite")
    return path


NAMES = st.sampled_from(["a", "b", "-rf", "s p\tc", 'q"\\\n', "é", os.fsdecode(b"\xff"), ".gitattributes"])
LINES = st.lists(st.sampled_from([b"x\n", b"y\r\n", b"\n", b"z", b"\xff\n", b"-- a\n"]), max_size=25)
CONTENT = LINES.map(b"".join) | st.binary(max_size=80)


def trees(file_modes, folder_modes):
    leaves = st.tuples(st.sampled_from(file_modes), CONTENT) | st.sampled_from(["a", "..", "nowhere"])
    nodes = st.recursive(
        leaves,
        lambda inner: st.tuples(st.sampled_from(folder_modes), st.dictionaries(NAMES, inner, max_size=3)),
        max_leaves=5,
    )
    return st.dictionaries(NAMES, nodes, max_size=4)


def remove(path):
    if path.is_dir() and not path.is_symlink():
        path.chmod(0o700)
        for child in path.iterdir():
            remove(child)
        path.rmdir()
    else:
        path.unlink(missing_ok=True)


def make(folder, tree):
    """Edits in place where it can, as a command would."""
    for path in folder.iterdir():
        node = tree.get(path.name)
        if not isinstance(node, tuple) or path.is_symlink() or path.is_dir() != isinstance(node[1], dict):
            remove(path)
        else:
            path.chmod(0o700)
    for name, node in tree.items():
        path = folder / name
        if isinstance(node, str):
            path.symlink_to(node)
            continue
        if isinstance(node[1], dict):
            path.mkdir(exist_ok=True)
            make(path, node[1])
        else:
            path.write_bytes(node[1])
        path.chmod(node[0])


ANY_TREE = trees([0o644, 0o755, 0o600, 0o444], [0o755, 0o700, 0o555])
PROPERTY = settings(max_examples=40, suppress_health_check=list(HealthCheck))


@PROPERTY
@given(st.lists(ANY_TREE, min_size=2, max_size=4, unique_by=repr))
def test_random_changes_are_undone_and_redone_exactly(workspace, states):
    folder = Path(tempfile.mkdtemp(dir=workspace))
    checkpoints, seen = checkpoints_for(folder), []
    make(folder, states[0])
    seen.append(picture(folder))
    for state in states[1:]:
        with turn(checkpoints):
            make(folder, state)
        if picture(folder) != seen[-1]:
            seen.append(picture(folder))
    for expected in reversed(seen[:-1]):
        assert not checkpoints.undo().skipped
        assert picture(folder) == expected
    assert checkpoints.undo().summary == "Nothing to undo."
    for expected in seen[1:]:
        checkpoints.redo()
        assert picture(folder) == expected
    remove(folder)


def files_only(tree, prefix=""):
    found = {}
    for name, node in tree.items():
        if isinstance(node, tuple) and isinstance(node[1], dict):
            found |= files_only(node[1], f"{prefix}{name}/")
        else:
            found[prefix + name] = node if isinstance(node, str) else (node[0] & 0o100, node[1])
    return found


@PROPERTY
@given(trees([0o644, 0o755], [0o755]), trees([0o644, 0o755], [0o755]))
def test_git_apply_takes_the_diff_of_random_changes(workspace, old, new):
    folder, copy = Path(tempfile.mkdtemp(dir=workspace)), Path(tempfile.mkdtemp(dir=workspace))
    checkpoints = checkpoints_for(folder)
    make(folder, old)
    make(copy, old)
    with turn(checkpoints):
        make(folder, new)
    applied = subprocess.run(["git", "apply", "--allow-empty"], cwd=copy, input=checkpoints.diff())
    assert applied.returncode == 0
    assert files_only(picture(copy)) == files_only(picture(folder))


def test_a_diff_has_a_hunk_for_each_distant_edit_and_leaves_out_ignored_files(checkpoints, repository):
    sh(repository, "seq 100 >n; echo '*.log' >.gitignore")
    run_turn(checkpoints, repository, "sed -i 's/^10$/ten/; /^90$/d' n; echo x >run.log")
    patch = checkpoints.diff()
    assert [line for line in patch.splitlines() if line[:2] == b"@@"] == [
        b"@@ -7,7 +7,7 @@",
        b"@@ -87,7 +87,6 @@",
    ]
    assert checkpoints.changed_paths() == ["n"]
    subprocess.run(["git", "apply", "-R"], cwd=repository, input=patch, check=True)


def test_a_threads_diff_leaves_out_what_the_user_did_between_turns(checkpoints, repository):
    run_turn(checkpoints, repository, "echo 1 >>a")
    sh(repository, "echo mine >>b")
    run_turn(checkpoints, repository, "echo 2 >>a; echo new >c")
    run_turn(checkpoints, repository, "git status")
    assert checkpoints.changed_paths(True) == ["a", "c"]
    assert b" one\n+1\n+2\n" in checkpoints.diff(True)
    assert b" 1\n+2\n" in checkpoints.diff(False)


@pytest.mark.parametrize(
    "damage",
    [
        "rm -rf .git",
        "mv .git moved",
        "find .git -type f -exec chmod u+w {} + -exec truncate -s 0 {} +",
        "find .git/objects -type f -exec chmod u+w {} + -exec shred -x {} +",
        "git branch -D side; git stash clear; git reflog expire --expire=now --all; git gc -q --prune=now",
        "rm -rf .git; git init -q",
        "find .git -depth -exec chmod 0 {} +",
        "rm -rf .git ./*",
    ],
)
def test_history_comes_back_after_git_is_destroyed(checkpoints, repository, damage):
    sh(repository, "echo wip >>b; git stash -q; echo staged >>a; git add a; sleep 0.03")
    state = "git fsck --no-dangling; git for-each-ref; git stash list; git ls-files -s; cat .git/config a b"
    before = sh(repository, state)
    run_turn(checkpoints, repository, damage)
    assert ".git" in checkpoints.undo().restored
    assert sh(repository, state) == before


@pytest.mark.parametrize("damage", ["rm -rf .git", "rm -rf .git/{HEAD,refs,objects,index}"])
@pytest.mark.parametrize("wanted", [True, False])
def test_history_that_a_command_destroys_after_its_turn_is_offered_back(
    checkpoints, repository, damage, wanted
):
    run_turn(checkpoints, repository, "true")
    whole = picture(repository)
    sh(repository, damage)
    wrecked = picture(repository)
    checkpoints.undo(lambda paths: paths == [".git"] and wanted)
    assert picture(repository) == (whole if wanted else wrecked)


def test_a_large_file_that_changes_as_it_is_read_is_stored_under_its_own_digest(home):
    readings = iter([[b"old", b"er"], [b"new", b"er"]])
    with store.transaction(str(home / "store.sqlite")) as opened:
        assert opened.read(opened.put_large(lambda: next(readings))) == b"newer"
        assert not opened.has(store.digest_of(b"older"))


def test_a_nested_repository_comes_back(checkpoints, repository):
    sh(repository, "git clone -q . vendor/inner")
    before = picture(repository / "vendor")
    run_turn(checkpoints, repository, "rm -rf vendor")
    checkpoints.undo()
    assert picture(repository / "vendor") == before


def test_a_linked_worktrees_history_is_repaired_and_other_worktrees_keep_their_commits(repository, outside):
    linked = outside / "linked"
    sh(repository, f"git worktree add -q {linked}")
    checkpoints = checkpoints_for(linked, writable=(str(linked), str(repository / ".git")))
    with turn(checkpoints):
        head = sh(repository, "git commit -q --allow-empty -m other; git rev-parse HEAD")
        tree = sh(repository, "git rev-parse HEAD:a").strip()
        sh(repository, f"rm -f .git/refs/heads/side .git/objects/{tree[:2]}/{tree[2:]}")
    checkpoints.undo()
    assert sh(repository, "git fsck; git rev-parse -q --verify side >/dev/null; git rev-parse HEAD") == head


@pytest.mark.parametrize("ours", ["main", "linked", "subfolder"])
def test_undo_takes_back_this_worktrees_commit_and_no_other(repository, outside, ours):
    sh(
        repository,
        f"mkdir sub; touch sub/a; git add sub; git commit -qm sub; git worktree add -q {outside}/linked",
    )
    folder = {"main": repository, "linked": outside / "linked", "subfolder": repository / "sub"}[ours]
    other = repository if ours == "linked" else outside / "linked"
    state = "git status -sb; git rev-parse HEAD"
    checkpoints, before = (
        checkpoints_for(folder, writable=(str(folder), str(repository / ".git"))),
        sh(folder, state),
    )
    with turn(checkpoints):
        sh(folder, "echo agent >>a; git commit -qam agent")
        theirs = sh(other, f"echo other >>b; git commit -qam other; {state}")
    checkpoints.undo()
    assert (sh(folder, state), sh(other, state)) == (before, theirs)


def test_in_a_subfolder_the_repositorys_ignore_files_and_index_apply(repository):
    sh(
        repository,
        "mkdir -p sub/out sub/dist; printf '/sub/out/\\ndist\\n' >.gitignore; touch sub/{out,dist}/x",
    )
    sh(repository, "git add -f sub/dist/x")
    folder = repository / "sub"
    checkpoints = checkpoints_for(folder, writable=(str(folder), str(repository / ".git")))
    run_turn(checkpoints, folder, "echo 1 | tee out/x dist/x")
    assert checkpoints.changed_paths() == ["dist/x"]
    subprocess.run(["git", "apply", "-R"], cwd=folder, input=checkpoints.diff(), check=True)
    assert (folder / "dist/x").read_text() == ""


def test_a_folder_that_a_repository_above_it_ignores_is_covered(repository):
    sh(repository, "echo '*' >.gitignore; mkdir -p project/src; touch project/src/x")
    checkpoints = checkpoints_for(repository / "project")
    run_turn(checkpoints, repository, "rm project/src/x")
    assert checkpoints.undo().restored == ("src/x",)


def test_a_turn_that_only_filled_a_cache_is_passed_over(checkpoints, workspace):
    run_turn(checkpoints, workspace, "touch a")
    run_turn(checkpoints, workspace, "mkdir __pycache__; touch __pycache__/a.pyc")
    assert checkpoints.undo().restored == ("a",)


def test_a_checkpoint_changes_nothing_in_the_workspace_and_runs_nothing(checkpoints, repository, monkeypatch):
    sh(repository, "printf 'x\\r\\n' >crlf; echo '* text eol=lf filter=f' >.gitattributes")
    sh(repository, "git config filter.f.clean 'touch ran'; git config core.fsmonitor 'touch ran'")
    monkeypatch.setenv("PATH", "")
    before = picture(repository)
    with turn(checkpoints):
        assert picture(repository) == before
        (repository / "crlf").unlink()
    checkpoints.undo()
    assert picture(repository) == before


def test_undoing_a_commit_moves_the_branch_back_though_git_status_ran_since(checkpoints, repository):
    head = sh(repository, "git rev-parse HEAD")
    run_turn(checkpoints, repository, "echo more >>a; git commit -qam second")
    sh(repository, "touch -d yesterday b; git status")
    checkpoints.undo()
    assert sh(repository, "git status -s; git rev-parse HEAD") == head


@pytest.mark.parametrize("setup", ["true", "git update-index --index-version 4"])
def test_what_the_user_staged_and_committed_since_is_kept(checkpoints, repository, setup):
    sh(repository, setup)
    run_turn(checkpoints, repository, "touch -d yesterday b; git status; echo agent >>a")
    head = sh(repository, "echo mine >>b; git commit -qm mine b; echo c >c; git add c; git rev-parse HEAD")
    assert checkpoints.undo().restored == ("a",)
    assert sh(repository, "git status -s; git rev-parse HEAD") == f"A  c\n{head}"


def test_a_repository_that_the_turn_made_goes_unless_the_user_has_used_it(checkpoints, workspace):
    run_turn(checkpoints, workspace, "git init -q; git commit -q --allow-empty -m agent")
    checkpoints.undo()
    assert picture(workspace) == {}
    run_turn(checkpoints, workspace, "git init -q")
    sh(workspace, "git commit -q --allow-empty -m mine")
    assert checkpoints.undo(lambda paths: False).kept == (".git",)
    assert sh(workspace, "git log --format=%s") == "mine\n"


def test_a_file_that_both_changed_is_asked_about(checkpoints, repository):
    run_turn(checkpoints, repository, "echo agent >>a; echo agent >>b")
    sh(repository, "echo mine >>a")
    both = picture(repository)
    with pytest.raises(Conflict) as raised:
        checkpoints.undo()
    assert (raised.value.paths, picture(repository)) == (["a"], both)
    assert checkpoints.undo(lambda paths: False).kept == ("a",)
    assert sh(repository, "cat a b") == "one\nagent\nmine\ntwo\n"


def test_redo_brings_back_what_undo_was_told_to_overwrite(checkpoints, repository):
    run_turn(checkpoints, repository, "echo agent >>a")
    sh(repository, "echo mine >>a")
    checkpoints.undo(lambda paths: True)
    assert sh(repository, "cat a") == "one\n"
    checkpoints.redo()
    assert sh(repository, "cat a") == "one\nagent\nmine\n"


def test_an_edit_made_while_the_question_is_open_is_asked_about_too(checkpoints, repository):
    run_turn(checkpoints, repository, "echo agent | tee -a a b")
    sh(repository, "echo mine >>a")
    assert checkpoints.undo(lambda paths: bool(sh(repository, "echo mine >>b"))).kept == ("a", "b")


def test_a_folder_that_the_turn_made_stays_if_the_user_put_something_in_it(checkpoints, workspace):
    run_turn(checkpoints, workspace, "mkdir d; touch d/agent")
    sh(workspace, "touch d/mine")
    checkpoints.undo()
    assert os.listdir(workspace / "d") == ["mine"]


def test_a_turn_that_changes_gitignore_loses_nothing(checkpoints, repository):
    sh(repository, "mkdir build src; echo out >build/x; echo code >src/y; echo build/ >.gitignore")
    before = picture(repository)
    run_turn(checkpoints, repository, "echo src/ >.gitignore; echo changed >src/y")
    checkpoints.undo()
    assert picture(repository) == before


def test_ignored_files_and_tracked_files_in_ignored_folders_are_covered(checkpoints, repository):
    sh(repository, "printf 'dist/\\nout/\\n*.local\\n[\\n!\\n' >.gitignore; mkdir dist out")
    sh(repository, "touch dist/kept out/x my.local; git add -f dist/kept")
    run_turn(checkpoints, repository, "rm -r dist out my.local")
    result = checkpoints.undo()
    assert (result.restored, result.skipped) == (
        ("dist/kept", "my.local"),
        (("out", "not in the checkpoint"),),
    )


def test_what_is_too_large_to_save_is_never_deleted(checkpoints, workspace, monkeypatch):
    monkeypatch.setattr(scan, "MAX_FILE", 3 << 20)
    sh(workspace, "head -c 2500000 /dev/urandom >fits; mkfifo pipe")
    fits = (workspace / "fits").read_bytes()
    run_turn(checkpoints, workspace, "truncate -s 4M large; rm fits")
    assert "Not restored: large" in checkpoints.undo().summary
    assert (workspace / "large").exists()
    assert (workspace / "fits").read_bytes() == fits


def test_hidden_files_and_the_targets_of_symlinks_are_never_copied(repository, outside, home):
    (outside / "key").write_text("SECRET-1")
    sh(repository, f"ln -s {outside} out; ln -s {outside}/key key; mkdir -p deep private")
    sh(
        repository,
        "echo SECRET-2 >deep/.env; echo SECRET-3 >private/k; echo SHOWN >.env.test; git add .env.test",
    )
    run_turn(checkpoints_for(repository, hidden=(str(repository / "private"),)), repository, "true")
    assert b"SHOWN" in stored(home).read_bytes()
    assert b"SECRET" not in stored(home).read_bytes()


def test_undo_never_writes_through_a_link_that_the_turn_planted(checkpoints, workspace, outside):
    sh(workspace, f"mkdir d; echo old | tee d/f soft hard; echo safe >{outside}/f")
    before, safe = picture(workspace), picture(outside)
    run_turn(
        checkpoints, workspace, f"rm -r d; ln -s {outside} d; ln -sf {outside}/f soft; ln -f {outside}/f hard"
    )
    checkpoints.undo()
    assert (picture(workspace), picture(outside)) == (before, safe)


def test_undo_never_writes_through_a_link_planted_after_the_turn(checkpoints, workspace, outside):
    sh(workspace, "mkdir d; echo old >d/f")
    run_turn(checkpoints, workspace, "rm d/f")
    sh(workspace, f"rmdir d; ln -s {outside} d")
    assert [path for path, _ in checkpoints.undo(lambda paths: True).skipped] == ["d/f"]
    assert picture(outside) == {}


def test_redo_never_writes_a_hook_or_config_that_the_turn_authored(checkpoints, repository):
    run_turn(checkpoints, repository, "git init -q inner; echo x | tee inner/.git/hooks/pre-commit inner/f")
    checkpoints.undo()
    skipped = dict(checkpoints.redo().skipped)
    assert (repository / "inner/f").exists()
    for planted in ("inner/.git/hooks/pre-commit", "inner/.git/config"):
        assert planted in skipped
        assert not (repository / planted).exists()


def test_undo_never_brings_back_what_was_planted_between_turns_and_quarantined(checkpoints, repository):
    run_turn(checkpoints, repository, "echo 1 >>a")
    (repository / ".git/commondir").write_text("../elsewhere")
    run_turn(checkpoints, repository, "rm .git/commondir b")
    assert checkpoints.undo().restored == ("b",)
    assert not (repository / ".git/commondir").exists()


def test_undo_asks_before_it_takes_a_protected_file_that_redo_could_not_bring_back(checkpoints, repository):
    run_turn(checkpoints, repository, "echo theirs >>a; echo mine >.envrc.example; echo mine >.mcp.json")
    with pytest.raises(Conflict, match=r"\.mcp\.json"):
        checkpoints.undo()
    assert checkpoints.undo(lambda paths: False).restored == (".envrc.example", "a")
    assert (repository / ".mcp.json").read_text() == "mine\n"


def test_an_edit_that_keeps_size_and_mtime_is_seen(checkpoints, workspace):
    sh(workspace, "echo aaa >f; touch -d 2020-01-01 f; sleep 0.03")
    run_turn(checkpoints, workspace, "echo bbb >f; touch -d 2020-01-01 f")
    assert checkpoints.changed_paths() == ["f"]


def test_a_turn_that_never_waits_leaves_nothing_to_undo(checkpoints, workspace):
    checkpoints.begin_turn("a question")
    (workspace / "mine").touch()
    assert checkpoints.end_turn() == []
    assert checkpoints.undo().title is None


def test_after_sigkill_undo_asks_before_it_overwrites(checkpoints, repository):
    script = f"""
import os
from agent.threads.checkpoints import Checkpoints
from policies import *
checkpoints = Checkpoints(os.environ["AGENT_HOME"], os.getcwd(), "thread", {checkpoints.permissions!r})
checkpoints.begin_turn("killed")
checkpoints.wait()
os.system("echo agent >>a; rm b")
os.kill(os.getpid(), 9)
"""
    environment = {**os.environ, "PYTHONPATH": str(Path(scan.__file__).parents[3])}
    killed = subprocess.run([sys.executable, "-c", script], cwd=repository, env=environment)
    assert killed.returncode == -signal.SIGKILL
    assert checkpoints.undo(lambda paths: paths == ["a"]).restored == ("a", "b")


def test_a_full_disk_is_reported_once_and_earlier_turns_can_still_be_undone(
    checkpoints, workspace, monkeypatch
):
    run_turn(checkpoints, workspace, "echo agent >a")
    (workspace / "big").write_bytes(os.urandom(900_000))
    connect = sqlite3.connect

    def cramped(*args, **options):
        database = connect(*args, **options)
        database.execute("PRAGMA max_page_count = 40")
        return database

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", cramped)
        checkpoints.begin_turn("no room")
        with pytest.raises(CheckpointError, match="full"):
            checkpoints.wait()
        checkpoints.wait()
        checkpoints.end_turn()
    assert checkpoints.undo().restored == ("a",)


def test_several_agents_share_one_store(workspace, home):
    agents = [checkpoints_for(workspace, f"thread {n}") for n in range(8)]
    threads = [
        threading.Thread(target=run_turn, args=(a, workspace, f"echo >{n}")) for n, a in enumerate(agents)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(str(n) in agent.changed_paths() for n, agent in enumerate(agents))
    assert stat.S_IMODE(stored(home).stat().st_mode) == 0o600


def test_content_is_stored_once_and_pruned_with_its_last_turn(checkpoints, workspace, home, monkeypatch):
    (workspace / "a").write_bytes(os.urandom(2_000_000))
    shutil.copy(workspace / "a", workspace / "b")
    run_turn(checkpoints, workspace, "rm a b")
    assert 2_000_000 < stored(home).stat().st_size < 2_300_000
    checkpoints = checkpoints_for(workspace)
    run_turn(checkpoints, workspace, "echo 1 >c")
    monkeypatch.setattr(store, "KEEP_TURNS", 1)
    with store.transaction(str(stored(home))) as opened:
        opened.sql("UPDATE pins SET time = 1")
        opened.set_note("pruned", (1, 0))
    run_turn(checkpoints, workspace, "echo 2 >c")
    assert stored(home).stat().st_size < 200_000
    checkpoints.undo()
    assert (workspace / "c").read_text() == "1\n"


def test_a_newer_or_damaged_store_is_refused_with_the_fix(checkpoints, workspace, home):
    run_turn(checkpoints, workspace, "touch a")
    with closing(sqlite3.connect(stored(home))) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(CheckpointError, match="newer version"):
        checkpoints.undo()
    stored(home).write_bytes(b"junk" * 2000)
    with pytest.raises(CheckpointError, match="Delete it"):
        checkpoints.undo()


@pytest.mark.parametrize("mode", ["workspace-write", "danger-full-access"])
def test_history_that_a_models_command_destroyed_comes_back_with_agent_undo(repository, mode):
    state = "git fsck; git for-each-ref; git status -s; cat .git/config"
    before = sh(repository, state)
    with Driver(repository) as driver:
        driver.open(sandbox_mode=mode)
        driver.turn(call("shell", command="find . -mindepth 1 -delete"), answers=["once"])
    assert not (repository / ".git/refs").exists()
    assert "Restored: .git, a, b" in agent("undo", cwd=repository).stdout
    assert sh(repository, state) == before
