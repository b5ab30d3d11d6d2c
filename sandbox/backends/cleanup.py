"""A process that removes what a sandbox made on the host once that sandbox is gone, even by SIGKILL."""

from __future__ import annotations

import os

from sandbox.common import folders
from sandbox.ipc import protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket


def main(control: _socket.socket, plan: tuple[str, list[str], dict[str, str]]) -> None:
    """Makes a folder. When nobody holds the socket's other end any more, removes it and runs any command."""
    folder, command, environment = plan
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
        folders.remove(folder)
    finally:
        if command:
            os.set_inheritable(control.fileno(), True)  # The agent kills us once this closes.
            os.execve(command[0], command, environment)
