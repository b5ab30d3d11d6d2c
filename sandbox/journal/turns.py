"""The recording half of a `History`: its turns, and what its brokers and scans write to."""

import _socket
import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

from policies.paths import outermost
from policies.permissions import Permissions
from sandbox.common import threads
from sandbox.journal import quota
from sandbox.journal import store as notes
from sandbox.journal.recorder import MAKE_ROOM, YES
from sandbox.journal.records import EVERYTHING, RecorderSettings
from sandbox.journal.results import Changed, UndoError, shown
from sandbox.journal.segment import PIN_FOLDER, READ_FOLDER
from sandbox.journal.store import BROKERS_LOCK, Store
from sandbox.values import SandboxError

if TYPE_CHECKING:
    from sandbox.journal.scan import Scanner

LIMIT = 1 << 30  # bytes, for all histories together
MAX_ROOTS = 60  # in further writable roots, a removed file is kept by a copy
_PRUNED = "pruned"  # a file that holds the time of the last pruning, and the bytes now stored


class Turns:
    """Safe from any thread."""

    def __init__(
        self,
        permissions: Permissions,
        name: str = "python",
        *,
        limit: int = LIMIT,
        on_unkept: Callable[[str], bool] | None = None,
    ) -> None:
        """`on_unkept` is told before a change that cannot be undone, and may refuse it by returning False."""
        if not name.replace("-", "").replace("_", "").isalnum() or name == notes.ALIASES:
            raise ValueError(f"A history's name is made of letters, digits, - and _, which {name!r} is not.")
        self.name, self.limit = name, limit
        self.permissions = permissions  # as enforced
        self.store = Store(permissions.agent_home, permissions.workspace, name)
        self.managed = False  # True leaves turns, scans and `permissions` to the caller
        self.turn = 0  # the number of the segment that takes changes
        self.commands: dict[int, str] = {}  # by tag
        self._on_unkept, self._told = on_unkept, set[str]()
        self._began = time.time_ns()
        self._open = False
        self._protected = set(permissions.protected)  # undo must know, whichever process runs it
        self._clock: int | None = None  # holds the turn's number; its offset is the `Quota`'s count
        self._held: int | None = None
        self._scanner: Scanner | None = None
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def begin_turn(self, title: str) -> None:
        """What changes from now on is undone together. Ends any turn that is open."""
        with self._lock:
            self.end_turn(describe=False)
            title, now = " ".join(title[:400].split())[:80], (notes.TIME, str(time.time()))
            try:
                with self._reading():
                    self.switch(
                        self.store.add(
                            notes.TURN, title, more=(now, *((notes.PROTECTED, p) for p in self._protected))
                        )
                    )
            except UndoError:
                self.switch(max(self.turn, *self.store.numbers(), 0) + 1)  # so that it joins no other turn
                raise
            self._open = True
            self._told.clear()

    def end_turn(self, *, describe: bool = True) -> Changed:
        """Returns what the turn changed. What its commands change later is added to it."""
        with self._lock:
            if not self._open:
                self.end_scan()
                return Changed()
            self._open = False
            try:
                self.end_scan()
                changed = Changed()
                if describe and self.store.log(self.turn):
                    from sandbox.journal import summary

                    changed = summary.describe(self.store, self.turn, self.commands)
                self.grown(self.store.seal(self.turn, self.hold))
            except OSError as error:
                raise failure(error, self.store.root) from None
            return changed

    def close(self) -> None:
        """Call it after the sandbox's."""
        if self._scanner:
            self._scanner.cancel()
        with self._lock:
            try:
                self.end_turn(describe=False)
            except UndoError:
                pass  # an undo finishes what is left
            for fd in (self._clock, self._held):
                if fd is not None:
                    os.close(fd)
            self._clock = self._held = None

    def before_command(self, tag: int, text: str, enforced: Permissions, *, brokered: bool) -> None:
        """For the sandbox. Without a broker, the turn's first command waits for a scan."""
        with self._lock:
            self.commands[tag] = text[:2000]
            if not self.managed:
                self.permissions = enforced
                if not self.turn or not (brokered or self._open):
                    self.begin_turn(text)
                if not brokered:
                    self.begin_scan()
            if self.turn and (fresh := set(enforced.protected) - self._protected):
                self._protected |= fresh
                self._note(*((notes.PROTECTED, path) for path in fresh))

    @property
    def scanner(self) -> "Scanner":
        if not self._scanner:
            from sandbox.journal.scan import Scanner

            self._scanner = Scanner(self.store, lambda: self.permissions)
        return self._scanner

    def begin_scan(self, interrupted: Callable[[], bool] = lambda: False) -> None:
        """Call before changes that no broker will see. They are found when the scan or the turn ends."""
        try:
            if self._open:
                self.scanner.begin(self.turn, interrupted)
        except UndoError as error:
            if not self._may_lose(f"This turn cannot be undone. {error}"):
                raise

    def not_recorded(self, why: str) -> None:
        """So that undo does not take this turn for one that changed nothing."""
        self._note((notes.UNRECORDED, why))

    def end_scan(self) -> None:
        if self._scanner:
            self._scanner.end(self.turn)

    def for_broker(self, writable: tuple[str, ...]) -> tuple[RecorderSettings, list[int]]:
        try:
            with self._reading():
                self.store.make()
                if self._clock is None:
                    self._clock = os.open(
                        path := f"{self.store.folder}/turn-{os.urandom(6).hex()}",
                        os.O_RDWR | os.O_CREAT,
                        0o600,
                    )
                    os.unlink(path)
                os.pwrite(self._clock, self.turn.to_bytes(8), 0)
        except UndoError as error:
            raise SandboxError(f"Nothing can be kept for undo. {error}") from None
        roots, fds = open_roots(writable)
        ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        threads.start("journal", lambda: self._answer(ours))
        fds = [os.open(self.store.folder, READ_FOLDER), *fds, os.dup(self._clock), theirs.detach()]
        return (EVERYTHING, self.limit, roots, self._began, self.turn), fds

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Meanwhile no broker of any of the user's sandboxes makes a change."""
        os.makedirs(home := self.permissions.agent_home, 0o700, exist_ok=True)
        fd = os.open(f"{home}/{BROKERS_LOCK}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # A forked child may hold a copy of the descriptor.
            os.close(fd)

    def switch(self, number: int) -> None:
        """Sends the brokers' records to that segment."""
        if self._held is not None:
            os.close(self._held)
        self.turn, self._held = number, None
        if os.path.isdir(self.store.segment(number)):
            self._held = notes.lock(self.store.segment(number))
        if self._clock is not None:
            quota.reset(self._clock)
            os.pwrite(self._clock, number.to_bytes(8), 0)

    def grown(self, size: int) -> None:
        """Prunes once a day, and whenever the limit is passed."""
        try:
            fd = os.open(f"{self.store.root}/{_PRUNED}", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                when, total = (int(word) for word in os.pread(fd, 64, 0).split() or (int(time.time()), 0))
                total += size
                if total > self.limit or time.time() - when > 86_400:
                    from sandbox.journal.prune import prune

                    when, total = int(time.time()), prune(self.store.root, self.limit * 7 // 8)
                os.pwrite(fd, b"%20d %20d" % (when, total), 0)
            finally:
                os.close(fd)
        except (OSError, ValueError):
            pass  # the next turn tries again

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with self._lock:
                self._migrate()
                yield
        except OSError as error:
            raise failure(error, self.store.root) from None

    def _note(self, *found: tuple[str, str]) -> None:
        try:
            self.store.note(self.turn, *found)
        except OSError:
            pass  # Then the log cannot be written either, and changes are refused.

    def _migrate(self) -> None:
        if not os.path.isdir(self.store.folder) and os.path.isdir(
            f"{self.permissions.agent_home}/checkpoints"
        ):
            from sandbox.journal.scan.format1 import migrate

            migrate(self.permissions, self.name)

    def _answer(self, broker: _socket.socket) -> None:
        """A broker waits here before a change that it cannot keep. If this thread dies, that is refused."""
        try:
            while question := broker.recv(1 << 13):
                if question == MAKE_ROOM:
                    self._make_room()
                    broker.send(YES)
                    continue
                code, _, place = os.fsdecode(question).partition(" ")
                cause = (
                    "it exceeds undo_max_size"
                    if int(code) == errno.EDQUOT
                    else os.strerror(int(code)).lower()
                )
                what = (
                    f"The old content of {shown(place, self.permissions.workspace)} cannot be kept for undo"
                )
                refused = f"Changes are refused, because {self.store.root} cannot be written"
                broker.send(YES if self._may_lose(f"{what if place else refused}: {cause}.") else b"n")
        except OSError:
            pass  # The broker has ended.
        finally:
            broker.close()

    def _make_room(self) -> None:
        """It takes no lock: whoever holds ours may be waiting for the broker that asks."""
        try:
            dropped = self.store.drop_superseded(self.turn)[1]
        except OSError:
            return  # The broker finds no more room, and says so.
        if self._clock is not None:
            quota.lower(self._clock, dropped)

    def _may_lose(self, text: str) -> bool:
        if text in self._told:
            return True
        if self._on_unkept is None:
            os.write(2, f"{text!r}\n".encode())
        elif not self._on_unkept(text):
            return False
        self._told.add(text)
        return True


def failure(error: OSError, root: str) -> UndoError:
    return UndoError(
        f"{error.strerror or error}. Check the free space and permissions of {error.filename or root}."
    )


def open_roots(writable: tuple[str, ...]) -> tuple[list[str], list[int]]:
    """The writable folders as the host has them: only from there can a file be linked into the store."""
    opened = {}
    for root in outermost(writable)[:MAX_ROOTS]:
        try:
            opened[root] = os.open(root, PIN_FOLDER)
        except OSError:
            continue  # a file, or not there
    return list(opened), list(opened.values())
