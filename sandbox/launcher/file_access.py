"""File access on the caller's behalf, under the same confinement as commands."""

from __future__ import annotations

import errno
import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from sandbox.ipc.requests import FileChange

ANYTHING: Any = ...  # in place of the expected content, for a lone write: no old content is kept to put back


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


class Transaction:
    """Applies every change or none.

    With `exact`, paths are resolved already and no link is followed. That is for a launcher which may write
    more than the files that were granted, while a command could be swapping a folder for a link.
    """

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._undo: list[Callable[[], object]] = []

    def apply(self, changes: list[FileChange]) -> None:
        path = ""
        try:
            for path, _, expect, _ in changes:
                _check(path, expect)
            # Deletions come last, so that a moved file always exists somewhere.
            for path, data, expect, mode_from in sorted(changes, key=lambda change: change[1] is None):
                if expect is ANYTHING and not os.path.lexists(path):
                    expect = None
                if data is not None and expect is ANYTHING:
                    self._overwrite(path, data)
                elif data is not None and expect is not None:
                    self._replace(path, data, expect)
                elif data is not None:
                    self._create(path, data, os.stat(mode_from).st_mode if mode_from else None)
                elif expect is not None:
                    self._delete(path, expect)
        except OSError as error:
            error.filename = path
            if not self._roll_back():
                error.strerror = f"{os.strerror(error.errno or 0)}, and not every change could be undone"
            raise

    def _roll_back(self) -> bool:
        whole = True
        for step in self._undo[::-1]:
            try:
                step()
            except OSError:
                whole = False
        return whole

    def _at(self, path: str) -> str:
        """The name to act on. Entering the folder pins it, so it can be checked."""
        if not self._exact:
            return path
        folder, name = os.path.split(path)
        os.chdir(folder)
        if os.getcwd() != folder:
            raise OSError(errno.ELOOP, "A folder on the way has become a link")
        return name

    def _open(self, path: str) -> int:
        return open_regular(self._at(path), os.O_WRONLY | (os.O_NOFOLLOW if self._exact else 0))

    def _overwrite(self, path: str, data: bytes) -> None:
        # In place, which keeps the mode, the owner and every link. The old blocks stay allocated until
        # the new bytes are down, so there is room to put the old ones back on a full disk.
        with open(self._open(path), "wb") as file:
            file.write(data)
            file.truncate()

    def _replace(self, path: str, data: bytes, old: bytes) -> None:
        os.close(self._open(path))  # a refusal leaves nothing to undo
        self._undo.append(lambda: self._overwrite(path, old))
        self._overwrite(path, data)

    def _create(self, path: str, data: bytes, mode: int | None) -> None:
        self._make_folder(os.path.dirname(path))
        with open(self._at(path), "xb") as file:
            self._undo.append(lambda: os.unlink(self._at(path)))
            if mode is not None:
                os.fchmod(file.fileno(), mode & 0o777)
            file.write(data)

    def _make_folder(self, path: str) -> None:
        missing = []
        while not os.path.lexists(path) and path != os.path.dirname(path):
            missing.append(path)
            path = os.path.dirname(path)
        for folder in reversed(missing):
            os.mkdir(self._at(folder))
            self._undo.append(lambda folder=folder: os.rmdir(self._at(folder)))  # type: ignore[misc]

    def _delete(self, path: str, old: bytes) -> None:
        mode = os.lstat(path).st_mode
        target = os.readlink(path) if stat.S_ISLNK(mode) else None
        os.unlink(self._at(path))
        self._undo.append(
            lambda: os.symlink(target, self._at(path)) if target else self._create(path, old, mode)
        )


def _check(path: str, expect: bytes | None) -> None:
    if expect is ANYTHING:
        return
    if expect is None:
        if os.path.lexists(path):
            raise OSError(errno.EEXIST, "")
        return
    with open(open_regular(path), "rb") as file:
        if file.read(len(expect) + 1) != expect:
            raise OSError(errno.ESTALE, "The file changed since it was read")
