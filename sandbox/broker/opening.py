"""Opens files for commands."""

import errno
import fcntl
import os
import stat
import struct

from sandbox.broker.access import Access
from sandbox.broker.call import CONTINUE, Answer, Call, Descriptor, Slow, check, error, field, read_whole
from sandbox.broker.resolve import (
    AT_FDCWD,
    MAX_LINKS,
    handle,
    in_another_proc,
    own_descriptors,
    pin,
    pin_parent,
    start,
)
from sandbox.linux.syscalls import libc

TIOCGPTN = 0x80045430
TMPFILE = os.O_TMPFILE & ~os.O_DIRECTORY
MULTIPLEXERS = ("/dev/ptmx", "/dev/pts/ptmx")


def open_file(access: Access, call: Call, path: int, flags: int, mode: int, folder: int = AT_FDCWD) -> Answer:
    if flags & os.O_PATH:
        return CONTINUE  # The flags are in a register, and such a descriptor opens nothing.
    name = access.redirect(call.text(path))
    if not name:
        raise error(errno.ENOENT)
    if name == "/dev/null" and _opens_to_write(flags):
        return CONTINUE
    if flags & TMPFILE and name == "/tmp" and access.blocks_write(name):
        name = access.private[0]  # C's `tmpfile` ignores TMPDIR. The file has no name, so any folder will do.
    base = start(call, folder, name)
    if not (flags & os.O_CREAT and flags & os.O_EXCL):
        try:
            fd, place = pin(call, base, name, follow=not flags & os.O_NOFOLLOW)
        except FileNotFoundError:
            if not flags & os.O_CREAT:
                return -errno.ENOENT
        else:
            return _open_existing(access, call, fd, place, flags, mode)
    return _create(access, call, base, name, flags, mode)


def _opens_to_write(flags: int) -> bool:
    """Such a call may continue, whatever its path becomes: Landlock refuses it all but plain devices."""
    return flags & os.O_ACCMODE in (os.O_WRONLY, os.O_RDWR)


def _create(access: Access, call: Call, base: int, path: str, flags: int, mode: int) -> Answer:
    for _ in range(MAX_LINKS):
        base, name, place = pin_parent(call, base, path)
        try:
            access.check_new(base, name, place)
            if name.endswith("/"):
                raise error(errno.EISDIR)
            call.adopt_umask()
            # Only ever a new file: one that is there may be a FIFO or a device, and is checked as such.
            fd = os.open(name, flags | os.O_EXCL, mode & 0o7777, dir_fd=base)
            return Descriptor(call.hold(fd), bool(flags & os.O_CLOEXEC))
        except FileExistsError:
            if flags & os.O_EXCL:
                raise
        if flags & os.O_NOFOLLOW or not os.path.islink(f"{handle(base)}/{name}"):
            return _open_existing(access, call, *pin(call, base, name, follow=False), flags, mode)
        path = os.readlink(name, dir_fd=base)  # It dangles, and the kernel would make its target.
    raise error(errno.ELOOP)


def _open_existing(access: Access, call: Call, fd: int, place: str, flags: int, mode: int) -> Answer:
    found = os.fstat(fd)
    kind = stat.S_IFMT(found.st_mode)
    if not found.st_blocks and in_another_proc(fd, place):
        raise error(errno.EACCES)
    writes = bool(flags & (os.O_ACCMODE | os.O_TRUNC | TMPFILE))
    if flags & os.O_DIRECTORY and kind != stat.S_IFDIR:
        raise error(errno.ENOTDIR)
    if kind == stat.S_IFLNK:
        raise error(errno.ELOOP)
    if kind == stat.S_IFDIR and (writes or flags & os.O_CREAT) and not flags & TMPFILE:
        raise error(errno.EISDIR)
    may_block = kind == stat.S_IFIFO
    if place == "/dev/tty":
        if _opens_to_write(flags):
            return CONTINUE
        fd, place = pin(call, AT_FDCWD, _controlling_terminal(call))
    elif kind == stat.S_IFCHR and place.startswith("/dev/pts/") and place not in MULTIPLEXERS:
        if not access.owned.has("terminal", place) and not _is_standard_stream(call, fd):
            raise error(errno.EACCES)
    elif kind in (stat.S_IFCHR, stat.S_IFBLK):
        access.check_device(fd, place)
        may_block = place not in access.devices  # as a serial line does
    else:
        access.check_pinned(fd, place, writes)
    if flags & TMPFILE:
        call.adopt_umask()

    def reopen() -> Descriptor:
        how = flags & ~(os.O_CREAT | os.O_NOFOLLOW) | os.O_NOCTTY
        # Not os.open, which would try again after the signal that cancels slow work.
        opened = call.hold(check(libc.openat(own_descriptors(), b"%d" % fd, how, mode & 0o7777)))
        if place in MULTIPLEXERS:
            (number,) = struct.unpack("I", fcntl.ioctl(opened, TIOCGPTN, bytes(4)))
            access.owned.add(opened, "terminal", f"/dev/pts/{number}")
        plain_read = not writes and kind in (stat.S_IFREG, stat.S_IFDIR)
        return Descriptor(opened, bool(flags & os.O_CLOEXEC), at_once=plain_read)

    return Slow(reopen) if may_block else reopen()


def _controlling_terminal(call: Call) -> str:
    device = int(read_whole(f"/proc/{call.thread}/stat").rpartition(b")")[2].split()[4])
    call.confirm()
    if os.major(device) != 136:  # not a pseudo-terminal
        raise error(errno.ENXIO)
    return f"/dev/pts/{os.minor(device)}"


def _is_standard_stream(call: Call, fd: int) -> bool:
    """Whether the caller has this terminal open for both directions already, as with /dev/stderr."""
    wanted = read_whole(f"/proc/self/fdinfo/{fd}")
    for stream in range(3):
        try:
            held = call.describe(stream)
        except OSError:
            continue
        same = all(field(held, key) == field(wanted, key) for key in (b"mnt_id", b"ino"))
        if same and field(held, b"flags", 8) & (os.O_ACCMODE | os.O_PATH) == os.O_RDWR:
            return True
    return False
