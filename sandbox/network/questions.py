"""Holds connections while the user is asked. A command's connections with the same key share a question."""

import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

from sandbox.common import threads
from sandbox.common.log import log

ANSWER_TIMEOUT = 600.0
MAX_OPEN = 32
MAX_ANSWERS = 256  # kept for one command; an older question is asked again


class Decision(NamedTuple):
    approved: bool
    reason: str = ""  # why not


class Questions:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._closed = False
        self._open = 0
        self._answers: dict[int, dict[Hashable, list[bool]]] = {}  # by tag; an empty list awaits its answer

    def ask(self, tag: int, key: Hashable, ask: Callable[[], bool], *, use_up: bool = False) -> Decision:
        """Waits for the answer. After `use_up`, a yes serves no other connection."""
        with self._changed:
            answers = self._answers.setdefault(tag, {})
            if key not in answers and not self._closed:
                if self._open >= MAX_OPEN:
                    return Decision(False, "too many questions are open")
                awaited: list[bool] = []
                threads.start("question", lambda: self._put(ask, awaited))
                answers[key] = awaited
                self._open += 1
                if len(answers) > MAX_ANSWERS:
                    del answers[next(iter(answers))]
            answer = answers.get(key, [])
            self._changed.wait_for(lambda: answer or self._closed, ANSWER_TIMEOUT)
            if use_up and answer == [True]:
                if answers.get(key) is not answer:
                    return Decision(False, "another connection has used the yes")
                del answers[key]
        if not answer:
            return Decision(False, "the question got no answer")
        return Decision(True) if answer[0] else Decision(False, "not approved")

    def forget(self, tag: int | None = None) -> None:
        """The answers for one command, or for all."""
        with self._changed:
            if tag is None:
                self._answers.clear()
            else:
                self._answers.pop(tag, None)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _put(self, ask: Callable[[], bool], answer: list[bool]) -> None:
        try:
            approved = ask() is True
        except Exception as error:
            log("proxy: a question failed", error=error)
            approved = False  # a closed terminal, or any other failure, is a no
        with self._changed:
            answer.append(approved)
            self._open -= 1
            self._changed.notify_all()
