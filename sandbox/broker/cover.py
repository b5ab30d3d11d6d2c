"""Closes the host's unix sockets for the `linux` backend, on kernels whose Landlock cannot (below ABI 9).

The process that calls this becomes the broker, with the same mounts, Landlock domain and capabilities as
the commands, and its child goes on to become the launcher.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import resource

from sandbox.broker import serve, table
from sandbox.broker.call import check
from sandbox.broker.owned import Owned
from sandbox.broker.sockets import Sockets
from sandbox.launcher import wire
from sandbox.launcher.serve import reap, wake_on_child
from sandbox.linux import seccomp, syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def cover_sockets(plan: tuple[bytes, bytes], owned: int | None = None) -> None:
    """Returns in the child. `owned` is an epoll descriptor, if several launchers share their sockets."""
    program, base_filter = plan
    ours, theirs = _socket.socketpair()
    if launcher := os.fork():
        theirs.close()
        _broker(
            launcher,
            ours,
            base_filter,
            Owned(check(syscalls.libc.epoll_create1(0)) if owned is None else owned),
        )
    ours.close()
    if owned is not None:
        os.close(owned)
    syscalls.prctl(syscalls.PR_SET_PDEATHSIG, _signal.SIGKILL)  # The sandbox then starts another.
    serve.attach(program, theirs)
    wire.receive(theirs, 1, [])
    theirs.close()


def _broker(launcher: int, link: _socket.socket, base_filter: bytes, owned: Owned) -> NoReturn:
    try:
        syscalls.drop_privileges(syscalls.FILE_CAPABILITIES if os.geteuid() == 0 else 0)
        seccomp.load(base_filter)
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        sockets = Sockets(owned, lambda *_: None, lambda *_: None, ports=None)
        broker = serve.Broker([(table.SOCKETS, sockets)], sockets)
        child_changed = wake_on_child()

        def tend_launcher() -> bool:
            os.read(child_changed, 4096)
            if any(not os.WIFSTOPPED(status) for _, status in reap(os.WUNTRACED)):
                return False
            os.kill(launcher, _signal.SIGCONT)
            return True

        listener = serve.take_listener(link)
        null = os.open(os.devnull, os.O_RDWR)
        for standard in range(3):  # These are the control socket, whose end must be the launcher's.
            os.dup2(null, standard)
        wire.send(link, b".")
        broker.run(listener, {child_changed: tend_launcher})
    finally:
        os._exit(0)
