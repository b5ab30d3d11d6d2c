"""The denials that a command's output shows."""

from collections.abc import Sequence

from policies.permissions import Grant, Permissions
from sandbox.explain.error_lines import error_lines
from sandbox.values import Denial

NO_UDP = Denial("share", "UDP", "the loopback is the host's", Grant("share", "udp"))
MAX_DENIALS = 10  # reported for one command


def explain(
    output: bytes,
    permissions: Permissions,
    cwd: str,
    command: str | Sequence[str],
    temp: str | None = None,
    home: str = "",
) -> list[Denial]:
    """The denials behind a command's error lines, whatever its exit code.

    `temp` and `home` are its private folders, as it sees them.
    """
    if not permissions.confined or not (lines := list(error_lines(output))):
        return []
    # Most output has no such line, and these take 5 ms to load.
    import shlex

    from sandbox.explain import blocked_connections, blocked_paths

    script = command if isinstance(command, str) else shlex.join(command)
    if not isinstance(command, str) and len(command) > 2 and command[1] in ("-c", "-lc"):
        script = command[2]
    found = [
        *blocked_paths.explain(lines, permissions, cwd, script, temp, home),
        *blocked_connections.explain(lines, permissions, script),
    ]
    # One line for each grant: a thousand files refused in one folder are one denial.
    first = {denial.grant or denial.target: denial for denial in reversed(found)}
    return [denial for denial in dict.fromkeys(found) if denial in first.values()][:MAX_DENIALS]
