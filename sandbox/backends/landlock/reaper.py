"""Sets up one launcher of the `landlock` backend. With no pid namespace, a process must see to the end.

reaper      unconfined; only waits, and then kills whatever is left
  broker    see `start`
    launcher and commands
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import resource
import select
import sys

from sandbox.broker import process_calls, start
from sandbox.broker.call import read_whole
from sandbox.ipc import protocol
from sandbox.kernel import syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from sandbox.broker.confinement import Confinement

ROOM_FOR_THE_HOST = 4096  # threads that the user may start meanwhile, outside
GRACE_SECONDS = 2  # for the launcher to finish a change to files


def main(control: _socket.socket, most_processes: int | None) -> NoReturn:
    plan, (lifeline, *fds) = protocol.receive_request(
        control
    )  # the cleanup process waits until we have ended
    _yield_to_the_host(most_processes)
    syscalls.drop_privileges(syscalls.FILE_CAPABILITIES)
    syscalls.rename_process(b"agent-sandbox")
    _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals())
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
    reaper = syscalls.pidfd_open(os.getpid())
    if not (broker := os.fork()):
        os.close(lifeline)
        _launch(control, plan, fds, reaper)
    protocol.close_all([reaper, *fds])
    ended = syscalls.pidfd_open(broker)
    poll = select.poll()
    poll.register(ended, select.POLLIN)
    poll.register(control, select.POLLRDHUP)
    poll.poll()
    select.select([ended], [], [], GRACE_SECONDS)
    process_calls.kill_descendants()
    os._exit(0)


def _launch(control: _socket.socket, plan: Confinement, fds: list[int], reaper: int) -> NoReturn:
    try:
        start.confine_and_serve(control, plan, fds, reaper)
    except EOFError:
        pass  # The broker could not start, and has told the agent.
    except BaseException as failure:
        print(failure, file=sys.stderr, flush=True)  # During set-up, this is the control socket.
    finally:
        os._exit(1)


def _yield_to_the_host(processes: int | None) -> None:
    """The agent enforces the limits, by looking. These hold the line between two looks."""
    try:
        with open("/proc/self/oom_score_adj", "w") as file:
            file.write("500")
    except OSError:
        pass
    if processes:
        # The kernel counts all of the user's threads. The whole machine's are at least as many.
        running = int(read_whole("/proc/loadavg").split()[3].partition(b"/")[2])
        most = running + processes + ROOM_FOR_THE_HOST
        if not 0 <= resource.getrlimit(resource.RLIMIT_NPROC)[0] <= most:
            resource.setrlimit(resource.RLIMIT_NPROC, (most, most))
