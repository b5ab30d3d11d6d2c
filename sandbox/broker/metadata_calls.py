"""Changes modes, owners, times, sizes and attributes for commands. Landlock covers none but sizes."""

import errno
import os
import stat
import struct

from sandbox.broker import staging
from sandbox.broker.call import MAX_READ, Call, check, error
from sandbox.broker.directory_calls import AT_EMPTY_PATH, pin_file
from sandbox.broker.file_policy import CLOSED, SHARED
from sandbox.broker.file_state import Files, held_at
from sandbox.broker.resolve import AT_FDCWD, handle, own_descriptors, pin_parent
from sandbox.kernel.syscalls import libc
from sandbox.protection.change_notes import WROTE

ACCESS_LIST = "system.posix_acl_access"  # setting it sets the mode
TIMES = struct.Struct("=4q")


def _existing(files: Files, call: Call, folder: int, path: int | None, flags: int) -> tuple[int, str, int]:
    """Pins a file that is about to change. Returns its place and its zone too."""
    fd, place = pin_file(files, call, folder, path, flags)
    zone = files.access.zone_of_pinned(fd, place)
    if zone == CLOSED:
        raise files.access.refuse_file(fd, place)
    return fd, place, zone


def change_mode(
    files: Files, call: Call, mode: int, path: int | None = None, folder: int = AT_FDCWD, flags: int = 0
) -> int:
    fd, place, zone = _existing(files, call, folder, path, flags)
    old = os.fstat(fd).st_mode
    if stat.S_ISLNK(old):
        raise error(errno.EOPNOTSUPP)
    if zone >= SHARED and (old ^ mode) & 0o7777:
        # Whether its owner can read and run it decides whether a hook runs, and whether settings apply.
        if (old ^ mode) & 0o500 and (role := files.lock_for_role(place, zone)):
            parent, name, _ = pin_parent(call, AT_FDCWD, place)
            content = (held_at(role, parent, name) or (b"", 0))[0]
            files.judge(
                role, parent, name, place, (content, stat.S_IFMT(old) | mode & 0o7777), files.git(call)
            )
        files.recorder.changing_mode(files.tag, fd, place)
    os.chmod(str(fd), mode & 0o7777, dir_fd=own_descriptors())
    return 0


def change_owner(
    files: Files,
    call: Call,
    user: int,
    group: int,
    path: int | None = None,
    folder: int = AT_FDCWD,
    flags: int = 0,
) -> int:
    fd, place, zone = _existing(files, call, folder, path, flags)
    if zone >= SHARED:
        files.recorder.changing_mode(files.tag, fd, place)
    return check(libc.fchownat(fd, b"", user, group, AT_EMPTY_PATH))


def change_times(
    files: Files,
    call: Call,
    path: int,
    times: int,
    folder: int = AT_FDCWD,
    flags: int = 0,
    nanoseconds_per_unit: int = 1,
) -> int:
    """`nanoseconds_per_unit` is 0 for the oldest form, which has whole seconds only."""
    fd, place, zone = _existing(files, call, folder, path or None, flags)
    if zone >= SHARED:
        files.recorder.changing_mode(files.tag, fd, place)
    stamps = None
    if times and nanoseconds_per_unit:
        accessed, accessed_part, changed, changed_part = TIMES.unpack(call.read(times, TIMES.size))
        parts = accessed_part * nanoseconds_per_unit, changed_part * nanoseconds_per_unit
        if not all(0 <= part < 1 << 30 for part in parts):  # UTIME_NOW and UTIME_OMIT lie just below
            raise error(errno.EINVAL)
        stamps = TIMES.pack(accessed, parts[0], changed, parts[1])
    elif times:
        accessed, changed = struct.unpack("=2q", call.read(times, 16))
        stamps = TIMES.pack(accessed, 0, changed, 0)
    return check(libc.utimensat(own_descriptors(), b"%d" % fd, stamps, 0))


def truncate(files: Files, call: Call, path: int, size: int) -> int:
    if size >= 1 << 63:
        raise error(errno.EINVAL)
    fd, place, zone = _existing(files, call, AT_FDCWD, path, 0)
    if zone >= SHARED and stat.S_ISREG(os.fstat(fd).st_mode):
        if role := files.lock_for_role(place, zone):
            parent, name, _ = pin_parent(call, AT_FDCWD, place)
            content, mode = staging.version_at(parent, name) or (b"", 0)
            version = content[:size].ljust(min(size, staging.MAX_SIZE + 1), b"\0"), mode
            files.judge(role, parent, name, place, version, files.git(call))
            files.replace(parent, name, place, version)
            return 0
        files.recorder.writing(files.tag, fd, place)
        files.announce(WROTE, place)
    os.truncate(handle(fd), size)
    return 0


def set_attribute(
    files: Files,
    call: Call,
    text: int,
    value: int,
    size: int,
    how: int,
    path: int | None = None,
    folder: int = AT_FDCWD,
    flags: int = 0,
) -> int:
    if size > MAX_READ:
        raise error(errno.E2BIG)
    fd, place, zone = _existing(files, call, folder, path, flags)
    if (name := call.text(text)) == ACCESS_LIST and zone >= SHARED:
        if files.lock_for_role(place, zone):
            raise error(errno.EOPNOTSUPP)  # Programs then fall back on `chmod`, which is judged.
        files.recorder.changing_mode(files.tag, fd, place)
    os.setxattr(handle(fd), name, call.read(value, size), how)
    return 0


def remove_attribute(
    files: Files, call: Call, text: int, path: int | None = None, folder: int = AT_FDCWD, flags: int = 0
) -> int:
    fd = _existing(files, call, folder, path, flags)[0]
    os.removexattr(handle(fd), call.text(text))
    return 0
