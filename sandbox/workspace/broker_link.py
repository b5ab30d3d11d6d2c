"""The agent's end of one broker."""

import _socket
import itertools
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol, assert_never

from policies.permissions import Grant, Permissions
from sandbox.common import threads
from sandbox.common.log import log
from sandbox.denials import path_denial
from sandbox.ipc import protocol
from sandbox.values import Denial, DenialKind

if TYPE_CHECKING:
    from sandbox.broker.messages import Change, ToAgent, ToBroker
    from sandbox.network.gateway import Gateway

FLUSH_SECONDS = 5.0


class BrokerEvents(Protocol):
    """What a broker asks of the agent. `judge` and `roll_back` may block, so each call gets a thread."""

    def noted(self, notes: list[str]) -> None: ...

    def denied(self, denial: Denial, tag: int) -> None: ...

    def judge(self, link: "BrokerLink", tag: int, change: "Change", by_git: bool) -> bool: ...

    def roll_back(self, link: "BrokerLink", tag: int, savepoint: int) -> None: ...

    @property
    def failed(self) -> Callable[["BrokerLink", str], None]: ...


class BrokerLink:
    def __init__(self, sock: _socket.socket, permissions: Permissions, listener: BrokerEvents) -> None:
        self.permissions = permissions
        self.closed = False
        self.gateway: Gateway | None = None  # set before any command starts
        self._socket, self._listener = sock, listener
        self._sending = threading.Lock()
        self._lock = threading.Lock()  # for `closed` and `_awaited`
        self._awaited: dict[ToAgent, threading.Lock] = {}  # each is held until its reply comes
        self._numbers = itertools.count()
        self._ended = threading.Event()
        self._expected = False  # the broker's end is no failure

    def start(self) -> None:
        """Once its launcher is ready."""
        self._in_thread(self._read)

    def send(self, message: "ToBroker") -> bool:
        try:
            with self._sending:
                protocol.send_request(self._socket, message)
        except OSError:
            return False  # It has ended, which the reading thread reports.
        return True

    def flush(self) -> bool:
        """True once the agent has heard of every change that this broker has made."""
        number = next(self._numbers)
        return self._request(("flush", number), ("flushed", number), FLUSH_SECONDS)

    def settle(self, tag: int) -> None:
        """Returns once all that an ended command wrote has been judged, which may take a question."""
        self._request(("settle", tag), ("settled", tag), -1)

    def follow(self, permissions: Permissions) -> bool:
        """Has the broker close what has become hidden or read-only since it started."""
        old = self.permissions
        hidden = sorted(set(permissions.hidden) - set(old.hidden))
        protected = sorted(set(permissions.protected) - set(old.protected))
        self.permissions = old._replace(hidden=(*old.hidden, *hidden), protected=(*old.protected, *protected))
        # All stand-ins, as the user may have replaced a file with one that looks alike.
        hidden += (path for path, _ in permissions.stand_ins)
        return not (hidden or protected) or self.send(("tighten", hidden, protected, permissions.stand_ins))

    def expect_end(self) -> None:
        self._expected = True

    def await_end(self) -> None:
        """Once its launcher is closed, a broker writes its last records and exits."""
        self._ended.wait(FLUSH_SECONDS)

    def close(self) -> None:
        self._expected = True
        with self._sending:
            if self._socket.fileno() >= 0:
                self._socket.shutdown(_socket.SHUT_RDWR)

    def _request(self, request: "ToBroker", reply: "ToAgent", seconds: float) -> bool:
        done = threading.Lock()
        done.acquire()
        with self._lock:
            if self.closed:
                return False
            self._awaited[reply] = done
        self.send(request)
        return done.acquire(timeout=seconds) and not self.closed

    def _in_thread(self, work: Callable[[], object]) -> None:
        """If it fails, nobody is left to answer the broker, so its commands are stopped."""
        threads.start("broker", work, lambda why: self._fail(f"the check of its changes failed ({why})"))

    def _fail(self, why: str) -> None:
        if not self._expected:
            self._expected = True
            try:
                self._listener.failed(self, why)
            finally:
                self.close()

    def _read(self) -> None:
        try:
            while True:
                (notes, message), fds = protocol.receive_request(self._socket)
                if notes:
                    self._listener.noted(notes)
                self._act(message, fds)
        except EOFError:
            self._fail("its broker was killed")
        except Exception as error:
            log("the broker's link failed", error=error)
            self._fail(f"the link to its broker failed ({type(error).__name__}: {error})")
        finally:
            with self._lock:
                self.closed = True
                while self._awaited:
                    self._awaited.popitem()[1].release()
            with self._sending:
                self._socket.close()
            self._ended.set()

    def _act(self, message: "ToAgent", fds: list[int]) -> None:
        match message[0]:
            case "notes":
                pass
            case "flushed" | "settled":
                with self._lock:
                    self._awaited.pop(message).release()
            case "denied":
                self._listener.denied(self.denial(*message[2:]), message[1])
            case "judge":
                self._in_thread(partial(self._judge, *message[1:]))
            case "roll_back":
                self._in_thread(partial(self._roll_back, *message[1:]))
            case "connect":
                if self.gateway and fds:  # If we are out of descriptors, the broker sees its socket close.
                    self.gateway.take(fds[0], *message[1:])
            case "listening":
                if self.gateway:
                    self.gateway.listening(*message[1:])
            case "failed":
                self._fail(f"its broker failed ({message[1]})")
            case "ended":
                self._expected = True
            case _:
                assert_never(message)

    def _judge(self, tag: int, change: "Change", by_git: bool) -> None:
        self.send(("verdict", tag, self._listener.judge(self, tag, change, by_git)))

    def _roll_back(self, tag: int, savepoint: int) -> None:
        self._listener.roll_back(self, tag, savepoint)
        self.send(("rolled_back", tag))

    def denial(self, kind: DenialKind, target: str, rule: str, grantable: str) -> Denial:
        if grantable and kind in ("read", "write"):
            return path_denial(kind, target, rule, grantable, self.permissions)
        if not grantable or kind == "limit" or kind == "git":
            return Denial(kind, target, rule)
        return Denial(kind, target, rule, Grant(kind, grantable))
