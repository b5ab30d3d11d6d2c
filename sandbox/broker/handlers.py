"""The handler of each call in `syscall_table`, and which register is which of its arguments.

Each entry takes the state that it works on (`s`), the waiting call (`c`), and the call's six registers, read
two ways: as C ints (`i`), of which the kernel too takes only the low 32 bits, and whole (`q`), for pointers
and sizes.
"""

from __future__ import annotations

import _struct
import os

from sandbox.broker import (
    connect_calls,
    inotify_calls,
    process_calls,
    socket_calls,
    staged_calls,
    syscall_table,
)
from sandbox.broker.directory_calls import link, make_folder, make_node, make_symlink, remove, rename
from sandbox.broker.metadata_calls import (
    change_mode,
    change_owner,
    change_times,
    remove_attribute,
    set_attribute,
    truncate,
)
from sandbox.broker.open_calls import open_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import TypeVar

    from sandbox.broker.call import Answer, Call
    from sandbox.broker.file_state import Files
    from sandbox.broker.ipc_calls import SystemV
    from sandbox.broker.ownership import Owned

    State = TypeVar("State")
    Handler = Callable[[State, Call, tuple[int, ...], tuple[int, ...]], Answer]

AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR = 0x100, 0x200
_CREAT = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
_as_ints, _as_words = _struct.Struct("<" + "i4x" * 6).unpack_from, _struct.Struct("<6Q").unpack_from

