"""Turns messages into lines: final ones for the scrollback, and live ones that are still changing."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice

from rich.text import Text

from agent import events as e
from agent.frontends.terminal import views
from agent.frontends.terminal.channel import Dialog, Facts, Message, Patch
from agent.frontends.terminal.markdown import MarkdownStream
from agent.frontends.terminal.paint import ACCENT, BAD, FAINT, PROMPT, WARY, count, words
from policies.commands.decision import ONLY_READS
from sandbox import Denial
from sandbox.journal.results import listed

OUTPUT_LINES, FAILED_OUTPUT_LINES, COMMAND_LINES, DIFF_LINES, PROMPT_LINES = 5, 10, 6, 40, 20
LIVE_OUTPUT = 4000  # characters kept of a running command
_STYLES = {"message": "", "reasoning": f"{FAINT} italic"}


class Transcript:
    def __init__(self, workspace: Callable[[], str], *, fold_reads: bool = True) -> None:
        self.width, self.height = 80, 24
        self.usage: e.UsageUpdated | None = None
        self.answer = ""  # the model's last message
        self._workspace, self._fold_reads = workspace, fold_reads
        self._only_read: set[str] = set()  # items that the policy found to change nothing
        self._reads: list[
            e.CommandExecution
        ] = []  # a run of them, which is final once something else is shown
        self._offered_ports: set[int] = set()  # once each, however often a server or a test restarts
        self._notices: Counter[str] = Counter()  # since the last prompt
        self._final: list[Text] = []
        self._stream: tuple[str, str, MarkdownStream] | None = None  # item, kind, and its text so far
        self._stream_shown = False
        self._streamed: set[str] = set()  # kinds of text that came as deltas, and are not shown again
        self._running: dict[str, tuple[e.CommandExecution | e.McpToolCall, str]] = {}
        self._subagents: dict[str, tuple[e.Subagent, int, str]] = {}  # with its calls so far, and the last
        self._answered = ""  # the item whose question was the last thing shown
        self._unfold: Callable[[], Iterable[Text]] | None = None

    def take(self) -> list[Text]:
        lines, self._final = self._final, []
        return lines

    def live(self) -> list[Text]:
        lines = self._stream[2].preview(self.width) if self._stream else []
        lines = [Text()] * bool(lines and not self._stream_shown) + lines
        if self._reads:
            lines = [Text(), *views.reads(self._reads, self._workspace(), self.width), *lines]
        lines += views.repeats(self._notices, self.width)
        for item, tail in self._running.values():
            if isinstance(item, e.McpToolCall):
                lines += [Text(), *views.tool_call(item, self.width)]
            else:
                output = views.output(views.output_lines(tail)[-OUTPUT_LINES:], self.width)
                lines += [Text(), *views.command(item, self.width, 3), *output]
        lines += [Text()] * bool(self._subagents)
        for agent, calls, doing in self._subagents.values():
            progress = f"  └ {count(calls, 'call')} · {views.one_line(doing)}" if calls else "  └ thinking"
            lines += [views.subagent(agent, self.width), Text(progress, FAINT)]
        return lines

    def unfold(self) -> None:
        self._end_reads()
        if self._unfold:
            self._block(self._unfold())
            self._unfold = None

    def feed(self, message: Message) -> None:
        width = self.width
        match message:
            case e.Delta(item_id, "output", text) if item_id in self._running:
                item, tail = self._running[item_id]
                self._running[item_id] = item, (tail + text[-LIVE_OUTPUT:])[-LIVE_OUTPUT:]
            case e.Delta(item_id, "message" | "reasoning" as kind, text):
                self._streamed.add(kind)
                self._write(item_id, kind, text)
            case e.ItemStarted(e.CommandExecution() | e.McpToolCall() as item):
                self._end_stream()
                self._running[item.id] = item, ""
            case e.ItemStarted(e.Subagent() as agent):
                self._end_stream()
                self._subagents[agent.id] = agent, 0, ""
            case e.SubagentEvent():
                self._subagent_event(message)
            case e.ItemCompleted(item):
                self._subagents.pop(item.id, None)
                self._running.pop(item.id, None)
                self._item(item)
            case e.TurnStarted(text) | e.MessageTaken(text):
                self._prompt(text)
            case e.UsageUpdated():
                self.usage = message
                self._streamed.clear()  # the response is over
            case e.ThreadStarted():
                self.usage, self.answer = None, ""
                self._offered_ports.clear()
            case e.Decided(item_id, _, "run", reason) if reason == ONLY_READS and self._fold_reads:
                self._only_read.add(item_id)
            case e.SandboxDenied(denial):
                self._denial(denial)
            case e.Listening(port) if port not in self._offered_ports:
                self._offered_ports.add(port)
                offer = f"To open it at localhost:{port}, type /allow publish {port}"
                self._note(f"A server in the sandbox listens on port {port}. {offer}", "info")
            case e.ApprovalDecided() if message.answer.by == "user":
                self._final += views.answer(message, width)
                self._answered = message.question.item_id
            case e.Retrying(text):
                self._end_stream()
                self._streamed.clear()
                self._note(text, "warning")
            case e.Notice(text, level):
                self._note(text, level)
            case e.TurnCompleted() | e.TurnFailed():
                self._end_turn(message)
            case e.FilesChanged(paths, "turn", unseen):
                hidden = [f"Not shown by git status: {views.one_line(listed(unseen, 5))}"] * bool(unseen)
                total = f"{count(len(paths) + len(unseen), 'file')} changed · /diff · /undo"
                self._block([Text(line, FAINT) for line in (*hidden, total)])
            case Facts():
                self._block(views.facts(message, width))
            case Patch(text):
                self._block(views.patch(text, width))
            case Dialog(subject=e.Question() as asked):
                self._end_stream()
                self._block(views.question(asked, width, self.height, self._workspace()))
            case Dialog(subject=Facts() as subject):
                self._block(views.facts(subject, width))

    def _subagent_event(self, wrapped: e.SubagentEvent) -> None:
        match wrapped.event:
            case e.ItemStarted(item) if wrapped.item_id in self._subagents:
                agent, calls, _ = self._subagents[wrapped.item_id]
                self._subagents[agent.id] = agent, calls + 1, views.activity(item, self._workspace())
            case e.SandboxDenied(denial):
                self._denial(denial, f"{views.one_line(wrapped.name)}: ")
            case e.Notice(text) | e.Retrying(text):
                self._note(f"{wrapped.name}: {text}", "warning")
            case e.ApprovalDecided() as decided:
                self.feed(decided)

    def _denial(self, denial: Denial, whose: str = "") -> None:
        if self._is_new(text := whose + views.denial(denial, self._workspace())):
            self._end_reads()
            self._final += views.marked("⊘", WARY, Text(text, WARY), self.width)

    def _block(self, lines: Iterable[Text]) -> None:
        self._end_reads()
        self._final += [Text(), *lines]
        self._answered = ""

    def _end_reads(self) -> None:
        def whole() -> Iterable[Text]:
            for item in reads:
                yield from views.command(item, self.width)
                yield from views.output(views.output_lines(item.aggregated_output), self.width, whole=True)

        reads, self._reads = self._reads, []
        if reads:
            self._block(views.reads(reads, self._workspace(), self.width))
            self._unfold = whole

    def _is_new(self, notice: str) -> bool:
        self._notices[notice] += 1
        return self._notices[notice] == 1

    def _end_repeats(self) -> None:
        if lines := views.repeats(self._notices, self.width):
            self._block(lines)
        self._notices.clear()

    def _note(self, text: str, level: str) -> None:
        mark, style = ("!", WARY) if level == "warning" else ("•", "")
        if self._is_new(text := views.shorten(text, self._workspace())):
            self._block(views.marked(mark, style or ACCENT, words(text, style), self.width))

    def _prompt(self, text: str) -> None:
        def draw(text: str) -> list[Text]:
            return views.marked(PROMPT, f"bold {ACCENT}", words(text, "bold"), self.width)

        self._end_repeats()
        lines = text.split("\n")
        self._block(draw("\n".join(lines[:PROMPT_LINES])))
        self._fold(len(lines) - PROMPT_LINES, lambda: draw(text))

    def _fold(self, hidden: int, whole: Callable[[], Iterable[Text]]) -> None:
        if hidden > 0:
            self._final.append(views.folded(hidden))
            self._unfold = whole

    def _write(self, item_id: str, kind: str, text: str) -> None:
        if not self._stream or self._stream[:2] != (item_id, kind):
            self._end_stream()
            self._stream = item_id, kind, MarkdownStream(_STYLES[kind])
        self._add_streamed(self._stream[2].feed(text, self.width))

    def _add_streamed(self, lines: list[Text]) -> None:
        if lines and not self._stream_shown:
            self._stream_shown = True
            self._block(())
        self._final += lines

    def _end_stream(self) -> None:
        if self._stream:
            self._add_streamed(self._stream[2].finish(self.width))
        self._stream, self._stream_shown = None, False

    def _end_turn(self, ending: e.TurnCompleted | e.TurnFailed) -> None:
        self._end_stream()
        self._streamed.clear()
        self._running.clear()
        self._subagents.clear()
        self._only_read.clear()
        self._end_reads()
        self._end_repeats()
        if isinstance(ending, e.TurnFailed) and ending.cause == "interrupted":
            self._block(views.marked("■", WARY, Text("Stopped. Say what to do next.", WARY), self.width))
        elif isinstance(ending, e.TurnFailed):
            self._block(views.marked("✗", BAD, words(ending.message, BAD), self.width))

    def _item(self, item: e.Item) -> None:
        self._end_stream()
        width = self.width
        match item:
            case e.AgentMessage() | e.Reasoning():
                kind = "message" if isinstance(item, e.AgentMessage) else "reasoning"
                self.answer = item.text if kind == "message" else self.answer
                if kind not in self._streamed:
                    self._write(item.id, kind, item.text)
                    self._end_stream()
            case e.CommandExecution(status="declined") | e.FileChange(status="declined") if (
                item.id == self._answered
            ):
                pass  # the question and its answer say it all
            case e.CommandExecution() if item.id in self._only_read and _went_well(item):
                self._reads.append(item)
            case e.CommandExecution():
                self._command(item)
            case e.FileChange():
                self._changes(item)
            case e.Subagent():
                self._block([views.subagent(item, width)])
                self._output(
                    item.answer, OUTPUT_LINES, lambda: views.marked("•", ACCENT, words(item.task), self.width)
                )
            case e.McpToolCall() | e.FunctionCall():
                self._block(views.tool_call(item, width))
                self._output(item.result, OUTPUT_LINES, lambda: views.tool_call(item, self.width))
            case e.WebSearch():
                self._block(views.marked("•", ACCENT, words(f"Searched the web for {item.query}"), width))
            case e.TodoList():
                self._block(views.plan(item, width))

    def _command(self, item: e.CommandExecution) -> None:
        self._block(views.command(item, self.width, COMMAND_LINES))
        most = FAILED_OUTPUT_LINES if item.status == "failed" else OUTPUT_LINES
        self._output(item.aggregated_output, most, lambda: views.command(item, self.width))
        self._final += views.command_ending(item)

    def _output(self, text: str, most: int, heading: Callable[[], list[Text]]) -> None:
        lines = views.output_lines(text)

        def whole() -> list[Text]:
            return heading() + views.output(lines, self.width, whole=True)

        shown = lines if len(lines) == most + 1 else lines[-most:]
        self._unfold = whole  # also when only the command, or the end of a line, was cut
        self._fold(len(lines) - len(shown), whole)
        # An error is worth its whole line.
        wrapped = most == FAILED_OUTPUT_LINES and all(len(line) < 3 * self.width for line in shown)
        self._final += views.output(shown, self.width, whole=wrapped)

    def _changes(self, item: e.FileChange) -> None:
        if item.status != "completed":
            error = views.shorten(item.error.partition("\n")[0], self._workspace())
            problem = words(f"The patch was not applied. {error}", WARY)
            self._block(views.marked("✗", WARY, problem, self.width))
            return
        approved = item.id == self._answered

        def draw(most: int | None) -> Iterable[Text]:
            for change in item.changes:
                heading, lines = views.change(change, self._workspace(), self.width)
                limit = 0 if most and (approved or change.kind == "delete") else most
                drawn = views.diff(lines, self.width)
                yield from (*heading, *islice(drawn, limit))
                if limit and next(drawn, None):
                    yield views.folded(max(1, len(lines) - limit))

        self._block(draw(DIFF_LINES))
        self._unfold = lambda: draw(None)


def _went_well(item: e.CommandExecution) -> bool:
    """A search that finds nothing exits with 1, and says nothing."""
    return item.status == "completed" or (item.exit_code == 1 and not item.aggregated_output)
