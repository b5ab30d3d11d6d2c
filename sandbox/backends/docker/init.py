"""Pid 1 of a container: checks what the engine built, adds what no engine offers, and serves."""

from __future__ import annotations

import os
import sys

from sandbox.backends.docker.mountinfo import mount_points
from sandbox.broker import start
from sandbox.ipc import protocol
from sandbox.kernel import landlock, syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket
    from typing import NoReturn

    from sandbox.ipc.requests import Container


def main(control: _socket.socket, plan: Container) -> NoReturn:
    protocol.send_reply(
        control, protocol.DONE, landlock.kernel_abi(plan["abi_cap"])
    )  # An engine can turn it off.
    confinement, fds = protocol.receive_request(control)
    if os.getpid() != 1 or syscalls.capabilities():
        sys.exit("the engine gave the container capabilities or other processes: check its default settings")
    _check_mounts(plan["mounts"])
    syscalls.rename_process(b"sandbox")
    _close_host_sockets(plan, confinement["abi"], fds[start.STORE :])
    start.confine_and_serve(control, confinement, fds)  # with a broker, this process becomes that


def _identity(path: str) -> tuple[int, int] | None:
    """None if a link is on the way."""
    try:
        fd = landlock.open_exactly(path)
    except OSError:
        return None
    found = os.fstat(fd)
    os.close(fd)
    return found.st_dev, found.st_ino


def _check_mounts(expected: dict[str, tuple[tuple[int, int], bool]]) -> None:
    """An engine mounts by name, and a running command could swap a folder for a link while it does."""
    writable = mount_points()
    for path, (identity, may_write) in expected.items():
        if path not in writable or _identity(path) != identity or (writable[path] and not may_write):
            sys.exit(
                f"{path!r} changed while the container started, or the engine sees other files than we do"
            )
    for path in (path for path in writable if writable[path]):
        outer = path
        while outer not in expected and outer != "/":
            outer = os.path.dirname(outer)
        if outer in expected and not expected[outer][1]:
            sys.exit(f"the engine left the mount {path!r} writable inside {outer!r}: hide it, or unmount it")


def _close_host_sockets(plan: Container, abi: int, journal: list[int]) -> None:
    """A socket in a shared folder leads to the host, even through a read-only mount."""
    if landlock.known(abi)[0] & landlock.RESOLVE_UNIX:  # Otherwise the broker does this.
        ruleset = landlock.Ruleset(abi, landlock.RESOLVE_UNIX | landlock.REFER)
        ruleset.allow("/", landlock.REFER)  # a layer that does not grant this denies it
        for fd in journal:  # on the host's mounts, which do not lie beneath our root
            if os.path.isdir(fd):
                ruleset.allow_fd(fd, landlock.REFER)
        # An earlier container's servers stay reachable in the temp folder, unless the host's are in it too.
        if not any(path.startswith(plan["temp"] + "/") for path in plan["mounts"]):
            ruleset.allow(plan["temp"], landlock.RESOLVE_UNIX)
        ruleset.enforce()
