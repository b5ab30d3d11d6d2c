"""Finds the files that hold a repository's refs, and reads them: loose, packed or in a reftable."""

import os
from collections import deque
from collections.abc import Iterator
from itertools import islice

from sandbox.common import files
from sandbox.git.gitindex import varint

MAX_BYTES = 1 << 25  # of one file; packed-refs reaches it at about 400,000 refs
_MAX_WORKTREES = 100


def ref_files(common: str, limit: int) -> Iterator[str]:
    """Local branches come before tags and remote ones. At most `limit` entries of folders are looked at."""
    yield from (f"{common}/{name}" for name in ("HEAD", "packed-refs", "logs/refs/stash"))
    worktrees = [entry.path for entry in islice(files.listing(f"{common}/worktrees"), _MAX_WORKTREES)]
    yield from (f"{folder}/HEAD" for folder in worktrees)
    folders = deque([f"{common}/refs", *(f"{folder}/reftable" for folder in (common, *worktrees))])
    while folders and limit > 0:
        for entry in islice(files.listing(folders.popleft()), limit):
            limit -= 1
            if not entry.is_dir(follow_symlinks=False):
                yield entry.path
            elif entry.path.startswith(f"{common}/refs/heads"):
                folders.appendleft(entry.path)
            else:
                folders.append(entry.path)


def parse(path: str, data: bytes, id_size: int) -> Iterator[tuple[str, bytes]]:
    """Each id in one of those files, after the ref's name where the file holds several. Skips faults."""
    if data.startswith(b"REFT"):
        try:
            yield from _reftable(data, id_size)
        except (ValueError, IndexError):
            pass  # The refs before the damage still count.
        return
    reflog = path.endswith("/logs/refs/stash")
    for line in data.splitlines():
        first, _, rest = line.partition(b" ")
        value, name = (rest.partition(b" ")[0], b"") if reflog else (first, rest)
        if len(value) == 2 * id_size and not value.strip(b"0123456789abcdef"):
            yield os.fsdecode(name), bytes.fromhex(value.decode())


def _reftable(data: bytes, id_size: int) -> Iterator[tuple[str, bytes]]:
    """The ref blocks, which come first (git's Documentation/technical/reftable)."""
    start, at = 0, 24 if data[4] == 1 else 28  # the first block includes the file's header
    while data[at] == ord("r"):
        end = start + int.from_bytes(data[at + 1 : at + 4])
        records_end = end - 2 - 3 * int.from_bytes(data[end - 2 : end])
        at, name = at + 4, b""
        while at < records_end:
            shared, at = varint(data, at)
            word, at = varint(data, at)
            length, kind = word >> 3, word & 7
            name = (name[:shared] + data[at : at + length])[:4096]
            at = varint(data, at + length)[1]
            if kind == 3:  # a symbolic ref
                length, at = varint(data, at)
                at += length
            elif kind:
                yield os.fsdecode(name), data[at : at + id_size]
                at += kind * id_size
        at = max(at, end)
        start = at = at if data[at] else max(at + 1, start + int.from_bytes(data[5:8]))  # past any padding
