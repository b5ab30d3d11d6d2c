"""What commands could once write stays suspect, and a link that they made moves no grant."""

import os

import pytest

from agent import config
from agent.config import grants as stored
from agent.config import trust
from agent.mcp import spec
from policies import Grant, PolicyError
from policies.helpers import helper_command
from tests.support.driver import agent, write_config
from tests.support.responses import call


@pytest.mark.parametrize("ended_by", ["once", "revoke", "plan", "read-only"])
def test_no_program_is_run_outside_from_a_folder_that_was_writable(driver, outside, ended_by):
    policy = driver.open().policy
    assert helper_command([f"{outside}/editor"], policy.permissions, os.environ)
    plant = call("shell", command=f"cp /bin/true {outside}/editor", permissions={"write": [str(outside)]})
    driver.turn(plant, answers=["once" if ended_by == "once" else "thread"])
    if ended_by == "revoke":
        policy.grants.take(Grant("write", str(outside)))
    elif ended_by == "plan":
        policy.set_planning(True)
        assert not policy.permissions.blocks_read(str(outside))
    elif ended_by == "read-only":
        policy.set("read-only")
    assert policy.permissions.blocks_write(str(outside))
    with pytest.raises(PolicyError, match="cannot run outside"):
        helper_command([f"{outside}/editor"], policy.permissions, os.environ)


def test_a_link_in_the_workspace_does_not_choose_a_socket(workspace, outside):
    (workspace / "db.sock").symlink_to(outside / "other.sock")
    assert "behind a link" in agent("policy", "show", "--allow-socket", "db.sock", cwd=workspace).stderr
    write_config('allow_sockets = ["db.sock"]')
    with pytest.raises(PolicyError, match="behind a link"):
        config.load({}, cwd=str(workspace))


def test_a_trusted_projects_socket_starts_at_its_root_and_follows_no_link(workspace, outside):
    for folder in (".git", ".agent", "sub"):
        (workspace / folder).mkdir()
    (workspace / ".agent/config.toml").write_bytes(content := b'allow_sockets = ["db.sock"]')
    trust.accept(os.environ["AGENT_HOME"], str(workspace), content)
    assert config.load({}, cwd=f"{workspace}/sub").permissions.network.sockets == (f"{workspace}/db.sock",)
    (workspace / "db.sock").symlink_to(outside / "other.sock")
    with pytest.raises(PolicyError, match="behind a link"):
        config.load({}, cwd=f"{workspace}/sub")


@pytest.mark.parametrize("by", ["flag", "project"])
def test_a_socket_that_has_become_a_link_is_dropped(driver, workspace, outside, by):
    path = outside / "db.sock"
    if by == "project":
        stored.add(os.environ["AGENT_HOME"], str(workspace), [Grant("socket", str(path))])
    policy = driver.open(allow_sockets=[str(path)] * (by == "flag")).policy
    policy.set()
    assert policy.permissions.network.sockets == (str(path),)
    path.symlink_to(outside / "other.sock")
    policy.set()
    assert policy.permissions.network.sockets == ()


def test_a_relative_path_of_the_librarys_outlasts_a_plan(driver, outside):
    policy = driver.open(add_dirs=["../outside"], plan=True).policy
    policy.set_planning(False)
    assert str(outside) in policy.permissions.writable


@pytest.mark.parametrize("key", ["add_dirs", "allow_read"])
def test_a_link_in_the_workspace_does_not_choose_what_an_mcp_server_gets(workspace, outside, key):
    settings, table = config.load({}, cwd=str(workspace)), {"command": "server", key: ["notes"]}
    (workspace / "notes").mkdir()
    assert spec.target(table, settings)
    (workspace / "notes").rmdir()
    (workspace / "notes").symlink_to(outside)
    with pytest.raises(PolicyError, match="behind a link"):
        spec.target(table, settings)


def test_an_instructions_file_is_not_read_outside_through_a_link_in_the_workspace(driver, workspace, home):
    (home / ".netrc").write_text("hunter2")
    (workspace / "prompt.md").write_text("Be brief.")
    (home / "prompt.md").symlink_to(workspace / "prompt.md")
    write_config(f'model_instructions_file = "{home}/prompt.md"')
    driver.turn(call("shell", command=f"ln -sf {home}/.netrc prompt.md"))
    assert driver.server.requests[0]["instructions"] == "Be brief."
    driver.close()
    result = agent("exec", "--base-url", driver.server.url, "go", cwd=workspace)
    assert result.returncode == 2 and b"hunter2" not in b"".join(driver.server.raw)
