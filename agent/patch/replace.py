"""Replaces a piece of one file's text, or all of it. The file keeps its BOM and its line endings."""

import re

from agent.patch.diffs import BOM, decode, diff, encode, split
from agent.patch.envelope import PatchError
from agent.patch.update import mismatch


def replace(path: str, data: bytes, old: str, new: str, *, every: bool) -> tuple[bytes, str]:
    """The new bytes, and the hunks of a unified diff. Only line endings may differ from `old`."""
    bom, text = decode(data)
    old, new = (part.removeprefix(BOM).replace("\r\n", "\n") for part in (old, new))
    if not old:
        raise PatchError("`old` is empty. Use write_file for a whole file.")
    pattern = re.compile(r"\r?\n".join(map(re.escape, old.split("\n"))))
    if not (first := pattern.search(text)):
        raise mismatch(path, split(text), old.removesuffix("\n").split("\n"))
    after_first = first.start() + (2 if first[0].startswith("\r\n") else 1)
    if not every and (second := pattern.search(text, after_first)):
        one, other = (text.count("\n", 0, match.start()) + 1 for match in (first, second))
        raise PatchError(
            f"{path}: `old` is at line {one} and at line {other}. Add the text around it, or set `all`."
        )
    _check_depth(path, text[text.rfind("\n", 0, first.start()) + 1 : first.start()], old, new)
    result = pattern.sub(lambda match: _with_endings(new, text, match.start()), text)
    return encode(bom + result), diff(text, result)


def rewrite(data: bytes, content: str) -> tuple[bytes, str]:
    """The same, for all of the text."""
    bom, text = decode(data)
    if "\r" not in content and text.count("\n") == text.count("\r\n"):
        content = _with_endings(content, text, 0)
    content = content.removeprefix(bom)
    return encode(bom + content), diff(text, content)


def _with_endings(new: str, text: str, position: int) -> str:
    """`new` with the ending of the line of `text` at `position`."""
    if "\n" not in new:
        return new
    if (end := text.find("\n", position)) < 0:
        end = text.rfind("\n")
    return new.replace("\n", "\r\n") if end > 0 and text[end - 1] == "\r" else new


def _check_depth(path: str, before: str, old: str, new: str) -> None:
    """A line that is quoted without its indentation still matches, and new lines would then lack it too."""
    if before.isspace() and "\n" not in old.rstrip("\n"):
        for line in new.split("\n")[1:]:
            if line.strip() and not line.startswith(before):
                raise PatchError(f"{path}: that line starts with {before!r}. Put that in `old` and `new`.")
