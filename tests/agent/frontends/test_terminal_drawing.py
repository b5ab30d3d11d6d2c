"""What the terminal draws, without a terminal."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from agent import events as e
from agent.frontends.terminal import markdown, views
from agent.frontends.terminal.channel import Dialog, Facts, Patch
from agent.frontends.terminal.markdown import MarkdownStream
from agent.frontends.terminal.paint import ansi, unstyled
from agent.frontends.terminal.transcript import Transcript
from agent.text import exact
from policies import Grant
from sandbox import Denial

PIECES = [
    "\x1b[2J",
    "\x1b]8;;x\x07",
    "\x9b",
    "\r",
    "\n",
    "\u202e",
    "&#x202e;",
    "[red]",
    "[/]",
    "[a](b)",
    "\ud800",
]
PIECES += [
    "```",
    "py",
    "|",
    "-",
    "# ",
    "> ",
    "**",
    "`",
    "a",
    " ",
    "漢",
    "\t",
    "\0",
    "@@ -1 +1 @@",
    "diff --git ",
]
HOSTILE = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)


def draw(text, size=7, width=40):
    stream = MarkdownStream()
    lines = [line for at in range(0, len(text), size) for line in stream.feed(text[at : at + size], width)]
    return unstyled(lines + stream.finish(width))


def test_markdown_is_drawn_the_same_however_it_is_split():
    source = (
        "# Title\r\n\r\nA **bold** `snake_case` and [link](https://example.com).\n\n\n"
        "- an item that is long enough to wrap round the edge\n> quote\n"
        "```python\n# not a heading\n\nx = '**'\n```\n| a | b |\n|---|---|\n| 1 | 2 |\nend"
    )
    assert draw(source, 1) == draw(source, 5000)
    assert draw(source).splitlines() == [
        "Title",
        "",
        "A bold snake_case and link",
        "(https://example.com).",
        "",
        "• an item that is long enough to wrap",
        "  round the edge",
        "│ quote",
        "  # not a heading",
        "",
        "  x = '**'",
        "a   b",
        "─────",
        "1   2",
        "end",
    ]


@pytest.mark.parametrize(
    ("opening", "unit"),
    [
        ("", "w{} "),
        ("", "w{}"),
        ("", "**w{}** "),
        ("- ", "w{} "),
        ("```python\n", "w{}\n"),
        ("```\n", "w{} "),
        ("", "|w{}|\n"),
    ],
)
def test_a_long_answer_keeps_every_word_and_little_of_it_is_ever_redrawn(opening, unit):
    stream, lines, redrawn = MarkdownStream(), [], 0
    lines += stream.feed(opening, 80)
    for number in range(3000):
        lines += stream.feed(unit.format(number), 80)
        if number % 97 == 0:
            redrawn = max(redrawn, len(unstyled(stream.preview(80))))
    drawn = unstyled(lines + stream.finish(80))
    assert "".join(drawn.split()).lstrip("•") == "".join(f"w{number}" for number in range(3000))
    assert redrawn < 3 * markdown.PIECE
    if unit.endswith(" ") and "`" not in opening:
        assert len(drawn.lstrip("•").split()) == 3000
        assert all(70 < len(line) <= 80 for line in drawn.splitlines()[:-1])


@settings(max_examples=60)
@given(HOSTILE, st.sampled_from([1, 20, 80]))
def test_only_our_own_styles_reach_the_terminal(text, width):
    command = e.CommandExecution("c", text, text, text, 1, "failed")
    transcript = Transcript(lambda: "/")
    transcript.width, drawn = width, []
    for message in (
        e.TurnStarted(text),
        e.Delta("m", "reasoning", text),
        e.ItemCompleted(e.AgentMessage("m", text)),
        e.ItemStarted(command),
        e.Delta("c", "output", text),
        e.ItemCompleted(command),
        e.ItemCompleted(e.FileChange("f", (e.Change(text, "update", f"a\nb\n{text}"),), "completed")),
        e.ItemCompleted(e.FileChange("f", (), "failed", text)),
        e.ItemCompleted(e.McpToolCall("t", text, text, {text: text}, text, "completed")),
        e.ItemCompleted(e.WebSearch("w", text)),
        e.ItemCompleted(e.TodoList("p", (e.Todo(text, "pending", False),), text)),
        e.SandboxDenied(Denial("write", text, text, Grant("write", text))),
        Dialog(e.Question("command", text, text, text, text, (Grant("read", text),)), ()),
        Facts(text, [(text, text)]),
        Patch(f"diff --git {text}"),
        e.Notice(text),
        e.TurnFailed("error", text),
    ):
        transcript.feed(message)
        transcript.unfold()
        drawn += transcript.live() + transcript.take()
    assert re.sub(r"\x1b\[[\d;]*m|\n", "", ansi(drawn)).isprintable()


@given(HOSTILE, st.integers(20, 90))
def test_a_question_shows_every_character_of_its_command(text, width):
    script = f"{text * 4}end"
    lines = [line.plain for line in views.question(e.Question("command", script, "why"), width, 24)]
    assert all(line.startswith("│ ") and cell_len(line) <= width for line in lines)
    start = next(at for at, line in enumerate(lines) if line.startswith("│ $ "))
    rows = lines[start : lines.index("│ ", start)]
    shown = "".join(row[4:] if row[2] in "$↪" else f"\n{row[4:]}" for row in rows)
    assert shown == exact(script).expandtabs(4)


def test_a_question_taller_than_the_window_says_so_next_to_what_it_opens():
    asked = e.Question(
        "command",
        "rm x" + "\n" * 99 + "ls",
        "why",
        "a\nOpens  nothing",
        grants=(Grant("write", "/x"),),
        opens=("write /x",),
    )
    lines = unstyled(views.question(asked, 80, 24)).splitlines()
    assert [line for line in lines if line.startswith("│ Opens")] == [lines[-3]]
    assert (lines[-3].endswith("write /x"), "Scroll up" in lines[-1]) == (True, True)
