"""Where no broker sees the changes, two scans are compared. The differences go into the same log."""

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from sandbox.journal import store as notes
from sandbox.journal.results import UndoError

if TYPE_CHECKING:
    from sandbox.journal.history import History

HEAD_START = 0.1  # seconds that the model's request has to itself; a turn that ends sooner costs nothing


class _Pending:
    """A first snapshot, on its way."""

    def __init__(self) -> None:
        self.hurry, self.done = threading.Event(), threading.Event()
        self.snapshot = ""
        self.error = UndoError("The scan failed.")
        self.needed = self.dropped = False


class Scanner:
    def __init__(self, history: "History") -> None:
        self._history = history
        self._path = os.path.join(history.store.shared, "snapshots.sqlite")
        self._cancelled = threading.Event()
        self._pending: _Pending | None = None

    def prepare(self) -> _Pending:
        """Starts on the first snapshot, and returns at once."""
        if not self._pending:
            self._pending = _Pending()
            threading.Thread(target=self._take, args=(self._pending,), name="scan", daemon=True).start()
        return self._pending

    def begin(self, interrupted: Callable[[], bool]) -> None:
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
            self._history.store.note(self._history.turn, note)
        except OSError as error:
            raise UndoError(f"{error.strerror}: {self._history.store.folder}.") from None
        if not pending.snapshot:
            raise pending.error

    def end(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.dropped = True
            pending.hurry.set()
            if pending.needed and pending.snapshot:
                self.conclude(self._history.turn, pending.snapshot, in_time=True)

    def cancel(self) -> None:
        self._cancelled.set()

    def conclude(self, number: int, before: str, *, in_time: bool) -> None:
        """Logs what differs from a snapshot. Unless `in_time`, nothing says how the turn itself ended."""
        from sandbox.journal.scan.compare import Comparison
        from sandbox.journal.scan.snapshots import transaction
        from sandbox.journal.scan.walk import Scan

        store, first = self._history.store, bytes.fromhex(before)
        with transaction(self._path) as snapshots:
            if snapshots.has(first):
                after = Scan(snapshots, self._history.permissions, threading.Event(), thorough=True).take()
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

                self._history.store.make()
                with transaction(self._path) as snapshots:
                    snapshot = Scan(snapshots, self._history.permissions, self._cancelled).take()
                    snapshots.pin(snapshot)
                pending.snapshot = snapshot.hex()
        except (UndoError, OSError) as error:
            pending.error = UndoError(str(error))
        finally:
            pending.done.set()
