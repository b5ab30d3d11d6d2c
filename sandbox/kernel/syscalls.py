"""The system calls that Python lacks, or that conda's and uv's builds of it lack. Each raises OSError."""

from __future__ import annotations

import _struct
import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long

# name: its number on x86_64, and on arm64
_NUMBERS = {
    "capget": (125, 90),
    "capset": (126, 91),
    "landlock_add_rule": (445, 445),
    "landlock_create_ruleset": (444, 444),
    "landlock_restrict_self": (446, 446),
    "memfd_create": (319, 279),
    "mount": (165, 40),
    "newfstatat": (262, 79),
    "mount_setattr": (442, 442),
    "move_mount": (429, 429),
    "open_tree": (428, 428),
    "pidfd_getfd": (438, 438),
    "pidfd_open": (434, 434),
    "pidfd_send_signal": (424, 424),
    "pivot_root": (155, 41),
    "prctl": (157, 167),
    "prlimit64": (302, 261),
    "seccomp": (317, 277),
    "setns": (308, 268),
    "statx": (332, 291),
    "umount2": (166, 39),
    "unshare": (272, 97),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(os.uname().machine) if _struct.calcsize("P") == 8 else None

PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_NAME, PR_CAPBSET_DROP = 1, 4, 15, 24
PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 36, 38
CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_SETPCAP = 0, 1, 3, 8
CAP_NET_ADMIN, CAP_SYS_CHROOT, CAP_SYS_ADMIN = 12, 18, 21
# What root needs to work in a checkout that another user owns, or to unpack an archive.
FILE_CAPABILITIES = 1 << CAP_CHOWN | 1 << CAP_DAC_OVERRIDE | 1 << CAP_FOWNER
_CAPABILITY_HEADER = _struct.pack("Ii", 0x20080522, 0)


def call(name: str | int, *args: object) -> int:
    """By name or by number. Integers pass as longs, str as a path, and None as NULL."""
    if _COLUMN is None:
        raise OSError(f"only 64-bit x86 and ARM are supported, not {os.uname().machine}")
    number = name if isinstance(name, int) else _NUMBERS[name][_COLUMN]
    passed = [
        ctypes.c_long(arg) if isinstance(arg, int) else os.fsencode(arg) if isinstance(arg, str) else arg
        for arg in (number, *args)
    ]
    result: int = libc.syscall(*passed)
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def kernel_is_at_least(*version: int) -> bool:
    major, minor = [*os.uname().release.replace("-", ".").split("."), ""][:2]
    return major.isdigit() and minor.isdigit() and (int(major), int(minor)) >= version


def memfd_create(name: str, flags: int = 0) -> int:
    return call("memfd_create", name, 1 | flags)  # MFD_CLOEXEC


def mount_id(fd: int, path: str = "") -> int:
    """Of the descriptor's mount, or of that of an absolute `path`."""
    status = ctypes.create_string_buffer(256)
    call("statx", fd, path, 0x1000, 0x1000, status)  # AT_EMPTY_PATH, STATX_MNT_ID
    return int(_struct.unpack_from("Q", status, 144)[0])


def pidfd_open(pid: int) -> int:
    return call("pidfd_open", pid, 0)


def prctl(option: int, value: object) -> int:
    return call("prctl", option, value, 0, 0, 0)


def capabilities() -> int:
    """The effective set, as a bit mask."""
    data = ctypes.create_string_buffer(24)
    call("capget", _CAPABILITY_HEADER, data)
    low, _, _, high, _, _ = _struct.unpack("6I", data.raw)
    return int(high << 32 | low)


def drop_privileges(keep: int = 0) -> None:
    """Keeps only those capabilities (all below 32), for good: no program can bring the others back."""
    held = capabilities()
    if held >> CAP_SETPCAP & 1:
        for capability in range(64):
            try:
                if not keep >> capability & 1:
                    prctl(PR_CAPBSET_DROP, capability)
            except OSError:
                break  # past the last one that this kernel has
    call("capset", _CAPABILITY_HEADER, _struct.pack("6I", keep & held, keep & held, 0, 0, 0, 0))
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    prctl(PR_SET_DUMPABLE, 0)  # commands share our uid, but cannot trace us or open our descriptors


def rename_process(name: bytes) -> None:
    """Changes what `ps` shows, so that a command's `pkill -f python` does not find us."""
    prctl(PR_SET_NAME, name)
    with open("/proc/self/cmdline", "rb") as file:
        size = len(file.read())
    start = ctypes.c_void_p.in_dll(libc, "program_invocation_name")
    ctypes.memmove(start, name.ljust(size, b"\0"), size)
