"""`agent exec -o FILE`. The path may lie in the workspace, where the turn could turn it into a link."""

import os
import stat

from policies import PolicyError


class AnswerFile:
    def __init__(self, path: str) -> None:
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
            raise PolicyError(f"-o {path}: {error.strerror}. Name a file in a folder that exists.") from None
        if os.path.isdir(path) or not os.access(folder or ".", os.W_OK):
            raise PolicyError(f"-o {path}: name a file in a folder that you can write.")

    def write(self, text: str) -> str | None:
        """Replaces whatever has the name, never what it points to. Returns what went wrong, if anything."""
        try:
            with open(self._device or self._create(), "w", encoding="utf-8", errors="replace") as file:
                file.write(text)
        except OSError as error:
            return f"Cannot write the answer to {self._path}: {error.strerror}."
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
