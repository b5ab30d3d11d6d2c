"""The terminal itself: final lines go to the scrollback, and a small area below them is redrawn."""

import asyncio
import base64
import os
import sys
import time
from collections.abc import Callable

from prompt_toolkit import ANSI, Application
from prompt_toolkit.application import run_in_terminal
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import ThreadedCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_completions, is_searching
from prompt_toolkit.layout import ConditionalContainer, Dimension, HSplit, Layout, VerticalAlign, Window
from prompt_toolkit.layout.controls import BufferControl, FormattedTextControl
from prompt_toolkit.layout.menus import CompletionsMenu
from prompt_toolkit.output import ColorDepth, create_output
from prompt_toolkit.styles import Style
from prompt_toolkit.widgets import SearchToolbar
from rich.text import Text

from agent import events as e
from agent.context.repository import git_state
from agent.frontends.terminal import keys, views
from agent.frontends.terminal.asking import QUIET_SECONDS, Asking
from agent.frontends.terminal.channel import Channel, Clear, Copy, Dialog, Draft, Message
from agent.frontends.terminal.completion import Completions, Recall
from agent.frontends.terminal.driver import EXPECTED, Driver
from agent.frontends.terminal.paint import ACCENT, BAD, FAINT, PROMPT, ansi, clip
from agent.frontends.terminal.paste import PasteAwareInput
from agent.frontends.terminal.programs import Programs
from agent.frontends.terminal.transcript import Transcript
from agent.text import dollars, printable
from sandbox.common import files

FRAME_SECONDS, TICK_SECONDS = 1 / 40, 0.125
LONG_TURN_SECONDS = 20  # the bell rings at the end of one
INPUT_LINES = 10
SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧"
STYLE = {
    "prompt": "bold ansicyan",
    "completion-menu": "bg:default fg:default",
    "completion-menu.completion.current": "bg:default fg:ansicyan bold reverse",
    "completion-menu.meta.completion": "bg:default fg:ansibrightblack",
    "completion-menu.meta.completion.current": "bg:default fg:ansicyan",
}


