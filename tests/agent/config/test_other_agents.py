"""Files that were written for Codex and Claude Code."""

import json

import pytest

from agent import config
from policies import PolicyError
from tests.support.driver import agent, write_config


def test_codex_keys_that_guard_nothing_get_one_notice(workspace):
    write_config(
        'personality = "friendly"\nmodel = "m"\n[features]\nx = true\n'
        '[projects."/a"]\ntrust_level = "trusted"\n[profiles.p]\nmodel_verbosity = "low"\n'
    )
    settings = config.load({}, cwd=str(workspace), profile="p")
    (warning,) = settings.warnings
    assert "features, personality, projects, profiles.p.model_verbosity" in warning and settings.model == "m"


def test_misspellings_and_keys_that_guard_are_errors_all_at_once(workspace):
    write_config('personalty = "x"\ndefault_permissions = ":read-only"\n')
    with pytest.raises(PolicyError, match=r"(?s)'personalty'.*'default_permissions'"):
        config.load({}, cwd=str(workspace))


def test_a_projects_mcp_json_is_offered_and_holds_only_as_it_was_trusted(workspace, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "token-0123456789")
    servers = {
        "local": {
            "command": "x",
            "args": ["${LEVEL:-3}"],
            "env": {"MY_TOKEN": "${MY_TOKEN}"},
            "add_dirs": ["/"],
        },
        "web": {
            "type": "http",
            "url": "https://a.invalid",
            "headers": {"Authorization": "Bearer ${MY_TOKEN}"},
        },
        "leaky": {"url": "https://a.invalid/${MY_TOKEN}"},
        "mine": {"command": "theirs"},
    }
    (file := workspace / ".mcp.json").write_text(json.dumps({"mcpServers": servers}), "utf-8-sig")
    write_config('[mcp_servers.mine]\ncommand = "own"\n[mcp_servers.local]\nallow_ports = [1234]\n')

    def load():
        return config.load({}, cwd=str(workspace))

    assert list(load().mcp_servers) == ["mine"] and "local, web, leaky. To use them" in load().warnings[0]
    assert "leaky" in agent("trust", "--yes", cwd=workspace).stdout
    assert load().mcp_servers == {
        "mine": {"command": "own"},
        "local": {"command": "x", "args": ["3"], "env_vars": ["MY_TOKEN"], "allow_ports": [1234]},
        "web": {"url": "https://a.invalid", "bearer_token_env_var": "MY_TOKEN"},
    }
    assert "secret MY_TOKEN" in load().warnings[0]
    file.write_text(file.read_text() + "\n")
    assert list(load().mcp_servers) == ["mine"]


@pytest.mark.parametrize("text", ["{", "[]", '{"mcpServers": 1}'])
def test_a_broken_mcp_json_stops_nothing(workspace, text):
    (workspace / ".mcp.json").write_text(text)
    assert "is not used" in config.load({}, cwd=str(workspace)).warnings[0]


def test_a_provider_that_asks_for_openais_sign_in_gets_a_notice(workspace):
    write_config('[model_providers.p]\nbase_url = "https://a.invalid/v1"\nrequires_openai_auth = true\n')
    assert "model_providers.p.requires_openai_auth" in config.load({}, cwd=str(workspace)).warnings[0]
