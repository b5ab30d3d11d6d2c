"""Undo and its readers run unconfined, on names and contents that a command chose."""

import os
import subprocess
import sys

import pytest

from policies import Grant, Permissions
from sandbox import History
from sandbox.common import files
from sandbox.journal.descriptors import Folders
from tests.support.histories import sh
from tests.support.recorded import Recorded, tree

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a broker")


def stored(home):
    return sum(path.lstat().st_blocks * 512 for path in (home / ".agent/journal").rglob("*"))


@pytest.mark.parametrize(
    "name", ["{outside}/planted", "refs/../{outside}/planted", "hooks/planted", "refs/ok"]
)
def test_a_name_in_packed_refs_is_written_only_if_it_is_a_ref(work, repository, outside, name):
    name = name.format(outside=os.path.relpath(outside, repository / ".git"))
    work.turn(f"echo $(git rev-parse HEAD) {name} >.git/packed-refs")
    work.turn(": >.git/packed-refs; rm a")
    work.undo(True)
    assert (repository / "a").exists()
    assert (repository / ".git" / name).exists() == (name == "refs/ok")


def test_no_path_leads_up(workspace):
    with pytest.raises(OSError, match="resolved"):
        Folders().status(f"{workspace}/../x")


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize(("folder", "branch"), [("refs/app", "b"), ("logs/app", "b"), ("app", "fix/logs/b")])
def test_a_packed_branch_goes_back_whatever_it_and_its_folder_are_called(
    begin, workspace, folder, branch, scan
):
    sh(workspace, f"git init -q {folder}; cd {folder}; git commit -q --allow-empty -m 1; git branch {branch}")
    work = begin(workspace / folder, scan=scan)
    before = work.user("git commit -q --allow-empty -m 2; git pack-refs --all; git for-each-ref")
    work.turn(f"git branch -f {branch} main")
    work.undo()
    assert work.user("git for-each-ref") == before


def test_a_file_that_was_moved_among_the_refs_comes_back(work, repository):
    work.turn("mv a .git/logs/a; mv b .git/refs/b")
    assert (work.undo(True).skipped, work.user("cat a b")) == ((), "one\ntwo\n")


@pytest.mark.parametrize("cover", ["padded", "unlistable"])
def test_no_object_is_copied_through_a_link_that_a_listing_misses(
    work, repository, outside, monkeypatch, cover
):
    commit = sh(outside, "git init -q; git commit -q --allow-empty -m secret; git rev-parse HEAD").strip()
    work.user(f"echo {commit} >.git/refs/heads/x; mkdir -p .git/objects/{commit[:2]}")
    for path in (outside / ".git/objects").glob("??/*"):
        (link := repository / path.relative_to(outside)).parent.mkdir(exist_ok=True)
        link.symlink_to(path)
    if cover == "padded":
        monkeypatch.setattr(files, "MAX_LISTED", 0)
    else:
        work.user("chmod 111 .git/objects")
    work.turn("rm .git/refs/heads/x")
    work.user("chmod 755 .git/objects")
    assert not work.history.store.replay(1).result().objects


def test_an_exchange_of_folders_does_not_make_the_users_file_the_commands(workspace):
    sh(workspace, "mkdir data; echo mine >data/x")
    before = tree(workspace)
    with History(Permissions.workspace_write(workspace)) as history:
        command = Recorded(workspace, *history.for_broker((str(workspace),)))
        history.begin_turn("a task")
        command.mkdir("new")
        command.write("new/x", "")
        with open(workspace / "new/x", "a"):
            command.exchange("data", "new")
            command.write("new/x", "overwritten")
        command.close()
        history.undo(lambda conflicts: True)
    assert tree(workspace) == before


def test_the_first_copy_of_a_large_file_stays_though_its_inode_was_seen_before(work, workspace):
    """As on another file system, or once an inode is reused. A hard link gives the same number at will."""
    (workspace / "a").write_bytes(os.urandom(1_100_000))
    work.turn("echo 1 >>a", "user: mv a b; echo mine >>b; cp b expected", "echo 2 >>b", "echo 3 >>b")
    work.undo(True)
    assert (workspace / "b").read_bytes() == (workspace / "expected").read_bytes()


