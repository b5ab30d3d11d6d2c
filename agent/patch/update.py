"""Applies chunks to one file's bytes. Lines that no chunk removes are kept byte for byte."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from agent.patch.diffs import BOM, Edit, decode, encode, hunks, split
from agent.patch.envelope import Chunk, PatchError
from agent.patch.locate import Locator


def update(path: str, data: bytes, chunks: Sequence[Chunk]) -> tuple[bytes, str]:
    """The new bytes, and the hunks of a unified diff."""
    bom, text = decode(data)
    lines = split(text)
    unterminated = bool(lines) and not lines[-1].endswith("\n")
    edits = [
        edit for start, chunk in _place(path, lines, chunks) for edit in _edits(path, lines, start, chunk)
    ]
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
    return encode(bom + "".join(result)), "".join(hunks(lines, edits))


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
        whole = not _old(chunk)  # then the anchor alone says where the lines go
        anchors = _seek(locator, chunk.anchors, cursor, passed, whole)
        if anchors is None:
            raise PatchError(
                f"{path}: no line {' / '.join(chunk.anchors)[:200]!r} after line {cursor}. The text after "
                "'@@' must be a line of the file, and chunks must be in the file's order."
            )
        passed.update(chunk.anchors)
        chunk, places = _match(locator, len(lines), chunk, cursor, anchors)
        if not places:
            raise mismatch(path, lines, _old(chunk))
        if anchors:  # the first match after them counts, unless they fit a later place too
            again = _seek(locator, chunk.anchors, anchors[0] + 1, set(), True)
            later = _match(locator, len(lines), chunk, cursor, again)[1] if again else []
            places[1:] = [place for place in later[:1] if place != places[0]]
        placed.append((places[0], chunk))
        rivals.append(places[1] if len(places) > 1 else None)
        cursor = places[0] + len(_old(chunk))
    # A second match is a rival only if the chunks after it would still fit.
    limits = [start for start, _ in placed[1:]] + [len(lines)]
    for (start, chunk), rival, limit in zip(placed, rivals, limits, strict=False):
        if rival is not None and rival + len(_old(chunk)) <= limit:
            raise PatchError(
                f"{path}: the chunk that starts with {chunk.lines[0][1][:200]!r} matches at line {start + 1} "
                f"and at line {rival + 1}. Add context lines, or '@@ ' and a line that comes before it."
            )
    return placed


def _seek(
    locator: Locator, anchors: list[str], start: int, passed: set[str], whole: bool
) -> list[int] | None:
    """The line of each anchor, or None if one is missing."""
    found: list[int] = []
    for anchor in anchors:
        place = locator.find_anchor(anchor, found[-1] + 1 if found else start, whole=whole)
        if place is not None:
            found.append(place)
        elif anchor not in passed:  # two chunks in one function may both name it
            return None
    return found


def _match(
    locator: Locator, length: int, chunk: Chunk, cursor: int, anchors: list[int]
) -> tuple[Chunk, list[int]]:
    start = anchors[-1] if anchors else cursor
    old = _old(chunk)
    if not old:
        return chunk, [length] if chunk.at_end or not length else [start + 1] if anchors else []
    places = locator.find(old, max(start, length - len(old)) if chunk.at_end else start)
    if places or chunk.lines[-1] != (" ", ""):
        return chunk, places
    # Blank lines at a chunk's end are often only space before the next one.
    kept = list(chunk.lines)
    while kept and kept[-1] == (" ", ""):
        kept.pop()
    return _match(locator, length, chunk._replace(lines=kept), cursor, anchors)


def mismatch(path: str, lines: list[str], old: list[str]) -> PatchError:
    """Says why `old` was not found, and shows what the file has in its place."""
    if not old:
        return PatchError(
            f"{path}: a chunk has only '+' lines, so its place is unknown. Add context lines, or end it "
            "with '*** End of File' to append."
        )
    locator, why = Locator(lines), ""
    start = locator.nearest(old)
    shown = range(max(0, start - 2), min(len(lines), start + min(len(old), 30) + 2))
    if locator.find(old, 0):
        why = " Copy them character for character, and keep chunks in the file's order."
    elif locator.find_unindented(old, 0) is not None:
        why = " The file indents them differently. Copy its tabs and spaces, in new lines too."
    return PatchError(
        f"{path}: these lines were not found.{why}\n"
        + "".join(f"  {line[:200]}\n" for line in old[:30])
        + ("The nearest lines of the file:\n" if lines else "The file is empty.")
        + "".join(f"{n + 1}: {lines[n].rstrip()[:200]}\n" for n in shown)
    )


def _edits(path: str, lines: list[str], position: int, chunk: Chunk) -> Iterator[Edit]:
    for is_context, group in groupby(chunk.lines, key=lambda line: line[0] == " "):
        run = list(group)
        end = position + sum(mark != "+" for mark, _ in run)
        if not is_context:
            ending = _ending(lines, position)
            added = [text + ending for mark, text in run if mark == "+"]
            removed = [text for mark, text in run if mark == "-"]
            for number, quoted in enumerate(removed if added else (), position):
                # What the model misread in the old line, it would get wrong in the new one.
                if lines[number].rstrip() != quoted.removeprefix(BOM).rstrip():
                    raise PatchError(
                        f"{path}: line {number + 1} is {lines[number][:200]!a}, with characters that the "
                        "patch lacks. Copy them exactly, or change the line with a command."
                    )
            yield Edit(position, end, added)
        position = end
