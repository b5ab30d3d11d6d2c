"""Files in our home: private to the user, replaced whole, versioned, and safe with many agents at once."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from policies import PolicyError


def private_dir(path: str) -> str:
    """Makes `path`, and any missing parent, for the user alone."""
    if not os.path.isdir(path):
        private_dir(os.path.dirname(os.path.abspath(path)))
        os.makedirs(path, 0o700, exist_ok=True)
    return path


def write_private(path: str, data: bytes | str) -> None:
    """A reader sees the old content or the new. A link to the file, as dotfile managers make, is kept."""
    path = os.path.realpath(path)
    private_dir(os.path.dirname(path))
    draft = f"{path}.{os.urandom(6).hex()}.tmp"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        if os.path.lexists(draft):
            os.unlink(draft)


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Keeps other threads and processes from changing `path` meanwhile. It ends with the process."""
    private_dir(os.path.dirname(path))
    lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def check_version(found: object, known: int, path: str) -> None:
    if type(found) is not int or found < 1:
        raise PolicyError(f"{path}: version must be a whole number, such as {known}.")
    if found > known:
        raise PolicyError(
            f"{path} is version {found}, and this agent reads up to {known}. Upgrade the agent."
        )


def damaged(path: str) -> PolicyError:
    return PolicyError(f"{path} is damaged. Repair it, or remove it to start afresh.")


def read_json(path: str, version: int = 1) -> dict[str, Any]:
    """The stored object without its version; empty if there is no file."""
    try:
        with open(path, "rb") as file:
            data = file.read()
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise PolicyError(f"Cannot read {path}: {error.strerror}.") from None
    import json

    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        raise damaged(path) from None
    if not isinstance(value, dict):
        raise damaged(path)
    check_version(value.pop("version", None), version, path)
    return value


def write_json(path: str, value: Mapping[str, Any], version: int = 1) -> None:
    import json

    write_private(path, json.dumps({"version": version, **value}, indent=2) + "\n")
