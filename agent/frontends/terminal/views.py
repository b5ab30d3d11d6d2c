"""How each thing looks. Every function takes untrusted text, and returns lines that fit a width."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.cells import cell_len
from rich.text import Text

from agent import events as e
from agent.frontends import approval
from agent.frontends.terminal.channel import Facts, Option
from agent.frontends.terminal.paint import ACCENT, BAD, FAINT, GOOD, WARY, chop, clip, count, hang, words
from agent.text import exact, printable
from agent.text import one_line as one_line
from policies.paths import beneath
from sandbox import Denial
from sandbox.denials import describe

INDENT = Text("  ")
STATUS_STYLES = {"in_progress": ACCENT, "completed": GOOD, "failed": BAD, "declined": WARY}
_TODO_MARKS = {"completed": ("✓ ", FAINT), "in_progress": ("▸ ", f"bold {ACCENT}"), "pending": ("○ ", "")}
_DIFF_STYLES = {"+": GOOD, "-": BAD, "@": ACCENT, "\\": FAINT}


def marked(mark: str, style: str, text: Text, width: int) -> list[Text]:
    return hang(Text(f"{mark} ", style), INDENT, text, width)


def relative(path: str, workspace: str) -> str:
    return one_line(os.path.relpath(path, workspace) if beneath(path, workspace) else path)


def shorten(prose: str, workspace: str) -> str:
    """Each path inside the workspace, made relative to it."""
    return re.sub(rf"(?<![^\s'\"`(]){re.escape(workspace)}/(?=[\w.])", "", prose)


def _opening(what: str, workspace: str) -> str:
    """Only the first path is shortened, since what looks like a second may be part of its name."""
    before, slash, rest = what.partition("/")
    inside = before.endswith(" ") and f"/{rest}".startswith(f"{workspace}/")
    return f"{before}./{rest[len(workspace) :]}" if inside else before + slash + rest


def rows(pairs: Sequence[tuple[str, Text]], width: int) -> list[Text]:
    """Labels in a column, or above their values in a narrow window."""
    column = max((cell_len(label) for label, _ in pairs), default=0)
    column += 2 * bool(column)
    lines = []
    for label, value in pairs:
        if column * 2 > width:
            lines += hang(Text(), Text(), Text(label, FAINT), width) * bool(label) + hang(
                INDENT, INDENT, value, width
            )
        else:
            lines += hang(
                Text(label + " " * (column - cell_len(label)), FAINT), Text(" " * column), value, width
            )
    return lines


def facts(given: Facts, width: int) -> list[Text]:
    pairs = [
        (one_line(label), Text(one_line(value), f"bold {BAD}" if value.startswith("danger-") else ""))
        for label, value in given.rows
    ]
    title = hang(Text(), INDENT, Text(one_line(given.title), "bold"), width)
    return title + [Text.assemble(INDENT, line) for line in rows(pairs, width - 2)]


def verbatim(text: str, width: int, first: str = "  ", *, diff: bool = False) -> list[Text]:
    """Every character of `text`. A row that continues a line is marked, so it differs from a new line."""
    lines = []
    for number, line in enumerate(exact(text).removesuffix("\n").split("\n")):
        style = "bold" if not diff or line.startswith(("--- ", "+++ ")) else _DIFF_STYLES.get(line[:1], "")
        for part, row in enumerate(chop(line, width - 2)):
            lines.append(Text.assemble(("↪ " if part else "  " if number else first, FAINT), (row, style)))
    return lines


def question(asked: e.Question, width: int, height: int, workspace: str = "/") -> list[Text]:
    """Nothing is cut. What a yes opens comes last, next to the keys, however long the rest is."""
    colour, inner = BAD if asked.unsandboxed else WARY, width - 2
    heading = Text(approval.title(asked), f"bold {colour}" + " reverse" * asked.unsandboxed)
    subject = verbatim(
        asked.subject, inner, "$ " if asked.kind == "command" else "  ", diff=approval.shows_diff(asked)
    )
    if asked.kind == "plan":  # it is the message just above
        body = [heading, *rows([("Opens", Text(one_line(what))) for what in asked.opens], inner)]
        return [Text.assemble(("│ ", colour), line) for line in body]
    said = [("Model says", Text(one_line(asked.justification), "italic"))] if asked.justification else []
    said += [("Command", Text(one_line(asked.command)))] if asked.command else []
    where = [("In", Text(relative(asked.cwd, workspace)))] if asked.cwd not in ("", workspace) else []
    opens = [
        Text(
            one_line(_opening(what, workspace)), f"bold {colour}" if asked.opens or asked.unsandboxed else ""
        )
        for what in approval.opens(asked)
    ]
    pairs = [*said, ("Reason", Text(one_line(shorten(asked.reason, workspace)))), *where]
    pairs += [("" if number else "Opens", what) for number, what in enumerate(opens)]
    pairs += [("", Text("and nothing else: the sandbox stays on", FAINT))] * (
        bool(asked.grants) and not asked.unsandboxed
    )
    body = [*hang(Text(), Text(), heading, inner), Text(), *subject, Text(), *rows(pairs, inner)]
    if len(body) + 7 > height:
        body += hang(
            Text(),
            Text(),
            Text(f"{approval.title(asked)} Scroll up to read all of it.", heading.style),
            inner,
        )
    return [Text.assemble(("█ " if asked.unsandboxed else "│ ", colour), line) for line in body]


def options(choices: Iterable[Option], width: int, *, armed: bool = True) -> list[Text]:
    lines = []
    for option in choices:
        key = Text(f"  {option.key}  ", f"bold {ACCENT}" if armed else FAINT)
        lines += hang(key, Text(" " * len(key)), Text(one_line(option.label), "" if armed else FAINT), width)
    return lines


def answer(decided: e.ApprovalDecided, width: int) -> list[Text]:
    scope, message = decided.answer.scope, decided.answer.message
    if decided.question.kind == "plan":  # an acceptance or a remark follows, as the user's message
        return marked("•", ACCENT, Text("Still in plan mode."), width) * (not scope and not message)
    if scope is None:
        return marked("✗", WARY, words(f"Refused: {message}" if message else "Refused"), width)
    return marked("✓", GOOD, Text(approval.SCOPE_LABELS[scope].replace("Allow", "Allowed")), width)


def denial(denied: Denial, workspace: str) -> str:
    """The grant keeps its whole path, as it may be typed after a /cd."""
    grant = denied.grant
    lift = f" To allow it: /allow {grant.kind} {shlex.quote(grant.target)}" if grant else ""
    return one_line(shorten(describe(denied._replace(grant=None)), workspace) + lift)


def output_lines(output: str) -> list[str]:
    """A progress bar redraws its line after a carriage return, so only the last drawing counts."""
    lines = output.rstrip().split("\n") if output.strip() else []
    return [line.rstrip("\r").rpartition("\r")[2] for line in lines]


def output(lines: Sequence[str], width: int, *, whole: bool = False) -> list[Text]:
    if whole:
        return [Text(f"  │ {row}", FAINT) for line in lines for row in chop(printable(line), width - 4)]
    return [clip(words(f"  │ {line[: 4 * width]}", FAINT), width) for line in lines]


def command(item: e.CommandExecution, width: int, most: int | None = None) -> list[Text]:
    lines = verbatim(item.command if most is None else item.command[: most * width], width)
    lines[0] = Text.assemble(("$ ", f"bold {STATUS_STYLES[item.status]}"), lines[0][2:])
    return lines if most is None or len(lines) <= most else [*lines[: most - 1], Text("  …", FAINT)]


def reads(items: Sequence[e.CommandExecution], workspace: str, width: int) -> list[Text]:
    """A run of commands that only read, in one line."""
    scripts = (" ".join(shorten(item.command[: 4 * width], workspace).split()) for item in items[:width])
    line = Text.assemble(
        ("• ", GOOD), f"{count(len(items), 'read')}: ", (one_line(" · ".join(scripts)), FAINT)
    )
    return [clip(line, width - 9).append(" (Ctrl-O)", FAINT)]


def repeats(counts: Mapping[str, int], width: int) -> list[Text]:
    again = ((text, times - 1) for text, times in counts.items() if times > 1)
    return [
        clip(Text(f"  {count(times, 'more time')}: {one_line(' '.join(text.split()))}", FAINT), width)
        for text, times in again
    ]


def command_ending(item: e.CommandExecution) -> list[Text]:
    took = f" after {duration(item.duration_ms / 1000)}" if item.duration_ms >= 2000 else ""
    endings = {
        "in_progress": "still running (/ps, /stop)",
        "completed": took and f"done{took}",
        "failed": f"exit {item.exit_code}{took}",
        "declined": "not run",
    }
    style = FAINT if item.status == "completed" else STATUS_STYLES[item.status]
    return [Text.assemble(("  └ ", FAINT), (endings[item.status], style))] * bool(endings[item.status])


def change(given: e.Change, workspace: str, width: int) -> tuple[list[Text], list[str]]:
    """A heading, and the diff without its file names."""
    lines = given.diff.removesuffix("\n").split("\n")[2:]
    added, removed = (sum(line.startswith(sign) for line in lines) for sign in "+-")
    verb = {"add": "Added", "update": "Edited", "delete": "Deleted"}[given.kind]
    heading = Text.assemble(f"{verb} ", (relative(given.path, workspace), "bold"))
    heading.append(f" +{added}" * bool(added), GOOD).append(f" -{removed}" * bool(removed), BAD)
    return marked("•", GOOD, heading, width), lines


def diff(lines: Iterable[str], width: int) -> Iterator[Text]:
    """Hunks, with each line's number in the margin where the hunk gives it."""
    old = new = 0
    for position, line in enumerate(lines):
        if line.startswith("@@"):
            found = re.match(r"@@ -(\d+)\S* \+(\d+)", line)
            old, new = map(int, found.groups()) if found else (0, 0)
            yield from [Text("     ⋮", FAINT)] * bool(position)
            continue
        sign = line[:1]
        number = 0 if sign == "\\" else old if sign == "-" else new
        old, new = old + (bool(old) and sign in " -"), new + (bool(new) and sign in " +")
        for part, row in enumerate(chop(exact(line[1:].removesuffix("\r")), width - 9)):
            margin = f"{number if number and not part else '':>6} "
            yield Text.assemble(
                (margin, FAINT), (f"{' ' if part else one_line(sign)} {row}", _DIFF_STYLES.get(sign, ""))
            )


