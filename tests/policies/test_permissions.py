import os
import subprocess
import sys
from pathlib import Path

import pytest

import policies
from policies import Grant, Permissions, PolicyError
from policies.grants import describe, flag, make_grant, needed
from policies.paths import beneath, outermost
from policies.permissions import HIDDEN, NOT_READABLE, NOT_WRITABLE, PROTECTED

CHECKOUT = Path(policies.__file__).resolve().parents[1]


def touch(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


def test_a_path_is_beneath_a_folder_not_beneath_a_prefix():
    assert beneath("/a/b", "/a") and beneath("/a", "/a") and beneath("/a", "/")
    assert not beneath("/ab", "/a")
    assert outermost(["/a/b", "/a-b", "/a", "/a/c"]) == ("/a", "/a-b")


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("read-only", (NOT_WRITABLE, NOT_WRITABLE, NOT_READABLE, HIDDEN)),
        ("workspace-write", (None, NOT_WRITABLE, NOT_READABLE, HIDDEN)),
        ("danger-full-access", (None, None, None, None)),
    ],
)
def test_each_mode_reads_and_writes_what_it_says(mode, expected, workspace, outside, home):
    permissions = Permissions.for_mode(mode, workspace)
    writes = [permissions.blocks_write(f"{folder}/x") for folder in (workspace, outside)]
    reads = [permissions.blocks_read(f"{folder}/x") for folder in (outside, home / ".ssh")]
    assert (*writes, *reads) == expected
    assert Permissions.for_mode(mode, workspace, read="all").blocks_read(f"{outside}/x") is None
    assert hash(permissions) == hash(Permissions.for_mode(mode, workspace))


@pytest.mark.parametrize(
    "name",
    [
        *(".git", ".git/config", ".git/hooks/pre-commit", ".git/commondir", "a/b/.git/hooks", ".GIT/Config"),
        *(".git/modules/a/b/config", ".git/modules/a/hooks/x", ".git/worktrees/w/config.worktree"),
        *(".agent/config.toml", "sub/.vscode/tasks.json", ".mcp.json", "node_modules/x/.git/config"),
    ],
)
def test_what_runs_unasked_is_protected_at_any_depth(name, workspace):
    assert Permissions.workspace_write(workspace).blocks_write(f"{workspace}/{name}") == PROTECTED


@pytest.mark.parametrize(
    "name",
    [
        *(".git/index", ".git/refs/heads/config", ".git/modules/a/refs/heads/hooks/x", "src/hooks/config"),
        *(
            ".gitignore",
            ".github/workflows/ci.yml",
            "node_modules/x/.vscode/settings.json",
            ".venv/bin/python",
        ),
    ],
)
def test_the_rest_of_the_workspace_is_writable(name, workspace):
    assert Permissions.workspace_write(workspace).blocks_write(f"{workspace}/{name}") is None


@pytest.mark.parametrize("how", ["as the workspace", "added", "below what is added", "granted"])
def test_a_writable_home_keeps_its_dot_entries_and_secrets(how, home, workspace):
    touch(home / "dotfiles/zshrc"), touch(home / ".cache/pip/x")
    (home / ".zshrc").symlink_to("dotfiles/zshrc")
    permissions = {
        "as the workspace": Permissions.workspace_write(home),
        "added": Permissions.workspace_write(workspace, add_dirs=[home]),
        "below what is added": Permissions.workspace_write(workspace, add_dirs=[home.parent]),
        "granted": Permissions.workspace_write(workspace).with_grants([Grant("write", str(home))]),
    }[how]
    assert permissions.blocks_write(f"{home}/notes.txt") is None
    for name in (".gitconfig", ".not-there-yet", ".config/autostart/x", "bin/ls", "dotfiles/zshrc"):
        assert permissions.blocks_write(f"{home}/{name}") == PROTECTED
    assert f"{home}/.gitconfig" in permissions.protected
    assert permissions.blocks_read(f"{home}/.ssh/id") == permissions.blocks_read(f"{home}/.agent/x") == HIDDEN
    assert any(beneath(f"{home}/.cache/pip", cache) for cache in permissions.caches)


