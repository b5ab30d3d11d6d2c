"""What git would say of a path, worked out from stored copies of its files. Git itself is never run."""

import os
from bisect import bisect_left
from functools import cached_property
from typing import TYPE_CHECKING, Any

from agent.threads.checkpoints.store import Store, digest_of
from agent.threads.checkpoints.trees import FILE, Entry
from sandbox.git.gitindex import entries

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


class _Rules:
    def __init__(self, store: Store, folder: str, digest: bytes, lead: str) -> None:
        """They apply from `folder` down. `lead` is the way to the workspace, if they lie above it."""
        self._store, self._digest, self._lead = store, digest, lead
        self._prefix = "" if folder == "." else f"{folder}/"
        self.key: bytes = digest_of(os.fsencode(f"{folder}\0{lead}\0") + digest)

    def _relative(self, path: str) -> str:
        return self._lead + path.removeprefix(self._prefix)


class Index(_Rules):
    def __init__(self, store: Store, folder: str, entry: Entry | None, lead: str = "") -> None:
        super().__init__(store, folder, entry.digest if entry and entry.kind == FILE else b"", lead)
        self._mentions: dict[bytes, bool] = {}

    @cached_property
    def _data(self) -> bytes:
        return self._store.read(self._digest) if self._digest else b""

    @cached_property
    def _paths(self) -> list[bytes]:
        return [path for path, _ in staged(self._data) or ()]

    def tracks(self, path: str) -> bool:
        """Whether `path`, or anything beneath it, is tracked."""
        name = os.fsencode(self._relative(path))
        if (last := os.path.basename(name)) not in self._mentions:
            # Most ignored names occur nowhere in the index, which saves parsing it. Version 4 splits names.
            whole = self._data[7:8] != b"\4"
            self._mentions[last] = not whole or any(last + end in self._data for end in (b"/", b"\0"))
        if not self._mentions[last]:
            return False
        places = [bisect_left(self._paths, key) for key in (name, name + b"/")]
        return any(
            (found + b"/").startswith(name + b"/") for at in places for found in self._paths[at : at + 1]
        )


class Ignores(_Rules):
    """One `.gitignore`, and those of the folders above it."""

    def __init__(
        self, store: Store, folder: str, digest: bytes, outer: "Ignores | None", lead: str = ""
    ) -> None:
        super().__init__(store, folder, digest, lead)
        self._outer = outer
        self.key = digest_of(self.key + (outer.key if outer else b""))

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
        verdict = self._patterns.check_file(self._relative(path)).include
        return verdict if verdict is not None else bool(self._outer and self._outer.match(path))
