"""`History`: what a sandbox changed, turn by turn, with undo and diff.

Planning an undo takes 15 ms of imports, which a run that only records never pays.
"""

from collections.abc import Callable

from sandbox.journal.results import Confirm, Resolve, UndoResult
from sandbox.journal.turns import Turns


class History(Turns):
    """Give it to one `Sandbox`. With the same workspace and name, another process can undo what that did."""

    def undo(
        self, resolve: Resolve | None = None, *, confirm: Confirm | None = None, dry_run: bool = False
    ) -> UndoResult:
        """Puts back what the last turn changed.

        `confirm` sees the dry run first, and False stops the undo. `resolve` gets the conflicts with their
        reasons: True overwrites and False keeps. Raises Conflict if one of the two is needed and missing.
        """
        return self._revert(False, resolve, confirm, dry_run)

    def redo(
        self, resolve: Resolve | None = None, *, confirm: Confirm | None = None, dry_run: bool = False
    ) -> UndoResult:
        """Undoes the last undo, and so brings back whatever that overwrote."""
        return self._revert(True, resolve, confirm, dry_run)

    def diff(self, whole: bool = False, *, on_notice: Callable[[str], None] = lambda _: None) -> bytes:
        """The last turn that has anything to show, or all turns, as a patch that `git apply` takes."""
        from sandbox.journal import diff

        with self._reading():
            return diff.diff(self, whole, on_notice)

    def changed_paths(self, whole: bool = False) -> list[str]:
        """The paths in `diff`, relative to the workspace."""
        from sandbox.journal import diff

        with self._reading():
            return diff.paths(self, whole)

    def due(self, redo: bool) -> float:
        """When the turn that is next to undo or redo last changed its state. 0 if there is none."""
        from sandbox.journal.undo import next_turn

        with self._reading():
            found = next_turn(self, redo)
            return found[0].last.time if found else 0

    def next_to_undo(self) -> int:
        """The number under which the turn that is next to undo was made, or redone. 0 if there is none."""
        from sandbox.journal.undo import next_turn

        with self._reading():
            found = next_turn(self, False)
            return found[0].last.number if found else 0

    def _revert(
        self, redo: bool, resolve: Resolve | None, confirm: Confirm | None, dry_run: bool
    ) -> UndoResult:
        from sandbox.journal.undo import revert

        with self._reading():
            self.end_turn(describe=False)
            return revert(self, redo, resolve, confirm, dry_run)
