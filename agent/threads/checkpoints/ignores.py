"""What git would say of a path, worked out from stored copies of its files. Git itself is never run."""

import os
from bisect import bisect_left
from functools import cached_property
from typing import TYPE_CHECKING, Any

from agent.threads.checkpoints.store import Store, digest_of
from agent.threads.checkpoints.trees import FILE, Entry
from sandbox.workspace.gitindex import entries

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_STARS = 5  # matching backtracks once a star, and the sandbox can write the patterns


def staged(index: bytes) -> list[tuple[bytes, bytes]] | None:
    """Each path in a git index with its mode, object and stage, less the times that `git status` renews."""
    for width in (20, 32):  # SHA-1, SHA-256: with the right one, each entry's flags hold its name's length
        try:
            found = [
                (name, index[at + 24 : at + 28] + index[at + 40 : at + 42 + width])
                for at, name in entries(index, width)
            ]
        except (ValueError, IndexError):
            continue
        if index[:4] == b"DIRC" and all(
            int.from_bytes(rest[-2:]) & 0xFFF == len(name) for name, rest in found
        ):
            return found
    return None


class Index:
    def __init__(self, store: Store, folder: str, entry: Entry | None) -> None:
        self._store, self._prefix = store, "" if folder == "." else f"{folder}/"
        self._digest = entry.digest if entry and entry.kind == FILE else b""
        self.key = digest_of(os.fsencode(folder) + self._digest)

    @cached_property
    def _paths(self) -> list[bytes]:
        found = staged(self._store.read(self._digest)) if self._digest else None
        return [path for path, _ in found or ()]

    def tracks(self, path: str) -> bool:
        """Whether `path`, or anything beneath it, is tracked."""
        name = os.fsencode(path.removeprefix(self._prefix))
        places = (bisect_left(self._paths, key) for key in (name, name + b"/"))
        return any(
            (found + b"/").startswith(name + b"/") for at in places for found in self._paths[at : at + 1]
        )


class Ignores:
    """One `.gitignore`, and those of the folders above it."""

    def __init__(self, store: Store, folder: str, digest: bytes, outer: "Ignores | None") -> None:
        self._store, self._digest, self._outer = store, digest, outer
        self._prefix = "" if folder == "." else f"{folder}/"
        self.key: bytes = digest_of(os.fsencode(folder) + digest + (outer.key if outer else b""))

    @cached_property
    def _patterns(self) -> "GitIgnoreSpec":
        from pathspec import GitIgnoreSpec

        usable: list[Any] = []
        for line in self._store.read(self._digest).decode("utf-8-sig", "surrogateescape").splitlines():
            try:
                if line.replace("**", "*").count("*") <= MAX_STARS:
                    usable += GitIgnoreSpec.from_lines([line]).patterns
            except ValueError:
                continue  # git skips a malformed pattern too
        return GitIgnoreSpec(usable)

    def match(self, path: str) -> bool:
        """A folder's path ends in a slash."""
        verdict = self._patterns.check_file(path.removeprefix(self._prefix)).include
        return verdict if verdict is not None else bool(self._outer and self._outer.match(path))
