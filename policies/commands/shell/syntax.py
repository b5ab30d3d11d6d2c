"""tree-sitter-bash, and the checks that its tree is what bash would see.

The grammar is made for editors. It takes some line breaks for spaces, splits words at a line
continuation, and overlooks some substitutions. So words are read from the source, between the
tree's boundaries, and each known difference is repaired or reported.
"""

import re
import time
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING

from policies.commands.words import Word
from policies.errors import PolicyError

if TYPE_CHECKING:
    from tree_sitter import Language, Node

_CHUNK = 4096
_KEPT = 200
_SECONDS = 1.0  # of this thread's processor time; the largest ordinary script needs a third of it
# To bash, all beyond ASCII is part of a word, whatever the locale makes of it in the grammar's scanner.
_ASCII = bytes(range(128)) + b"%" * 128
_CONTINUATION = b"\\\n"

_GAP = re.compile(rb"(?:[ \t\n]|\\\n)*")
_LONE_DASH = re.compile(rb"(?<= )-(?= )")  # the grammar drops the one in `python - <<EOF`
_BARE = re.compile(r"\\(.)|([^\\*?\[{$`'\"(]+)|(.)", re.DOTALL)
_IN_QUOTES = re.compile(r'\\([$`"\\])|\\\n')
_SUBSTITUTION = re.compile(rb"\\.|(`|\$[(\[]|[<>]\()", re.DOTALL)
_LITERAL_BRACES = re.compile(rb"[^{},]*\{\w*\}[^{},]*")  # `{}` and `HEAD@{1}` do not expand
_ONE_WORD = ("ansi_c_string", "translated_string", "brace_expression", "process_substitution")


class TooComplex(PolicyError):
    """A script that is past a limit of size or nesting."""


@cache
def _language() -> "Language":
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())


class Budget:
    """The grammar is quadratic on a few kinds of input, so all parsing for one command shares a deadline."""

    def __init__(self) -> None:
        _language()
        self._deadline = time.thread_time() + _SECONDS

    def spent(self) -> bool:
        return time.thread_time() > self._deadline


def tree(source: bytes, budget: Budget) -> "Node":
    from tree_sitter import Parser

    masked = _LONE_DASH.sub(b"%", source.translate(_ASCII))

    def read(offset: int, _: object) -> bytes:
        return b"" if budget.spent() else masked[offset : offset + _CHUNK]

    # A parser is not safe to share between threads, and costs microseconds to make.
    root = Parser(_language()).parse(read).root_node
    if budget.spent():
        raise TooComplex("the script is too intricate to check")
    return root


def text(source: bytes, start: int, end: int) -> str:
    return source[start:end].decode(errors="replace")


def skips_text(source: bytes, start: int, end: int, children: "Sequence[Node]") -> bool:
    """Whether the grammar passed over something that bash does not take for a space or a comment."""
    for child in children:
        if start < child.start_byte and not _GAP.fullmatch(source, start, child.start_byte):
            return True
        if child.type == "comment" and child.start_byte and not _starts_word(source, child.start_byte):
            return True
        start = child.end_byte
    return start < end and not _GAP.fullmatch(source, start, end)


def is_spread(children: "Sequence[Node]") -> bool:
    """Whether there is space between parts that bash only joins when they touch."""
    return any(left.end_byte != right.start_byte for left, right in pairwise(children))


def _starts_word(source: bytes, at: int) -> bool:
    return source[at - 1] in b" \t\n;&|" and source[max(at - 2, 0) : at - 1] != b"\\"


