"""Reads git's index without running git (gitformat-index, versions 2 to 4)."""

import os
from collections.abc import Callable, Collection, Iterator

from policies.tables.secret_stores import is_env_file
from sandbox.common import files

MAX_BYTES = 1 << 29  # about five million entries
SUBMODULE = 0o160000  # the file type of a submodule's entry
_MAX_NAME = 4096


def env_files(git_folder: str, common: str) -> list[str]:
    """The tracked `.env` files. What cannot be read counts as untracked."""
    try:
        found = _current(git_folder, id_size(common), _may_hold_env_files)
        paths = (os.fsdecode(name) for _, _, name in found if b".env" in name)
        return [path for path in paths if is_env_file(os.path.basename(path))]
    except (OSError, ValueError, IndexError):
        return []


def find(git_folder: str, common: str, names: Collection[bytes]) -> dict[bytes, bytes]:
    """The object id of each of these paths that is tracked."""

    def may_hold(data: bytes) -> bool:
        return data[7:8] == b"\4" or len(names) > 64 or any(name + b"\0" in data for name in names)

    size = id_size(common)
    try:
        found = _current(git_folder, size, may_hold)
        return {name: data[at + 40 : at + 40 + size] for data, at, name in found if name in names}
    except (OSError, ValueError, IndexError):
        return {}


def _current(
    git_folder: str, id_size: int, worth_parsing: Callable[[bytes], bool]
) -> Iterator[tuple[bytes, int, bytes]]:
    """Each entry's data, offset and name. A split index lists changes to a shared one."""
    data = files.read(f"{git_folder}/index", MAX_BYTES) or b""
    if not any(name.startswith("sharedindex.") for name in os.listdir(git_folder)):
        if worth_parsing(data):
            yield from ((data, at, name) for at, name, _ in entries(data, id_size))
        return
    own = list(entries(data, id_size))
    end = find_extension(data, own[-1][2] if own else 12, id_size, [b"link"])
    changes = iter(own)
    if data[end : end + 4] == b"link":
        link = data[end + 8 : end + 8 + int.from_bytes(data[end + 4 : end + 8])]
        shared = files.read(f"{git_folder}/sharedindex.{link[:id_size].hex()}", MAX_BYTES) or b""
        deleted, rest = _bitmap(link[id_size:], len(shared) // 40)
        replaced, _ = _bitmap(rest, len(shared) // 40)
        for number, (at, name, _) in enumerate(entries(shared, id_size)):
            replacement = next(changes, None) if number in replaced else None
            if number not in deleted:
                yield (data, replacement[0], name) if replacement else (shared, at, name)
    yield from ((data, at, name) for at, name, _ in changes)


def find_extension(data: bytes, at: int, id_size: int, names: Collection[bytes]) -> int:
    """The offset of the first extension from `at` with one of these names, or else the end of the last."""
    while at < len(data) - id_size and data[at : at + 4] not in names:
        at += 8 + int.from_bytes(data[at + 4 : at + 8])
    return at


def varint(data: bytes, at: int) -> tuple[int, int]:
    """A number as indexes, packs and reftables encode it, and its end. Raises ValueError or IndexError."""
    value = -1
    for end in range(at, at + 10):
        value = (value + 1) << 7 | data[end] & 0x7F
        if data[end] < 0x80:
            return value, end + 1
    raise ValueError("a number is too long")


def _bitmap(data: bytes, limit: int) -> tuple[set[int], bytes]:
    """The set bits of an EWAH bitmap (bitmap-format in git's technical notes), and what follows it."""
    end = 8 + 8 * int.from_bytes(data[4:8])
    words = (int.from_bytes(data[at : at + 8]) for at in range(8, min(end, len(data)), 8))
    bits: set[int] = set()
    position = 0
    for marker in words:
        run = 64 * (marker >> 1 & 0xFFFFFFFF)
        if marker & 1:
            bits.update(range(position, min(position + run, limit)))
        position += run
        for _, word in zip(range(marker >> 33), words, strict=False):
            bits.update(position + bit for bit in range(64) if word >> bit & 1)
            position += 64
    return bits, data[end + 4 :]


def id_size(common: str) -> int:
    """The length in bytes of this repository's object ids."""
    config = files.read(f"{common}/config") or b""
    return 32 if b"objectformat=sha256" in config.lower().translate(None, b' \t"') else 20


def parts(git_folder: str) -> Iterator[bytes]:
    """The shared halves of a split index, then the index. Together they stay within MAX_BYTES."""
    index = files.read(f"{git_folder}/index", MAX_BYTES) or b""
    left = MAX_BYTES - len(index)
    for entry in files.listing(git_folder):
        if entry.name.startswith("sharedindex.") and (shared := files.read(entry.path, left)):
            left -= len(shared)
            yield shared
    yield index


def holds(object_id: bytes, data: bytes) -> bool:
    """Whether these bytes are that blob, as stored or as checked out with CRLF."""
    import hashlib

    digest = hashlib.sha256 if len(object_id) == 32 else hashlib.sha1
    forms = (data, data.replace(b"\r\n", b"\n"))
    return any(digest(b"blob %d\0%b" % (len(form), form)).digest() == object_id for form in forms)


def _may_hold_env_files(data: bytes) -> bool:
    """A search of the bytes is a hundred times faster than a parse, and most indexes hold nothing of note."""
    if data[7:8] == b"\4":
        return True  # version 4 does not spell names out
    after_env = data.split(b".env")[1:]
    return any(is_env_file(".env" + os.fsdecode(rest[:_MAX_NAME].partition(b"\0")[0])) for rest in after_env)


def entries(data: bytes, id_size: int) -> Iterator[tuple[int, bytes, int]]:
    """Each entry's offset, name and end. Raises ValueError or IndexError where the file is cut short."""
    if not data.startswith(b"DIRC"):
        return
    compressed = data[7] == 4
    at, name, flags = 12, b"", 40 + id_size
    for _ in range(int.from_bytes(data[8:12])):
        start = at + flags + (4 if data[at + flags] & 0x40 else 2)
        if compressed:
            drop, start = varint(data, start)
            end = data.index(0, start)
            name = name[: min(len(name) - drop, _MAX_NAME)] + data[start:end]
        else:
            end = data.index(0, start)
            name = data[start:end]
        end = end + 1 if compressed else at + (end - at + 8 & ~7)
        yield at, name, end
        at = end
