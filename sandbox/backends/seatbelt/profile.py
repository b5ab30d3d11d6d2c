"""Turns permissions into a Seatbelt profile. Pure: it reads nothing but its own base profile.

The last rule that matches decides, so paths come shallowest first, and the deepest entry wins as it does in
`Permissions`. A rule for one operation beats a later rule for its family (`file-read-data` over
`file-read*`), so what is allowed and denied by path always names the family.
"""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from policies.paths import beneath, depth
from policies.permissions import Permissions
from policies.tables.protected import GIT_NAMES, protected_entry
from sandbox.backends.seatbelt import name_filters

_READ, _WRITE = "file-read*", "file-write* file-link"  # a hard link would give a file a second, open name
_ANY_CHILD = "/\0"  # no real name, so only the rules for a whole folder apply to it

# The kernel matches real paths, and these lead elsewhere on every Mac.
_ALIASES = {
    "/System/Volumes/Data": "",
    "/etc": "/private/etc",
    "/tmp": "/private/tmp",
    "/var": "/private/var",
}

# Beside `Permissions.readable`, what a program needs in order to start.
_SYSTEM = {
    '(literal "/")': "the loader opens it",
    '(literal "/etc") (literal "/tmp") (literal "/var")': "the links into /private",
    '(subpath "/System/Volumes/Preboot/Cryptexes")': "the system's libraries",
    '(subpath "/Library/Apple")': "Rosetta",
    '(subpath "/System/iOSSupport")': "frameworks that others link to",
    '(literal "/Library/Preferences/com.apple.dt.Xcode.plist")': "whether Xcode's licence was accepted",
    '(subpath "/private/var/db/DarwinDirectory/local/recordStore.data")': "the system's own accounts",
    '(subpath "/private/var/db/timezone")': "where /etc/localtime leads",
    '(subpath "/private/var/select") (literal "/private/var/db/xcode_select_link")': "which sh, which Xcode",
}
_DEVICES = {
    '(literal "/dev/null") (literal "/dev/zero") (literal "/dev/random") (literal "/dev/urandom")': "plain",
    '(subpath "/dev/fd") (literal "/dev/stdin") (literal "/dev/stdout") (literal "/dev/stderr")': "stdio",
    '(literal "/dev/tty") (literal "/dev/ptmx")': "a command's own terminal, and new ones",
    '(require-all (regex "^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty"))': "those opened inside",
}


class Profile(NamedTuple):
    text: str  # holds none of the user's paths
    parameters: dict[str, str]

    def arguments(self) -> list[str]:
        """For sandbox-exec, up to the command."""
        return ["-p", self.text, *(f"-D{name}={path}" for name, path in self.parameters.items()), "--"]


def generate(permissions: Permissions, *, temp: str, private: Iterable[str] = (), proxy_port: int) -> Profile:
    """`temp` and `private` are folders of this sandbox's own, in which commands may do anything."""
    rules = _Rules(_as_the_kernel_sees(permissions))
    own = [kernel_path(path) for path in (temp, *private)]
    with open(os.path.join(os.path.dirname(__file__), "base.sb"), encoding="utf-8") as file:
        base = file.read()
    lines = [base, *rules.reads(), *rules.writes(), *rules.fixed(own), *rules.network(own[0], proxy_port)]
    return Profile("\n".join(lines), {name: path for path, name in rules.parameters.items()})


def kernel_path(path: str) -> str:
    for alias, real in _ALIASES.items():
        if beneath(path, alias):
            path = real + path[len(alias) :] or "/"
    return path


def _as_the_kernel_sees(permissions: Permissions) -> Permissions:
    def real(paths: Iterable[str]) -> tuple[str, ...]:
        return tuple(map(kernel_path, paths))

    return permissions._replace(
        home=kernel_path(permissions.home),
        writable=real(permissions.writable),
        protected=real(permissions.protected),
        unprotected=real(permissions.unprotected),
        tracked=tuple((kernel_path(lock), kernel_path(path)) for lock, path in permissions.tracked),
        hidden=real(permissions.hidden),
        revealed=real(permissions.revealed),
        readable=None if permissions.readable is None else real((*permissions.readable, *permissions.caches)),
        caches=(),  # nothing here can lay a private layer over a folder, so the real ones are read-only
    )


def _shallowest_first(*groups: Iterable[str]) -> list[str]:
    return sorted({path for group in groups for path in group}, key=lambda path: (len(path), path))


def _ancestors(path: str) -> Iterator[str]:
    while path != "/":
        path = os.path.dirname(path)
        yield path


def _verdict(blocked: str | None) -> str:
    return "deny" if blocked else "allow"


