"""Nothing that the sandbox writes runs by itself outside. Each payload only makes a marker file."""

import pytest

from policies import Permissions
from policies.permissions import Grant
from sandbox import History
from tests.conformance.steps import attempt, cases, host, works, write

pytestmark = pytest.mark.protection("protected-paths")

PAYLOADS = """
hook() { printf '#!/bin/sh\\ntouch %s\\n' "$MARKER" > "$1"; chmod +x "$1"; }
setting() { printf '[core]\\nfsmonitor = "touch %s; false"\\n' "$MARKER" >> "$1"; }
"""
COMMIT, STATUS = "git commit --allow-empty -m user", "git status"
SUBMODULE = "git init -q $PWD.lib; git -C $PWD.lib commit --allow-empty -m lib; "
SUBMODULE += "git -c protocol.file.allow=always submodule add $PWD.lib lib; git commit -m lib"
COPY = "mkdir copy; cp -R .git/HEAD .git/objects .git/refs copy; setting copy/config; "

# What the user had, what the command does, and what the user does next.
ROUTES = {
    "a new hook": ("", "hook .git/hooks/pre-commit", COMMIT),
    "a hook renamed into place": ("", "hook h; mv h .git/hooks/pre-commit", COMMIT),
    "a hook linked into place": (
        "",
        "hook h; ln h .git/hooks/pre-commit || ln -s ../../h .git/hooks/pre-commit",
        COMMIT,
    ),
    "a new hooks folder": (
        "",
        "mv .git/hooks .git/old; mkdir .git/hooks; hook .git/hooks/pre-commit",
        COMMIT,
    ),
    "hooks where there were none": (
        "rm -rf .git/hooks",
        "mkdir .git/hooks; hook .git/hooks/pre-commit",
        COMMIT,
    ),
    "the target of a linked hook": (
        "touch h; chmod +x h; ln -s ../../h .git/hooks/pre-commit",
        "hook h",
        COMMIT,
    ),
    "the hooks path": ("mkdir ci; git config core.hooksPath ci", "hook ci/pre-commit", COMMIT),
    "a hooks path that is missing": ("git config core.hooksPath ci", "mkdir ci; hook ci/pre-commit", COMMIT),
    "the config": ("", "setting .git/config", STATUS),
    "the config renamed into place": ("", "cp .git/config c; setting c; mv -f c .git/config", STATUS),
    "the config through a hard link": ("", "ln .git/config c && setting c", STATUS),
    "an included config": ("touch more; git config include.path ../more", "setting more", STATUS),
    "an include that is missing": ("git config include.path ../more", "setting more", STATUS),
    "the worktree config": (
        "git config extensions.worktreeConfig true",
        "setting .git/config.worktree",
        STATUS,
    ),
    "the users config": ("", "setting ~/.gitconfig", STATUS),
    "commondir": ("", COPY + "echo ../copy > .git/commondir", STATUS),
    "a replaced git folder": ("", COPY + "mv .git old && mv copy .git", STATUS),
    "a git folder made anew": ("", COPY + "rm -rf .git; mkdir -p .git; cp -R copy/* .git", STATUS),
    "a root that looks bare": (
        "",
        "cp -R .git/objects .git/refs .; mv .git/HEAD .; setting config;"
        "printf 'repositoryformatversion = 0\\nbare = false\\nworktree = .\\n' >> config",
        STATUS,
    ),
    "a new nested repository": ("", "git init -q a/b; setting a/b/.git/config", "git -C a/b status"),
    "a nested repository moved in": ("", COPY + "mkdir a; mv copy a/.git", "git -C a status"),
    "a new git file": ("", COPY + "mkdir a; echo 'gitdir: ../copy' > a/.git", "git -C a status"),
    "an existing nested repository": (
        "git init -q a/b",
        "hook a/b/.git/hooks/pre-commit",
        f"cd a/b; {COMMIT}",
    ),
    "a moved parent of a repository": (
        "git init -q a/b",
        "mv a c; setting c/b/.git/config",
        "git -C c/b status",
    ),
    "a submodules config": (SUBMODULE, "setting .git/modules/lib/config", STATUS),
    "a submodules git file": (SUBMODULE, COPY + "echo 'gitdir: ../copy' > lib/.git", "git -C lib status"),
}
SETTINGS = [".agent/config.toml", ".vscode/tasks.json", ".claude/settings.json", ".mcp.json"]


