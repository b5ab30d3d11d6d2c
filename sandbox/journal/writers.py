"""Runs in the broker. Tells a command's open files from those that a program of the user's holds.

The broker sees each open, but no write. So where both hold a file, nobody knows whose a change is.
"""

import os

from sandbox.common.open_files import is_open, open_to_write_by
from sandbox.journal.records import stamp_of
from sandbox.kernel import tags


def still_writing(tag: int, places: list[str]) -> set[str]:
    """Those that the command's own processes have open to write."""
    return open_to_write_by(lambda: tags.find(tag, tags.COMMAND), places)


class OtherWriters:
    """The files that a program outside the sandbox had open to write when a command opened them."""

    def __init__(self) -> None:
        self._stamps: dict[tuple[int, int], str] = {}  # by device and inode, as they were then

    def opening(self, tag: int, place: str, status: os.stat_result) -> None:
        file = status.st_dev, status.st_ino
        if not is_open(place, to_write=True):
            self._stamps.pop(file, None)
            return
        ours = open_to_write_by(lambda: tags.find(tag, tags.SANDBOX), [place])
        if not ours and is_open(place, to_write=True):  # asked again, as one of ours may just have ended
            self._stamps[file] = stamp_of(status)

    def may_have_changed(self, status: os.stat_result) -> bool:
        before = self._stamps.get((status.st_dev, status.st_ino))
        return before is not None and before != stamp_of(status)
