"""Every request that the agent can make of a launcher or of the mounter.

Each is a tuple of built-in types, so that it can be marshalled, and starts with its name. mypy holds both the
senders and the `match` in each server to these types.
"""

from typing import Literal, TypedDict

# A path, its new content (None removes it), what it must hold now, and a file whose mode it takes.
FileChange = tuple[str, bytes | None, bytes | None, str | None]

LauncherRequest = (
    # tag, argv, environment, working directory, stdio (see `protocol.NULL`), terminal size
    tuple[Literal["spawn"], int, list[str], dict[str, str], str, tuple[int, int, int], tuple[int, int]]
    | tuple[Literal["signal"], int, int]  # tag, signal
    | tuple[Literal["stop_all"]]
    | tuple[Literal["busy"]]
    | tuple[Literal["drain"]]
    | tuple[Literal["open"], str]
    | tuple[Literal["create"], str]
    | tuple[Literal["list"], str]
    | tuple[Literal["write"], list[FileChange], bool, int]  # changes, whether to follow no link, tag
    | tuple[Literal["socket"], int]  # address family
)

MountKind = Literal[
    "read",  # the host's, read-only
    "write",  # the host's
    "device",  # the host's device node
    "hide",  # covered with something that nobody can open
    "stand-in",  # covered with a copy that has its secrets masked
    "cache",  # the host's, under an overlay that takes the writes
    "unlisted",  # an empty folder that cannot be listed: the way to a revealed path in a hidden folder
    "parent",  # an empty folder that holds only the mounts beneath it
    "private",  # a temp folder
    "home",  # the private home
    "dev",
    "proc",
]
Mount = tuple[str, MountKind, MountKind, str]  # path, kind, the kind that encloses it, source
Inode = tuple[int, int]  # with its device first
Guard = tuple[str, Literal["read", "hide"], Inode]  # a path to cover again, and what the host has there
StandIns = tuple[tuple[str, bytes], ...]


class RootFileSystem(TypedDict):
    mounts: list[Mount]  # each folder before what it holds
    pins: dict[str, list[str]]  # see `mount_layout.pins`
    stand_ins: StandIns
    temp_size: int


class Container(TypedDict):
    """What a container's first process holds the engine to."""

    mounts: dict[str, tuple[Inode, bool]]  # what each must show, and whether it may be writable
    temp: str
    abi_cap: int | None


MounterRequest = (
    tuple[Literal["abi"]]
    | tuple[Literal["discard"], str]
    | tuple[Literal["overlay"], str, str, str]  # lower, upper and work folders
    # the launcher's number, its file system, the process limit, and its `Confinement`, which is passed on
    | tuple[Literal["launch"], int, RootFileSystem, int | None, object]
    | tuple[Literal["repair"], int, list[Guard], list[str], StandIns]  # the list holds new pins
    | tuple[Literal["release"], int]
)
