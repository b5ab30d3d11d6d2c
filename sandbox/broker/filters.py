"""When each call goes to the broker, and the calls that would go round it. Stacked on the base filter."""

import errno
import os
from collections.abc import Mapping, Sequence

from sandbox.broker import syscall_table
from sandbox.kernel import tags
from sandbox.kernel.filters import NE, NOTIFY, Condition, Rule, base_rules, equals, fail, has_bits

When = Sequence[tuple[Condition, ...]]  # any one of these

_UNIX, _INET, _INET6, _NETLINK = 1, 2, 10, 16
_UNIX_ADDRESS_SIZE = 110
_MSG_FASTOPEN = 0x20000000
_F_SETOWN, _F_SETOWN_EX, _F_SETLEASE = 8, 15, 1024
_SIGKILL, _SIGSTOP = 9, 19

_POSIX_QUEUES = ("mq_open", "mq_unlink")  # They are the host's, with no namespace between.
# These fail as if the kernel were older, so that programs fall back on calls that the broker answers.
_ABSENT: dict[str, tuple[str | int, ...]] = {
    "openat2 keeps its flags in memory, where a filter cannot read them": (437,),
    "setxattrat, removexattrat and file_setattr change metadata": (463, 466, 469),
    "uselib opens a file": ("uselib",),
}
# Each works on a descriptor that was opened only to read.
_REFUSED_IOCTLS = {
    0x40086602: "FS_IOC_SETFLAGS changes a file's attributes",
    0x401C5820: "FS_IOC_FSSETXATTR does too",
    0x40087602: "FS_IOC_SETVERSION changes its generation",
    0x40086604: "EXT4_IOC_SETVERSION does too",
    0x40806685: "FS_IOC_ENABLE_VERITY makes it read-only for good",
    0x800C6613: "FS_IOC_SET_ENCRYPTION_POLICY locks a folder",
    0xC0406618: "FS_IOC_REMOVE_ENCRYPTION_KEY locks all that the key opened",
    0x40047211: "FAT_IOCTL_SET_ATTRIBUTES changes a file's mode",
    0x6609: "EXT4_IOC_MIGRATE changes its attributes",
}
_OWNER_IOCTLS = {0x8901: "FIOSETOWN aims SIGIO at a process that is named in memory", 0x8902: "SIOCSPGRP too"}
_BTRFS_CHANGES = {
    14: "makes a subvolume",
    24: "does too",
    1: "makes a snapshot",
    23: "does too",
    15: "removes one",
    63: "does too",
    26: "makes one read-only",
    37: "changes where one was received from",
}


def base_without_password() -> list[Rule]:
    """Commands can read this launcher's memory, so the broker guards the tag in place of a password."""
    return [rule for rule in base_rules() if not any(tags.PASSWORD_PLACEHOLDER in test for test in rule[2])]


def rules(
    *, files: bool, sockets: bool, host: bool, abi: int, every_open: bool = False, unix_grants: bool = False
) -> list[Rule]:
    """`host`: there are no namespaces, so the host's files, network and processes are all within reach.

    `every_open`: reads go to the broker too. Landlock cannot hide a path beneath a writable one, and a mount
    hides it only until the host renames another file over it.
    """
    return [
        # The broker could not read such a process's paths, so the call pretends to work.
        ("prctl", fail(0), (equals(0, 4), equals(1, 0))),  # PR_SET_DUMPABLE
        # Were the broker to die, a command's own listener could answer in its place.
        ("seccomp", fail(errno.EBUSY), (has_bits(1, 8),)),
        *(_socket_rules(abi) if sockets else _borrowing_rules(unix_grants)),
        *(_file_rules(host, every_open) if files else ()),
        *(_host_rules(abi) if host else ()),
    ]


def _borrowing_rules(unix_grants: bool) -> list[Rule]:
    """Spares the unix socket that each lookup of a user's name tries: its address has the full size."""
    calls = {name: syscall_table.SOCKETS[name] for name in ("bind", "listen", "connect")}
    return _notify(calls, {} if unix_grants else {"connect": [((2, NE, _UNIX_ADDRESS_SIZE, 0),)]})


