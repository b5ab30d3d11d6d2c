"""A file as lines, edits to them, and the unified diff that shows those edits."""

import io
from collections.abc import Iterator
from typing import NamedTuple

from agent.patch.envelope import PatchError

BOM = "\ufeff"
_CONTEXT = 3
_MOST_ALIGNED = 2000  # lines. difflib is quadratic


class Edit(NamedTuple):
    start: int
    end: int
    lines: list[str]


def decode(data: bytes) -> tuple[str, str]:
    """The byte order mark, if any, and the text. Bytes that are not UTF-8 survive `encode`."""
    text = data.decode(errors="surrogateescape")
    return BOM if text.startswith(BOM) else "", text.removeprefix(BOM)


def encode(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise PatchError(f"{text[error.start]!a} is half of a character. Write it whole.") from None


def split(text: str) -> list[str]:
    return io.StringIO(text, newline="\n").readlines()  # splitlines() would also break at form feeds


def whole(mark: str, data: bytes) -> str:
    """The hunk that adds ("+") or removes ("-") a whole file."""
    lines = split(data.decode(errors="surrogateescape"))
    edit = Edit(0, 0, lines) if mark == "+" else Edit(0, len(lines), [])
    return "".join(hunks(lines[: edit.end], [edit])) if lines else ""


def diff(before: str, after: str) -> str:
    """The hunks that turn one text into another."""
    old, new = split(before), split(after)
    head = _common(old, new)
    tail = _common(old[head:][::-1], new[head:][::-1])
    gone, come = old[head : len(old) - tail], new[head : len(new) - tail]
    if 1 < max(len(gone), len(come)) <= _MOST_ALIGNED:
        from difflib import SequenceMatcher  # most edits are of one line, and need not load it

        blocks = SequenceMatcher(None, gone, come).get_opcodes()
        edits = [Edit(head + a, head + b, come[c:d]) for tag, a, b, c, d in blocks if tag != "equal"]
    elif len(gone) == len(come):
        edits = [Edit(n, n + 1, [new[n]]) for n in range(head, head + len(gone)) if old[n] != new[n]]
    else:
        edits = [Edit(head, head + len(gone), come)]
    return "".join(hunks(old, edits))


def _common(one: list[str], other: list[str]) -> int:
    """How many lines both start with."""
    shorter = min(len(one), len(other))
    return next((n for n in range(shorter) if one[n] != other[n]), shorter)


def hunks(lines: list[str], edits: list[Edit]) -> Iterator[str]:
    groups: list[list[Edit]] = []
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
