"""What commands did to a repository's refs, reflogs and index, from the versions of their files."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

from sandbox.git import gitindex
from sandbox.journal.changes import State, Versions
from sandbox.journal.records import LOST, NONE

T = TypeVar("T")
Staged = dict[bytes, list[bytes]]  # name: its entry for each stage, up to the name

PATH = re.compile(
    r"(.*?\.git)(?:(/(?:modules/.+?|worktrees/[^/]+))?/(HEAD|index|packed-refs|(?:logs|refs|objects|reftable)/.+)|(/.*)?)",
    re.S,
)
PACKED, STASH = "packed-refs", "refs/stash"
_PACKED_LINE = re.compile(rb"([0-9a-f]{40,64}) (\S+)|\^[0-9a-f]{40,64}|#.*")
# A name in `packed-refs` becomes a path that undo writes. Git allows no part of a ref's to begin with a dot.
_REF_NAME = re.compile(rb"refs(?:/[^./\0][^/\0]*)+")
_NEEDED_EXTENSIONS = (b"link", b"sdir")  # of a split index, and of a sparse one


class Unreadable(Exception):
    """One of the files was not kept, or is not in a form that can be merged."""


class Edit(NamedTuple, Generic[T]):
    before: T
    after: T
    disturbed: bool = False  # someone else changed it between two commands


class LogEdit(NamedTuple):
    added: list[bytes]
    removed: list[bytes]
    before: list[bytes]


def locate(path: str) -> tuple[str, str] | None:
    """The git folder that holds a path, and the name in it if that is one that git's state is kept under."""
    if ".git" not in path or not (found := PATH.fullmatch(path)):
        return None
    return found[1] + (found[2] or ""), found[3] or ""


def common_of(git: str) -> str:
    return re.sub(r"/worktrees/[^/]+$", "", git)


def read(content: str | None) -> bytes | None:
    if content is None:
        return None
    if content in (NONE, LOST):
        raise Unreadable
    try:
        return State("", content).read()
    except OSError:
        raise Unreadable from None


def packed(data: bytes | None) -> dict[str, bytes]:
    """Each ref, with what a file of its own would hold."""
    refs = {}
    for line in (data or b"").splitlines():
        if not (found := _PACKED_LINE.fullmatch(line)):
            raise Unreadable
        if found[2] and _REF_NAME.fullmatch(found[2]):
            refs[found[2].decode("utf-8", "surrogateescape")] = found[1] + b"\n"
    return refs


def staged(data: bytes | None, id_size: int) -> Staged:
    entries: Staged = {}
    if data is None:
        return entries
    end = 12
    try:
        for at, name, end in gitindex.entries(data, id_size):  # noqa: B007
            flags = at + 40 + id_size
            entries.setdefault(name, []).append(data[at : flags + (4 if data[flags] & 0x40 else 2)])
    except (ValueError, IndexError):
        raise Unreadable from None
    end = gitindex.find_extension(data, end, id_size, _NEEDED_EXTENSIONS)
    if not data.startswith(b"DIRC") or end != len(data) - id_size:
        raise Unreadable
    return entries


def meaning(entries: list[bytes] | None) -> list[bytes]:
    """Mode, object and flags, less the times and size that `git status` renews."""
    return [entry[24:28] + entry[40:] for entry in entries or ()]


class Edits:
    """Of one git folder."""

    def __init__(self, versions: Iterable[Versions], id_size: int) -> None:
        """Each of `versions` goes by names in that folder."""
        self.refs: dict[str, Edit[bytes | None]] = {}
        self.logs: dict[str, list[LogEdit]] = {}
        self._by_user: dict[str, bytes] = {}  # the last value that they gave a ref between two commands
        self.packed_only: set[str] = set()  # the refs whose own files were never touched
        self._loose: set[str] = set()
        self._indexes: list[list[str | None]] = []
        self._id_size = id_size
        for each in versions:
            self._add_refs(each)
            for name, version in each.items():
                if name == "index":
                    self._indexes.append(version)
                elif name.startswith("logs/") and not name.endswith(".lock"):
                    old, new = ((read(content) or b"").splitlines(True) for content in version)
                    self.logs.setdefault(name, []).append(LogEdit(without(new, old), without(old, new), old))
        # From each of those values that undoing would not bring back, to what the commands left.
        self.since_user = {
            name: Edit[bytes | None](value, self.refs[name].after)
            for name, value in self._by_user.items()
            if value != self.refs[name].before and not name.startswith(("refs/remotes/", STASH))
        }
        self.refs = {name: edit for name, edit in self.refs.items() if edit.before != edit.after}

    def index(self) -> dict[bytes, Edit[list[bytes] | None]]:
        edits: dict[bytes, Edit[list[bytes] | None]] = {}
        for version in self._indexes:
            old, new = (staged(read(content), self._id_size) for content in version)
            differing = (name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
            _follow(edits, ((name, old.get(name), new.get(name)) for name in differing), meaning)
        return {name: edit for name, edit in edits.items() if meaning(edit.before) != meaning(edit.after)}

    def _add_refs(self, versions: Versions) -> None:
        loose = {n: v for n, v in versions.items() if is_ref(n)}
        if not loose and PACKED not in versions:
            return
        old, new = (packed(read(content)) for content in versions.get(PACKED, [None, None]))
        changed = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)} - loose.keys()
        self._loose |= loose.keys()
        self.packed_only = (self.packed_only | changed) - self._loose

        def values() -> Iterator[tuple[str, bytes | None, bytes | None]]:
            yield from ((name, old.get(name), new.get(name)) for name in changed)
            for name, (before, after) in loose.items():
                yield (
                    name,
                    old.get(name) if before is None else read(before),
                    new.get(name) if after is None else read(after),
                )

        edits = list(values())
        for name, before, after in edits:
            if before and name in self.refs and before not in (after, self.refs[name].after):
                self._by_user[name] = before
        _follow(self.refs, edits, lambda value: value)


K = TypeVar("K")


def _follow(edits: dict[K, Edit[T]], values: Iterable[tuple[K, T, T]], key: Callable[[T], object]) -> None:
    for name, before, after in values:
        if key(before) == key(after):
            continue
        if (last := edits.get(name)) and key(last.before) != key(last.after):
            edits[name] = Edit(last.before, after, last.disturbed or key(last.after) != key(before))
        else:
            edits[name] = Edit(before, after)


def is_ref(name: str) -> bool:
    return (name == "HEAD" or name.startswith("refs/")) and not name.endswith(".lock")


def without(lines: list[bytes], others: list[bytes]) -> list[bytes]:
    """Reflog lines. Their first field does not count: git rewrites it when a neighbour is dropped."""
    counts = Counter(line.partition(b" ")[2] for line in others)
    left = []
    for line in reversed(lines):
        if counts.get(key := line.partition(b" ")[2]):
            counts[key] -= 1
        else:
            left.append(line)
    return left[::-1]


def by_folder(versions: list[Versions]) -> Mapping[str, list[Versions]]:
    found: dict[str, list[Versions]] = {}
    for each in versions:
        split: dict[str, Versions] = {}
        for path, version in each.items():
            if (place := locate(path)) and place[1]:
                split.setdefault(place[0], {})[place[1]] = version
        for git, part in split.items():
            found.setdefault(git, []).append(part)
    return found
