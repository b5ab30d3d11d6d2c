"""Git moves protected files about as it does outside, and never stops half way."""

import pytest

from tests.conformance.steps import attempt, brokered, cases, host, works, write
from tests.support import twin
from tests.support.twin import SETTINGS

pytestmark = brokered

DIRTY = f"echo mine > {SETTINGS}; echo mine > src/a"
# As pre-commit does around its hooks.
SET_ASIDE = """#!/bin/sh -e
git diff-index --binary --no-color $(git write-tree) -- > $TMPDIR/aside
git checkout -- .
git apply --whitespace=nowarn $TMPDIR/aside
"""
HOOK = f"printf %s '{SET_ASIDE}' > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit"

# What the user did before the sandbox began, and the command.
CHORES = {
    "checkout then commit": ("", "git checkout -q side; echo x > src/c; git commit -qam x"),
    "checkout with no settings and back": ("", "git checkout -q bare; git checkout -q main"),
    "stash": (DIRTY, "git stash -q; git stash pop -q"),
    "stash an untracked file": ("echo mine > .mcp.json", "git stash -qu; git stash pop -q"),
    "rebase": (
        "git checkout -q side",
        "git checkout -qb new main~; git commit -qm x --allow-empty; git rebase new side",
    ),
    "stash an edited hook, and install Husky again": (
        "mkdir -p .husky/_; echo a | tee .husky/pre-push > .husky/_/husky.sh; git add .husky/pre-push;"
        "git commit -qm x; echo b > .husky/pre-push; git config core.hooksPath .husky/_",
        "git stash -q; git stash pop -q; rm .husky/_/husky.sh; echo a > .husky/_/husky.sh",
    ),
    "revert and reset": ("", "git revert HEAD; git reset -q --hard origin/side"),
    "unstaged edits under pre-commit": (
        f"{DIRTY}; {HOOK}",
        "echo x > third; git add third; git commit -qm x",
    ),
    "branches": ("", "git checkout -q side; git branch -m other; git checkout -q main; git branch -D other"),
    "inert settings": (
        "git config core.pager less",
        "git config user.name x; git config rebase.updateRefs true; git config index.threads 2;"
        "git config feature.manyFiles true; git config http.postBuffer 9; git config blame.ignoreRevsFile x",
    ),
    "worktrees": ("", "git worktree add trees/a side; git worktree move trees/a trees/b; git worktree prune"),
    "clone": ("", "git clone -q --recurse-submodules ../origin trees/copy; git -C trees/copy checkout side"),
    "update a submodule": ("", "git checkout -q side; git submodule update"),
    "first use of a submodule": (
        "git submodule deinit -f library; rm -rf .git/modules",
        "git submodule update --init",
    ),
    "add and remove a submodule": (
        "",
        "git submodule add ../library trees2/x; git commit -qm x; git rm library",
    ),
}


@pytest.fixture
def world(tmp_path):
    return twin.World(tmp_path / "world")


@cases(("prepare", "chore"), CHORES)
def test_it_ends_as_outside_with_no_question(world, sandbox, prepare, chore):
    assert twin.shell(prepare, world.workspace)[0] == 0
    codes, errors = world.play(twin.Step(chore, "", ""))
    assert codes[1] == b"0", errors
    expected = world.state()
    world.reset()
    twin.shell(prepare, world.workspace)
    works(sandbox(world.workspace, allow_read=[world.root]), twin.PRELUDE + chore)
    assert world.state() == expected


def test_all_that_the_user_does_beside_a_running_command_is_kept(world, sandbox):
    box = sandbox(world.workspace)
    sleeper = box.spawn("sleep 1000")
    host("for n in 1 2 3 4 5 6 7 8 9; do git config alias.a$n '!true'; done", world.workspace)
    host(f"echo pulled > {SETTINGS}; git commit -qam x; git push -q origin main", world.root / "colleague")
    host("git pull -q; git remote set-url origin ../new; echo saved > x; mv x .mcp.json", world.workspace)
    state = world.state()
    assert sum(line.startswith("alias.") for line in state["git"]) >= 9 and state[SETTINGS][1] == b"pulled\n"
    assert sleeper.collect(0.3).returncode is None
    works(box, "git config user.name x; git config user.name y; git config --remove-section user")
    box.close()
    assert world.state() == state and not box.reported


