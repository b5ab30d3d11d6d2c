"""The Landlock rights that go with each kind of access, by the `landlock` package's names."""

from sandbox.common.cache import cached

_READ = ("EXECUTE", "READ_FILE", "READ_DIR")
_RIGHTS = {
    "list": ("READ_DIR",),
    "read": _READ,
    # No device nodes. Nor unix sockets that were made outside: those stay closed in the workspace too.
    "write": (
        *_READ,
        *("WRITE_FILE", "TRUNCATE", "REMOVE_FILE", "REMOVE_DIR"),
        *("MAKE_REG", "MAKE_DIR", "MAKE_SYM", "MAKE_FIFO", "MAKE_SOCK"),
        "REFER",  # renames and links across folders
    ),
    "device": ("READ_FILE", "READ_DIR", "WRITE_FILE", "TRUNCATE", "IOCTL_DEV"),  # `> /dev/null` truncates
    "memory": ("READ_FILE", "WRITE_FILE"),  # the broker, on /proc/PID/mem
}


def rights(agent_home: str) -> dict[str, int]:
    """Each kind's bits. A ruleset leaves out those that the kernel does not have."""
    return dict(zip(_RIGHTS, map(int, cached(_RIGHTS, agent_home, _compile).split()), strict=True))


def _compile() -> bytes:
    from landlock import FSAccess

    return b" ".join(b"%d" % sum(FSAccess[name] for name in names) for names in _RIGHTS.values())


def why_no_landlock() -> str:
    """The kernel's reason, where it has no Landlock."""
    from landlock import SyscallError, landlock_abi_version

    try:
        landlock_abi_version()
    except SyscallError as error:
        return str(error.reason or error.strerror).rstrip(".")
    return "AGENT_LANDLOCK_ABI turns Landlock off"
