"""Pid 1 of a sandbox. It forks and confines each launcher. When it ends, the kernel kills the rest."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import resource
import select
import time

from sandbox.backends.linux import rootfs
from sandbox.broker import start
from sandbox.ipc import protocol
from sandbox.kernel import landlock, syscalls
from sandbox.kernel.syscalls import kernel_is_at_least
from sandbox.launcher import serve

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from sandbox.broker.confinement import Confinement

NEWNS = 0x00020000
_LAST_SECONDS = 2
_RESERVED_PIDS = 300  # the kernel never reuses a lower one


def write_setting(path: str, value: object, *, optional: bool = False) -> None:
    try:
        with open(path, "wb", buffering=0) as file:
            file.write(str(value).encode())
    except OSError:
        if not optional:
            raise


def main(mounter: _socket.socket, abi: int, has_user_namespace: bool) -> NoReturn:
    try:
        _prepare(abi)
        child_changed = serve.wake_on_child()
        protocol.send(mounter, protocol.READY)
        for standard in range(3):  # they are the mounter's socket, whose end the host must be able to see
            os.dup2(child_changed, standard)
        launchers: set[int] = set()
        while True:
            ready = select.select([mounter.fileno(), child_changed], [], [])[0]
            if child_changed in ready:
                os.read(child_changed, 4096)
                _reap(launchers)
            if mounter.fileno() in ready:
                (processes, plan), fds = protocol.receive_request(mounter)
                _limit_pids(processes, len(launchers) + 1)
                launchers.add(_fork_launcher(plan, fds, processes if has_user_namespace else None))
    except EOFError:
        _await_launchers(launchers, child_changed)
    except OSError as error:
        os.write(2, f"{error}\n".encode(errors="replace"))
    finally:
        os._exit(0)


def _await_launchers(launchers: set[int], child_changed: int) -> None:
    """The host is gone. Each launcher sees that too, once it has finished any set of writes that it began."""
    deadline = time.monotonic() + _LAST_SECONDS
    while launchers and select.select([child_changed], [], [], max(deadline - time.monotonic(), 0))[0]:
        os.read(child_changed, 4096)
        _reap(launchers)
        if time.monotonic() > deadline:
            return


def _prepare(abi: int) -> None:
    rootfs.mount("proc", "/proc", "proc", rootfs.PLAIN | rootfs.MS_NOEXEC)
    # Both concern only what is inside: servers may take port 80, and the kernel's OOM killer picks us first.
    write_setting("/proc/sys/net/ipv4/ip_unprivileged_port_start", 0, optional=True)
    write_setting("/proc/self/oom_score_adj", 500, optional=True)
    syscalls.rename_process(b"sandbox")
    syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)
    syscalls.prctl(syscalls.PR_SET_PDEATHSIG, _signal.SIGKILL)
    # Sockets and signals are scoped here and not in each launcher, so that a command can reach and stop a
    # server that an earlier launcher started.
    known_files, _, scopes = landlock.known(abi)
    if scopes:
        files = landlock.RESOLVE_UNIX | landlock.REFER if known_files & landlock.RESOLVE_UNIX else 0
        common = landlock.Ruleset(abi, files, scopes=scopes)
        common.allow(rootfs.HOST, landlock.REFER)  # a layer that does not grant this denies it
        common.enforce()


def _reap(launchers: set[int]) -> None:
    for pid, status in serve.reap(os.WUNTRACED):
        if not os.WIFSTOPPED(status):
            launchers.discard(pid)
        elif pid in launchers:
            os.kill(pid, _signal.SIGCONT)


def _limit_pids(processes: int | None, launchers: int) -> None:
    """Unlike RLIMIT_NPROC, this holds for root. Before Linux 6.14 the setting is the whole machine's."""
    if not kernel_is_at_least(6, 14) or os.getpid() != 1:
        return
    # One more than the limit, so that the watchdog sees it passed and can say so.
    highest = _RESERVED_PIDS + processes + 3 * launchers if processes else 1 << 22
    write_setting("/proc/sys/kernel/pid_max", min(highest, 1 << 22), optional=True)
    if launchers == 1:
        write_setting("/proc/sys/kernel/ns_last_pid", _RESERVED_PIDS - 1, optional=True)


def _fork_launcher(plan: Confinement, fds: list[int], processes: int | None) -> int:
    namespace, control, *brokers = fds
    try:
        pid = os.fork()
    except OSError:
        os.write(control, b"the process limit is reached: stop some commands\n")
        pid = -1
    if pid == 0:
        try:
            syscalls.call("setns", namespace, NEWNS)
            _signal.set_wakeup_fd(-1)
            for standard in range(3):
                os.dup2(control, standard)
            kept = [2, *sorted(brokers), 1 << 16]
            for low, high in zip(kept, kept[1:], strict=False):  # noqa: RUF007 - itertools costs an import
                os.closerange(low + 1, high)
            _limit_processes(processes)
            start.confine_and_serve(_socket.socket(fileno=os.dup(0)), plan, brokers)
        except Exception as error:
            os.write(2, f"{error}\n".encode(errors="replace"))
        finally:
            os._exit(1)
    protocol.close_all(fds)
    return pid


def _limit_processes(processes: int | None) -> None:
    """The kernel counts them for each user namespace."""
    if processes and not 0 <= resource.getrlimit(resource.RLIMIT_NPROC)[0] <= processes + 16:
        resource.setrlimit(resource.RLIMIT_NPROC, (processes + 16,) * 2)
