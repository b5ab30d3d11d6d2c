"""What a launcher and its broker are told before they confine themselves. It is marshalled."""

from collections.abc import Sequence
from typing import Any, TypedDict

from sandbox.journal.records import RecorderSettings

Rule = tuple[str, int]  # a path, and its Landlock rights


class Host(TypedDict):
    """For `landlock`, where no namespace stands between commands and the host."""

    devices: tuple[str, ...]
    shared_memory: str  # the folder that stands for /dev/shm
    udp: bool  # whether the user shares the loopback's UDP with commands


class Confinement(TypedDict):
    abi: int  # Landlock's; 0 without it
    files: bool  # whether the broker makes the changes to files, or only connects sockets
    makes_sockets: bool  # whether it makes every socket, or borrows those that it needs
    permissions: dict[str, Any]  # the fields of `Permissions` that are about files
    private: Sequence[str]  # the sandbox's own folders; the first is $TMPDIR
    direct: Sequence[str]  # those of them that commands write themselves
    host: Host | None
    locked: dict[str, str]  # git's index locks, each with a work tree that commands cannot write as a whole
    journal: RecorderSettings
    broker_handles: tuple[int, ...]  # what its Landlock layer denies unless allowed: files, network, scopes
    broker_rights: list[Rule]
    store_rights: int  # the broker's, on the journal's store
    command_handles: tuple[int, ...]
    command_rights: list[Rule]
    base_filter: bytes  # seccomp, for both
    filter: bytes  # seccomp, for commands: sends their calls to the broker
