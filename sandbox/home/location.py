"""Where private homes are kept. One that lasts is in our own home; any other goes with its sandbox."""

import fcntl
import os
from _blake2 import blake2b

from policies.paths import entries
from sandbox.common import folders

_VERSION = "1"  # part of the folder's name, so a home in another format is never opened
_MAX_SLOTS = 1024


def digest(text: str | bytes) -> str:
    return blake2b(os.fsencode(text), digest_size=10).hexdigest()


def make(path: str) -> str:
    """With the folders above it, each for its owner alone."""
    try:
        os.mkdir(path, 0o700)
    except FileNotFoundError:
        make(os.path.dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)
    except FileExistsError:
        pass  # As it usually does.
    return path


def take_slot(agent_home: str, workspace: str, owner: str) -> tuple[str, int]:
    """A lasting folder, and the lock on it. Sandboxes that run at once each take one. Raises OSError."""
    project = _project_folder(agent_home, workspace)
    for number in range(_MAX_SLOTS):
        slot = make(f"{project}/{digest(owner)}-{number}")
        if (lock := _lock(slot)) is not None:
            return slot, lock
    raise OSError(f"{_MAX_SLOTS} sandboxes use {project} already")


def clear(agent_home: str, workspace: str) -> int:
    """Empties a project's private homes. Returns how many were left alone because they are in use."""
    busy = 0
    for slot in entries(_project_folder(agent_home, workspace)):
        if (lock := _lock(slot.path)) is None:
            busy += 1
            continue
        for entry in entries(slot.path):
            folders.remove(entry.path)
        os.close(lock)
    return busy


def _project_folder(agent_home: str, workspace: str) -> str:
    return f"{agent_home}/homes/{_VERSION}-{digest(workspace)}"


def _lock(slot: str) -> int | None:
    fd = os.open(slot, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(fd)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return fd