def patch(text: str, width: int) -> Iterator[Text]:
    for section in re.split(r"(?m)^diff --git ", text)[1:]:
        head, mark, hunks = section.partition("\n@@")
        names, *notes = head.split("\n")
        notes = [note for note in notes if " mode " in note[:18]] + ["binary"] * any(
            note.startswith(("GIT binary patch", "Binary files ")) for note in notes
        )
        name = names[: len(names) // 2].replace("a/", "", 1)
        yield from marked(
            "•", ACCENT, Text.assemble((one_line(name), "bold"), (f"  {', '.join(notes)}", FAINT)), width
        )
        yield from diff((mark + hunks).strip("\n").split("\n") if hunks else (), width)


def plan(item: e.TodoList, width: int) -> list[Text]:
    lines = marked("•", ACCENT, Text.assemble(("Plan ", "bold"), words(item.explanation, FAINT)), width)
    for todo in item.items:
        mark, style = _TODO_MARKS[todo.status]
        lines += hang(Text(f"  {mark}", style), Text("    "), words(todo.text, style), width)
    return lines


def subagent(item: e.Subagent, width: int) -> Text:
    name = one_line(item.name) + " (writes)" * item.write
    task = one_line(" ".join(item.task[: 4 * width].split()))
    return clip(Text.assemble(("• ", STATUS_STYLES[item.status]), (name, "bold"), f" {task}"), width)


def activity(item: e.Item, workspace: str) -> str:
    """What a subagent is doing, in a few words."""
    match item:
        case e.CommandExecution():
            return f"$ {shorten(item.command[:400], workspace)}"
        case e.FileChange():
            return f"editing {', '.join(os.path.basename(change.path) for change in item.changes[:9])}"
    return "working"


def tool_call(item: e.McpToolCall | e.FunctionCall, width: int) -> list[Text]:
    arguments = one_line(json.dumps(item.arguments, ensure_ascii=False)[:width])
    name = one_line(f"{item.name} " if isinstance(item, e.FunctionCall) else f"{item.server} {item.tool} ")
    return [
        clip(Text.assemble(("• ", STATUS_STYLES[item.status]), (name, "bold"), (arguments, FAINT)), width)
    ]


def folded(lines: int) -> Text:
    return Text(f"  … {count(lines, 'more line')} (Ctrl-O)", FAINT)


def duration(seconds: float) -> str:
    return f"{seconds:.0f}s" if seconds < 60 else f"{seconds // 60:.0f}m {int(seconds) % 60:02}s"
