"""The short way for the commonest call by far: `openat` of an ordinary file or folder, only to read it.

It pins, locates and judges as `opening` does, and leaves to that whatever is not plainly allowed.
"""

import ctypes
import errno
import os
import stat
import struct

from sandbox.broker import syscall_table
from sandbox.broker.call import ENCODING, Call, Descriptor
from sandbox.broker.file_policy import DELETED, FilePolicy
from sandbox.broker.resolve import AT_FDCWD, HOW, HOW_SIZE, OPENAT2, in_another_proc, own_descriptors, start
from sandbox.kernel.syscalls import libc

OPENAT, REGISTERS = syscall_table.FILES["openat"], struct.Struct("<i4xQi")
LARGE_FILE = 0o400000 if os.uname().machine == "aarch64" else 0o100000  # Python has 0 for it
PLAIN = os.O_CLOEXEC | os.O_NONBLOCK | os.O_NOCTTY | os.O_DIRECTORY | LARGE_FILE
SPECIAL = ("/proc", "/dev")  # where a name means one thing to the caller and another to the broker


def open_to_read(access: FilePolicy, call: Call) -> int | Descriptor | None:
    """Needs no lock, because it changes nothing, and a hidden file that can move is known by its inode."""
    folder, address, flags = REGISTERS.unpack_from(call.registers)
    if call.number != OPENAT or flags & ~PLAIN:
        return None
    path = call.text(address)
    if not path or path.startswith(SPECIAL):
        return None
    base = AT_FDCWD if path[0] == "/" else start(call, folder)
    fd = libc.syscall(OPENAT2, base, path.encode(ENCODING, "surrogateescape"), HOW[True], HOW_SIZE)
    if fd < 0:
        return -errno.ENOENT if ctypes.get_errno() == errno.ENOENT else None
    name, ours = str(call.hold(fd)), own_descriptors()
    place, found = os.readlink(name, dir_fd=ours), os.fstat(fd)
    if (
        stat.S_IFMT(found.st_mode) not in (stat.S_IFREG, stat.S_IFDIR)
        or place.startswith(SPECIAL)
        or place.endswith(DELETED)
        or access.blocks_read(place)
        or (found.st_dev, found.st_ino) in access.stand_ins.pins
        or (not found.st_blocks and in_another_proc(fd, place))
    ):
        return None
    return Descriptor(call.hold(os.open(name, flags, dir_fd=ours)), bool(flags & os.O_CLOEXEC), at_once=True)
