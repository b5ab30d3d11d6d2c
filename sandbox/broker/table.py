"""Every system call that the broker answers. The filter and the dispatch are both made from this table."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    # Its number on x86_64 and on arm64, its handler, the parameter that each register fills, and constants.
    Row = tuple[int, int | None, str, str, dict[str, int]]

# These parameters take a whole register. The kernel reads the others as 32-bit numbers, and so do we.
WIDE = frozenset({"path", "new_path", "text", "times", "value", "size", "address"})
WROTE, MADE, REMOVED, MOVED = "wmrv"  # how a note to the agent begins; the last three are about folders
STAGING = range(1008, 1024)  # descriptor numbers for protected files: the last that `select` takes
WATCHING = range(1004, 1008)  # and for inotify instances

_NOFOLLOW = {"flags": 0x100}
_MICROSECONDS = {"nanoseconds_per_unit": 1000}

FILES: dict[str, Row] = {
    "open": (2, None, "opening.open_file", "path flags mode", {}),
    "creat": (85, None, "opening.open_file", "path mode", {"flags": os.O_CREAT | os.O_WRONLY | os.O_TRUNC}),
    "openat": (257, 56, "opening.open_file", "folder path flags mode", {}),
    "mkdir": (83, None, "names.make_folder", "path mode", {}),
    "mkdirat": (258, 34, "names.make_folder", "folder path mode", {}),
    "mknod": (133, None, "names.make_node", "path mode", {}),
    "mknodat": (259, 33, "names.make_node", "folder path mode", {}),
    "symlink": (88, None, "names.make_symlink", "text path", {}),
    "symlinkat": (266, 36, "names.make_symlink", "text folder path", {}),
    "unlink": (87, None, "names.remove", "path", {}),
    "rmdir": (84, None, "names.remove", "path", {"flags": 0x200}),
    "unlinkat": (263, 35, "names.remove", "folder path flags", {}),
    "link": (86, None, "names.link", "path new_path", {}),
    "linkat": (265, 37, "names.link", "folder path new_folder new_path flags", {}),
    "rename": (82, None, "names.rename", "path new_path", {}),
    "renameat": (264, 38, "names.rename", "folder path new_folder new_path", {}),
    "renameat2": (316, 276, "names.rename", "folder path new_folder new_path flags", {}),
    # A C library makes this call as a program starts, when no signal handler could interrupt it.
    "set_tid_address": (218, 96, "protected.start_program", "", {}),
    "close": (3, 57, "protected.close", "fd", {}),
    "fstat": (5, 80, "protected.describe", "fd value", {}),
    "newfstatat": (262, 79, "protected.describe", "fd path value", {}),
    "inotify_init": (253, None, "watchers.make", "", {}),
    "inotify_init1": (294, 26, "watchers.make", "flags", {}),
    "read": (0, 63, "watchers.read", "fd", {}),
    "truncate": (76, 45, "metadata.truncate", "path size", {}),
    "chmod": (90, None, "metadata.change_mode", "path mode", {}),
    "fchmod": (91, 52, "metadata.change_mode", "folder mode", {}),
    "fchmodat": (268, 53, "metadata.change_mode", "folder path mode", {}),
    "fchmodat2": (452, 452, "metadata.change_mode", "folder path mode flags", {}),
    "setxattr": (188, 5, "metadata.set_attribute", "path text value size how", {}),
    "lsetxattr": (189, 6, "metadata.set_attribute", "path text value size how", _NOFOLLOW),
    "fsetxattr": (190, 7, "metadata.set_attribute", "folder text value size how", {}),
    "removexattr": (197, 14, "metadata.remove_attribute", "path text", {}),
    "lremovexattr": (198, 15, "metadata.remove_attribute", "path text", _NOFOLLOW),
    "fremovexattr": (199, 16, "metadata.remove_attribute", "folder text", {}),
}
# Neither makes a file run, and undo restores neither. So they come here only where no mount stops them.
OWNERS_AND_TIMES: dict[str, Row] = {
    "chown": (92, None, "metadata.change_owner", "path user group", {}),
    "lchown": (94, None, "metadata.change_owner", "path user group", _NOFOLLOW),
    "fchown": (93, 55, "metadata.change_owner", "folder user group", {}),
    "fchownat": (260, 54, "metadata.change_owner", "folder path user group flags", {}),
    "utime": (132, None, "metadata.change_times", "path times", {"nanoseconds_per_unit": 0}),
    "utimes": (235, None, "metadata.change_times", "path times", _MICROSECONDS),
    "futimesat": (261, None, "metadata.change_times", "folder path times", _MICROSECONDS),
    "utimensat": (280, 88, "metadata.change_times", "folder path times flags", {}),
}

SOCKETS: dict[str, Row] = {
    "socket": (41, 198, "sockets.make", "family kind protocol", {}),
    "socketpair": (53, 199, "sockets.make_pair", "family kind _ value", {}),
    "bind": (49, 200, "sockets.bind", "fd address length", {}),
    "listen": (50, 201, "sockets.listen", "fd", {}),
    "connect": (42, 203, "sockets.connect", "fd address length", {}),
}
PROCESSES: dict[str, Row] = {
    "kill": (62, 129, "processes.kill", "pid number", {}),
    "pidfd_send_signal": (424, 424, "processes.kill_by_descriptor", "fd number _ flags", {}),
    "tkill": (200, 130, "processes.aim", "pid", {}),
    "tgkill": (234, 131, "processes.aim", "_ pid", {}),
    "rt_sigqueueinfo": (129, 138, "processes.aim", "pid", {}),
    "rt_tgsigqueueinfo": (297, 240, "processes.aim", "_ pid", {}),
    "fcntl": (72, 25, "processes.set_owner", "_ _ pid", {}),
    "sched_setaffinity": (203, 122, "processes.aim", "pid", {}),
    "sched_setattr": (314, 274, "processes.aim", "pid", {}),
    "sched_setparam": (142, 118, "processes.aim", "pid", {}),
    "sched_setscheduler": (144, 119, "processes.aim", "pid", {}),
    "setpriority": (141, 140, "processes.aim_by_kind", "kind pid", {"process": 0}),
    "ioprio_set": (251, 30, "processes.aim_by_kind", "kind pid", {"process": 1}),
}
# The broker reads the launcher's memory, so commands could too. These keep them from changing it.
TRACING: dict[str, Row] = {
    "ptrace": (101, 117, "processes.aim", "_ pid", {}),
    "process_vm_writev": (311, 271, "processes.aim", "pid", {}),
    "prlimit64": (302, 261, "processes.set_tag", "", {}),
}

_ON_ARM = os.uname().machine == "aarch64"


def number_of(row: Row) -> int | None:
    """None if this processor has no such call."""
    return row[1] if _ON_ARM else row[0]
