"""Remembers the few notable names in each folder of a large workspace, for the next survey."""

import os

from sandbox import files
from sandbox.secrets import record

WORTH_SAVING = 500  # folders that had to be read
_UNDOTTED = frozenset({"head"})
_RULE = "dot files, HEAD"  # a listing made under another rule is of no use


def notable(folder: str) -> list[str]:
    """All names but those of plain files that could mean nothing to the survey."""
    with os.scandir(folder) as scan:
        return [
            entry.name
            for entry in scan
            if (name := entry.name)[0] == "."
            or not entry.is_file(follow_symlinks=False)
            or name.lower() in _UNDOTTED
        ]


class Listings:
    """A folder's ctime moves when a name in it comes or goes, and no command can set it back."""

    def __init__(self, agent_home: str, root: str) -> None:
        self._place = record.place(agent_home, root, "listings")
        rule, *fields = record.load(self._place) or [""]
        self._old = dict(zip(fields[::2], fields[1::2], strict=False)) if rule == _RULE else {}
        self._new: list[str] = []
        self._read = 0

    def notable(self, folder: str, status: os.stat_result) -> list[str]:
        key = f"{status.st_ino} {status.st_ctime_ns} {folder}"
        if (names := self._old.get(key)) is None:
            names = "/".join(notable(folder))
            self._read += 1
        if files.settled(status):
            self._new += key, names
        return names.split("/") if names else []

    def save(self) -> None:
        if self._read >= WORTH_SAVING:
            record.store(self._place, (_RULE, *self._new), append=False)
