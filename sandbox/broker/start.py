"""Splits a process into a broker and the launcher that it serves. Every Linux backend starts one this way.

    broker      in a Landlock domain that allows what the policy could ever allow
      launcher and commands, in a domain inside that one, which allows no change to a shared folder

Landlock lets no process trace one outside its domain, and the broker is not dumpable. So it can read its
commands' memory, and they cannot read its own.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import errno
import fcntl
import os
import resource
from _queue import SimpleQueue

from sandbox.broker import process_calls
from sandbox.broker.agent_link import AgentLink
from sandbox.broker.file_policy import FilePolicy
from sandbox.broker.file_state import Files
from sandbox.broker.ownership import Owned
from sandbox.broker.serve import Broker
from sandbox.broker.socket_calls import Sockets
from sandbox.ipc import protocol
from sandbox.journal.recorder import Recorder
from sandbox.kernel import landlock, seccomp, syscalls, tags
from sandbox.launcher.serve import reap, serve, wake_on_child

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from sandbox.broker.confinement import Confinement
    from sandbox.broker.file_state import Reparent

WAIT_KILLABLE_RECV = 32  # since Linux 5.19: a signal cannot restart a call that the broker has begun
SET_FLAGS, SYNC_WAKE_UP = 0x40082104, 1  # since Linux 6.6: hands the processor straight to the other side
OWNED, LOCK, AGENT, STORE = range(4)  # in `fds`; from STORE on they are the journal's
NO_LISTENER = (
    "the broker cannot start: another supervisor holds the only seccomp listener, as an outer sandbox or "
    "WSL2's mirrored networking does. `linux` and `docker` run without it if you pass "
    "--without protected-paths --without host-sockets. Commands can then leave files in the workspace that "
    "your git or editor runs, and may reach this machine's unix sockets, such as Docker's"
)


def confine_and_serve(
    control: _socket.socket, plan: Confinement, fds: list[int], reaper: int | None = None
) -> NoReturn:
    """No step can be undone, and any failure ends the process before it serves.

    With no `fds` there is no broker. One ends with its launcher, or with `reaper`.
    """
    syscalls.drop_privileges(syscalls.FILE_CAPABILITIES if os.geteuid() == 0 else 0)
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)  # Yama lets only an ancestor read a process's memory.
    reparent = _reparenting(plan["abi"] if plan["files"] else 0)
    if outer := _ruleset(plan["abi"], plan["broker_rights"], plan["broker_handles"]):
        if plan["files"]:
            outer.allow_fd(fds[STORE], plan["store_rights"])
        outer.enforce()
    seccomp.load(plan["base_filter"])
    if fds:
        _split(control, plan, fds, reaper, reparent)
    serve(control, tags.set_tag if plan["files"] else seccomp.set_tag, reaps_orphans=True)


def _split(
    control: _socket.socket, plan: Confinement, fds: list[int], reaper: int | None, reparent: Reparent
) -> None:
    """Returns in the launcher."""
    ours, theirs = _socket.socketpair()
    if launcher := os.fork():
        theirs.close()
        control.close()
        _broker(plan, fds, ours, launcher, reaper, reparent)
    ours.close()
    protocol.close_all(fds if reaper is None else [*fds, reaper])
    os.setsid()  # so that no signal to its group reaches the broker
    syscalls.prctl(syscalls.PR_SET_PDEATHSIG, _signal.SIGKILL)
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
    if plan["files"]:
        if inner := _ruleset(plan["abi"], plan["command_rights"], plan["command_handles"]):
            inner.enforce()
        syscalls.prctl(syscalls.PR_SET_DUMPABLE, 1)  # The broker reads its paths too.
    _attach(plan["filter"], theirs)
    protocol.receive(theirs, 1, [])
    theirs.close()
    if plan["files"]:
        os.close(os.open(os.devnull, os.O_WRONLY))  # proves that the broker can read our memory and answer


def _ruleset(abi: int, rights: list[tuple[str, int]], handles: tuple[int, ...]) -> landlock.Ruleset | None:
    if not abi:
        return None
    ruleset = landlock.Ruleset(abi, *handles)
    for path, allowed in rights:
        ruleset.allow(path, allowed)
    return ruleset


def _attach(program: bytes, broker: _socket.socket) -> None:
    """Loads the filter, and hands its listener over without keeping it."""
    try:
        try:
            listener = seccomp.load(program, listener=True, flags=WAIT_KILLABLE_RECV)
        except OSError as failure:
            if failure.errno != errno.EINVAL:
                raise
            listener = seccomp.load(program, listener=True)
    except OSError as failure:
        other = f"no seccomp listener can be made: {failure.strerror}"
        raise OSError(NO_LISTENER if failure.errno == errno.EBUSY else other) from None
    protocol.send(broker, b".", [listener])
    os.close(listener)


def _reparenting(abi: int) -> Reparent:
    """Landlock's first ABI forbids every move between folders, so there a thread outside the domain moves."""
    if abi != 1:
        return lambda work: work()
    jobs: SimpleQueue[Callable[[], int]] = SimpleQueue()
    results: SimpleQueue[int | Exception] = SimpleQueue()

    def serve_jobs() -> None:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals())
        while True:
            try:
                results.put(jobs.get()())
            except Exception as failure:  # raised again in the main thread
                results.put(failure)

    def run(work: Callable[[], int]) -> int:
        jobs.put(work)
        if isinstance(result := results.get(), Exception):
            raise result
        return result

    _thread.start_new_thread(serve_jobs, ())
    return run


