"""Starts the mounter. It depends on no policy, so it can boot while the agent is still importing."""

import sys
from _socket import socket

from sandbox.ipc import interpreter
from sandbox.kernel.abi import abi_cap
from sandbox.values import SandboxError

_spare: list[tuple[int, socket]] = []  # `pop` is atomic, so no two sandboxes get the same one


def prestart() -> None:
    """Sets up namespaces for the next sandbox. Unused, they end when we do."""
    if sys.platform == "linux" and not _spare:
        try:
            _spare.append(start_mounter())
        except SandboxError:
            pass  # the start that is needed reports it


def start_mounter() -> tuple[int, socket]:
    try:
        return _spare.pop()
    except IndexError:
        return interpreter.start("sandbox.backends.linux.mounter", abi_cap())
