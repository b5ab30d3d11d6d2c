"""A process that removes what a sandbox made on the host once that sandbox is gone, even by SIGKILL."""

from __future__ import annotations

import os

from sandbox.common import folders
from sandbox.ipc import protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket


def main(control: _socket.socket, plan: tuple[list[str], list[str], dict[str, str]]) -> None:
    """Makes folders. When nobody holds the socket's other end any more, removes them and runs any command."""
    made, command, environment = plan
    for folder in made:
        os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
        os.mkdir(folder, 0o700)
    try:
        protocol.send(control, protocol.READY)
        control.recv(1)
    except OSError:
        pass  # The agent is gone already.
    null = os.open(os.devnull, os.O_RDWR)
    for number in range(3):
        os.dup2(null, number)
    try:
        for folder in made:
            folders.remove(folder)
    finally:
        if command:
            os.set_inheritable(control.fileno(), True)  # The agent kills us once this closes.
            os.execve(command[0], command, environment)
