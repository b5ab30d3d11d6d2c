"""Remembers which guarded paths still have their read-only mount. A change to one of those is the user's."""

import os
from collections.abc import Sequence

from sandbox.workspace import files

MAX_HELD = 64  # descriptors; past that, a change while commands run is judged, whoever made it
_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_NOFOLLOW | os.O_NONBLOCK


class Mounts:
    """A mount vanishes when the host replaces its file. Each file is held open, so that the next one in its
    place cannot get the same inode number."""

    def __init__(self) -> None:
        self._held: dict[str, int] = {}

    def note(self, paths: Sequence[str]) -> None:
        for path in list(self._held):
            self.drop(path)
        for path in sorted(paths, key=len)[:MAX_HELD]:
            try:
                self._held[path] = os.open(path, _FLAGS)
            except OSError:
                pass

    def drop(self, path: str) -> None:
        if path in self._held:
            os.close(self._held.pop(path))

    def holds(self, path: str) -> bool:
        status = files.look(path) if path in self._held else None
        return status is not None and os.path.samestat(status, os.fstat(self._held[path]))
