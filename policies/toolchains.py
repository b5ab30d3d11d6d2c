"""What builds need beside the workspace: caches to write, and programs to read."""

import os
from collections.abc import Iterator, Mapping

from policies.paths import beneath, entries, outermost, unique
from policies.protected import installation

# Each cache's place in the home folder, and the variable that moves it.
CACHES = {
    ".cache": "XDG_CACHE_HOME",  # pip, uv, go build, yarn, ccache, pre-commit and most others
    ".cache/pip": "PIP_CACHE_DIR",
    ".cache/uv": "UV_CACHE_DIR",
    ".cache/go-build": "GOCACHE",
    ".cache/ccache": "CCACHE_DIR",
    ".local/share/virtualenvs": "WORKON_HOME",  # Pipenv
    ".local/share/hatch": "HATCH_DATA_DIR",
    ".npm": "npm_config_cache",
    ".yarn/berry": "YARN_GLOBAL_FOLDER",
    ".local/share/pnpm": "PNPM_HOME",
    ".local/share/pnpm/store": "npm_config_store_dir",
    ".bun/install/cache": "BUN_INSTALL_CACHE_DIR",
    ".cargo": "CARGO_HOME",
    ".m2": None,
    ".gradle": "GRADLE_USER_HOME",
    ".ivy2": None,
    "go/pkg": None,
    "go/pkg/mod": "GOMODCACHE",
    ".dotnet": "DOTNET_CLI_HOME",
    ".nuget/packages": "NUGET_PACKAGES",
    ".config/matplotlib": "MPLCONFIGDIR",
    "Library/Caches": None,
}

SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/dev", "/proc", "/sys"),
    *("/nix/store", "/gnu/store", "/run/current-system"),
    *("/System/Library", "/System/Cryptexes", "/Library/Developer", "/Applications/Xcode.app"),
)
_SYSTEM_PROGRAMS = ("/usr/bin", "/usr/sbin", "/bin", "/sbin")
# One of these beside `bin` or `shims` marks the root of a toolchain, even if that is a git checkout.
_MANAGED = frozenset({"pyvenv.cfg", "versions", "installs", "Cellar", "conda-meta"})
_INSTALLED = frozenset({"lib", "libexec", "pkg", "tools"})


def caches(home: str, environ: Mapping[str, str]) -> tuple[str, ...]:
    places = [os.path.join(home, default) for default in CACHES]
    places += [
        environ.get(name, "") for variable in CACHES.values() if variable for name in _spellings(variable)
    ]
    places += [os.path.join(root, "pkg") for root in environ.get("GOPATH", "").split(os.pathsep)]
    real = (
        os.path.realpath(path) if os.access(path, os.F_OK) else path for path in places if path[:1] == "/"
    )
    usable = (os.path.normpath(path) for path in real if path != "/dev/null")
    return outermost(path for path in usable if not beneath(home, path))


def _spellings(variable: str) -> tuple[str, ...]:
    return unique((variable, variable.upper()))


def minimal(home: str, environ: Mapping[str, str]) -> tuple[str, ...]:
    """The system's folders, the toolchains on PATH with their real roots, and our own installation."""
    folders = {
        os.path.realpath(entry) for entry in environ.get("PATH", "").split(os.pathsep) if entry[:1] == "/"
    }
    found = [*SYSTEM, *installation()]
    found += [os.path.join(home, name) for name in (".gitconfig", ".config/git")]  # git dies without them
    for folder in folders.difference(_SYSTEM_PROGRAMS):
        programs = entries(folder)
        targets = {os.path.realpath(program) for program in programs if program.is_symlink()}
        found += [folder, *filter(os.path.isfile, targets)]
        for parent in {folder, *map(os.path.dirname, targets)}:
            found += _roots(parent, home)
        if any(program.name == "rustup" for program in programs):
            found.append(environ.get("RUSTUP_HOME") or os.path.join(home, ".rustup"))
    real = (os.path.realpath(path) for path in found if os.path.exists(path))
    return outermost(path for path in real if not beneath(home, path))


def _roots(folder: str, home: str) -> Iterator[str]:
    """What the programs in `folder` load, without opening a project or a home that merely has a `bin`."""
    parent, name = os.path.split(folder)
    if name not in ("bin", "sbin", "shims"):
        return
    names = {entry.name for entry in entries(parent)}
    if parent == os.path.join(home, ".local"):
        yield os.path.join(parent, "lib")
    elif names & _MANAGED or (names & _INSTALLED and ".git" not in names):
        yield parent
