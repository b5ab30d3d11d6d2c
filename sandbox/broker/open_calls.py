"""Opens files for commands."""

import errno
import fcntl
import os
import stat
import struct

from sandbox.broker import staged_calls, staging
from sandbox.broker.call import CONTINUE, Answer, Call, Descriptor, Slow, check, error, field, read_whole
from sandbox.broker.file_policy import ANY_CHILD, CLOSED, DELETED, DIRECT, NOTABLE, SHARED
from sandbox.broker.file_state import Files
from sandbox.broker.resolve import (
    AT_FDCWD,
    MAX_LINKS,
    entry,
    handle,
    in_another_proc,
    own_descriptors,
    pin,
    pin_parent,
    start,
)
from sandbox.kernel.syscalls import libc
from sandbox.protection.change_notes import WROTE

TIOCGPTN = 0x80045430
TMPFILE = os.O_TMPFILE & ~os.O_DIRECTORY
MULTIPLEXERS = ("/dev/ptmx", "/dev/pts/ptmx")


def open_file(files: Files, call: Call, path: int, flags: int, mode: int, folder: int = AT_FDCWD) -> Answer:
    if flags & os.O_PATH:
        return CONTINUE  # The flags are in a register, and such a descriptor opens nothing.
    access = files.access
    name = access.redirect(call.text(path))
    if not name:
        raise error(errno.ENOENT)
    if name == "/dev/null" and _may_continue(files, flags):
        return CONTINUE
    if not access.host and not flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC | TMPFILE):
        return _read_past_mounts(files, call, folder, name, flags)
    if flags & os.O_CREAT:
        return _create(files, call, entry(call, folder, name), flags, mode)
    if flags & TMPFILE and name == "/tmp" and access.zone(f"/tmp/{ANY_CHILD}") == CLOSED:
        name = access.private[0]  # C's `tmpfile` ignores TMPDIR. The file has no name, so any folder will do.
    fd, place = pin(call, start(call, folder, name), name, follow=not flags & os.O_NOFOLLOW)
    return _open_existing(files, call, fd, place, flags, mode)


def _read_past_mounts(files: Files, call: Call, folder: int, name: str, flags: int) -> Answer:
    """Git and many editors save by rename, which drops the stand-in's mount until the agent has restored it.

    May continue: where mounts confine, a read needs no broker.
    """
    stand_ins = files.access.stand_ins
    if any(place.endswith("/" + name.rpartition("/")[2]) for place in stand_ins.contents):
        try:
            fd, place = pin(call, start(call, folder, name), name, follow=not flags & os.O_NOFOLLOW)
        except OSError:
            return CONTINUE
        if (place := place.removesuffix(DELETED)) in stand_ins.contents and not flags & os.O_DIRECTORY:
            return _hand_out_stand_in(files, call, place, os.fstat(fd), flags)
    return CONTINUE


def _hand_out_stand_in(files: Files, call: Call, place: str, real: os.stat_result, flags: int) -> Descriptor:
    copy = call.hold(files.access.stand_ins.open(place, real))
    return Descriptor(copy, bool(flags & os.O_CLOEXEC), number=staging.free_number(call))


def _may_continue(files: Files, flags: int) -> bool:
    """Whatever its path becomes, Landlock refuses such a call all but private folders and plain devices."""
    return files.access.landlocked and flags & os.O_ACCMODE in (os.O_WRONLY, os.O_RDWR)


def _create(files: Files, call: Call, found: tuple[int, str, str], flags: int, mode: int) -> Answer:
    for _ in range(MAX_LINKS):
        parent, name, place = found
        if flags & os.O_EXCL or not os.access(name, os.F_OK, dir_fd=parent, follow_symlinks=False):
            try:
                return _create_new(files, call, parent, name, place, flags, mode)
            except FileExistsError:
                if flags & os.O_EXCL:
                    raise
                files.retract()
        try:
            fd, place = pin(call, parent, name, follow=not flags & os.O_NOFOLLOW)
        except FileNotFoundError:
            if os.path.islink(
                f"{handle(parent)}/{name}"
            ):  # It dangles, and the kernel would make its target.
                found = pin_parent(call, parent, os.readlink(name, dir_fd=parent))
        else:
            return _open_existing(files, call, fd, place, flags, mode)
    raise error(errno.ELOOP)


