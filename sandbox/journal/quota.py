"""Holds the copies of one turn within the limit, however many brokers make them.

The count is the offset of one open file, which the agent and all its brokers share. The kernel moves an
offset atomically, so there is no lock that a stopped or killed broker could hold.
"""

from __future__ import annotations

import errno
import os

from sandbox.journal.segment import CHUNK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

SLACK = 64 << 20  # bytes. Making room reads the turn's whole log, so it is not done for less.


class Quota:
    def __init__(self, limit: int, counter: int, make_room: Callable[[], None]) -> None:
        """`counter` is that file, or -1 where nothing limits the copies. `make_room` drops large copies."""
        self._limit, self._counter, self._make_room = limit, counter, make_room
        self._needed = 0  # the count after room was last made

    def take(self, size: int) -> None:
        """Raises OSError with EDQUOT if that many bytes do not fit."""
        if self._counter < 0 or self._try(size):
            return
        self.trim(CHUNK)  # With less, no large copy has been added.
        if not self._try(size):
            raise OSError(errno.EDQUOT, "")

    def trim(self, slack: int = SLACK) -> None:
        """Makes room if more than `slack` bytes have been copied since it last did."""
        if self._counter >= 0 and self._count() - self._needed > slack:
            self._make_room()
            self._needed = self._count()

    def give_back(self, size: int) -> None:
        if self._counter >= 0:
            lower(self._counter, size)

    def _try(self, size: int) -> bool:
        if not (fits := os.lseek(self._counter, size, os.SEEK_CUR) <= self._limit):
            self.give_back(size)
        return fits

    def _count(self) -> int:
        return os.lseek(self._counter, 0, os.SEEK_CUR)


def lower(counter: int, size: int) -> None:
    try:
        os.lseek(counter, -size, os.SEEK_CUR)
    except OSError:
        pass  # It would fall below zero: a new turn has begun since the bytes were taken.


def reset(counter: int) -> None:
    os.lseek(counter, 0, os.SEEK_SET)