@pytest.mark.parametrize("place", [".config/nvim", ".claude/worktrees/a", ".cache/checkout"])
def test_a_workspace_inside_a_dot_folder_is_writable(place, home):
    (home / place).mkdir(parents=True)
    permissions = Permissions.workspace_write(home / place)
    assert permissions.blocks_write(f"{home}/{place}/file") is None
    assert permissions.blocks_write(f"{home}/{place}/.git/config") == PROTECTED
    assert permissions.blocks_read(f"{home}/.claude/.credentials.json") == HIDDEN


def test_our_packages_are_protected_in_a_workspace_that_holds_them():
    permissions = Permissions.workspace_write(CHECKOUT)
    assert permissions.blocks_write(f"{CHECKOUT}/policies/new.py") == PROTECTED
    assert permissions.blocks_write(f"{CHECKOUT}/README.md") is None
    assert (
        Permissions.workspace_write(CHECKOUT / "policies").blocks_write(f"{CHECKOUT}/policies/x") == PROTECTED
    )
    opened = Permissions.workspace_write(CHECKOUT, add_dirs=["policies"])
    assert opened.blocks_write(f"{CHECKOUT}/policies/new.py") is None


def test_only_the_virtual_environment_that_runs_us_is_protected(workspace):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", workspace / "ours"], check=True)
    (workspace / "theirs/lib").mkdir(parents=True)
    code = (
        "import os, policies; p = policies.Permissions.workspace_write('.');"
        "print([p.blocks_write(os.path.abspath(n)) for n in ('ours/lib/a.pth', 'theirs/lib/a.pth')])"
    )
    environ = os.environ | {"PYTHONPATH": str(CHECKOUT)}
    output = subprocess.check_output([workspace / "ours/bin/python", "-c", code], cwd=workspace, env=environ)
    assert output.strip() == b"['protected', None]"


def test_caches_are_private_unless_they_belong_to_the_project(workspace, outside, home, monkeypatch):
    monkeypatch.setenv("CARGO_HOME", str(workspace / "cargo"))
    monkeypatch.setenv("GRADLE_USER_HOME", str(outside))
    permissions = Permissions.workspace_write(workspace, read="all")
    assert {str(outside), f"{home}/.npm"} <= set(permissions.caches)
    assert f"{workspace}/cargo" not in permissions.caches
    for token in (home / ".cache/huggingface/token", workspace / "cargo/credentials.toml"):
        assert permissions.blocks_read(str(token)) == permissions.blocks_write(str(token)) == HIDDEN


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"add_dirs": ["missing"]}, "missing"),
        ({"add_dirs": "/one"}, "Expected a list"),
        ({"allow_read": ["~/.agent/auth.json"]}, "own home"),
        ({"allow_read": ["/proc/1"]}, "kernel"),
        ({"hide": ["*.pem"]}, r"\*\.pem"),
        ({"hide": ["."]}, "hidden path"),
        ({"hide": ["a\0b"]}, "not a path"),
        ({"allow_hosts": ["https://example.com"]}, "https://example.com"),
        ({"allow_ports": [70000]}, "70000"),
        ({"allow_ports": [80], "publish": [80]}, "Port 80"),
        ({"max_memory": "lots"}, "lots"),
        ({"max_memory": 512}, "512M"),
        ({"max_processes": 0}, "process limit"),
        ({"without": ["netwrok"]}, "Did you mean 'network'"),
        ({"pass_env": ["TOKEN=hunter2"]}, "^'TOKEN' must"),
        ({"read": "some"}, "some"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, named, workspace):
    with pytest.raises(PolicyError, match=named):
        Permissions.workspace_write(workspace, **options)


