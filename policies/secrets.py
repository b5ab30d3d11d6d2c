"""Where credentials are kept, and what they look like."""

import os
import stat
from collections.abc import Iterator, Mapping

from policies.paths import beneath, entries, unique

# Always hidden. A path is absolute, or relative to the home folder; % stands for a space.
STORES = {
    "SSH and GPG": ".ssh .gnupg",
    "cloud CLIs": ".aws .azure .config/gcloud .gsutil .boto .s3cfg .oci .config/doctl .config/hcloud .fly "
    ".aliyun .config/rclone .config/.wrangler .wrangler/config .local/share/com.vercel.cli .config/netlify",
    "hosted services": ".config/configstore/firebase-tools.json .cloudflared .config/ngrok .config/stripe "
    ".sentryclirc .supabase/access-token .railway/config.json .modal.toml .config/openstack .config/scw",
    "infrastructure": ".terraform.d/credentials.tfrc.json .terraformrc .pulumi/credentials.json .vault-token "
    ".config/sops/age .databrickscfg .doppler .tsh .snowsql/config .snowflake",
    "Kubernetes": ".kube .config/helm/repositories.yaml .config/helm/registry .config/argocd",
    "containers": ".docker/config.json .dockercfg .config/containers/auth.json",
    "git and forges": ".git-credentials .config/git/credentials .cache/git/credential .config/gh .config/hub "
    ".config/glab-cli .subversion/auth",
    "logins": ".netrc .authinfo .pgpass .my.cnf .mylogin.cnf .Xauthority",
    "package managers": ".pypirc .cargo/credentials .cargo/credentials.toml .gem/credentials "
    ".local/share/gem/credentials .config/pypoetry/auth.toml .local/share/uv/credentials .composer/auth.json "
    ".config/composer/auth.json .m2/settings-security.xml .ivy2/.credentials "
    ".sbt/.credentials .hex/hex.config",
    "model hubs": ".cache/huggingface/token .cache/huggingface/stored_tokens .huggingface/token .kaggle "
    ".config/kaggle .ollama/id_ed25519",
    "keyrings": ".local/share/keyrings .local/share/kwalletd .local/share/python_keyring .password-store "
    ".pki .config/op .config/1Password .config/Bitwarden Library/Keychains",
    "browsers and mail": ".mozilla .config/mozilla .thunderbird .config/google-chrome .config/chromium "
    ".config/BraveSoftware .config/microsoft-edge .config/vivaldi .config/opera snap/firefox snap/chromium "
    ".var/app Library/Cookies Library/Safari Library/Application%Support/Google/Chrome "
    "Library/Application%Support/Firefox Library/Application%Support/BraveSoftware "
    "Library/Application%Support/Microsoft%Edge",
    "chat and editor sessions": ".config/Slack .config/discord .config/Signal "
    ".config/Code/User/globalStorage/state.vscdb .config/Cursor/User/globalStorage/state.vscdb "
    "Library/Application%Support/Slack Library/Application%Support/discord",
    "history": ".bash_history .zsh_history .zsh_sessions .histfile .history .local/share/fish/fish_history "
    ".local/share/atuin .python_history .node_repl_history .psql_history .mysql_history .rediscli_history "
    ".sqlite_history .irb_history .ipython/profile_default/history.sqlite",
    "notebook servers": ".local/share/jupyter/runtime",
    "other agents": ".agent .codex .claude .claude.json .gemini .cursor/mcp.json .config/github-copilot "
    ".copilot .continue .codeium .local/share/opencode .config/goose .config/io.datasette.llm/keys.json .env",
    "the system": "/etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/ssl/private /etc/kubernetes "
    "/etc/ssh/ssh_host_rsa_key /etc/ssh/ssh_host_ecdsa_key /etc/ssh/ssh_host_ed25519_key /run/secrets",
}

# Settings that ordinary work needs (a mirror, a name for commits): hidden only if they hold a credential.
SETTINGS = {
    "git": ".gitconfig .config/git/config",
    "JavaScript": ".npmrc .yarnrc .yarnrc.yml .bunfig.toml .config/pnpm/rc",
    "Python": ".pip/pip.conf .config/pip/pip.conf .config/uv/uv.toml .condarc /etc/pip.conf",
    "others": ".m2/settings.xml .gradle/gradle.properties .cargo/config .cargo/config.toml .bundle/config "
    ".gemrc .config/go/env .nuget/NuGet/NuGet.Config .curlrc .wgetrc .hgrc .dbt/profiles.yml .aider.conf.yml",
    "shells, which export tokens": ".bashrc .bash_profile .profile .zshrc .zshenv .zprofile "
    ".config/fish/config.fish .config/fish/fish_variables",
}

