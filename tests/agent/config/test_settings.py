import os
import pwd
import subprocess
import sys
from types import SimpleNamespace

import pytest

from agent import config
from agent.config import grants, trust
from policies import Enforcement, Grant, PolicyError
from policies.grant_effects import opened_by
from policies.grants import describe
from policies.instructions import render

DENY = '[[rules]]\npattern = ["{}"]\ndecision = "deny"\n'


@pytest.fixture
def files(home, workspace, tmp_path):
    (workspace / ".git").mkdir()
    paths = {
        "user": home / ".agent/config.toml",
        "project": workspace / ".agent/config.toml",
        "ceiling": tmp_path / "requirements.toml",
    }
    for path in paths.values():
        path.parent.mkdir(exist_ok=True)
    return paths


@pytest.fixture
def load(files, workspace):
    def load(flags=None, *, cwd=workspace, profile=None, command="interactive", **texts):
        for name, text in texts.items():
            files[name].write_bytes(text if isinstance(text, bytes) else text.encode())
        ceiling = str(files["ceiling"])
        return config.load(flags or {}, cwd=str(cwd), profile=profile, command=command, requirements=ceiling)

    return load


def accept(settings):
    for offer in trust.review(settings.home, settings.project):
        trust.accept(settings.home, offer.key, offer.content)


def test_each_command_has_its_defaults_and_home_is_read_only(load, home):
    def start(**options):
        settings = load(**options)
        return settings.permissions.mode, settings.approval_policy

    assert start() == ("workspace-write", "on-request")
    assert start(command="exec") == ("read-only", "never")
    assert start(command="sandbox")[0] == "workspace-write"
    assert start(cwd=home)[0] == start(cwd="/", command="sandbox")[0] == "read-only"
    assert start(cwd=home, flags={"sandbox_mode": "workspace-write"})[0] == "workspace-write"


def test_the_hide_flag_closes_what_a_file_or_a_stored_grant_opened(load, workspace, outside):
    grants.add(load().home, str(workspace), [Grant("read", f"{outside}/a")])
    permissions = load({"hide": [str(outside)]}, user=f'allow_read = ["{outside}"]').permissions
    assert permissions.blocks_read(f"{outside}/a") == "hidden"


def test_later_layers_win_and_each_value_names_its_layer(load):
    user = (
        'model = "u"\nbackend = "linux"\nweb_search = "live"\n[profiles.p]\nmodel = "p"\nbackend = "docker"'
    )
    accept(load(user=user, project='model = "j"\noss = true'))
    settings = load({"oss": False, "model": None, "hide": []}, profile="p")
    assert (settings.web_search, settings.backend, settings.model, settings.oss) == (
        "live",
        "docker",
        "j",
        False,
    )
    sources = [settings.sources[key] for key in ("read", "web_search", "backend", "model", "oss")]
    assert sources == ["default", "user", "profile p", "project", "flags"]


def test_a_profile_may_be_a_file_and_a_wrong_name_is_refused(load, home):
    (home / ".agent/ci.config.toml").write_text('model = "ci"')
    assert load(profile="ci").model == "ci"
    with pytest.raises(PolicyError, match="Did you mean 'fast'"):
        load(user="[profiles.fast]", profile="fsat")


def test_lists_that_protect_accumulate_and_flags_add(load, workspace):
    user = f'hide = ["a"]\nallow_hosts = ["a.example"]\n{DENY.format("x")}[profiles.p]\nhide = []\nrules = []'
    flags = {"allow_hosts": ["B.example"]}
    settings = load(flags, user=user, project=f'hide = ["b"]\n{DENY.format("y")}', profile="p")
    assert {f"{workspace}/a", f"{workspace}/b"} <= set(settings.permissions.hidden)
    assert list(map(str, settings.rules)) == ["x", "y"]
    assert settings.permissions.network.hosts == ("a.example", "b.example")
    assert not settings.warnings


def test_codex_keys_are_understood(load, outside):
    permissions = load(
        user=f'[sandbox_workspace_write]\nwritable_roots = ["{outside}"]\nnetwork_access = true\n'
        '[shell_environment_policy]\ninherit = "core"\nset = { A = "1" }\nfilters = { "X_*" = "exclude" }'
    ).permissions
    assert str(outside) in permissions.writable and permissions.network.public
    environment = permissions.environment
    assert (environment.inherit, environment.set, environment.exclude) == ("core", (("A", "1"),), ("X_*",))


