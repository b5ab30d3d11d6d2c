"""Which files of a project may hold a secret, by their names. Pure."""

from typing import Literal

from policies.detection import words

Kind = Literal["env", "key", "settings", "other"]

_TEMPLATES = frozenset({"example", "sample", "template", "tmpl", "tpl", "dist", "defaults", "schema"})
_ENV_NAMES = frozenset({".flaskenv", ".dev.vars", ".secrets"})
# Binary or bare keys, which have no mark inside to know them by.
_KEY_ENDINGS = (".p12", ".pfx", ".jks", ".keystore", ".kdbx", ".ppk", ".keytab")
_KEY_NAMES = frozenset({"master.key", ".vault_pass", ".vault-pass", ".vault-token", ".htpasswd"})
_LOGIN_NAMES = frozenset({".npmrc", ".pypirc", ".netrc", ".pgpass", ".git-credentials"})
_SETTINGS_NAMES = frozenset(
    [
        ".npmrc",
        ".yarnrc",
        ".yarnrc.yml",
        ".pypirc",
        ".netrc",
        "_netrc",
        ".authinfo",
        ".pgpass",
        ".my.cnf",
        ".git-credentials",
        ".gitconfig",
        ".s3cfg",
        ".boto",
        ".dockercfg",
        ".terraformrc",
        ".sentryclirc",
        ".mcp.json",
        "auth.json",
        "pip.conf",
        "nuget.config",
        "kubeconfig",
        "database.yml",
        "gradle.properties",
        "local.properties",
        "key.properties",
        "keystore.properties",
        "sentry.properties",
        "local_settings.py",
        "settings_local.py",
        "wp-config.php",
    ]
)
_SETTINGS_ENDINGS = (".tfvars", ".tfstate", ".tfstate.backup", ".tfvars.json", ".kubeconfig")
_SECRET_WORDS = frozenset({"secret", "secrets", "credential", "credentials", "password"})
_SETTINGS_WORDS = _SECRET_WORDS | {"token", "config", "settings", "appsettings", "local", "key", "id"}
# Data and settings, as opposed to source code, documents and media. "" is a name with no dot but the first.
_TEXT_ENDINGS = frozenset(
    [
        "json",
        "yaml",
        "yml",
        "toml",
        "ini",
        "cfg",
        "conf",
        "config",
        "cnf",
        "properties",
        "xml",
        "txt",
        "csv",
        "sh",
        "pem",
        "key",
        "p8",
        "crt",
        "asc",
        "ovpn",
        "bak",
        "old",
        "orig",
        "backup",
        "local",
        "http",
    ]
) | {""}
_TELLING_ENDINGS = (".env", *_KEY_ENDINGS, *_SETTINGS_ENDINGS, *(n for n in _SETTINGS_NAMES if n[0] != "."))


def is_env_file(name: str) -> bool:
    """Whether a file of this name holds a project's secrets. Templates such as `.env.example` do not."""
    name = name.lower().strip("#")
    dotted = name.startswith(".env") and (name[4:5] in ("", ".", "-", "_", "~") or name.startswith(".envrc"))
    return (dotted or name.endswith(".env") or name in _ENV_NAMES) and _TEMPLATES.isdisjoint(words(name))


def is_secret_by_name(name: str) -> bool:
    """Whether a file of this name is one, whatever it holds."""
    return ("." in name and file_kind(name) in ("env", "key")) or name in _LOGIN_NAMES


def is_meant_for_secrets(name: str) -> bool:
    """Whether a name of the kind "settings" says so itself: `a.tfstate` does, and `id.csv` does not."""
    name = name.lower()
    listed = name in _SETTINGS_NAMES or name.endswith(_SETTINGS_ENDINGS)
    return listed or not _SECRET_WORDS.isdisjoint(words(name))


def file_kind(name: str) -> Kind | None:
    """What makes a file of this name a secret.

    "env" and "key": its name alone. "settings": any setting that looks like one. "other": only a private
    key, a well-known token or an address with a password. None: it is not looked into.
    """
    name = name.lower().strip("#~")  # as editors name their copies
    ending = name.rpartition(".")[2] if "." in name[1:] else ""
    if ending not in _TEXT_ENDINGS and name[0:1] != "." and not name.endswith(_TELLING_ENDINGS):
        return None  # the usual answer
    if is_env_file(name):
        return "env"
    if name.endswith(_KEY_ENDINGS) or name in _KEY_NAMES:
        return None if name == "debug.keystore" else "key"  # Android's has a password that everyone knows
    if name in _SETTINGS_NAMES or name.endswith(_SETTINGS_ENDINGS):
        return "settings"
    if ending not in _TEXT_ENDINGS:
        return None
    found = words(name)
    telling = ending == "pem" or not _SETTINGS_WORDS.isdisjoint(found)
    return "settings" if telling and _TEMPLATES.isdisjoint(found) else "other"
