"""Folders that can be made again. If one was there before, only the names that change in it are recorded."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

INSTALLED = (".package-lock.json", ".modules.yaml", ".yarn-integrity", ".yarn-state.yml")  # npm, pnpm, Yarn
BUILT = ("target", ".tox", ".nox")
VIRTUALENV = {
    *("bin", "etc", "include", "lib", "lib64", "man", "share"),
    *(".gitignore", ".lock", "CACHEDIR.TAG", "pyvenv.cfg"),
}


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
        return bool(self._began) and "/.git/" not in f"{folder}/" and is_rebuilt(folder, self._began)


def is_rebuilt(folder: str, began: int) -> bool:
    """A name or a mark alone is not enough: people write code in a `node_modules` or beside a `pyvenv.cfg`,
    and put a `CACHEDIR.TAG` among data to keep it out of backups.
    """
    name = folder.rpartition("/")[2]
    if name == "__pycache__":
        return True
    if name == "node_modules":
        return any(os.path.lexists(f"{folder}/{mark}") for mark in INSTALLED)
    try:
        if name.endswith("cache") or name in BUILT:
            return os.lstat(f"{folder}/CACHEDIR.TAG").st_ctime_ns < began
        return (
            os.lstat(f"{folder}/pyvenv.cfg").st_ctime_ns < began
            and os.path.lexists(f"{folder}/bin/python")
            and VIRTUALENV.issuperset(os.listdir(folder))
        )
    except OSError:
        return False
