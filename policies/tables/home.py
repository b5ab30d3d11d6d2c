"""What shows through the private home beside toolchains: caches, and harmless settings.

A name is relative to the home folder. Inside, a tool finds each at that name, wherever the user keeps it.
"""

import os
from collections.abc import Iterable, Iterator, Mapping

from policies.paths import beneath, depth

# What tools download or build, and could fetch again. The rest of ~/.cache holds mail, history and tokens.
CACHES = (
    *(".cache/pip", ".cache/uv", ".cache/pypoetry", ".cache/pre-commit"),
    *(".local/share/virtualenvs", ".local/share/hatch"),
    *(".npm/_cacache", ".cache/yarn", ".yarn/berry/cache", ".local/share/pnpm/store", ".bun/install/cache"),
    *(".cache/node/corepack", ".cache/node-gyp", ".cache/ms-playwright", ".cache/puppeteer"),
    *(".cargo/registry", ".cargo/git", "go/pkg/mod", "go/pkg/sumdb", ".cache/go-build", ".cache/ccache"),
    *(".m2/repository", ".m2/wrapper", ".gradle/caches", ".gradle/wrapper", ".gradle/jdks", ".ivy2/cache"),
    *(".cache/coursier", ".nuget/packages", ".cache/huggingface/hub"),
    *("Library/Caches/pip", "Library/Caches/pypoetry", "Library/Caches/ms-playwright"),
)

# A mirror, a version to use, a name for commits. Commands get copies, in which each secret is masked.
GIT_SETTINGS = (".gitconfig", ".config/git/config")
# Tools also look for these in each folder above the project, and stop if one is there but closed. Each has
# the file that marks a project of its tool.
SOUGHT_UPWARDS = {
    **dict.fromkeys((".cargo/config.toml", ".cargo/config"), "Cargo.toml"),
    **dict.fromkeys((".npmrc", ".yarnrc", ".yarnrc.yml"), "yarn.lock"),
    **dict.fromkeys((".editorconfig", ".tool-versions", ".python-version", ".nvmrc"), ""),
}
WRITTEN_BY_LOGINS = (".npmrc", ".yarnrc", ".yarnrc.yml")
SETTINGS = (
    *GIT_SETTINGS,
    *SOUGHT_UPWARDS,
    *(".config/git/ignore", ".config/git/attributes", ".config/pnpm/rc", ".bunfig.toml"),
    *(".pip/pip.conf", ".config/pip/pip.conf", ".config/uv/uv.toml", ".config/pypoetry/config.toml"),
    *(".condarc", ".config/go/env", ".m2/settings.xml", ".m2/toolchains.xml", ".gradle/gradle.properties"),
    *(".gradle/init.gradle", ".bundle/config", ".gemrc", ".nuget/NuGet/NuGet.Config", ".asdfrc"),
    ".config/mise/config.toml",
)

# In those, the settings that name more to read: packages on disk, or the certificates of a mirror.
_NAMING = frozenset(
    {
        "find-links",
        "cert",
        "cafile",
        "cainfo",
        "httpscafilepath",
        "ssl-verify",
        "nodedir",
        "local-registry",
        "directory",
    }
)
_SEPARATORS = str.maketrans(dict.fromkeys("=,[]<>'\"\ufeff", " "))

# The variable by which a user moves a cache, or the folder above several.
CACHE_VARIABLES = {
    "XDG_CACHE_HOME": ".cache",
    "PIP_CACHE_DIR": ".cache/pip",
    "UV_CACHE_DIR": ".cache/uv",
    "GOCACHE": ".cache/go-build",
    "CCACHE_DIR": ".cache/ccache",
    "PLAYWRIGHT_BROWSERS_PATH": ".cache/ms-playwright",
    "WORKON_HOME": ".local/share/virtualenvs",
    "HATCH_DATA_DIR": ".local/share/hatch",
    "npm_config_cache": ".npm",
    "YARN_GLOBAL_FOLDER": ".yarn/berry",
    "npm_config_store_dir": ".local/share/pnpm/store",
    "BUN_INSTALL_CACHE_DIR": ".bun/install/cache",
    "CARGO_HOME": ".cargo",
    "GRADLE_USER_HOME": ".gradle",
    "GOPATH": "go",
    "GOMODCACHE": "go/pkg/mod",
    "NUGET_PACKAGES": ".nuget/packages",
}
# The same for everything else.
VARIABLES = CACHE_VARIABLES | {
    "XDG_CONFIG_HOME": ".config",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
    "GIT_CONFIG_GLOBAL": ".gitconfig",
    "npm_config_userconfig": ".npmrc",
    "PIP_CONFIG_FILE": ".config/pip/pip.conf",
    "UV_CONFIG_FILE": ".config/uv/uv.toml",
    "CONDARC": ".condarc",
}


def spellings(variable: str, environ: Mapping[str, str]) -> list[str]:
    """Those under which it names a path. npm takes its variables in either case."""
    names = dict.fromkeys((variable, variable.upper()))
    return [name for name in names if environ.get(name, "")[:1] == "/" and environ[name] != os.devnull]


def places(names: Iterable[str], home: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Where the user keeps each name. Links are not followed."""
    moved = {
        name: environ[spelling].partition(os.pathsep)[0]
        for variable, name in VARIABLES.items()
        for spelling in spellings(variable, environ)
    }
    above = tuple(moved)
    return {
        name: os.path.normpath(moved[name[:cut]] + name[cut:] if cut else os.path.join(home, name))
        for name in names
        for cut in [depth(name, above)]
    }


def whole_caches(home: str, environ: Mapping[str, str]) -> list[str]:
    """Where the real home is in use, tools lock and log beside their caches: the folders that hold them."""
    names = [*(name for name in CACHE_VARIABLES.values() if name != "go"), "go/pkg", ".m2", ".ivy2"]
    found = places(names, home, environ).values()
    real = (os.path.realpath(path) if os.access(path, os.F_OK) else path for path in found)
    return [path for path in real if not beneath(home, path)]


def named_paths(settings: str) -> Iterator[str]:
    """What a package manager's settings lead it to on this machine. A value may go on over indented lines."""
    key = ""
    for line in settings.splitlines():
        words = line.translate(_SEPARATORS).split()
        if not words or words[0][0] in "#;":
            continue
        if not line[0].isspace() or "=" in line or ": " in line:
            key = words[0].rstrip(":").lower().replace("_", "-")
        for word in words:
            if word.startswith("file:///"):
                yield word.removeprefix("file://")
            elif key in _NAMING and word.startswith(("/", "~/")):
                yield word


def name_in(home: str, path: str) -> str:
    """The name of `path` in the home folder; empty if it is not in there."""
    return path[len(home) :].lstrip("/") if beneath(path, home) else ""
