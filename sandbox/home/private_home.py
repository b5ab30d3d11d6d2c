"""One sandbox's private home, and what each of its launchers finds there.

With mounts, the private home takes the real one's path, and what shows through it is mounted at its own.
Without, $HOME names the private folder, and links in there lead to the real paths. Where commands may read
the whole of the real home, they keep it, and only their caches move.
"""

import os
import threading
from collections.abc import Callable, Collection, Mapping

from policies.paths import beneath, depth, outermost, unique
from policies.permissions import Permissions
from policies.tables.home import (
    CACHE_VARIABLES,
    CACHES,
    GIT_SETTINGS,
    SETTINGS,
    SOUGHT_UPWARDS,
    VARIABLES,
    WRITTEN_BY_LOGINS,
    name_in,
    places,
    spellings,
)
from policies.tables.toolchains import INSTALLS
from sandbox.common import files
from sandbox.home import cache_links, location
from sandbox.home.contents import Contents, Entry
from sandbox.home.dotfiles import Settings
from sandbox.values import SandboxError

_GIT = "gitconfig"  # includes the copies of git's settings
_PNPM = ".config/pnpm/rc"
# The system's profile resets PATH in a login shell, and the user's own, which would mend that, is hidden.
_PROFILES = dict.fromkeys((".profile", ".zprofile"), b'export PATH="${SANDBOX_PATH:-$PATH}"\n')
_BASH_ENV = os.path.join(os.path.dirname(__file__), "login.bash")  # where no command can change it


def is_private(permissions: Permissions) -> bool:
    return permissions.blocks_read(permissions.home) is not None


def with_settings(permissions: Permissions, *, real_home_shows: bool, stand_ins: bool = False) -> Permissions:
    """Adds what the user's settings need. Part of a backend's `narrow`.

    Where the real home shows above the workspace, tools come upon its settings. Each is then readable if it
    holds no secret, or has a stand-in if the backend has `stand_ins` and the project uses that tool.
    """
    p = permissions
    if p.readable is None:
        return p
    settings = Settings(p)
    readable, hidden, masked = [*p.readable, *settings.named], list(p.hidden), dict(p.stand_ins)
    sought = SOUGHT_UPWARDS if real_home_shows and beneath(p.workspace, p.home) else {}
    for name in sorted(sought.keys() & settings.real.keys()):
        path, is_secret = settings.real[name]
        used = sought[name] and any(
            os.path.exists(f"{up}/{sought[name]}") for up in files.lineage(p.workspace)
        )
        if is_secret or (name in WRITTEN_BY_LOGINS and (stand_ins or not used)):
            hidden.append(path)
            masked |= {path: settings.copies[name]} if stand_ins and used else {}
        else:
            readable.append(path)
    return p._replace(readable=unique(readable), hidden=unique(hidden), stand_ins=tuple(masked.items()))


def shown(permissions: Permissions) -> list[str]:
    """The real paths in the home folder that show through the private one."""
    p = permissions
    opened = (p.workspace, *p.writable, *p.revealed, *p.caches, *(p.readable or ()))
    paths = (
        *(path for path in opened if name_in(p.home, path) and not p.blocks_read(path)),
        *dict(p.stand_ins),
    )
    return [path for path in paths if name_in(p.home, path)]


def workspace_ancestors(permissions: Permissions) -> set[str]:
    """The folders in the home that lead to the user's work, such as ~/code.

    They are not private, or a write beside the workspace would seem to work.
    """
    p = permissions
    tops = {name_in(p.home, path).partition("/")[0] for path in (p.workspace, *p.writable, *p.revealed)}
    tops -= {"", *(name.partition("/")[0] for name in (*CACHES, *dict(p.links)))}
    found = {os.path.join(p.home, top) for top in tops if top[0] != "."}
    if not depth(p.workspace, found):  # It lies among the tools' folders, as in ~/go/src.
        theirs = (*CACHES, *SETTINGS, *INSTALLS, *dict(p.links))
        above = (name_in(p.home, path) for path in files.lineage(os.path.dirname(p.workspace)))
        free = [name for name in above if "/" in name and not any(beneath(each, name) for each in theirs)]
        found.update(os.path.join(p.home, name) for name in free[-1:] if not depth(name, theirs))
    return found


