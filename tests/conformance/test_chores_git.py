import pytest

from tests.conformance.steps import attempt, brokered, cases, host, works, write

COMMIT = "echo two > second; git add second; git commit -qm second"
SIDE = "git switch -qc side; echo side > side; git add side; git commit -qm side; git switch -q main"
SUBMODULE = "git init -q ../library; git -C ../library commit -q --allow-empty -m library; "
SUBMODULE += "git -c protocol.file.allow=always submodule -q add ../library library; git commit -qm submodule"

# The chore, and what the user's own git must find afterwards.
CHORES = {
    "add and commit": (COMMIT, "git cat-file -e HEAD:second"),
    "amend": ("git commit -q --amend -m better", "git log -1 | grep better"),
    "branch": (f"{SIDE}; git branch new side; git branch x; git branch -d x", "git cat-file -e new:side"),
    "merge": (f"{SIDE}; {COMMIT}; git merge side", "git rev-parse HEAD^2"),
    "rebase": (f"{SIDE}; {COMMIT}; git rebase main side", "git cat-file -e side:second"),
    "interactive rebase": (f"{COMMIT}; git rebase -i HEAD~", "git cat-file -e HEAD:second"),
    "resolve a conflict": (
        "git switch -qc side; echo a > file; git commit -qam a; git switch -q main; echo b > file;"
        "git commit -qam b; git rebase side || { echo c > file; git add file; git rebase --continue; }",
        "git show main:file | grep c",
    ),
    "cherry-pick and revert": (f"{SIDE}; git cherry-pick side; git revert HEAD", "git log -1 | grep Revert"),
    "stash": ("echo new > file; git stash; git stash apply; git commit -qam new", "git stash list | grep ."),
    "tag": ("git tag -am release v1", "git describe | grep v1"),
    "gc": (
        f"{SIDE}; {COMMIT}; git gc -q --prune=now",
        "git rev-parse main~ side; ls .git/objects/pack/*.pack",
    ),
    "bisect": (f"{COMMIT}; git bisect start HEAD HEAD~; git bisect reset", "git symbolic-ref HEAD"),
    "log and diff without a pager": ("git -p log; git -p show", "true"),
    "add a worktree": (
        f"git worktree add -q $TMPDIR/w -b side; cd $TMPDIR/w; {COMMIT}",
        "git show side:second",
    ),
    "a scratch repository": (
        f"git clone -q . $TMPDIR/copy; cd $TMPDIR/copy; git config a.b c; {COMMIT}",
        "true",
    ),
}


def assert_clean(path):
    assert host("git fsck >&2; git status --porcelain --ignored", path).stdout == ""


@cases(("chore", "check"), CHORES)
def test_git_works(repository, box, chore, check):
    if "worktree" in chore and box.enforcement.backend == "seatbelt":
        pytest.skip("with no broker, protected names are refused")
    works(box, chore)
    host(check, repository)
    assert works(box, "git status --porcelain --ignored") == ""
    assert_clean(repository)


def test_pruning_keeps_the_users_worktrees_and_drops_a_deleted_one(repository, sandbox, outside):
    host(f"git worktree add -q {outside}/early; git worktree add -q {outside}/gone", repository)
    host(f"rm -r {outside}/gone", repository)
    box = sandbox()
    works(box, "git worktree prune")
    host(f"git worktree add -q {outside}/late", repository)
    works(box, "git worktree prune")
    assert sorted(path.name for path in (repository / ".git/worktrees").iterdir()) == ["early", "late"]
    assert attempt(box, f"cat {outside}/late/file").stdout == ""


def test_git_reads_from_a_subfolder_of_a_linked_worktree(repository, sandbox, outside):
    host(f"git worktree add -q {outside}/side; mkdir {outside}/side/app", repository)
    assert works(sandbox(path=outside / "side/app"), "git status -sb") == "## side"


def test_a_clone_that_borrows_objects_is_told_its_grant(repository, sandbox, outside):
    host(f"git clone -q --shared . {outside}/borrower", repository)
    denials = attempt(sandbox(path=outside / "borrower"), "git log").denials
    assert denials and all(d.grant.target.startswith(f"{repository}/.git/objects") for d in denials)


def test_a_forged_worktree_reveals_nothing(repository, sandbox, outside):
    write(outside, {"other/.git": "gitdir: /elsewhere/private"})
    write(repository, {".git/worktrees/a/gitdir": f"{outside}/other/.git"})
    assert "private" not in attempt(sandbox(), f"cat {outside}/other/.git").stdout


def test_git_works_in_a_linked_worktree(repository, sandbox, tmp_path):
    host("git worktree add -q ../linked -b side", repository)
    works(
        sandbox(tmp_path / "linked"), f"{COMMIT}; echo x > file; git stash; git rebase main; git branch more"
    )
    host("git cat-file -e more:second", repository)
    assert_clean(tmp_path / "linked")


def test_git_works_in_a_submodule_of_the_workspace(repository, sandbox):
    host(SUBMODULE, repository)
    works(sandbox(), f"(cd library; {COMMIT}); git commit -qam bump")
    host("git -C library cat-file -e HEAD:second", repository)
    assert_clean(repository)


def test_git_works_when_the_workspace_is_a_submodule(repository, sandbox):
    host(SUBMODULE, repository)
    works(sandbox(repository / "library"), COMMIT)
    assert_clean(repository / "library")


@brokered
def test_a_new_project_can_become_a_repository(box, workspace):
    works(box, "git init -q")
    works(box, COMMIT)
    host("git cat-file -e HEAD:second", workspace)


@brokered
def test_a_repository_can_be_cloned_into_the_workspace(repository, box):
    works(box, "git clone -q . vendor/copy")
    works(box, f"cd vendor/copy; git fetch -q origin; {COMMIT}")
    host("git cat-file -e HEAD:second", repository / "vendor/copy")


def test_the_users_own_hook_runs_inside(repository, sandbox):
    host(
        "printf '#!/bin/sh\\ntouch hooked' > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit",
        repository,
    )
    works(sandbox(), COMMIT)
    assert (repository / "hooked").exists()


def test_a_tracked_env_file_is_ordinary(repository, sandbox):
    host("echo A=1 > .env.test; git add -f .env.test; git commit -qm env", repository)
    assert works(sandbox(), "cat .env.test; echo B=2 >> .env.test; git commit -qam more") == "A=1"


def test_a_hidden_env_file_does_not_upset_git(repository, sandbox):
    host("echo .env > .gitignore; echo A=1 > .env", repository)
    works(sandbox(), "git add -A; git commit -qm all; echo x > file; git stash -u; git stash pop")
    assert (repository / ".env").read_text() == "A=1\n"


def test_git_commits_with_no_identity_and_a_commands_own_wins(home, workspace, sandbox):
    (home / ".gitconfig").unlink()
    commit = "git commit -q --allow-empty -m x; git log -1 --format=%an"
    box = sandbox()
    assert box.run(f"git init -q; {commit}", text=True).stdout == "agent\n"
    assert box.run(f"git config user.name Me; {commit}", text=True).stdout == "Me\n"
