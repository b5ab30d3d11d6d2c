"""Finds the lines of a command's output that read like a refused call."""

import os
from collections.abc import Iterator
from typing import Literal, NamedTuple

MAX_LINES = 100  # examined for each wording of an error, from each end of the output
_MAX_LINE = 1024  # bytes on each side of the error
_CONTEXT = 5  # lines: cargo and uv name the path that far above the cause

Cause = Literal["read-only", "forbidden", "busy", "missing", "repository", "refused", "unreachable"]

# Without the first letter, which some programs print in lower case.
_WORDINGS: dict[bytes, Cause] = {
    b"ead-only file system": "read-only",
    b"ermission denied": "forbidden",
    b"peration not permitted": "forbidden",
    b"AccessDeniedException": "forbidden",  # Java
    b"esource busy": "busy",  # a protected path is a mount point
    b"o such file or directory": "missing",  # a closed path can look absent
    b"nable to normalize alternate object path": "missing",  # a clone made with --shared or --reference
    b"' does not appear to be a git repository": "repository",
    b"fatal: repository '": "repository",  # does not exist
    b"failed to push some refs to '": "repository",
    b"onnection refused": "refused",
    b"ECONNREFUSED": "refused",
    b"ailed to connect to": "refused",  # curl
    b"etwork is unreachable": "unreachable",
    b"ENETUNREACH": "unreachable",
    b"ailure in name resolution": "unreachable",
    b"ould not resolve host": "unreachable",
    b"EAI_AGAIN": "unreachable",
}


class ErrorLine(NamedTuple):
    cause: Cause
    before: str  # the line, up to the error's wording
    after: str
    above: str  # the lines just before it


def error_lines(output: bytes) -> Iterator[ErrorLine]:
    places = {at: wording for wording in _WORDINGS for at in _places(output, wording)}
    for at, wording in sorted(places.items()):
        head = os.fsdecode(output[max(0, at - _MAX_LINE) : at]).split("\n")
        tail = output[at + len(wording) : at + _MAX_LINE].partition(b"\n")[0]
        before = head[-1][:-1].removesuffix("Device or ") if wording[:1].islower() else head[-1]
        yield ErrorLine(
            _WORDINGS[wording], before, os.fsdecode(tail).rstrip(), "\n".join(head[-1 - _CONTEXT : -1])
        )


def _places(output: bytes, wording: bytes) -> Iterator[int]:
    start, end = -1, len(output)
    for _ in range(MAX_LINES):
        if (start := output.find(wording, start + 1, end)) < 0:
            return
        yield start
        if (end := output.rfind(wording, start + 1, end)) < 0:
            return
        yield end
