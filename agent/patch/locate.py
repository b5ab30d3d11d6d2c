"""Finds a chunk's lines in a file, as strictly as it can."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

_PLAIN = {
    **dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-"),
    **dict.fromkeys(range(0x2018, 0x201C), "'"),
    **dict.fromkeys(range(0x201C, 0x2020), '"'),
    **dict.fromkeys([0xA0, *range(0x2002, 0x200B), 0x202F, 0x205F, 0x3000], " "),
    **dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd"),  # how a model sees bytes that are not UTF-8
    0xFEFF: "",
}
# Strictest first. A looser form is tried only when the one before matches nowhere.
_FORMS: tuple[Callable[[str], str], ...] = (
    lambda line: line.rstrip("\r\n"),
    str.rstrip,
    lambda line: line.translate(_PLAIN).rstrip(),
    lambda line: line.translate(_PLAIN).strip(),
)
_UNINDENTED = len(_FORMS) - 1  # never places a chunk: the depth of its new lines would be a guess
_MOST_CANDIDATES = 2000


class Locator:
    """Indexes a file's lines once per form, so that many chunks cost no more than one pass."""

    def __init__(self, lines: Sequence[str]) -> None:
        self._lines = lines
        self._indexes: dict[int, tuple[list[str], dict[str, list[int]]]] = {}

    def find(self, wanted: Sequence[str], start: int) -> list[int]:
        """The first two places, from `start` on, where `wanted` begins."""
        for level in range(_UNINDENTED):
            if places := list(islice(self._places(wanted, start, level), 2)):
                return places
        return []

    def find_unindented(self, wanted: Sequence[str], start: int) -> int | None:
        return next(self._places(wanted, start, _UNINDENTED), None)

    def find_anchor(self, anchor: str, start: int, *, whole: bool) -> int | None:
        """A whole line, or else the first that begins with its words: `def f` for `def f(x):`."""
        if (place := self.find_unindented([anchor], start)) is not None or whole:
            return place
        lines, prefix = self._index(_UNINDENTED)[0], _FORMS[_UNINDENTED](anchor)
        begins = re.compile(re.escape(prefix) + r"(?!(?<=\w)\w)").match
        return next((n for n in range(start, len(lines)) if begins(lines[n])), None)

    def nearest(self, wanted: Sequence[str]) -> int:
        """Where `wanted` most nearly begins, for an error message."""
        from difflib import get_close_matches  # only a failed edit needs it

        index = self._index(_UNINDENTED)[1]
        keys = [_FORMS[_UNINDENTED](line) for line in wanted]
        votes: Counter[int] = Counter()
        for offset, key in enumerate(keys[:100]):
            places = index.get(key, []) if key else []
            for place in places[:_MOST_CANDIDATES]:
                votes[place - offset] += _MOST_CANDIDATES // len(places)  # a rare line says more
        if votes:
            return max(0, votes.most_common(1)[0][0])
        longest = max(keys, key=len)
        candidates = (line for line in islice(index, _MOST_CANDIDATES * 10) if len(line) < 400)
        close = get_close_matches(longest[:400], candidates, n=1)
        return max(0, index[close[0]][0] - keys.index(longest)) if close else 0

    def _places(self, wanted: Sequence[str], start: int, level: int) -> Iterator[int]:
        lines, index = self._index(level)
        keys = [_FORMS[level](line) for line in wanted]
        offset = min(range(len(keys)), key=lambda n: len(index.get(keys[n], ())))
        rarest = index.get(keys[offset], [])
        for n in range(bisect_left(rarest, start + offset), len(rarest)):
            place = rarest[n] - offset
            if lines[place : place + len(keys)] == keys:
                yield place

    def _index(self, level: int) -> tuple[list[str], dict[str, list[int]]]:
        if level not in self._indexes:
            lines = list(map(_FORMS[level], self._lines))
            index: dict[str, list[int]] = {}
            for number, line in enumerate(lines):
                index.setdefault(line, []).append(number)
            self._indexes[level] = lines, index
        return self._indexes[level]
