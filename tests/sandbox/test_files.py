# ruff: noqa: F811
import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from policies import Grant, PolicyError
from sandbox import FileWrite
from sandbox.launcher.file_access import Transaction
from tests.support.boxes import box, eventually, sh, start  # noqa: F401


def test_reading_is_confined_bounded_and_never_waits(box, workspace, home):
    (workspace / "file").write_bytes(b"0123456789")
    os.mkfifo(workspace / "fifo")
    (home / ".netrc").write_text("secret")
    (workspace / "link").symlink_to(home / ".netrc")
    assert box.read_file("file", limit=4, truncate=True) == b"0123"
    assert box.read_file("file", limit=10) == b"0123456789"
    with pytest.raises(OSError, match="over 9 bytes"):
        box.read_file("file", limit=9)
    assert box.list_dir(".") == ["fifo", "file", "link"]
    for path, code in [
        ("fifo", errno.EINVAL),
        ("/dev/zero", errno.EINVAL),
        (".", errno.EISDIR),
        ("link", errno.ENOENT),
    ]:
        with pytest.raises(OSError) as failure:
            box.read_file(path)
        assert failure.value.errno == code
    assert box.read_file("link", grants=[Grant("read", str(home / ".netrc"))]) == b"secret"


def test_write_file_creates_or_overwrites_and_is_confined(box, workspace, outside):
    box.write_file("new/file", b"a long old text")
    (workspace / "new/file").chmod(0o750)
    box.write_file(workspace / "new/file", "é")
    assert (box.read_file("new/file").decode(), (workspace / "new/file").stat().st_mode & 0o777) == (
        "é",
        0o750,
    )
    for path in outside / "file", workspace / ".envrc":
        path.write_text("mine")
    (workspace / "link").symlink_to(outside / "file")
    for name in "link", ".envrc":
        with pytest.raises(OSError):
            box.write_file(name, "theirs")
        assert (workspace / name).read_text() == "mine"
    for path in outside / "file", outside / "new":
        box.write_file(path, "granted", grants=[Grant("write", str(path))])
        assert path.read_text() == "granted"


def test_writes_keep_modes_and_links_and_make_folders(box, workspace):
    script = workspace / "script"
    script.write_bytes(b"a long old text")
    script.chmod(0o750)
    os.link(script, workspace / "twin")
    (workspace / "link").symlink_to("script")
    box.write_files(
        [FileWrite("link", b"new", b"a long old text"), FileWrite("a/b/copy", b"", None, "script")]
    )
    assert (workspace / "twin").read_bytes() == b"new" and (workspace / "link").is_symlink()
    assert (workspace / "a/b/copy").stat().st_mode & 0o777 == script.stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize(
    "last",
    [
        FileWrite("../outside/new", b"x", None),
        FileWrite("../outside/file", None, b"theirs"),
        FileWrite("kept", b"x", b"not what it holds"),
        FileWrite("kept", b"x", None),
        FileWrite(".agent/config.toml", b"x", None),
    ],
)
def test_when_one_write_fails_nothing_changes(box, workspace, outside, last):
    before = {"changed": b"1", "deleted": b"2", "kept": b"3"}
    for name, data in before.items():
        (workspace / name).write_bytes(data)
    (outside / "file").write_bytes(b"theirs")
    changes = [
        FileWrite("changed", b"x", b"1"),
        FileWrite("deleted", None, b"2"),
        FileWrite("a/new", b"x", None),
    ]
    with pytest.raises(OSError) as failure:
        box.write_files([*changes, last])
    assert failure.value.filename.endswith(os.path.basename(last.path))
    assert {path.name: path.read_bytes() for path in workspace.iterdir()} == before
    box.write_files(changes)
    assert sorted(os.listdir(workspace)) == ["a", "changed", "kept"]


@pytest.mark.parametrize("mode", ["workspace-write", "read-only"])
def test_a_granted_file_can_be_created_changed_and_deleted_but_not_its_neighbour(start, outside, mode):
    box, path = start(mode=mode), str(outside / "new/file")
    grants = [Grant("write", path)]
    with pytest.raises(PermissionError):
        box.write_files(
            [FileWrite(path, b"1", None), FileWrite(str(outside / "other"), b"", None)], grants=grants
        )
    with pytest.raises(PolicyError, match="does not exist"):
        box.run("true", grants=grants)
    for data, expect in [(b"1", None), (b"2", b"1"), (None, b"2")]:
        box.write_files([FileWrite(path, data, expect)], grants=grants)
    assert [found.name for found in outside.rglob("*")] == ["new"]
    assert sh(box, f"touch {outside}/new/file").returncode == 1


def test_exact_writes_follow_no_link(workspace, outside, monkeypatch):
    monkeypatch.chdir(workspace)
    (workspace / "swapped").symlink_to(outside)
    changes = [(str(workspace / "swapped/file"), b"", None, None)]
    with pytest.raises(OSError, match="link"):
        Transaction(exact=True).apply(changes)
    assert os.listdir(outside) == []
    Transaction(exact=False).apply(changes)
    assert os.listdir(outside) == ["file"]


def test_writes_that_have_begun_are_finished_when_the_caller_is_killed(start, workspace):
    source = """
from policies import Permissions
from sandbox import FileWrite, Sandbox
Sandbox(Permissions.workspace_write(".")).write_files([FileWrite(str(n), b"x", None) for n in range(500)])
"""
    with subprocess.Popen([sys.executable, "-c", source], cwd=workspace) as caller:
        eventually((workspace / "0").exists)
        caller.kill()
    eventually((workspace / "499").exists)


def test_stopping_all_commands_does_not_tear_a_set_of_writes(start, workspace):
    box = start()
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(box.write_files, [FileWrite(str(n), b"x", None) for n in range(1000)])
        eventually((workspace / "0").exists)
        box.stop_all()
        writing.result()
    assert (workspace / "999").exists()
