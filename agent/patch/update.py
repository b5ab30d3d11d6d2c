"""Applies chunks to one file's bytes. Lines that no chunk removes are kept byte for byte."""

import io
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from agent.patch.envelope import Chunk, PatchError
from agent.patch.locate import Locator

_BOM = "\ufeff"
_CONTEXT = 3


class _Edit(NamedTuple):
    start: int
    end: int
    lines: list[str]


def update(path: str, data: bytes, chunks: Sequence[Chunk]) -> tuple[bytes, str]:
    """The new bytes, and the hunks of a unified diff."""
    text = data.decode(errors="surrogateescape")
    bom = _BOM if text.startswith(_BOM) else ""
    lines = _split(text.removeprefix(bom))
    unterminated = bool(lines) and not lines[-1].endswith("\n")
    edits = [edit for start, chunk in _place(path, lines, chunks) for edit in _edits(lines, start, chunk)]
    result: list[str] = []
    position = 0
    for edit in edits:
        result += lines[position : edit.start]
        if edit.lines and result and not result[-1].endswith("\n"):
            result[-1] += _ending(lines, edit.start)
        result += edit.lines
        position = edit.end
    result += lines[position:]
    if unterminated and position == len(lines) and edits[-1].lines:
        result[-1] = result[-1].removesuffix("\n").removesuffix("\r")
    if bom and edits and edits[0].start == 0 and edits[0].lines:
        result[0] = result[0].removeprefix(bom)  # the model copied it along with the first line
    return encode(bom + "".join(result)), "".join(_hunks(lines, edits))


def whole(mark: str, data: bytes) -> str:
    """The hunk that adds ("+") or removes ("-") a whole file."""
    lines = _split(data.decode(errors="surrogateescape"))
    edit = _Edit(0, 0, lines) if mark == "+" else _Edit(0, len(lines), [])
    return "".join(_hunks(lines[: edit.end], [edit])) if lines else ""


def encode(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise PatchError(f"{text[error.start]!a} is half of a character. Write it whole.") from None


def _split(text: str) -> list[str]:
    return io.StringIO(text, newline="\n").readlines()  # splitlines() would also break at form feeds


def _ending(lines: list[str], position: int) -> str:
    """New lines end as their neighbour does."""
    for line in reversed(lines[max(0, position - 2) : position + 1]):
        if line.endswith("\n"):
            return "\r\n" if line.endswith("\r\n") else "\n"
    return "\n"


def _old(chunk: Chunk) -> list[str]:
    return [text for mark, text in chunk.lines if mark != "+"]


def _place(path: str, lines: list[str], chunks: Sequence[Chunk]) -> list[tuple[int, Chunk]]:
    locator = Locator(lines)
    placed: list[tuple[int, Chunk]] = []
    rivals: list[int | None] = []
    passed: set[str] = set()
    cursor = 0
    for chunk in chunks:
        anchor = _seek(path, locator, chunk.anchors, cursor, passed)
        chunk, places = _match(locator, len(lines), chunk, cursor, anchor)
        if not places:
            raise _mismatch(path, lines, locator, chunk)
        placed.append((places[0], chunk))
        rivals.append(places[1] if len(places) > 1 and anchor is None else None)
        cursor = places[0] + len(_old(chunk))
    # A second match is a rival only if the chunks after it would still fit.
    limits = [start for start, _ in placed[1:]] + [len(lines)]
    for (start, chunk), rival, limit in zip(placed, rivals, limits, strict=False):
        if rival is not None and rival + len(_old(chunk)) <= limit:
            raise PatchError(
                f"{path}: the chunk that starts with {_old(chunk)[0][:200]!r} matches at line {start + 1} "
                f"and at line {rival + 1}. Add context lines, or '@@ ' and a line that comes before it."
            )
    return placed


def _seek(path: str, locator: Locator, anchors: list[str], cursor: int, passed: set[str]) -> int | None:
    found = None
    for anchor in anchors:
        place = locator.find_anchor(anchor, cursor if found is None else found + 1)
        if place is not None:
            found = place
        elif anchor not in passed:  # two chunks in one function may both name it
            raise PatchError(
                f"{path}: no line {anchor[:200]!r} after line {cursor}. The text after '@@' must be a "
                "line of the file, and chunks must be in the file's order."
            )
        passed.add(anchor)
    return found


def _match(
    locator: Locator, length: int, chunk: Chunk, cursor: int, anchor: int | None
) -> tuple[Chunk, list[int]]:
    start = cursor if anchor is None else anchor
    old = _old(chunk)
    if not old:
        return chunk, [length if anchor is None or chunk.at_end else anchor + 1]
    places = locator.find(old, max(start, length - len(old)) if chunk.at_end else start)
    if places or chunk.lines[-1] != (" ", ""):
        return chunk, places
    # Blank lines at a chunk's end are often only space before the next one.
    kept = list(chunk.lines)
    while kept and kept[-1] == (" ", ""):
        kept.pop()
    return _match(locator, length, chunk._replace(lines=kept), cursor, anchor)


def _mismatch(path: str, lines: list[str], locator: Locator, chunk: Chunk) -> PatchError:
    old = _old(chunk)
    start = locator.nearest(old)
    shown = range(max(0, start - 2), min(len(lines), start + min(len(old), 30) + 2))
    order = " They are in the file, but not there: keep chunks in the file's order." * bool(
        locator.find(old, 0)
    )
    return PatchError(
        f"{path}: these lines were not found.{order}\n"
        + "".join(f"  {line[:200]}\n" for line in old[:30])
        + ("The nearest lines of the file:\n" if lines else "The file is empty.")
        + "".join(f"{n + 1}: {lines[n].rstrip()[:200]}\n" for n in shown)
    )


def _edits(lines: list[str], position: int, chunk: Chunk) -> Iterator[_Edit]:
    for is_context, group in groupby(chunk.lines, key=lambda line: line[0] == " "):
        run = list(group)
        end = position + sum(mark != "+" for mark, _ in run)
        if not is_context:
            ending = _ending(lines, position)
            yield _Edit(position, end, [text + ending for mark, text in run if mark == "+"])
        position = end


def _hunks(lines: list[str], edits: list[_Edit]) -> Iterator[str]:
    groups: list[list[_Edit]] = []
    for edit in edits:
        if not groups or edit.start - groups[-1][-1].end > 2 * _CONTEXT:
            groups.append([])
        groups[-1].append(edit)
    shift = 0
    for group in groups:
        first = position = max(0, group[0].start - _CONTEXT)
        last = min(len(lines), group[-1].end + _CONTEXT)
        growth = sum(len(edit.lines) - (edit.end - edit.start) for edit in group)
        yield f"@@ -{_span(first, last - first)} +{_span(first + shift, last - first + growth)} @@\n"
        shift += growth
        for edit in group:
            yield from _marked(" ", lines[position : edit.start])
            yield from _marked("-", lines[edit.start : edit.end])
            yield from _marked("+", edit.lines)
            position = edit.end
        yield from _marked(" ", lines[position:last])


def _span(start: int, count: int) -> str:
    return f"{start + bool(count)},{count}"


def _marked(mark: str, lines: list[str]) -> Iterator[str]:
    return (mark + line.removesuffix("\n").removesuffix("\r") + "\n" for line in lines)
