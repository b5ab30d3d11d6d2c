"""What commands have changed, as the brokers tell it. Whatever is not here, the user did."""

import threading

from policies.paths import beneath
from sandbox.common.files import lineage
from sandbox.protection.change_notes import EXCHANGED, MADE, MOVED, REMOVED, WROTE


class Authors:
    """Safe from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._written: set[str] = set()  # since `take_written`
        self._in_git: set[str] = set()  # of all that was ever written, what may lead to a ref
        self._folders: dict[str, bool] = {}  # True: a command made it. False: the user's is or was there
        self._taken_in: set[str] = set()  # the user's folders that commands moved
        self._moved_to: set[str] = set()

    def noted(self, notes: list[str]) -> None:
        with self._lock:
            for note in notes:
                kind, place = note[0], note[1:]
                if kind == WROTE:
                    self._written.add(place)
                    if _may_be_a_ref(place):
                        self._in_git.add(place.casefold())
                elif kind == MOVED:
                    self._moved(*place.split("\0"))
                elif kind == EXCHANGED:  # Either may now hold something of the user's.
                    for path in place.split("\0"):
                        self._moved_to.add(path.casefold())
                        self._users_arrived(path)
                elif not self._made(place):
                    self._folders.setdefault(place, kind == MADE)
                elif kind == REMOVED:
                    self._folders.pop(place, None)

    def take_written(self) -> set[str]:
        """The files that commands have made, written or removed since the last call."""
        with self._lock:
            written, self._written = self._written, set()
        return written

    def made(self, folder: str) -> bool:
        """Whether commands made the folder, or one above it, where the user had none."""
        with self._lock:
            return self._made(folder)

    def changed(self, path: str) -> bool:
        """For a ref's file: whether a command wrote it, or put a folder or link on the way to it."""
        with self._lock:
            return any(step in self._in_git or step in self._moved_to for step in lineage(path.casefold()))

    def _made(self, folder: str) -> bool:
        folders = self._folders
        while folder and folder not in folders:
            folder = folder.rpartition("/")[0]
        return folders.get(folder, False)

    def _moved(self, old: str, new: str) -> None:
        self._moved_to.add(new.casefold())
        inside = [path for path in self._taken_in if beneath(path, old)]
        if self._made(old):
            self._folders.pop(old, None)
            self._folders.setdefault(new, True)
        else:
            self._folders[old] = False
            inside.append(old)
        for path in inside:
            self._users_arrived(new + path[len(old) :])

    def _users_arrived(self, folder: str) -> None:
        """What commands once made under this name says nothing of what lies there now."""
        for path in [path for path, made in self._folders.items() if made and beneath(path, folder)]:
            del self._folders[path]
        self._taken_in.add(folder)
        self._folders[folder] = False


def _may_be_a_ref(place: str) -> bool:
    folded = place.casefold()
    return "/ref" in folded or folded.endswith(("-refs", "head", "/logs", "/.git", "/worktrees"))
