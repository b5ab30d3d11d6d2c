"""The launcher's loop. Each request brings a socket of its own for the replies."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _struct
import fcntl
import os
import select
import termios

from sandbox.ipc import protocol
from sandbox.ipc.protocol import NULL, TERMINAL
from sandbox.kernel import tags
from sandbox.launcher import file_access
from sandbox.launcher.spawn import spawn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from sandbox.ipc.requests import FileChange, LauncherRequest


def main(control: _socket.socket, plan: object) -> NoReturn:
    """The entry point where something else confines the whole interpreter, or nothing does."""
    serve(control)


def serve(
    control: _socket.socket, set_tag: Callable[[int], object] = tags.set_tag, *, reaps_orphans: bool = False
) -> NoReturn:
    """Call once confined. Reports ready, serves until `control` closes, kills its commands and exits.

    A subreaper should say so: it knows without a search whether a command has left anything running.
    """
    launcher = _Launcher(control, set_tag, reaps_orphans or os.getpid() == 1)
    protocol.send(control, protocol.READY)
    try:
        launcher.loop()
    finally:
        try:
            launcher.kill_all()
        finally:
            os._exit(0)


def wake_on_child() -> int:
    """A descriptor that turns readable on SIGCHLD. All else is blocked: a stray `pkill` does no harm."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    _signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals() - {_signal.SIGCHLD})
    return readable


def reap(options: int = 0) -> list[tuple[int, int]]:
    """The pid and status of each child that has something to report."""
    found = []
    try:
        while (child := os.waitpid(-1, os.WNOHANG | options))[0]:
            found.append(child)
    except ChildProcessError:
        pass  # There are no children.
    return found


class _Launcher:
    def __init__(
        self, control: _socket.socket, set_tag: Callable[[int], object], reaps_orphans: bool
    ) -> None:
        self.control = control
        self.reaps_orphans = reaps_orphans
        self.set_tag = set_tag
        self.running: dict[int, tuple[int, _socket.socket]] = {}  # pid: its tag, and who awaits its exit
        self.groups: set[int] = set()  # where there are no tags, process groups stand in
        self.last_tag: int | None = None
        self.child_changed = wake_on_child()
        self.poll = select.poll()
        self.poll.register(control, select.POLLIN)
        self.poll.register(self.child_changed, select.POLLIN)
        null = os.open(os.devnull, os.O_RDWR)
        for number in range(3):
            os.dup2(null, number)
        os.close(null)

    def loop(self) -> None:
        while True:
            for fd, _ in self.poll.poll():
                if fd == self.control.fileno():
                    protocol.answer(self.control, self.handle)
                elif fd == self.child_changed:
                    os.read(fd, 4096)
                    self.report_exits()
                else:
                    self.discard(fd)

    def handle(self, request: LauncherRequest, reply: _socket.socket, fds: list[int]) -> None:
        result, data = 0, b""
        match request[0]:
            case "spawn":
                return self.spawn(reply, fds, *request[1:])
            case "open":
                return protocol.send_descriptor(reply, file_access.open_regular(request[1]))
            case "create":
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                return protocol.send_descriptor(reply, os.open(request[1], flags, 0o600))
            case "socket":  # It stays in the sandbox's network wherever it is used.
                return protocol.send_descriptor(
                    reply, _socket.socket(request[1], _socket.SOCK_STREAM).detach()
                )
            case "signal":
                self.signal(*request[1:])
            case "stop_all":
                self.kill_all()
            case "busy":
                result = self.busy()
            case "drain":  # Output that a background process still writes to must neither block nor break.
                for fd in fds:
                    self.poll.register(os.dup(fd), select.POLLIN)
            case "list":
                data = b"\0".join(os.listdir(os.fsencode(request[1])))
            case "write":
                self.write(*request[1:])
            case _:
                protocol.unknown(request)
        return protocol.send_reply(reply, protocol.DONE, result, data)

    def report_exits(self) -> None:
        for pid, status in reap():
            if pid in self.running:
                _, reply = self.running.pop(pid)
                idle = protocol.IDLE if self.reaps_orphans and not _has_children() else b""
                protocol.send_reply(reply, protocol.EXITED, os.waitstatus_to_exitcode(status), idle)
                reply.close()
        self.groups = {group for group in self.groups if _signal_group(group, 0)}

    def discard(self, fd: int) -> None:
        try:
            if os.read(fd, 1 << 16):
                return
        except BlockingIOError:
            return
        except OSError:
            pass  # a terminal that nobody holds any more
        self.poll.unregister(fd)
        os.close(fd)

    def kill_all(self) -> None:
        for group in self.groups.union(self.running):
            _signal_group(group, _signal.SIGKILL)
        if self.last_tag is not None:
            tags.kill(self.last_tag, tags.LAUNCHER)

    def spawn(
        self,
        reply: _socket.socket,
        fds: list[int],
        tag: int,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        stdio: tuple[int, int, int],
        size: tuple[int, int],
    ) -> None:
        """Replies with the pid and any terminal's master, and later with the exit code."""
        # Opened in here: a descriptor from outside would lead back to the host's writable mounts.
        own = {NULL: os.open(os.devnull, os.O_RDWR)}
        master: list[int] = []
        try:
            if TERMINAL in stdio:
                master_fd, own[TERMINAL] = os.openpty()
                master.append(master_fd)
                fcntl.ioctl(master_fd, termios.TIOCSWINSZ, _struct.pack("4H", *size, 0, 0))
            os.chdir(cwd)
            self.last_tag = tag
            tagged = self.set_tag(tag)
            try:
                pid = spawn(argv, env, [own[n] if n < 0 else fds[n] for n in stdio], own.get(TERMINAL))
            finally:
                self.set_tag(tags.UNTAGGED)
            if not tagged:
                self.groups.add(pid)
            protocol.send_reply(reply, protocol.DONE, pid, fds=master)
            self.running[pid] = tag, _socket.socket(fileno=reply.detach())
        finally:
            protocol.close_all([*own.values(), *master])

    def signal(self, tag: int, number: int) -> None:
        """Signals a command's process group, as a terminal would. SIGKILL takes its whole tree."""
        for pid, (own, _) in self.running.items():
            if own == tag:
                _signal_group(pid, number)
        if number == _signal.SIGKILL:
            tags.kill(tag, tags.COMMAND)

    def busy(self) -> bool:
        """Whether anything that this launcher started still runs."""
        self.report_exits()
        if self.reaps_orphans:
            left = _has_children()
        else:
            left = self.last_tag is not None and bool(tags.find(self.last_tag, tags.LAUNCHER))
        return bool(self.running or self.groups or left)

    def write(self, changes: list[FileChange], exact: bool, tag: int) -> None:
        self.set_tag(tag)  # so that the broker knows whose changes these are
        try:
            file_access.Transaction(exact).apply(changes)
        finally:
            self.set_tag(tags.UNTAGGED)


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
