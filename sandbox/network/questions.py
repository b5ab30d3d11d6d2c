"""Holds connections while the user is asked: one question for all that go to one host and port."""

import threading
from collections.abc import Callable

from sandbox.common.log import log

ANSWER_TIMEOUT = 600.0
MAX_OPEN = 32


class Questions:
    def __init__(self, ask: Callable[[str, int], bool] | None) -> None:
        self._ask = ask
        self._changed = threading.Condition()
        self._open: dict[tuple[str, int], list[bool]] = {}  # the list gets the answer
        self._answers: dict[tuple[str, int], bool] = {}

    def refusal(self, host: str, port: int) -> str | None:
        """Why the connection may not go ahead, or None if the user said yes."""
        key = host, port
        with self._changed:
            if self._ask is None:
                return "not an allowed host"
            if key in self._answers:
                answer = [self._answers[key]]
            elif key in self._open:
                answer = self._open[key]
            elif len(self._open) >= MAX_OPEN:
                return "not an allowed host, and too many questions are open"
            else:
                answer = []
                threading.Thread(target=self._put, args=(self._ask, key, answer), daemon=True).start()
                self._open[key] = answer
            self._changed.wait_for(lambda: answer or self._ask is None, ANSWER_TIMEOUT)
        if not answer:
            return "not an allowed host, and the question got no answer"
        return None if answer[0] else "not an allowed host, and not approved"

    def forget(self) -> None:
        with self._changed:
            self._answers.clear()

    def close(self) -> None:
        with self._changed:
            self._ask = None
            self._changed.notify_all()

    def _put(self, ask: Callable[[str, int], bool], key: tuple[str, int], answer: list[bool]) -> None:
        try:
            approved = ask(*key) is True
        except Exception as error:
            log("proxy: a question failed", error=error)
            approved = False  # a closed terminal, or any other failure, is a no
        with self._changed:
            answer.append(approved)
            self._answers[key] = approved
            del self._open[key]
            self._changed.notify_all()
