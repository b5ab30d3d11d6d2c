"""The interactive front end. A worker thread drives the session, and the main thread draws it."""

import os
import signal
import sys
from collections.abc import Sequence

from agent import exits
from agent.config import Settings
from agent.frontends.terminal.channel import Channel
from agent.frontends.terminal.driver import Driver
from agent.text import printable


def run(settings: Settings, prompt: str | None, images: Sequence[str], resume: str | None) -> int:
    """`resume` is a thread's id, "last", or "" to pick one."""
    channel = Channel()
    driver = Driver(settings, channel, images)
    driver.start(resume, prompt)  # first, so that the sandbox starts while the screen's libraries load
    code: int = exits.DONE

    def leave(number: int, _frame: object) -> None:
        nonlocal code
        code = exits.SIGNALLED + number
        driver.finish()

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, leave)
    try:
        if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            from agent.frontends.terminal.screen import Screen

            Screen(driver, channel).run()
        else:
            from agent.frontends.terminal.plain import Plain

            Plain(driver, channel).run()
    except (EOFError, OSError):  # the terminal is gone
        code = exits.SIGNALLED + signal.SIGHUP
    finally:
        driver.close()
    if driver.failure:
        raise driver.failure
    if driver.resumable and code == exits.DONE:
        print(printable(f"\nTo go on with this thread: agent resume {driver.resumable[:8]}"))
    return code
