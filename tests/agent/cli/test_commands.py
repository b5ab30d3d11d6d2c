import json
import subprocess

import pytest

from agent.config import grants
from policies import Grant
from tests.support.driver import agent, write_config


def report(*arguments, cwd):
    result = agent(*arguments, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_sandbox_passes_stdin_and_the_exit_code_and_explains_denials(workspace, outside):
    result = agent("sandbox", "--", f"cat > f; touch {outside}/f; exit 7", cwd=workspace, input="piped")
    assert (result.returncode, (workspace / "f").read_text(), list(outside.iterdir())) == (7, "piped", [])
    assert f"--add-dir {outside}" in result.stderr
    assert agent("sandbox", "--add-dir", outside, "--", "touch", outside / "f", cwd=workspace).returncode == 0


def test_a_deleted_working_directory_is_named(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    workspace.rmdir()
    result = agent("sandbox", "--", "true", cwd=None)
    assert result.returncode == 2 and "current folder was deleted" in result.stderr


def test_sandbox_has_exit_codes_of_its_own(workspace):
    assert agent("sandbox", "--timeout", "0.2", "--", "sleep", "30", cwd=workspace).returncode == 124
    assert agent("sandbox", "--", "no-such-program", "x", cwd=workspace).returncode == 127
    unconfined = agent("sandbox", "--backend", "seatbelt", "--", "touch", "f", cwd=workspace)
    assert unconfined.returncode == 125 and "seatbelt" in unconfined.stderr and not (workspace / "f").exists()


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--add-dir", "missing"),
        ("--allow-host", "a b"),
        ("--allow-port", "70000"),
        ("--without", "netwrk"),
        ("-C", "missing"),
        ("--max-memory", "lots"),
    ],
)
def test_a_bad_value_is_refused_at_the_start_by_name(workspace, flag, value):
    result = agent("sandbox", flag, value, "--", "touch", "f", cwd=workspace)
    assert result.returncode == 2 and value in result.stderr and "Traceback" not in result.stderr
    assert not (workspace / "f").exists()


@pytest.mark.parametrize(
    ("arguments", "decision"),
    [
        (["--", "ls", "-l"], "run"),
        (["--", "make && CI=true git push"], "ask"),
        (["-a", "never", "--", "git", "push"], "refuse"),
    ],
)
def test_policy_check_decides_and_runs_nothing(workspace, arguments, decision):
    verdict = report("policy", "check", "--json", *arguments, cwd=workspace)
    assert verdict["decision"] == decision and verdict["reason"]


def test_policy_show_names_the_layer_of_each_value_and_no_key(workspace):
    write_config(
        'approval_policy = "untrusted"\n'
        '[model_providers.p]\nbase_url = "http://127.0.0.1:9"\nhttp_headers = {x = "hunter2"}\n'
    )
    shown = report("-s", "read-only", "policy", "show", "--json", cwd=workspace)
    assert (shown["mode"], shown["writable"]) == ("read-only", [])
    assert [shown["settings"][key]["source"] for key in ("approval_policy", "sandbox_mode")] == [
        "user",
        "flags",
    ]
    assert "hunter2" not in json.dumps(shown) + agent("policy", "show", cwd=workspace).stdout


def test_policy_instructions_are_what_the_model_gets(workspace, driver):
    driver.turn()
    assert report("policy", "instructions", "--json", cwd=workspace)["instructions"] == driver.texts()[0]


def test_grants_are_listed_and_revoked(workspace, outside, home):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    grants.add(
        str(home / ".agent"), str(workspace), [Grant("write", str(outside)), Grant("host", "example.com")]
    )
    touch = "sandbox", "--", "touch", outside / "f"
    assert agent(*touch, cwd=workspace).returncode == 0
    assert agent("policy", "revoke", "write", outside, cwd=workspace).returncode == 0
    assert agent(*touch, cwd=workspace).returncode == 1
    assert report("policy", "grants", "--json", cwd=workspace) == [{"kind": "host", "target": "example.com"}]
    assert agent("policy", "revoke", "other.example.com", cwd=workspace).returncode == 2


def test_a_projects_file_widens_only_while_trusted(workspace, outside):
    (workspace / ".agent").mkdir()
    (workspace / ".agent/config.toml").write_text(f'add_dirs = ["{outside}"]\n')
    touch = "sandbox", "--", "touch", outside / "f"
    ignored = agent(*touch, cwd=workspace)
    assert ignored.returncode == 1 and "agent trust" in ignored.stderr
    assert str(outside) in agent("trust", cwd=workspace).stdout
    assert agent(*touch, cwd=workspace).returncode == 0
    (workspace / ".agent/config.toml").write_text(f'add_dirs = ["{outside}"] # changed\n')
    assert agent(*touch, cwd=workspace).returncode == 1


def test_doctor_finds_that_every_protection_holds(workspace):
    assert {check["status"] for check in report("doctor", "--json", cwd=workspace)["checks"]} == {"held"}


def test_help_lists_the_commands_and_the_shell_completes_them(workspace):
    assert "undo" in agent("--help", cwd=workspace).stdout
    asked = {"_AGENT_COMPLETE": "complete_bash", "COMP_WORDS": "agent po", "COMP_CWORD": "1"}
    assert agent(cwd=workspace, env=asked).stdout.split() == ["policy"]


def test_the_version_prints_and_an_unquoted_prompt_is_explained(workspace):
    assert agent("--version", cwd=workspace).stdout.startswith("agent ")
    assert "Quote a prompt" in agent("fix", "the", "bug", cwd=workspace).stderr


def test_the_shell_completes_commands_flags_and_their_values(workspace):
    asked = {"_AGENT_COMPLETE": "complete_bash", "COMP_WORDS": "agent exec -s w", "COMP_CWORD": "3"}
    assert agent(cwd=workspace, env=asked).stdout == "workspace-write\n"
