# ruff: noqa: F811
"""What a launcher sees, with the workspace under /tmp. The conformance suite has it elsewhere."""

import os
import subprocess
import tempfile

import pytest

from policies import Grant
from tests.support.boxes import box, eventually, sh, start  # noqa: F401


def write(path, text="secret"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_a_write_beside_the_workspace_fails_and_temp_is_private(box, outside):
    with tempfile.NamedTemporaryFile(dir="/tmp") as hosts:
        hosts.write(b"host")
        hosts.flush()
        assert box.read_file(hosts.name, grants=[Grant("read", hosts.name)]) == b"host"
        eventually(lambda: sh(box, f"test -e {hosts.name}").returncode == 1)
        assert sh(box, f"echo mine > {hosts.name}").returncode == 0
        assert box.read_file(hosts.name, grants=[Grant("read", hosts.name)]) == b"host"
        assert sh(box, f"cat {hosts.name}").stdout == "mine\n"
    assert sh(box, "touch ../beside; chmod 777 ..; touch /dev/null").stdout.count("Read-only") == 3


def test_hidden_paths_refuse_everyone_and_never_read_as_empty(start, home):
    write(home / ".ssh/key"), write(home / ".netrc")
    box = start(read="all")
    for attempt in ("ls ~/.ssh", "cat ~/.netrc", "chmod 777 ~/.ssh; ls ~/.ssh", "ls ~/.agent"):
        assert "Permission denied" in sh(box, attempt).stdout
    assert sh(start(allow_read=[home / ".ssh"]), "cat ~/.ssh/key").stdout == "secret"


def test_a_revealed_path_inside_a_hidden_one_shows_nothing_else(start, outside):
    write(outside / "a/open/file", "shown"), write(outside / "a/open/deep/key"), write(outside / "a/key")
    write(outside / "b/key")
    box = start(hide=[outside, outside / "a/open/deep"], allow_read=[outside / "a/open"], read="all")
    assert sh(box, f"cat {outside}/a/open/file").stdout == "shown"
    for attempt in ("cat a/key", "ls b", "ls a/open/deep"):
        assert "Permission denied" in sh(box, attempt, cwd=outside).stdout
    assert sh(box, "touch new || touch a/open/new", cwd=outside).returncode == 1


def test_minimal_reading_closes_the_neighbours(start, workspace, outside):
    write(outside / "file"), write(workspace / "file", "mine")
    box = start()
    assert sh(box, "touch new && cat file").stdout == "mine"
    assert (
        "secret" not in sh(box, "cat ../outside/file").stdout and sh(box, "touch ../beside").returncode == 1
    )
    assert sh(box, "cat ../outside/file", grants=[Grant("read", str(outside))]).stdout == "secret"


def test_folders_above_a_hidden_file_are_pinned_yet_renames_and_links_cross_them(start, workspace):
    write(workspace / "a/b/key")
    box = start(hide=["a/b/key"])
    assert sh(box, "mv a c || mv a/b a/c || rm a/b/key || ln a/b/key copy").returncode == 1
    assert sh(box, "touch x && ln x a/b/y && mkdir d && mv d a/b/d").returncode == 0


def test_a_root_swapped_for_a_link_opens_nothing(start, outside, home):
    (root := outside / "root").mkdir()
    box = start(add_dirs=[root])
    assert sh(box, f"touch {root}/yes").returncode == 0
    root.rename(outside / "moved")
    root.symlink_to(home)
    assert sh(box, f"touch {root}/no").returncode == 1 and not (home / "no").exists()


def test_commands_have_no_capability_beyond_roots_access_to_files(box):
    sets = dict(
        line.split()
        for line in sh(box, "grep -E '^(Cap|NoNew|Seccomp:)' /proc/self/status").stdout.splitlines()
    )
    assert {int(sets[name], 16) for name in ("CapEff:", "CapPrm:", "CapBnd:")} == {
        0b1011 if os.geteuid() == 0 else 0
    }
    assert (sets["NoNewPrivs:"], sets["Seccomp:"]) == ("1", "2")


@pytest.mark.parametrize("read", ["minimal", "all"])
def test_an_overlay_takes_what_commands_write_to_a_cache(start, home, read):
    write(home / ".cargo/registry/warm", "warm")
    with start(read=read, keep_home=True) as first:
        assert sh(first, 'echo " more" >> ~/.cargo/registry/warm').returncode == 0
    assert sh(start(read=read, keep_home=True), "cat ~/.cargo/registry/warm").stdout == "warm more\n"
    assert sh(start(read=read), "cat ~/.cargo/registry/warm").stdout == "warm"
    assert (home / ".cargo/registry/warm").read_text() == "warm"


def test_a_secret_that_appears_in_a_cache_is_hidden(start, home):
    write(home / ".cargo/warm", "warm")
    box = start(read="all")
    sh(box, "cat ~/.cargo/credentials.toml")
    write(home / ".cargo/credentials.toml")
    assert "Permission denied" in sh(box, "cat ~/.cargo/credentials.toml").stdout


@pytest.mark.parametrize("read", ["minimal", "all"])
def test_a_cache_that_cannot_be_overlaid_is_warmed(start, home, workspace, monkeypatch, read):
    monkeypatch.setenv("AGENT_HOME", str(home / ".cache/pip/agent"))  # an overlay cannot hold its own layer
    write(home / ".cache/pip/warm", "warm"), write(workspace / "setup.py")
    script = f"cd ${{XDG_CACHE_HOME:-~/.cache}}/pip && touch file && cat warm && ! ls {home}/.cache/pip/agent"
    assert sh(start(read=read), script).returncode == 0
    assert sorted(os.listdir(home / ".cache/pip")) == ["agent", "warm"]


@pytest.mark.parametrize("name", ["with space, comma: and\nnewline", "caf\udce9"])
def test_odd_names_work(start, tmp_path, name, monkeypatch):
    (project := tmp_path / name / "project").mkdir(parents=True)
    write(tmp_path / name / "home/.cache/pip/warm", "warm")
    monkeypatch.setenv("HOME", str(tmp_path / name / "home"))
    subprocess.run(["git", "init", "-q", project], check=True)
    assert (
        sh(
            start(project), "touch a ~/.cache/pip/b && cat ~/.cache/pip/warm && ! git config core.pager x"
        ).returncode
        == 0
    )
