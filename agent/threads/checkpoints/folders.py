"""Reaches into a tree that the sandbox can write, one descriptor at a time, so no symlink is followed."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

READ_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
READ_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY  # it may have become a FIFO
_PASS_THROUGH = READ_FOLDER | getattr(os, "O_PATH", 0)


@contextmanager
def opened(name: str, flags: int, folder: int | None) -> Iterator[int]:
    descriptor = os.open(name, flags, 0o600, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def parent_of(path: str) -> Iterator[tuple[int, str]]:
    """The folder that holds an absolute, resolved path, and the path's name in it."""
    *names, last = path.split("/")[1:]
    folder = os.open("/", _PASS_THROUGH)
    try:
        for name in names:
            folder, outer = os.open(name, _PASS_THROUGH, dir_fd=folder), folder
            os.close(outer)
        yield folder, last or "."
    finally:
        os.close(folder)


def set_mode(folder: int, name: str, mode: int) -> None:
    try:
        os.chmod(name, mode, dir_fd=folder, follow_symlinks=False)
    except (RuntimeError, ValueError) as error:  # how Python reports that the name is now a symlink
        raise PermissionError(f"the mode of {name} cannot be set") from error


@contextmanager
def unlocked(folder: int, name: str, status: os.stat_result, bits: int) -> Iterator[None]:
    """Lends the owner the permission bits that a `chmod` took away."""
    mode = stat.S_IMODE(status.st_mode)
    locked = mode & bits != bits and status.st_uid == os.geteuid() != 0
    if locked:
        set_mode(folder, name, mode | bits)
    try:
        yield
    finally:
        if locked:
            set_mode(folder, name, mode)
