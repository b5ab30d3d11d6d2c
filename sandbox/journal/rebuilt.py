"""Folders that can be made again. If one was there before, only the names that change in it are recorded."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

NAMES = ("node_modules", "__pycache__")
MARKS = ("CACHEDIR.TAG", "pyvenv.cfg")


class Rebuilt:
    def __init__(self, roots: Collection[str], began: int) -> None:
        """A mark counts only if it is older than `began`, so that a command cannot plant one."""
        self._roots, self._began = roots, began
        self.known: dict[str, str] = {}  # path: the folder that holds it, or "" for none

    def folder_of(self, place: str) -> str:
        known = self.known
        if (found := known.get(place)) is not None:
            return found
        if (found := known.get(folder := place.rpartition("/")[0])) is not None:
            return found
        unknown = []
        while folder and folder not in known and folder not in self._roots:
            unknown.append(folder)
            folder = folder.rpartition("/")[0]
        found = known.setdefault(folder, "")
        for folder in reversed(unknown):
            known[folder] = found = found or (folder if self._is_rebuilt(folder) else "")
        return found

    def _is_rebuilt(self, folder: str) -> bool:
        if not self._began or "/.git/" in f"{folder}/":
            return False
        if folder.rpartition("/")[2] in NAMES:
            return True
        for mark in MARKS:
            try:
                return os.lstat(f"{folder}/{mark}").st_ctime_ns < self._began
            except OSError:
                continue
        return False
