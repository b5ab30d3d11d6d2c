"""Landlock rulesets, for whichever ABI the kernel has."""

from __future__ import annotations

import _struct
import os
import stat

from sandbox.kernel.syscalls import PR_SET_NO_NEW_PRIVS, call, prctl

EXECUTE, WRITE_FILE, READ_FILE = 1, 2, 4
REFER, TRUNCATE, IOCTL_DEV, RESOLVE_UNIX = (1 << bit for bit in range(13, 17))
BIND_TCP, CONNECT_TCP = 1, 2
SCOPE_ABSTRACT_SOCKETS, SCOPE_SIGNALS = 1, 2

EVERYTHING = (RESOLVE_UNIX << 1) - 1
_FOR_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV | RESOLVE_UNIX

# The ABI that added them: filesystem rights, network rights, scopes.
_ADDED = {
    1: (REFER - 1, 0, 0),
    2: (REFER, 0, 0),
    3: (TRUNCATE, 0, 0),
    4: (0, BIND_TCP | CONNECT_TCP, 0),
    5: (IOCTL_DEV, 0, 0),
    6: (0, 0, SCOPE_ABSTRACT_SOCKETS | SCOPE_SIGNALS),
    9: (RESOLVE_UNIX, 0, 0),
}


def kernel_abi(cap: int | None = None) -> int:
    """0 without Landlock. `cap` can only lower the answer."""
    try:
        abi = call("landlock_create_ruleset", None, 0, 1)
    except OSError:
        return 0
    return abi if cap is None else min(abi, cap)


def known(abi: int) -> tuple[int, int, int]:
    """The filesystem rights, network rights and scopes of that ABI."""
    files, network, scopes = (sum(row[i] for since, row in _ADDED.items() if since <= abi) for i in range(3))
    return files, network, scopes


class Ruleset:
    """One layer. It denies each right that it handles, unless allowed. Rights past `abi` are left out."""

    def __init__(self, abi: int, files: int = EVERYTHING, network: int = 0, scopes: int = 0) -> None:
        known_files, known_network, known_scopes = known(abi)
        self.files, self.network = files & known_files, network & known_network
        handled = _struct.pack("QQQ", self.files, self.network, scopes & known_scopes)
        self.fd = call("landlock_create_ruleset", handled, len(handled), 0)

    def allow_fd(self, fd: int, rights: int) -> None:
        rights &= self.files if stat.S_ISDIR(os.fstat(fd).st_mode) else self.files & _FOR_FILES
        if rights:
            call("landlock_add_rule", self.fd, 1, _struct.pack("=Qi", rights, fd), 0)

    def allow(self, path: str, rights: int) -> None:
        """Skips a path that is missing or leads through a symlink: a link never widens a rule."""
        try:
            fd = open_exactly(path)
        except OSError:
            return
        try:
            self.allow_fd(fd, rights)
        finally:
            os.close(fd)

    def enforce(self) -> None:
        """Cannot be undone."""
        prctl(PR_SET_NO_NEW_PRIVS, 1)
        call("landlock_restrict_self", self.fd, 0)
        os.close(self.fd)


def open_exactly(path: str) -> int:
    """An O_PATH descriptor, following no symlink. If the last name is one, it is the link itself."""
    fd = os.open("/", os.O_PATH)
    for name in filter(None, path.split("/")):
        try:
            child = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=fd)
        finally:
            os.close(fd)
        fd = child
    return fd
