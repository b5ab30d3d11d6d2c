"""Keeps a file watcher from hearing of the user's edit before the agent has masked it.

A dev server reloads `.env` within milliseconds of a save, sooner than the agent's next round. So an inotify
instance gets one of a few descriptor numbers whose `read` comes here, and waits until the agent has caught
up. This serves programs that mean no harm: one that polls in a loop needs no inotify.
"""

from __future__ import annotations

import errno
import fcntl
import os

from sandbox.broker import staging, table
from sandbox.broker.call import CONTINUE, Descriptor, check
from sandbox.linux import syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.broker.call import Answer, Call
    from sandbox.broker.files import Files

MAX_ROUNDS = 8  # for one read, so that a flood of events cannot hold it
_FIONREAD = 0x541B


def make(files: Files, call: Call, flags: int = 0) -> Answer:
    if not (number := staging.free_number(call, table.WATCHING)):
        return CONTINUE
    return Descriptor(
        call.hold(check(syscalls.libc.inotify_init1(flags))), bool(flags & os.O_CLOEXEC), number=number
    )


def read(files: Files, call: Call, fd: int) -> Answer:
    """May continue, as reading changes no file. The call is handled afresh after each answer."""
    try:
        if os.readlink(f"/proc/{call.thread}/fd/{fd}") != "anon_inode:inotify":
            return CONTINUE
    except OSError:
        return CONTINUE
    queued, blocking = _look_into(call, fd)
    if not queued and not blocking:
        return -errno.EAGAIN
    # The answer covers only the events that were queued before the question, so it is asked for each length.
    review = files.review
    if not review.abandoned and len(review.verdicts.get(files.tag, ())) < MAX_ROUNDS:
        review.require(("catch up", str(queued), None, None), None)
    return CONTINUE


def _look_into(call: Call, fd: int) -> tuple[int, bool]:
    """The bytes that are queued, and whether a read would wait for some."""
    try:
        process = call.hold(syscalls.pidfd_open(call.status(b"Tgid")))
        copy = call.hold(syscalls.call("pidfd_getfd", process, fd, 0))
        return int.from_bytes(fcntl.ioctl(copy, _FIONREAD, bytes(4)), "little"), os.get_blocking(copy)
    except OSError:  # A default container refuses that call.
        return 0, True
