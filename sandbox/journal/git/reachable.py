"""The objects that a ref needs if it is to come back. A later `git gc` would prune them."""

import heapq
import os
import re
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

from sandbox.common import files
from sandbox.git import refs
from sandbox.git.gitindex import SUBMODULE, id_size
from sandbox.git.objects import Store
from sandbox.journal import records as r
from sandbox.journal.changes import Changes
from sandbox.journal.descriptors import Folders
from sandbox.journal.git.states import Edits, Unreadable, by_folder, common_of
from sandbox.journal.segment import Segment

MAX_REFS = 100_000
_TIME = re.compile(rb"\n(?:committer|tagger) .*> (\d{1,19})")


class Missing(Exception):
    """An object is gone."""


def ids_in(text: bytes | None, size: int) -> list[bytes]:
    """The object ids that a ref's value or a reflog line begins with."""
    words = (text or b"").split(None, 2)[:2]
    return [
        bytes.fromhex(w.decode())
        for w in words
        if re.fullmatch(rb"[0-9a-f]{%d}" % (2 * size), w) and w.strip(b"0")
    ]


class Objects:
    def __init__(self, store: Store, common: str, size: int) -> None:
        self.store, self._common, self._size = store, common, size
        self._tips: list[bytes] | None = None
        self._commits: dict[bytes, tuple[int, bytes | None, list[bytes]] | None] = {}

    def only_for(self, tips: Iterable[bytes]) -> set[bytes]:
        """What `tips` lead to, and the present refs may not. Raises Missing."""
        found: set[bytes] = set()
        for name in self._beyond(list(tips), self._present_tips()):
            found.add(name)
            _, tree, parents = self._commit(name) or (0, None, [])
            if tree:
                bases = [base[1] for parent in parents if (base := self._commit(parent)) and base[1]]
                self._add_tree(tree, bases, found)
        if not all(map(self.store.has, found)):
            raise Missing
        return found

    def is_whole(self, tips: Iterable[bytes]) -> bool:
        try:
            self.only_for(tips)
        except Missing:
            return False
        return True

    def contains(self, tips: list[bytes], commits: list[bytes]) -> bool:
        return not self._beyond(commits, tips)

    def lacks_parents(self, names: Iterable[bytes]) -> bool:
        parents = (parent for name in names for parent in (self._commit(name) or (0, None, []))[2])
        return not all(map(self.store.has, parents))

    def _commit(self, name: bytes) -> tuple[int, bytes | None, list[bytes]] | None:
        """Its time, tree and parents; or a tag's time and target."""
        if name not in self._commits:
            found = self.store.read(name)
            time = _TIME.search(found.data) if found else None
            self._commits[name] = found and (int(time[1]) if time else 0, *self.store.links(name))
        return self._commits[name]

    def _present_tips(self) -> list[bytes]:
        if self._tips is None:
            values: dict[str, bytes] = {}  # A ref's own file comes later, and overrides `packed-refs`.
            for path in refs.ref_files(self._common, MAX_REFS):
                if path == f"{self._common}/logs/refs/stash":
                    continue  # Older entries are not refs, and may be dropped.
                for ref, value in refs.parse(path, files.read(path, refs.MAX_BYTES) or b"", self._size):
                    values[f"{self._common}/{ref}" if ref else path] = value
            self._tips = list(values.values())
        return self._tips

    def _beyond(self, tips: list[bytes], others: list[bytes]) -> list[bytes]:
        """Newest first, as `git rev-list` goes, until all that is left is within reach of `others`."""
        reached = dict.fromkeys(tips, False) | dict.fromkeys(others, True)
        waiting = {name for name in tips if not reached[name]}
        if not waiting:
            return []

        def rank(name: bytes) -> tuple[int, bool, bytes]:
            return -(self._commit(name) or (0,))[0], not reached[name], name

        heapq.heapify(queue := list(map(rank, reached)))
        while waiting:
            waiting.discard(name := heapq.heappop(queue)[2])
            for parent in (self._commit(name) or (0, None, []))[2]:
                if parent not in reached or reached[name] > reached[parent]:
                    reached[parent] = reached[name]
                    (waiting.discard if reached[name] else waiting.add)(parent)
                    heapq.heappush(queue, rank(parent))
        return [name for name, referenced in reached.items() if not referenced]

    def _add_tree(self, tree: bytes, bases: list[bytes], found: set[bytes]) -> None:
        """What it holds that its parents' trees do not."""
        waiting = [(tree, bases)]
        while waiting:
            tree, bases = waiting.pop()
            if tree in bases or tree in found:
                continue
            found.add(tree)
            others = [self.store.entries(base) for base in bases]
            for name, (mode, entry) in self.store.entries(tree).items():
                old = [other[name][1] for other in others if name in other]
                if mode == stat.S_IFDIR:
                    waiting.append((entry, old))
                elif mode != SUBMODULE and entry not in old:
                    found.add(entry)


@contextmanager
def opened(common: str, returning: dict[str, str]) -> Iterator[Objects]:
    """A repository's objects, as they will be once these paths have this kept content again."""
    with ExitStack() as stack:
        folder = f"{common}/objects"
        if returning:
            view = stack.enter_context(
                tempfile.TemporaryDirectory(dir=os.path.dirname(next(iter(returning.values()))))
            )
            for path, content in returning.items():
                os.makedirs(os.path.dirname(link := view + path.removeprefix(folder)), exist_ok=True)
                os.symlink(content, link)
            os.mkdir(f"{view}/info")
            with open(f"{view}/info/alternates", "wb") as file:
                file.write(os.fsencode(folder))
            folder = view
        size = id_size(common)
        yield Objects(stack.enter_context(Store(folder, size)), common, size)


def keep_unreferenced(
    changes: Changes, segment: Segment, hold: Callable[[], AbstractContextManager[object]]
) -> None:
    """Keeps the objects that have lost their last ref."""
    for git, versions in by_folder(changes.git).items():
        size = id_size(common := common_of(git))
        try:
            edits = Edits(versions, size)
        except Unreadable:
            continue  # Undo leaves this repository's refs, and says so.
        values = (edit.before for edit in (*edits.refs.values(), *edits.since_user.values()))
        tips = [name for value in values for name in ids_in(value, size)]
        dropped = (line for _, removed, _ in edits.logs.get("logs/refs/stash", ()) for line in removed)
        tips += [name for line in dropped for name in ids_in(line, size)[-1:]]
        if not tips:
            continue
        touched = {change.path for change in changes.changes if change.before}
        with hold(), opened(common, {}) as objects:
            try:
                names = objects.only_for(tip for tip in tips if objects.store.has(tip))
            except Missing:
                continue  # They are pruned already, which undo reports.
            for name in names if names and is_self_contained(f"{common}/objects") else ():
                path = f"{common}/objects/{name[:1].hex()}/{name[1:].hex()}"
                if path not in touched and (found := objects.store.read(name)):
                    data = zlib.compress(b"%b %d\0%b" % (found.kind.encode(), len(found.data), found.data), 1)
                    segment.append(r.encode(r.OBJECT, 0, path, content=segment.put([data])))


def is_self_contained(objects: str) -> bool:
    """Else a command could have us copy, and then restore, objects of a repository that it cannot read."""
    if os.path.realpath(objects) != objects or os.path.lexists(f"{objects}/info/alternates"):
        return False
    try:
        with closing(Folders()) as folders:
            return not any(stat.S_ISLNK(status.st_mode) for _, status in folders.walk(objects))
    except OSError:
        return False  # A folder that cannot be listed could still hold a link.
