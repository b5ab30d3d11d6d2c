"""Reads git's index without running git (gitformat-index, versions 2 to 4)."""

import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

from policies.secrets import is_env_file
from sandbox import files

MAX_BYTES = 1 << 29  # about five million entries
_MAX_NAME = 4096


class Index(NamedTuple):
    """The entries that matter to the sandbox, by their path within the work tree."""

    env_files: dict[str, bytes]  # with each one's object id
    gitlinks: list[str]  # `git status` enters these and obeys the repository that it finds


def load(git_folder: str, common: str, folders: Collection[str] = ()) -> Index:
    """Gitlinks are sure to be found only beneath `folders`. What cannot be read counts as untracked."""
    config = files.read(f"{common}/config") or b""
    id_size = 32 if b"objectformat=sha256" in config.lower().translate(None, b' \t"') else 20
    found = Index({}, [])
    try:
        shared = [name for name in os.listdir(git_folder) if name.startswith("sharedindex.")]
        for part in (*shared, "index"):
            data = files.read(f"{git_folder}/{part}", MAX_BYTES) or b""
            for at, name in entries(data, id_size) if _may_matter(data, folders) else ():
                if data[at + 26] >> 4 == 0o16:
                    found.gitlinks.append(os.fsdecode(name))
                elif b".env" in name and is_env_file(os.path.basename(path := os.fsdecode(name))):
                    found.env_files[path] = data[at + 40 : at + 40 + id_size]
    except (OSError, ValueError, IndexError):
        pass
    return found


def holds(object_id: bytes, data: bytes) -> bool:
    """Whether these bytes are that blob, as stored or as checked out with CRLF."""
    import hashlib

    digest = hashlib.sha256 if len(object_id) == 32 else hashlib.sha1
    forms = (data, data.replace(b"\r\n", b"\n"))
    return any(digest(b"blob %d\0%b" % (len(form), form)).digest() == object_id for form in forms)


def _may_matter(data: bytes, folders: Collection[str]) -> bool:
    """A search of the bytes is a hundred times faster than a parse, and most indexes hold nothing of note."""
    if data[7:8] == b"\4" or any(
        b"%b%b" % (name.encode(), end) in data for name in folders for end in (b"/", b"\0")
    ):
        return True  # version 4 does not spell names out
    after_env = data.split(b".env")[1:]
    return any(is_env_file(".env" + os.fsdecode(rest[:_MAX_NAME].partition(b"\0")[0])) for rest in after_env)


def entries(data: bytes, id_size: int) -> Iterator[tuple[int, bytes]]:
    """The offset and name of each entry. Raises ValueError or IndexError where the file is cut short."""
    if not data.startswith(b"DIRC"):
        return
    compressed = data[7] == 4
    at, name, flags = 12, b"", 40 + id_size
    for _ in range(int.from_bytes(data[8:12])):
        start = at + flags + (4 if data[at + flags] & 0x40 else 2)
        if compressed:
            drop = data[start] & 0x7F
            while data[start] & 0x80 and drop < _MAX_NAME:
                start += 1
                drop = (drop + 1) << 7 | data[start] & 0x7F
            end = data.index(0, start + 1)
            name = name[: min(len(name) - drop, _MAX_NAME)] + data[start + 1 : end]
        else:
            end = data.index(0, start)
            name = data[start:end]
        yield at, name
        at = end + 1 if compressed else at + (end - at + 8 & ~7)
