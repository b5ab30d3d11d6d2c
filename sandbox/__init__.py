"""Enforces a `Permissions` value on real processes. Knows nothing of models."""

from typing import TYPE_CHECKING, Any

from sandbox.values import (
    DEVNULL,
    PIPE,
    STDOUT,
    Command,
    Connection,
    CredentialUse,
    Denial,
    FileWrite,
    GitRequest,
    ProcessInfo,
    ProtectedChange,
    Result,
    SandboxError,
)

if TYPE_CHECKING:
    from sandbox.async_box import AsyncSandbox
    from sandbox.backends.linux.prestart import prestart
    from sandbox.box import Sandbox
    from sandbox.journal.history import History
    from sandbox.journal.results import Conflict, UndoError, UndoResult
    from sandbox.process import Process

__all__ = [
    "DEVNULL",
    "PIPE",
    "STDOUT",
    "AsyncSandbox",
    "Command",
    "Conflict",
    "Connection",
    "CredentialUse",
    "Denial",
    "FileWrite",
    "GitRequest",
    "History",
    "Process",
    "ProcessInfo",
    "ProtectedChange",
    "Result",
    "Sandbox",
    "SandboxError",
    "UndoError",
    "UndoResult",
    "prestart",
]

# Loaded on first use, so that `prestart` can run before the rest is imported.
_LAZY = {
    "Sandbox": "sandbox.box",
    "AsyncSandbox": "sandbox.async_box",
    "Process": "sandbox.process",
    "prestart": "sandbox.backends.linux.prestart",
}
_LAZY |= {"History": "sandbox.journal.history"}
_LAZY |= dict.fromkeys(("Conflict", "UndoError", "UndoResult"), "sandbox.journal.results")


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'sandbox' has no attribute {name!r}")
    return getattr(__import__(_LAZY[name], fromlist=[name]), name)
