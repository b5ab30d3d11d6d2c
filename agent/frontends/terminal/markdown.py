"""Markdown that is drawn as it streams. A finished line is drawn once, so the cost is linear in the text."""

import re
from functools import cache
from typing import TYPE_CHECKING

from rich.text import Text

from agent.frontends.terminal.paint import ACCENT, FAINT, MEASURE, hang
from agent.text import printable

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

PIECE = 1000  # characters of one line that are parsed at a time
HELD_LINES = 200  # of a code block or a table, which are drawn whole where they fit in this
PREVIEW_LINES = 12

_FENCE = re.compile(r"( *)(`{3,}(?!.*`)|~{3,}) *([\w+#.-]*)")
_RULE = re.compile(r" *([-*_])(?: *\1){2,} *$")
_LEAD = re.compile(r"( *)((?:> ?)*)(?:(#{1,6}) +|( *)([-*+]|\d{1,9}[.)]) +)?")
_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "link": "underline"}


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    # No entities, HTML or images: what the model wrote is what is shown.
    return MarkdownIt("zero", {"maxNesting": 4}).enable(
        ["backticks", "emphasis", "strikethrough", "link", "escape"]
    )


def inline(source: str, style: str = "") -> Text:
    if not re.search(r"[`*_~\[\\]", source):
        return Text(source, style)
    text, styles, target = Text(style=style), [], ""
    for token in _parser().parseInline(source)[0].children or ():
        name, _, edge = token.type.rpartition("_")
        if edge == "open":
            styles.append(_STYLES[name])
            target = str(token.attrs.get("href", target))
        elif edge == "close":
            styles.pop()
            if name == "link" and not text.plain.endswith(target):  # a link never hides where it leads
                text.append(f" ({target})", FAINT)
        else:
            text.append(token.content, " ".join([*styles, ACCENT] if name == "code" else styles) or None)
    return text


def _code(lines: list[str], language: str) -> list[Text]:
    from rich.syntax import Syntax

    source = "\n".join(lines)
    if not language or max(map(len, lines)) > PIECE // 2:  # lexers backtrack on long lines
        return [Text(line) for line in lines]
    coloured = Syntax("", language, theme="ansi_dark", background_color="default").highlight(source + "\n")
    return list(coloured.split(allow_blank=True))[: len(lines)]


def _table(lines: list[str], width: int) -> list[Text]:
    from rich import box
    from rich.table import Table

    rows = [re.split(r"(?<!\\)\|", line.strip()[1:].removesuffix("|")) for line in lines]
    has_header = len(lines) > 1 and not lines[1].strip("|-: ")
    if max(map(len, rows)) * 6 > width:
        return [row for line in lines for row in hang(Text(), Text(), inline(line), width)]
    table = Table(
        box=box.SIMPLE_HEAD, show_header=has_header, show_edge=False, pad_edge=False, border_style=FAINT
    )
    for column in range(max(map(len, rows))):
        table.add_column(inline("".join(rows[0][column : column + 1]).strip()), overflow="fold")
    for row in rows[2 * has_header :]:
        table.add_row(*(inline(cell.strip()) for cell in row))
    drawn = MEASURE.render_lines(table, MEASURE.options.update_width(width), pad=False)
    return [Text.assemble(*((part.text, part.style or "") for part in line)) for line in drawn]