class _Application(Application[None]):
    """After a resize, erases the whole redrawn area, which a narrower terminal has rewrapped to more rows."""

    _columns = 0

    def _on_resize(self) -> None:
        self.invalidate()

    def follow_resize(self, columns: int) -> None:
        before, self._columns = self._columns, columns
        if not (drawn := self.renderer.last_rendered_screen) or not 0 < columns < before:
            return
        if "XTERM_VERSION" not in os.environ or "TMUX" in os.environ:  # xterm cuts long rows instead
            cursor = drawn.get_cursor_position(self.layout.current_window)
            rows = (drawn.data_buffer[row].items() for row in range(cursor.y))
            ends = [max((x for x, cell in row if cell.char != " "), default=0) for row in rows]
            self.output.cursor_up(sum(end // columns for end in (*ends, cursor.x)))
        self.renderer.erase()


class Screen:
    def __init__(self, driver: Driver, channel: Channel) -> None:
        self.driver, self._channel = driver, channel
        self.transcript = Transcript(driver.workspace)
        self.asking: Asking | None = None
        self.flash = ""  # replaces the status line for a moment
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._set_aside = ""  # the draft, while the input searches a list
        self._live, self._status = ANSI(""), ANSI("")
        self._turn_began = 0.0
        self.buffer = Buffer(
            history=Recall(driver),
            completer=ThreadedCompleter(Completions(driver)),
            complete_while_typing=Condition(lambda: not self.asking),
        )
        self.app = _Application(
            self._layout(),
            Style.from_dict(STYLE),
            key_bindings=keys.bindings(self),
            erase_when_done=True,
            min_redraw_interval=FRAME_SECONDS,
            color_depth=ColorDepth.DEPTH_1_BIT if os.environ.get("NO_COLOR") else ColorDepth.DEPTH_4_BIT,
            before_render=self._update,
            input=PasteAwareInput(sys.stdin),
            output=create_output(),
        )
        self.app.output.enable_cpr = False  # type: ignore[attr-defined]  # nothing is placed by its row
        self.app.ttimeoutlen, self.app.timeoutlen = 0.03, 0.05  # how long Esc waits to be part of a sequence
        self.app.key_processor.after_key_press += self._after_key

    def run(self) -> None:
        self._channel.wake = self.app.invalidate
        self.start_line()
        self.app.run(set_exception_handler=False)
        self.asking = None
        self._update(self.app)

    def start_line(self) -> None:
        """Keeps the redrawn area off the top row: tmux copies what is erased there to the scrollback."""
        self.app.output.write_raw("\n")

    def clear(self) -> None:
        self.app.renderer.clear()
        self.start_line()

    async def edit_draft(self) -> None:
        try:
            text = await run_in_terminal(lambda: self._programs().edit(self.buffer.text), in_executor=True)
            self.buffer.document = Document(text)
        except EXPECTED as error:
            self._channel.post(e.Notice(str(error)))

    def _programs(self) -> Programs:
        session = self.driver.session
        return Programs(session.policy.permissions if session else self.driver.given.permissions)

    def _copy(self) -> str:
        if not (text := printable(self.transcript.answer)):
            return "There is no answer to copy yet."
        if self._programs().copy(text):
            return "Copied the last answer."
        self.app.output.write_raw(f"\x1b]52;c;{base64.b64encode(text.encode()).decode()}\x07")
        return "Sent the last answer to the terminal's clipboard, which some terminals ignore."

    def _act_on(self, message: Message) -> None:
        match message:
            case Draft(text):
                self.buffer.document = Document("\n".join(filter(None, (text, self.buffer.text))))
            case Copy():
                self.transcript.feed(e.Notice(self._copy(), "info"))
            case Clear():
                self.transcript.take()
                self.clear()
            case e.TurnStarted():
                self._turn_began = time.monotonic()
            case e.TurnFailed("interrupted"):
                pass  # the user is here
            case e.TurnCompleted() | e.TurnFailed() if (
                time.monotonic() - self._turn_began > LONG_TURN_SECONDS
            ):
                self.app.output.bell()

    def _layout(self) -> Layout:
        search = SearchToolbar(ignore_case=True)
        self._input = Window(
            BufferControl(self.buffer, search_buffer_control=search.control, preview_search=True),
            height=Dimension(min=1, max=INPUT_LINES),
            dont_extend_height=True,
            wrap_lines=True,
            get_line_prefix=lambda line, part: [("class:prompt", "  " if line or part else f"{PROMPT} ")],
        )
        live = Window(FormattedTextControl(lambda: self._live), dont_extend_height=True)
        status = Window(FormattedTextControl(lambda: self._status), height=1)
        menu = CompletionsMenu(max_height=8)
        below = ConditionalContainer(status, ~has_completions & ~is_searching)
        return Layout(HSplit([live, self._input, menu, search, below], align=VerticalAlign.TOP), self._input)

    def _update(self, app: Application[None]) -> None:
        """Before each frame: takes what has arrived, and prints what is final above the redrawn area."""
        if self.driver.finished and app.future and not app.future.done():
            app.exit()
        transcript, size = self.transcript, app.output.get_size()
        transcript.width, transcript.height = size.columns - 1, size.rows
        self.app.follow_resize(size.columns)
        self._close_dialog()
        opened = False
        for message in self._channel.take():
            transcript.feed(message)
            self._act_on(message)
            if isinstance(message, Dialog) and not message.settled.is_set():
                self._open_dialog(message)
                opened = True
                break
        # While a dialog is open nothing is printed, so that it stays next to its keys.
        if (opened or not self.asking) and (lines := transcript.take()):
            app.renderer.erase()
            app.output.write_raw(ansi(lines))
            app.output.flush()
        if not app.is_running:
            return
        if opened:
            self._after_key(None)
        room = size.rows - 3 - min(INPUT_LINES, self.buffer.document.line_count)
        self._live = ANSI(ansi(self._live_lines()[-max(1, room) :]).removesuffix("\n"))
        self._status = ANSI(ansi([clip(self._status_line(), transcript.width)]).removesuffix("\n"))
        if self.driver.busy_since and not self.asking:
            self._later("tick", TICK_SECONDS, app.invalidate)

    def _later(self, name: str, seconds: float, action: Callable[[], None]) -> None:
        if timer := self._timers.get(name):
            timer.cancel()
        self._timers[name] = asyncio.get_running_loop().call_later(seconds, action)

    def show_briefly(self, text: str) -> None:
        self.flash = text
        self.app.invalidate()
        if text:
            self._later("flash", 2, lambda: self.show_briefly(""))

    def _open_dialog(self, dialog: Dialog) -> None:
        self._close_dialog()
        self.asking = Asking(dialog)
        self.buffer.cancel_completion()
        if dialog.searchable:
            self._set_aside, self.buffer.text = self.buffer.text, ""
        elif self.asking.is_question:
            self.app.output.bell()

    def _close_dialog(self) -> None:
        if self.asking and self.asking.dialog.settled.is_set():
            if self.asking.dialog.searchable:
                self.buffer.reset(Document(self._set_aside))
            self.asking = None

    def _after_key(self, _: object) -> None:
        if asking := self.asking:
            asking.armed = False
            self._later("arm", QUIET_SECONDS if asking.is_question else 0, lambda: self._arm(asking))

    def _arm(self, asking: Asking) -> None:
        asking.armed = not (self.buffer.text or asking.explaining or asking.dialog.searchable)
        self.app.invalidate()

    def _live_lines(self) -> list[Text]:
        width, driver = self.transcript.width, self.driver
        if self.asking:
            return [*self.asking.lines(self.buffer.text, width), Text()]
        lines = self.transcript.live()
        if since := driver.busy_since:
            elapsed = time.monotonic() - since
            label = "Stopping" if driver.stopping else "Working" if driver.session else "Starting"
            spinner = SPINNER[int(elapsed / TICK_SECONDS) % len(SPINNER)]
            timing = (f" {views.duration(elapsed)} · Esc stops", FAINT)
            lines += [Text(), Text.assemble((f"{spinner} {label}", ACCENT), timing)]
        lines += [Text(f"  queued: {views.one_line(text[:width])}", FAINT) for text in driver.waiting[-5:]]
        return [*(clip(line, width) for line in lines), Text()]

    def _status_line(self) -> Text:
        if self.flash or self.asking:
            return Text(f"  {self.flash or (self.asking and self.asking.hint(self.buffer.text))}", FAINT)
        if not (session := self.driver.session):
            return Text()
        mode = session.settings.permissions.mode
        parts = [Text(mode, f"bold {BAD}" if mode == "danger-full-access" else FAINT)]
        if session.policy.planning:
            parts = [Text("plan mode", f"bold {ACCENT}")]
        if branch := git_state(session.settings.cwd, files.read):
            parts.append(clip(Text(views.one_line(branch), FAINT), self.transcript.width // 3))
        if known := self.transcript.usage:
            left = max(0, 1 - known.context_tokens / max(known.context_window, 1))
            cached = known.usage.cached_input_tokens / max(known.usage.input_tokens, 1)
            parts += [Text(f"{left:.0%} context left", FAINT), Text(f"{cached:.0%} cached", FAINT)]
            parts += [Text(dollars(known.usage.cost), FAINT)] if known.usage.cost else []
        else:
            parts.append(Text("/help lists commands and keys", FAINT))
        parts.append(Text(views.one_line(session.model.provider.model), FAINT))
        return Text.assemble("  ", Text(" · ", FAINT).join(parts))
