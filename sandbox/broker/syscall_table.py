"""Every system call that the broker answers. `filters` sends these to it, and `handlers` answers them."""

import os

STAGING = range(1008, 1024)  # descriptor numbers for protected files: the last that `select` takes
WATCHING = range(1004, 1008)  # and for inotify instances


def _numbers(table: dict[str, tuple[int, int | None]]) -> dict[str, int]:
    """Each row has the number on x86_64 and on arm64, which lacks the older calls."""
    column = os.uname().machine == "aarch64"
    return {name: number for name, row in table.items() if (number := row[column]) is not None}


FILES = _numbers(
    {
        "open": (2, None),
        "creat": (85, None),
        "openat": (257, 56),
        "mkdir": (83, None),
        "mkdirat": (258, 34),
        "mknod": (133, None),
        "mknodat": (259, 33),
        "symlink": (88, None),
        "symlinkat": (266, 36),
        "unlink": (87, None),
        "rmdir": (84, None),
        "unlinkat": (263, 35),
        "link": (86, None),
        "linkat": (265, 37),
        "rename": (82, None),
        "renameat": (264, 38),
        "renameat2": (316, 276),
        # A C library makes this call as a program starts, when no signal handler could interrupt it.
        "set_tid_address": (218, 96),
        "close": (3, 57),
        "fstat": (5, 80),
        "newfstatat": (262, 79),
        "inotify_init": (253, None),
        "inotify_init1": (294, 26),
        "read": (0, 63),
        "truncate": (76, 45),
        "chmod": (90, None),
        "fchmod": (91, 52),
        "fchmodat": (268, 53),
        "fchmodat2": (452, 452),
        "setxattr": (188, 5),
        "lsetxattr": (189, 6),
        "fsetxattr": (190, 7),
        "removexattr": (197, 14),
        "lremovexattr": (198, 15),
        "fremovexattr": (199, 16),
    }
)
# Neither makes a file run, and undo restores neither. So they come here only where no mount stops them.
OWNERS_AND_TIMES = _numbers(
    {
        "chown": (92, None),
        "lchown": (94, None),
        "fchown": (93, 55),
        "fchownat": (260, 54),
        "utime": (132, None),
        "utimes": (235, None),
        "futimesat": (261, None),
        "utimensat": (280, 88),
    }
)

SOCKETS = _numbers(
    {
        "socket": (41, 198),
        "socketpair": (53, 199),
        "bind": (49, 200),
        "listen": (50, 201),
        "connect": (42, 203),
    }
)
SYSTEM_V = _numbers(
    {
        "shmget": (29, 194),
        "shmat": (30, 196),
        "shmctl": (31, 195),
        "semget": (64, 190),
        "semop": (65, 193),
        "semtimedop": (220, 192),
        "semctl": (66, 191),
        "msgget": (68, 186),
        "msgsnd": (69, 189),
        "msgrcv": (70, 188),
        "msgctl": (71, 187),
    }
)
PROCESSES = _numbers(
    {
        "kill": (62, 129),
        "pidfd_send_signal": (424, 424),
        "tkill": (200, 130),
        "tgkill": (234, 131),
        "rt_sigqueueinfo": (129, 138),
        "rt_tgsigqueueinfo": (297, 240),
        "fcntl": (72, 25),
        "sched_setaffinity": (203, 122),
        "sched_setattr": (314, 274),
        "sched_setparam": (142, 118),
        "sched_setscheduler": (144, 119),
        "setpriority": (141, 140),
        "ioprio_set": (251, 30),
    }
)
# The broker reads the launcher's memory, so commands could too. These keep them from changing it.
TRACING = _numbers(
    {
        "ptrace": (101, 117),
        "process_vm_writev": (311, 271),
        "prlimit64": (302, 261),
    }
)
ALL = FILES | OWNERS_AND_TIMES | SOCKETS | SYSTEM_V | PROCESSES | TRACING