class MarkdownStream:
    def __init__(self, style: str = "") -> None:
        self._style = style
        self._partial = ""  # the unfinished line, never much longer than PIECE
        self._carried: tuple[Text, Text, Text] | None = (
            None  # a long line's prefixes, and its last row so far
        )
        self._fence: re.Match[str] | None = None
        self._held: list[str] = []
        self._gap = False  # a blank line is owed, if more follows
        self._started = False

    def feed(self, text: str, width: int) -> list[Text]:
        """Returns the lines that are now final."""
        done: list[Text] = []
        for start in range(0, len(text), PIECE):
            *lines, self._partial = (self._partial + text[start : start + PIECE]).split("\n")
            for line in lines:
                done += self._line(_safe(line.removesuffix("\r")), width)
            while len(self._partial) > 2 * PIECE:
                done += self._piece(width)
        return done

    def finish(self, width: int) -> list[Text]:
        return (self.feed("\n", width) if self._partial or self._carried else []) + self._release(width)

    def preview(self, width: int) -> list[Text]:
        """What is not final yet. Its size is bounded, and so is its cost."""
        held, partial = self._held[-PREVIEW_LINES:], _safe(self._partial)
        if self._fence or held:
            lines = [Text("  " + line[:width]) for line in (*held, partial)]
        else:
            lines = hang(*self._parts(partial), width) if partial or self._carried else []
        return [Text()] * (self._gap and bool(lines)) + lines

    def _line(self, line: str, width: int) -> list[Text]:
        if fence := self._fence:
            if line.strip().startswith(fence[2]) and not line.strip().strip(fence[2][0]):
                done = self._release(width)
                self._fence = None
                return done
            return self._hold(line.removeprefix(fence[1]), width)
        if not self._carried and line.lstrip().startswith("|"):
            return self._hold(line, width)
        done = self._release(width)
        if self._carried:
            return done + self._prose(line, width)
        if not line.strip():
            self._gap = self._started
        elif opening := _FENCE.match(line):
            self._fence = opening
        elif _RULE.match(line):
            done += self._final([Text("─" * min(width, 40), FAINT)])
        else:
            done += self._prose(line, width)
        return done

    def _prose(self, line: str, width: int) -> list[Text]:
        lines, self._carried = hang(*self._parts(line), width), None
        return self._final(lines)

    def _piece(self, width: int) -> list[Text]:
        """Draws the start of a very long line, cut where no code span or emphasis is open if it can be."""
        spaces = [space.end() for space in re.finditer(" ", self._partial[: PIECE * 3 // 2])][::-1][:40]
        whole = (at for at in spaces if not any(self._partial.count(mark, 0, at) % 2 for mark in ("`", "**")))
        cut = next(whole, spaces[0] if spaces else PIECE)
        cut = cut if cut > PIECE // 2 else PIECE
        piece, self._partial = _safe(self._partial[:cut]), self._partial[cut:]
        if self._fence:
            return self._hold(piece, width)
        done = self._release(width)
        first, rest, body = self._parts(piece)
        *rows, last = body.wrap(MEASURE, max(8, width - first.cell_len), overflow="fold")
        if piece.endswith(" ") and not last.plain.endswith(" "):
            last.append(" ")
        self._carried = (rest if rows else first), rest, last
        return done + self._final([Text.assemble(rest if n else first, row) for n, row in enumerate(rows)])

    def _parts(self, line: str) -> tuple[Text, Text, Text]:
        """What goes before the first row, what goes before the others, and the words."""
        if self._carried:
            first, rest, last = self._carried
            return first, rest, Text.assemble(last, inline(line, self._style))
        lead = _LEAD.match(line)
        assert lead
        indent, quotes, heading, inner, marker = lead.groups("")
        margin = Text(indent[:20] + "│ " * min(quotes.count(">"), 5) + inner[:20], FAINT)
        bullet = "" if not marker else "• " if marker in "-*+" else f"{marker} "
        style = f"{self._style} bold {'underline' * (heading == '#')}" if heading else self._style
        body = inline(line[lead.end() :], style.strip())
        return Text.assemble(margin, (bullet, self._style)), Text.assemble(margin, " " * len(bullet)), body

    def _hold(self, line: str, width: int) -> list[Text]:
        self._held.append(line)
        return self._release(width) if len(self._held) >= HELD_LINES else []

    def _release(self, width: int) -> list[Text]:
        held, self._held = self._held, []
        if not held:
            return []
        if not self._fence:
            return self._final(_table(held, width))
        # Code is left for the terminal to wrap, so that a long command is copied as one line.
        return self._final(
            [Text.assemble(self._fence[1], "  ", line) for line in _code(held, self._fence[3])]
        )

    def _final(self, lines: list[Text]) -> list[Text]:
        if not lines:
            return []
        gap, self._gap, self._started = self._gap, False, True
        return [Text()] * gap + lines


def _safe(line: str) -> str:
    return printable(line).expandtabs(4)
