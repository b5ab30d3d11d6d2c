"""The broker's loop: one call at a time, except for those that may block or that wait for the agent."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import errno
import select
import time

from sandbox.broker import fast_open, handlers, inotify_calls, socket_calls
from sandbox.broker.call import Call, Slow, Wait
from sandbox.broker.ipc_calls import SystemV
from sandbox.ipc import protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from sandbox.broker.agent_link import AgentLink
    from sandbox.broker.call import Answer, Descriptor
    from sandbox.broker.file_state import Files
    from sandbox.broker.messages import ToBroker
    from sandbox.broker.ownership import Owned

ERESTARTSYS = 512  # the kernel runs the caller's handler, then restarts the call or returns EINTR
CANCEL = _signal.SIGUSR1
MAX_SLOW = 512
TICK = 0.05  # seconds between looks at slow calls and staged files, and before the first sweep
LONGEST_SWEEP = 5.0


class Broker:
    def __init__(
        self, agent: AgentLink, files: Files | None, network: socket_calls.Sockets, owned: Owned
    ) -> None:
        """Without `files`, commands have no shared folder to change, or the user did without this."""
        self.agent, self.files, self.sockets = agent, files, network
        self.file_handlers = handlers.by_number(handlers.FILES, files) if files else {}
        self.handlers = handlers.by_number(handlers.SOCKETS, network)
        self.handlers |= handlers.by_number(handlers.PROCESSES, owned)
        self.system_v = SystemV()
        self.handlers |= handlers.by_number(handlers.SYSTEM_V, self.system_v)
        self.reads = files.access if files and files.access.host else None
        self.resumed: list[int] = []  # commands that the agent has let go on
        self.ending: set[int] = set()  # commands of whose end the agent waits to hear
        self.slow: dict[Call, int] = {}  # each with its thread
        self.guard = _thread.allocate_lock()
        self.next_look = self.next_sweep = 0.0
        self.sweep_after = TICK
        self.poll, self.from_agent = select.poll(), select.poll()
        self.from_agent.register(agent.socket, select.POLLIN)
        if files:
            files.catch_up = self.hear_agent

    def run(self, listener: int, events: Mapping[int, Callable[[], bool]]) -> None:
        """Until no command is left, or an event returns False."""
        _signal.signal(CANCEL, lambda *_: None)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals() - {_signal.SIGCHLD})
        events = {self.agent.socket.fileno(): self.hear_agent, **events}
        poll, staged = self.poll, self.files.staged if self.files else []
        for fd in (*events, listener):  # The listener comes last, so that new rules come before a call.
            poll.register(fd, select.POLLIN)
        while True:
            due = self.tidy() if self.slow or self.sockets.copies or staged else None
            while self.resumed:
                self.resume(self.resumed.pop())
            if self.agent.outbox:
                self.agent.deliver()
            recorder = self.agent.recorder
            if not (ready := poll.poll(recorder.idle if recorder and due is None else due)) and recorder:
                recorder.catch_up()
            elif recorder and recorder.idle:
                recorder.keep_up()
            for fd, state in ready:
                if fd != listener:
                    if not events[fd]():
                        return
                elif state & select.POLLIN:
                    try:
                        call = Call(listener)
                    except (FileNotFoundError, InterruptedError):
                        continue  # The caller was interrupted first.
                    self.answer(call)
                elif not state & select.POLLERR:
                    return

    def answer(self, call: Call) -> None:
        try:
            if (files := self.files) and (handler := self.file_handlers.get(call.number)):
                result = self.change(files, handler, call)
                if result is None:
                    return
            else:
                result = self.other(call)
        except OSError as failure:
            result = -(failure.errno or errno.EINVAL)
        except (ValueError, OverflowError):  # An argument that Python will not pass on fails that call alone.
            result = -errno.EINVAL
        if isinstance(result, Slow):
            self.start(call, result)
        else:
            call.answer(result)

    def change(self, files: Files, handler: Callable[[Call], Answer], call: Call) -> Answer | None:
        """None if the call was put aside, as all of a command's are while the agent is being asked."""
        agent = self.agent
        unsettled = files.staged or agent.waiting or agent.verdicts
        if self.reads and not unsettled and (opened := fast_open.open_to_read(self.reads, call)) is not None:
            return opened
        tag = call.tag()
        try:
            if unsettled:
                if tag in agent.waiting:
                    raise Wait
                files.land_closed(tag)
            return files.run(tag, handler, call)
        except Wait:
            call.let_go()
            agent.waiting[tag].append(call)
            return None
        finally:
            if unsettled and tag not in agent.waiting:
                agent.verdicts.pop(tag, None)

    def other(self, call: Call) -> Answer:
        copies, handler = len(self.sockets.copies), self.handlers[call.number]
        try:
            if self.files:
                return self.files.run(call.tag(), handler, call)
            self.agent.tag = call.tag()
            return handler(call)
        finally:
            if len(self.sockets.copies) > copies:
                soon, self.sweep_after = time.monotonic() + TICK, TICK
                self.next_sweep = min(self.next_sweep, soon) if copies else soon

    def hear_agent(self) -> bool:
        """Also runs in the midst of a call, so it only takes note of what is to be done."""
        while not self.agent.abandoned and self.from_agent.poll(0):
            try:
                message: ToBroker = protocol.receive_request(self.agent.socket)[0]
            except EOFError:
                self.poll.unregister(self.agent.socket)
                self.resumed += self.agent.lose_agent()
                break
            self.take_note(message)
        return True

    def take_note(self, message: ToBroker) -> None:
        match message[0]:
            case "protect":
                if self.files:
                    self.files.access.protect(*message[1:])
            case "tighten":
                if self.files:
                    self.files.access.tighten(*message[1:])
            case "routes":
                self.sockets.ports, self.sockets.paths = message[1:]
            case "flush":
                self.agent.send(("flushed", message[1]))
            case "verdict":
                self.agent.answers[message[1]] = message[2]
                self.resumed.append(message[1])
            case "rolled_back":
                self.agent.rolling_back.discard(message[1])
                self.resumed.append(message[1])
            case "settle":
                self.ending.add(message[1])
                self.resumed.append(message[1])
            case _:
                protocol.unknown(message)

    def resume(self, tag: int) -> None:
        """Carries a command on as far as it goes without the agent."""
        agent = self.agent
        if not agent.may_go_on(tag):
            return
        calls = agent.waiting.pop(tag, [])
        try:
            if self.files:
                self.files.land_closed(tag)
        except Wait:
            agent.waiting[tag] = calls
            return
        for call in calls:
            self.answer(call)
        if tag in self.ending and tag not in agent.waiting:
            self.ending.remove(tag)
            if self.files:
                inotify_calls.forget_closed(self.files)
            agent.ended(tag)

    def start(self, call: Call, slow: Slow) -> None:
        try:
            with self.guard:
                if len(self.slow) >= MAX_SLOW:
                    raise RuntimeError
                self.slow[call] = _thread.start_new_thread(self.finish, (call, slow))
        except RuntimeError:
            call.answer(-errno.EAGAIN)

    def finish(self, call: Call, slow: Slow) -> None:
        result: int | Descriptor = -errno.EIO
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, {CANCEL})
        try:
            result = slow.work()
        except InterruptedError:
            result = -(ERESTARTSYS if _is_signalled(call) else errno.EINTR)
        except OSError as failure:
            result = -(failure.errno or errno.EIO)
        finally:
            _signal.pthread_sigmask(_signal.SIG_BLOCK, {CANCEL})
            with self.guard:
                del self.slow[call]
            del slow  # and with it any copy of a socket
            call.answer(result)

    def tidy(self) -> float:
        """Cancels slow calls whose caller has a signal to handle, and finds staged files that were closed by
        a command that then made no call. Returns the milliseconds to wait."""
        now, staged = time.monotonic(), self.files.staged if self.files else []
        if now >= self.next_look:
            self.next_look = now + TICK
            self.resumed += {each.tag for each in staged}
            with self.guard:
                for call, thread in self.slow.items():
                    if _is_signalled(call):
                        _signal.pthread_kill(thread, CANCEL)
        if now >= self.next_sweep:
            self.sockets.sweep()
            self.sweep_after = min(2 * self.sweep_after, LONGEST_SWEEP)
            self.next_sweep = now + self.sweep_after
        return 1000 * (TICK if self.slow or staged else max(self.next_sweep - now, 0))


def _is_signalled(call: Call) -> bool:
    """Or gone. A signal for a whole process counts only if no other thread could take it."""
    try:
        shared = call.status(b"ShdPnd", 16) if call.status(b"Threads") == 1 else 0
        return bool((call.status(b"SigPnd", 16) | shared) & ~call.status(b"SigBlk", 16))
    except OSError:
        return True
