"""Recognises a paste from a terminal that puts no bracket marks round it."""

import select

from prompt_toolkit.input.vt100 import Vt100Input
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.keys import Keys

GAP_SECONDS = 0.05  # a long paste arrives in pieces


class PasteAwareInput(Vt100Input):
    """Nobody types Enter and the next line in the same instant, so keys that arrive so are one paste."""

    def read_keys(self) -> list[KeyPress]:
        keys = self._read_until_quiet(0)
        if not _has_second_line(keys):
            return keys
        keys += self._read_until_quiet(GAP_SECONDS)
        return [KeyPress(Keys.BracketedPaste, _text(keys))]

    def _read_until_quiet(self, seconds: float) -> list[KeyPress]:
        keys = []
        while not self.closed and select.select([self.fileno()], [], [], seconds)[0]:
            keys += super().read_keys()
        return keys


def _is_text(key: KeyPress) -> bool:
    return not isinstance(key.key, Keys) or key.key in (
        Keys.Enter,
        Keys.ControlJ,
        Keys.Tab,
        Keys.BracketedPaste,
    )


def _text(keys: list[KeyPress]) -> str:
    return "".join(key.data for key in keys if _is_text(key))


def _has_second_line(keys: list[KeyPress]) -> bool:
    """What came between bracket marks is a paste already, and an Enter after it sends it."""
    return "\r" in _text([key for key in keys if key.key != Keys.BracketedPaste]).rstrip("\r\n")
