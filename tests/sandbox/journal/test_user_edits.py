"""The user works between two commands of a turn, and the later one changes what they left."""

import os
import random
import sqlite3
import sys
from contextlib import closing

import pytest

from sandbox import Conflict
from sandbox.journal.user_edits import OVERWRITTEN

GC = "git reflog expire --expire-unreachable=now --all; git gc -q --prune=now"
LATER = [
    "git restore a",
    "git stash -q",
    "git reset -q --hard",
    "rm a",
    "echo other >a",
    "sed -i /mine/d a",
    "chmod +x a; : >a; echo again >>a",
    "echo other >c; mv c a",
    "rm a; echo other >a",
]


def sql(text, end="db.close()"):
    code = f'import os, sqlite3; db = sqlite3.connect("db"); db.executescript("{text}"); {end}'
    return f"{sys.executable} -ISc '{code}'"


def asked(work):
    with pytest.raises(Conflict) as raised:
        work.undo()
    return raised.value.paths


@pytest.mark.parametrize("later", LATER)
@pytest.mark.parametrize(("overwrite", "left"), [(False, "one\nagent\nmine\n"), (True, "one\n")])
def test_an_edit_that_a_later_command_destroyed_is_asked_about(work, repository, later, overwrite, left):
    work.turn("echo agent | tee -a a b", "user: echo mine >>a", later)
    assert "a" in asked(work)
    state = work.user("cat a b 2>&1 || :")
    work.undo(overwrite)
    assert work.user("cat a b; git stash list; test ! -x a") == f"{left}two\n"
    work.undo(redo=True)
    assert work.user("cat a b 2>&1 || :") == state


@pytest.mark.parametrize(
    "later", ["rm d/n", "rm -r d", "sed -i /mine/d d/n", "rm -r d; mkdir d; echo other >d/n"]
)
@pytest.mark.parametrize(("overwrite", "left"), [(False, "agent\nmine\n"), (True, "")])
def test_so_is_one_in_a_file_that_the_turn_made(work, later, overwrite, left):
    work.turn("mkdir d; echo agent >d/n", "user: echo mine >>d/n", later)
    assert work.history.undo(dry_run=True).conflicts == (("d/n", OVERWRITTEN),)
    work.undo(overwrite)
    assert work.user("find . -type f -exec cat {} +") == left


def test_the_edit_comes_back_where_the_user_made_it(work, repository):
    work.turn("mv a moved", "user: echo mine >>moved", ": >moved")
    work.undo(False)
    assert work.user("cat moved") == "one\nmine\n"


@pytest.mark.parametrize("later", ["rm a", "echo other >a", "mv moved a"])
@pytest.mark.parametrize(("overwrite", "left"), [(False, "mine\n"), (True, "one\n")])
def test_so_is_a_file_that_the_user_saved_again_after_it_was_moved(work, repository, later, overwrite, left):
    work.turn("mv a moved", "user: echo mine >a", later)
    assert "a" in asked(work)
    work.undo(overwrite)
    assert work.user("cat a") == left


def test_the_edit_of_a_large_file_outlasts_later_copies(work):
    work.user("head -c 1500000 /dev/urandom >large")
    work.turn(
        "echo 1 >>large",
        "user: echo mine >>large; cp large expected",
        *["echo 2 >large; head -c 1500000 /dev/urandom >>large"] * 3,
    )
    work.undo(False)
    work.user("cmp large expected")


@pytest.mark.parametrize(
    "since",
    [
        ["user: echo newer >a"],
        ["user: rm a; echo newer >a"],
        ["user: echo newer >a", "chmod +x a"],
        ["user: echo newer >a", ": >a"],
        ["rm a", "user: echo newer >a"],
        ["rm a", "user: echo newer >a", "echo agent >>a"],
    ],
    ids=" / ".join,
)
@pytest.mark.parametrize("existed", [True, False])
def test_an_older_edit_never_replaces_a_newer_one(work, since, existed):
    work.user("echo one >a" if existed else ":")
    work.turn("echo agent >>a", "user: echo mine >>a", "echo other >a", *since)
    work.undo(False)
    assert work.user("cat a") == "newer\n"


def test_it_replaces_no_file_that_was_moved_to_its_name(work, repository):
    work.turn("echo agent >n", "user: echo mine >>n", "rm n; mv b n")
    assert "n" in dict(work.undo(False).skipped)
    assert work.user("cat n") == "two\n"


def test_no_old_file_replaces_the_users_in_a_moved_folder_that_they_keep(work):
    work.user("mkdir d e; echo old >d/f")
    work.turn("rm -r d", "user: mkdir d", "mv -T e d", "user: echo mine >d/f")
    assert "d/f" in dict(work.undo(False).skipped)
    assert work.user("cat d/f") == "mine\n"


