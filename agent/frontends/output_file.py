"""A file that `agent exec` writes. It may lie in the workspace, where a command could make it a link."""

import os
import stat

from policies import PolicyError


class OutputFile:
    def __init__(self, flag: str, path: str) -> None:
        """Pins the folder, or the device, before the turn starts."""
        self._path = path
        folder, self._name = os.path.split(path)
        self._device: int | None = None
        try:
            if os.path.abspath(path).startswith("/dev/") and not os.path.abspath(path).startswith(
                "/dev/shm/"
            ):
                self._device = os.open(path, os.O_WRONLY | os.O_APPEND)
                return
            self._folder = os.open(folder or ".", os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise PolicyError(
                f"{flag} {path}: {error.strerror}. Name a file in a folder that exists."
            ) from None
        if os.path.isdir(path) or not os.access(folder or ".", os.W_OK):
            raise PolicyError(f"{flag} {path}: name a file in a folder that you can write.")

    def write(self, data: bytes) -> str | None:
        """Replaces whatever has the name, never what it points to. Returns what went wrong, if anything."""
        try:
            with open(self._device or self._create(), "wb") as file:
                file.write(data)
        except OSError as error:
            return f"Cannot write {self._path}: {error.strerror}."
        return None

    def _create(self) -> int:
        mode = 0o666
        try:
            old = os.lstat(self._name, dir_fd=self._folder)
            mode = old.st_mode & mode if stat.S_ISREG(old.st_mode) else mode
            os.unlink(self._name, dir_fd=self._folder)
        except FileNotFoundError:
            pass
        return os.open(self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=self._folder)
