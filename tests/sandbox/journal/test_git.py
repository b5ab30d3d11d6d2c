"""Git is undone by meaning."""

from pathlib import Path

import pytest

from sandbox import Conflict, Sandbox
from tests.support.histories import sh

STATE = """git fsck --no-dangling 2>&1; git for-each-ref; git stash list; git ls-files -s; git status -sb
git reflog; cat .git/config a b"""
GC = "git reflog expire --expire-unreachable=now --all; git gc -q --prune=now"


@pytest.mark.parametrize(
    "damage",
    [
        "rm -rf .git",
        "mv .git moved",
        "find .git/{objects,refs,logs,HEAD,index} -type f -exec chmod u+w {} + -exec truncate -s 0 {} +",
        f"git branch -D side; git stash clear; {GC}",
        "rm -rf .git ./*; git init -q",
        "git commit -qm 2; git switch -qc a/b; git tag -am t t; git stash pop -q; git branch -m side other",
    ],
)
def test_history_comes_back_and_goes_again(either, repository, damage):
    either.user("echo wip >>b; git stash -q; echo staged >>a; git add a")
    before = either.user(STATE)
    either.turn(damage)
    after = either.user(f"set +e; ({STATE}) 2>&1 | grep -v 'error:\\|fatal:'; true")
    assert (either.undo().skipped, either.user(STATE)) == ((), before)
    if "truncate" not in damage:
        either.undo(redo=True)
        assert either.user(f"set +e; ({STATE}) 2>&1 | grep -v 'error:\\|fatal:'; true") == after


def test_a_folder_that_lost_its_permissions_is_undone_too(work, repository):
    work.user("mkdir -p d/e; echo old >d/e/f")
    work.turn("echo new >d/e/f; chmod 0 d/e/f d/e d")
    work.undo(True)
    assert work.user("cat d/e/f") == "old\n"


def test_the_users_commit_during_the_turn_is_kept(work, repository):
    mine = "user: echo mine >c; git add c; git commit -qm mine c"
    work.turn("echo agent >>a; git add a; git branch ours", mine, "touch -d yesterday b; git status")
    assert work.undo().summary.split("\n")[1:] == ["Restored: .git/index, a", "Removed: .git/refs/heads/ours"]
    assert work.user("git fsck --no-dangling; git status -s; git log --format=%s") == "mine\nfirst\n"


@pytest.mark.parametrize("packed", ["true", "git gc -q"])
def test_only_the_deleted_branch_comes_back_after_the_users_gc(either, repository, packed):
    either.user("git tag v1; git switch -qc done; mkdir d; echo done >d/c; git add d; git commit -qm done")
    either.user(f"git switch -q main; {packed}")
    done = either.user("git rev-parse done")
    either.turn("git branch -D done")
    either.user(f"git commit -q --allow-empty -m mine; git tag v2; {GC}")
    refs = either.user("git for-each-ref")
    either.undo()
    assert either.user("git fsck --no-dangling; git rev-parse done; git show done:d/c") == f"{done}done\n"
    assert either.user("git for-each-ref | grep -v heads/done") == refs


@pytest.mark.parametrize("setup", ["true", "git gc -q", "git update-index --index-version 4"])
def test_a_commit_is_undone_after_the_user_has_staged_and_packed(either, repository, setup):
    head = either.user(f"{setup}; git rev-parse HEAD")
    either.turn("echo more >>a; git commit -qam second; git branch new")
    either.user(f"echo c >c; git add c; {GC}")
    either.undo()
    state = "git fsck --no-dangling; git status -s; git branch; git rev-parse HEAD"
    assert either.user(state) == f"A  c\n* main\n  side\n{head}"
    either.user(GC)
    either.undo(redo=True)
    assert either.user("git fsck --no-dangling; git log -1 --format=%s new") == "second\n"


