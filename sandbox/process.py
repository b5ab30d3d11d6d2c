"""A running command: its input, its output and its end."""

import _signal  # type: ignore[import-not-found]
import _socket
import errno
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from sandbox.common import threads
from sandbox.explain.from_output import NO_UDP, explain
from sandbox.ipc import protocol
from sandbox.ipc.client import ChildLost
from sandbox.kernel import tags
from sandbox.runtime import streams
from sandbox.runtime.output import Output
from sandbox.runtime.pool import Lease, Pool
from sandbox.values import Denial, Result

if TYPE_CHECKING:
    from sandbox.redaction import Redactor

Sink = Callable[[bytes], object]

_SHELLS = ("/bin/bash", "bash", "/bin/sh")
_CHUNK = 1 << 18
_SCRIPT_PIECE = 30_000  # characters. Linux takes 128 KiB in one argument
_GRACE = 0.02  # seconds for a leftover process to finish what it was printing, as in `cmd > >(tee log)`
_LAST_READS = 64  # empties a pipe or a terminal, yet ends under a flood
_MAX_DENIALS = 100
_NO_UDP = (b"rotocol not supported", b"EPROTONOSUPPORT", b"a usable wildcard IP")  # the last is Gradle's
_NO_ROOM = (b"emporarily unavailable", b"annot fork", b"start new thread", b"EAGAIN")