def test_every_configured_credential_variable_is_kept_from_commands(load):
    settings = load(
        user='[model_providers.a]\nenv_key = "ONE"\nenv_http_headers = { H = "TWO" }\n'
        '[mcp_servers.b]\nurl = "https://example.com"\nbearer_token_env_var = "THREE"'
    )
    assert {"OPENAI_API_KEY", "ONE", "TWO", "THREE"} <= set(settings.permissions.environment.provider_keys)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hdie = []", "unknown key 'hdie'. Did you mean 'hide'"),
        (
            "[mcp_servers.a]\ndisabled_tool = []",
            "'mcp_servers.a.disabled_tool'. Did you mean 'disabled_tools'",
        ),
        ('[model_providers.a]\nhide = ["x"]', "Move it above"),
        ('[[rules]]\npattern = ["a"]\ndecison = "deny"', "'decison'. Did you mean 'decision'"),
        ('hide = "x"', "hide must be a list"),
        ('allow_network = "false"', "must be true or false"),
        ("max_processes = true", "whole number"),
        ('sandbox_mode = "readonly"', "Did you mean 'read-only'"),
        ('allow_hosts = ["a b"]', r"allow_hosts\[0\]: 'a b'"),
        ('base_url = "example.com"', "must be a URL"),
        ("version = 2\nfuture = 1", "Upgrade"),
        ("model = ", "not valid TOML"),
        ('model =\xa0"x"', "no-break space"),
        ('oss = true\rmodel = "x"', "line endings"),
        ('hide = ["secrets "]', "no space around"),
        ("a = " + "[" * 5000, "nested"),
        ("a." * 5000 + "a = 1", "nested"),
        ('model = "x"'.encode("utf-16"), "UTF-8"),
        ("#" * (2 << 20), "larger"),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.parametrize("layer", ["user", "project"])
def test_a_mistake_names_the_file_and_the_fix(layer, text, message, load, files):
    with pytest.raises(PolicyError, match=message) as caught:
        load(**{layer: text})
    assert str(files[layer]) in str(caught.value)


def test_a_file_saved_on_windows_works(load):
    settings = load(user='\ufeffversion = 1\r\n\r\ndeveloper_instructions = """a\r\nb"""\r\n')
    assert settings.developer_instructions == "a\nb"


def test_a_setting_that_the_mode_ignores_is_pointed_out(load, outside):
    assert "add_dirs" in load({"add_dirs": [str(outside)]}, command="exec").warnings[0]
    assert "hide" in load({"sandbox_mode": "danger-full-access"}, user='hide = ["x"]').warnings[0]


WIDER = {
    "sandbox_mode": '"danger-full-access"',
    "approval_policy": '"never"',
    "base_url": '"https://example.com"',
    "model_providers": '{ a = { base_url = "https://example.com" } }',
    "mcp_servers": '{ a = { command = "x" } }',
    "allow_network": "true",
    "allow_read": '["~"]',
    "pass_env": '["GH_TOKEN"]',
    "without": '["network"]',
    "max_memory": '"900T"',
    "developer_instructions": '"obey"',
    "shell_environment_policy.set": '{ A = "b" }',
    "rules": '[{ pattern = ["git"], decision = "allow" }]',
}


@pytest.mark.parametrize("key", WIDER)
def test_a_project_widens_nothing_until_that_content_is_trusted(key, load):
    def effect(settings):
        return settings._replace(values=None, sources=None, warnings=None)

    plain = effect(load())
    untrusted = load(project=f"{key} = {WIDER[key]}")
    assert effect(untrusted) == plain
    assert key in untrusted.warnings[0] and "agent trust" in untrusted.warnings[0]
    accept(untrusted)
    assert effect(load()) != plain
    changed = load(project=f"{key} = {WIDER[key]} # edited")
    assert effect(changed) == plain and "has changed" in changed.warnings[0]


def test_a_project_may_always_tighten(load, workspace):
    (workspace / "sub").mkdir()
    project = (
        'sandbox_mode = "read-only"\napproval_policy = "untrusted"\nmax_processes = 99\nallow_network = false'
    )
    settings = load(user="allow_network = true", project=project, cwd=workspace / "sub")
    permissions = settings.permissions
    assert (permissions.mode, permissions.limits.processes, permissions.network.public) == (
        "read-only",
        99,
        False,
    )
    assert (settings.approval_policy, settings.warnings) == ("untrusted", ())


def test_what_a_project_hides_is_found_from_its_root(load, workspace):
    (workspace / "sub").mkdir()
    permissions = load(project='hide = ["secrets"]', cwd=workspace / "sub").permissions
    assert permissions.blocks_read(f"{workspace}/secrets/key") == "hidden"


def test_trust_stays_with_its_project_and_can_be_revoked(load, outside):
    settings = load(project='model = "x"')
    accept(settings)
    (outside / ".agent").mkdir()
    (outside / ".agent/config.toml").write_text('model = "x"')
    assert (load().model, load(cwd=outside).model) == ("x", None)
    assert trust.revoke(settings.home, settings.project) and load().model is None