def test_it_replaces_no_file_that_a_program_is_writing(work, repository):
    work.turn("echo agent >>a", "user: echo mine >>a", "echo other >a")
    with open(repository / "a", "a") as log:
        work.undo(False)
        log.write("next\n")
    assert work.user("cat a") == "other\nnext\n"


def test_a_file_that_the_user_left_the_same_is_not_asked_about(work, repository):
    work.turn("sed -i s/one/1/ a", "user: git stash -q; git stash pop -q", "sed -i s/1/2/ a; echo 3 >>a")
    assert (work.undo().restored, work.user("cat a")) == (("a",), "one\n")


@pytest.mark.parametrize("journal", ["wal", "delete"])
@pytest.mark.parametrize("closes", ["db.close()", "os._exit(0)"])
def test_the_users_row_stays_in_a_sound_database(work, workspace, journal, closes):
    work.user(sql(f"pragma journal_mode = {journal}; create table t (x)"))
    work.turn(
        sql("insert into t values (1)", closes),
        "user: " + sql("insert into t values (2)", closes),
        sql("insert into t values (3)"),
    )
    assert asked(work) == ["db"]
    work.undo(False)
    with closing(sqlite3.connect(workspace / "db")) as db:
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
        assert (2,) in db.execute("select x from t").fetchall()


ON_A_BRANCH = "git switch -qc feat; "
DROPS = {
    "merged": (ON_A_BRANCH, "git switch -q main; git merge -q feat; git branch -qd feat", "main"),
    "renamed": (ON_A_BRANCH, "git branch -m better", "better"),
    "deleted": (ON_A_BRANCH, "git switch -q main; git branch -qD feat", "feat"),
    "made again": (ON_A_BRANCH, "git switch -q main; git branch -qD feat; git branch feat", "feat"),
    "squashed": ("", "git reset -q --soft HEAD~2; git commit -qm squashed", "main"),
    "amended": ("", "git commit -q --amend -m amended", "main"),
    "reset": ("", "git reset -q --hard HEAD~2", "main"),
    "built on": ("", "git commit -q --allow-empty -m more", "main"),
}


def commit_between(work, how):
    first, later, branch = DROPS[how]
    work.history.begin_turn("a task")
    work.run(f"{first}echo agent >>a; git commit -qam agent")
    mine = work.user("echo mine >>b; git commit -qam mine; git rev-parse HEAD").strip()
    work.run(later)
    work.history.end_turn()
    return mine, branch


@pytest.mark.parametrize("how", DROPS)
def test_the_users_commit_is_asked_about_and_ends_on_a_branch(work, repository, how):
    mine, branch = commit_between(work, how)
    refs = work.user(f"{GC}; git for-each-ref")
    assert f".git/refs/heads/{branch}" in asked(work)
    result = work.undo(False)
    assert (
        work.user(f"git fsck --no-dangling; git branch --format='%(refname:short)' --contains {mine}")
        == f"{branch}\n"
    )
    assert ("No commit was taken off" in result.summary) == (how in ("merged", "renamed", "built on"))
    assert work.user("cat b") == "two\nmine\n"
    if branch != "feat" and how != "reset":
        assert work.user("git status -s") == ""
    work.undo(True, redo=True)
    assert work.user("git for-each-ref") == refs


@pytest.mark.parametrize("how", DROPS)
def test_with_overwrite_the_refs_go_back_to_the_start(work, repository, how):
    refs = work.user("git for-each-ref; cat .git/HEAD")
    commit_between(work, how)
    work.undo(True)
    assert work.user("git for-each-ref; cat .git/HEAD") == refs


def test_a_branch_that_the_user_has_moved_again_stays_there(work, repository):
    commit_between(work, "squashed")
    tip = work.user("git commit -q --allow-empty -m newer; git rev-parse main")
    work.undo(False)
    assert work.user("git rev-parse main") == tip


def test_a_commit_on_a_detached_head_is_asked_about(work, repository):
    work.turn("git switch -q --detach", "user: echo mine >>b; git commit -qam mine", "git switch -q main")
    assert asked(work) == [".git/HEAD"]
    work.undo(False)
    assert work.user("git log -1 --format=%s; git status -s") == "mine\n"