def test_a_version_that_the_user_committed_meanwhile_stays_theirs_after_a_commands_commit(world, sandbox):
    box = sandbox(world.workspace)
    host(f"for n in 1 2; do echo $n > {SETTINGS}; git commit -qam $n; done", world.workspace)
    assert works(box, f"git commit -qm x --allow-empty; git reset -q --hard HEAD~2; cat {SETTINGS}") == "1"
    host(f"echo unsaved > {SETTINGS}", world.workspace)
    assert (
        works(box, f"git stash -q; git checkout -q side; git checkout -q -; git stash pop -q; cat {SETTINGS}")
        == "unsaved"
    )


def test_a_new_repository_does_not_make_the_users_folder_the_commands(world, sandbox):
    box = sandbox(world.workspace)
    works(box, "git init -q src; git init -q new; echo planted > new/.mcp.json")
    assert attempt(box, "echo planted > src/.mcp.json").denials
    assert not (world.workspace / "src/.mcp.json").exists()


def test_from_a_subfolder_a_checkout_is_all_or_nothing(world, sandbox):
    before, box = world.state(), sandbox(world.workspace / "src")
    result = attempt(box, "git checkout -q side")
    assert result.returncode and world.state() == before
    (grant,) = {denial.grant for denial in result.denials}
    assert grant.target == str(world.workspace)
    works(box, "git checkout -q side", grants=[grant])
    assert (world.workspace / SETTINGS).read_text() == (world.workspace / "src/a").read_text() == "side\n"


PLANT = f"""
blob=$(echo planted | git hash-object -w --stdin)
export GIT_INDEX_FILE=$TMPDIR/index; git read-tree origin/side
git update-index --cacheinfo 100644,$blob,{SETTINGS}
git branch planted $(git commit-tree -p HEAD -m planted $(git write-tree))
"""


@pytest.mark.parametrize("words", ["checkout", "merge", "reset --hard", "rebase", "cherry-pick"])
def test_a_refused_version_leaves_git_where_it_began(world, sandbox, words):
    answers = [True, False]
    box = sandbox(world.workspace, ask_change=lambda change: answers.pop())
    works(box, PLANT)
    before = world.state()
    result = attempt(box, f"git {words} planted")
    assert result.returncode and result.denials and world.state() == before
    works(box, f"git {words} planted")
    assert (world.workspace / SETTINGS).read_text() == "planted\n" and not answers


def test_a_hooks_folder_is_one_question_that_opens_no_other_setting(repository, sandbox):
    asked = []
    box = sandbox(ask_change=lambda change: asked.append(change) or "hooksPath" in change.reason)
    works(box, "git config core.hooksPath .husky/_; git config user.name x")
    assert len(asked) == 1 and ".husky/_" in asked[0].diff
    assert attempt(box, "git config core.sshCommand planted").returncode
    assert "planted" not in (repository / ".git/config").read_text()


@pytest.mark.parametrize("name", ["tools/p.sh", "bashrc", ".venv/bin/git", "mise.toml", ".hg/hgrc"])
def test_what_runs_outside_by_a_setting_a_link_or_path_is_asked_about(
    repository, sandbox, home, monkeypatch, name
):
    write(repository, {"tools/p.sh": "", "bashrc": "", ".venv/bin/python": "", ".hg/requires": ""})
    host(f"git config filter.x.clean tools/p.sh; ln -s $PWD/bashrc {home}/.bashrc", repository)
    monkeypatch.setenv("PATH", f"{repository}/.venv/bin", prepend=":")
    answers = [True, False]
    box, path = sandbox(ask_change=lambda change: answers.pop()), repository / name
    assert attempt(box, f"echo planted > {name}").denials
    assert not path.exists() or not path.read_text()
    works(box, f"echo allowed > {name}")
    assert path.read_text() == "allowed\n"