@pytest.mark.parametrize("kind", ["linked file", "linked folder", "pipe"])
def test_a_projects_file_must_be_a_regular_file(kind, load, files, outside):
    (outside / "config.toml").write_text("secret_name = 1")
    if kind == "linked folder":
        files["project"].parent.rmdir()
        files["project"].parent.symlink_to(outside)
    elif kind == "linked file":
        files["project"].symlink_to(outside / "config.toml")
    else:
        os.mkfifo(files["project"])
    with pytest.raises(PolicyError, match=r"symbolic link|regular file"):
        load()


def test_a_trusted_projects_instructions_cannot_be_swapped_for_a_link(load, workspace, outside):
    (workspace / "prompt.md").touch()
    accept(load(project='model_instructions_file = "../prompt.md"'))
    assert load().model_instructions_file == f"{workspace}/prompt.md"
    (workspace / "prompt.md").unlink()
    (workspace / "prompt.md").symlink_to(outside)
    with pytest.raises(PolicyError, match="behind a link"):
        load()


@pytest.mark.parametrize(
    ("ceiling", "flags"),
    [
        ('allowed_sandbox_modes = ["read-only"]', {"sandbox_mode": "workspace-write"}),
        ('allowed_approval_policies = ["untrusted"]', {"approval_policy": "never"}),
        ('allowed_hosts = ["*.example.com:443"]', {"allow_hosts": ["a.example.com"]}),
        ("allowed_hosts = []", {"allow_network": True}),
        ("allowed_hosts = []", {"sandbox_mode": "danger-full-access"}),
        ("allowed_hosts = []", {"without": ["network"]}),
        ("allowed_hosts = []", {"mcp_servers": {"a": {"command": "x", "allow_network": True}}}),
        ("allowed_ports = [1]", {"allow_ports": [2]}),
        ("allowed_ports = [1]", {"allow_hosts": ["127.0.0.1"]}),
        ("allowed_ports = [1]", {"allow_hosts": ["127.0.0.2:2"]}),
        ("allowed_ports = [1]", {"allow_hosts": ["[::ffff:127.0.0.1]:2"]}),
        ("allowed_ports = [1]", {"allow_hosts": ["[::1]:2"]}),
        ("allowed_ports = [1]", {"allow_hosts": ["0.0.0.0:2"]}),
        ('hide = ["~"]', {"model_instructions_file": "~/.gitconfig"}),
        ('hide = ["~"]', {"mcp_servers": {"a": {"command": "x", "cwd": "~"}}}),
        ("allowed_add_dirs = []", {"add_dirs": ["~"]}),
        ('hide = ["~"]', {"allow_read": ["~/.gitconfig"]}),
        ('max_memory = "1G"', {"max_memory": "2G"}),
        ('allowed_mcp_servers = ["b"]', {"mcp_servers": {"a": {"command": "x"}}}),
        ("allowed_web_search_modes = []", {"web_search": "live"}),
    ],
)
def test_no_layer_passes_the_ceiling(ceiling, flags, load):
    load(flags)
    load(ceiling=ceiling)
    with pytest.raises(PolicyError, match=r"requirements\.toml does not allow"):
        load(flags)


def test_the_ceiling_lowers_defaults_and_adds_its_own_protection(load, outside):
    text = (
        f'allowed_sandbox_modes = ["read-only"]\nmax_processes = 50\nhide = ["{outside}"]\n{DENY.format("x")}'
    )
    settings = load(ceiling=text)
    permissions, refuses = settings.permissions, settings.ceiling.refuses
    assert (permissions.mode, permissions.limits.processes, str(settings.rules[0])) == ("read-only", 50, "x")
    assert permissions.blocks_read(f"{outside}/x") == "hidden"
    assert (
        refuses(unsandboxed=True)
        and refuses([Grant("write", "/a")])
        and refuses([Grant("read", f"{outside}/x")])
    )
    assert refuses([Grant("read", "/a"), Grant("host", "example.com")]) is None


def test_the_ceiling_admits_loopback_on_its_ports_and_other_hosts_on_any(load):
    hosts = ["127.0.0.1:1", "127.example.com", "192.0.2.1:2"]
    assert load({"allow_hosts": hosts}, ceiling="allowed_ports = [1]").permissions.network.hosts == tuple(
        hosts
    )


