import json
import tomllib

import pytest

from tests.support.driver import agent, write_config

MINE = '# my notes\r\nmodel = "x"  # why\r\n\r\n'
MINE += '[mcp_servers.old]\r\ncommand = "false"\r\n\r\n[profiles.p]\r\noss = true\r\n'


def test_add_list_and_remove_keep_the_rest_of_the_file(home, workspace):
    write_config("\ufeff" + MINE)
    path = home / ".agent" / "config.toml"
    flags = ["--add-dir", ".", "--env", "TOKEN=a=hunter2", "--allow-host", "example.com"]
    assert (
        agent("mcp", "add", "files", *flags, "--", "server", "--flag", 'a"b', cwd=workspace).returncode == 0
    )
    assert tomllib.loads(path.read_text())["mcp_servers"]["files"] == {
        "command": "server",
        "args": ["--flag", 'a"b'],
        "add_dirs": [str(workspace)],
        "allow_hosts": ["example.com"],
        "env": {"TOKEN": "a=hunter2"},
    }
    listed = agent("mcp", "list", "--json", cwd=workspace).stdout
    assert [row["name"] for row in json.loads(listed)] == ["files", "old"]
    assert "hunter2" not in listed
    assert agent("mcp", "remove", "files", cwd=workspace).returncode == 0
    assert path.read_text().split() == MINE.split()
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["add", "old", "--", "x"], "already"),
        (["add", "new"], "either a command"),
        (
            ["add", "new", "--url", "https://example.com", "--allow-network"],
            "only for a server with a command",
        ),
        (["add", "new", "--allow-host", "a b", "--", "x"], "allow_hosts"),
        (["remove", "olf"], "old"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(home, workspace, arguments, cause):
    write_config(MINE)
    result = agent("mcp", *arguments, cwd=workspace)
    assert (result.returncode, cause in result.stderr) == (2, True)
    assert (home / ".agent" / "config.toml").read_bytes() == MINE.encode()


def test_check_fails_when_a_server_does_not_start(workspace):
    write_config(MINE)
    result = agent("mcp", "list", "--check", "--json", cwd=workspace)
    assert (result.returncode, json.loads(result.stdout)[0]["detail"]) == (1, "it exited")


def test_a_link_in_the_project_does_not_choose_what_a_new_server_gets(workspace, outside):
    (workspace / "notes").symlink_to(outside)
    add = "mcp", "add", "notes", "--add-dir"
    assert "behind a link" in agent(*add, "notes", "--", "server", cwd=workspace).stderr
    assert agent(*add, outside, "--", "server", cwd=workspace).returncode == 0
