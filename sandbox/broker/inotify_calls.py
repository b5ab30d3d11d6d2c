"""Keeps a file watcher from hearing of the user's edit before the agent has masked it.

A dev server reloads `.env` within milliseconds of a save, sooner than the agent's next round. So an inotify
instance gets one of a few descriptor numbers whose `read` comes here, and waits until the agent has caught
up. This serves programs that mean no harm: one that polls in a loop needs no inotify.
"""

from __future__ import annotations

import errno
import fcntl
import os

from sandbox.broker import staging, syscall_table
from sandbox.broker.call import CONTINUE, Descriptor, check
from sandbox.kernel.syscalls import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.broker.call import Answer, Call
    from sandbox.broker.file_state import Files

MAX_ROUNDS = 8  # for one read, so that a flood of events cannot hold it
_FIONREAD = 0x541B


def make(files: Files, call: Call, flags: int = 0) -> Answer:
    if not (number := staging.free_number(call, syscall_table.WATCHING)):
        return CONTINUE
    forget_closed(files)
    owner = call.status(b"Tgid"), number
    if owner in files.watchers:
        os.close(files.watchers.pop(owner))
    files.watchers[owner] = check(libc.inotify_init1(flags))
    return Descriptor(files.watchers[owner], bool(flags & os.O_CLOEXEC), number=number)


def forget_closed(files: Files) -> None:
    """Our copy of an instance would keep its watches, of which the user has a limited number."""
    for owner in [owner for owner in files.watchers if not _is_inotify(*owner)]:
        os.close(files.watchers.pop(owner))


def read(files: Files, call: Call, fd: int) -> Answer:
    """May continue, as reading changes no file. The call is handled afresh after each answer."""
    if not _is_inotify(call.thread, fd):
        return CONTINUE
    copy = files.watchers.get((call.status(b"Tgid"), fd))  # None after a fork
    queued = 0 if copy is None else int.from_bytes(fcntl.ioctl(copy, _FIONREAD, bytes(4)), "little")
    if copy is not None and not queued and not os.get_blocking(copy):
        return -errno.EAGAIN
    # The answer covers only the events that were queued before the question, so it is asked for each length.
    agent = files.agent
    if not agent.abandoned and len(agent.verdicts.get(files.tag, ())) < MAX_ROUNDS:
        agent.require(("catch up", str(queued), None, None), None)
    return CONTINUE


def _is_inotify(process: int, fd: int) -> bool:
    try:
        return os.readlink(f"/proc/{process}/fd/{fd}") == "anon_inode:inotify"
    except OSError:
        return False
