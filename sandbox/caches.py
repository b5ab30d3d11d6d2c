"""The private layer that takes what commands write to tool caches. It lasts per project, in our home."""

import fcntl
import os
from _blake2 import blake2b
from collections.abc import Collection

from policies.paths import depth
from policies.permissions import Permissions
from policies.toolchains import CACHES

_VERSION = "1"  # part of the folder's name, so a layer in another format is never opened
_MAX_SLOTS = 1024


def _name(path: str) -> str:
    return blake2b(os.fsencode(path), digest_size=10).hexdigest()


def _project_folder(agent_home: str, workspace: str) -> str:
    return os.path.join(agent_home, "caches", f"{_VERSION}-{_name(workspace)}")


def _lock(slot: str) -> int | None:
    fd = os.open(os.path.join(slot, "lock"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd


def _make(path: str) -> str:
    if not os.path.isdir(path):
        _make(os.path.dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)
    return path


class Layers:
    """One sandbox's layer. Overlays must not share one, so sandboxes that run at once each take a slot."""

    def __init__(self, permissions: Permissions) -> None:
        """Raises OSError if our home cannot be written."""
        project = _project_folder(permissions.agent_home, permissions.workspace)
        owner = permissions.cache_layer and f"{_name(permissions.cache_layer)}-"
        for number in range(_MAX_SLOTS):
            self._slot = _make(os.path.join(project, f"{owner}{number}"))
            self._lock = _lock(self._slot)
            if self._lock is not None:
                return
        raise OSError(f"{_MAX_SLOTS} sandboxes use {project} already")

    def overlay(self, cache: str) -> tuple[str, str]:
        """The upper and work folders for an overlay on `cache`."""
        folder = os.path.join(self._slot, _name(cache))
        return _make(os.path.join(folder, "upper")), _make(os.path.join(folder, "work"))

    def folder(self) -> str:
        """A plain folder, for the caches that cannot be overlaid."""
        return _make(os.path.join(self._slot, "plain"))

    def redirect(self, permissions: Permissions) -> tuple[str, dict[str, str]]:
        """The plain folder, and the variables that move every cache there."""
        return self.folder(), variables(permissions, self.folder())

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def variables(permissions: Permissions, folder: str, overlaid: Collection[str] = ()) -> dict[str, str]:
    """Points each tool whose cache commands cannot write at a place in `folder`."""

    def usable(path: str) -> bool:
        path = os.path.realpath(path) if os.access(path, os.F_OK) else path
        in_project = not depth(path, permissions.caches) and permissions.blocks_write(path) is None
        return in_project or depth(path, overlaid) > 0

    moved: dict[str, str] = {}
    for place, variable in CACHES.items():
        if variable is None:
            continue
        names = [name for name in {variable, variable.upper()} if os.environ.get(name)]
        if not names and CACHES.get(os.path.dirname(place)):
            continue  # it follows the one above it
        if not usable(os.environ[names[0]] if names else os.path.join(permissions.home, place)):
            moved |= dict.fromkeys(names or [variable], os.path.join(folder, place.lstrip(".")))
    if not usable(os.path.join(permissions.home, ".m2")):
        moved["MAVEN_OPTS"] = f"{os.environ.get('MAVEN_OPTS', '')} -Dmaven.repo.local={folder}/m2".lstrip()
    if "UV_LINK_MODE" not in os.environ:
        moved["UV_LINK_MODE"] = "copy"  # the cache is on another mount, and uv warns when a link fails
    return moved


def clear(agent_home: str, workspace: str) -> int:
    """Empties a project's private layers. Returns how many were left alone because they are in use."""
    project = _project_folder(agent_home, workspace)
    busy = 0
    for name in os.listdir(project) if os.path.isdir(project) else ():
        slot = os.path.join(project, name)
        if (lock := _lock(slot)) is None:
            busy += 1
            continue
        try:
            for layer in set(os.listdir(slot)) - {"lock"}:
                remove_tree(os.path.join(slot, layer))
        finally:
            os.close(lock)
    return busy


def remove_tree(path: str) -> None:
    """Also folders without permissions, which overlays and Go's module cache leave."""
    import shutil

    for parent, folders, _ in os.walk(path):
        for folder in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(folder):
                os.chmod(folder, 0o700)
    shutil.rmtree(path)
