"""Holds the copies of one turn within the limit, however many brokers make them.

The count is the offset of one open file, which the agent and all its brokers share. The kernel moves an
offset atomically, so there is no lock that a stopped or killed broker could hold.
"""

import errno
import os


class Quota:
    def __init__(self, limit: int, counter: int) -> None:
        """`counter` is that file, or -1 where nothing limits the copies."""
        self._limit, self._counter = limit, counter

    def take(self, size: int) -> None:
        """Raises OSError with EDQUOT if that many bytes do not fit."""
        if self._counter >= 0 and os.lseek(self._counter, size, os.SEEK_CUR) > self._limit:
            self.give_back(size)
            raise OSError(errno.EDQUOT, "")

    def give_back(self, size: int) -> None:
        try:
            if self._counter >= 0:
                os.lseek(self._counter, -size, os.SEEK_CUR)
        except OSError:
            pass  # It would fall below zero: a new turn has begun since the bytes were taken.


def reset(counter: int) -> None:
    os.lseek(counter, 0, os.SEEK_SET)
