"""The allow-list for reading: the system, toolchains, caches and the workspace's repository."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from policies.paths import beneath, depth, entries, outermost, trail
from policies.tables import editable
from policies.tables.home import name_in, places
from policies.tables.protected import home_entry, installation
from policies.tables.secret_files import is_secret_by_name

SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/dev", "/proc", "/sys"),
    *("/nix/store", "/gnu/store", "/run/current-system", "/snap", "/var/lib/snapd/snap"),
    *("/var/lib/dpkg", "/var/lib/apt", "/var/lib/rpm", "/var/lib/gems", "/var/lib/ghc", "/var/lib/texmf"),
    *("/var/lib/ca-certificates", "/var/cache/fontconfig", "/run/systemd/resolve"),
    *("/System/Library", "/System/Cryptexes", "/Library/Developer", "/Applications/Xcode.app"),
    *("/Library/Java", "/Library/Frameworks", "/opt/google", "/opt/hostedtoolcache"),
)

# Installs that no entry of PATH need lead to, each with the variable by which its manager finds it.
INSTALLS = {
    ".pyenv": "PYENV_ROOT",
    ".local/share/uv/python": "UV_PYTHON_INSTALL_DIR",
    ".nvm": "NVM_DIR",
    ".local/share/fnm": "FNM_DIR",
    ".volta": "VOLTA_HOME",
    ".rustup": "RUSTUP_HOME",
    ".rbenv": "RBENV_ROOT",
    ".asdf": "ASDF_DATA_DIR",
    ".local/share/mise": "MISE_DATA_DIR",
    ".local/state/mise/trusted-configs": "",  # or mise refuses the project's settings
    ".sdkman": "SDKMAN_DIR",
    ".local/lib": "",  # pip install --user
    ".local/share/pnpm/global": "",
    ".local/share/pnpm/.tools": "",
    ".conda/envs": "",
}

# Each names what programs load: a toolchain, a search path, packages, or certificates.
_NAMED_BY = (
    *("JAVA_HOME", "GOROOT", "DOTNET_ROOT", "ANDROID_HOME", "GEM_HOME", "GEM_PATH", "CUDA_HOME"),
    *("HOMEBREW_PREFIX", "LD_LIBRARY_PATH", "PKG_CONFIG_PATH", "NODE_PATH"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    *("GIT_SSL_CAINFO", "PIP_CERT", "PIP_FIND_LINKS", "UV_FIND_LINKS", "RIPGREP_CONFIG_PATH"),
)

_SYSTEM_PROGRAMS = ("/usr/bin", "/usr/sbin", "/bin", "/sbin")
_PROGRAM_FOLDERS = ("bin", "sbin", "shims", "condabin")
# One of these beside `bin` or `shims` marks the root of a toolchain, even if that is a git checkout.
_MANAGED = frozenset({"pyvenv.cfg", "versions", "installs", "Cellar", "conda-meta"})
_INSTALLED = frozenset({"lib", "libexec", "pkg", "tools"})
# These hold much else, whatever else they look like.
_NO_INSTALLS = (".local", "go", ".cargo")
_MAX_SEARCHED = 100  # folders of one entry of Python's path


class AllowList:
    """Collects resolved paths. What commands can write opens nothing, so no link in there is followed."""

    def __init__(self, home: str, untrusted: Sequence[str], given: Iterable[str] = ()) -> None:
        self._home = home
        self._untrusted = tuple(untrusted)
        self._paths = set(given)
        self._met: set[str] = set()  # links, and paths that lead through one
        self._managed: dict[str, str | None] = {}
        self.hidden: list[str] = []  # inside those paths

    def resolve(self, path: str) -> str | None:
        """Where `path` leads, unless it is absent, covers the home folder, or is in commands' hands."""
        if not os.access(path, os.F_OK):
            return None
        *links, real = steps = trail(path)
        if beneath(self._home, real) or any(is_untrusted(s, self._home, self._untrusted) for s in steps):
            return None
        self._met.update((*links, path) if links else ())
        return real

    def add(self, path: str) -> str | None:
        if real := self.resolve(path):
            self._paths.add(real)
        return real

    def add_toolchains(self, environ: Mapping[str, str], opened: Sequence[str]) -> None:
        """`opened` is what the user lets commands read anyway."""
        self._paths.update(os.path.realpath(path) for path in SYSTEM if os.access(path, os.F_OK))
        self._paths.update(path for path in installation() if not beneath(self._home, path))
        self._managed = {name: self.add(path) for name, path in installs(self._home, environ).items()}
        on_path = [entry for entry in _listed(environ, ["PATH"]) if entry not in _SYSTEM_PROGRAMS]
        folders = set(filter(None, map(self._add_program_folder, set(on_path))))
        for folder in folders:
            if not depth(folder, (*SYSTEM, *opened)):  # it may be a project, or a folder of scripts
                self.hidden += secret_files(folder, 1)
        roots = set(self._roots(folders))
        targets = {
            path for folder in folders for path in self._linked(folder, os.path.dirname(folder) in roots)
        }
        self._paths.update(targets)
        add_ons = filter(os.path.isdir, (f"{entry.path}/bin" for entry in entries("/opt")))
        roots.update(self._roots({*map(os.path.dirname, targets), *add_ons} - folders))
        found = {*map(self.add, {*roots, *_listed(environ, _NAMED_BY)}), *self._managed.values()}
        found.add(self.resolve("/usr/local"))  # where pip installs for the system's Python
        for folder in (*_listed(environ, ["PYTHONPATH"]), *editable.sources(filter(None, found), self._home)):
            if (real := self.resolve(folder)) and not depth(real, (*self._paths, *opened)):
                self._paths.add(real)
                self.hidden += editable.not_importable(real, self._untrusted)
                self.hidden += secret_files(real, _MAX_SEARCHED, (*self.hidden, *self._untrusted))

    def paths(self) -> tuple[str, ...]:
        return outermost(self._paths)

    def links(self) -> dict[str, str]:
        """By name in the home: the managers' installs, and the user's links on the way or at its top."""
        readable = tuple(self._paths)
        met = (*self._met, *(entry.path for entry in entries(self._home) if entry.is_symlink()))
        named = {name_in(self._home, link): link for link in met if not depth(link, readable)}
        managed = {name: root for name, root in self._managed.items() if root}
        return managed | {name: os.path.realpath(link) for name, link in named.items() if name}

    def _add_program_folder(self, entry: str) -> str | None:
        """Another project's virtualenv may be on PATH, and a command there may have made its `bin` a link."""
        if not (real := self.resolve(entry)):
            return None
        users_own = os.path.dirname(entry) == self._home or home_entry(entry, self._home)
        if users_own or os.path.basename(real) in (os.path.basename(entry), *_PROGRAM_FOLDERS):
            self._paths.add(real)
            return real
        return None

    def _linked(self, folder: str, in_install: bool) -> Iterator[str]:
        """The programs that the links in a folder lead to. An install's relative links stay inside it."""
        for link in (entry.path for entry in entries(folder) if entry.is_symlink()):
            if os.access(link, os.X_OK) and not (in_install and os.readlink(link)[0] != "/"):
                real = self.resolve(link)
                if real and os.path.isfile(real):
                    yield real

    def _roots(self, folders: Iterable[str]) -> Iterator[str]:
        """What the programs in each folder load, without opening a project that merely has a `bin`."""
        for folder in folders:
            if "/node_modules/" in folder:  # a package finds what it depends on in there
                yield folder[: folder.index("/node_modules/")] + "/node_modules"
            parent, name = os.path.split(folder)
            if name in _PROGRAM_FOLDERS and name_in(self._home, parent) not in _NO_INSTALLS:
                names = {entry.name for entry in entries(parent)}
                if names & _MANAGED or (names & _INSTALLED and ".git" not in names):
                    yield parent


