"""One `[[hooks]]` table."""

from typing import Literal, NamedTuple

HookEvent = Literal["before_tool", "after_edit", "turn_end"]


class Hook(NamedTuple):
    on: HookEvent
    command: str  # a bash script
    timeout_sec: float = 60