NAMES = ["a", "b", "n", "d/f", "e/f"]
STEPS = [
    "echo agent >{0}",
    "echo agent >>{0}",
    "rm {0}",
    "mv {0} {1}",
    "cp {0} {1}",
    "sed -i /mine/d {0}",
    "chmod +x {0}",
    "mkdir {2}",
    "rm -r {2}",
    "mv -T {2} {3}",
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("AGENT_TEST_SEEDS") or 20)))
def test_the_users_last_line_survives_a_random_turn_or_undo_says_why_not(work, seed):
    chance, lines = random.Random(seed), []
    work.user("echo one >a; echo two >b; mkdir d; echo three >d/f")
    work.history.begin_turn("a task")
    for number in range(12):
        step = chance.choice(STEPS).format(*chance.sample(NAMES, 2), *chance.sample("de", 2))
        if chance.random() < 0.25:
            step = f"mkdir -p d e; echo mine{number}. >>{chance.choice(NAMES)}"
            work.user(step)
            lines.append(f"mine{number}.")
        else:
            work.run(f"{step} || :")
        print(step)
    result = work.undo(False)
    everything = work.user("find . -type f -exec cat {} +")
    assert not lines or lines[-1] in everything or result.skipped, result.summary


@pytest.mark.parametrize(
    ("turn", "switch", "branch"),
    [
        ("git switch -qc feat; echo 1 >>a; git add -A; git commit -qm agent", "main", "feat"),
        ("git switch -qc feat; echo 1 >>b; git commit -qam agent", "main", "feat"),
        (
            "git switch -qc feat; git add d; git commit -qm 1; git commit -q --allow-empty -m 2",
            "main",
            "feat",
        ),
        ("echo 1 >>a; git commit -qam agent", "side", "main"),
    ],
)
def test_a_branch_with_the_only_copy_of_the_users_work_is_asked_about(work, repository, turn, switch, branch):
    work.user("echo mine >>b; mkdir d; echo mine >d/notes")
    work.turn(turn)
    work.user(f"git switch -q {switch}")
    asked(work)
    assert f".git/refs/heads/{branch}" in work.undo(False).kept
    assert work.user(f"git grep -c mine {branch}")


@pytest.mark.parametrize(
    "steps",
    [
        ["echo 1 | tee a >n; git add -A; git commit -qm agent", "user: git switch -q main"],
        ["mkdir d; echo 1 >d/n; mv d e; git add -A; git commit -qm agent; git switch -q main"],
        ["user: echo mine >>b", "git commit -qam agent; git switch -q main"],
        ["user: echo mine >>b", "git commit -qam agent", "user: echo more >>b"],
    ],
)
def test_a_branch_without_such_work_goes_unasked(work, repository, steps):
    work.turn("git switch -qc feat", *steps)
    work.undo()
    assert work.user("git branch --list feat") == ""
    assert ("mine" in work.user("cat b")) == ("mine" in steps[0])


@pytest.mark.parametrize("name", ["b", "untracked"])
def test_a_stash_entry_stays_if_the_users_work_in_it_cannot_go_back(work, repository, name):
    work.user(f"echo mine >>{name}")
    work.turn("git stash -qu; echo 1 >>a", f"user: echo later >{name}")
    assert work.undo(False).kept == (".git/refs/stash", name)
    assert (
        work.user(f"cat a {name}; git stash show -p --include-untracked | tail -1") == "one\nlater\n+mine\n"
    )


@pytest.mark.parametrize(("overwrite", "branch"), [(False, "feat"), (True, "main")])
def test_going_back_to_a_branch_that_has_moved_stages_no_revert(work, repository, overwrite, branch):
    work.turn(
        "git switch -qc feat; echo agent >>a; git commit -qam agent",
        "user: git switch -q main; echo theirs >>b; git commit -qam theirs; git switch -q feat",
        "git rebase -q main",
    )
    assert ".git/HEAD" in asked(work)
    work.undo(overwrite)
    assert work.user("git status -sb; cat b") == f"## {branch}\ntwo\ntheirs\n"


def test_what_was_overwritten_and_redone_is_asked_about_again(work, repository):
    work.turn("echo agent | tee -a a b", "user: echo mine >>a")
    for _ in range(2):
        work.undo(True)
        work.undo(redo=True)
        assert asked(work) == ["a"]
    work.undo(False)
    assert work.user("cat a b") == "one\nagent\nmine\ntwo\n"


def test_only_the_users_own_staging_is_kept(work, repository):
    work.turn("echo agent | tee -a a b; git add a b", "user: echo mine >>a; git add a")
    work.undo(False)
    assert work.user("git status -s") == "M  a\n"


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_a_database_that_commands_only_read_is_not_asked_about(work, workspace, journal):
    work.user(sql(f"pragma journal_mode = {journal}; create table t (x)"))
    query = sql("select * from t")
    work.turn(query, "user: " + sql("insert into t values (2)"), query, "touch a")
    assert work.undo().summary.split("\n")[1:] == ["Removed: a"]
