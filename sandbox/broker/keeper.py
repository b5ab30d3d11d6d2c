"""Sets up one launcher of the `landlock` backend, as three processes.

    keeper      unconfined; only waits, and then kills whatever is left
      broker    in a Landlock domain that allows what the policy could ever allow
        launcher and commands, in a domain inside that one, which allows no change to any file

Landlock lets no process trace one outside its domain. So the broker can read its commands' memory, they
cannot read the broker's, and neither can read the agent's.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import resource
import select
import sys

from sandbox.broker import serve
from sandbox.broker.call import field, read_whole, status_of
from sandbox.launcher import serve as launcher
from sandbox.launcher import trees, wire
from sandbox.linux import landlock, seccomp, syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

ROOM_FOR_THE_HOST = 4096  # threads that the user may start meanwhile, outside
GRACE_SECONDS = 2  # for the launcher to finish a change to files


def main(control: _socket.socket, plan: dict[str, Any]) -> NoReturn:
    _, (lifeline, *fds) = wire.receive_request(control)  # the janitor waits until we have ended
    sys.modules["policies"] = policies = type(sys)("policies")  # This interpreter has no import path to it.
    policies.__path__ = [os.path.join(os.path.dirname(sys.modules["sandbox"].__path__[0]), "policies")]
    _yield_to_the_host(plan["processes"])
    syscalls.drop_privileges(syscalls.FILE_CAPABILITIES)
    syscalls.rename_process(b"agent-sandbox")
    _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals())
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
    keeper = syscalls.pidfd_open(os.getpid())
    broker = _fork(lambda: _become_broker(control, plan, keeper, fds), close=[lifeline])
    wire.close_all([keeper, *fds])
    ended = syscalls.pidfd_open(broker)
    poll = select.poll()
    poll.register(ended, select.POLLIN)
    poll.register(control, select.POLLRDHUP)
    poll.poll()
    select.select([ended], [], [], GRACE_SECONDS)
    _kill_descendants()
    os._exit(0)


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


def _fork(body: Callable[[], object], close: list[int]) -> int:
    if pid := os.fork():
        return pid
    try:
        wire.close_all(close)
        body()
    except EOFError:
        pass  # The launcher has said why.
    except BaseException as failure:
        print(failure, file=sys.stderr, flush=True)  # During set-up, this is the control socket.
    finally:
        os._exit(1)


def _become_broker(control: _socket.socket, plan: dict[str, Any], keeper: int, fds: list[int]) -> None:
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)  # Yama lets only an ancestor read a process's memory.
    ours, theirs = _socket.socketpair()
    outer = _ruleset(plan["abi"], plan["broker_rights"], landlock.EVERYTHING & ~landlock.RESOLVE_UNIX)
    from sandbox.broker import supervise  # here, while our code is still readable

    reparent = supervise.reparenting(plan["abi"])
    outer.enforce()
    seccomp.load(plan["base_filter"])
    child = _fork(lambda: _become_launcher(control, plan, theirs), close=[keeper, ours.fileno(), *fds])
    try:
        theirs.close()
        control.close()
        supervise.supervise(plan, ours, child, keeper, fds, reparent)
    finally:
        _kill_descendants()


def _become_launcher(control: _socket.socket, plan: dict[str, Any], broker: _socket.socket) -> None:
    os.setsid()  # so that no signal to its group reaches the broker
    network = landlock.BIND_TCP | landlock.CONNECT_TCP
    scopes = landlock.SCOPE_SIGNALS | landlock.SCOPE_ABSTRACT_SOCKETS
    _ruleset(plan["abi"], plan["command_rights"], landlock.EVERYTHING, network, scopes).enforce()
    syscalls.prctl(syscalls.PR_SET_DUMPABLE, 1)  # The broker reads its paths too.
    serve.attach(plan["filter"], broker)
    wire.receive(broker, 1, [])
    broker.close()
    os.listdir("/proc/self")  # proves that the broker can read our memory and answer
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
    launcher.serve(control, reaps_orphans=True)


def _ruleset(abi: int, rights: list[tuple[str, int]], *handled: int) -> landlock.Ruleset:
    ruleset = landlock.Ruleset(abi, *handled)
    for path, allowed in rights:
        ruleset.allow(path, allowed)
    return ruleset


def _kill_descendants() -> None:
    """For a subreaper: each orphan becomes its child, whose id is not reused until it is reaped."""
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    while True:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        children = []
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            try:
                if field(status_of(pid), b"PPid") == os.getpid():
                    children.append(pid)
            except OSError:
                continue
        # Tags find whole trees at once, which a fork bomb cannot outrun.
        for tag in {trees.tag_of(pid) for pid in children} - {trees.UNTAGGED, trees.tag_of(os.getpid())}:
            trees.kill(tag, trees.LAUNCHER)
        for pid in children:
            os.kill(pid, _signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)
