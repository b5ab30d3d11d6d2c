"""Runs one command in our place: with our input, output, terminal, signals and exit code.

Only pipes are handed over as they are. A file or a terminal of the host's is relayed, because a descriptor
would let the command change the file's mode, or keep reading the terminal behind our back.
"""

import errno
import os
import select
import signal
import stat
import termios
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from tty import setraw

from agent.frontends.console import Console, write
from sandbox.box import Sandbox
from sandbox.common import threads
from sandbox.process import Process
from sandbox.runtime.active_launcher import KILL_SECONDS
from sandbox.values import DEVNULL, PIPE, STDOUT, Result

TIMED_OUT, CANNOT_RUN, NOT_FOUND = 124, 126, 127
_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_KEPT = 1 << 18  # of each stream, to explain denials from

Undo = list[Callable[[], object]]


def run(
    box: Sandbox,
    argv: str | Sequence[str],
    *,
    cwd: str | None = None,
    env: Mapping[str, str | None] | None = None,
    timeout: float | None = None,
    console: Console | None = None,
) -> int:
    """Returns the exit code as a shell gives it. Denials go to `box.on_denial`. Call from the main thread.

    `console` can put questions to the user meanwhile, if both our input and our output are a terminal.
    """
    box.start()
    console = console or Console()
    undo: Undo = []
    try:
        result = _run(box, argv, cwd, env, timeout, console, undo)
    finally:
        console.attach(None)
        for step in reversed(undo):
            step()
    if isinstance(result, OSError):
        write(2, f"{result.filename or argv[0]!r}: {result.strerror}\n".encode(errors="replace"))
        return NOT_FOUND if result.errno == errno.ENOENT else CANNOT_RUN
    for denial in result.denials if box.on_denial else ():
        box.on_denial(denial)  # type: ignore[misc]
    if result.returncode is None:
        return TIMED_OUT
    return result.returncode if result.returncode >= 0 else 128 - result.returncode


def _run(
    box: Sandbox,
    argv: str | Sequence[str],
    cwd: str | None,
    env: Mapping[str, str | None] | None,
    timeout: float | None,
    console: Console,
    undo: Undo,
) -> Result | OSError:
    tty = os.isatty(1)
    typed = tty and _in_foreground(0)
    merged = _status(1) and _status(2) and os.path.sameopenfile(1, 2)
    direct = _is(1, stat.S_ISFIFO) and not merged  # the other streams pass through us, to explain denials
    stderr = STDOUT if merged else _relay_stderr(console, undo) if tty else PIPE
    started: list[Process] = []
    starting = threading.Lock()
    starting.acquire()
    _forward_signals(started, starting, console, undo)
    try:
        process = box.spawn(
            argv,
            cwd=cwd,
            env=env,
            stdin=PIPE if typed else _stdin(tty, undo),
            stdout=1 if direct else PIPE,
            stderr=stderr,
            tty=tty and _size(),
            max_output=_KEPT,
            drain=False,
        )
        started.append(process)
    except OSError as error:
        return error
    finally:
        starting.release()
    if typed:
        _forward_keys(process, console, undo)
    else:
        console.attach(None)

    def copy(fd: int, data: bytes) -> None:
        if not console.show(fd, data):
            process.send_signal(signal.SIGPIPE)

    def collect(seconds: float | None) -> Result:
        return process.collect(seconds, partial(copy, 1), partial(copy, 2))

    began, result = time.monotonic(), collect(timeout)
    while timeout and result.returncode is None:  # time spent at a question does not count
        console.await_answer()
        if (left := began + timeout + console.asked_seconds - time.monotonic()) <= 0:
            break
        later = collect(left)
        result = later._replace(denials=result.denials + later.denials)
    if result.returncode is None:
        process.interrupt()
        collect(KILL_SECONDS)
    process.kill()  # what it left behind would hold our pipes open
    return result


def _status(fd: int) -> os.stat_result | None:
    try:
        return os.fstat(fd)
    except OSError:
        return None


def _is(fd: int, kind: Callable[[int], bool]) -> bool:
    return bool((status := _status(fd)) and kind(status.st_mode))


def _in_foreground(fd: int) -> bool:
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:
        return os.isatty(fd)  # a terminal, but not our controlling one


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(1)
    return rows or 24, columns or 80


def _read(fd: int) -> bytes:
    try:
        select.select([fd], [], [])
        return os.read(fd, 1 << 16)
    except OSError:
        return b""


def _stdin(tty: bool, undo: Undo) -> int:
    if _is(0, stat.S_ISFIFO):
        return 0
    status = _status(0)
    silent = not status or os.path.samestat(status, os.stat(os.devnull))
    silent = silent or (os.isatty(0) and not _in_foreground(0))
    if silent and not tty:
        return DEVNULL
    theirs, ours = os.pipe()
    done = threading.Event()

    def copy() -> None:
        while not silent and not done.is_set() and (data := _read(0)) and write(ours, data):
            pass
        os.close(ours)

    def finish() -> None:
        done.set()
        if _is(0, stat.S_ISREG):  # give back what was not read, as in `while read x; do ...; done < list`
            os.lseek(0, -sum(map(len, iter(lambda: _read(theirs), b""))), os.SEEK_CUR)
        os.close(theirs)

    threads.start("passthrough", copy)
    undo.append(finish)
    return theirs


def _relay_stderr(console: Console, undo: Undo) -> int:
    """Beside a terminal, for `2> errors`."""
    ours, theirs = os.pipe()

    def copy() -> None:
        while (data := _read(ours)) and console.show(2, data):
            pass
        os.close(ours)

    thread = threads.start("passthrough", copy)
    undo += [lambda: thread.join(KILL_SECONDS), lambda: os.close(theirs)]
    return theirs


def _forward_signals(
    started: list[Process], starting: "threading.Lock", console: Console, undo: Undo
) -> None:
    """In place before the command starts, so that none is missed."""

    def forward(number: int) -> None:
        if number != signal.SIGWINCH:
            console.refuse()
        with starting:
            for process in started:
                process.resize(*_size()) if number == signal.SIGWINCH else process.send_signal(number)

    def handle(number: int, _: object) -> None:
        threads.start(
            "passthrough", lambda: forward(number)
        )  # the handler may have interrupted the holder of a lock

    for name in (*_FORWARDED, "SIGWINCH") if os.isatty(1) else _FORWARDED:
        number = getattr(signal, name)
        if (before := signal.getsignal(number)) not in (signal.SIG_IGN, None):
            signal.signal(number, handle)
            undo.append(partial(signal.signal, number, before))


def _forward_keys(process: Process, console: Console, undo: Undo) -> None:
    """Our terminal turns raw, so that the command's own does the editing and makes the signals."""
    before = termios.tcgetattr(0)

    def restore() -> None:
        try:
            termios.tcsetattr(0, termios.TCSADRAIN, before)
        except termios.error:
            pass  # the terminal was closed

    def copy() -> None:
        try:
            while data := _read(0):
                console.typed(data)
            process.close_stdin()  # our terminal was closed, and a program may outlive SIGHUP
        except BrokenPipeError:
            pass  # the command has ended
        finally:
            console.attach(None)

    undo.append(restore)
    setraw(0, termios.TCSADRAIN)
    console.attach(process.write)
    threads.start("passthrough", copy)