def secret_files(top: str, most: int, skipped: Iterable[str] = ()) -> list[str]:
    """The files that are secrets by their name, in the `most` folders nearest to `top`."""
    folders, found, skipped = [top], [], {*skipped}
    for folder in islice(folders, most):
        for entry in entries(folder):
            if entry.path in skipped or entry.is_symlink() or entry.name == "__pycache__":
                continue
            if entry.is_dir():
                folders.append(entry.path)
            elif is_secret_by_name(entry.name):
                found.append(entry.path)
    return found


def is_untrusted(path: str, home: str, roots: Sequence[str]) -> bool:
    """Whether commands that write `roots` could have made `path`. They cannot make the home's dot entries."""
    return depth(path, roots) > (len(home) if home_entry(path, home) else 0)


def installs(home: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Where the user keeps each of INSTALLS, if they have it."""
    usual = places(INSTALLS, home, environ)
    found = {name: environ.get(variable) or usual[name] for name, variable in INSTALLS.items()}
    return {name: path for name, path in found.items() if path[0] == "/" and os.access(path, os.F_OK)}


def repository(workspace: str, home: str) -> str:
    """The top of the checkout that holds the workspace, unless it covers the home or is another user's."""
    top = workspace
    while not beneath(home, top):
        if os.path.lexists(f"{top}/.git"):
            return top if os.lstat(f"{top}/.git").st_uid == os.stat(workspace).st_uid else workspace
        top = os.path.dirname(top)
    return workspace


def _listed(environ: Mapping[str, str], variables: Iterable[str]) -> list[str]:
    values = (environ.get(variable, "").split(os.pathsep) for variable in variables)
    return [os.path.normpath(entry) for value in values for entry in value if entry[:1] == "/"]
