"""Changes modes, owners, times, sizes and attributes for commands. Landlock covers none but sizes."""

import errno
import os
import stat
import struct

from sandbox.broker.access import Access
from sandbox.broker.call import MAX_READ, Call, check, error
from sandbox.broker.names import existing
from sandbox.broker.resolve import AT_FDCWD, handle
from sandbox.linux.syscalls import libc

TIMES = struct.Struct("=4q")


def change_mode(
    access: Access, call: Call, mode: int, path: int | None = None, folder: int = AT_FDCWD, flags: int = 0
) -> int:
    fd = existing(access, call, folder, path, flags)
    if stat.S_ISLNK(os.fstat(fd).st_mode):
        raise error(errno.EOPNOTSUPP)
    os.chmod(handle(fd), mode & 0o7777)
    return 0


def change_owner(
    access: Access,
    call: Call,
    user: int,
    group: int,
    path: int | None = None,
    folder: int = AT_FDCWD,
    flags: int = 0,
) -> int:
    fd = existing(access, call, folder, path, flags)
    return check(libc.chown(handle(fd).encode(), user, group))


def change_times(
    access: Access,
    call: Call,
    path: int,
    times: int,
    folder: int = AT_FDCWD,
    flags: int = 0,
    nanoseconds_per_unit: int = 1,
) -> int:
    """`nanoseconds_per_unit` is 0 for the oldest form, which has whole seconds only."""
    fd = existing(access, call, folder, path or None, flags)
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
    return check(libc.utimensat(AT_FDCWD, handle(fd).encode(), stamps, 0))


def truncate(access: Access, call: Call, path: int, size: int) -> int:
    if size >= 1 << 63:
        raise error(errno.EINVAL)
    fd = existing(access, call, AT_FDCWD, path, 0)
    os.truncate(handle(fd), size)
    return 0


def set_attribute(
    access: Access,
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
    fd = existing(access, call, folder, path, flags)
    os.setxattr(handle(fd), call.text(text), call.read(value, size), how)
    return 0


def remove_attribute(
    access: Access, call: Call, text: int, path: int | None = None, folder: int = AT_FDCWD, flags: int = 0
) -> int:
    fd = existing(access, call, folder, path, flags)
    os.removexattr(handle(fd), call.text(text))
    return 0
