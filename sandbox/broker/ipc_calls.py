"""System V IPC where there is no namespace for it: commands use only the objects that the broker made.

Each is private to the kernel, so no key names it on the host. Keys are kept here. An object's id is in a
register, where the caller cannot change it after the check.
"""

from __future__ import annotations

import ctypes
import errno

from sandbox.broker.call import CONTINUE, Answer, check, error
from sandbox.kernel.syscalls import libc

IPC_PRIVATE, IPC_CREAT, IPC_EXCL, IPC_RMID = 0, 0o1000, 0o2000, 0
MAX_OBJECTS = 256  # the host has room for a few thousand of each kind
# IPC_SET, IPC_STAT, and a semaphore's GETPID to SETALL. The rest take an index to the host's table, or lock.
_CONTROLS = {"shm": (1, 2), "msg": (1, 2), "sem": (1, 2, *range(11, 18))}


class SystemV:
    def __init__(self) -> None:
        self._made: dict[tuple[str, int], tuple[int, int]] = {}  # by kind and id: the key and the size

    def get(self, kind: str, key: int, size: int, flags: int) -> Answer:
        for (its_kind, number), (its_key, its_size) in self._made.items():
            if key != IPC_PRIVATE and (its_kind, its_key) == (kind, key):
                if flags & IPC_CREAT and flags & IPC_EXCL:
                    raise error(errno.EEXIST)
                if size > its_size:
                    raise error(errno.EINVAL)
                return number
        if key != IPC_PRIVATE and not flags & IPC_CREAT:
            raise error(errno.ENOENT)
        if len(self._made) >= MAX_OBJECTS:
            raise error(errno.ENOSPC)
        sizes = () if kind == "msg" else (ctypes.c_size_t(size),)
        number = check(getattr(libc, f"{kind}get")(IPC_PRIVATE, *sizes, flags & 0o700))
        self._made[kind, number] = key, size
        return number

    def use(self, kind: str, number: int) -> Answer:
        if (kind, number) not in self._made:
            raise error(errno.EINVAL)
        return CONTINUE

    def control(self, kind: str, number: int, command: int) -> Answer:
        self.use(kind, number)
        if command == IPC_RMID:
            return check(self._remove(kind, number))
        if command not in _CONTROLS[kind]:
            raise error(errno.EPERM)
        return CONTINUE

    def close(self) -> None:
        for kind, number in list(self._made):
            self._remove(kind, number)

    def _remove(self, kind: str, number: int) -> int:
        del self._made[kind, number]
        return int(getattr(libc, f"{kind}ctl")(number, 0, 0, 0))  # IPC_RMID, wherever it takes its command