def _create_new(
    files: Files, call: Call, parent: int, name: str, place: str, flags: int, mode: int
) -> Answer:
    zone = files.access.zone_at(parent, place)
    if zone == DIRECT and _may_continue(files, flags):
        return CONTINUE
    if zone in (NOTABLE, CLOSED):
        files.check_new(parent, name, place, lambda: files.git(call))
    if name[-1] == "/":
        raise error(errno.EISDIR)
    if zone in (NOTABLE, CLOSED) and (role := files.lock_for_role(place, zone)):
        return staged_calls.stage_new(files, call, role, parent, name, place, flags, mode)
    if zone >= SHARED:
        files.recorder.creating(files.tag, parent, name, place, False)
        files.announce(WROTE, place)
    call.adopt_umask()
    # Only ever a new file: one that is there may be a FIFO or a device, and is checked as such.
    fd = call.hold(os.open(name, flags | os.O_EXCL, mode & 0o7777, dir_fd=parent))
    files.recorder.created(files.tag, fd, place)
    return Descriptor(fd, bool(flags & os.O_CLOEXEC), at_once=not mode & 0o111)


def _open_existing(files: Files, call: Call, fd: int, place: str, flags: int, mode: int) -> Answer:
    access, found = files.access, os.fstat(fd)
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
    if (
        kind in (stat.S_IFCHR, stat.S_IFBLK)
        and _may_continue(files, flags)
        and (place == "/dev/tty" or (not access.host and access.zone(place) == DIRECT))
    ):
        return CONTINUE
    if place == "/dev/tty":
        fd, place = pin(call, AT_FDCWD, _controlling_terminal(call))
    elif access.host and kind == stat.S_IFCHR and place.startswith("/dev/pts/") and place not in MULTIPLEXERS:
        if not files.owned.has("terminal", place) and not _is_standard_stream(call, fd):
            raise error(errno.EACCES)
    elif kind in (stat.S_IFCHR, stat.S_IFBLK):
        access.check_device(fd, place)
        may_block = not access.host or place not in access.host["devices"]  # as a serial line does
    elif not writes:
        if (found.st_dev, found.st_ino) in access.stand_ins.pins:
            access.follow_moves()
        if (masked := place.removesuffix(DELETED)) in access.stand_ins.contents and kind == stat.S_IFREG:
            return _hand_out_stand_in(files, call, masked, found, flags)
        access.check_read(fd, place)
    else:
        zone = access.zone_of_pinned(fd, f"{place}/{ANY_CHILD}" if flags & TMPFILE else place)
        if zone == DIRECT and _may_continue(files, flags) and not flags & TMPFILE:  # which may be redirected
            return CONTINUE
        if zone == CLOSED:
            raise access.refuse_file(fd, place)
        if zone >= SHARED and kind == stat.S_IFREG:
            if files.lock_for_role(place, zone):
                return staged_calls.stage_existing(files, call, fd, place, flags)
            if not os.access(handle(fd), os.W_OK, effective_ids=True):
                raise error(errno.EACCES)  # before the journal copies it
            files.recorder.writing(files.tag, fd, place)
            files.announce(WROTE, place)
    if flags & TMPFILE:
        call.adopt_umask()

    def reopen() -> Descriptor:
        how = flags & ~(os.O_CREAT | os.O_NOFOLLOW) | os.O_NOCTTY
        # Not os.open, which would try again after the signal that cancels slow work.
        opened = call.hold(check(libc.openat(own_descriptors(), b"%d" % fd, how, mode & 0o7777)))
        if place in MULTIPLEXERS and access.host:
            (number,) = struct.unpack("I", fcntl.ioctl(opened, TIOCGPTN, bytes(4)))
            files.owned.add(opened, "terminal", f"/dev/pts/{number}")
        plain = kind in (stat.S_IFREG, stat.S_IFDIR) and not (writes and found.st_mode & 0o111)
        return Descriptor(opened, bool(flags & os.O_CLOEXEC), at_once=plain)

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
            continue  # That stream is closed.
        same = all(field(held, key) == field(wanted, key) for key in (b"mnt_id", b"ino"))
        if same and field(held, b"flags", 8) & (os.O_ACCMODE | os.O_PATH) == os.O_RDWR:
            return True
    return False