def test_an_option_that_the_mode_cannot_honour_is_refused(workspace, outside):
    with pytest.raises(PolicyError, match="workspace-write"):
        Permissions.read_only(workspace, add_dirs=[outside])
    with pytest.raises(PolicyError, match="hides nothing"):
        Permissions.danger_full_access(workspace, hide=[outside])


def test_a_link_in_the_workspace_does_not_choose_what_is_opened(workspace, home):
    (workspace / ".env").symlink_to(touch(home / ".ssh/id_rsa"))
    with pytest.raises(PolicyError, match="behind a link"):
        Permissions.workspace_write(workspace, allow_read=[".env"])
    assert (
        Permissions.read_only(workspace, allow_read=["~/.ssh/id_rsa"]).blocks_read(f"{home}/.ssh/id_rsa")
        is None
    )


def test_limits_have_defaults_and_take_sizes(workspace):
    assert Permissions.read_only(workspace).limits.processes >= 4096
    assert Permissions.read_only(workspace, max_memory="1.5GiB").limits.memory == 3 << 29
    assert Permissions.danger_full_access(workspace).limits == (None, None)


def test_a_grant_opens_its_path_and_nothing_hidden_or_protected_below(workspace, home):
    known = touch(home / ".ssh/known_hosts")
    (workspace / ".git/hooks").mkdir(parents=True)
    grants = [Grant("read", known), Grant("read", str(home)), Grant("write", f"{workspace}/.git")]
    permissions = Permissions.workspace_write(workspace).with_grants(grants)
    assert permissions.blocks_read(known) is None
    assert permissions.blocks_write(known) == NOT_WRITABLE
    assert permissions.blocks_read(f"{home}/.ssh/id_rsa") == HIDDEN
    assert permissions.blocks_write(f"{workspace}/.git/hooks/x") == PROTECTED
    opened = permissions.with_grants([Grant("write", f"{workspace}/.git/hooks")])
    assert opened.blocks_write(f"{workspace}/.git/hooks/x") is None
    assert opened.blocks_write(f"{workspace}/.git/config") == PROTECTED
    assert opened.with_grants(grants) == opened


def test_to_reveal_a_secret_in_a_writable_folder_is_not_to_let_it_change(home):
    key = touch(home / "project/key.pem")
    permissions = Permissions.workspace_write(home / "project", hide=[key]).with_grants([Grant("read", key)])
    assert (permissions.blocks_read(key), permissions.blocks_write(key)) == (None, PROTECTED)


def test_a_grant_to_write_a_new_path_names_the_folder_that_exists(workspace, outside):
    permissions = Permissions.workspace_write(workspace)
    assert make_grant("write", "../outside/a/b", permissions, str(workspace)) == ("write", str(outside))
    named = make_grant("write", ".vscode/tasks.json", permissions, str(workspace))
    assert named.target == f"{workspace}/.vscode/tasks.json"
    assert needed(named, permissions) and not needed(named, permissions.with_grants([named]))


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        *(("read", "~/.agent/grants.json"), ("write", "/"), ("write", "/no/such/top"), ("write", "~/.newrc")),
        *(("write", "/sys/kernel"), ("host", "*"), ("port", "http"), ("mount", "/x"), ("read", "")),
    ],
)
def test_some_doors_are_never_offered(kind, target, workspace):
    with pytest.raises(PolicyError):
        make_grant(kind, target, Permissions.workspace_write(workspace), str(workspace))


def test_a_forged_grant_does_not_open_our_home(workspace, home):
    with pytest.raises(PolicyError, match="own home"):
        Permissions.read_only(workspace).with_grants([Grant("read", f"{home}/.agent")])


def test_a_grant_is_shown_as_words_and_as_a_flag():
    assert describe(Grant("write", "/x")) == "write /x"
    assert flag(Grant("host", "*.example.com")) == "--allow-host '*.example.com'"
