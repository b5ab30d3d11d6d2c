"""What a broker and the agent say to each other: marshalled tuples, each of which starts with its name.

Both ends are trusted. Commands hold neither socket. A `tag` is the number of one command.
"""

from collections.abc import Callable
from typing import Literal

from sandbox.ipc.requests import StandIns
from sandbox.protection.roles import Role
from sandbox.values import DenialKind

# A file's content or a link's target, and its st_mode. Of a folder that arrives at a `.git`, the first is
# empty; of the `.git` in a work tree that moves as a whole, it is that work tree's old path.
Version = tuple[bytes, int]
Change = tuple[Role, str, Version | None, Version | None]  # the path, and what it holds before and after
Report = Callable[[DenialKind, str, str, str], None]  # the target, the rule, and what to grant

ToBroker = (
    tuple[Literal["protect"], list[str], list[str]]  # more protected paths, and the links on the way to them
    | tuple[Literal["tighten"], list[str], list[str], StandIns]  # newly hidden paths, newly read-only ones
    | tuple[Literal["routes"], list[int], list[str]]  # the ports and unix sockets that lead to the gateway
    | tuple[Literal["flush"], int]  # a number, for the reply
    | tuple[Literal["verdict"], int, bool]  # tag, whether its change may land
    | tuple[Literal["rolled_back"], int]  # tag
    | tuple[Literal["settle"], int]  # the tag of a command that has ended
)
# Each is sent with the notes of the changes that were made since the last.
ToAgent = (
    tuple[Literal["notes"]]
    | tuple[Literal["flushed"], int]
    | tuple[Literal["settled"], int]  # all that this command wrote has landed or was refused
    | tuple[Literal["denied"], int, DenialKind, str, str, str]  # tag, kind, target, rule, what to grant
    | tuple[Literal["judge"], int, Change, bool]  # tag, change, whether git makes it
    | tuple[Literal["roll_back"], int, int]  # tag, savepoint
    | tuple[Literal["connect"], int, str, int]  # tag, host or path, port; see `handover`
    | tuple[Literal["listening"], int, int]  # tag, port
    | tuple[Literal["failed"], str]
    | tuple[Literal["ended"]]
)