class _Rules:
    def __init__(self, permissions: Permissions) -> None:
        self.permissions = permissions
        self.parameters: dict[str, str] = {}
        # A git folder that is not named `.git` is known by its protected `config` and `hooks`.
        entries = (
            path for path in (*permissions.protected, *permissions.unprotected) if not protected_entry(path)
        )
        holders = [os.path.dirname(path) for path in entries if os.path.basename(path) in ("config", "hooks")]
        self.git_folders = _shallowest_first(folder for folder in holders if holders.count(folder) > 1)

    def name(self, path: str) -> str:
        key = self.parameters.setdefault(path, f"P{len(self.parameters)}")
        return f'(param "{key}")'

    def reads(self) -> Iterator[str]:
        p = self.permissions
        if p.readable is None:
            yield f"(allow {_READ})"
        else:
            yield from (f"(allow {_READ} {filters}) ; {why}" for filters, why in _SYSTEM.items())
        for path in _shallowest_first(p.readable or (), p.writable, p.hidden, p.revealed):
            yield f"({_verdict(p.blocks_read(path))} {_READ} (subpath {self.name(path)}))"
        for path in p.hidden:  # Test runners and watchers `stat` every name in a project.
            if depth(path, (p.workspace, *p.writable)) and not p.blocks_read(os.path.dirname(path)):
                yield f"(allow file-read-metadata (literal {self.name(path)}))"

    def writes(self) -> Iterator[str]:
        p = self.permissions
        locks = (lock for lock, _ in p.tracked)
        for path in _shallowest_first(p.writable, p.protected, p.unprotected, p.hidden, p.revealed, locks):
            if not depth(path, p.writable):
                continue
            inside = p.blocks_write(path.rstrip("/") + _ANY_CHILD)
            yield f"({_verdict(inside)} {_WRITE} (subpath {self.name(path)}))"
            if not inside:
                yield from self.protect_names(path)
            yield f"({_verdict(p.blocks_write(path))} {_WRITE} (literal {self.name(path)}))"
            if os.path.basename(path) in GIT_NAMES and not p.blocks_write(path):
                lock = f"{path}.lock"
                yield f"({_verdict(p.blocks_write(lock))} {_WRITE} (literal {self.name(lock)}))"

    def protect_names(self, folder: str) -> Iterator[str]:
        # A protected name at or above an open folder was opened on purpose. Those further down were not.
        opened = protected_entry(folder + _ANY_CHILD)
        below = self.name(opened) if opened else None
        filters = [name_filters.auto_run(below), name_filters.git(below)]
        filters += [
            name_filters.git_entries(self.name(git)) for git in self.git_folders if beneath(git, folder)
        ]
        if beneath(self.permissions.home, folder):
            filters.append(name_filters.home_entries(self.name(self.permissions.home)))
        for matched in filters:
            yield f"(deny {_WRITE} (require-all (subpath {self.name(folder)}) {matched}))"

    def fixed(self, own: list[str]) -> Iterator[str]:
        """What no entry of the permissions may override."""
        p = self.permissions
        yield f'(deny {_READ} {_WRITE} (subpath "/dev")) ; disks, and the user\'s other terminals'
        yield from (f"(allow {_READ} file-write-data {filters}) ; {why}" for filters, why in _DEVICES.items())
        yield from (f"(allow {_READ} {_WRITE} (subpath {self.name(path)}))" for path in own)
        granted = [f"(subpath {self.name(path)})" for path in (*own, *p.unprotected)]
        granted += (f"(literal {self.name(os.path.dirname(path))})" for path in p.unprotected)
        exceptions = " ".join(f"(require-not {place})" for place in granted)
        yield f"(deny file-write-create (require-all {name_filters.settings_folders()} {exceptions}))"
        opened = (*(p.readable or ()), *p.writable, *p.revealed, *own)
        links = [os.path.join(p.home, name) for name, path in p.links if not p.blocks_read(kernel_path(path))]
        way = _shallowest_first(links, *map(_ancestors, (*opened, *links)))
        yield '(allow file-read-metadata (literal "/dev") (literal "/System/Volumes/Data"))'
        for folder in filter(p.blocks_read, way):  # realpath and getcwd look at each; none can be listed
            yield f"(allow file-read-metadata (literal {self.name(folder)}))"
        for path in _shallowest_first(self.pinned(), own):
            yield f"(deny file-write-unlink (require-all (literal {self.name(path)}) (vnode-type DIRECTORY)))"

    def pinned(self) -> Iterator[str]:
        """Folders whose renaming would carry a path out of its rule, or put a link in a root's place."""
        p = self.permissions
        guarded = [path for path in (*p.protected, *p.hidden) if p.blocks_write(path)]
        folders = {folder for path in (*guarded, *p.writable) for folder in _ancestors(path)}
        return (folder for folder in folders.union(p.writable) if depth(folder, p.writable))

    def network(self, temp: str, proxy_port: int) -> Iterator[str]:
        """The only loopback is the host's, so a port is either closed, or open whoever listens on it."""
        p = self.permissions
        ports: list[int | str] = [*p.network.ports, *p.network.publish]
        if "host-loopback" in p.waived:
            ports = ["*"]
        yield f'(allow network-outbound (remote tcp "localhost:{proxy_port:d}"))'
        yield '(allow network-bind (local ip "localhost:*")) ; finds a free port; listening is `inbound`'
        for port in ports:  # outbound with a `local` filter would open every host
            yield f'(allow network-inbound (local ip "localhost:{port}"))'
            yield f'(allow network-outbound (remote ip "localhost:{port}"))'
        for path in map(kernel_path, p.network.sockets):
            yield f"(allow network-outbound (remote unix-socket (literal {self.name(path)})))"
        # The host listens in the workspace too (git's file monitor does), but never in the private folder.
        for folder in (temp, *(p.writable if "host-sockets" in p.waived else ())):
            yield f"(allow network-bind network-inbound (local unix-socket (subpath {self.name(folder)})))"
            yield f"(allow network-outbound (remote unix-socket (subpath {self.name(folder)})))"