class Homes:
    """Lasts as long as its backend. `scratch` gives a folder that goes with the sandbox, even by SIGKILL."""

    def __init__(self, backend: str, scratch: Callable[[], str]) -> None:
        self._backend, self._scratch = backend, scratch
        self._homes: dict[str, Home] = {}

    def get(self, permissions: Permissions) -> "Home":
        """Each mode has its own, or a read-only command could leave something for a later one to run."""
        owner = f"{self._backend} {permissions.mode} {is_private(permissions)} {permissions.kept_home}"
        if owner not in self._homes:
            self._homes[owner] = self._open(permissions, owner)
        return self._homes[owner]

    def close(self) -> None:
        while self._homes:
            self._homes.popitem()[1].close()

    def _open(self, permissions: Permissions, owner: str) -> "Home":
        if permissions.kept_home:
            try:
                return Home(*location.take_slot(permissions.agent_home, permissions.workspace, owner))
            except OSError:
                pass  # our own home is read-only or full
        try:
            return Home(f"{self._scratch()}/{len(self._homes)}", None)
        except OSError as error:
            raise SandboxError(
                f"cannot make a private home: {error}. Set TMPDIR to a writable folder"
            ) from None


class Home:
    def __init__(self, slot: str, lock: int | None) -> None:
        self._slot, self._lock = slot, lock
        try:
            self._contents = Contents(slot)
        except OSError:
            self.close()
            raise
        self.folder = self._contents.folder
        self._drainer_must_stop: dict[View, dict[str, Entry]] = {}  # oldest first
        self._changing = threading.Lock()

    def layers(self, cache: str) -> tuple[str, str]:
        """The upper and work folders for an overlay on `cache`."""
        folder = f"{self._slot}/layers/{location.digest(cache)}"
        return location.make(f"{folder}/upper"), location.make(f"{folder}/work")

    def show(
        self,
        permissions: Permissions,
        *,
        at: str | None = None,
        overlaid: Collection[str] = (),
        programs: bool = True,
    ) -> "View":
        """For one launcher, in which the folder is `at` that path. `programs`: the host's can run there."""
        view = View(self, permissions, at or self.folder, overlaid)
        links = {name: path for name, path in permissions.links if not permissions.blocks_read(path)}
        cold = {
            name: links.pop(name) for name in CACHES if name in links and not depth(links[name], overlaid)
        }
        for name, source in cold.items():
            links |= cache_links.installed(name, source) if programs else {}
        wanted = _entries(permissions, view, links, tuple(cold.values()))
        with self._changing:
            self._drainer_must_stop[view] = wanted
            self._arrange()
            for name, source in cold.items():
                cache_links.warm(permissions, self._contents, name, source)
        return view

    def release(self, view: "View") -> None:
        """The last launcher's entries stay, since the next sandbox is likely to want the same."""
        with self._changing:
            if self._drainer_must_stop.pop(view, None) is not None and self._drainer_must_stop:
                self._arrange()

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _arrange(self) -> None:
        merged = {
            name: entry for wanted in self._drainer_must_stop.values() for name, entry in wanted.items()
        }
        links = tuple(name for name, entry in merged.items() if entry.kind == "link")
        self._contents.arrange(
            {n: entry for n, entry in merged.items() if not depth(os.path.dirname(n), links)}
        )


def _entries(
    permissions: Permissions, view: "View", links: dict[str, str], caches: Collection[str]
) -> dict[str, Entry]:
    """All that we put in the home. `caches` have no overlay, so their names are left to the commands."""
    home, settings = permissions.home, view.settings
    wanted = {name: Entry("copy", data) for name, data in settings.copies.items()}
    if view.path:  # Unless it is told, pnpm leaves a store from which it cannot make hard links.
        store_line = os.fsencode(f"store-dir='{view.path}/.local/share/pnpm/store'\n")
        wanted[_PNPM] = Entry("copy", store_line + settings.copies.get(_PNPM, b""))
    if not is_private(permissions):  # only caches, and the settings that tools keep beside them, are used
        links = {name: path for name, path in links.items() if depth(name, CACHES)}
        wanted[_GIT] = Entry("copy", "".join(f"[include]path={n}\n" for n in GIT_SETTINGS[::-1]).encode())
        real = {}
    else:
        paths = outermost(
            path for path in (*shown(permissions), *workspace_ancestors(permissions)) if path not in caches
        )
        real = {name_in(home, path): path for path in paths if os.path.lexists(path)}
        real = {name: path for name, path in real.items() if name not in wanted}
        wanted |= {name: Entry("copy", data) for name, data in _PROFILES.items() if name not in real}
    links |= settings.links
    if view.mounted:
        links = {name: path for name, path in links.items() if path != os.path.join(home, name)}
        wanted |= dict.fromkeys(real, Entry("mount"))
        links = {name: path for name, path in links.items() if not depth(name, real)}
    else:
        links = real | links
    return wanted | {name: Entry("link", os.fsencode(path)) for name, path in links.items()}


