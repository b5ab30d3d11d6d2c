"""Moves a planted file into our home, while the command that planted it may still be swapping paths."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW


@contextmanager
def opened(folder: str, root: str) -> Iterator[int]:
    """A descriptor of the folder, reached through no symlink.

    A command can `chmod` a folder beneath `root` to keep us out. Those modes are lifted meanwhile.
    """
    fds = [os.open("/", _FOLDER)]
    modes: list[tuple[int, int]] = []
    try:
        for step in filter(None, [root, *folder[len(root) :].split("/")]):
            status = os.stat(step, dir_fd=fds[-1], follow_symlinks=False)
            shut = stat.S_ISDIR(status.st_mode) and ~status.st_mode & 0o700 and status.st_uid == os.geteuid()
            if shut:
                _unlock(step, stat.S_IMODE(status.st_mode), fds[-1])
            fds.append(os.open(step, _FOLDER, dir_fd=fds[-1]))
            if shut:
                modes.append((fds[-1], stat.S_IMODE(status.st_mode)))
        yield fds[-1]
    finally:
        for fd, mode in modes:
            os.fchmod(fd, mode)
        for fd in fds:
            os.close(fd)


def _unlock(name: str, mode: int, fd: int) -> None:
    try:
        os.chmod(name, mode | 0o700, dir_fd=fd, follow_symlinks=False)
    except (ValueError, RuntimeError):  # Python's words for a link, which would end the watch's thread
        raise NotADirectoryError(name) from None


def take(
    path: str, root: str, agent_home: str, replacement: bytes | str | None = None, mode: int = 0o644
) -> str:
    """Takes `path` away, leaves the replacement (a file's bytes, a link's target), and says where it went."""
    folder, name = os.path.split(path)
    aside = f".quarantined-{os.urandom(6).hex()}"
    with opened(folder, root) as fd:
        # One rename disarms it. That needs no space, and our home may be full or on another filesystem.
        os.rename(name, aside, src_dir_fd=fd, dst_dir_fd=fd)
        try:
            _leave(fd, name, replacement, mode)
        except OSError:
            pass  # the name is in use again, and is judged again
        try:
            store = _new_store(agent_home)
            _move(fd, aside, f"{store}/{name}.quarantined")
        except OSError:
            return f"{folder}/{aside}"
    return f"{store}/{name}.quarantined"


def _leave(fd: int, name: str, replacement: bytes | str | None, mode: int) -> None:
    if isinstance(replacement, str):
        os.symlink(replacement, name, dir_fd=fd)
    elif replacement is not None:
        with open(os.open(name, _NEW, mode, dir_fd=fd), "wb") as file:
            file.write(replacement)


def _new_store(agent_home: str) -> str:
    store = f"{agent_home}/quarantine/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
    for folder in (agent_home, os.path.dirname(store), store):
        os.makedirs(folder, 0o700, exist_ok=True)
    return store


def _move(fd: int, name: str, destination: str) -> None:
    try:
        return os.rename(name, destination, src_dir_fd=fd)
    except OSError:
        status = os.stat(name, dir_fd=fd, follow_symlinks=False)
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(name, dir_fd=fd), destination)
    elif stat.S_ISREG(status.st_mode):
        import shutil

        with (
            open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=fd), "rb") as source,
            open(os.open(destination, _NEW, 0o600), "wb") as copy,
        ):
            shutil.copyfileobj(source, copy)
    else:
        raise OSError("only files and links are copied; anything else stays under its harmless name")
    return os.unlink(name, dir_fd=fd)