def _socket_rules(abi: int) -> list[Rule]:
    # Without Landlock no `bind` may continue, so the broker makes every socket that a program binds.
    families = (_UNIX, _INET, _INET6) if abi else (_UNIX, _INET, _INET6, _NETLINK)
    when: dict[str, When] = {
        "socket": [(equals(0, family),) for family in families],
        "socketpair": [(equals(1, kind, 0xF),) for kind in (2, 3)],  # datagram, and its alias "raw"
    }
    return _notify(syscall_table.SOCKETS, when)


def _file_rules(host: bool, every_open: bool) -> list[Rule]:
    refuse = fail(errno.EPERM)
    when = {
        "open": _opens(1, host, every_open),
        "openat": _opens(2, host, every_open),
        **dict.fromkeys(("close", "fstat", "newfstatat"), _descriptors(syscall_table.STAGING)),
        "read": _descriptors(syscall_table.WATCHING),
        "ptrace": [(equals(0, request),) for request in (16, 0x4206)],  # attach, seize
        "prlimit64": [(equals(1, tags.RLIMIT_LOCKS), (2, NE, 0, 0))],
    }
    return [
        *_notify(syscall_table.FILES | syscall_table.TRACING, when),
        (438, refuse, ()),  # pidfd_getfd would take the launcher's descriptors
        *((name, fail(errno.ENOSYS), ()) for names in _ABSENT.values() for name in names),
        *(("ioctl", refuse, (equals(1, request),)) for request in _REFUSED_IOCTLS),
        *(("ioctl", refuse, (equals(1, 0x9400 | number, 0xFFFF),)) for number in _BTRFS_CHANGES),
        # Whoever opens a leased file waits 45 s, be it the broker or a program of the host's.
        ("fcntl", fail(errno.EINVAL), (equals(1, _F_SETLEASE),)),
    ]


def _descriptors(numbers: range) -> When:
    return [(equals(0, numbers.start, 0xFFFFFFFF - len(numbers) + 1),)]


def _host_rules(abi: int) -> list[Rule]:
    refuse, unsupported = fail(errno.EPERM), fail(errno.EOPNOTSUPP)
    # TCP Fast Open connects without `connect`.
    fast_open = (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3))
    return [
        *_notify(syscall_table.OWNERS_AND_TIMES | syscall_table.PROCESSES, _processes(abi)),
        *((name, refuse, ()) for name in _POSIX_QUEUES),
        *_notify(syscall_table.SYSTEM_V, {}),
        *(("ioctl", refuse, (equals(1, request),)) for request in _OWNER_IOCTLS),
        ("fcntl", refuse, (equals(1, _F_SETOWN_EX),)),  # names its process in memory
        *((name, unsupported, (has_bits(flags, _MSG_FASTOPEN),)) for name, flags in fast_open),
        ("setsockopt", unsupported, (equals(1, 6), equals(2, 30))),  # and its deferred form
        # SO_REUSEPORT would take clients from a server of the host's. It pretends to work.
        ("setsockopt", fail(0), (equals(1, 1), equals(2, 15))),
    ]


def _notify(calls: Mapping[str, int], when: Mapping[str, When]) -> list[Rule]:
    return [
        (number, NOTIFY, conditions) for name, number in calls.items() for conditions in when.get(name, [()])
    ]


def _opens(flags: int, host: bool, every_open: bool) -> When:
    if every_open:
        return [(equals(flags, 0, os.O_PATH),)]
    # Landlock lists a folder only with all beneath it, so listing the home folder needs the broker.
    bits = (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC, *[os.O_DIRECTORY] * host)
    shm_open = equals(flags, os.O_NOFOLLOW | os.O_CLOEXEC)
    return [*((equals(flags, bit, bit | os.O_PATH),) for bit in bits), *[(shm_open,)] * host]


def _processes(abi: int) -> dict[str, When]:
    another: When = [((0, NE, 0, 0),)]  # 0 is the caller
    when: dict[str, When] = {
        "fcntl": [(equals(1, _F_SETOWN),)],
        **{name: another for name in syscall_table.PROCESSES if name.startswith("sched_")},
    }
    if abi >= 6:  # Landlock keeps signals inside. That leaves the two that the launcher cannot block.
        for name, at in (("tkill", 1), ("tgkill", 2), ("rt_sigqueueinfo", 1), ("rt_tgsigqueueinfo", 2)):
            when[name] = [(equals(at, number),) for number in (_SIGKILL, _SIGSTOP)]
    return when