class View:
    """The private home as one launcher's commands have it."""

    def __init__(self, home: Home, permissions: Permissions, at: str, overlaid: Collection[str]) -> None:
        self._home, self._permissions, self._at, self._overlaid = home, permissions, at, overlaid
        self.folder = home.folder  # on the host
        self.path = at if is_private(permissions) else ""  # $HOME, unless that is the real one
        self.mounted = at == permissions.home
        self.settings = Settings(permissions)

    def variables(self, given: Mapping[str, str]) -> dict[str, str]:
        """What to lay over a command's variables, so that tools find their things."""
        moved = self._in_private_home(given) if self.path else self._in_real_home(given)
        chosen = dict(self._permissions.environment.set)
        return {name: value for name, value in moved.items() if name not in chosen or name == "MAVEN_OPTS"}

    def close(self) -> None:
        self._home.release(self)

    def _in_private_home(self, given: Mapping[str, str]) -> dict[str, str]:
        permissions, moved = self._permissions, {"HOME": self.path}
        if not self.mounted:
            for variable, value in given.items():  # as CODEX_HOME=~/.codex
                if os.pathsep not in value and (name := name_in(permissions.home, value)):
                    moved |= {variable: f"{self.path}/{name}"} if permissions.blocks_read(value) else {}
            # A virtualenv records where its Python is, and that must be the path which the user has too.
            installs = dict(permissions.links)
            moved |= {v: installs[n] for n, v in INSTALLS.items() if v and n in installs and v not in given}
            if ".local/share/mise" in installs:  # It would take the real home's settings for a project's.
                moved["MISE_CEILING_PATHS"] = given.get("MISE_CEILING_PATHS", permissions.home)
        for variable, name in VARIABLES.items():
            for spelling in spellings(variable, given):
                if not self._is_usable(given[spelling], name):
                    moved[spelling] = f"{self.path}/{name}"
        return moved

    def _in_real_home(self, given: Mapping[str, str]) -> dict[str, str]:
        home = self._permissions.home
        moved = {} if "BASH_ENV" in given else {"BASH_ENV": _BASH_ENV}
        for variable, name in CACHE_VARIABLES.items():
            names = spellings(variable, given)
            if not names and os.path.dirname(name) == ".cache":
                continue  # it follows XDG_CACHE_HOME
            if not self._is_usable(given[names[0]] if names else f"{home}/{name}", name):
                moved |= dict.fromkeys(names or [variable], f"{self._at}/{name}")
        if not self._is_usable(f"{home}/.m2", ".m2"):
            option = f"-Dmaven.repo.local={self._at}/.m2/repository"
            moved["MAVEN_OPTS"] = f"{given.get('MAVEN_OPTS', '')} {option}".lstrip()
        settings = filter(os.path.exists, places(GIT_SETTINGS, home, given).values())
        if any(self._permissions.blocks_read(os.path.realpath(path)) for path in settings):
            moved.setdefault("GIT_CONFIG_GLOBAL", f"{self._at}/{_GIT}")  # git does not start without them
        return moved

    def _is_usable(self, path: str, name: str) -> bool:
        """Whether the place that the user chose for `name` serves as it is."""
        permissions = self._permissions
        path = os.path.realpath(path) if os.access(path, os.F_OK) else path
        if name in self.settings.copies:
            return False
        if name not in CACHE_VARIABLES.values() and depth(path, permissions.revealed):
            return True
        if beneath(path, permissions.workspace) and not beneath(permissions.home, permissions.workspace):
            return True
        shared = not depth(path, permissions.caches) and permissions.blocks_write(path) is None
        return shared or depth(path, self._overlaid) > 0
