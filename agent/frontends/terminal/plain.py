"""With no terminal to draw on: a line in, lines out, and no escape sequence at all."""

import os
import select
import signal
import sys
import termios
import time
from collections import deque

from agent.events import Notice
from agent.frontends.terminal import views
from agent.frontends.terminal.asking import QUIET_SECONDS
from agent.frontends.terminal.channel import Channel, Copy, Dialog, Option
from agent.frontends.terminal.driver import Driver
from agent.frontends.terminal.paint import unstyled
from agent.frontends.terminal.transcript import Transcript

WIDTH = 100


class Plain:
    """Each line is a message, taken when the turn before it has ended."""

    def __init__(self, driver: Driver, channel: Channel) -> None:
        self._driver, self._channel = driver, channel
        self._transcript = Transcript(driver.workspace, fold_reads=False)
        self._transcript.width, self._transcript.height = WIDTH, sys.maxsize
        self._lines: deque[str] = deque()
        self._partial = bytearray()
        self._ended = sys.stdin is None
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)

    def run(self) -> None:
        driver, prompted = self._driver, False
        self._channel.wake = self._rouse
        signal.signal(signal.SIGINT, lambda *_: driver.interrupt() if driver.busy_since else driver.finish())
        while True:
            finished, idle = (
                driver.finished,
                not driver.busy_since,
            )  # read first: their messages come before them
            self._show()
            if finished or (idle and self._ended and not self._lines):
                return
            if idle and self._lines:
                prompted = False
                if text := self._lines.popleft().strip():
                    driver.submit(text)
                continue
            if idle and not prompted and os.isatty(0):
                prompted = True
                self._print("\n> ")
            self._wait(None)

    def _rouse(self) -> None:
        try:
            os.write(self._wake, b".")
        except BlockingIOError:
            pass  # the pipe is full, so the reader will wake

    def _print(self, text: str) -> None:
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
        sys.stdout.flush()

    def _show(self) -> None:
        for message in self._channel.take():
            self._transcript.feed(message)
            if isinstance(message, Dialog):
                self._ask(message)
            elif isinstance(message, Copy):
                self._transcript.feed(Notice("/copy needs a terminal."))
        self._print(unstyled(self._transcript.take()).replace(" (Ctrl-O)\n", "\n"))

    def _wait(self, seconds: float | None) -> bool:
        """Returns whether there was input."""
        ready, _, _ = select.select([self._woken] if self._ended else [self._woken, 0], [], [], seconds)
        if self._woken in ready:
            os.read(self._woken, 65536)
        if 0 in ready:
            data = os.read(0, 65536)
            self._ended = not data
            self._partial += data or b"\n"
            if not data or b"\n" in data:
                *lines, self._partial = self._partial.split(b"\n")
                self._lines += (line.decode("utf-8-sig", "replace") for line in lines if data or line)
        return 0 in ready

    def _ask(self, dialog: Dialog) -> None:
        options = [option._replace(key=option.key or str(n)) for n, option in enumerate(dialog.options, 1)]
        self._print(unstyled([*self._transcript.take(), *views.options(options, WIDTH)]))
        early = self._let_input_settle()
        while not dialog.settled.is_set():
            self._print("Type a key and Enter; after n, say what to do instead: ")
            while len(self._lines) <= early and not self._ended and not dialog.settled.is_set():
                self._wait(0.2)
            self._print("\n" * (not os.isatty(0) or self._ended))
            if len(self._lines) <= early:
                dialog.settle(None)
            else:
                _answer(dialog, options, self._lines[early])
                del self._lines[early]

    def _let_input_settle(self) -> int:
        """Counts the lines that were begun before the question. They are messages, and never its answer."""
        quiet_at = time.monotonic() + QUIET_SECONDS
        while not self._ended and (left := quiet_at - time.monotonic()) > 0:
            if self._wait(left):
                quiet_at = time.monotonic() + QUIET_SECONDS
        if os.isatty(0):
            termios.tcflush(0, termios.TCIFLUSH)  # half a line that the terminal still holds
        return len(self._lines) + bool(self._partial)


def _answer(dialog: Dialog, options: list[Option], line: str) -> None:
    key, _, words = line.strip().partition(" ")
    for option in options:
        if option.key == key.lower() and (option.wants_words or not words):
            dialog.settle(option.value, words.strip())
    if not key and dialog.searchable:
        dialog.settle(None)
