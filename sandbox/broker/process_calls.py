"""Keeps signals, tracing and scheduling among the sandbox's own commands."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os

from sandbox.broker.call import CONTINUE, Answer, Call, error, field, status_of
from sandbox.broker.ownership import Owned
from sandbox.kernel import syscalls, tags

MAX_TRIES = 100  # An ancestor may also be one that /proc never shows.


def _check_command(owned: Owned, pid: int) -> None:
    """Raises unless `pid` is a command of this sandbox, from whichever launcher."""
    for _ in range(MAX_TRIES):
        try:
            status = status_of(pid)
        except (FileNotFoundError, ProcessLookupError):
            raise error(errno.ESRCH) from None
        if owned.has("launcher", field(status, b"Tgid")):
            raise error(errno.EPERM)
        try:
            # A broker adopts orphans, so every command stays beneath one.
            while (parent := field(status, b"PPid")) > 0:
                if parent == os.getpid() or owned.has("broker", parent):
                    return
                status = status_of(parent)
        except (FileNotFoundError, ProcessLookupError):
            continue  # An ancestor ended meanwhile, so the chain is another now.
        break
    raise error(errno.EPERM)


def aim(owned: Owned, call: Call, pid: int) -> Answer:
    """For calls that name one process or thread, in a register, where the caller cannot change it."""
    if pid > 0 and pid != call.thread and not os.path.exists(f"/proc/{call.thread}/task/{pid}"):
        _check_command(owned, pid)
    return CONTINUE


def aim_by_kind(owned: Owned, call: Call, kind: int, pid: int, process: int) -> Answer:
    """`kind` is `process` for one process, one more for a group, and two more for all of a user's."""
    if kind == process or (kind == process + 1 and pid == 0):
        return aim(owned, call, pid)
    raise error(errno.EPERM)


def set_tag(owned: Owned, call: Call) -> Answer:
    """Limits and time-outs find a command's processes by this tag, so only the launcher sets it."""
    if not owned.has("launcher", call.thread):
        raise error(errno.EPERM)
    return CONTINUE


def set_owner(owned: Owned, call: Call, pid: int) -> Answer:
    """The owner of a descriptor gets its SIGIO."""
    if pid < 0 and -pid != os.getpgid(call.thread):
        raise error(errno.EPERM)
    return aim(owned, call, pid)


def kill(owned: Owned, call: Call, pid: int, number: int) -> Answer:
    if pid == -1:
        raise error(errno.EPERM)
    if pid in (0, -os.getpgid(call.thread)) or os.path.exists(f"/proc/{call.thread}/task/{pid}"):
        return CONTINUE  # Itself or its group. Each command leads a session, which no outsider can join.
    if pid > 0:
        return _send(owned, call, pid, number)
    failures = []
    members = [int(name) for name in os.listdir("/proc") if name.isdigit() and _group_of(int(name)) == -pid]
    for member in members:
        try:
            _send(owned, call, member, number)
        except OSError as failure:
            failures.append(failure)
    if len(failures) == len(members):
        raise failures[0] if failures else error(errno.ESRCH)
    return 0


def kill_by_descriptor(owned: Owned, call: Call, fd: int, number: int, flags: int) -> Answer:
    pid = field(call.describe(fd), b"Pid")
    if flags or pid <= 0:
        raise error(errno.EINVAL if flags else errno.ESRCH)
    return _send(owned, call, pid, number)


def _group_of(pid: int) -> int:
    try:
        return os.getpgid(pid)
    except OSError:
        return 0


def _send(owned: Owned, call: Call, pid: int, number: int) -> int:
    """The pidfd is taken before the check, so a process id that is reused is never hit."""
    target = syscalls.pidfd_open(pid)
    try:
        _check_command(owned, pid)
        call.confirm()
        syscalls.call("pidfd_send_signal", target, number, None, 0)
    finally:
        os.close(target)
    return 0


def kill_descendants() -> None:
    """For a subreaper: each orphan becomes its child, whose id is not reused until it is reaped."""
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    while True:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        children = []
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            try:
                if field(status_of(pid), b"PPid") == os.getpid():
                    children.append(pid)
            except OSError:
                continue  # It has ended.
        # Tags find whole trees at once, which a fork bomb cannot outrun.
        for tag in {tags.tag_of(pid) for pid in children} - {tags.UNTAGGED, tags.tag_of(os.getpid())}:
            tags.kill(tag, tags.LAUNCHER)
        for pid in children:
            os.kill(pid, _signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)
