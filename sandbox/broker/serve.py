"""The broker's loop: one call at a time, except for those that may block."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import errno
import fcntl
import os
import select
import struct
import time

from sandbox.broker import table
from sandbox.broker.call import Call, Slow
from sandbox.launcher import wire
from sandbox.linux import seccomp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping

    from sandbox.broker.call import Answer, Descriptor
    from sandbox.broker.sockets import Sockets

WAIT_KILLABLE_RECV = 32  # since Linux 5.19: a signal cannot restart a call that the broker has begun
SET_FLAGS, SYNC_WAKE_UP = 0x40082104, 1  # since Linux 6.6: hands the processor straight to the other side
ERESTARTSYS = 512  # the kernel runs the caller's handler, then restarts the call or returns EINTR
CANCEL = _signal.SIGUSR1
MAX_SLOW = 512
TICK = 0.05  # seconds between looks at slow calls, and before the first sweep
LONGEST_SWEEP = 5.0


def attach(program: bytes, broker: _socket.socket) -> None:
    """In the launcher: loads the filter, and hands its listener over without keeping it."""
    try:
        try:
            listener = seccomp.load(program, listener=True, flags=WAIT_KILLABLE_RECV)
        except OSError as failure:
            if failure.errno != errno.EINVAL:
                raise
            listener = seccomp.load(program, listener=True)
    except OSError as failure:
        busy = "another supervisor, such as an outer sandbox, holds the only one"
        cause = busy if failure.errno == errno.EBUSY else failure.strerror
        raise OSError(f"no seccomp listener can be made: {cause}") from None
    wire.send(broker, b".", [listener])
    os.close(listener)


def take_listener(launcher: _socket.socket) -> int:
    fds: list[int] = []
    wire.receive(launcher, 1, fds)
    try:
        fcntl.ioctl(fds[0], SET_FLAGS, SYNC_WAKE_UP)
    except OSError:
        pass
    return fds[0]


def _dispatcher(row: table.Row, state: object) -> Callable[[Call], Answer]:
    _, _, handler, parameters, constants = row
    module, _, function = handler.partition(".")
    handle = getattr(__import__(f"sandbox.broker.{module}", fromlist=[function]), function)
    names = parameters.split()
    layout = struct.Struct(
        "<" + "".join("8x" if n == "_" else "Q" if n in table.WIDE else "i4x" for n in names)
    )
    used = [name for name in names if name != "_"]

    def dispatch(call: Call) -> Answer:
        arguments = dict(zip(used, layout.unpack_from(call.registers), strict=False), **constants)
        return handle(state, call, **arguments)  # type: ignore[no-any-return]

    return dispatch


class Broker:
    def __init__(
        self,
        tables: Iterable[tuple[Mapping[str, table.Row], object]],
        sockets: Sockets,
        shortcut: Callable[[Call], Answer | None] = lambda _: None,
    ) -> None:
        """Each table comes with the state that its handlers take. `shortcut` is asked before them."""
        self.shortcut = shortcut
        self.handlers = {
            table.number_of(row): _dispatcher(row, state) for rows, state in tables for row in rows.values()
        }
        self.sockets = sockets
        self.slow: dict[Call, int] = {}  # each with its thread
        self.guard = _thread.allocate_lock()
        self.next_look = self.next_sweep = 0.0
        self.sweep_after = TICK

    def run(self, listener: int, events: Mapping[int, Callable[[], bool]], turn: int | None = None) -> None:
        """Until no command is left, or an event returns False. Brokers take turns by locking `turn`."""
        _signal.signal(CANCEL, lambda *_: None)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals() - {_signal.SIGCHLD})
        poll = select.poll()
        for fd in (*events, listener):
            poll.register(fd, select.POLLIN)
        while True:
            due = self.tidy() if self.slow or self.sockets.copies else None
            for fd, state in poll.poll(due):
                if fd == listener and state & select.POLLIN:
                    self.answer_next(listener, turn)
                elif fd == listener and state & select.POLLERR:
                    continue  # interrupted
                elif fd == listener or not events[fd]():
                    return

    def answer_next(self, listener: int, turn: int | None) -> None:
        try:
            call = Call(listener)
        except (FileNotFoundError, InterruptedError):
            return  # The caller was interrupted first.
        try:
            result = self.shortcut(call)
            if result is None:
                result = self.handle(call, turn)
        except OSError as failure:
            result = -(failure.errno or errno.EINVAL)
        except Exception:  # Whatever an argument provokes fails that call, and not every command.
            result = -errno.EINVAL
        if isinstance(result, Slow):
            self.start(call, result)
        else:
            call.answer(result)

    def handle(self, call: Call, turn: int | None) -> Answer:
        copies = len(self.sockets.copies)
        if turn is not None:
            fcntl.lockf(turn, fcntl.LOCK_EX, 1)
        try:
            return self.handlers[call.number](call)
        finally:
            if turn is not None:
                fcntl.lockf(turn, fcntl.LOCK_UN, 1)
            if len(self.sockets.copies) > copies:
                soon, self.sweep_after = time.monotonic() + TICK, TICK
                self.next_sweep = min(self.next_sweep, soon) if copies else soon

    def start(self, call: Call, slow: Slow) -> None:
        try:
            with self.guard:
                if len(self.slow) >= MAX_SLOW:
                    raise RuntimeError
                self.slow[call] = _thread.start_new_thread(self.finish, (call, slow))
        except RuntimeError:
            call.answer(-errno.EAGAIN)

    def finish(self, call: Call, slow: Slow) -> None:
        result: int | Descriptor = -errno.EIO
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, {CANCEL})
        try:
            result = slow.work()
        except InterruptedError:
            result = -(ERESTARTSYS if _is_signalled(call) else errno.EINTR)
        except OSError as failure:
            result = -(failure.errno or errno.EIO)
        finally:
            _signal.pthread_sigmask(_signal.SIG_BLOCK, {CANCEL})
            with self.guard:
                del self.slow[call]
            del slow  # and with it any copy of a socket
            call.answer(result)

    def tidy(self) -> float:
        """Cancels slow calls whose caller has a signal to handle. Returns the milliseconds to wait."""
        now = time.monotonic()
        if now >= self.next_look:
            self.next_look = now + TICK
            with self.guard:
                for call, thread in self.slow.items():
                    if _is_signalled(call):
                        _signal.pthread_kill(thread, CANCEL)
        if now >= self.next_sweep:
            self.sockets.sweep()
            self.sweep_after = min(2 * self.sweep_after, LONGEST_SWEEP)
            self.next_sweep = now + self.sweep_after
        return 1000 * (TICK if self.slow else max(self.next_sweep - now, 0))


def _is_signalled(call: Call) -> bool:
    """Or gone. A signal for a whole process counts only if no other thread could take it."""
    try:
        shared = call.status(b"ShdPnd", 16) if call.status(b"Threads") == 1 else 0
        return bool((call.status(b"SigPnd", 16) | shared) & ~call.status(b"SigBlk", 16))
    except OSError:
        return True
