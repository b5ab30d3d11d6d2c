"""Changes as a patch that `git apply` takes."""

import base64
import difflib
import hashlib
import io
import stat
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

CONTEXT = 3
MAX_COMPARED_LINES = 400  # difflib is quadratic or worse; a longer span with no unique line is replaced whole
MAX_ROUNDS = 8  # of looking for unique lines, each within the spans that the last one left
LENGTHS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"  # of a line of a binary patch


class Side(NamedTuple):
    mode: int
    data: bytes


def render(path: bytes, old: Side | None, new: Side | None) -> Iterator[bytes]:
    retyped = old and new and stat.S_IFMT(old.mode) != stat.S_IFMT(new.mode)
    for one, other in ((old, None), (None, new)) if retyped else ((old, new),):
        yield from _file(path, one, other)


def _file(path: bytes, old: Side | None, new: Side | None) -> Iterator[bytes]:
    before, after = (side.data if side else b"" for side in (old, new))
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


def _mode(entry: Side | None) -> bytes:
    if entry is None:
        return b""
    return b"120000" if stat.S_ISLNK(entry.mode) else b"100755" if entry.mode & 0o100 else b"100644"


def _name(entry: Side | None, data: bytes) -> bytes:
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


def _edits(old: list[bytes], new: list[bytes], at: int, new_at: int, rounds: int) -> Iterator[list[int]]:
    """Patience diff: lines that occur once on each side cut a long span into short ones."""
    head = _shared(old, new)
    tail = _shared(reversed(old[head:]), reversed(new[head:]))
    old, new, at, new_at = old[head : len(old) - tail], new[head : len(new) - tail], at + head, new_at + head
    if 1 < min(len(old), len(new)) <= max(len(old), len(new)) <= MAX_COMPARED_LINES:
        for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
            if tag != "equal":
                yield [at + start, at + end, new_at + new_start, new_at + new_end]
    elif rounds and min(len(old), len(new)) > 1 and (anchors := _anchors(old, new)):
        start = new_start = 0
        for end, new_end in (*anchors, (len(old), len(new))):
            if end > start or new_end > new_start:
                yield from _edits(
                    old[start:end], new[new_start:new_end], at + start, new_at + new_start, rounds - 1
                )
            start, new_start = end + 1, new_end + 1
    elif old or new:
        yield [at, at + len(old), new_at, new_at + len(new)]


def _anchors(old: list[bytes], new: list[bytes]) -> list[tuple[int, int]]:
    """The longest run of unique lines that has the same order on both sides."""
    counts, new_counts = Counter(old), Counter(new)
    places = {line: at for at, line in enumerate(new) if new_counts[line] == counts[line] == 1}
    ends: list[int] = []
    before: dict[int, int | None] = {}
    for line in old:
        if (at := places.get(line)) is not None:
            length = bisect_left(ends, at)
            before[at] = ends[length - 1] if length else None
            ends[length : length + 1] = [at]
    old_places, run = {line: at for at, line in enumerate(old)}, []
    last = ends[-1] if ends else None
    while last is not None:
        run.append((old_places[new[last]], last))
        last = before[last]
    return run[::-1]


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    edits = list(_edits(old, new, 0, 0, MAX_ROUNDS))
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
