import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies import Environment, Permissions
from policies.environment import command_environment
from policies.tables.secret_stores import holds_credential, is_env_file


def hidden(workspace, path):
    return Permissions.read_only(workspace).blocks_read(str(path)) == "hidden"


@pytest.mark.parametrize(
    ("name", "harmless", "secret"),
    [
        (
            ".npmrc",
            "always-auth=true\n//example.com/:_authToken=${NPM_TOKEN}",
            "//example.com/:_authToken=abc",
        ),
        (".npmrc", "registry=https://example.com/\n@x:registry=https://example.com", "_auth = dTpw"),
        (".yarnrc.yml", "npmAlwaysAuth: true", 'npmAuthToken: "abc"'),
        (
            ".pip/pip.conf",
            "index-url = https://me@example.com:8443/a",
            "index-url = https://me:pw@example.com",
        ),
        (
            ".gitconfig",
            "email = a@example.com\nsigningkey = AB12\n[credential]\nhelper = store",
            "token = abc",
        ),
        (".gitconfig", '[url "ssh://git@example.com/"]', '[url "https://0123456789abcdef01234@example.com"]'),
        (".gitconfig", "[alias]\nmine = log --author=me", "extraheader = AUTHORIZATION: basic abc"),
        (".m2/settings.xml", "<password>${env.PW}</password>", "<id>a</id><password>abc</password>"),
        (".m2/settings.xml", "<privateKey>/keys/id</privateKey>", "<password>\n  abc\n</password>"),
        (".gradle/gradle.properties", "org.gradle.daemon=true", "sonatypePassword=abc"),
        (".cargo/config.toml", 'credential-provider = "cargo:token"', 'token = "abc"'),
        (".bundle/config", 'BUNDLE_PATH: "vendor"', 'BUNDLE_GEMS__EXAMPLE__COM: "me:pw"'),
        (".curlrc", "silent", 'user = "me:pw"'),
        (".bashrc", "# the auth step\nexport GH_TOKEN=$(gh auth token)\npass show x", "export GH_TOKEN=abc"),
        (".zshrc", "bindkey -e\nexport PATH=~/bin:$PATH", "export A=1 DB_PASSWORD='x y'"),
        (".config/fish/config.fish", "set -gx EDITOR vi", "set -gx API_KEY abc"),
    ],
)
def test_settings_are_hidden_only_when_they_hold_a_credential(name, harmless, secret, home, workspace):
    path = home / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(harmless)
    assert not hidden(workspace, path)
    path.write_bytes(f"\ufeff{secret}\n{harmless}".replace("\n", "\r\n").encode())
    assert hidden(workspace, path)


@given(st.text(alphabet="<>/=: \n\"'@#tokenpasswrd"))
def test_any_settings_text_is_judged(text):
    assert holds_credential(f"[a]\n{text}\ntoken=abc\n")
    assert holds_credential(f"<a>{text}<password>abc</password>")


@pytest.mark.parametrize(
    ("variable", "value", "secret"),
    [
        ("KUBECONFIG", "{0}/a:{0}/b", "b"),
        ("CARGO_HOME", "{0}", "credentials.toml"),
        ("XDG_CONFIG_HOME", "{0}", "gh/hosts.yml"),
        ("DOCKER_CONFIG", "{0}", "config.json"),
        ("AGENT_HOME", "{0}/ours", "ours/auth.json"),
    ],
)
def test_a_store_that_a_variable_moves_is_hidden(variable, value, secret, outside, workspace, monkeypatch):
    assert not hidden(workspace, outside / secret)
    monkeypatch.setenv(variable, value.format(outside))
    assert hidden(workspace, outside / secret)
    assert not hidden(workspace, outside / "other")


def test_a_linked_store_is_hidden_where_it_really_is(home, outside, workspace):
    (outside / "aws").mkdir()
    (home / ".aws").symlink_to(outside / "aws")
    for folder, name in ((".ssh", "id_rsa"), (".agent", "config.toml")):
        (outside / name).touch()
        (home / folder).mkdir()
        (home / folder / name).symlink_to(outside / name)
    assert all(hidden(workspace, outside / name) for name in ("aws/credentials", "id_rsa", "config.toml"))


def test_a_store_that_is_switched_off_hides_nothing_else(home, workspace, monkeypatch):
    (home / ".bash_history").symlink_to("/dev/null")
    os.mkfifo(home / ".npmrc")
    monkeypatch.setenv("GNUPGHOME", str(home))
    assert not hidden(workspace, "/dev/null") and not hidden(workspace, home / "notes")


def test_env_files_are_secret_and_their_templates_are_not():
    assert all(map(is_env_file, (".env", ".env.local", ".ENV.production", ".env-dev", ".env~", ".envrc")))
    assert not any(map(is_env_file, (".env.example", ".env.local.sample", ".environment", "env.py")))


@pytest.mark.parametrize(
    "entry",
    [
        *("GITHUB_TOKEN=x", "AWS_SECRET_ACCESS_KEY=x", "PGPASSWORD=x", "MYSQL_PWD=x", "npm_config__auth=x"),
        *("SSH_AUTH_SOCK=/s", "X=-----BEGIN PRIVATE KEY-----"),
        *("DB=Server=a;Password=b", f"CI_THING=ghp_{'a' * 36}", "API_KEY2=x"),
    ],
)
def test_a_secret_variable_is_dropped_unless_passed_by_name(entry, workspace):
    name, _, value = entry.partition("=")
    assert name not in command_environment(Permissions.read_only(workspace), {name: value})
    assert (
        command_environment(Permissions.read_only(workspace, pass_env=[name]), {name: value})[name] == value
    )


def test_harmless_variables_pass(workspace):
    names = "TOKENIZERS_PARALLELISM KEYBOARD SSL_CERT_FILE GIT_AUTHOR_NAME PWD OLDPWD PATH MAX_TOKENS COMPASS"
    environ = dict.fromkeys(names.split(), "x") | {"REMOTE": "ssh://git@example.com:22/a@b"}
    assert command_environment(Permissions.read_only(workspace), environ).items() >= environ.items()


def test_full_access_drops_only_the_providers_key_under_any_name(workspace):
    environ = {"OPENAI_API_KEY": "0123456789abcdef", "COPY": "Bearer 0123456789abcdef", "GH_TOKEN": "x"}
    found = command_environment(Permissions.danger_full_access(workspace), environ | {"PAGER": "less"})
    assert found.keys() & environ.keys() == {"GH_TOKEN"}
    assert found["PAGER"] == "cat"


def test_gits_counted_settings_stay_whole_without_their_secret(workspace):
    environ = {"GIT_CONFIG_KEY_0": "http.extraheader", "GIT_CONFIG_VALUE_0": "Authorization: Basic abc"}
    found = command_environment(Permissions.read_only(workspace), environ)
    assert (found["GIT_CONFIG_KEY_0"], found["GIT_CONFIG_VALUE_0"]) == ("http.extraheader", "")


def test_the_environment_policy_inherits_excludes_sets_and_narrows(workspace):
    def names(**policy):
        permissions = Permissions.read_only(workspace)._replace(environment=Environment(**policy))
        return command_environment(permissions, {"PATH": "p", "A_1": "a", "B": "b"}).keys() & {
            "PATH",
            "A_1",
            "B",
        }

    assert names(inherit="core") == {"PATH"}
    assert names(inherit="none", set=(("B", "c"),)) == {"B"}
    assert names(exclude=("a_*",)) == {"PATH", "B"}
    assert names(include_only=("a_*",)) == {"A_1"}
