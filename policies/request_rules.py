"""Rules such as `GET /repos/acme/**`, which hold requests to some methods and paths. Pure.

A rule must judge the path that the server will read. So a path on which servers disagree matches no pattern.
"""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import unquote

from policies.errors import PolicyError

# What one server or another decodes again, cuts the path at, or takes for a slash.
_AMBIGUOUS = re.compile(r"[%;?#\\\x00-\x1f\x7f\ufffd]")
_EVERY_PATH = "/**"


def parse(rule: str) -> str:
    """The normal form of `METHOD /PATH`."""
    method, _, pattern = " ".join(rule.split()).partition(" ")
    if not re.fullmatch(r"[A-Za-z]+|\*", method) or " " in pattern or not _readings(pattern):
        raise PolicyError(
            f"{rule[:200]!r} is not a rule. Write a method or *, and a path with no query: GET /repos/acme/**"
        )
    return f"{method.upper()} {pattern}"


def allows(rules: Sequence[str], method: str, path: str) -> bool:
    """`path` is as sent, without its query. GET covers HEAD."""
    methods = ("*", method, "GET" if method == "HEAD" else method)
    patterns = [pattern for allowed, pattern in map(str.split, rules) if allowed in methods]
    if _EVERY_PATH in patterns:
        return True
    readings = _readings(path)
    return bool(readings) and all(
        any(_matches(_readings(pattern)[index], segments) for pattern in patterns)
        for index, segments in enumerate(readings)
    )


def is_within(path: str, folder: str) -> bool:
    """Whether a path as sent is that folder or lies in it, however the server reads it."""
    if folder == "/":
        return True
    pairs = list(zip(_readings(path), _readings(folder), strict=False))
    return bool(pairs) and all(segments[: len(outer)] == outer for segments, outer in pairs)


def _readings(path: str) -> list[list[str]]:
    """Its segments with `%2F` inside a segment, and with `%2F` between two. Empty if it is ambiguous."""
    if path == "/":
        return [[], []]
    if not path.startswith("/"):
        return []
    whole = [unquote(segment) for segment in path[1:].removesuffix("/").split("/")]
    split = "/".join(whole).split("/")
    if any(_AMBIGUOUS.search(segment) or not segment.strip(". ") for segment in split):
        return []
    return [whole, split]


def _matches(pattern: list[str], segments: list[str]) -> bool:
    """`*` is any text within a segment, and `**` is one segment or more."""
    ends = [0]  # how many segments the parts so far can have taken, ascending
    for part in pattern:
        if part == "**":
            ends = list(range(ends[0] + 1, len(segments) + 1))
        else:
            glob = part.replace("[", "[[]")
            ends = [end + 1 for end in ends if end < len(segments) and fnmatchcase(segments[end], glob)]
        if not ends:
            return False
    return ends[-1] == len(segments)
