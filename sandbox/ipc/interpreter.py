"""Starts the fresh interpreter that becomes a launcher.

It inherits no environment, no working directory and no memory, so it holds no secret. It finds its code
by absolute path, never through PATH, PYTHONPATH, a virtual environment's settings or site-packages.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import fcntl
import os
import sys
from collections.abc import Sequence

from sandbox.ipc import protocol
from sandbox.values import SandboxError

PACKAGE = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
PYTHON = os.path.realpath(getattr(sys, "_base_executable", None) or sys.executable)
FLAGS = ("-I", "-S", "-X", "utf8")
_START_SECONDS = 60

# Our packages are stubs in there, so that none of the trusted side is imported. The control socket
# arrives as descriptor 0; a backend whose wrapper cannot pass it gives the path of one to connect to.
_BOOT = """\
import _socket, os, sys
os.chdir("/")
os.closerange(3, min(os.sysconf("SC_OPEN_MAX"), 1 << 16))
if os.getpgrp() != os.getpid():
    os.setsid()
for name, path in ("sandbox", sys.argv[1]), ("policies", os.path.dirname(sys.argv[1]) + "/policies"):
    sys.modules[name] = package = type(sys)(name)
    package.__path__ = [path]
control = _socket.socket(_socket.AF_UNIX) if sys.argv[3:] else _socket.socket(fileno=os.dup(0))
if sys.argv[3:]:
    control.connect(sys.argv[3])
    os.dup2(control.fileno(), 2)
from sandbox.ipc import protocol
__import__(sys.argv[2])
try:
    (entry, plan), _ = protocol.receive_request(control)
    __import__(entry, fromlist=["main"]).main(control, plan)
except (OSError, EOFError) as error:
    sys.exit(str(error))
"""


def command(
    preload: str, *, python: str = PYTHON, package: str = PACKAGE, connect: str | None = None
) -> list[str]:
    """The interpreter's command line. It imports `preload` and then waits for `begin`."""
    return [python, *FLAGS, "-c", _BOOT, package, preload, *([connect] if connect else [])]


def spawn(argv: Sequence[str]) -> tuple[int, _socket.socket]:
    """Runs `argv` with a bare environment and with one socket as its stdio."""
    ours, theirs = _socket.socketpair()
    # Above 2 even if our own stdio is closed, so that the copies below lose close-on-exec.
    fd = fcntl.fcntl(theirs.fileno(), fcntl.F_DUPFD_CLOEXEC, 3)
    theirs.close()
    libraries = os.path.join(sys.base_prefix, "lib")  # some builds find libpython only this way
    needed = libraries in os.environ.get("LD_LIBRARY_PATH", "").split(":")
    try:
        pid = os.posix_spawn(
            argv[0],
            list(argv),
            {"LD_LIBRARY_PATH": libraries} if needed else {},
            file_actions=[(os.POSIX_SPAWN_DUP2, fd, number) for number in range(3)],
            setsigmask=(),
            setsigdef=_signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP},
        )
    except OSError as error:
        ours.close()
        raise SandboxError(f"cannot start {argv[0]}: {error.strerror}") from None
    finally:
        os.close(fd)
    return pid, ours


def start(entry: str, plan: object, *, wrapper: Sequence[str] = ()) -> tuple[int, _socket.socket]:
    """Calls `main(control, plan)` of the module `entry` in a fresh interpreter, which `wrapper` runs."""
    pid, control = spawn([*wrapper, *command(entry)])
    begin(control, entry, plan)
    return pid, control


def begin(control: _socket.socket, entry: str, plan: object) -> None:
    """`plan` holds built-in types only: no NamedTuple."""
    try:
        protocol.send_request(control, (entry, plan))
    except OSError:
        pass  # it died already, and `await_ready` says why


def await_ready(control: _socket.socket) -> None:
    """Set-up has this channel to itself, so its failure can never pass for a command's."""
    said = b""
    control.settimeout(_START_SECONDS)
    try:
        while len(said) < 1 << 14 and (byte := control.recv(1)):
            if byte == protocol.READY:
                control.settimeout(None)
                return
            said += byte
    except TimeoutError:
        said = b"the launcher did not start within %d seconds" % _START_SECONDS
    except OSError:
        pass  # It died, and what it said so far is the reason.
    control.close()
    lines = said.decode(errors="replace").strip().splitlines()
    raise SandboxError(lines[-1] if lines else "the launcher died while it started")


def finish(pid: int, control: _socket.socket, seconds: float = 3) -> None:
    """Asks an interpreter to clean up and exit, kills it if it will not, and reaps it."""
    try:
        if control.fileno() >= 0:
            control.shutdown(_socket.SHUT_WR)
            control.settimeout(seconds)
            control.recv(1)
    except OSError:
        pass  # It has ended or hangs; either way it is reaped below.
    control.close()
    try:
        if os.waitpid(pid, os.WNOHANG)[0] == 0:
            os.kill(pid, _signal.SIGKILL)
            os.waitpid(pid, 0)
    except (ChildProcessError, ProcessLookupError):
        pass  # the application reaps children itself