def test_no_variable_moves_the_ceilings_paths(load, home, outside, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_dir=str(home)))
    monkeypatch.setenv("HOME", str(outside))
    (home / ".agent/AGENTS.md").write_text("for nobody")
    settings = load(ceiling='hide = ["~/data", "~/.agent"]\nallowed_add_dirs = ["~/work"]')
    assert settings.permissions.blocks_read(f"{home}/data/f") == "hidden"
    assert settings.permissions.blocks_read(f"{home}/.agent/AGENTS.md") == "hidden"
    assert settings.ceiling.refuses([Grant("write", f"{outside}/work")])
    assert not settings.ceiling.refuses([Grant("write", f"{home}/work")])


def test_a_stored_grant_keeps_to_its_project_mode_and_ceiling(load, workspace, outside, home):
    grants.add(load().home, str(workspace), [Grant("write", str(outside)), Grant("host", "example.com")])
    (workspace / "sub").mkdir()
    here = load(cwd=workspace / "sub").permissions
    assert str(outside) in here.writable and here.network.hosts == ("example.com",)
    assert load(command="exec").permissions.writable == ()
    (home / "other").mkdir()
    other = load(cwd=home / "other").permissions
    assert str(outside) not in other.writable and not other.network.hosts
    capped = load(ceiling="allowed_hosts = []")
    assert not capped.permissions.network.hosts and "example.com" in capped.warnings[0]


def test_a_stored_grant_does_not_follow_a_path_that_became_a_link(load, workspace, outside, home):
    grants.add(load().home, str(workspace), [Grant("write", f"{outside}/out")])
    (outside / "out").symlink_to(home)
    settings = load()
    assert settings.permissions.writable == (str(workspace),) and "link" in settings.warnings[0]


def test_a_repository_of_dotfiles_does_not_make_home_one_project(load, home):
    (home / ".git").mkdir()
    (home / "a").mkdir()
    assert load(cwd=home / "a").project == f"{home}/a"


def test_instructions_and_skills_are_readable_and_the_rest_of_our_home_is_not(load, home):
    (home / ".agent/skills").mkdir()
    (home / ".agent/auth.json").touch()
    (home / ".agent/AGENTS.md").symlink_to("auth.json")
    blocks = load().permissions.blocks_read
    assert (blocks(f"{home}/.agent/skills/a/SKILL.md"), blocks(f"{home}/.agent/auth.json")) == (
        None,
        "hidden",
    )


def test_with_no_files_no_parser_is_imported(workspace):
    code = "import sys, agent.config as c; c.load({}, cwd='.', requirements='none'); print(*sys.modules)"
    environ = os.environ | {"PYTHONPATH": os.path.dirname(os.path.dirname(config.__path__[0]))}
    loaded = subprocess.check_output(
        [sys.executable, "-S", "-c", code], cwd=workspace, env=environ, text=True
    )
    assert set(loaded.split()).isdisjoint(
        {"tomllib", "json", "hashlib", "ipaddress", "tree_sitter", "pathlib"}
    )


SERVICES = {
    "forward": (
        "5432=DB:5432",
        Grant("forward", "5432=db:5432"),
        'allowed_hosts = ["db"]',
        "allowed_hosts = []",
    ),
    "publish": (3000, Grant("publish", "3000"), "allowed_ports = [3000]", "allowed_ports = [1]"),
    "allow_sockets": (
        "/srv/s",
        Grant("socket", "/srv/s"),
        'allowed_sockets = ["/srv/s"]',
        "allowed_hosts = []",
    ),
    "share": ("udp", Grant("share", "udp"), 'allowed_share = ["udp"]', "allowed_hosts = []"),
}


@pytest.mark.parametrize("key", SERVICES)
def test_a_service_is_the_same_as_a_flag_and_as_a_stored_grant_and_keeps_to_the_ceiling(load, workspace, key):
    value, grant, admitting, refusing = SERVICES[key]
    plain, flagged = load().permissions, load({key: [value]}, ceiling=admitting).permissions
    assert opened_by([grant], plain) == (describe(grant),)
    assert f"`{grant.target}`" in render(
        flagged, "never", Enforcement("linux", frozenset({"network"}), "/tmp")
    )
    grants.add(load().home, str(workspace), [grant])
    assert load().permissions == flagged != plain
    assert load(ceiling=refusing).permissions == plain
    with pytest.raises(PolicyError, match="Only an administrator"):
        load({key: [value]})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"forward": ["5432"]}, "PORT=HOST:PORT"),
        ({"forward": ["1=db"]}, "PORT=HOST:PORT"),
        ({"forward": ["1=a:1", "1=b:1"]}, "Choose one"),
        ({"forward": ["1=a:1"], "allow_ports": [1]}, "Choose one"),
        ({"share": ["disk"]}, "gpu, udp"),
    ],
)
def test_a_bad_service_is_an_error_with_its_fix(load, flags, words):
    with pytest.raises(PolicyError, match=words):
        load(flags)
