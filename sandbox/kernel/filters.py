"""The system calls that commands may not make."""

import errno
import os
from collections.abc import Sequence

from sandbox.common.cache import cached
from sandbox.ipc import interpreter, protocol
from sandbox.kernel import tags
from sandbox.values import SandboxError

Condition = tuple[int, int, int, int]  # argument, comparison, and its two operands
Rule = tuple[str | int, int, tuple[Condition, ...]]  # system call, action, conditions that must all hold

NE, LT, LE, EQ, GE, GT, MASKED_EQ = range(1, 8)  # libseccomp's comparisons
NOTIFY = 0x7FC00000


def fail(code: int) -> int:
    return 0x00050000 | code


def equals(argument: int, value: int, mask: int = 0xFFFFFFFF) -> Condition:
    """Masked, because the kernel ignores the high half of an int, where a caller can put anything."""
    return (argument, MASKED_EQ, mask, value)


def has_bits(argument: int, bits: int) -> Condition:
    return (argument, MASKED_EQ, bits, bits)


def only(syscall: str, argument: int, allowed: Sequence[int], code: int, *when: Condition) -> list[Rule]:
    """An allow-list for one argument, as rules that refuse every other value."""
    gaps = [(argument, EQ, value, 0) for value in range(max(allowed)) if value not in allowed]
    return [(syscall, fail(code), (*when, test)) for test in (*gaps, (argument, GT, max(allowed), 0))]


# Numbers stand for calls that older versions of libseccomp cannot name; they are the same on both processors.
_REFUSED: dict[str, tuple[str | int, ...]] = {
    "would rearrange the mounts that protect and hide": (
        *("mount", "umount2", "pivot_root", "chroot", "setns"),
        *(428, 429, 430, 431, 432, 433, 442, 467),  # open_tree to fspick, mount_setattr, open_tree_attr
    ),
    "opens a file by number, past every path rule": ("open_by_handle_at",),
    "the user's keyrings hold credentials": ("add_key", "keyctl", "request_key"),
    "large kernel attack surface that builds do not need": ("bpf", "perf_event_open", "userfaultfd"),
    "watches the host's activity": ("fanotify_init", "syslog"),
    "changes the kernel": ("init_module", "finit_module", "delete_module", "kexec_load", "kexec_file_load"),
    "changes the machine": (
        "reboot",
        "swapon",
        "swapoff",
        "acct",
        "quotactl",
        "settimeofday",
        "clock_settime",
    ),
    "reaches hardware or hangs up a terminal": ("iopl", "ioperm", "vhangup"),
}
# These fail as if the kernel were older, so that programs fall back.
_ABSENT: dict[str, tuple[str | int, ...]] = {
    "io_uring does its work where no filter sees it": (425, 426, 427),
    "clone3 keeps its flags in memory, where a filter cannot read them": (435,),
}
_REFUSED_IOCTLS = {
    0x5412: "TIOCSTI types into a terminal",
    0x541C: "TIOCLINUX pastes into a console",
    0x5423: "TIOCSETD loads line disciplines into the kernel",
}
_CLONE_NEWUSER = 0x10000000  # gives back every capability; without it, no other namespace can be made
_AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK = 1, 2, 10, 16
_SOCKET_TYPE = 0xF


def base_rules() -> list[Rule]:
    """What both Linux backends refuse."""
    refuse = fail(errno.EPERM)
    rules: list[Rule] = [(name, refuse, ()) for names in _REFUSED.values() for name in names]
    rules += [(name, fail(errno.ENOSYS), ()) for names in _ABSENT.values() for name in names]
    rules += [("ioctl", refuse, (equals(1, request),)) for request in _REFUSED_IOCTLS]
    rules += [(name, refuse, (has_bits(0, _CLONE_NEWUSER),)) for name in ("clone", "unshare")]
    sets_limit, is_tag = (2, NE, 0, 0), equals(1, tags.RLIMIT_LOCKS)
    rules += [
        ("prlimit64", refuse, ((0, NE, 0, 0), sets_limit)),  # could starve the launcher
        ("prlimit64", refuse, (is_tag, sets_limit, (4, NE, tags.PASSWORD_PLACEHOLDER, 0))),  # sheds the tag
        ("setrlimit", refuse, (equals(0, tags.RLIMIT_LOCKS),)),
    ]
    return rules + _socket_rules()


def _socket_rules() -> list[Rule]:
    """Other families and protocols (vsock, MPTCP, SCTP) pass network namespaces or Landlock's rules."""
    rules = only("socket", 0, (_AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK), errno.EAFNOSUPPORT)
    rules += only("socketpair", 0, (_AF_UNIX,), errno.EAFNOSUPPORT)
    # Routes and socket listings: how programs find their interfaces, and how `ss` works.
    rules += only("socket", 2, (0, 4), errno.EPROTONOSUPPORT, (0, EQ, _AF_NETLINK, 0))
    for family in (_AF_INET, _AF_INET6):
        internet = (0, EQ, family, 0)
        rules += only("socket", 2, (0, 6, 17), errno.EPROTONOSUPPORT, internet)  # the default, TCP, UDP
        rules += [
            ("socket", fail(errno.EPERM), (internet, equals(1, kind, _SOCKET_TYPE)))
            for kind in (3, 4, 5, 6, 10)  # raw, RDM, SCTP's, DCCP's, packet
        ]
    return rules


def compiled(rules: Sequence[Rule], agent_home: str) -> bytes:
    """The filter for `seccomp.load`."""
    return cached(list(rules), agent_home, lambda: _compile(rules))


def _compile(rules: Sequence[Rule]) -> bytes:
    from importlib.util import find_spec

    spec = find_spec("pyseccomp")
    if spec is None or spec.origin is None:
        raise SandboxError("pyseccomp is not installed: install this package again, with its dependencies")
    pid, control = interpreter.spawn(interpreter.command("os"))
    try:
        interpreter.begin(control, "sandbox.kernel.seccomp", (os.path.dirname(spec.origin), list(rules)))
        interpreter.await_ready(control)
        return protocol.receive_reply(control, 1 << 16, [])[2]
    except EOFError:
        raise SandboxError("the system call filter could not be compiled") from None
    finally:
        interpreter.finish(pid, control)