def test_a_file_that_the_user_stashed_and_popped_is_still_the_turns(work, repository):
    before = work.user("cat a b")
    work.turn("echo agent >>a; echo agent >>b; echo new >c")
    work.user("git stash -qu; git stash pop -q; sed -i s/agent/yours/ b")
    assert work.undo(False).kept == ("b",)
    assert work.user("cat a b; ls") == f"{before}yours\na\nb\n"


def test_a_branch_that_both_moved_is_asked_about(work, repository):
    work.turn("git commit -q --allow-empty -m agent; git branch new")
    work.user("git commit -q --allow-empty -m mine")
    result = work.undo(False)
    assert result.kept == (".git/refs/heads/main",) and "No commit was taken off main." in result.summary
    assert work.user("git log --format=%s; git branch") == "mine\nagent\nfirst\n* main\n  side\n"


@pytest.mark.parametrize("script", ["git mv d e", "git mv d e; git commit -qm moved"])
def test_git_mv_of_a_folder_is_undone(work, repository, script):
    work.user("mkdir d; touch d/f; git add d; git commit -qm d")
    before = work.user(STATE)
    work.turn(script)
    assert (work.undo().moved, work.user(f"git add -A; {STATE}")) == ((("e", "d"),), before)


@pytest.mark.parametrize(
    "script", ["echo 1 >>a; git commit -qam agent", "git switch -qc new", "git switch -q side"]
)
def test_head_and_the_index_stay_with_a_commit_that_the_user_keeps(work, repository, script):
    work.turn(script)
    state = work.user("echo mine >>a; git commit -qam mine; git status -sb")
    with pytest.raises(Conflict):
        work.undo()
    assert (work.undo(False).restored, work.user("git status -sb")) == ((), state)


MINE = "echo mine >c; git add c; git commit -qm mine c"


@pytest.mark.parametrize("then", ["true", "git switch -qc mine", "git gc -q"])
def test_a_pull_that_the_user_built_on_stays_whole(either, repository, then):
    either.user("git clone -q . .git/up; git remote add -f origin .git/up; git branch -u origin/main")
    either.user("cd .git/up; echo theirs >>a; git commit -qam theirs")
    either.turn("git pull -q --rebase; echo agent >>b")
    either.user(f"{then}; {MINE}")
    result = either.undo(False)
    state = either.user("git status -s; cat a b; git log --format=%s origin/main..")
    assert state == "one\ntheirs\ntwo\nmine\n"
    assert "The commits that you kept stay, and so do their changes to: a\n" in f"{result.summary}\n"
    either.undo(redo=True)
    assert either.user("git status -s") == " M b\n"


@pytest.mark.parametrize(
    ("committed", "uncommitted"),
    [
        ("mkdir n; echo new >n/f", "touch n/loose loose"),
        ("echo new >n; chmod +x n", "echo more >>n"),
        ("echo 1 >>a", "echo 2 >>a; echo 2 >>b; touch n; git add ."),
        ("echo 1 >>a", "git rm -q a"),
        ("echo 1 >>a", "mv a n"),
        ("echo 1 >>d/f", "mv d e"),
        ("rm -r a d", "rm b"),
        ("git mv a n", "true"),
        ("git mv a n", "echo more >>n"),
        ("git mv d e", "echo more >>e/f"),
        ("chmod +x a; ln -s a link", "true"),
        ("rm -r a d; mkdir a; touch a/f d", "true"),
        ("echo '* text eol=crlf' >.gitattributes; printf 'new\\r\\n' >n", "true"),
    ],
)
def test_only_uncommitted_changes_go_when_the_branch_is_kept(either, repository, committed, uncommitted):
    either.user("mkdir d; echo f >d/f; git add d; git commit -qm d")
    either.turn(f"{committed}; git add -A; git commit -qm agent; {uncommitted}")
    head = either.user(f"{MINE}; git rev-parse HEAD")
    assert either.undo(False).skipped == ()
    assert either.user("git fsck --no-dangling; git status -s; git rev-parse HEAD") == head


