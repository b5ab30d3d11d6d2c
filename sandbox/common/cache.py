"""Keeps what pyseccomp and landlock work out, because importing either takes longer than a whole start."""

import os
import zlib
from collections.abc import Callable

_known: dict[bytes, bytes] = {}


def cached(source: object, agent_home: str, compile: Callable[[], bytes]) -> bytes:
    """A cache file starts with its format's version and with all that it was compiled from."""
    key = f"1 {os.uname().machine} {source!r}\n".encode()
    if key not in _known:
        path = os.path.join(agent_home, "compiled", f"{zlib.crc32(key):08x}")
        _known[key] = _read(path, key) or _store(path, key, compile())
    return _known[key]


def _sealed(key: bytes, result: bytes) -> bytes:
    return key + result + zlib.crc32(result).to_bytes(4, "big")


def _read(path: str, key: bytes) -> bytes | None:
    try:
        with open(path, "rb") as file:
            ours = os.fstat(file.fileno()).st_uid == os.geteuid()
            data = file.read()
    except OSError:
        return None
    result = data[len(key) : -4]
    return result if ours and data == _sealed(key, result) else None


def _store(path: str, key: bytes, result: bytes) -> bytes:
    """A torn or half-written file fails its checksum, and is only compiled again."""
    try:
        for folder in (os.path.dirname(os.path.dirname(path)), os.path.dirname(path)):
            os.makedirs(folder, 0o700, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "wb") as file:
            file.write(_sealed(key, result))
    except OSError:
        pass  # a read-only home costs time, nothing else
    return result
