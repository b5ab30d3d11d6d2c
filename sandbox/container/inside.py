"""Pid 1 of a container: checks what the engine built, adds what no engine offers, and serves."""

from __future__ import annotations

import os
import sys

from sandbox.launcher import serve, wire
from sandbox.linux import landlock, seccomp, syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket
    from typing import Any, NoReturn


def main(control: _socket.socket, plan: dict[str, Any]) -> NoReturn:
    _, (owned,) = wire.receive_request(control)
    if os.getpid() != 1 or syscalls.capabilities():
        sys.exit("the engine gave the container capabilities or other processes: check its default settings")
    _check_mounts(plan["mounts"])
    syscalls.rename_process(b"sandbox")
    _close_host_sockets(plan, owned)
    syscalls.drop_privileges()
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
    seccomp.load(plan["filter"])
    serve.serve(control, seccomp.set_tag, reaps_orphans=True)


def _check_mounts(expected: dict[str, tuple[tuple[int, int], bool]]) -> None:
    """An engine mounts by name, and a running command could swap a folder for a link while it does."""
    writable = mount_points()
    for path, (identity, may_write) in expected.items():
        fd = landlock.open_exactly(path)
        found = os.fstat(fd)
        os.close(fd)
        if (
            path not in writable
            or (found.st_dev, found.st_ino) != identity
            or (writable[path] and not may_write)
        ):
            sys.exit(
                f"{path!r} changed while the container started, or the engine sees other files than we do"
            )
    for path in (path for path in writable if writable[path]):
        outer = path
        while outer not in expected and outer != "/":
            outer = os.path.dirname(outer)
        if outer in expected and not expected[outer][1]:
            sys.exit(f"the engine left the mount {path!r} writable inside {outer!r}: hide it, or unmount it")


def mount_points() -> dict[str, bool]:
    """Whether each is writable. Of two at one path, the later is on top."""
    with open("/proc/self/mountinfo", "rb") as file:
        rows = [line.split(b" ") for line in file]
    # The kernel writes blanks and backslashes as octal escapes.
    return {
        os.fsdecode(row[4].decode("unicode_escape").encode("latin-1")): row[5][:2] == b"rw" for row in rows
    }


def _close_host_sockets(plan: dict[str, Any], owned: int) -> None:
    """A socket in a shared folder leads to the host, even through a read-only mount."""
    abi = landlock.kernel_abi(plan["abi_cap"])
    if landlock.known(abi)[0] & landlock.RESOLVE_UNIX:
        ruleset = landlock.Ruleset(abi, landlock.RESOLVE_UNIX | landlock.REFER)
        ruleset.allow("/", landlock.REFER)  # a layer that does not grant this denies it
        # An earlier container's servers stay reachable in the temp folder, unless the host's are in it too.
        if not any(path.startswith(plan["temp"] + "/") for path in plan["mounts"]):
            ruleset.allow(plan["temp"], landlock.RESOLVE_UNIX)
        ruleset.enforce()
    elif plan["cover"] is not None:
        from sandbox.broker.cover import cover_sockets

        cover_sockets(plan["cover"], owned)  # this process becomes the broker, and its child returns
        return
    os.close(owned)