def test_a_linked_worktree_agrees_with_its_kept_branch(begin, repository, outside):
    sh(repository, f"git worktree add -q {outside}/linked")
    (work := begin(outside / "linked")).turn("echo 1 >>a; git commit -qam agent; echo 2 | tee -a a b")
    work.user(MINE)
    assert (work.undo(False).held, work.user("git status -s")) == (("a",), "")


def test_what_the_user_had_not_committed_is_not_replaced_by_a_kept_commit(work, repository):
    work.user("echo wip >>a")
    work.turn("git stash -q; echo 1 >a; git commit -qam agent; git show stash:a >>a")
    work.user(MINE)
    assert (list(dict(work.undo(False).skipped)), work.user("cat a")) == (["a"], "1\none\nwip\n")


def test_a_protected_file_is_not_written_from_a_kept_commit(work, repository):
    work.user("echo users >.envrc; git add .envrc; git commit -qm envrc")
    work.turn("echo 1 | tee a >.envrc; git commit -qam agent; echo 2 | tee a >.envrc")
    work.user(MINE)
    assert (list(dict(work.undo(False).skipped)), work.user("cat a .envrc")) == ([".envrc"], "1\n2\n")


def test_stash_entries_are_undone_one_by_one(work, repository):
    work.user("for n in 1 2; do echo $n >>a; git stash -qm old$n; done")
    work.turn("git stash drop -q stash@{1}; echo agent >>b; git stash -qm agent")
    work.user("echo mine >c; git add c; git stash -qm mine; git gc -q --prune=now")
    work.undo()
    listed = work.user(
        "git fsck --no-dangling; git stash list --format=%s | sort; git stash show -p | tail -1"
    )
    assert listed == "On main: mine\nOn main: old1\nOn main: old2\n+mine\n"


def test_a_repository_that_the_turn_made_goes_unless_the_user_has_used_it(either, workspace):
    either.turn("git init -q; touch a; git add a; git commit -qm agent")
    either.user("touch -d yesterday .git/index; git status")
    assert either.undo().removed == (".git", "a")
    either.turn("git init -q")
    either.user("git commit -q --allow-empty -m mine")
    with pytest.raises(Conflict, match=r": \.git\."):
        either.undo()
    either.undo(False)
    assert either.user("git fsck; git log --format=%s") == "mine\n"


@pytest.mark.parametrize("script", ["git worktree add -q trees/a -b a", "git clone -q . trees/a"])
def test_a_work_tree_that_the_user_has_worked_in_is_kept_or_removed_whole(work, repository, script):
    before = work.user(STATE)
    work.turn(script)
    theirs = work.user("cd trees/a; touch new; git add new; git status -sb; git rev-parse HEAD")
    assert work.undo(False).kept == ("trees/a",)
    assert work.user("cd trees/a; git status -sb; git rev-parse HEAD") == theirs
    work.user("git worktree remove -f trees/a && git branch -D a || true; rm -rf trees")
    work.turn(script)
    work.user("touch trees/a/new")
    assert ("trees" in work.undo(True).removed, work.user(STATE)) == (True, before)


@pytest.mark.parametrize("planted", [False, True])
def test_a_program_that_git_names_is_not_moved_back_altered(begin, repository, planted):
    sh(repository, "mkdir tools; echo users >tools/watch; git config core.fsmonitor tools/watch")
    (work := begin()).history.begin_turn("a task")
    process = work.box.spawn("mv tools aside")
    assert process.collect(30).returncode == 0
    work.run("echo planted >aside/watch" if planted else "true")
    assert bool(work.box.roll_back(process)) == planted
    assert [path.read_text() for path in repository.glob("tools/*")] == ["users\n"] * (not planted)


@pytest.mark.parametrize("there", ["q", "made/p"])
def test_a_repository_that_was_moved_and_worked_in_comes_back(work, workspace, there):
    before = work.user(f"git init -q p; cd p; touch a b; git add .; git commit -qm 1; {STATE}")
    work.turn(f"mkdir made; mv p {there}; cd {there}; git config user.name x; git commit --allow-empty -m 2")
    assert (work.undo().skipped, work.user(f"cd p; {STATE}")) == ((), before)


