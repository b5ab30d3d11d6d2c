"""The user's terminal, while a command holds it and we may have a question to put on it.

The command must not answer or alter the question. So its output waits, the terminal's display state is
reset, and keys count only after a pause in which typed-ahead keys and the terminal's replies have arrived.
"""

import os
import select
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

QUIET_SECONDS = 0.5
_RESET = (
    b"\x18\x1b\\"  # ends an unfinished escape sequence
    b"\x1b[?2026l"  # resumes drawing
    b"\x1b[!p\x1b[m\x0f\x1b(B\x1b[?7h"  # plain style, the usual character set, long lines wrap
    b"\x1b]104\x07\x1b]110\x07\x1b]111\x07"  # the default colours
    b"\x1b[r\x1b[999B\r\n\x1b[J"  # the whole screen scrolls, and we start below all that is on it
)
_FOCUS_AND_MOUSE = (b"\x1b[I", b"\x1b[O", b"\x1b[<", b"\x1b[M")


def write(fd: int, data: bytes) -> bool:
    """False if the reader is gone."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])
        except OSError:
            return False
    return True


class Console:
    """Every method is safe from any thread."""

    def __init__(self) -> None:
        self._screen = threading.Lock()  # held for the whole of a question
        self._settled = threading.Event()  # whether we have the terminal is known
        self._forward: Callable[[bytes], None] | None = None
        self._keys: SimpleQueue[bytes] | None = None  # while a question is open
        self.asked_seconds = 0.0

    def attach(self, forward: Callable[[bytes], None] | None) -> None:
        """`forward` takes the keys that are the command's. With None, every question is refused."""
        self._forward = forward
        self._settled.set()
        if not forward:
            self.refuse()

    def show(self, fd: int, output: bytes) -> bool:
        with self._screen:
            return write(fd, output)

    def typed(self, data: bytes) -> None:
        if keys := self._keys:
            keys.put(data)
        elif forward := self._forward:
            forward(data)

    def refuse(self) -> None:
        """Answers the open question, if there is one."""
        if keys := self._keys:
            keys.put(b"")

    def await_answer(self) -> None:
        with self._screen:
            pass

    def confirm(self, text: str, prompt: str) -> bool:
        """Shows `text`, which the caller has escaped. Only `y` or `yes`, then Enter, is a yes."""
        self._settled.wait()
        with self._screen:
            keys = self._keys = SimpleQueue()
            began = time.monotonic()
            try:
                if not self._forward or not write(1, _RESET + text.replace("\n", "\r\n").encode()):
                    return False
                asked = self._await_quiet(keys) and write(1, f"{prompt} [y/N] ".encode())
                answer = _read_line(keys) if asked else b""
                write(1, b"\r\n")
                return answer.strip().lower() in (b"y", b"yes")
            finally:
                self._keys = None
                self.asked_seconds += time.monotonic() - began

    def _await_quiet(self, keys: SimpleQueue[bytes]) -> bool:
        try:
            while (data := keys.get(timeout=QUIET_SECONDS)) and (forward := self._forward):
                forward(data)
                if b"\x03" in data:
                    break
        except Empty:
            return True
        except BrokenPipeError:
            pass  # the command has ended, so nothing waits for the answer
        return False


def _read_line(keys: SimpleQueue[bytes]) -> bytes:
    """Empty after any control key but Enter and Backspace."""
    line = b""
    while data := keys.get():
        for key in b"" if data.startswith(_FOCUS_AND_MOUSE) else data:
            if key in b"\r\n":
                return line
            if key in b"\x7f\b":
                write(1, b"\b \b" * bool(line))
                line = line[:-1]
            elif 0x20 <= key < 0x7F:
                write(1, bytes([key]))
                line += bytes([key])
            else:
                return b""
    return b""
