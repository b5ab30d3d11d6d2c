"""Holds what a command writes to a protected file in a file with no name, until it has been judged.

The command never gets a descriptor of the real file, and what lands is a copy of the bytes that were judged.
A writer gets one of a few high descriptor numbers, for which the filter sends `close` and `fstat` here too.
So it waits in its own `close`, and hears a refusal there. One that has moved the descriptor, as a shell does,
waits in its command's next call.
"""

from __future__ import annotations

import fcntl
import os
import resource
import stat

from sandbox.broker import syscall_table
from sandbox.broker.call import Descriptor
from sandbox.broker.resolve import handle
from sandbox.kernel import syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.broker.call import Call
    from sandbox.broker.git_processes import GitProcess
    from sandbox.broker.messages import Version

MAX_SIZE = 16 << 20
MAX_STAGED = 256
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK


def version_at(parent: int, name: str, *, must_read: bool = True) -> Version | None:
    """What a name holds. Of a folder or a special file, and of one that need not be read, only its mode."""
    try:
        fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
    except FileNotFoundError:
        return None
    try:
        found = os.fstat(fd)
        if stat.S_ISLNK(found.st_mode):
            return os.fsencode(os.readlink("", dir_fd=fd)), found.st_mode
        if not stat.S_ISREG(found.st_mode) or not (must_read or os.access(handle(fd), os.R_OK)):
            return b"", found.st_mode
        with open(handle(fd), "rb") as file:
            return file.read(MAX_SIZE + 1), found.st_mode
    finally:
        os.close(fd)


def publish(parent: int, name: str, version: Version, times: tuple[int, int] | None = None) -> None:
    """Puts a new file in place with one rename. The caller holds the lock alone, so nobody opens it first."""
    content, mode = version
    temporary = f".agent-{os.urandom(6).hex()}.tmp"
    fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
    try:
        with open(fd, "wb") as file:
            file.write(content)
            file.flush()
            if os.geteuid() == 0 and os.access(name, os.F_OK, dir_fd=parent, follow_symlinks=False):
                old = os.lstat(name, dir_fd=parent)
                _try_chown(fd, old.st_uid, old.st_gid)
            os.fchmod(fd, mode & 0o777)
            if times:
                os.utime(fd, ns=times)
        os.rename(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
    except OSError:
        os.unlink(temporary, dir_fd=parent)
        raise


def _try_chown(fd: int, user: int, group: int) -> None:
    try:
        os.fchown(fd, user, group)
    except OSError:
        pass  # A container's root cannot give files away.


def free_number(call: Call, numbers: range = syscall_table.STAGING) -> int:
    """One of these descriptor numbers, on which some calls come to the broker. 0 if none is free."""
    limit = resource.prlimit(call.thread, resource.RLIMIT_NOFILE)[0]
    free = (n for n in numbers if n < limit and not os.path.lexists(f"/proc/{call.thread}/fd/{n}"))
    return next(free, 0)


class Staged:
    """One protected file that a command has open."""

    def __init__(
        self, tag: int, git: GitProcess | None, parent: int, name: str, base: bytes | None, version: Version
    ) -> None:
        self.tag, self.git, self.name = tag, git, name
        self.base = base  # what the real file holds
        self.seen = version  # as it was when it was opened, or last judged
        self.changed = base != version[0]  # opening it made or emptied the file
        self.lock: int | None = None  # git's lock file, which exists meanwhile, empty
        memory = syscalls.memfd_create("staged")
        try:
            with open(memory, "wb", closefd=False) as file:
                file.write(version[0])
            self.fd = os.open(handle(memory), os.O_RDONLY)
        finally:
            os.close(memory)
        self.parent = os.dup(parent)

    def hand_out(self, call: Call, flags: int) -> Descriptor:
        fd = call.hold(os.open(handle(self.fd), flags & _KEPT_FLAGS))
        os.fchmod(fd, self.seen[1] & 0o777)
        return Descriptor(fd, bool(flags & os.O_CLOEXEC), number=free_number(call))

    def version(self) -> Version:
        return os.pread(self.fd, min(os.fstat(self.fd).st_size, MAX_SIZE + 1), 0), os.fstat(self.fd).st_mode

    def times(self) -> tuple[int, int]:
        found = os.fstat(self.fd)
        return found.st_atime_ns, found.st_mtime_ns

    def is_closed(self) -> bool:
        """The kernel grants a lease only while no process has the file open or mapped for writing."""
        _try_chown(self.fd, os.geteuid(), -1)  # Only its owner gets one.
        try:
            fcntl.fcntl(self.fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return False
        fcntl.fcntl(self.fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        return True

    def is_current(self) -> bool:
        """False if someone else has changed the real file, or taken the lock, since it was opened."""
        if self.lock is not None:
            return os.path.samestat(os.fstat(self.lock), os.lstat(self.name, dir_fd=self.parent))
        now = version_at(self.parent, self.name)
        return (now and now[0]) == self.base

    def landed(self, version: Version) -> None:
        self.seen, self.base, self.changed = version, version[0], False
        if self.lock is not None:
            self.hold_lock()

    def hold_lock(self) -> None:
        old, self.lock = self.lock, os.open(self.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.parent)
        if old is not None:
            os.close(old)

    def close(self) -> None:
        for fd in (self.fd, self.parent, self.lock):
            if fd is not None:
                os.close(fd)
