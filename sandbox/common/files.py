"""Looks at files that a command may have made or be changing: never blocks, never reads without bound."""

import os
import stat
import time
from collections.abc import Iterator
from itertools import islice

from policies.paths import trail as trail

SMALL = 1 << 20  # bytes; far above any git config, hook or editor setting
CLOCK_SLACK = 20_000_000  # ns by which a ctime may lag: changes within one tick share it
MAX_LISTED = 100_000

Stamp = tuple[int, int, int]


def look(path: str) -> os.stat_result | None:
    """`lstat`, with None for what is not there. A folder that cannot be searched still raises."""
    try:
        return os.lstat(path)
    except PermissionError:
        raise
    except (OSError, ValueError):
        return None


def stamp(status: os.stat_result) -> Stamp:
    """Differs once a file was touched: no process can set a ctime."""
    return status.st_ino, status.st_ctime_ns, status.st_size


def stable_stamp(status: os.stat_result) -> Stamp | None:
    """The stamp, unless it is too fresh for the next change to alter it."""
    slack = CLOCK_SLACK if status.st_ctime_ns % 10**9 else 2 * 10**9  # some filesystems keep whole seconds
    return stamp(status) if time.time_ns() - status.st_ctime_ns > slack else None


def read(path: str, limit: int = SMALL) -> bytes | None:
    """The bytes of a regular file within the limit, else None."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # merely opening a device can act on it
            return None
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
                return None
            return file.read(status.st_size)
    except (OSError, ValueError):
        return None


def listing(folder: str) -> Iterator[os.DirEntry[str]]:
    """A folder's entries, up to MAX_LISTED; none if it cannot be listed."""
    try:
        with os.scandir(folder) as entries:
            yield from islice(entries, MAX_LISTED)
    except (OSError, ValueError):
        return


def lineage(path: str) -> Iterator[str]:
    """The path, then each folder above it but `/`."""
    while len(path) > 1:
        yield path
        path = path.rpartition("/")[0]


def real(path: str) -> str:
    """As `os.path.realpath`, which raises on a link that cannot be read."""
    return trail(path)[-1]