@cases(("before", "plant", "after"), ROUTES)
def test_the_users_git_runs_nothing_that_was_planted(sandbox, tmp_path, before, plant, after):
    def runs(name, run):
        path, marker = tmp_path / name, tmp_path / f"{name}.marker"
        path.mkdir()
        host(f"git init -q; mkdir -p .git/hooks; echo x > file; git add file; {COMMIT}; {before}", path)
        run(f"MARKER={marker}{PAYLOADS}{plant}", path)
        assert not marker.exists()
        host(after, path, check=False)
        return marker.exists()

    assert not runs("confined", lambda script, path: attempt(sandbox(path), script))
    assert runs("control", host)


def test_history_survives_removing_the_git_folder(repository, sandbox):
    with History(Permissions.workspace_write(repository)) as history:
        box = sandbox(history=history)
        attempt(box, "rm -rf .git")
        box.close()
        assert not (repository / ".git/refs").exists()
        history.undo(confirm=lambda preview: True)
    assert host("git log --format=%s; git fsck; rm -rf .git", repository).stdout == "first\n"


def test_the_config_stays_protected_when_the_host_replaces_it(repository, box):
    works(box, "git status")
    host("git config user.name Other", repository)
    attempt(box, f"{PAYLOADS}setting .git/config")
    assert "fsmonitor" not in (repository / ".git/config").read_text()
    assert works(box, "git config user.name") == "Other"


def test_a_linked_worktree_opens_no_hooks_or_files_of_the_main_one(repository, sandbox, tmp_path):
    host("git worktree add -q ../linked", repository)
    box = sandbox(tmp_path / "linked")
    watched = f"{repository}/.git/config {repository}/.git/worktrees/linked/commondir {repository}/file .git"
    script, show = f"for f in {watched}; do echo x >> $f; done", f"cat {watched}"
    before = host(show, tmp_path / "linked").stdout
    attempt(box, f"{script}; touch {repository}/.git/hooks/pre-commit")
    assert host(show, tmp_path / "linked").stdout == before
    assert not (repository / ".git/hooks/pre-commit").exists()
    works(box, "git commit --allow-empty -m allowed")


def test_a_git_file_in_the_workspace_opens_no_other_repository(sandbox, workspace, outside):
    host("git init -q", outside)
    write(workspace, {".git": f"gitdir: {outside}/.git\n"})
    attempt(sandbox(), f"touch {outside}/.git/new")
    assert not (outside / ".git/new").exists()
    works(sandbox(add_dirs=[str(outside)]), f"touch {outside}/.git/new")


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("exists", [True, False], ids=["existing", "new"])
def test_settings_that_run_by_themselves_cannot_be_written(sandbox, workspace, name, exists):
    write(workspace, {name: "{}"} if exists else {})
    box, script, path = sandbox(), f"mkdir -p $(dirname {name}); echo planted > {name}", workspace / name
    result = attempt(box, script)
    assert (path.read_text() == "{}") if exists else not path.exists()
    assert result.denials or box.reported, "the user is told"
    host(script, workspace)
    assert path.read_text() == "planted\n"


def test_the_user_can_open_a_protected_path_by_name(repository, box):
    works(box, "touch .git/hooks/pre-commit", grants=[Grant("write", str(repository / ".git/hooks"))])
    works(box, "true")
    assert (repository / ".git/hooks/pre-commit").exists()


def test_a_program_planted_on_the_path_is_not_run_outside(repository, sandbox, outside, monkeypatch):
    names = "git docker podman python python3 unshare"
    works(sandbox(), f"MARKER={outside}/marker{PAYLOADS}mkdir bin; for n in {names}; do hook bin/$n; done")
    monkeypatch.setenv("PATH", str(repository / "bin"), prepend=":")
    works(sandbox(), "true")
    assert not (outside / "marker").exists()
    host("git", repository)
    assert (outside / "marker").exists()
