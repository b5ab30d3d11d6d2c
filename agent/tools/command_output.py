"""What the model sees of a command's output. If that is not all, the whole is kept in the sandbox's temp."""

import os
import re
import threading
from collections import deque

from sandbox import Sandbox, SandboxError
from sandbox.runtime.output import Output

MAX_LOG_BYTES = 4 << 20  # the temp folder may be memory, and writing more would slow the step
MAX_LOGS = 8
_LONGEST_LINE = 1 << 16
_REDRAWS = 3  # in one line. Terminals and prompts redraw once or twice, with no progress bar
_TO_LINE_START = re.compile(rb"(?:\r|\x1b\[[01]?G)+")
_LONE_RETURN = re.compile(rb"\r[^\r\n]")
_FIRST_COLUMN = re.compile(rb"\x1b\[[01]?G")
_CONTROL = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")


def fold_progress(text: bytes) -> bytes:
    """Of a line that is drawn again and again, keeps the last state that shows anything."""
    return b"\n".join(map(_last_state, text.split(b"\n"))) if _redraws(text) else text


def _redraws(text: bytes) -> bool:
    """Each `in` is many times faster than the search after it."""
    returns = b"\r" in text and _LONE_RETURN.search(text)
    return bool(returns or (b"\x1b" in text and _FIRST_COLUMN.search(text)))


def _last_state(line: bytes) -> bytes:
    states = _TO_LINE_START.split(line)
    if len(states) <= _REDRAWS:
        return line
    shown = next((state for state in reversed(states) if _CONTROL.sub(b"", state).strip()), b"")
    return shown if states[-1] else shown + b"\r"


class Log:
    """One output in full, as far as the limit and the disk allow."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.path, self.size, self.whole = path, 0, True
        self._file = open(descriptor, "wb", buffering=0)  # noqa: SIM115 - `discard` and `close` close it
        self._lock = threading.Lock()

    def add(self, data: bytes) -> None:
        with self._lock:
            try:
                written = self._file.write(data[: MAX_LOG_BYTES - self.size]) if self.whole else 0
            except OSError:  # the temp folder is full
                written = 0
            self.size += written
            self.whole &= written == len(data)

    def discard(self) -> None:
        """By descriptor, since a command may have moved the file."""
        with self._lock, self._file as file:
            self.size, self.whole = 0, False
            try:
                file.truncate(0)
                os.pwrite(file.fileno(), b"This output is no longer kept.\n", 0)
            except OSError:
                pass  # there is no room even for that

    def close(self) -> None:
        with self._lock:
            self.whole = False
            self._file.close()


class Logs:
    """A thread's last few logs."""

    def __init__(self, box: Sandbox) -> None:
        self._box = box
        self._lock = threading.Lock()
        self._kept: deque[Log] = deque()

    def new(self) -> Log | None:
        name = f"output-{os.urandom(3).hex()}.log"
        try:
            if not self._box.permissions.confined:  # it has no temp folder that goes with it
                return None
            log = Log(f"{self._box.enforcement.temp}/{name}", self._box.create_temp_file(name))
        except (OSError, SandboxError):  # the command's own result matters more
            return None
        with self._lock:
            self._kept.append(log)
            if len(self._kept) > MAX_LOGS:
                self._kept.popleft().discard()
        return log

    def close(self) -> None:
        with self._lock:
            while self._kept:
                self._kept.pop().close()


class CommandOutput:
    """`add` is given each piece, already redacted, and may be called from any thread."""

    def __init__(self, logs: Logs, limit: int) -> None:
        self._logs, self._limit = logs, limit
        self._lock = threading.Lock()
        self._begin()

    def _begin(self) -> None:
        self._shown = Output(self._limit)
        self._line = b""  # the last, which may yet be redrawn
        self._size, self._folded = 0, False
        self._unlogged: list[bytes] = []
        self._log: Log | None = None

    def add(self, data: bytes) -> None:
        with self._lock:
            if self._size <= self._limit:
                self._unlogged.append(data)
                if self._size + len(data) > self._limit:
                    self._start_log()
            elif self._log:
                self._log.add(data)
            self._size += len(data)
            self._show(data)

    def _show(self, data: bytes) -> None:
        if len(data) >= _LONGEST_LINE and not _redraws(data):  # a flood, which is not copied
            self._add_folded(self._line)
            self._shown.add(data)
            self._line = b""
            return
        lines, newline, self._line = (self._line + data).rpartition(b"\n")
        self._add_folded(lines + newline)
        if len(self._line) >= _LONGEST_LINE:
            old, self._line = self._line[: -_LONGEST_LINE // 2], self._line[-_LONGEST_LINE // 2 :]
            if fold_progress(self._line) == self._line:
                self._add_folded(old)  # otherwise it has been drawn over

    def _add_folded(self, text: bytes) -> None:
        if not text:
            return
        folded = fold_progress(text)
        self._folded |= len(folded) < len(text)
        self._shown.add(folded)

    def take(self) -> tuple[str, str]:
        """What has come since the last call, and a note for the model if that is not all of it."""
        with self._lock:
            self._add_folded(self._line)
            text, omitted = self._shown.take()
            if self._folded and self._unlogged:
                self._start_log()
            note = "The output is cut." if omitted else "Progress bars are folded." if self._folded else ""
            if note and (log := self._log) and log.size:
                part = "All of it is" if log.whole else f"Its first {log.size} bytes are"
                note += f" {part} in {log.path}"
            self._begin()
        return text.decode(errors="replace"), note

    def _start_log(self) -> None:
        self._log = self._logs.new()
        if self._log:
            self._log.add(b"".join(self._unlogged))
        self._unlogged = []
