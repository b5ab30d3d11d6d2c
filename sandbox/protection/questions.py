"""Shows the user a change to a protected file, while the command that makes it waits."""

import difflib
import os
import stat
import threading
from collections.abc import Callable
from functools import partial

from sandbox.common import threads
from sandbox.common.log import log
from sandbox.protection.judge import Change, Version
from sandbox.values import ProtectedChange

ANSWER_SECONDS = 600.0
MAX_SHOWN = 256 << 10  # bytes of each version; a larger one is shown by its size, as a binary one is
MAX_QUESTIONS = 100  # for one command


class Questions:
    """Safe from any thread."""

    def __init__(self, ask: Callable[[ProtectedChange], bool] | None) -> None:
        self._ask = ask
        self._changed = threading.Condition()
        self._answers: dict[int, dict[tuple[str, Version | None], list[bool]]] = {}  # by command

    def allows(self, change: Change, reason: str, tag: int) -> bool:
        """A command is refused the same change only once."""
        with self._changed:
            answers, key = self._answers.setdefault(tag, {}), (change.place, change.after)
            if self._ask is None or (key not in answers and len(answers) >= MAX_QUESTIONS):
                return False
            if key not in answers or answers[key] == [True]:
                answers[key] = []
                shown = self.shown(change, reason)
                threads.start("question", partial(self._put, self._ask, shown, answers[key]))
            answer = answers[key]
            self._changed.wait_for(lambda: answer or self._ask is None, ANSWER_SECONDS)
            answer += [False] * (not answer)
            return answer[0]

    @staticmethod
    def shown(change: Change, reason: str) -> ProtectedChange:
        return ProtectedChange(change.place, reason, diff(change))

    def withdraw(self, tag: int) -> None:
        """The command was killed, or has ended. What it still waits for is refused."""
        with self._changed:
            for answer in self._answers.pop(tag, {}).values():
                answer.append(False)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._ask = None
            self._changed.notify_all()

    def _put(
        self, ask: Callable[[ProtectedChange], bool], shown: ProtectedChange, answer: list[bool]
    ) -> None:
        try:
            allowed = ask(shown) is True
        except Exception as error:  # A closed terminal, or any other failure, is a no.
            log("the question about a protected file failed", error=error)
            allowed = False
        with self._changed:
            answer.append(allowed)
            self._changed.notify_all()


def diff(change: Change) -> str:
    old, new = (change.place if version else os.devnull for version in (change.before, change.after))
    lines = list(difflib.unified_diff(_lines(change.before), _lines(change.after), old, new))
    head, hunks = lines[:2] or [f"--- {old}\n", f"+++ {new}\n"], lines[2:]
    modes = [stat.filemode(version[1]) for version in (change.before, change.after) if version]
    if change.after and (len(set(modes)) > 1 or (not change.before and change.after[1] & 0o100)):
        head.append(f"mode {' -> '.join(modes)}\n")
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in head + hunks
    )


def _lines(version: Version | None) -> list[str]:
    content = version[0] if version else b""
    if version and stat.S_ISLNK(version[1]):
        return [f"(a link to {os.fsdecode(content)})\n"]
    if b"\0" in content or len(content) > MAX_SHOWN:
        from hashlib import sha256

        return [f"({len(content)} bytes that cannot be shown, SHA-256 {sha256(content).hexdigest()})\n"]
    *lines, last = content.decode(errors="backslashreplace").split("\n")
    return [f"{line}\n" for line in lines] + [last] * bool(last)
