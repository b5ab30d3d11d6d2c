"""Parses `*** Begin Patch` ... `*** End Patch` into sections and chunks."""

import re
from typing import Literal, NamedTuple

MAX_PATCH_CHARACTERS = 16 << 20

_BEGIN, _END, _END_OF_FILE, _MOVE = "*** Begin Patch", "*** End Patch", "*** End of File", "*** Move to:"
Action = Literal["add", "update", "delete"]
_HEADERS: dict[str, Action] = {
    "*** Add File:": "add",
    "*** Update File:": "update",
    "*** Delete File:": "delete",
}
_Numbered = list[tuple[int, str]]


class PatchError(Exception):
    """The patch cannot be applied. The message tells the model what to change."""


class Chunk(NamedTuple):
    anchors: list[str]  # lines to seek first, in order
    lines: list[tuple[str, str]]  # (" ", "-" or "+", text)
    at_end: bool = False


class Section(NamedTuple):
    action: Action
    path: str
    move_to: str | None = None
    chunks: tuple[Chunk, ...] = ()
    content: str = ""


def parse(patch: str) -> list[Section]:
    if len(patch) > MAX_PATCH_CHARACTERS:
        raise PatchError(f"The patch is over {MAX_PATCH_CHARACTERS >> 20} MiB. Split it.")
    groups: list[tuple[Action, str, _Numbered]] = []
    for number, line in _body(patch):
        in_update = bool(groups) and groups[-1][0] == "update"
        # In an update, a leading space makes a line context, whatever follows it.
        marker, colon, path = (line if in_update else line.lstrip()).partition(":")
        if action := _HEADERS.get(marker + colon):
            groups.append((action, usable_path(path.strip()), []))
        elif groups:
            groups[-1][2].append((number, line))
        elif line.strip():
            raise _unexpected(number, line, "one of " + ", ".join(f"'{h} PATH'" for h in _HEADERS))
    if not groups:
        raise PatchError("The patch names no file.")
    return [_section(*group) for group in groups]


def _body(patch: str) -> _Numbered:
    lines = [line.removesuffix("\r") for line in patch.removeprefix("\ufeff").strip().split("\n")]
    if len(lines) > 2 and re.fullmatch(r"(apply_patch\s*)?<<\s*['\"]?\w+['\"]?|```\w*", lines[0].strip()):
        lines = lines[1:-1]
    if lines[0].strip() != _BEGIN:
        raise PatchError(f"The first line must be '{_BEGIN}'.")
    if len(lines) < 2 or lines[-1].strip() != _END:
        raise PatchError(f"The last line must be '{_END}'. Was the patch cut short?")
    return list(enumerate(lines[1:-1], start=2))


def usable_path(path: str) -> str:
    if not path or not path.isprintable():
        raise PatchError(f"{path[:200]!r} is not a usable path.")
    return path


def _unexpected(number: int, line: str, expected: str) -> PatchError:
    return PatchError(f"Line {number}: expected {expected}, not {line[:200]!r}.")


def _section(action: Action, path: str, lines: _Numbered) -> Section:
    while lines and not lines[-1][1]:
        lines.pop()
    if action == "delete":
        if lines:
            raise _unexpected(*lines[0], "nothing after 'Delete File'")
        return Section(action, path)
    if action == "add":
        for number, line in lines:
            if line and not line.startswith("+"):
                raise _unexpected(number, line, "'+' at the start of each line of a new file")
        return Section(action, path, content="".join(line[1:] + "\n" for _, line in lines))
    move_to = None
    if lines and lines[0][1].startswith(_MOVE):
        move_to = usable_path(lines.pop(0)[1].removeprefix(_MOVE).strip())
    chunks = _chunks(lines)
    if move_to is None and not any(mark != " " for chunk in chunks for mark, _ in chunk.lines):
        raise PatchError(f"{path}: the update has no '+' or '-' line.")
    return Section(action, path, move_to, chunks)


def _chunks(lines: _Numbered) -> tuple[Chunk, ...]:
    chunks = [Chunk([], [])]
    for number, line in lines:
        if line.startswith("@@"):
            if any(text or mark != " " for mark, text in chunks[-1].lines):
                chunks.append(Chunk([], []))
            chunks[-1].lines.clear()
            # A unified diff's header carries line numbers, which a model rarely gets right.
            if line[2:].strip() and not re.match(r"@@ -\d+(,\d+)? \+\d+(,\d+)? @@", line):
                chunks[-1].anchors.append(line[2:].removeprefix(" "))
        elif line.rstrip() == _END_OF_FILE:
            chunks[-1:] = chunks[-1]._replace(at_end=True), Chunk([], [])
        elif line[:1] in ("", " ", "-", "+"):
            chunks[-1].lines.append((line[:1] or " ", line[1:]))
        elif not line.startswith("\\ No newline"):
            raise _unexpected(number, line, "a line that starts with ' ', '-', '+' or '@@'")
    return tuple(chunk for chunk in chunks if chunk.lines)
