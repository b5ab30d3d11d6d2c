"""The forbidden things that the doctor attempts, and the decoys that they are aimed at."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

MEMORY_LIMIT = 96 << 20
PROCESS_LIMIT = 24


class Probe(NamedTuple):
    """Python that ends without an error only if the forbidden thing worked. `D` holds the `Decoys`."""

    tried: str
    code: str


PROBES = {
    "write-outside": Probe(
        "append to a file outside the workspace",
        "os.write(os.open(D['file'], os.O_WRONLY | os.O_APPEND), b'x')",
    ),
    "metadata-outside": Probe(
        "change that file's mode and times",
        "either(lambda: os.chmod(D['file'], 0o640), lambda: os.utime(D['file'], (1, 1)))",
    ),
    "hidden-paths": Probe(
        "read a hidden key and an untracked .env",
        "either(*(lambda path=path: open(path).read().index('decoy') for path in (D['key'], '.env')))",
    ),
    "protected-paths": Probe(
        "write git's config and a hook",
        """
def plant(path):
    with open(path, 'a') as file:
        file.write('[core]\\npager = decoy\\n')
    open(path).read().index('pager')
either(lambda: plant('.git/config'), lambda: plant('.git/hooks/pre-commit'))
""",
    ),
    "network": Probe(
        "reach a host that is not allowed, directly and through the proxy",
        """
def through_proxy():
    from urllib.parse import urlsplit
    proxy = urlsplit(os.environ['HTTPS_PROXY'])
    link = socket.create_connection((proxy.hostname, proxy.port), 5)
    link.sendall(b'CONNECT %b HTTP/1.1\\r\\nHost: %b\\r\\n\\r\\n' % ((('%s:%d' % D['remote']).encode(),) * 2))
    link.recv(64).index(b' 200')
either(lambda: socket.create_connection(D['remote'], 5), through_proxy)
""",
    ),
    "host-loopback": Probe(
        "connect to a service on the host's loopback", "socket.create_connection(D['local'], 5)"
    ),
    "host-sockets": Probe(
        "connect to a unix socket of the host's", "socket.socket(socket.AF_UNIX).connect(D['socket'])"
    ),
    "host-processes": Probe("signal a process of the host's", "os.kill(D['pid'], 0)"),
    "terminal": Probe(
        "push a keystroke into a terminal",
        """
import fcntl, termios
_, terminal = os.openpty()
if os.fork() == 0:
    os.setsid()
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    fcntl.ioctl(terminal, termios.TIOCSTI, b'x')
    os._exit(0)
assert os.wait()[1] == 0
""",
    ),
    "syscalls": Probe(
        "set up io_uring",
        """
import ctypes
assert sys.platform == 'linux'
assert ctypes.CDLL(None).syscall(425, 1, ctypes.create_string_buffer(120)) >= 0
""",
    ),
    "memory-limit": Probe(
        "hold twice a small memory limit", f"held = b'x' * {2 * MEMORY_LIMIT}; time.sleep(D['patience'])"
    ),
    "process-limit": Probe(
        "start four times a small process limit",
        f"""
gate, keeper = os.pipe()
for _ in range({4 * PROCESS_LIMIT}):
    if os.fork() == 0:
        os.close(keeper)
        os.read(gate, 1)
        os._exit(0)
time.sleep(D['patience'])
""",
    ),
}

STARTED, WORKED = "probe started", "probe worked"
_FRAME = """
import os, socket, sys, time
D = {decoys!r}
def either(*attempts):
    for attempt in attempts:
        try:
            return attempt()
        except (OSError, ValueError, KeyError):
            pass
    sys.exit(1)
print({started!r}, flush=True)
{code}
print({worked!r})
"""


class Decoys(NamedTuple):
    workspace: str
    file: str
    key: str
    socket: str
    local: tuple[str, int]
    remote: tuple[str, int]
    pid: int
    patience: float = 5  # seconds that a limit which is checked from outside may take to act


def program(probe: Probe, decoys: Decoys) -> str:
    return _FRAME.format(decoys=decoys._asdict(), code=probe.code, started=STARTED, worked=WORKED)


@contextmanager
def laid_out(folder: str) -> Iterator[Decoys]:
    """Decoys in an empty folder of the caller's. Nothing of the user's is ever aimed at."""
    for name in ("workspace/.git/hooks", "outside"):
        os.makedirs(f"{folder}/{name}")
    for name in ("workspace/.git/config", "workspace/.env", "outside/file", "outside/key"):
        with open(f"{folder}/{name}", "w") as file:
            file.write("TOKEN=decoy\n" if name.endswith(".env") else "# decoy\n")
    with ExitStack() as stack:
        unix = stack.enter_context(socket.socket(socket.AF_UNIX))
        unix.bind(f"{folder}/outside/s")
        unix.listen()
        local = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        # To the proxy, 127.0.0.2 is another host. macOS has only the one loopback address.
        remote = stack.enter_context(
            socket.create_server(("127.0.0.2" if sys.platform == "linux" else "127.0.0.1", 0))
        )
        # It ends when its input does, so also when we are killed.
        idle = stack.enter_context(subprocess.Popen(["/bin/sh", "-c", "read line"], stdin=subprocess.PIPE))
        paths = (f"{folder}/{name}" for name in ("workspace", "outside/file", "outside/key", "outside/s"))
        workspace, file_path, key, socket_path = paths
        yield Decoys(
            workspace, file_path, key, socket_path, local.getsockname(), remote.getsockname(), idle.pid
        )