def hides_substitution(source: bytes, node: "Node") -> bool:
    """Whether there is a substitution in `node` that none of its children accounts for."""
    edges = [node.start_byte]
    for child in node.named_children:
        if child.type != "heredoc_content":
            edges += (child.start_byte, child.end_byte)
    edges.append(node.end_byte)
    parts = (source[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    found = {mark for part in parts for mark in _SUBSTITUTION.findall(part.replace(_CONTINUATION, b""))}
    literal = {b"", b"<(", b">("} if node.type in ("heredoc_body", "string_content") else {b""}
    return bool(found - literal)


def spans_as_in_bash(source: bytes, start: "Node", body: "Node", end: "Node") -> bool:
    """Whether a here-document runs from the next line to the first that is its delimiter alone."""
    spelt = re.fullmatch(rb"""\\?(['"]?)([\w.!@%+-]+)\1""", source[start.start_byte : start.end_byte])
    if not spelt or source[end.end_byte : end.end_byte + 1] not in (b"", b"\n"):
        return False
    if b"\n" in source[start.end_byte : body.start_byte].replace(_CONTINUATION, b"").rstrip():
        return False  # a first line that starts with a backslash is taken for arguments
    document = source[source.rfind(b"\n", 0, body.start_byte) + 1 : end.end_byte]
    lines = (document if is_quoted(source, start) else document.replace(_CONTINUATION, b"")).split(b"\n")
    if source[max(start.start_byte - 8, 0) : start.start_byte].rstrip(b" \t").endswith(b"-"):
        lines = [line.lstrip(b"\t") for line in lines]
    return lines[-1] == spelt[2] and spelt[2] not in lines[:-1]


def is_quoted(source: bytes, delimiter: "Node") -> bool:
    return any(mark in source[delimiter.start_byte : delimiter.end_byte] for mark in (b"'", b'"', b"\\"))


def lines(source: bytes, parts: "Sequence[tuple[Node, bool]]") -> list[list[Word]]:
    """The words of a command: of several, where the grammar ran lines together.

    `parts` are in the order of the source. Those marked False, such as a redirection, are not words.
    """
    found: list[list[list[Word]]] = [[]]
    position, in_word = parts[0][0].start_byte, False
    for node, is_word in parts:
        start = node.start_byte
        while source[start : start + 1] == b"\n":
            start += 1
        gap = source[position:start].replace(_CONTINUATION, b"")
        if b"\n" in gap:
            found.append([])
        if is_word and (gap or not in_word):
            found[-1].append([])
        if is_word:
            found[-1][-1] += _pieces(source, node, start)
        position, in_word = node.end_byte, is_word
    return [[_join(pieces) for pieces in line] for line in found if line]


def word(source: bytes, node: "Node") -> Word:
    return _join(list(_pieces(source, node, node.start_byte)))


def _join(pieces: list[Word]) -> Word:
    if len(pieces) == 1:
        return pieces[0]
    known = next((index for index, piece in enumerate(pieces) if not piece.exact), len(pieces))
    head = "".join(piece.head for piece in pieces[: known + 1])
    return Word("".join(piece.text for piece in pieces), head, any(piece.splits for piece in pieces))


def _pieces(source: bytes, node: "Node", start: int, braces: str = "") -> Iterator[Word]:
    kind, end = node.type, node.end_byte
    if kind in ("command_name", "concatenation"):
        braces = "{" if _LITERAL_BRACES.fullmatch(source, start, end) else ""
        for child in node.children:
            yield from _pieces(source, child, max(start, child.start_byte), braces)
    elif kind == "string":
        yield from _quoted(source, node)
    elif kind == "raw_string" or (kind == "ansi_c_string" and b"\\" not in source[start:end]):
        value = text(source, start, end).removeprefix("$")[1:-1]
        yield Word(value, value)
    elif kind in ("word", "number") or not node.is_named:
        for escaped, plain, special in _BARE.findall(text(source, start, end).replace("\\\n", "")):
            known = escaped or plain or (special if special == braces else "")
            yield Word(known or special, known, splits=special in ("$", "`"))
    else:
        yield Word(_as_typed(source, node), "", splits=kind not in _ONE_WORD)


def _as_typed(source: bytes, node: "Node") -> str:
    """Only the start is kept: the text would otherwise be copied once for each level of nesting."""
    typed = text(source, node.start_byte, min(node.end_byte, node.start_byte + _KEPT))
    return typed if node.end_byte - node.start_byte <= _KEPT else f"{typed}$@"


def _quoted(source: bytes, node: "Node") -> Iterator[Word]:
    position = node.children[0].end_byte
    expansions = [child for child in node.named_children if child.type != "string_content"]
    for child in (*expansions, None):
        value = text(source, position, child.start_byte if child else node.end_byte - 1)
        value = _IN_QUOTES.sub(r"\1", value) if "\\" in value else value
        yield Word(value, value)
        if child:
            typed = _as_typed(source, child)
            yield Word(typed, "", splits="@" in typed)  # "$@" and "${list[@]}" are many words
            position = child.end_byte
