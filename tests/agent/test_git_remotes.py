"""Git's remotes as a thread meets them: the question, the grants, the ceiling and the record."""

import os

import pytest

from agent import config
from agent.threads.audit import audit_path
from policies import Grant, Permissions, PolicyError
from policies.commands.decision import decide
from tests.conformance.steps import host
from tests.support.delegation import delegate
from tests.support.driver import agent, write_config
from tests.support.forge import PASSWORD, Forge
from tests.support.responses import call

ADDRESS = "https://forge.invalid/acme/shop.git"


@pytest.fixture
def forge(outside, home, workspace, monkeypatch):
    monkeypatch.delenv("GIT_SSL_CAINFO", raising=False)
    with Forge(outside) as forge:
        forge.url = forge.over_https(home)
        host(f"git init -q; git commit -q --allow-empty -m a; git remote add origin {forge.url}", workspace)
        yield forge


def push(words):
    return call("shell", command=f"git commit -q --allow-empty -m more && git push origin {words}")


def test_a_push_takes_one_question_and_is_recorded(driver, forge):
    outputs = driver.turn(push("HEAD:fix"), push("HEAD:fix"), push("+HEAD~2:fix"), answers=["thread", None])
    assert [output.startswith("Exit code: 0") for output in outputs] == [True, True, False]
    first, forced = driver.questions
    assert first.subject == f"git push to {forge.url}\npush branch fix (not forced)"
    assert first.opens == (f"push to {forge.url} refs/heads/fix",)
    assert ("git push" in first.command) == driver.session.policy.enforcement.brokered
    assert "FORCE branch fix" in forced.subject and forced.scopes == ("once",)
    assert any(f"Git may `push to {forge.url} refs/heads/fix`" in text for text in driver.texts())

    driver.session.policy.set_planning(True)
    (planned,) = driver.turn(call("shell", command="git push origin HEAD:fix"), answers=[None])
    assert "plan mode is read-only" in planned
    with open(audit_path(os.environ["AGENT_HOME"], driver.session.thread_id)) as file:
        record = file.read()
    assert record.count('"git.used"') == 6  # a plan may still fetch from where the thread may push
    assert PASSWORD not in record + repr(driver.server.requests)


@pytest.mark.slow
def test_a_no_is_not_asked_again_under_on_failure(driver, forge):
    driver.open(approval_policy="on-failure")
    (output,) = driver.turn(push("HEAD:fix"), answers=[None])
    assert "The user refused" in output and len(driver.questions) == 1 and not forge.requests


@pytest.mark.slow
def test_unattended_runs_push_their_branch_and_keep_its_address(driver, forge, workspace):
    options = {"command": "exec", "sandbox_mode": "workspace-write"}
    session = driver.open(allow_push=["origin:fix"], **options)
    pushed, refused, forced = driver.turn(push("HEAD:fix"), push("HEAD:main"), push("+HEAD~3:fix"))
    assert "each time" in forced and "needs your login" not in refused + forced
    assert list(forge.refs()) == ["fix"] and "remote rejected" in refused, pushed
    host(f"git remote set-url origin {ADDRESS}", workspace)
    resumed = driver.open(resume=session.thread_id, **options)
    assert resumed.policy.permissions.network.git == (Grant("push", f"{forge.url} refs/heads/fix"),)


@pytest.mark.slow
def test_agent_sandbox_names_the_flag_and_records_the_use(forge, workspace):
    refused = agent("sandbox", "--", "git push origin main", cwd=workspace)
    assert refused.returncode and f"--allow-push '{forge.url} refs/heads/main'" in refused.stderr
    assert "denied   git push to" in agent("log", cwd=workspace).stdout
    flag = "--allow-push", f"{forge.url} refs/heads/main"
    assert agent("sandbox", *flag, "--", "git push origin main", cwd=workspace).returncode == 0
    log = agent("log", cwd=workspace).stdout
    assert "main" in forge.refs() and f"git      push {forge.url}; push branch main" in log


