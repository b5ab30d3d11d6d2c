"""The diagnostic log: timed lines in the file that `AGENT_LOG` names. With that unset, it does nothing."""

import os
import stat
import sys
import time
from _thread import RLock

_PATH = os.environ.get("AGENT_LOG", "")
# In an address, the user name and password, and the query.
_ADDRESS_SECRETS = r"(?<=://)[^/\s]*(?=@)|(?<=[\w/]\?)[^\s'\"=]+=[^\s'\"]*"

_lock = RLock()
_secrets: set[str] = set()
_fd: int | None = None  # -1 if it could not be opened


def log(message: str, *, error: BaseException | None = None) -> None:
    """Appends one entry. Never raises, and is safe from any thread."""
    if not _PATH:
        return
    try:
        with _lock:
            if (fd := _descriptor()) >= 0:
                os.write(fd, _entry(message, error).encode())
    except (OSError, ImportError):
        pass  # a full disk must not stop the work


def conceal(secret: str) -> None:
    """From now on, `secret` is blanked in every entry."""
    if _PATH and secret:
        with _lock:
            _secrets.add(secret)


def _entry(message: str, error: BaseException | None) -> str:
    import threading
    import traceback

    now = time.time()
    when = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now)) + f".{int(now % 1 * 1000):03}Z"
    lines = [f"{when} {os.getpid()} [{threading.current_thread().name}] {_redact(message)}"]
    if error:  # indented, so that no line of it can pass for an entry
        lines += [f"    {line}" for line in _redact("".join(traceback.format_exception(error))).splitlines()]
    return "".join(f"{_escape(line)}\n" for line in lines)


def _redact(text: str) -> str:
    import re

    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "[redacted]")
    return re.sub(_ADDRESS_SECRETS, "[redacted]", text)


def _escape(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _descriptor() -> int:
    """Opened once, so that swapping the file later redirects nothing."""
    global _fd
    if _fd is None:
        try:
            _fd = _open(os.path.abspath(_PATH))
        except OSError as error:
            _fd = -1
            fix = "Name a regular file of your own, in a folder that exists, by a path with no link in it."
            print(
                _escape(f"AGENT_LOG: nothing is logged to {_PATH}: {error.strerror}. {fix}"), file=sys.stderr
            )
    return _fd


def _open(path: str) -> int:
    """An earlier command may have put a link or a pipe on the path, so none is accepted.

    Only a link directly in `/` is followed, such as `/tmp` on macOS. No command can make one there.
    """
    *folders, name = path.lstrip("/").split("/")
    search = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY
    parent = os.open("/" + "".join(folders[:1]), search)
    try:
        for folder in folders[1:]:
            above, parent = parent, os.open(folder, search | os.O_NOFOLLOW, dir_fd=parent)
            os.close(above)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        fd = os.open(name, flags, 0o600, dir_fd=parent)
    finally:
        os.close(parent)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1 or status.st_uid != os.geteuid():
            raise OSError(0, "It is a special file, a hard link or another user's")
        os.fchmod(fd, 0o600)
    except OSError:
        os.close(fd)
        raise
    return fd