# A variable that moves a path of those tables, or a folder above one. Both places are hidden.
MOVED_BY = {
    "XDG_CONFIG_HOME": ".config",
    "XDG_DATA_HOME": ".local/share",
    "XDG_CACHE_HOME": ".cache",
    "GNUPGHOME": ".gnupg",
    "AWS_SHARED_CREDENTIALS_FILE": ".aws",
    "AWS_CONFIG_FILE": ".aws",
    "AWS_WEB_IDENTITY_TOKEN_FILE": ".aws",
    "AZURE_CONFIG_DIR": ".azure",
    "AZURE_FEDERATED_TOKEN_FILE": ".azure",
    "CLOUDSDK_CONFIG": ".config/gcloud",
    "GOOGLE_APPLICATION_CREDENTIALS": ".config/gcloud",
    "SOPS_AGE_KEY_FILE": ".config/sops/age",
    "KUBECONFIG": ".kube",
    "DOCKER_CONFIG": ".docker",
    "REGISTRY_AUTH_FILE": ".config/containers/auth.json",
    "GH_CONFIG_DIR": ".config/gh",
    "GIT_CONFIG_GLOBAL": ".gitconfig",
    "NETRC": ".netrc",
    "PGPASSFILE": ".pgpass",
    "CARGO_HOME": ".cargo",
    "GRADLE_USER_HOME": ".gradle",
    "NPM_CONFIG_USERCONFIG": ".npmrc",
    "npm_config_userconfig": ".npmrc",
    "PIP_CONFIG_FILE": ".pip/pip.conf",
    "UV_CONFIG_FILE": ".config/uv/uv.toml",
    "HF_HOME": ".cache/huggingface",
    "HF_TOKEN_PATH": ".cache/huggingface/token",
    "PASSWORD_STORE_DIR": ".password-store",
    "HISTFILE": ".bash_history",
    "CODEX_HOME": ".codex",
    "CLAUDE_CONFIG_DIR": ".claude",
}

# Dotfile managers link the files in these folders one by one, from a folder that is readable.
_LINKED = (".ssh", ".aws", ".kube", ".gnupg", ".config/gh")

_TEMPLATES = frozenset({"example", "sample", "template", "tmpl", "tpl", "dist", "defaults", "schema"})
_SECRET_WORDS = frozenset({"key", "pass", "pat", "auth", "authorization", "creds", "cookie", "jwt", "dsn"})
_SECRET_ENDINGS = (
    *("token", "secret", "secrets", "password", "passwd", "passphrase", "credential", "credentials"),
    *("apikey", "apikeys", "accesskey", "secretkey", "privatekey", "authident"),
)
# A name that ends so says where a secret is or how it is used.
_ABOUT_SECRETS = frozenset(
    {"file", "path", "dir", "helper", "provider", "type", "mode", "backend", "enabled"}
)
_TOKEN_PREFIXES = (
    "ghp_",
    "gho_",
    "ghs_",
    "ghu_",
    "github_pat_",
    "glpat-",
    "xoxb-",
    "xoxp-",
    "sk-",
    "sk_live_",
)
_SWITCHES = frozenset({"", "true", "false", "yes", "no", "on", "off", "0", "1"})
_HINTS = (
    "key",
    "pass",
    "pat=",
    "auth",
    "token",
    "secret",
    "cred",
    "user",
    "webhook",
    "pwd=",
    "@",
    "bundle_",
    *_TOKEN_PREFIXES,
)
_MAX_SETTINGS = 1 << 20


def is_env_file(name: str) -> bool:
    """Whether a file of this name holds a project's secrets. Templates such as `.env.example` do not."""
    name = name.lower()
    if not name.startswith(".env") or not (
        name[4:5] in ("", ".", "-", "_", "~") or name.startswith(".envrc")
    ):
        return False
    return _TEMPLATES.isdisjoint(_words(name))


def _words(name: str) -> list[str]:
    return name.lower().replace("-", " ").replace("_", " ").replace(".", " ").split()


def is_secret_name(name: str) -> bool:
    """Judged by whole words, so that KEYBOARD and TOKENIZERS_PARALLELISM are not secret."""
    words = [word.rstrip("0123456789") for word in _words(name)]
    if not words or words[-1] in _ABOUT_SECRETS or "public" in words:
        return False
    if len(words) > 1 and (words[-1] == "pwd" or words[-2:] == ["api", "keys"] or "webhook" in words):
        return True
    return any(word in _SECRET_WORDS or word.endswith(_SECRET_ENDINGS) for word in words)


