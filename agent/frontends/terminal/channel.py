"""What passes from the session's threads to the screen. Plain data: nothing here knows how it is drawn."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from agent import events as e


class Facts(NamedTuple):
    title: str
    rows: Sequence[tuple[str, str]]


class Patch(NamedTuple):
    text: str


class Draft(NamedTuple):
    """Messages that an interrupted turn never took, on their way back to the input."""

    text: str


class Copy(NamedTuple):
    """The model's last answer goes to the clipboard."""


class Clear(NamedTuple):
    """The screen is wiped."""


class Option(NamedTuple):
    key: str
    label: str
    value: str
    wants_words: bool = False


class Reply(NamedTuple):
    value: str | None  # None: cancelled, or nobody is there
    words: str = ""


class Dialog:
    """Options with a key each, or, if `searchable`, a list to pick from."""

    def __init__(
        self, subject: e.Question | Facts, options: Sequence[Option], searchable: bool = False
    ) -> None:
        self.subject, self.options, self.searchable = subject, options, searchable
        self.reply = Reply(None)
        self.settled = threading.Event()

    def settle(self, value: str | None, words: str = "") -> None:
        if not self.settled.is_set():
            self.reply = Reply(value, words)
            self.settled.set()


Message = e.Event | Facts | Patch | Draft | Copy | Clear | Dialog


class Channel:
    def __init__(self) -> None:
        self.wake: Callable[[], object] = lambda: None
        self._messages: deque[Message] = deque()
        self._one_dialog = threading.Lock()
        self._dialog: Dialog | None = None
        self._refusing = False

    def post(self, message: Message) -> None:
        self._messages.append(message)
        self.wake()

    def take(self) -> Iterator[Message]:
        return (self._messages.popleft() for _ in range(len(self._messages)))

    def ask(self, dialog: Dialog) -> Reply:
        with self._one_dialog:
            self._dialog = dialog
            if not self._refusing:
                self.post(dialog)
                dialog.settled.wait()
        self.wake()
        return dialog.reply

    def refuse_all(self, refusing: bool = True) -> None:
        """While set, the open dialog and each later one are cancelled."""
        self._refusing = refusing
        if refusing and self._dialog:
            self._dialog.settle(None)
