"""The descriptors between us and one command."""

import errno
import fcntl
import os
import sys
import threading
from collections import deque

from sandbox.backends.base import Launcher
from sandbox.ipc import protocol
from sandbox.ipc.client import ChildLost
from sandbox.values import DEVNULL, PIPE, STDOUT

_SAME_ENCODING = sys.getfilesystemencoding() == "utf-8"
PIPE_SIZE = 1 << 16  # Linux's default


def launcher_text(text: str) -> str:
    """The launcher always speaks UTF-8. This gives it the bytes that we mean under any other locale."""
    return text if _SAME_ENCODING else os.fsencode(text).decode(errors="surrogateescape")


def enlarge(pipe: int, size: int) -> None:
    """Halves the time that a flood of output takes. Only for a pipe that has filled: users have a quota."""
    if sys.platform == "linux":
        try:
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, size)
        except OSError:
            pass  # the quota is used up, and the pipe works as it is


class Streams:
    def __init__(
        self, stdin: int, stdout: int, stderr: int, tty: bool | tuple[int, int], wakes: bool
    ) -> None:
        """On a terminal, each stream that is not a descriptor of the caller's is that terminal."""
        self.size = (24, 80) if isinstance(tty, bool) else tty
        self.theirs: list[int] = []  # what the launcher is sent
        self.readers: dict[int, int] = {}  # ours: 0 for stdout, 1 for stderr
        self.wakers: tuple[int, ...] = ()
        self._lock = threading.Lock()
        self._given_away: list[int] = []
        self._writer = self._wake = -1
        self._input: deque[memoryview] = deque()
        self._ending = False
        self._tty = bool(tty)
        try:
            first, second = self._plan(stdin, 0), self._plan(stdout, 1)
            self.stdio = first, second, second if stderr == STDOUT else self._plan(stderr, 2)
            if wakes or tty or stdin == PIPE:
                woken, self._wake = os.pipe()
                self.wakers = (woken,)
                os.set_blocking(self._wake, False)
        except BaseException:
            self.close()
            raise

    def _plan(self, choice: int, number: int) -> int:
        if choice >= 0:
            self.theirs.append(choice)
        elif self._tty:
            return protocol.TERMINAL
        elif choice == DEVNULL:
            return protocol.NULL
        elif choice == PIPE:
            ours, theirs = os.pipe() if number else os.pipe()[::-1]
            self._given_away.append(theirs)
            self.theirs.append(theirs)
            self._own(ours, number)
        else:
            raise ValueError("a stream is PIPE, DEVNULL or a descriptor; stderr may also be STDOUT")
        return len(self.theirs) - 1

    def _own(self, fd: int, number: int) -> None:
        os.set_blocking(fd, False)
        if number:
            self.readers[fd] = number - 1
        else:
            self._writer = fd

    def started(self, fds: list[int]) -> None:
        """`fds` came with the launcher's answer: the terminal's master, if there is one."""
        protocol.close_all(self._given_away)
        self._given_away = []
        if fds and self._tty:
            self._own(master := fds.pop(), 1)
            self._own(os.dup(master), 0)
        protocol.close_all(fds)

    def wake(self) -> None:
        with self._lock:
            try:
                if self._wake >= 0:
                    os.write(self._wake, b".")
            except BlockingIOError:
                pass  # it has plenty of reasons to wake

    def queue(self, data: bytes) -> None:
        with self._lock:
            if self._writer < 0 or self._ending:
                raise BrokenPipeError(errno.EPIPE, "its input is closed")
            self._input.append(memoryview(bytes(data)))
        self.wake()

    def end_input(self) -> None:
        with self._lock:
            if self._tty:
                self._input.append(memoryview(b"\x04"))
            else:
                self._ending = True
        self.wake()

    def flush(self) -> int | None:
        """Writes what fits. Returns the descriptor to wait on, if input is left."""
        with self._lock:
            try:
                while self._input and self._writer >= 0:
                    rest = self._input[0] = self._input[0][os.write(self._writer, self._input[0]) :]
                    if not rest:
                        self._input.popleft()
            except BlockingIOError:
                return self._writer
            except OSError:
                self._ending = True  # it has stopped reading
            if self._ending and self._writer >= 0:
                os.close(self._writer)
                self._writer = -1
                self._input.clear()
        return None

    def writers(self) -> list[int]:
        """The descriptor that input is queued for, if any is."""
        with self._lock:
            return [self._writer] if self._input and self._writer >= 0 else []

    def resize(self, rows: int, columns: int) -> None:
        import termios

        with self._lock:
            if self._tty and self._writer >= 0:
                termios.tcsetwinsize(self._writer, (rows, columns))

    def close(self, launcher: Launcher | None = None) -> None:
        """Output that a leftover process still holds goes to `launcher`, which discards what comes."""
        try:
            if launcher and self.readers:
                launcher.send(("drain",), list(self.readers)).close()
        except ChildLost:
            pass  # Its processes have gone with it.
        with self._lock:
            held = (*self._given_away, *self.readers, *self.wakers, self._writer, self._wake)
            protocol.close_all([fd for fd in held if fd >= 0])
            self._given_away, self.readers, self.wakers = [], {}, ()
            self._writer = self._wake = -1
