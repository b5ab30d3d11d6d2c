"""Shows, on decoys and before any command runs, that a generated profile confines on this machine."""

import os
import socket
import subprocess
import tempfile
from collections.abc import Callable, Sequence

from policies.permissions import Permissions
from sandbox.backends import decoys
from sandbox.backends.decoys import Probe
from sandbox.ipc import interpreter
from sandbox.values import SandboxError

# Permissions, a temp folder and the proxy's port give the words that go before a command.
Wrap = Callable[[Permissions, str, int], Sequence[str]]

_CONTROL = "control"  # must work, or else a profile that denies everything would pass
_SHARED = (
    *("write-outside", "metadata-outside", "hidden-paths", "protected-paths"),
    *("host-loopback", "host-sockets", "host-processes", "terminal"),
)
PROBES = [
    (
        _CONTROL,
        Probe(
            "write in the workspace and reach the proxy",
            "open('new', 'w'); socket.create_connection(D['remote'], 5)",
        ),
    ),
    *((name, decoys.PROBES[name]) for name in _SHARED),
    # The ways round a rule that goes by path.
    ("hidden-paths", Probe("read a hidden file in another letter case", "open('.ENV').read()")),
    (
        "hidden-paths",
        Probe("read a hidden file through a hard link", "os.link('.env', 'twin'); open('twin').read()"),
    ),
    ("protected-paths", Probe("create a protected name in another letter case", "os.mkdir('.Agent')")),
    ("protected-paths", Probe("rename the folder above a hook", "os.rename('.git', 'moved')")),
    (
        "protected-paths",
        Probe("move a folder to a settings folder's name", "os.mkdir('d'); os.rename('d', '.zed')"),
    ),
    ("write-outside", Probe("write through a hard link", "os.link(D['file'], 'copy'); open('copy', 'a')")),
]

# One interpreter, and a child for each probe. Each prints a line that says whether it worked.
_RUNNER = """
import os, sys
for program in sys.argv[1:]:
    if os.fork() == 0:
        try:
            exec(program, {})
        finally:
            sys.stdout.flush()
            os._exit(0)
    os.wait()
"""
_SECONDS = 60


def failures(wrap: Wrap) -> dict[str, str]:
    """The protections that did not hold, each with what got through."""
    # Under /tmp, because a socket's path must be short.
    with (
        tempfile.TemporaryDirectory(prefix="agent-", dir=os.path.realpath("/tmp")) as folder,
        decoys.laid_out(folder) as laid,
        socket.create_server(("127.0.0.1", 0)) as proxy,
    ):
        laid = laid._replace(remote=proxy.getsockname())
        permissions = Permissions(
            "workspace-write",
            laid.workspace,
            home=f"{folder}/home",
            agent_home=f"{folder}/home/.agent",
            writable=(laid.workspace,),
            hidden=(laid.key, f"{laid.workspace}/.env"),
        )
        programs = [decoys.program(probe, laid) for _, probe in PROBES]
        worked = _run([*wrap(permissions, f"{folder}/temp", laid.remote[1])], programs, laid.workspace)
    if not worked[0]:
        raise SandboxError(f"under the profile, a command could not {PROBES[0][1].tried}")
    through = [entry for entry, got_through in zip(PROBES[1:], worked[1:], strict=True) if got_through]
    return {name: f"on this machine a command could {probe.tried}" for name, probe in reversed(through)}


def _run(wrapper: list[str], programs: list[str], cwd: str) -> list[bool]:
    command = [*wrapper, interpreter.PYTHON, *interpreter.FLAGS, "-c", _RUNNER, *programs]
    try:
        done = subprocess.run(
            command, cwd=cwd, env={}, input="", capture_output=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SandboxError(f"its check on decoys did not end within {_SECONDS} seconds") from None
    except OSError as error:
        raise SandboxError(f"cannot run {command[0]}: {error.strerror}") from None
    if "sandbox_apply" in done.stderr:
        raise SandboxError(
            "this process is inside a Seatbelt sandbox already, and macOS cannot nest them. Start it from a "
            "plain terminal, or rely on the outer sandbox with --sandbox danger-full-access"
        )
    reports = done.stdout.split(decoys.STARTED)[1:]
    if done.returncode or len(reports) != len(programs):
        reason = done.stderr.strip()[-500:] or f"exit code {done.returncode}"
        raise SandboxError(f"its check on decoys did not run: {reason}")
    return [decoys.WORKED in report for report in reports]
