"""The plain values and the error that the sandbox hands to its callers."""

from typing import Any, Literal, NamedTuple

from policies.permissions import Grant

DenialKind = Literal["read", "git", "write", "host", "port", "socket", "share", "limit"]


class SandboxError(Exception):
    """The sandbox could not confine, so nothing ran. The message names the cause and the fix."""


class Denial(NamedTuple):
    """Something that the sandbox blocked, the rule that did, and the smallest grant that lifts it."""

    kind: DenialKind
    target: str
    rule: str
    grant: Grant | None = None


class Command(NamedTuple):
    """The command that a connection or a server belongs to. Escape its text: a model may have written it."""

    tag: int  # as `Process.tag`; 0 where no broker runs, and the command is not known
    text: str
    grants: tuple[Grant, ...] = ()  # those that it alone was given


class Connection(NamedTuple):
    """A connection to a host that is not allowed, which waits for a yes."""

    host: str
    port: int
    command: Command


class Result(NamedTuple):
    """What a command did. Output is bytes, or str under `text=True`."""

    args: str | tuple[str, ...]
    returncode: int | None  # None while it runs; -N after signal N
    stdout: Any
    stderr: Any
    denials: tuple[Denial, ...] = ()
    omitted: int = 0  # bytes dropped from the middle of the output, past `max_output`


class FileWrite(NamedTuple):
    path: str
    data: bytes | None  # None deletes
    expect: bytes | None  # what the file must hold now; None: it must not exist
    mode_from: str | None = None  # a new file takes this file's mode


class ProtectedChange(NamedTuple):
    """A change to a protected file, which waits for a yes. Escape its text: a command wrote it."""

    path: str
    reason: str  # why the file is protected
    diff: str  # unified


class CredentialUse(NamedTuple):
    """A request that is about to be sent with a secret in it. Escape the path: a command wrote it."""

    name: str
    host: str
    port: int
    method: str
    path: str  # without its query


class GitRequest(NamedTuple):
    """What git wants done with the user's login or key. Escape its text: a command chose much of it."""

    action: Literal["fetch", "push", "sign"]
    target: str  # the remote's address, or the key
    details: tuple[str, ...] = ()  # each ref that changes and how, or what is signed
    grants: tuple[Grant, ...] = ()  # that cover it
    each_time: bool = False  # it forces, deletes or sends an option, which no grant covers
    command: Command = Command(0, "")

    def summary(self) -> str:
        what = {"fetch": "git fetch from", "push": "git push to", "sign": "git signing with"}[self.action]
        return f"{what} {self.target}" + f": {'; '.join(self.details)}" * bool(self.details)


class ProcessInfo(NamedTuple):
    pid: int  # as the host sees it
    command: str
    memory: int  # resident bytes
    cpu_seconds: float
    started: float  # seconds since the epoch


# The same numbers as in `subprocess`, so either module's names work.
PIPE, STDOUT, DEVNULL = -1, -2, -3
