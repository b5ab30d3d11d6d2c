"""Which of the host's files a container sees, and how. All else in it is the image's."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from policies.paths import beneath, depth, outermost, unique
from policies.permissions import Permissions
from policies.tables.home import CACHES
from policies.tables.toolchains import SYSTEM
from sandbox.backends import mount_layout, narrowing
from sandbox.backends.docker.mountinfo import mount_points
from sandbox.backends.linux.rootfs import write_stand_in
from sandbox.git.repository import outer_git_folder, top_of
from sandbox.home.dotfiles import Settings
from sandbox.home.private_home import with_settings
from sandbox.ipc.requests import MountKind
from sandbox.values import SandboxError

_SKILLS = ".agents/skills"  # the user's own, which the model reads with a command


class Bind(NamedTuple):
    source: str
    target: str
    writable: bool


class Plan(NamedTuple):
    kinds: dict[str, MountKind]  # a folder comes before what it holds
    snapshot: mount_layout.Snapshot


def narrow(permissions: Permissions) -> Permissions:
    """What commands can really read: the shared folders, and the image's system."""
    p = narrowing.hiding_link_targets(with_settings(permissions, real_home_shows=False))
    shared, environment = (*_named(p), *_conveniences(p)), p.environment
    # JAVA_HOME, SSL_CERT_FILE and the like would lead the image's programs to files that are not there.
    astray = [
        name
        for name, value in os.environ.items()
        if os.path.isabs(value) and os.path.exists(value) and not depth(value, (*shared, os.devnull))
    ]
    excluded = (*environment.exclude, "LC_*", *(name for name in astray if name not in environment.keep))
    return narrowing.without_overlays(p)._replace(
        readable=unique((*SYSTEM, *shared)), environment=environment._replace(exclude=unique(excluded))
    )


def _named(permissions: Permissions) -> tuple[str, ...]:
    return (permissions.workspace, *permissions.writable, *permissions.revealed)


def _conveniences(permissions: Permissions) -> list[str]:
    """What ordinary work reads outside the workspace, as far as the policy lets it."""
    p = permissions
    wanted = [
        *(path for name, path in p.links if name in CACHES),
        os.path.join(p.home, _SKILLS),
        *(path for path in Settings(p).named if not depth(path, SYSTEM)),
    ]
    # With only part of its work tree in sight, git would take the rest as deleted.
    if (checkout := top_of(p.workspace)) and not beneath(p.home, checkout):
        wanted += filter(None, (checkout, outer_git_folder(p.workspace, p.home)))
    # Older engines cannot make a mount inside a shared folder read-only.
    points = mount_points()
    plain = (path for path in wanted if not any(point.startswith(f"{path}/") for point in points))
    return [path for path in plain if not p.blocks_read(path)]


def make_plan(permissions: Permissions) -> Plan:
    """`permissions` has been through `narrow`."""
    shared = [*_named(permissions), *(path for path in permissions.readable or () if path not in SYSTEM)]
    roots = outermost(shared)
    if "/" in roots:
        raise SandboxError("a container cannot share the whole of /. Name the folders that commands need")
    inside = (p for p in (*roots, *mount_layout.boundaries(permissions)) if depth(p, roots))
    snapshot = mount_layout.Snapshot((*inside, *dict(permissions.stand_ins)))
    for path in dict(permissions.stand_ins).keys() - snapshot.existing.keys():
        if not depth(path, [hidden for hidden in permissions.hidden if hidden != path]):
            raise SandboxError(f"{path} moved or was locked just as it was to be masked. Try again")
    kinds: dict[str, MountKind] = {}
    # Only what exists: the engine would create a missing mount point, and leave it in the workspace.
    for path in mount_layout.in_order(snapshot.existing):
        kind, outer = mount_layout.access(permissions, path), kinds.get(mount_layout.enclosing(path, kinds))
        # A mount would follow a link. What a guarded link leads to has an entry of its own.
        if kind != outer and os.path.realpath(path) == path and (outer or kind != "hide"):
            kinds[path] = kind
    pins = mount_layout.Snapshot(pin for pins in mount_layout.pins(kinds).values() for pin in pins).existing
    snapshot.existing |= pins
    kinds |= dict.fromkeys(pins, "write")
    return Plan({path: kinds[path] for path in mount_layout.in_order(kinds)}, snapshot)


def binds(kinds: Mapping[str, str], masks: str, contents: Mapping[str, bytes]) -> list[Bind]:
    """Makes in the new folder `masks` each stand-in, and for each closed path what no command can open."""
    os.mkdir(masks, 0o700)
    found: list[Bind] = []
    stand_ins: dict[str, str] = {}
    for path, kind in kinds.items():
        outer = mount_layout.enclosing(path, kinds)
        if outer in stand_ins:  # a revealed path inside a hidden folder needs a mount point there
            _make_like(path, stand_ins[outer] + path[len(outer) :])
        if kind == "hide":
            stand_ins[path] = _make_like(path, f"{masks}/{len(stand_ins)}")
        source = stand_ins.get(path, path)
        if kind == "stand-in":
            write_stand_in(source := f"{masks}/stand-in-{len(found)}", contents[path])
        found.append(Bind(source, path, kind == "write"))
    for stand_in in stand_ins.values():
        for folder, _, _ in list(os.walk(stand_in)):
            os.chmod(folder, 0o111)
    return found


def _make_like(model: str, path: str) -> str:
    if os.path.isdir(model):
        os.makedirs(path, exist_ok=True)
    else:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0))
    return path


def accounts(uid: int, gid: int, home: str, folder: str) -> list[Bind]:
    """An image does not know the user, and git, ssh and Python's getpass fail for a number with no name."""
    name = "user" if uid else "root"
    home = home if home.isprintable() and ":" not in home else "/"
    lines = {"passwd": f"{name}:x:{uid}:{gid}::{home}:/bin/bash\n", "group": f"{name}:x:{gid}:\n"}
    for file_name, line in lines.items():
        with open(f"{folder}/{file_name}", "wb") as file:
            file.write(os.fsencode(line))
    return [Bind(f"{folder}/{file_name}", f"/etc/{file_name}", False) for file_name in lines]
