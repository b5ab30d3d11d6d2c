"""Reads and writes files through a launcher, so that they are confined as commands are."""

import errno
import os
import stat
from collections.abc import Callable, Iterable, Sequence

from policies.permissions import Grant
from sandbox.ipc.requests import LauncherRequest
from sandbox.runtime import command_grants
from sandbox.runtime.pool import Lease, Pool
from sandbox.runtime.streams import launcher_text
from sandbox.values import ProtectedChange

MAX_LISTING = 64 << 20  # bytes of names in one folder


def read(pool: Pool, path: str, limit: int, truncate: bool, grants: Iterable[Grant]) -> bytes:
    fd = _regular_file(pool, ("open", launcher_text(path)), grants)
    try:
        pieces, left = [], limit
        while left > 0 and (piece := os.read(fd, min(left, 1 << 20))):
            pieces.append(piece)
            left -= len(piece)
        if not truncate and left <= 0 and os.read(fd, 1):
            problem = f"The file is over {limit} bytes. Raise `limit`, or pass truncate=True"
            raise OSError(errno.EFBIG, problem, path)
        return b"".join(pieces)
    finally:
        os.close(fd)


def create(pool: Pool, path: str) -> int:
    return _regular_file(pool, ("create", launcher_text(path)), ())


def list_names(pool: Pool, path: str) -> list[str]:
    lease = pool.acquire()
    try:
        names = lease.active.launcher.ask(("list", launcher_text(path)), limit=MAX_LISTING)[1]
    finally:
        pool.release(lease)
    return sorted(os.fsdecode(name) for name in names.split(b"\0") if name and b"/" not in name)


def write(
    pool: Pool,
    writes: command_grants.Writes,
    approved: Sequence[ProtectedChange],
    on_start: Callable[[Lease], None],
) -> None:
    lease = pool.acquire(writes.widen)
    try:
        on_start(lease)
        if pool.shared and pool.backend.brokered(lease.permissions):
            pool.shared.judge_writes(writes.resolved, lease.permissions, lease.tag, approved)
        request = [
            (launcher_text(path), data, expect, mode_from and launcher_text(mode_from))
            for path, data, expect, mode_from in writes.changes
        ]
        lease.active.write(request, writes.exact, lease.tag)
    finally:
        pool.release(lease)


def _regular_file(pool: Pool, request: LauncherRequest, grants: Iterable[Grant]) -> int:
    """The launcher is untrusted, and could send a pipe on which we would wait for good."""
    lease = pool.acquire(command_grants.adding(tuple(grants)))
    try:
        fd = lease.active.launcher.ask_for_fd(request)
    finally:
        pool.release(lease)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "Not a regular file", request[-1])
    return fd
