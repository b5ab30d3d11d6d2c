"""Styled lines, and the one place where they become bytes for the terminal."""

import os
from collections.abc import Iterable

from rich.cells import chop_cells
from rich.color import ColorSystem
from rich.console import Console
from rich.text import Text

from agent.text import printable

# Only ever measures and wraps. Nothing is parsed as markup, since every string is made a Text first.
MEASURE = Console(markup=False, emoji=False, highlight=False)
ACCENT, FAINT, GOOD, BAD, WARY = "cyan", "dim", "green", "red", "yellow"
NARROWEST = 8
PROMPT = "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}"


def ansi(lines: Iterable[Text]) -> str:
    """Each piece is escaped again here, since Markdown can spell a control character as an entity."""
    pieces = []
    colour = not os.environ.get("NO_COLOR")
    for line in lines:
        for text, style, _ in (
            line.render(MEASURE) if line.spans else [(line.plain, MEASURE.get_style(line.style), None)]
        ):
            style = style if colour or not style else style.without_color
            pieces.append(
                style.render(printable(text), color_system=ColorSystem.STANDARD) if style else printable(text)
            )
        pieces.append("\n")
    return "".join(pieces)


def unstyled(lines: Iterable[Text]) -> str:
    return "".join(printable(line.plain).rstrip(" ") + "\n" for line in lines)


def words(text: str, style: str = "") -> Text:
    return Text(printable(text).expandtabs(4), style)


def hang(first: Text, rest: Text, body: Text, width: int) -> list[Text]:
    """Wraps between words, with `first` before the first line and `rest` before the others."""
    lines = body.wrap(MEASURE, max(NARROWEST, width - first.cell_len), overflow="fold")
    for line in lines:
        line.rstrip()
    return [Text.assemble(rest if number else first, line) for number, line in enumerate(lines)]


def chop(line: str, width: int) -> list[str]:
    """Wraps with every character kept, spaces too."""
    return chop_cells(line.expandtabs(4), max(NARROWEST, width)) or [""]


def clip(line: Text, width: int) -> Text:
    line.truncate(max(NARROWEST, width), overflow="ellipsis")
    return line


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
