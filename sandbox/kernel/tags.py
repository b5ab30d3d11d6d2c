"""Finds and kills all that a command started, however it forked or changed session.

Each command carries a tag in RLIMIT_LOCKS, which Linux does not use and every child inherits. From the top,
a tag's bits number the sandbox, the launcher and the command. Other systems have no tags.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import resource
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

RLIMIT_LOCKS = 10
UNTAGGED = resource.RLIM_INFINITY
COMMAND, LAUNCHER, SANDBOX = 0, 20, 32  # how many low bits a search at that level ignores
PASSWORD_PLACEHOLDER = 0x5AFE_C0DE_7A65_D00D  # see sandbox.kernel.seccomp
CLEAN_UP_SECONDS = 2.0  # for interrupted programs, before they are killed
_MAX_PASSES = 200


def set_tag(tag: int) -> bool:
    """Tags this process, and so its next child. False where that cannot be done."""
    if sys.platform != "linux":
        return False
    try:
        resource.setrlimit(RLIMIT_LOCKS, (tag, UNTAGGED))
    except (OSError, ValueError):
        return False
    return True


def tag_of(pid: int) -> int:
    if sys.platform != "linux":
        return UNTAGGED
    try:
        return resource.prlimit(pid, RLIMIT_LOCKS)[0]
    except OSError:
        return UNTAGGED


def find(tag: int, level: int) -> dict[int, int]:
    """The living processes that share `tag` at that level, each with its own tag."""
    if sys.platform != "linux":
        return {}
    tags = ((int(name), tag_of(int(name))) for name in os.listdir("/proc") if name.isdigit())
    return {pid: own for pid, own in tags if own >> level == tag >> level and _is_alive(pid)}


def kill(tag: int, level: int, spared: Container[int] = ()) -> None:
    """Stops them all and only then kills, so that a fork bomb cannot refill the room that is freed."""

    def victims() -> dict[int, int]:
        return {pid: own for pid, own in find(tag, level).items() if own not in spared}

    stopped: set[int] = set()
    for _ in range(_MAX_PASSES):
        found = victims()
        if not found:
            return
        number = _signal.SIGKILL if stopped.issuperset(found) else _signal.SIGSTOP
        stopped.update(found)
        for pid, own in found.items():
            signal_tagged(pid, own, number)
    for pid, own in victims().items():
        signal_tagged(pid, own, _signal.SIGKILL)


def await_clean_up(tag: int, deadline: float) -> None:
    """Returns once no other process of that command handles SIGINT. Such a one may be putting files back."""
    while time.monotonic() < deadline and any(
        map(_handles_sigint, find(tag, COMMAND).keys() - {os.getpid()})
    ):
        time.sleep(0.01)


def kill_script(tag: int, argv: list[bytes]) -> None:
    """Kills the shell that was started with `argv`, and its subshells, but not the programs that they run."""
    for pid in find(tag, COMMAND):
        if _read(pid, "cmdline").split(b"\0")[:-1] == argv:
            signal_tagged(pid, tag, _signal.SIGKILL)


def _handles_sigint(pid: int) -> bool:
    caught = _read(pid, "status").partition(b"\nSigCgt:")[2].split()[:1]
    return any(int(mask, 16) >> _signal.SIGINT - 1 & 1 for mask in caught)


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""  # It has ended.


def _is_alive(pid: int) -> bool:
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    # A main thread that has exited shows as a zombie while the other threads run on.
    return bool(fields) and (fields[0] != b"Z" or int(fields[17]) > 1)


def signal_tagged(pid: int, tag: int, number: int) -> None:
    """The pidfd is taken before the tag is checked, so a recycled pid is never hit."""
    try:
        pidfd = os.pidfd_open(pid)
    except (OSError, AttributeError):
        pidfd = None  # gone, or a kernel or a build of Python without it
    try:
        if tag_of(pid) != tag:
            return
        if pidfd is None:
            os.kill(pid, number)
        else:
            _signal.pidfd_send_signal(pidfd, number)
    except OSError:
        pass  # It has ended.
    finally:
        if pidfd is not None:
            os.close(pidfd)
