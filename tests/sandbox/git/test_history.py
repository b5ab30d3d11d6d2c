import os
import random
import subprocess
import zlib

import pytest

from sandbox.git import objects, user_content
from sandbox.git.user_content import UserContent

NAME = ".vscode/settings.json"


def git(top, *words):
    return subprocess.run(["git", *words], cwd=top, check=True, capture_output=True, text=True).stdout.strip()


def version(number):
    return b"".join(b"line %d\n" % n for n in range(200)) + b"version %d\n" % number


def commit(top, content, name=NAME):
    (top / name).parent.mkdir(exist_ok=True)
    (top / name).write_bytes(content)
    git(top, "add", "-A")
    git(top, "commit", "-qm", "change")


def holds(noted, content, name=NAME, link=False, changed=lambda path: True):
    return noted.holds(name, content, link, changed)


@pytest.fixture
def top(workspace):
    git(workspace, "init", "-q")
    commit(workspace, version(0))
    commit(workspace, version(1))
    return workspace


@pytest.mark.parametrize("init", ["--object-format=sha1", "--object-format=sha256", "--ref-format=reftable"])
@pytest.mark.parametrize("packing", [None, "true", "false"])
def test_each_committed_version_is_held_and_no_other(workspace, init, packing):
    if subprocess.run(["git", "init", "-q", init], cwd=workspace, capture_output=True).returncode:
        pytest.skip(f"this git lacks {init}")
    for number in range(4):
        for filler in range(20):
            (workspace / f"file-{filler}").write_text("enough entries for trees to be stored as deltas")
        commit(workspace, version(number))
    git(workspace, "tag", "-am", "only the tag leads here", "v1")
    git(workspace, "reset", "-q", "--hard", "HEAD~2")
    if packing:
        git(workspace, "-c", f"repack.useDeltaBaseOffset={packing}", "gc", "-q")
    noted = UserContent(f"{workspace}/.git")
    commit(workspace, version(4))
    assert [holds(noted, version(number)) for number in range(6)] == [True] * 4 + [False] * 2
    assert holds(noted, version(0).replace(b"\n", b"\r\n"))
    assert not holds(noted, version(0).replace(b"\n", b"\r\n", 1))
    assert not holds(noted, version(0), ".vscode/tasks.json") and not holds(noted, version(0), link=True)


def test_the_index_the_stash_and_a_detached_worktree_count(top, outside):
    for number in (2, 3):
        (top / NAME).write_bytes(version(number))
        git(top, "stash", "-q")
    git(top, "worktree", "add", "-q", "--detach", outside / "tree")
    commit(outside / "tree", version(4))
    (top / NAME).write_bytes(version(5))
    (top / ".envrc").symlink_to("target")
    git(top, "add", "-A")
    noted = UserContent(f"{top}/.git")
    git(top, "reset", "-q", "--hard")
    git(top, "stash", "clear")
    assert all(holds(noted, version(number)) for number in range(6))
    assert holds(noted, b"target", ".envrc", link=True) and not holds(noted, b"target", ".envrc")


@pytest.mark.parametrize(("option", "oldest"), [("--shared", True), ("--depth=1", False)])
def test_clones_that_borrow_or_lack_objects(top, outside, option, oldest):
    git(outside, "clone", "-q", option, top if oldest else f"file://{top}", ".")
    (outside / ".git/index").unlink()
    noted = UserContent(f"{outside}/.git")
    assert holds(noted, version(1)) and holds(noted, version(0)) == oldest


def test_a_later_commit_counts_only_if_the_user_moved_the_ref(top):
    noted = UserContent(f"{top}/.git")
    commit(top, version(2))
    by_command = f"{top}/.git/refs/heads/main".__eq__
    assert not holds(noted, version(2), changed=by_command)
    git(top, "pack-refs", "--all")
    assert not holds(noted, version(2), changed=by_command)
    assert holds(noted, version(2), changed=lambda path: False)


def test_the_users_commit_is_remembered_when_a_command_moves_the_ref_on(top):
    noted = UserContent(f"{top}/.git")
    commit(top, version(2))
    noted.catch_up(lambda path: False)
    commit(top, version(3))
    noted.catch_up(lambda path: True)
    assert holds(noted, version(2)) and not holds(noted, version(3))


def test_a_forged_object_proves_nothing(top):
    noted, real = UserContent(f"{top}/.git"), git(top, "rev-parse", "HEAD~:.vscode")
    commit(top, b"planted")
    planted = git(top, "rev-parse", "HEAD:.vscode")
    os.replace(*(top / ".git/objects" / name[:2] / name[2:] for name in (planted, real)))
    assert git(top, "cat-file", "blob", f"HEAD~2:{NAME}") == "planted"
    assert not holds(noted, b"planted")


def test_the_walk_is_bounded(top, monkeypatch):
    monkeypatch.setattr(user_content, "MAX_COMMITS", 4)
    for number in range(2, 5):
        commit(top, version(number))
    noted = UserContent(f"{top}/.git")
    assert holds(noted, version(1)) and not holds(noted, version(0))


def test_damaged_files_give_an_answer(top):
    git(top, "gc", "-q")
    chance, descriptors = random.Random(0), len(os.listdir("/dev/fd"))
    for path in [*top.glob(".git/objects/pack/pack-*"), top / ".git/packed-refs", top / ".git/index"]:
        whole = path.read_bytes()
        for _ in range(60):
            data = bytearray(whole)
            for _ in range(8):
                data[chance.randrange(len(data))] = chance.choice((0, 0xFF, chance.randrange(256)))
            path.unlink()
            path.write_bytes(data[: chance.choice((len(data), chance.randrange(len(data))))])
            noted = UserContent(f"{top}/.git")
            assert holds(noted, version(0)) in (True, False) and not holds(noted, version(9))
        path.unlink()
        os.mkfifo(path)
        assert not holds(UserContent(f"{top}/.git"), version(9))
        path.unlink()
        path.write_bytes(whole)
    assert holds(UserContent(f"{top}/.git"), version(0)) and len(os.listdir("/dev/fd")) == descriptors


def test_an_object_that_inflates_past_the_limit_is_missing(workspace):
    for size, found in ((100, True), (objects.MAX_OBJECT, False)):
        name = objects.object_id("blob", bytes(size), 20)
        (workspace / name[:1].hex()).mkdir()
        (workspace / name[:1].hex() / name[1:].hex()).write_bytes(
            zlib.compress(b"blob %d\0" % size + bytes(size))
        )
        with objects.Store(str(workspace), 20) as store:
            assert (store.read(name) is not None) == found
