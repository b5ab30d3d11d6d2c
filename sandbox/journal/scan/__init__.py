"""Where no broker sees the changes, two scans are compared. The differences go into the same log."""

import os
import threading
from collections.abc import Callable
from functools import partial

from policies.permissions import Permissions
from sandbox.common import threads
from sandbox.journal import store as notes
from sandbox.journal.results import UndoError

HEAD_START = 0.1  # seconds that the model's request has to itself; a turn that ends sooner costs nothing


class _Pending:
    """A first snapshot, on its way."""

    def __init__(self) -> None:
        self.hurry, self.done = threading.Event(), threading.Event()
        self.snapshot = ""
        self.error = UndoError("The scan failed.")
        self.needed = self.dropped = False


class Scanner:
    def __init__(self, store: notes.Store, permissions: Callable[[], Permissions]) -> None:
        self._store, self._permissions = store, permissions
        self._path = os.path.join(store.shared, "snapshots.sqlite")
        self._cancelled = threading.Event()
        self._pending: _Pending | None = None

    def prepare(self) -> _Pending:
        """Starts on the first snapshot, and returns at once."""
        if not self._pending:
            self._pending = _Pending()
            threads.start("scan", partial(self._take, self._pending))
        return self._pending

    def begin(self, turn: int, interrupted: Callable[[], bool]) -> None:
        """Waits for the first snapshot. Raises UndoError, once, if there is none."""
        if (pending := self.prepare()).needed:
            return
        pending.hurry.set()
        while not pending.done.wait(0.02):
            if interrupted():
                return
        pending.needed = True
        try:
            note = (
                (notes.SCAN, pending.snapshot) if pending.snapshot else (notes.UNRECORDED, "the scan failed")
            )
            self._store.note(turn, note)
        except OSError as error:
            raise UndoError(f"{error.strerror}: {self._store.folder}.") from None
        if not pending.snapshot:
            raise pending.error

    def end(self, turn: int) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.dropped = True
            pending.hurry.set()
            if pending.needed and pending.snapshot:
                self.conclude(turn, pending.snapshot, in_time=True)

    def cancel(self) -> None:
        self._cancelled.set()

    def conclude(self, number: int, before: str, *, in_time: bool) -> None:
        """Logs what differs from a snapshot. Unless `in_time`, nothing says how the turn itself ended."""
        from sandbox.journal.scan.compare import Comparison
        from sandbox.journal.scan.snapshots import transaction
        from sandbox.journal.scan.walk import Scan

        store, first = self._store, bytes.fromhex(before)
        with transaction(self._path) as snapshots:
            if snapshots.has(first):
                after = Scan(snapshots, self._permissions(), threading.Event(), thorough=True).take()
                began = notes.read_part(store.segment(number)).time
                Comparison(snapshots, began, in_time).log(first, after, store, number)
                snapshots.unpin(first)
                snapshots.prune_if_due()
            else:
                store.note(number, (notes.UNRECORDED, "its first scan has been deleted"))
        store.note(number, (notes.SCANNED, before))

    def _take(self, pending: _Pending) -> None:
        try:
            pending.hurry.wait(HEAD_START)
            if not pending.dropped:
                from sandbox.journal.scan.snapshots import transaction
                from sandbox.journal.scan.walk import Scan

                self._store.make()
                with transaction(self._path) as snapshots:
                    snapshot = Scan(snapshots, self._permissions(), self._cancelled).take()
                    snapshots.pin(snapshot)
                pending.snapshot = snapshot.hex()
        except (UndoError, OSError) as error:
            pending.error = UndoError(str(error))
        finally:
            pending.done.set()
