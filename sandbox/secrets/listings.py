"""Remembers the few notable names in each folder of a large workspace, for the next scan."""

import os

from policies.tables.secret_files import file_kind
from sandbox.common import files
from sandbox.secrets import saved_state

WORTH_SAVING = 500  # folders that had to be read
_RULE = "3"  # raise it when `notable` or `file_kind` changes: a listing made under another rule is of no use


def notable(folder: str) -> tuple[list[str], list[str]]:
    """The names that need a closer look, and the plain files that can only matter by their content."""
    closer: list[str] = []
    plain: list[str] = []
    with os.scandir(folder) as scan:
        for entry in scan:
            name = entry.name
            if name[0] == "." or not entry.is_file(follow_symlinks=False) or name.lower() == "head":
                closer.append(name)
            elif kind := file_kind(name):
                (plain if kind == "other" else closer).append(name)
    return closer, plain


class Listings:
    """A folder's ctime moves when a name in it comes or goes, and no command can set it back."""

    def __init__(self, agent_home: str, root: str) -> None:
        self._place = saved_state.place(agent_home, root, "listings")
        rule, *fields = saved_state.load(self._place) or [""]
        self._old = dict(zip(fields[::2], fields[1::2], strict=False)) if rule == _RULE else {}
        self._new: list[str] = []
        self._read = 0

    def notable(self, folder: str, status: os.stat_result) -> tuple[list[str], list[str]]:
        key = f"{status.st_ino} {status.st_ctime_ns} {folder}"
        if (names := self._old.get(key)) is None:
            names = "//".join(map("/".join, notable(folder)))
            self._read += 1
        if files.stable_stamp(status):
            self._new += key, names
        closer, _, plain = names.partition("//")
        return closer.split("/") if closer else [], plain.split("/") if plain else []

    def save(self) -> None:
        if self._read >= WORTH_SAVING:
            saved_state.store(self._place, (_RULE, *self._new), append=False)
