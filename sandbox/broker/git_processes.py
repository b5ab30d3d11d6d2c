"""The git processes that are running, so that one which is refused a file can be stopped as a whole.

Git carries on after a file that it could not write, and may exit 0 with the rest of a checkout done. Nothing
here is a boundary: a program that only calls itself git gains nothing that git itself would not do for it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import select

from sandbox.broker.call import field, status_of
from sandbox.kernel import syscalls, tags

MAX_PASSES = 100


class GitProcess:
    """One that no other git started."""

    def __init__(self, pid: int, savepoint: int) -> None:
        self.pid = pid
        self.savepoint = savepoint  # the journal as it was when this began
        self.pidfd = syscalls.pidfd_open(pid)

    def lives(self) -> bool:
        poll = select.poll()
        poll.register(self.pidfd, select.POLLIN)
        return not poll.poll(0)


def _descends(pid: int, ancestor: int) -> bool:
    try:
        status = status_of(pid)
        while field(status, b"Tgid") != ancestor:
            if (parent := field(status, b"PPid")) in (0, os.getpid()):
                return False
            status = status_of(parent)
    except OSError:
        return False  # It has ended.
    return True


class GitProcesses:
    def __init__(self) -> None:
        self._running: dict[int, list[GitProcess]] = {}  # by command

    def add(self, tag: int, pid: int, savepoint: int) -> None:
        self._running.setdefault(tag, []).append(GitProcess(pid, savepoint))

    def around(self, tag: int, thread: int) -> GitProcess | None:
        """The git that this thread belongs to, or descends from."""
        self.forget(tag)
        return next((git for git in self._running.get(tag, ()) if _descends(thread, git.pid)), None)

    def forget(self, tag: int) -> None:
        """Drops those of a command that have ended."""
        for git in self._running.pop(tag, ()):
            if git.lives():
                self._running.setdefault(tag, []).append(git)
            else:
                os.close(git.pidfd)

    def kill(self, tag: int, git: GitProcess) -> None:
        """Stops its whole tree first, as a process whose parent is killed no longer descends from it."""
        if git not in self._running.get(tag, ()) or not git.lives():
            return
        stopped: set[int] = set()
        for _ in range(MAX_PASSES):
            more = {pid for pid in tags.find(tag, tags.COMMAND) if _descends(pid, git.pid)} - stopped
            if not more:
                break
            stopped |= more
            for pid in more - {git.pid}:  # It waits for us or for a child, and its shell would see it stop.
                tags.signal_tagged(pid, tag, _signal.SIGSTOP)
        for pid in sorted(stopped, key=lambda pid: pid != git.pid):
            tags.signal_tagged(pid, tag, _signal.SIGKILL)
