"""What one sandbox must tell the next about a workspace. It lies in our home, where no command can forge it.

A record is a list of fields, each ended by NUL: the version, then facts. Facts are only appended, so
sandboxes share it without a lock. A workspace with nothing to remember has no record.
"""

import os
import zlib
from collections.abc import Collection, Iterable

from policies.errors import PolicyError
from sandbox.common import files

VERSION = "1"
_MAX_BYTES = 1 << 26


def place(agent_home: str, folder: str, kind: str) -> str:
    """Two folders may share a file, as each fact holds true wherever it is read."""
    return f"{agent_home}/secrets/{zlib.crc32(os.fsencode(folder)):08x}.{kind}"


def load(path: str) -> list[str]:
    version, *fields = os.fsdecode(files.read(path, _MAX_BYTES) or b"").split("\0")
    if version.isdecimal() and int(version) > int(VERSION):
        raise PolicyError(f"{path} was written by a newer version of agent. Upgrade, or remove that file.")
    return fields[:-1]


def store(path: str, fields: Iterable[str], *, append: bool) -> None:
    """Does nothing if our home is full or read-only."""
    try:
        for folder in (os.path.dirname(os.path.dirname(path)), os.path.dirname(path)):
            os.makedirs(folder, 0o700, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append else os.O_TRUNC)
        with open(os.open(path, flags, 0o600), "ab", buffering=0) as file:
            head = [] if file.tell() else [VERSION]
            file.write(os.fsencode("".join(f"{field}\0" for field in (*head, *fields))))
    except OSError:
        pass  # This sandbox still knows the facts.


class Records:
    """A fact about a file holds in every workspace above it, since workspaces can overlap."""

    def __init__(self, agent_home: str) -> None:
        self._home = agent_home
        self._facts: dict[str, set[str]] = {}

    def facts(self, folder: str) -> set[str]:
        if folder not in self._facts:
            self._facts[folder] = set(load(place(self._home, folder, "facts")))
        return self._facts[folder]

    def has(self, path: str, fact: str) -> bool:
        return any(fact in self.facts(folder) for folder in files.lineage(os.path.dirname(path)))

    def paths(self, workspace: str, kind: str) -> list[str]:
        return [fact.removeprefix(kind) for fact in self.facts(workspace) if fact.startswith(kind)]

    def distrusted_among(self, paths: Collection[str]) -> set[str]:
        folders = {step for folder in set(map(os.path.dirname, paths)) for step in files.lineage(folder)}
        return {path for folder in folders for path in self.paths(folder, "doubted ") if path in paths}

    def add(self, workspace: str, facts: Iterable[str]) -> None:
        if new := [fact for fact in facts if fact not in self.facts(workspace)]:
            self._facts[workspace].update(new)
            store(place(self._home, workspace, "facts"), new, append=True)
