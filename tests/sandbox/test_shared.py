"""Secrets and protected files, through a real sandbox."""

import pytest

from policies.permissions import Permissions
from sandbox import Sandbox
from tests.conformance.steps import host
from tests.support.needs import need


@pytest.fixture
def sh(workspace):
    return lambda script: host(script, workspace).stdout


@pytest.fixture
def repository(workspace, sh):
    sh("git init -q; echo one > file; git add file; git commit -qm first")
    return workspace


@pytest.fixture
def box(repository):
    with Sandbox(Permissions.workspace_write(repository)) as box:
        yield box


def passes(box, script):
    result = box.run(f"set -e; {script}", text=True)
    assert (result.returncode, result.denials) == (0, ()), result.stderr
    return result.stdout


def test_git_passes_over_a_hidden_env_file(box, repository, sh):
    sh("mkdir app; echo KEY=1 | tee .env > app/.env.local")
    assert (
        passes(box, "touch new; git stash -qu; git stash pop -q >/dev/null; git add -A; git status -s")
        == "A  new\n"
    )
    assert (repository / ".env").read_text() == "KEY=1\n"


def test_a_command_keeps_using_the_env_file_that_it_made(box):
    passes(box, "echo A=1 > .env")
    assert passes(box, "echo B=2 >> .env; cat .env") == "A=1\nB=2\n"


def test_a_refusal_is_reported_with_the_command_that_made_it(box, repository):
    result = box.run("echo ../elsewhere > .git/commondir")
    assert [denial.target for denial in result.denials] == [str(repository / ".git/commondir")]
    assert not (repository / ".git/commondir").exists()


def test_an_edit_by_the_user_between_commands_is_kept_and_protected(box, repository, sh):
    passes(box, "true")
    sh("git config core.pager less; echo {} > .mcp.json")
    assert len(box.run("echo x >> .git/config; echo x >> .mcp.json").denials) == 2
    assert sh("git config core.pager; cat .mcp.json") == "less\n{}\n"


def test_cargo_new_makes_its_repository(box, repository):
    need("cargo")
    passes(box, "cargo new -q --vcs git demo; git -C demo status")
    assert (repository / "demo/.git/config").exists()


@pytest.mark.parametrize("setting", ["core.fsmonitor evil", "remote.origin.url https://example.com/other"])
def test_submodule_update_works_and_the_submodules_config_stays_the_users(setting, box, sh):
    sh("git clone -q . ../lib; git -c protocol.file.allow=always submodule add -q ../lib; git commit -qm lib")
    before = sh("git -C lib config --local -l")
    passes(box, "git submodule update")
    assert box.run(f"git -C lib config {setting}").denials
    assert sh("git -C lib config --local -l") == before
