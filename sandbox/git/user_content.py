"""Tells whether a file's content is the user's own: staged, or in a commit, before any command ran.

Commands can rewrite refs, the index and objects. So the first two are noted at the start, and each object
on the way from a ref to a blob is checked against its id.
"""

import os
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

from sandbox.common import files
from sandbox.git import gitindex, refs, repository

if TYPE_CHECKING:
    from sandbox.git.objects import Store

MAX_COMMITS = 20_000  # looked at for one answer, nearest to a ref first; beyond them the answer is no
MAX_NOTED_REFS = 500  # loose ones read at the start; the rest count for as long as no command changes them
MAX_REFS = 20_000  # loose ones read later
_MAX_REMEMBERED = 200_000  # commits, and entries of trees

Changed = Callable[[str], bool]


class UserContent:
    """Make it before any command runs. Several threads may then ask it at once."""

    def __init__(self, git_folder: str) -> None:
        self._common = common = repository.common_folder(git_folder)
        self._id_size = gitindex.id_size(common)
        self._indexes = list(gitindex.parts(git_folder))
        self._refs = list(_contents([f"{git_folder}/HEAD", *refs.ref_files(common, MAX_NOTED_REFS)]))
        self._signs = [f"{git_folder}/{name}" for name in ("logs/HEAD", "FETCH_HEAD")]
        self._signs.append(f"{common}/logs/refs/stash")
        self._stamps = self._look()
        self._later: dict[bytes, None] = {}  # where the user has moved refs since
        self._held: set[tuple[str, bytes, bool]] = set()
        self._commits: dict[bytes, tuple[bytes | None, list[bytes]]] = {}
        self._entries: dict[tuple[bytes, bytes], tuple[int, bytes]] = {}

    def catch_up(self, changed: Changed) -> None:
        """Notes where the user has moved refs, before a command moves them on. Three `lstat`s if nowhere."""
        before, self._stamps = self._stamps, self._look()
        moved = (path for path, old, new in zip(self._signs, before, self._stamps, strict=True) if old != new)
        if not all(map(changed, moved)) and len(self._later) < MAX_COMMITS // 2:
            self._later = self._later | dict.fromkeys(islice(self._users_tips(changed), MAX_COMMITS // 4))

    def _look(self) -> list[files.Stamp | None]:
        try:
            return [(status := files.look(path)) and files.stamp(status) for path in self._signs]
        except PermissionError:
            return [None] * len(self._signs)

    def holds(self, name: str, content: bytes, link: bool, changed: Changed) -> bool:
        """Whether `name`, from the top of the work tree, has this content in the noted index or in history.

        With `link`, the content is a symlink's target. History starts from the noted refs, and from each
        present one that the user moved. `changed` must be true of a file that a command wrote, or brought
        there by moving a folder.
        """
        from sandbox.git import objects

        forms = [content]
        if not link and (unix := content.replace(b"\r\n", b"\n")).replace(b"\n", b"\r\n") == content:
            forms.append(unix)
        blobs = [objects.object_id("blob", form, self._id_size) for form in forms]
        if (key := (name, blobs[0], link)) in self._held:
            return True
        path, kind = os.fsencode(name), stat.S_IFLNK if link else stat.S_IFREG
        wanted = {(kind, blob) for blob in blobs}
        found = not wanted.isdisjoint(self._staged(path, blobs))
        if not found:
            with objects.Store(f"{self._common}/objects", self._id_size) as store:
                found = any(map(store.has, blobs)) and not wanted.isdisjoint(
                    self._versions(store, path, self._tips(changed))
                )
        if found:
            self._held.add(key)
        return found

    def staged_type(self, name: str) -> int | None:
        """The file type that the noted index has there: as in `st_mode`, or `gitindex.SUBMODULE`."""
        return next((kind for kind, _ in self._staged(os.fsencode(name), [b""])), None)

    def _staged(self, path: bytes, blobs: list[bytes]) -> Iterator[tuple[int, bytes]]:
        """The file type and id of `path`, in each index whose bytes hold one of `blobs`."""
        for data in self._indexes:
            try:
                for at, name, _ in (
                    gitindex.entries(data, self._id_size) if any(b in data for b in blobs) else ()
                ):
                    if name == path:
                        yield data[at + 26] >> 4 << 12, data[at + 40 : at + 40 + self._id_size]
            except (ValueError, IndexError):
                continue  # What lies past the damage does not count as staged.

    def _tips(self, changed: Changed) -> Iterator[bytes]:
        for path, data in self._refs:
            yield from (tip for _, tip in islice(refs.parse(path, data, self._id_size), MAX_COMMITS // 4))
        yield from self._users_tips(changed)
        yield from self._later

    def _users_tips(self, changed: Changed) -> Iterator[bytes]:
        noted = dict(self._refs)
        for path, data in _contents(refs.ref_files(self._common, MAX_REFS)):
            # Asked after the reading, so that a command cannot write in between.
            if data != noted.get(path) and files.real(path) == path and not changed(path):
                for name, tip in islice(refs.parse(path, data, self._id_size), MAX_COMMITS // 4):
                    if not name or not changed(f"{self._common}/{name}"):  # the user may pack a command's ref
                        yield tip

    def _versions(self, store: "Store", path: bytes, tips: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        """The file type and id of `path` in each commit, breadth first."""
        if len(self._commits) + len(self._entries) > _MAX_REMEMBERED:
            self._commits, self._entries = {}, {}
        queue = deque(dict.fromkeys(islice(tips, MAX_COMMITS)))
        seen = set(queue)
        while queue and not store.exhausted:
            commit = queue.popleft()
            tree, parents = links = self._commits.get(commit) or store.links(commit)
            if tree:
                self._commits[commit] = links
                if entry := self._look_up(store, tree, path):
                    yield entry
            for parent in parents:
                if parent not in seen and len(seen) < MAX_COMMITS:
                    seen.add(parent)
                    queue.append(parent)

    def _look_up(self, store: "Store", tree: bytes, path: bytes) -> tuple[int, bytes] | None:
        mode, found = stat.S_IFDIR, tree
        for name in path.split(b"/"):
            entry = self._entries.get((found, name)) or store.entry(found, name)
            if entry is None:  # not remembered: the tree may only be missing for now
                return None
            self._entries[found, name] = entry
            mode, found = entry
        return mode & 0o170000, found


def _contents(paths: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    left = refs.MAX_BYTES
    for path in paths:
        if data := files.read(path, left):
            left -= len(data)
            yield path, data