def _broker(
    plan: Confinement,
    fds: list[int],
    link: _socket.socket,
    launcher: int,
    reaper: int | None,
    reparent: Reparent,
) -> NoReturn:
    agent = AgentLink(_socket.socket(fileno=fds[AGENT]))
    try:
        null = os.open(os.devnull, os.O_RDWR)
        for standard in range(3):  # These are the control socket, whose end must be the launcher's.
            os.dup2(null, standard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        broker = _assemble(plan, fds, agent, launcher, reparent)
        child_changed = wake_on_child()

        def tend_launcher() -> bool:
            os.read(child_changed, 4096)
            if any(pid == launcher and not os.WIFSTOPPED(status) for pid, status in reap(os.WUNTRACED)):
                return False
            os.kill(launcher, _signal.SIGCONT)
            return True

        listener = _take_listener(link)
        protocol.send(link, b".")
        events = {child_changed: tend_launcher} | ({} if reaper is None else {reaper: lambda: False})
        try:
            broker.run(listener, events)
        finally:
            broker.system_v.close()
        agent.send(("ended",))
    except EOFError:
        pass  # The launcher could not start and has said why.
    except BaseException as failure:
        agent.send(("failed", _describe(failure)))
    finally:
        try:
            agent.deliver()
            process_calls.kill_descendants()
            if agent.recorder:
                agent.recorder.close()
        finally:
            os._exit(0)


def _assemble(
    plan: Confinement, fds: list[int], agent: AgentLink, launcher: int, reparent: Reparent
) -> Broker:
    owned, files = Owned(fds[OWNED]), None
    ended = syscalls.pidfd_open(launcher)
    owned.add(ended, "launcher", launcher)
    owned.add(os.dup(ended), "broker", os.getpid())
    if plan["files"]:
        agent.recorder = Recorder(plan["journal"], fds[STORE:])
        files = Files(FilePolicy(plan, agent.report), agent, agent.recorder, owned, fds[LOCK], reparent)
    network = Sockets(plan, agent, owned, files.check_socket if files else lambda *_: None)
    return Broker(agent, files, network, owned)


def _take_listener(launcher: _socket.socket) -> int:
    fds: list[int] = []
    protocol.receive(launcher, 1, fds)
    try:
        fcntl.ioctl(fds[0], SET_FLAGS, SYNC_WAKE_UP)
    except OSError:
        pass  # an older kernel, where each call is only slower
    return fds[0]


def _describe(failure: BaseException) -> str:
    """With the line that raised it. The `traceback` module may be out of reach by now."""
    trace = failure.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    where = f" at {os.path.basename(trace.tb_frame.f_code.co_filename)}:{trace.tb_lineno}" if trace else ""
    return f"{type(failure).__name__}: {failure}{where}"
