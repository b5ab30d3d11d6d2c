"""File access on the caller's behalf, under the same confinement as commands."""

from __future__ import annotations

import errno
import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Change = tuple[str, bytes | None, bytes | None, str | None]
    Undo = list[Callable[[], object]]


def open_regular(path: str, flags: int = os.O_RDONLY) -> int:
    """Never waits on a FIFO, and never hands back a device or a folder."""
    fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
    mode = os.fstat(fd).st_mode
    if not stat.S_ISREG(mode):
        os.close(fd)
        if stat.S_ISDIR(mode):
            raise OSError(errno.EISDIR, "", path)
        raise OSError(errno.EINVAL, "Not a regular file", path)
    return fd


def write_all(changes: list[Change]) -> None:
    """Applies every change or none. Deletions come last, so a moved file always exists somewhere."""
    undo: Undo = []
    path = ""
    try:
        for path, _, expect, _ in changes:
            _check(path, expect)
        for path, data, expect, mode_from in sorted(changes, key=lambda change: change[1] is None):
            if data is not None and expect is not None:
                _replace(path, data, expect, undo)
            elif data is not None:
                _create(path, data, os.stat(mode_from).st_mode if mode_from else None, undo)
            elif expect is not None:
                _delete(path, expect, undo)
    except OSError as error:
        for step in reversed(undo):
            try:
                step()
            except OSError:
                error.strerror = (
                    f"{os.strerror(error.errno or 0)}, and earlier changes could not all be undone"
                )
        error.filename = path
        raise


def _check(path: str, expect: bytes | None) -> None:
    if expect is None:
        if os.path.lexists(path):
            raise OSError(errno.EEXIST, "")
        return
    with open(open_regular(path), "rb") as file:
        if file.read(len(expect) + 1) != expect:
            raise OSError(errno.ESTALE, "The file changed since it was read")


def _overwrite(path: str, data: bytes) -> None:
    # In place, which keeps the mode, the owner and every link. The old blocks stay allocated until
    # the new bytes are down, so there is room to put the old ones back on a full disk.
    with open(open_regular(path, os.O_WRONLY), "wb") as file:
        file.write(data)
        file.truncate()


def _replace(path: str, data: bytes, old: bytes, undo: Undo) -> None:
    os.close(open_regular(path, os.O_WRONLY))  # a refusal leaves nothing to undo
    undo.append(lambda: _overwrite(path, old))
    _overwrite(path, data)


def _create(path: str, data: bytes, mode: int | None, undo: Undo) -> None:
    _make_folder(os.path.dirname(path), undo)
    with open(path, "xb") as file:
        undo.append(lambda: os.unlink(path))
        if mode is not None:
            os.fchmod(file.fileno(), mode & 0o777)
        file.write(data)


def _make_folder(path: str, undo: Undo) -> None:
    if not os.path.lexists(path):
        _make_folder(os.path.dirname(path), undo)
        os.mkdir(path)
        undo.append(lambda: os.rmdir(path))


def _delete(path: str, old: bytes, undo: Undo) -> None:
    mode = os.lstat(path).st_mode
    target = os.readlink(path) if stat.S_ISLNK(mode) else None
    os.unlink(path)
    undo.append(lambda: os.symlink(target, path) if target else _create(path, old, mode, []))
