"""Completes slash commands and `@files`, and remembers earlier messages."""

import os
import re
import time
from collections.abc import Iterable, Iterator
from heapq import nsmallest

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import History

from agent.config import store
from agent.events import Notice
from agent.frontends.terminal.commands import COMMANDS, skills
from agent.frontends.terminal.driver import EXPECTED, Driver
from agent.text import one_line

MOST_SHOWN, MOST_REMEMBERED, LONGEST_REMEMBERED = 50, 500, 20_000
FRESH_SECONDS = 10
VERSION = 1
# In the sandbox, like every git call on the user's repository.
_LIST = (
    "git ls-files -zco --exclude-standard || find . -name '.?*' -prune -o -type f -print0 | head -c 8000000"
)


class Completions(Completer):
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._listed: tuple[str, float, list[str]] = ("", 0.0, [])

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        text = document.text_before_cursor
        name, space, _ = text.partition(" ")
        word = re.split(r"\s", text[-300:])[-1]
        if word.startswith("@"):
            for path in self._matching(word[1:].lower()):
                yield Completion(f'@"{path}" ' if " " in path else f"@{path} ", -len(word), path)
        elif space and name in COMMANDS:
            yield from (
                Completion(w, -len(word)) for w in COMMANDS[name].words if w.startswith(word) and w != word
            )
        elif text.startswith("/") and not space:
            helps = {known: command.help for known, command in COMMANDS.items()} | skills(
                self._driver.session
            )
            for known, said in helps.items():
                if known.startswith(text.lower()) and known.isprintable():
                    yield Completion(known, -len(text), display_meta=one_line(said))

    def _matching(self, part: str) -> list[str]:
        found = (path for path in self._files() if part in path.lower())
        return nsmallest(
            MOST_SHOWN, found, lambda p: (not os.path.basename(p).lower().startswith(part), len(p), p)
        )

    def _files(self) -> list[str]:
        if not (session := self._driver.session):
            return []
        cwd, when, paths = self._listed
        if cwd != session.settings.cwd or time.monotonic() - when > FRESH_SECONDS:
            try:
                listing = session.commands.query(_LIST).stdout
            except Exception:  # whatever went wrong in the sandbox, there is simply nothing to offer
                listing = b""
            names = (name.removeprefix("./") for name in os.fsdecode(listing).split("\0")[:-1])
            # Commands choose these names, and `@path` is a grant: none may be read as another path.
            paths = [n for n in names if n.isprintable() and '"' not in n and not n.startswith(("~", "/"))]
            self._listed = session.settings.cwd, time.monotonic(), paths
        return paths


class Recall(History):
    """Earlier messages, by project. One that begins with a space is not kept."""

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self._driver = driver
        self._path = os.path.join(driver.given.home, "history.json")

    def load_history_strings(self) -> Iterable[str]:
        try:
            entries = store.read_json(self._path, VERSION).get("entries", [])
        except EXPECTED as error:
            self._driver.channel.post(Notice(str(error)))
            return []
        return [text for project, text in reversed(entries) if project == self._driver.given.project]

    def store_string(self, string: str) -> None:
        session = self._driver.session
        if not session or string.startswith(" ") or len(string) > LONGEST_REMEMBERED:
            return
        try:
            with store.locked(self._path):
                entries = store.read_json(self._path, VERSION).get("entries", [])
                entries.append([self._driver.given.project, session.redact(string)])
                store.write_json(self._path, {"entries": entries[-MOST_REMEMBERED:]}, VERSION)
        except EXPECTED as error:
            self._driver.channel.post(Notice(f"The message was not added to the history: {error}"))
