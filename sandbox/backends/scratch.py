"""A folder on the host that lasts as long as its sandbox, even if the agent is killed."""

from collections.abc import Mapping, Sequence

from sandbox.ipc import interpreter


class ScratchFolder:
    """A `cleanup` process makes it, and removes it once nobody holds `lifeline` any more."""

    def __init__(
        self,
        path: str,
        then: Sequence[str] = (),
        environment: Mapping[str, str] = {},
        also: Sequence[str] = (),
    ) -> None:
        """`then` is a command to run after the removal. `also` are more folders with the same life."""
        self.path = path
        plan = [path, *also], list(then), dict(environment)
        self._pid, self.lifeline = interpreter.start("sandbox.backends.cleanup", plan)

    def await_made(self) -> None:
        interpreter.await_ready(self.lifeline)

    def close(self) -> None:
        interpreter.finish(self._pid, self.lifeline, seconds=60)
