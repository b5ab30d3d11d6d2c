"""Opens files for commands."""

import errno
import fcntl
import os
import stat
import struct

from sandbox.broker.access import Access
from sandbox.broker.call import CONTINUE, Answer, Call, Descriptor, Slow, check, error, field, read_whole
from sandbox.broker.resolve import AT_FDCWD, MAX_LINKS, handle, pin, pin_parent, start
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
    base = start(call, folder, name)
    if not (flags & os.O_CREAT and flags & os.O_EXCL):
        try:
            fd, place = pin(call, base, name, follow=not flags & os.O_NOFOLLOW)
        except FileNotFoundError:
            if not flags & os.O_CREAT:
                raise
        else:
            return _open_existing(access, call, fd, place, flags, mode)
    return _create(access, call, base, name, flags, mode)


def _create(access: Access, call: Call, base: int, path: str, flags: int, mode: int) -> Answer:
    for _ in range(MAX_LINKS):
        base, name, place = pin_parent(call, base, path)
        if flags & (os.O_EXCL | os.O_NOFOLLOW) or not os.path.islink(f"{handle(base)}/{name}"):
            access.check_new(base, name, place)
            if name.endswith("/"):
                raise error(errno.EISDIR)
            call.adopt_umask()
            fd = os.open(name, flags | os.O_NOFOLLOW | os.O_NOCTTY, mode & 0o7777, dir_fd=base)
            return Descriptor(call.hold(fd), bool(flags & os.O_CLOEXEC))
        path = os.readlink(name, dir_fd=base)  # It dangles, and the kernel would make its target.
    raise error(errno.ELOOP)


def _open_existing(access: Access, call: Call, fd: int, place: str, flags: int, mode: int) -> Answer:
    kind = stat.S_IFMT(os.fstat(fd).st_mode)
    writes = bool(flags & (os.O_ACCMODE | os.O_TRUNC | TMPFILE))
    if flags & os.O_DIRECTORY and kind != stat.S_IFDIR:
        raise error(errno.ENOTDIR)
    if kind == stat.S_IFLNK:
        raise error(errno.ELOOP)
    if kind == stat.S_IFDIR and (writes or flags & os.O_CREAT) and not flags & TMPFILE:
        raise error(errno.EISDIR)
    if place == "/dev/tty":
        if flags & os.O_ACCMODE in (os.O_WRONLY, os.O_RDWR):
            return CONTINUE  # Landlock lets commands open nothing for writing but plain devices.
        fd, place = pin(call, AT_FDCWD, _controlling_terminal(call))
    elif kind == stat.S_IFCHR and place.startswith("/dev/pts/") and place not in MULTIPLEXERS:
        if not access.owned.has("terminal", place) and not _is_standard_stream(call, fd):
            raise error(errno.EACCES)
    elif kind in (stat.S_IFCHR, stat.S_IFBLK):
        access.check_device(fd, place)
    else:
        access.check_pinned(fd, place, writes)
    if flags & TMPFILE:
        call.adopt_umask()

    def reopen() -> Descriptor:
        how = flags & ~(os.O_CREAT | os.O_NOFOLLOW) | os.O_NOCTTY
        # Not os.open, which would try again after the signal that cancels slow work.
        opened = call.hold(check(libc.open(handle(fd).encode(), how, mode & 0o7777)))
        if place in MULTIPLEXERS:
            (number,) = struct.unpack("I", fcntl.ioctl(opened, TIOCGPTN, bytes(4)))
            access.owned.add(opened, "terminal", f"/dev/pts/{number}")
        plain_read = not writes and kind in (stat.S_IFREG, stat.S_IFDIR)
        return Descriptor(opened, bool(flags & os.O_CLOEXEC), at_once=plain_read)

    return Slow(reopen) if kind == stat.S_IFIFO else reopen()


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
