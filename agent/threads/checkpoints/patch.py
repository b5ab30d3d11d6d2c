"""Changes as a patch that `git apply` takes."""

import base64
import difflib
import hashlib
import io
import os
import zlib
from collections.abc import Iterable, Iterator

from agent.threads.checkpoints.checkout import Checkout
from agent.threads.checkpoints.ignores import Ignores, Index
from agent.threads.checkpoints.store import Store
from agent.threads.checkpoints.trees import FILE, LINK, Change, Entry, join, kind_of

CONTEXT = 3
MAX_COMPARED_LINES = 20_000  # difflib is quadratic at worst; past this, the changed span is replaced whole
LENGTHS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"  # of a line of a binary patch


class Unignored:
    """The paths that git would show, by a snapshot's own `.gitignore` files and index."""

    def __init__(self, store: Store, snapshot: bytes, checkout: Checkout) -> None:
        self._store, self._snapshot = store, snapshot
        self._rules = {"": checkout.rules(store, snapshot)}

    def __contains__(self, path: str) -> bool:
        ignores, index = self._rules_in(os.path.dirname(path) or ".")
        return not (ignores and ignores.match(path)) or index.tracks(path)

    def _rules_in(self, folder: str) -> tuple[Ignores | None, Index]:
        if folder not in self._rules:
            ignores, index = self._rules_in("" if folder == "." else os.path.dirname(folder) or ".")
            if entry := self._store.lookup(self._snapshot, join(folder, ".git/index")):
                ignores, index = None, Index(self._store, folder, entry)
            if (
                entry := self._store.lookup(self._snapshot, join(folder, ".gitignore"))
            ) and entry.kind == FILE:
                ignores = Ignores(self._store, folder, entry.digest, ignores)
            self._rules[folder] = ignores, index
        return self._rules[folder]


def render(store: Store, changes: Iterable[Change], lead: str) -> Iterator[bytes]:
    """Paths begin with `lead`: inside a repository, `git apply` takes them from its top."""
    for path, old, new in changes:
        retyped = old and new and kind_of(old) != kind_of(new)
        for one, other in ((old, None), (None, new)) if retyped else ((old, new),):
            yield from _file(store, os.fsencode(lead + path), one, other)


def _file(store: Store, path: bytes, old: Entry | None, new: Entry | None) -> Iterator[bytes]:
    before, after = (store.read(entry.digest) if entry else b"" for entry in (old, new))
    old_mode, new_mode = _mode(old), _mode(new)
    if (before, old_mode) == (after, new_mode):
        return
    source, target = _quote(b"a/" + path), _quote(b"b/" + path)
    yield b"diff --git %s %s\n" % (source, target)
    if not old or not new:
        yield b"%s file mode %s\n" % (b"new" if new else b"deleted", old_mode or new_mode)
    elif old_mode != new_mode:
        yield b"old mode %s\nnew mode %s\n" % (old_mode, new_mode)
    if before == after:
        return
    if b"\0" in before or b"\0" in after:
        yield b"index %s..%s\nGIT binary patch\n" % (_name(old, before), _name(new, after))
        yield from _literal(after)
        yield from _literal(before)
    else:
        yield b"--- %s\n+++ %s\n" % (source if old else b"/dev/null", target if new else b"/dev/null")
        yield from _hunks(io.BytesIO(before).readlines(), io.BytesIO(after).readlines())


def _mode(entry: Entry | None) -> bytes:
    if entry is None:
        return b""
    return b"120000" if entry.kind == LINK else b"100755" if entry.mode & 0o100 else b"100644"


def _name(entry: Entry | None, data: bytes) -> bytes:
    blob = b"blob %d\0%s" % (len(data), data)
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest().encode() if entry else b"0" * 40


def _quote(path: bytes) -> bytes:
    spelled = b"".join(bytes([c]) if 32 <= c < 127 and c not in b'"\\' else b"\\%03o" % c for c in path)
    return path if spelled == path and b" " not in path else b'"%s"' % spelled


def _literal(data: bytes) -> Iterator[bytes]:
    yield b"literal %d\n" % len(data)
    packed = zlib.compress(data)
    for start in range(0, len(packed), len(LENGTHS)):
        line = packed[start : start + len(LENGTHS)]
        yield b"%c%s\n" % (LENGTHS[len(line) - 1], base64.b85encode(line, pad=True))
    yield b"\n"


def _shared(old: Iterable[bytes], new: Iterable[bytes]) -> int:
    count = 0
    for one, other in zip(old, new, strict=False):
        if one != other:
            break
        count += 1
    return count


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    # Only the span between the common ends is compared, so those ends are sure to be the context.
    head = _shared(old, new)
    tail = _shared(reversed(old[head:]), reversed(new[head:]))
    old_end, new_end = len(old) - tail, len(new) - tail
    middle: Iterable[tuple[str, int, int, int, int]] = [("replace", 0, old_end - head, 0, new_end - head)]
    if max(old_end, new_end) - head <= MAX_COMPARED_LINES:
        middle = difflib.SequenceMatcher(None, old[head:old_end], new[head:new_end]).get_opcodes()
    edits = [[head + at for at in span] for tag, *span in middle if tag != "equal"]
    groups = [[edits[0]]]
    for edit in edits[1:]:
        if edit[0] - groups[-1][-1][1] > 2 * CONTEXT:
            groups.append([])
        groups[-1].append(edit)
    for group in groups:
        yield from _hunk(old, new, group)


def _hunk(old: list[bytes], new: list[bytes], edits: list[list[int]]) -> Iterator[bytes]:
    lead, trail = min(CONTEXT, edits[0][0]), min(CONTEXT, len(old) - edits[-1][1])
    at, new_at = edits[0][0] - lead, edits[0][2] - lead
    count, new_count = edits[-1][1] + trail - at, edits[-1][3] + trail - new_at
    yield b"@@ -%d,%d +%d,%d @@\n" % (at + bool(count), count, new_at + bool(new_count), new_count)
    for start, end, new_start, new_end in edits:
        yield from _marked(b" ", old[at:start])
        yield from _marked(b"-", old[start:end])
        yield from _marked(b"+", new[new_start:new_end])
        at = end
    yield from _marked(b" ", old[at : at + trail])


def _marked(mark: bytes, lines: list[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield mark + (line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n")