@pytest.mark.parametrize(
    ("ceiling", "allowed"),
    [
        ("", "fetch push sign"),
        ('allowed_remotes = ["https://forge.invalid/acme/*"]\nallowed_hosts = []', "fetch push sign"),
        ('allowed_remotes = ["https://forge.invalid/other/*"]', "sign"),
        ('allowed_push = ["* refs/heads/agent/*"]\nallowed_signing = false', "fetch"),
        ('allowed_push = ["* refs/heads/f*"]', "fetch push sign"),
        ('allowed_remotes = ["https://*.invalid/*"]\nallowed_push = ["*/acme/*"]', "fetch push sign"),
        ('allowed_remotes = ["https://*acme/*"]', "sign"),  # a host's pattern, which only the path fits
        ('allowed_push = ["https://*acme/* *"]', "fetch sign"),
        ('allowed_hosts = ["example.invalid"]', "sign"),
        ('allowed_hosts = ["forge.invalid"]', "fetch push sign"),
        ("allowed_credential_hosts = []", "sign"),
    ],
)
def test_the_ceiling_bounds_them(workspace, outside, ceiling, allowed):
    host(f"git init -q; git remote add origin {ADDRESS}", workspace)
    (outside / "ceiling.toml").write_text(ceiling)
    flags = {"fetch": {"allow_remotes": ["origin"]}, "push": {"allow_push": ["origin:fix"]}}
    passed = []
    for name, given in (flags | {"sign": {"allow_signing": True}}).items():
        try:
            settings = config.load(given, cwd=str(workspace), requirements=str(outside / "ceiling.toml"))
            passed += [name] * len(settings.permissions.network.git)
        except PolicyError as error:
            assert "Only an administrator" in str(error)
    assert passed == allowed.split()


def test_a_file_names_a_remote_by_its_address(workspace):
    write_config('allow_remotes = ["origin"]')
    with pytest.raises(PolicyError, match="takes the address"):
        config.load({}, cwd=str(workspace))
    write_config(f'allow_remotes = ["{ADDRESS}"]')
    assert config.load({}, cwd=str(workspace)).permissions.network.git == (Grant("remote", ADDRESS),)


@pytest.mark.parametrize(
    ("command", "options", "policy", "decision"),
    [
        ("git push", {}, "on-request", "run"),
        ("git push -f origin main", {}, "on-request", "run"),
        ("git push", {"allow_push": [ADDRESS]}, "never", "run"),
        ("git push", {}, "never", "refuse"),
        (f"git push {ADDRESS}", {}, "on-request", "ask"),
        ("git -C clone push", {}, "on-request", "ask"),
        ("cd clone && git push", {}, "on-request", "ask"),
        ("git push", {"pass_env": ["TOKEN"], "allow_hosts": ["forge.invalid"]}, "on-request", "ask"),
    ],
)
def test_only_a_push_that_the_sandbox_decides_skips_the_question_about_the_command(
    workspace, command, options, policy, decision
):
    permissions = Permissions.workspace_write(workspace, **options)._replace(remotes=("origin",))
    assert decide(command, permissions, policy, cwd=str(workspace)).decision == decision


@pytest.mark.parametrize(("command", "named"), [("git push", True), ("git -C clone push", False)])
def test_a_refused_push_names_the_flag_that_would_allow_it(workspace, command, named):
    permissions = Permissions.workspace_write(workspace)._replace(remotes=("origin",))
    assert ("--allow-push" in decide(command, permissions, "never", cwd=str(workspace)).reason) == named


def test_a_subagents_use_of_a_login_is_recorded(driver, forge, workspace):
    driver.open(allow_remotes=["origin"])
    driver.turn(delegate("look"), call("shell", command="git ls-remote origin"))
    driver.close()
    assert f"[subagent 1] fetch {forge.url}" in agent("log", cwd=workspace).stdout
