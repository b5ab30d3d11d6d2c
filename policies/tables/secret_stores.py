"""Where credentials are kept."""

import os
import stat
from collections.abc import Iterator, Mapping

from policies.detection import may_hold_secret
from policies.paths import beneath, entries, unique
from policies.tables.secret_files import is_env_file as is_env_file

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

_MAX_SETTINGS = 1 << 20


def holds_credential(text: str) -> bool:
    """Whether a settings file (INI, TOML, YAML, XML or shell) spells out a credential."""
    if not may_hold_secret(text):
        return False
    from policies.masking import masked_names

    return bool(masked_names("", text.encode(errors="replace")))


def read_settings(path: str) -> str:
    """The start of a regular file; nothing if it is anything else or cannot be read."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return ""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), encoding="utf-8-sig", errors="replace") as file:
            return file.read(_MAX_SETTINGS)
    except OSError:
        return ""


def file_holds_credential(path: str) -> bool:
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
    found += filter(file_holds_credential, _places(SETTINGS, home, environ))
    for folder in _LINKED:
        links = (entry for entry in entries(os.path.join(home, folder)) if entry.is_symlink())
        found += filter(os.path.isfile, map(os.path.realpath, links))
    # HISTFILE=/dev/null must not hide /dev/null, nor GNUPGHOME=$HOME the home folder.
    devices = ("/dev/null", "/dev/zero", "/dev/tty", "/dev/std", "/dev/fd/", "/dev/pts/", "/proc/")
    return unique(path for path in found if not path.startswith(devices) and not beneath(home, path))