FILES: dict[str, Handler[Files]] = {
    "open": lambda s, c, i, q: open_file(s, c, path=q[0], flags=i[1], mode=i[2]),
    "creat": lambda s, c, i, q: open_file(s, c, path=q[0], mode=i[1], flags=_CREAT),
    "openat": lambda s, c, i, q: open_file(s, c, folder=i[0], path=q[1], flags=i[2], mode=i[3]),
    "mkdir": lambda s, c, i, q: make_folder(s, c, path=q[0], mode=i[1]),
    "mkdirat": lambda s, c, i, q: make_folder(s, c, folder=i[0], path=q[1], mode=i[2]),
    "mknod": lambda s, c, i, q: make_node(s, c, path=q[0], mode=i[1]),
    "mknodat": lambda s, c, i, q: make_node(s, c, folder=i[0], path=q[1], mode=i[2]),
    "symlink": lambda s, c, i, q: make_symlink(s, c, text=q[0], path=q[1]),
    "symlinkat": lambda s, c, i, q: make_symlink(s, c, text=q[0], folder=i[1], path=q[2]),
    "unlink": lambda s, c, i, q: remove(s, c, path=q[0]),
    "rmdir": lambda s, c, i, q: remove(s, c, path=q[0], flags=AT_REMOVEDIR),
    "unlinkat": lambda s, c, i, q: remove(s, c, folder=i[0], path=q[1], flags=i[2]),
    "link": lambda s, c, i, q: link(s, c, path=q[0], new_path=q[1]),
    "linkat": lambda s, c, i, q: link(
        s, c, folder=i[0], path=q[1], new_folder=i[2], new_path=q[3], flags=i[4]
    ),
    "rename": lambda s, c, i, q: rename(s, c, path=q[0], new_path=q[1]),
    "renameat": lambda s, c, i, q: rename(s, c, folder=i[0], path=q[1], new_folder=i[2], new_path=q[3]),
    "renameat2": lambda s, c, i, q: rename(
        s, c, folder=i[0], path=q[1], new_folder=i[2], new_path=q[3], flags=i[4]
    ),
    "set_tid_address": lambda s, c, i, q: staged_calls.start_program(s, c),
    "close": lambda s, c, i, q: staged_calls.close(s, c, fd=i[0]),
    "fstat": lambda s, c, i, q: staged_calls.describe(s, c, fd=i[0], value=q[1]),
    "newfstatat": lambda s, c, i, q: staged_calls.describe(s, c, fd=i[0], path=q[1], value=q[2]),
    "inotify_init": lambda s, c, i, q: inotify_calls.make(s, c),
    "inotify_init1": lambda s, c, i, q: inotify_calls.make(s, c, flags=i[0]),
    "read": lambda s, c, i, q: inotify_calls.read(s, c, fd=i[0]),
    "truncate": lambda s, c, i, q: truncate(s, c, path=q[0], size=q[1]),
    "chmod": lambda s, c, i, q: change_mode(s, c, path=q[0], mode=i[1]),
    "fchmod": lambda s, c, i, q: change_mode(s, c, folder=i[0], mode=i[1]),
    "fchmodat": lambda s, c, i, q: change_mode(s, c, folder=i[0], path=q[1], mode=i[2]),
    "fchmodat2": lambda s, c, i, q: change_mode(s, c, folder=i[0], path=q[1], mode=i[2], flags=i[3]),
    "setxattr": lambda s, c, i, q: set_attribute(s, c, path=q[0], text=q[1], value=q[2], size=q[3], how=i[4]),
    "lsetxattr": lambda s, c, i, q: set_attribute(
        s, c, path=q[0], text=q[1], value=q[2], size=q[3], how=i[4], flags=AT_SYMLINK_NOFOLLOW
    ),
    "fsetxattr": lambda s, c, i, q: set_attribute(
        s, c, folder=i[0], text=q[1], value=q[2], size=q[3], how=i[4]
    ),
    "removexattr": lambda s, c, i, q: remove_attribute(s, c, path=q[0], text=q[1]),
    "lremovexattr": lambda s, c, i, q: remove_attribute(
        s, c, path=q[0], text=q[1], flags=AT_SYMLINK_NOFOLLOW
    ),
    "fremovexattr": lambda s, c, i, q: remove_attribute(s, c, folder=i[0], text=q[1]),
    "chown": lambda s, c, i, q: change_owner(s, c, path=q[0], user=i[1], group=i[2]),
    "lchown": lambda s, c, i, q: change_owner(
        s, c, path=q[0], user=i[1], group=i[2], flags=AT_SYMLINK_NOFOLLOW
    ),
    "fchown": lambda s, c, i, q: change_owner(s, c, folder=i[0], user=i[1], group=i[2]),
    "fchownat": lambda s, c, i, q: change_owner(
        s, c, folder=i[0], path=q[1], user=i[2], group=i[3], flags=i[4]
    ),
    "utime": lambda s, c, i, q: change_times(s, c, path=q[0], times=q[1], nanoseconds_per_unit=0),
    "utimes": lambda s, c, i, q: change_times(s, c, path=q[0], times=q[1], nanoseconds_per_unit=1000),
    "futimesat": lambda s, c, i, q: change_times(
        s, c, folder=i[0], path=q[1], times=q[2], nanoseconds_per_unit=1000
    ),
    "utimensat": lambda s, c, i, q: change_times(s, c, folder=i[0], path=q[1], times=q[2], flags=i[3]),
}
SOCKETS: dict[str, Handler[socket_calls.Sockets]] = {
    "socket": lambda s, c, i, q: socket_calls.make(s, c, family=i[0], kind=i[1], protocol=i[2]),
    "socketpair": lambda s, c, i, q: socket_calls.make_pair(s, c, family=i[0], kind=i[1], value=q[3]),
    "bind": lambda s, c, i, q: socket_calls.bind(s, c, fd=i[0], address=q[1], length=i[2]),
    "listen": lambda s, c, i, q: socket_calls.listen(s, c, fd=i[0]),
    "connect": lambda s, c, i, q: connect_calls.connect(s, c, fd=i[0], address=q[1], length=i[2]),
}
SYSTEM_V: dict[str, Handler[SystemV]] = {
    "shmget": lambda s, c, i, q: s.get("shm", key=i[0], size=q[1], flags=i[2]),
    "semget": lambda s, c, i, q: s.get("sem", key=i[0], size=i[1], flags=i[2]),
    "msgget": lambda s, c, i, q: s.get("msg", key=i[0], size=0, flags=i[1]),
    "shmat": lambda s, c, i, q: s.use("shm", number=i[0]),
    "semop": lambda s, c, i, q: s.use("sem", number=i[0]),
    "semtimedop": lambda s, c, i, q: s.use("sem", number=i[0]),
    "msgsnd": lambda s, c, i, q: s.use("msg", number=i[0]),
    "msgrcv": lambda s, c, i, q: s.use("msg", number=i[0]),
    "shmctl": lambda s, c, i, q: s.control("shm", number=i[0], command=i[1]),
    "semctl": lambda s, c, i, q: s.control("sem", number=i[0], command=i[2]),
    "msgctl": lambda s, c, i, q: s.control("msg", number=i[0], command=i[1]),
}
PROCESSES: dict[str, Handler[Owned]] = {
    "kill": lambda s, c, i, q: process_calls.kill(s, c, pid=i[0], number=i[1]),
    "pidfd_send_signal": lambda s, c, i, q: process_calls.kill_by_descriptor(
        s, c, fd=i[0], number=i[1], flags=i[3]
    ),
    "tkill": lambda s, c, i, q: process_calls.aim(s, c, pid=i[0]),
    "tgkill": lambda s, c, i, q: process_calls.aim(s, c, pid=i[1]),
    "rt_sigqueueinfo": lambda s, c, i, q: process_calls.aim(s, c, pid=i[0]),
    "rt_tgsigqueueinfo": lambda s, c, i, q: process_calls.aim(s, c, pid=i[1]),
    "fcntl": lambda s, c, i, q: process_calls.set_owner(s, c, pid=i[2]),
    "sched_setaffinity": lambda s, c, i, q: process_calls.aim(s, c, pid=i[0]),
    "sched_setattr": lambda s, c, i, q: process_calls.aim(s, c, pid=i[0]),
    "sched_setparam": lambda s, c, i, q: process_calls.aim(s, c, pid=i[0]),
    "sched_setscheduler": lambda s, c, i, q: process_calls.aim(s, c, pid=i[0]),
    "setpriority": lambda s, c, i, q: process_calls.aim_by_kind(s, c, kind=i[0], pid=i[1], process=0),
    "ioprio_set": lambda s, c, i, q: process_calls.aim_by_kind(s, c, kind=i[0], pid=i[1], process=1),
    "ptrace": lambda s, c, i, q: process_calls.aim(s, c, pid=i[1]),
    "process_vm_writev": lambda s, c, i, q: process_calls.aim(s, c, pid=i[0]),
    "prlimit64": lambda s, c, i, q: process_calls.set_tag(s, c),
}


def by_number(table: Mapping[str, Handler[State]], state: State) -> dict[int, Callable[[Call], Answer]]:
    """The handlers for this processor, bound to their state."""

    def bind(handler: Handler[State]) -> Callable[[Call], Answer]:
        return lambda call: handler(state, call, _as_ints(call.registers), _as_words(call.registers))

    return {number: bind(table[name]) for name, number in syscall_table.ALL.items() if name in table}
