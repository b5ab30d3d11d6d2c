"""What one turn may spend, with all its subagents."""

import threading
from typing import NamedTuple

from agent.events import Usage
from agent.interrupt import Stopped


class Limits(NamedTuple):
    max_steps: int | None = None  # requests to the model
    max_tokens: int | None = None  # in and out
    max_cost: float | None = None  # US dollars


class Budget:
    """Safe from any thread."""

    def __init__(self, limits: Limits | None = None) -> None:
        self.limits = limits or Limits()
        self._lock = threading.Lock()
        self._steps = 0
        self._spent = Usage()

    def take_step(self) -> None:
        """Raises Stopped if no further request may be sent."""
        limits = self.limits
        with self._lock:
            if self._steps == limits.max_steps:
                raise Stopped("limit", f"The limit of {limits.max_steps} steps was reached (--max-steps).")
            if (
                limits.max_tokens
                and self._spent.input_tokens + self._spent.output_tokens >= limits.max_tokens
            ):
                raise Stopped("limit", f"The limit of {limits.max_tokens} tokens was reached (--max-tokens).")
            if limits.max_cost and self._spent.cost >= limits.max_cost:
                raise Stopped("limit", f"The limit of ${limits.max_cost:g} was reached (--max-cost).")
            self._steps += 1

    def spend(self, usage: Usage) -> None:
        with self._lock:
            self._spent = self._spent.plus(usage)
