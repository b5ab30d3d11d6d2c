"""Asks the kernel whether a file is in use. The broker loads this too."""

import _signal  # type: ignore[import-not-found]
import errno
import fcntl
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

_PASSES = 3  # over the processes, as a descriptor can move to a new number or a new child during one


def is_open(path: str, *, to_write: bool = False) -> bool:
    """Whether any process has that regular file open. The kernel grants a lease only if none has.

    Only Linux can tell, and only to the file's owner.
    """
    if sys.platform != "linux":
        return False
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return False
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return False
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, _signal.SIGURG)  # A broken lease would send SIGIO, which kills.
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK if to_write else fcntl.F_WRLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN
    finally:
        os.close(fd)
    return False


def open_to_write_by(processes: "Callable[[], Iterable[int]]", paths: "Iterable[str]") -> set[str]:
    """Those `paths` that one of these processes can still write. One that cannot be inspected holds none."""
    files = {path: file for path in paths if is_open(path, to_write=True) and (file := _identity(path))}
    missing = set(files.values())
    held = (path for _ in range(_PASSES) for pid in processes() for path in _writable_by(pid))
    while missing and (path := next(held, "")):
        missing -= {_identity(path)}
    return {path for path, file in files.items() if file not in missing}


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None  # It is gone.
    return status.st_dev, status.st_ino


def _writable_by(pid: int) -> "Iterator[str]":
    """A path to each file that the process can write, through a descriptor or a shared mapping."""
    try:
        for fd in os.listdir(f"/proc/{pid}/fd"):
            try:
                if os.lstat(link := f"/proc/{pid}/fd/{fd}").st_mode & stat.S_IWUSR:  # how it was opened
                    yield link
            except OSError:
                continue  # It was closed.
        with open(f"/proc/{pid}/maps", "rb") as maps:
            mappings = [os.fsdecode(line).rstrip("\n").split(maxsplit=5) for line in maps]
    except OSError:
        return  # It has ended.
    for _, rights, _, _, _, *path in mappings:
        if "w" in rights and "s" in rights:
            yield from path
