"""The agent's side of one sandbox's journal: it equips the brokers, and rolls commands back."""

import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from policies.permissions import Permissions
from sandbox.common import folders
from sandbox.journal import segment
from sandbox.journal.recorder import Recorder
from sandbox.journal.records import FROM_SAVEPOINTS, LOG, NOT_RECORDED, OFFSET_BITS, RecorderSettings
from sandbox.journal.segment import READ_FOLDER
from sandbox.journal.store import UNLIMITED
from sandbox.journal.turns import Turns, open_roots

SCRATCH = "savepoints"  # in our home: stores that last only as long as their sandbox
NO_RECORD = "(all of it: no record of its changes could be kept)"


class Journal:
    """Without `keep`, it records only from each command's latest savepoint, and leaves nothing behind."""

    def __init__(self, permissions: Permissions, keep: Turns | None = None) -> None:
        self._permissions, self._keep = permissions, keep
        self._lock = threading.Lock()
        self._scratch: tuple[str, int] | None = None  # its path, and a descriptor that holds its lock

    def for_broker(self, permissions: Permissions) -> tuple[RecorderSettings, list[int]]:
        """What a `Recorder` takes. The caller closes the descriptors."""
        try:
            if self._keep:
                return self._keep.for_broker(permissions.writable)
            if permissions.writable:
                store = os.open(self.open_scratch(), READ_FOLDER)
                roots, fds = open_roots(permissions.writable)
                return (FROM_SAVEPOINTS, UNLIMITED, roots, time.time_ns(), 0), [store, *fds]
        except OSError:
            pass  # our home cannot be written
        return NOT_RECORDED, [os.open(os.devnull, os.O_RDWR)]

    @contextmanager
    def writing(self, tag: int, fd: int, place: str) -> Iterator[None]:
        """Around a change that the agent makes on a command's behalf. Raises OSError."""
        if not (self._keep and self._keep.turn):
            yield
            return
        with self._keep.store.recorder(self._keep.turn) as recorder:
            recorder.join(tag)
            recorder.writing(tag, fd, place)
            yield

    def roll_back(self, tag: int, savepoint: int = 0, permissions: Permissions | None = None) -> list[str]:
        """Puts back what a command has changed since a savepoint, or in this turn. Returns what it could not.

        No command may change files meanwhile. `permissions` are those now enforced.
        """
        from sandbox.journal.replay import Replay
        from sandbox.journal.restore import Restorer
        from sandbox.journal.undo_plan import Planner

        permissions, keep = permissions or self._permissions, self._keep
        number, offset = divmod(savepoint, 1 << OFFSET_BITS)
        replay = Replay()
        try:
            if keep and keep.turn:
                for turn in sorted({number or keep.turn, *range(number or keep.turn, keep.turn + 1)}):
                    if os.path.exists(f"{keep.store.segment(turn)}/{LOG}"):
                        replay.read(keep.store.segment(turn), offset if turn == number else 0, tag)
            elif self._scratch:
                replay.read(f"{self._scratch[0]}/{tag}.{number}")
            else:
                return [NO_RECORD]
            planner = Planner(changes := replay.result(), permissions, keep.store.aliases() if keep else {})
            plan = planner.plan()
            if conflicts := plan.conflicts:
                plan = planner.plan(keep=conflicts)
            if keep and keep.turn:
                failed = keep.store.apply(plan, permissions, keep.turn, tag)
            else:
                failed = Restorer(permissions, Recorder(NOT_RECORDED, []), tag).apply(plan.steps)
        except OSError:
            return [NO_RECORD]
        left = {*conflicts, *plan.skipped, *failed, *(edit.at or edit.path for edit in changes.user_edits)}
        return sorted(path for path in left if not path.endswith("/__pycache__"))

    def end(self, tag: int) -> None:
        """The command will not be rolled back."""
        with self._lock:
            for name in os.listdir(self._scratch[1]) if self._scratch else ():
                if self._scratch and name.startswith(f"{tag}."):
                    segment.remove(self._scratch[1], name)

    def close(self) -> None:
        with self._lock:
            if self._scratch:
                (path, fd), self._scratch = self._scratch, None
                folders.remove(path)
                os.close(fd)
                try:
                    os.rmdir(os.path.dirname(path))
                except OSError:
                    pass  # others use it

    def open_scratch(self) -> str:
        """A folder in our home that goes with `close`, or after a kill with the next one's start."""
        with self._lock:
            parent = os.path.join(self._permissions.agent_home, SCRATCH)
            while not self._scratch:
                os.makedirs(self._permissions.agent_home, 0o700, exist_ok=True)
                os.makedirs(parent, 0o700, exist_ok=True)
                _sweep(parent)
                try:
                    os.mkdir(path := f"{parent}/{os.urandom(8).hex()}", 0o700)
                    fd = os.open(path, READ_FOLDER)
                except FileNotFoundError:
                    continue  # another sandbox tidied up just then
                fcntl.flock(fd, fcntl.LOCK_EX)
                if os.path.isdir(path):
                    self._scratch = path, fd
                else:
                    os.close(fd)
            return self._scratch[0]


def _sweep(parent: str) -> None:
    """Removes the stores of sandboxes that were killed."""
    try:
        names = os.listdir(parent)
    except FileNotFoundError:
        return
    for name in names:
        try:
            fd = os.open(path := f"{parent}/{name}", READ_FOLDER)
        except OSError:
            continue  # Another sandbox has just removed it.
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            folders.remove(path)
        except OSError:
            pass  # in use
        finally:
            os.close(fd)
