"""The words of a command, as far as they can be known without running it."""

import os
from collections.abc import Sequence
from typing import NamedTuple


class Word(NamedTuple):
    text: str  # unquoted, with expansions and patterns left as they were typed
    head: str  # what comes before the first expansion or pattern
    splits: bool = False  # an unquoted expansion can become any number of words

    @property
    def exact(self) -> bool:
        return self.head == self.text

    @property
    def may_be_option(self) -> bool:
        return self.splits or self.head.startswith("-") or not (self.head or self.exact)


UNKNOWN = Word("$@", "", splits=True)


def literal(text: str) -> Word:
    return Word(text, text)


def program(word: Word) -> str | None:
    """The name of the program, without its folder and in lower case; None if only running would tell."""
    name = word.text.rpartition("/")[2]
    unknown = not word.exact and (name == word.text or any(mark in name for mark in "$`*?[]{}()\\"))
    return None if unknown else name.lower()


def has_option(arguments: Sequence[Word], options: str) -> bool:
    """Whether any of `options` is given: a short one also in a cluster, a long one also cut short."""
    wanted = options.split()
    for word in arguments:
        name = word.head.partition("=")[0]
        if name.startswith("--"):
            if len(name) > 2 and any(option.startswith(name) for option in wanted):
                return True
        elif name.startswith("-") and any(
            option == name or (len(option) == 2 and option[1] in name[1:]) for option in wanted
        ):
            return True
    return False


def operands(arguments: Sequence[Word]) -> list[Word]:
    return [word for word in arguments if not word.head.startswith("-") or word.text == "-"]


def path_of(word: Word, folder: str | None) -> str | None:
    """The absolute path that a word names from `folder`, with patterns left in; None if unknown."""
    path = word.text
    for spellings, start in (
        (("~", "$HOME", "${HOME}"), os.path.expanduser("~")),
        (("$PWD", "${PWD}", "$(pwd)"), folder),
    ):
        first, slash, rest = path.partition("/")
        if first in spellings and start:
            path = start + slash + rest
    if (not word.exact and ("$" in path or "`" in path)) or not (folder or path.startswith("/")):
        return None
    return os.path.join(folder or "/", path)
