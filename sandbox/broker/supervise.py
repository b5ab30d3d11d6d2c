"""Puts the `landlock` backend's broker together, from a plan that the agent made.

The handlers' modules are imported here, while our code is still readable.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import marshal
import os
import resource
from _queue import SimpleQueue
from functools import partial

from policies.permissions import Permissions
from sandbox.broker import metadata, names, opening, processes, reading, serve, table  # noqa: F401
from sandbox.broker.access import Access
from sandbox.broker.owned import Owned
from sandbox.broker.sockets import Sockets
from sandbox.launcher import wire
from sandbox.linux import syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Reparent = Callable[[Callable[[], int]], int]


def reparenting(abi: int) -> Reparent:
    """Landlock's first ABI forbids every move between folders, so there a thread outside the domain moves."""
    if abi > 1:
        return lambda work: work()
    jobs: SimpleQueue[Callable[[], int]] = SimpleQueue()
    results: SimpleQueue[int | OSError] = SimpleQueue()

    def serve_jobs() -> None:
        while True:
            try:
                results.put(jobs.get()())
            except OSError as failure:
                results.put(failure)

    def run(work: Callable[[], int]) -> int:
        jobs.put(work)
        if isinstance(result := results.get(), OSError):
            raise result
        return result

    _thread.start_new_thread(serve_jobs, ())
    return run


def supervise(
    plan: dict[str, Any], launcher: _socket.socket, pid: int, keeper: int, fds: list[int], reparent: Reparent
) -> None:
    """Returns when the launcher or the keeper has gone."""
    owned, turn = Owned(fds[0]), fds[1]
    agent = _socket.socket(fileno=fds[2])

    def report(*denial: str) -> None:
        try:
            agent.send(os.fsencode("\0".join(denial)), _socket.MSG_DONTWAIT)
        except OSError:
            pass  # A flood of denials loses some, and never holds up the broker.

    def tighten() -> bool:
        access.tighten(*marshal.loads(agent.recv(1 << 20)))
        return True

    permissions = Permissions(**plan["permissions"])
    access = Access(
        permissions, plan["private"], plan["devices"], plan["shared_memory"], owned, report, reparent
    )
    sockets = Sockets(owned, report, access.check_new, plan["ports"], plan["proxy"])
    tables = [(table.FILES, access), (table.SOCKETS, sockets), (table.PROCESSES, owned)]
    broker = serve.Broker(tables, sockets, partial(reading.open_to_read, access))
    ended = syscalls.pidfd_open(pid)
    owned.add(ended, "launcher", pid)
    owned.add(os.dup(ended), "broker", os.getpid())
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # The kernel reaps the orphans.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    listener = serve.take_listener(launcher)
    wire.send(launcher, b".")
    events = {agent.fileno(): tighten, ended: lambda: False, keeper: lambda: False}
    broker.run(listener, events, turn)
