"""What runs in a thread's sandbox, as a front end sees it."""

from agent.session.policy import Policy
from sandbox import ProcessInfo, Result, Sandbox


class Commands:
    """Safe from any thread."""

    def __init__(self, box: Sandbox, policy: Policy) -> None:
        self._box, self._policy = box, policy

    def processes(self) -> list[ProcessInfo]:
        return self._box.processes()

    def stop_all(self) -> None:
        self._box.stop_all()

    def query(self, script: str, *, timeout: float = 5) -> Result:
        """Runs a front end's own script in the sandbox, such as a listing of files. The model is not told."""
        return self._box.run(script, cwd=self._policy.settings.cwd, timeout=timeout)
