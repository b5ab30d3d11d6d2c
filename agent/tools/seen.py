"""The files whose whole content the model knows, because it wrote it or was shown it."""

import os
import re
import stat
from contextlib import suppress
from itertools import islice

from policies import PolicyError
from policies.paths import resolve
from sandbox import Sandbox

_WORD = re.compile(r"""'([^'\n]+)'|"([^"\n]+)"|([^\s'";&|<>()]+)""")
_MAX_WORDS = 64  # of one command


class Seen:
    def __init__(self) -> None:
        self._known: dict[str, bytes] = {}
        self._unsent: dict[str, bytes] = {}  # the calls of the same response were written without these

    def get(self, path: str) -> bytes | None:
        return self._known.get(path)

    def show(self, path: str, data: bytes) -> None:
        """An output is about to tell the model that this is the file's content."""
        self._unsent[path] = data

    def sent(self) -> None:
        """The model has had all outputs so far."""
        self._known |= self._unsent
        self._unsent.clear()

    def forget(self) -> None:
        self._known.clear()
        self._unsent.clear()

    def edited(self, path: str, old: bytes | None, new: bytes | None, *, whole: bool) -> None:
        """After a change to a part, the model knows the result only if it knew the rest."""
        for contents in (self._known, self._unsent):
            if new is None:
                contents.pop(path, None)
            elif whole or contents.get(path) == old:
                contents[path] = new

    def learn(self, box: Sandbox, script: str, cwd: str, output: str) -> None:
        """A command's words only say which files to look at. One counts if all its lines were shown."""
        words = dict.fromkeys(match[match.lastindex or 0] for match in _WORD.finditer(script))
        most = len(f"{script}{output}".encode(errors="replace"))
        for word in islice(words, _MAX_WORDS):
            with suppress(OSError, ValueError, PolicyError):  # most words name no file
                status = os.stat(path := os.path.join(cwd, os.path.expanduser(word)))
                if stat.S_ISREG(status.st_mode) and 0 < status.st_size <= most:
                    data = box.read_file(path := resolve(path, cwd), limit=most)
                    if _shows(output, data) or _shows(script, data):
                        self.show(path, data)


def _shows(text: str, data: bytes) -> bool:
    """All its lines in a row. A number or a name may stand before each."""
    shown, lines = text.splitlines(), data.decode(errors="replace").splitlines()
    return any(
        all(shown[start + n].endswith(line) for n, line in enumerate(lines))
        for start in range(len(shown) - len(lines) + 1)
    )