# Each would take hours, or all memory, or the whole stack.
BOMBS = {
    "a huge ignore file": ["truncate -s 1T .gitignore"],
    "a huge HEAD": ["mkdir -p d/.git; truncate -s 1T d/.git/HEAD; touch d/f"],
    "a huge ref": ["truncate -s 1T .git/refs/heads/side"],
    "a huge file that is only opened": ["user: truncate -s 1T big", ": >>big"],
    "a pattern that backtracks": [f"echo '*a*a*a*a*b' >.gitignore; touch {'a' * 250}"],
    "deep folders": [f"user: mkdir -p {'d/' * 1100}; touch {'d/' * 1100}f", f"rm {'d/' * 1100}f"],
    "a tree of digits": [
        "user: tree=$(head -c 3000000 /dev/zero | tr '\\0' 1 | git hash-object -wt tree --stdin --literally);"
        "git commit-tree -m x $tree >.git/refs/heads/x",
        "rm .git/refs/heads/x",
    ],
    "a long date": [
        f"user: printf 'tree %s\\ncommitter a <a> {'1' * 5000} +0000\\n\\n' $(git write-tree) |"
        "git hash-object -wt commit --stdin --literally >.git/refs/heads/x",
        "rm .git/refs/heads/x",
    ],
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_no_file_keeps_a_turn_from_being_shown_and_undone(work, repository, bomb):
    try:
        assert "a" in work.turn("rm a", *BOMBS[bomb]).paths
        patch = work.history.diff()
        assert b"-one\n" in patch
        subprocess.run(["git", "apply", "--stat"], cwd="/", input=patch, check=True, capture_output=True)
        work.undo(True)
        assert (repository / "a").read_text() == "one\n"
    finally:
        work.user("rm -rf d")  # too deep for pytest to remove


@pytest.mark.parametrize(
    "scripts",
    [
        ["user: truncate -s 1M {1..8}", "for f in ?; do : >>$f; done"],
        ["user: for n in {0..7}; do echo x | dd of=f bs=1M seek=$n status=none; done", ": >>f"],
        ["user: mkdir -p .git/refs; head -c 900000 /dev/urandom >.git/refs/x", *[": >>.git/refs/x"] * 5],
    ],
    ids=["small and sparse", "large and sparse", "among the refs"],
)
def test_copies_stay_within_the_limit(begin, home, scripts):
    (work := begin(limit=2_000_000)).history.begin_turn("a task")
    for script in scripts:
        work.user(script[5:]) if script.startswith("user:") else work.run(script)
    assert stored(home) < 2_100_000


def test_the_brokers_of_a_turn_share_its_limit_and_the_next_turn_has_its_own(begin, home, outside):
    (work := begin(limit=2_000_000)).user("for f in a b c d; do head -c 900000 /dev/urandom >$f; done")
    work.history.begin_turn("a task")
    for name in "abcd":  # A command with a grant of its own gets a new broker.
        work.box.run(f"echo >>{name}", grants=[Grant("write", str(outside))], check=True)
    assert 1_800_000 < stored(home) < 2_100_000
    assert [text.split()[4] for text in work.told] == ["c", "d"]

    before = work.user("cksum c d")
    work.turn("echo >>c; echo >>d")
    work.undo()
    assert work.user("cksum c d") == before


@pytest.mark.parametrize("new_brokers", [False, True])
def test_repeated_copies_of_one_file_leave_room_for_another(begin, home, outside, new_brokers):
    work = begin(limit=4_000_000)
    before = work.user("for f in a b; do head -c 1500000 /dev/urandom >$f; done; cksum a b")
    work.history.begin_turn("a task")
    for name in "aaaab":
        work.box.run(f"echo >>{name}", grants=[Grant("write", str(outside))] * new_brokers, check=True)
        assert stored(home) < 4_100_000
    work.undo()
    assert (work.user("cksum a b"), work.told) == (before, [])


def test_repeated_copies_do_not_pile_up_below_the_limit(work, home):
    before = work.user("head -c 16M /dev/urandom >db; cksum db")
    work.history.begin_turn("a task")
    for _ in range(10):
        work.run("echo >>db")
        assert stored(home) < 120 << 20
    work.undo()
    assert work.user("cksum db") == before
