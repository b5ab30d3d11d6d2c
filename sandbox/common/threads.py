"""The one way to start a thread on the agent's side.

Every thread is a daemon and has a name. One that guards something passes `on_failure`, which must fail
closed. Any other failure is a bug, and is logged and printed as Python would.
"""

import threading
from collections.abc import Callable

from sandbox.common.log import log


def start(
    name: str, work: Callable[[], object], on_failure: Callable[[str], object] | None = None
) -> threading.Thread:
    """`on_failure` runs in the failed thread, and is given the exception's type and text."""

    def run() -> None:
        try:
            work()
        except Exception as error:
            log(f"thread {name} failed", error=error)
            if not on_failure:
                raise
            on_failure(f"{type(error).__name__}: {error}")

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