def test_a_git_that_is_refused_is_rolled_back_within_its_turn(work, repository):
    work.box.close()
    work.box = Sandbox(work.history.permissions, history=work.history)
    before = work.user(STATE)
    work.turn("echo 1 >>a; git commit -qam agent")
    middle = work.user(STATE)
    work.turn("git remote add -f elsewhere . || true")
    assert (work.user(STATE), work.undo().passed, work.user(STATE)) == (middle, 1, before)


def test_a_first_commit_is_undone(work, workspace):
    work.user("git init -q")
    work.turn("touch a; git add a; git commit -qm agent")
    work.undo()
    assert work.user("git status -sb") == "## No commits yet on main\n"


@pytest.mark.parametrize("ours", ["main", "linked"])
def test_another_worktree_keeps_its_commit(begin, repository, outside, ours):
    sh(repository, f"git worktree add -q {outside}/linked")
    folder, other = (repository, outside / "linked")[:: 1 if ours == "main" else -1]
    state = "git status -sb; git rev-parse HEAD"
    work, before = begin(folder), sh(folder, state)
    work.turn("echo agent >>a; git commit -qam agent", f"user: cd {other}; echo 2 >>b; git commit -qam other")
    theirs = sh(other, state)
    work.undo()
    assert (sh(folder, state), sh(other, state)) == (before, theirs)


def test_undo_runs_nothing(either, repository, monkeypatch):
    either.turn("echo more >>a; git commit -qam more")
    either.user("echo '* filter=f' >.git/info/attributes; git config filter.f.clean 'touch ran'")
    monkeypatch.setenv("PATH", "")
    either.undo()
    assert (repository / "a").read_text() == "one\n" and not (repository / "ran").exists()


def test_a_branch_on_a_shallow_fetch_stays_sound(work, repository):
    work.user("git clone -q . up; cd up; for n in 1 2; do git commit -q --allow-empty -m $n; done")
    work.turn("git fetch -q --depth 1 file://$PWD/up HEAD:fetched")
    work.user("git branch mine fetched")
    assert [path for path, _ in work.undo().skipped] == [".git/shallow"]
    assert work.user("git fsck --no-dangling; git branch --list fetched") == ""


def test_no_list_of_packs_comes_back_after_they_are_gone(work, repository):
    work.turn("git commit -q --allow-empty -m 2; git repack -adq --write-midx")
    work.undo()
    work.user(GC)
    work.undo(redo=True)
    assert work.user("git fsck --no-dangling; git log -1 --format=%s") == "2\n"


def test_an_index_that_cannot_come_back_is_not_called_restored(work, repository):
    work.user("echo staged >>a; git add a")
    work.turn("git reset -q --hard")
    work.user(GC)
    result = work.undo()
    assert ".git/index" in dict(result.skipped) and ".git/index" not in result.restored


def test_a_change_to_masked_settings_in_mid_command_is_undone_unasked(begin, repository):
    sh(repository, "git remote add up https://me:pwMadeUp77xx@forge.invalid/r.git")
    before = (work := begin()).user(STATE)
    work.turn("git switch -qc one --track main; echo 1 >>a; git commit -qam agent; git branch -m two")
    work.undo()
    assert work.user(STATE) == before


def test_committed_files_stay_with_a_repository_whose_last_change_is_unknown(work, repository):
    work.turn("echo 1 >>a; git commit -qam agent; echo 1 >>b")
    log = Path(work.history.store.segment(1), "log")  # as a broker that was killed leaves it
    records = log.read_bytes().split(b"\0\0")
    log.write_bytes(b"\0\0".join(r for r in records if not (r.startswith(b"A") and b"/logs/" in r)))
    assert work.undo(False).kept == (".git",)
    assert work.user("git log -1 --format=%s; git status -s") == "agent\n"