class Process:
    """Made by `Sandbox.spawn`. Every method is safe from any thread."""

    def __init__(
        self,
        args: str | tuple[str, ...],
        cwd: str,
        pool: Pool,
        lease: Lease,
        limit: int | None,
        redact: "Redactor | None",
    ) -> None:
        self.args = args
        self.returncode: int | None = None
        self.tag = lease.tag
        self.awaited = False  # someone is in `collect`, or must soon be, as nothing else moves it along
        self.tee: Sink | None = None  # gets all output as it comes, between calls to `collect` too
        self._argv: tuple[str, ...] = ()
        self._deadline = 0.0  # once it is interrupted
        self._cwd, self._pool, self._lease = cwd, pool, lease
        self._outputs = Output(limit), Output(limit)
        self._redacted = (redact.stream(), redact.stream()) if redact else ()
        self._denials: dict[Denial, None] = {}
        self._ended = threading.Event()
        self._collecting = threading.Lock()
        self._drainer: threading.Thread | None = None
        self._drainer_must_stop = False  # `collect` wants the drainer to stop

    def start(
        self, env: dict[str, str], ends: streams.Streams, drain: bool, on_exit: Callable[["Process"], None]
    ) -> None:
        self._env, self._streams, self._drains, self._on_exit = env, ends, drain, on_exit
        self.awaited = not drain
        if isinstance(self.args, str):
            for shell in _SHELLS:
                try:
                    self._spawn((shell, "-c", self.args), env)
                    break
                except FileNotFoundError as error:
                    if error.filename != shell or shell == _SHELLS[-1]:
                        raise
        else:
            self._spawn(self.args, env)
        self._drain_in_background()

    def _spawn(self, argv: tuple[str, ...], env: dict[str, str]) -> None:
        launcher, ends = self._lease.active.launcher, self._streams
        self._argv = argv = _within_limit(argv)
        words, cwd = [*map(streams.launcher_text, argv)], streams.launcher_text(self._cwd)
        self._channel = launcher.send(
            ("spawn", self.tag, words, env, cwd, ends.stdio, ends.size), ends.theirs
        )
        try:
            ends.started(launcher.receive(self._channel)[2])
        except ChildLost:
            # The command may have run, and killed the launcher. It ends as killed, and is never repeated.
            ends.started([])
            self._channel.close()
            self._channel, closed = _socket.socketpair()
            closed.close()
        except BaseException as error:
            self._channel.close()
            if not isinstance(error, OSError):
                self.kill()
            raise

    def collect(
        self, timeout: float | None = None, on_output: Sink | None = None, on_stderr: Sink | None = None
    ) -> Result:
        """Waits for the exit, or that long, and returns what is new since the last call. Never kills.

        `on_output` gets each piece as it comes, from stderr too unless `on_stderr` is given.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        sinks = on_output, on_stderr or on_output
        with self._collecting:
            self.awaited = True
            try:
                self._stop_drainer()
                for output, sink in zip(self._outputs, sinks, strict=True):
                    if sink and (backlog := output.peek()[0]):
                        sink(backlog)
                self._pump(deadline, sinks)
                for index, stream in enumerate(self._redacted if self.returncode is None else ()):
                    self._deliver(index, stream.release(self._env.values()), sinks)
                (stdout, omitted), (stderr, more) = (output.take() for output in self._outputs)
                returncode = self.returncode
            finally:
                self.awaited = not self._drains
                self._drain_in_background()
        return Result(self.args, returncode, stdout, stderr, self._explain(stdout, stderr), omitted + more)

    def wait(self, timeout: float | None = None) -> int | None:
        """The exit code, or None if it still runs after `timeout`. The output stays for `collect`."""
        self._ended.wait(timeout)
        return self.returncode

    def write(self, data: bytes) -> None:
        """Queues input, and never blocks. Raises BrokenPipeError if the input is closed."""
        self._streams.queue(data)

    def close_stdin(self) -> None:
        """After what is queued. On a terminal this types Ctrl-D."""
        self._streams.end_input()

    def resize(self, rows: int, columns: int) -> None:
        self._streams.resize(rows, columns)

    def send_signal(self, number: int) -> None:
        """To its process group, as a terminal would."""
        self._lease.active.signal(self.tag, number)

    def kill(self) -> None:
        """Kills it and all that it started, also what it left in the background."""
        self.send_signal(_signal.SIGKILL)
        if self._pool.shared:
            self._pool.shared.withdraw(self.tag)

    def interrupt(self) -> None:
        """Stops it as Ctrl-C would, so that git and its hooks clean up. Within two seconds, kills the rest.

        It does not wait. The rest of a script never runs.
        """
        if self._deadline or self.returncode is not None:
            self.kill()
        else:
            self.ask_to_stop()
            threads.start("interrupt", self._kill_after_clean_up)

    def ask_to_stop(self) -> None:
        """The first half of `interrupt`, for a caller that does the killing."""
        self._deadline = time.monotonic() + tags.CLEAN_UP_SECONDS
        if self._pool.shared:
            self._pool.shared.withdraw(self.tag)
        self._lease.active.interrupt(self.tag, self._argv)

    def waits_on(self) -> tuple[list[int], list[int]]:
        """For an event loop: the descriptors to read and to write. Call `advance` when one is ready."""
        ends = self._streams
        return [*ends.readers, self._channel.fileno()], ends.writers()

    def advance(self) -> list[bytes]:
        """Moves what is ready, and returns the output among it, which also stays for `collect`."""
        pieces: list[bytes] = []
        with self._collecting:
            self._pump(time.monotonic(), (pieces.append, pieces.append))
        return pieces

    def _kill_after_clean_up(self) -> None:
        if sys.platform == "linux":
            tags.await_clean_up(self.tag, self._deadline)
        else:  # There are no tags by which to find its processes.
            self._ended.wait(tags.CLEAN_UP_SECONDS)
        self.kill()

    def add_denial(self, denial: Denial) -> None:
        if len(self._denials) < _MAX_DENIALS:
            self._denials[denial] = None

    def _explain(self, stdout: bytes, stderr: bytes) -> tuple[Denial, ...]:
        found = list(self._denials)
        for denial in found:
            self._denials.pop(denial, None)
        launcher = self._lease.active.launcher
        private = launcher.temp, launcher.home.path if launcher.home else ""
        for output in filter(None, (stderr, stdout)):
            for guess in explain(output, self._lease.permissions, self._cwd, self.args, *private):
                if all((guess.grant or guess.target) != (known.grant or known.target) for known in found):
                    found.append(guess)
        if not launcher.has_udp and any(words in output for output in (stdout, stderr) for words in _NO_UDP):
            found.append(NO_UDP)  # The broker does not report it: every name lookup tries UDP, and goes on.
        return tuple(found)

    def _drain_in_background(self) -> None:
        """Between calls to `collect`, so that a server never blocks on its log."""
        if self._drains and self.returncode is None and not self._drainer:
            self._drainer = threads.start("drain", lambda: self._pump(None, (None, None)))

    def _stop_drainer(self) -> None:
        if self._drainer:
            self._drainer_must_stop = True
            self._streams.wake()
            self._drainer.join()
            self._drainer_must_stop, self._drainer = False, None

    def _pump(self, deadline: float | None, sinks: tuple[Sink | None, Sink | None]) -> None:
        status = self._channel.fileno()
        while self.returncode is None and not self._drainer_must_stop:
            left = None if deadline is None else max(deadline - time.monotonic(), 0)
            if status in self._move(left, sinks, status):
                self._finish(sinks)
            elif left == 0:
                return

    def _move(self, seconds: float | None, sinks: tuple[Sink | None, Sink | None], *also: int) -> list[int]:
        """Waits once, and moves what is ready."""
        ends, poll = self._streams, select.poll()
        for fd in (*ends.readers, *ends.wakers, *also):
            poll.register(fd, select.POLLIN)
        if (writer := ends.flush()) is not None:
            poll.register(writer, select.POLLOUT)
        ready = [fd for fd, _ in poll.poll(None if seconds is None else min(seconds, 3600) * 1000)]
        for fd in ready:
            if fd in ends.wakers:
                os.read(fd, _CHUNK)
            elif fd in ends.readers:
                index = ends.readers[fd]
                if data := self._read(fd):
                    self._deliver(index, self._redacted[index].feed(data) if self._redacted else data, sinks)
        return ready

    def _deliver(self, index: int, data: bytes, sinks: tuple[Sink | None, Sink | None]) -> None:
        if data:
            self._outputs[index].add(data)
            if self.tee:
                self.tee(data)
            if sink := sinks[index]:
                sink(data)

    def _read(self, fd: int) -> bytes:
        try:
            if data := os.read(fd, _CHUNK):
                if len(data) == streams.PIPE_SIZE:
                    streams.enlarge(fd, _CHUNK)
                return data
        except OSError as error:
            if error.errno == errno.EAGAIN:
                return b""
        del self._streams.readers[fd]
        os.close(fd)
        return b""

    def _finish(self, sinks: tuple[Sink | None, Sink | None]) -> None:
        launcher, ends = self._lease.active.launcher, self._streams
        code, note = -_signal.SIGKILL, b""
        try:
            try:
                code, note, fds = launcher.receive(self._channel)
                protocol.close_all(fds)
            except (ChildLost, OSError):
                self.kill()  # nobody is left to say how it ends
            if self._deadline or code in (-_signal.SIGINT, 128 + _signal.SIGINT):
                tags.await_clean_up(self.tag, self._deadline or time.monotonic() + tags.CLEAN_UP_SECONDS)
            if self._deadline:
                self.kill()
            grace, reads = time.monotonic() + _GRACE, 0
            while ends.readers and ((left := grace - time.monotonic()) > 0 or reads < _LAST_READS):
                if not self._move(max(left, 0), sinks):
                    break
                reads += 1
            for index, stream in enumerate(self._redacted):
                self._deliver(index, stream.feed(b"", last=True), sinks)
            if any(words in output.end() for output in self._outputs for words in _NO_ROOM):
                self._pool.enforce_limits()  # the kernel may have refused it before the watchdog looked
        finally:
            self._channel.close()
            ends.close(launcher)
            try:
                self._pool.release(self._lease, spawned=True, idle=note == protocol.IDLE)
            finally:
                self._on_exit(self)
                self.returncode = code
                self._ended.set()


def _within_limit(argv: tuple[str, ...]) -> tuple[str, ...]:
    """Passes a long script in several arguments, which the shell joins."""
    is_script = len(argv) == 3 and argv[1] in ("-c", "-lc") and argv[0].endswith("sh")
    if not is_script or len(script := argv[2]) <= _SCRIPT_PIECE:
        return argv
    pieces = [script[start : start + _SCRIPT_PIECE] for start in range(0, len(script), _SCRIPT_PIECE)]
    joined = "".join(f"${{{number + 1}}}" for number in range(len(pieces)))
    return (*argv[:2], f'eval "set --; {joined}"', argv[0], *pieces)
