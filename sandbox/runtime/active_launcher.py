"""One launcher and the processes that it has started."""

import _signal  # type: ignore[import-not-found]
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from policies.permissions import Enforced, Permissions
from sandbox.backends.base import Launcher
from sandbox.ipc.client import ChildLost
from sandbox.kernel import tags

if TYPE_CHECKING:
    from sandbox.ipc.requests import FileChange, LauncherRequest

_SHELLS = ("bash", "sh", "dash", "zsh")
KILL_SECONDS = 5  # for a launcher to confirm a kill, before it counts as hung


def new_sandbox_tag() -> int:
    return (int.from_bytes(os.urandom(4), "big") >> 2 | 1 << 30) << tags.SANDBOX


def tags_work() -> bool:
    """Not on macOS, nor inside another of our sandboxes, whose filter keeps the tag for itself."""
    return sys.platform == "linux" and tags.set_tag(tags.tag_of(0))


class ActiveLauncher:
    """A grant, or a change on the host, starts a new one. The old one lives until its last process ends."""

    def __init__(self, launcher: Launcher, asked: Permissions, enforced: Enforced, tag: int) -> None:
        self.launcher = launcher
        self.asked = asked
        self.enforced = enforced
        self.tag = tag
        self.environment: dict[str, str] = {}
        self.outdated = False  # takes no new commands
        self.running = 0  # commands and file operations under way
        self.started = 0
        self.leftovers = False  # a command that has ended may have left a process behind
        self._writing: set[int] = set()  # tags that the launcher itself bears; killed, it would tear a file
        self._witness = 0  # one such process, which spares a search while it lives

    def next_tag(self) -> int:
        self.started += 1
        return self.tag | self.started % (1 << tags.LAUNCHER)

    def busy(self) -> bool:
        """Whether any process of its commands lives. Takes no lock."""
        if self.running or not self.leftovers:
            return bool(self.running)
        if self._witness and tags.tag_of(self._witness) >> tags.LAUNCHER == self.tag >> tags.LAUNCHER:
            return True
        started = self.started
        self._witness = next(iter(tags.find(self.tag, tags.LAUNCHER)), 0)
        # A scan can miss a process that keeps forking and exiting, so the launcher has the last word.
        if self._witness or self._ask(("busy",)):
            return True
        if not self.running and started == self.started:
            self.leftovers = False
        return False

    def signal(self, tag: int, number: int) -> None:
        if number == _signal.SIGKILL:
            tags.kill(tag, tags.COMMAND)  # from out here first: that works whatever became of the launcher
        self._ask(("signal", tag, int(number)))

    def interrupt(self, tag: int, argv: Sequence[str]) -> None:
        """A shell goes on with its script if a program handles SIGINT, so that is killed first."""
        pids = tags.find(tag, tags.COMMAND)
        if os.path.basename(argv[0]) in _SHELLS:
            tags.kill_script(tag, [*map(os.fsencode, argv)])
        for pid in pids:
            tags.signal_tagged(pid, tag, _signal.SIGINT)
        if not pids:
            self.signal(tag, _signal.SIGINT)

    def write(self, changes: "list[FileChange]", exact: bool, tag: int) -> None:
        self._writing.add(tag)
        try:
            self.launcher.ask(("write", changes, exact, tag))
        finally:
            self._writing.discard(tag)

    def stop_all(self) -> None:
        tags.kill(self.tag, tags.LAUNCHER, self._writing)
        self._ask(("stop_all",))

    def close(self) -> None:
        if self.running or self.leftovers:
            tags.kill(self.tag, tags.LAUNCHER, self._writing)
        self.launcher.close()

    def _ask(self, request: "LauncherRequest") -> int:
        try:
            return 0 if self.launcher.lost else self.launcher.ask(request, seconds=KILL_SECONDS)[0]
        except (ChildLost, OSError):
            return 0  # A launcher that is gone has no commands left.
