"""The agent's end of one broker."""

import _socket
import itertools
import threading
from collections.abc import Callable
from typing import Any, Protocol

from policies.permissions import Grant, Permissions
from sandbox.common.log import log
from sandbox.denials import path_denial
from sandbox.ipc import protocol
from sandbox.values import Denial

FLUSH_SECONDS = 5.0


class Listener(Protocol):
    """What a broker asks of the agent. `judge` and `roll_back` may block, so each call gets a thread."""

    def noted(self, notes: list[str]) -> None: ...

    def denied(self, denial: Denial, tag: int) -> None: ...

    def judge(self, link: "Link", tag: int, *change: Any) -> bool: ...

    def roll_back(self, link: "Link", tag: int, savepoint: int) -> None: ...

    @property
    def failed(self) -> Callable[["Link", str], None]: ...


class Link:
    def __init__(self, sock: _socket.socket, permissions: Permissions, listener: Listener) -> None:
        self.permissions = permissions
        self.closed = False
        self._socket, self._listener = sock, listener
        self._sending = threading.Lock()
        self._lock = threading.Lock()  # for `closed` and `_awaited`
        self._awaited: dict[tuple[str, int], threading.Lock] = {}  # each is held until its reply comes
        self._numbers = itertools.count()
        self._expected = False  # the broker's end is no failure

    def start(self) -> None:
        """Once its launcher is ready."""
        self._in_thread(self._read)

    def send(self, *message: object) -> bool:
        try:
            with self._sending:
                protocol.send_request(self._socket, message)
        except OSError:
            return False  # It has ended, which the reading thread reports.
        return True

    def flush(self) -> bool:
        """True once the agent has heard of every change that this broker has made."""
        return self._request("flush", "flushed", next(self._numbers), FLUSH_SECONDS)

    def settle(self, tag: int) -> None:
        """Returns once all that an ended command wrote has been judged, which may take a question."""
        self._request("settle", "settled", tag, -1)

    def follow(self, permissions: Permissions) -> bool:
        """Has the broker close what has become hidden or read-only since it started."""
        old = self.permissions
        hidden = sorted(set(permissions.hidden) - set(old.hidden))
        protected = sorted(set(permissions.protected) - set(old.protected))
        self.permissions = old._replace(hidden=(*old.hidden, *hidden), protected=(*old.protected, *protected))
        stand_ins = (
            permissions.stand_ins
        )  # all, as the user may have replaced a file with one that looks alike
        hidden += (path for path, _ in stand_ins)
        return not (hidden or protected) or self.send("tighten", hidden, protected, stand_ins)

    def expect_end(self) -> None:
        self._expected = True

    def close(self) -> None:
        self._expected = True
        with self._sending:
            if self._socket.fileno() >= 0:
                self._socket.shutdown(_socket.SHUT_RDWR)

    def _request(self, request: str, reply: str, number: int, seconds: float) -> bool:
        done = threading.Lock()
        done.acquire()
        with self._lock:
            if self.closed:
                return False
            self._awaited[reply, number] = done
        self.send(request, number)
        return done.acquire(timeout=seconds) and not self.closed

    def _in_thread(self, work: Callable[[], object]) -> None:
        """If it fails, nobody is left to answer the broker, so its commands are stopped."""

        def run() -> None:
            try:
                work()
            except BaseException as error:
                log("a thread that serves the broker failed", error=error)
                self._fail(f"the check of its changes failed ({type(error).__name__}: {error})")

        threading.Thread(target=run, name="broker", daemon=True).start()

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
                (notes, *message), _ = protocol.receive_request(self._socket)
                if notes:
                    self._listener.noted(notes)
                self._act(message)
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

    def _act(self, message: list[Any]) -> None:
        listener = self._listener
        match message:
            case "flushed" | "settled" as reply, number:
                with self._lock:
                    self._awaited.pop((reply, number)).release()
            case "denied", tag, kind, target, rule, door:
                listener.denied(self.denial(kind, target, rule, door), tag)
            case "judge", tag, *change:
                self._in_thread(lambda: self.send("verdict", tag, listener.judge(self, tag, *change)))
            case "roll_back", tag, savepoint:
                self._in_thread(lambda: self._roll_back(tag, savepoint))
            case "failed", why:
                self._fail(f"its broker failed ({why})")
            case ["ended"]:
                self._expected = True

    def _roll_back(self, tag: int, savepoint: int) -> None:
        self._listener.roll_back(self, tag, savepoint)
        self.send("rolled_back", tag)

    def denial(self, kind: Any, target: str, rule: str, door: str) -> Denial:
        if door and kind in ("read", "write"):
            return path_denial(kind, target, rule, door, self.permissions)
        return Denial(kind, target, rule, Grant(kind, door) if door else None)
