"""Notices when the model goes round in a circle."""

import threading

from agent.items import Json, Output

_TOLERATED = 1  # one more try is often reasonable


class Repeats:
    """Counts the calls in a row that were made before in this turn, and had the same output then."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen: set[int] = set()
        self._streak = 0

    def remark(self, call: Json, output: Output) -> str:
        """What to add to this output, if anything."""
        key = hash(repr((call.get("name"), call.get("arguments"), call.get("input"), output)))
        with self._lock:
            self._streak = streak = self._streak + 1 if key in self._seen else 0
            self._seen.add(key)
        if streak <= _TOLERATED:
            return ""
        return (
            f"\n[Your last {streak} calls repeated earlier ones, with the same results. "
            "Try something else, wait longer, or say what blocks you.]"
        )