def is_secret_value(value: str) -> bool:
    """A private key, a well-known kind of token, an authorization header, or a URL with a password."""
    lower = value.lower()
    if "PRIVATE KEY-----" in value or (value.startswith(_TOKEN_PREFIXES) and len(value) >= 24):
        return True
    if any(mark in lower for mark in ("authorization:", "authorization=", ";password=", "?password=")):
        return True
    return any(_has_login(rest) for rest in value.split("://")[1:])


def _has_login(url: str) -> bool:
    login = url.partition("/")[0].partition(" ")[0].rpartition("@")[0]
    user, _, password = login.partition(":")
    return _is_literal(password) or (_is_literal(user) and len(user) >= 20)  # a token in the user's place


def _is_literal(value: str) -> bool:
    """Not a switch, and not a reference to a variable or a command."""
    return value.lower() not in _SWITCHES and not value.startswith(("$", "`", "(", "%"))


def holds_credential(text: str) -> bool:
    """Whether a settings file (INI, TOML, YAML, XML or shell) spells out a credential."""
    lower = text.lower()
    hints = [hint for hint in _HINTS if hint in lower]
    is_xml = text.lstrip().startswith("<")
    pieces = text.split("<") if is_xml else text.splitlines()
    for piece in (piece for piece in pieces if any(map(piece.lower().__contains__, hints))):
        pairs = _xml_pairs(piece) if is_xml else _pairs(piece.strip())
        if is_secret_value(piece) or any(_is_credential(name, value) for name, value in pairs):
            return True
    return False


def _xml_pairs(element: str) -> Iterator[tuple[str, str]]:
    tag, _, content = element.partition(">")
    if not tag.startswith(("/", "!")):
        yield tag, content
    if 'key="' in tag:  # NuGet's <add key="Password" value="..."/>
        yield tag.partition('key="')[2].partition('"')[0], tag.partition('value="')[2].partition('"')[0]


def _pairs(line: str) -> Iterator[tuple[str, str]]:
    """Each name and value that the line may be setting, whatever its syntax."""
    words = line.split()
    for separator in ("=", ": "):
        name, _, value = line.partition(separator)
        yield name.strip().rpartition(" ")[2], value
    yield from (word.partition("=")[::2] for word in words[1:])
    if words[0] in ("set", "setenv") or (len(words) == 2 and "_" in words[0]):
        yield words[-2:][0], words[-1]


def _is_credential(name: str, value: str) -> bool:
    name, value = name.strip("\"'#;").rpartition(":")[2], value.strip().strip("\"'")
    if is_secret_value(value):
        return True
    if name in ("user", "proxy-user") or (name.startswith("BUNDLE_") and "__" in name):
        return ":" in value and "://" not in value  # curl and Bundler keep `user:password`
    return is_secret_name(name) and _is_literal(value) and not value.startswith(("/", "~"))


def read_settings(path: str) -> str:
    """The start of a regular file; nothing if it is anything else or cannot be read."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return ""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), encoding="utf-8-sig", errors="replace") as file:
            return file.read(_MAX_SETTINGS)
    except OSError:
        return ""


def _file_holds_credential(path: str) -> bool:
    text = read_settings(path)
    return len(text) == _MAX_SETTINGS or (bool(text) and holds_credential(text))


def _places(table: Mapping[str, str], home: str, environ: Mapping[str, str]) -> Iterator[str]:
    names = [name.replace("%", " ") for row in table.values() for name in row.split()]
    present = {"", *(entry.name for entry in entries(home))}
    for name in names:
        path = name if name[0] == "/" else f"{home.rstrip('/')}/{name}"
        exists = name.partition("/")[0] in present and os.access(path, os.F_OK)
        yield os.path.realpath(path) if exists else path
    for variable, default in MOVED_BY.items():
        for place in filter(None, environ.get(variable, "").split(os.pathsep)):
            moved = (place + name[len(default) :] for name in names if beneath(name, default))
            yield from (os.path.realpath(os.path.expanduser(path)) for path in moved)


def stores(home: str, environ: Mapping[str, str]) -> tuple[str, ...]:
    """The resolved paths of this user's credentials. Most do not exist, but may come to."""
    found = list(_places(STORES, home, environ))
    found += filter(_file_holds_credential, _places(SETTINGS, home, environ))
    for folder in _LINKED:
        links = (entry for entry in entries(os.path.join(home, folder)) if entry.is_symlink())
        found += filter(os.path.isfile, map(os.path.realpath, links))
    # HISTFILE=/dev/null must not hide /dev/null, nor GNUPGHOME=$HOME the home folder.
    devices = ("/dev/null", "/dev/zero", "/dev/tty", "/dev/std", "/dev/fd/", "/dev/pts/", "/proc/")
    return unique(path for path in found if not path.startswith(devices) and not beneath(home, path))
