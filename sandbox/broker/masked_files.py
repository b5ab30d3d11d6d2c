"""The secret files that have stand-ins. Where no mount shows a stand-in, the broker hands it out.

The folder of such a file may be moved, also by another broker. So the file is held by a descriptor, which
says where it is now, and is known by its inode meanwhile.
"""

from __future__ import annotations

import fcntl
import os

from sandbox.broker.resolve import handle, locate
from sandbox.kernel import syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_ALLOW_SEALING = 2
_ADD_SEALS, _EVERY_SEAL = 1033, 0xF  # not every build of Python names them


class StandIns:
    def __init__(self) -> None:
        self.contents: dict[str, bytes] = {}  # by the place of the real file
        self.pins: dict[tuple[int, int], tuple[int, str]] = {}  # by device and inode: descriptor and place
        self._copies: dict[str, int] = {}

    def add(self, stand_ins: Iterable[tuple[str, bytes]]) -> None:
        for identity, (fd, _) in list(self.pins.items()):
            if not os.fstat(fd).st_nlink:
                os.close(self.pins.pop(identity)[0])
        for place, content in stand_ins:
            self.contents[place] = content
            self._drop_copy(place)
            try:
                fd = os.open(place, os.O_PATH | os.O_NOFOLLOW)
            except OSError:
                continue  # It has gone or moved since, and the agent will say so.
            found = os.fstat(fd)
            if self.pins.setdefault((found.st_dev, found.st_ino), (fd, place))[0] != fd:
                os.close(fd)

    def moved(self) -> dict[str, str]:
        """The old and the new place of each file whose folder has moved since the last call."""
        moves = {}
        for identity, (fd, place) in self.pins.items():
            if (now := locate(fd)) != place and os.path.basename(now) == os.path.basename(place):
                moves[place], self.pins[identity] = now, (fd, now)
        if moves:
            carried = {now: self.contents.pop(place, b"") for place, now in moves.items()}
            self.contents |= carried
            for place in (*moves, *carried):
                self._drop_copy(place)
        return moves

    def open(self, place: str, real: os.stat_result) -> int:
        """A descriptor of a sealed copy, padded to the size that `stat` gives and archivers trust."""
        if place not in self._copies:
            content = self.contents[place]
            if content[:2] not in (b"\xff\xfe", b"\xfe\xff"):
                content = content.ljust(min(real.st_size, len(content) + (1 << 16)), b"\n")
            copy = syscalls.memfd_create("stand-in", _ALLOW_SEALING)
            os.write(copy, content)
            fcntl.fcntl(copy, _ADD_SEALS, _EVERY_SEAL)
            self._copies[place] = copy
        return os.open(handle(self._copies[place]), os.O_RDONLY)

    def place_of_copy(self, path: str) -> str | None:
        """`path` names a command's descriptor."""
        try:
            found = os.stat(path) if self._copies else None
        except OSError:
            return None
        same = (
            place for place, fd in self._copies.items() if found and os.path.samestat(found, os.fstat(fd))
        )
        return next(same, None)

    def _drop_copy(self, place: str) -> None:
        if place in self._copies:
            os.close(self._copies.pop(place))
