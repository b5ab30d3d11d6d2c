"""Files that the user edited between two commands of a turn, and that the later command changed again.

The net change can hide such an edit, as after `git restore`. So undo always asks, and if the user keeps their
changes, the file goes back to how they left it and no further.
"""

from collections.abc import Collection, Iterator, Mapping

from sandbox.common.open_files import is_open
from sandbox.journal.changes import Change, is_void
from sandbox.journal.descriptors import Folders
from sandbox.journal.undo_plan import Step

OVERWRITTEN = "you changed it during the turn, and a command did after you"


class UserEdits:
    def __init__(self, edits: list[Change], folders: Folders, aliases: Mapping[str, str]) -> None:
        self._edits = {edit.at or edit.path: edit for edit in edits}
        self._changed = {place for place, edit in self._edits.items() if not is_void(edit, folders, aliases)}

    def with_kept(self, changes: list[Change], keep: Collection[str]) -> list[Change]:
        """The changes to undo, if the user keeps their version of the files in `keep`."""
        kept = {
            place: self._edits[place]
            for place in self._changed.intersection(keep)
            if not is_open(place, to_write=True)
        }
        replaced = {(place, edit.at) for place, edit in kept.items()}
        return [*(c for c in changes if (c.at or c.path, c.at) not in replaced), *kept.values()]

    def at_stake(self, steps: list[Step]) -> Iterator[str]:
        """Those that are not as the user left them, or would not be after these steps."""
        changing = self._changed.union(step.source for step in steps if step.source)
        return (place for place in self._edits if place in changing)
