"""What one turn may spend, with all its subagents."""

import threading
from typing import NamedTuple

from agent.events import Usage
from agent.interrupt import Stopped


class Limits(NamedTuple):
    max_steps: int | None = None  # requests to the model
    max_tokens: int | None = None  # in and out


class Budget:
    """Safe from any thread."""

    def __init__(self, limits: Limits | None = None) -> None:
        self._limits = limits or Limits()
        self._lock = threading.Lock()
        self._steps = 0
        self._spent = Usage()

    def take_step(self) -> None:
        """Raises Stopped if no further request may be sent."""
        limits = self._limits
        with self._lock:
            if self._steps == limits.max_steps:
                raise Stopped("limit", f"The limit of {limits.max_steps} steps was reached (--max-steps).")
            if (
                limits.max_tokens
                and self._spent.input_tokens + self._spent.output_tokens >= limits.max_tokens
            ):
                raise Stopped("limit", f"The limit of {limits.max_tokens} tokens was reached (--max-tokens).")
            self._steps += 1

    def spend(self, usage: Usage) -> None:
        with self._lock:
            self._spent = self._spent.plus(usage)
