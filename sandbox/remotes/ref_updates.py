"""Reads what a push asks of the server (gitprotocol-pack), and finds out whether it is forced.

The reader takes less than any server does, so that no server can read other updates from the same bytes.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Literal, NamedTuple

from policies import PolicyError, remotes
from sandbox.git.objects import Store

FLUSH = b"0000"
MAX_LINES = 1000  # updates, shallow commits and options in one push
MAX_HEAD = 1 << 20  # bytes in those lines
MAX_COMMITS = 10_000  # searched for the old value of a ref; beyond them its update counts as forced
_MAX_PACKET = 65520
_ID = "(?:[0-9a-f]{40}|[0-9a-f]{64})"
_UPDATE = re.compile(rf"({_ID}) ({_ID}) (refs/.{{1,1000}})")
_SHALLOW = re.compile(rf"shallow {_ID}")

Read = Callable[[int], bytes]  # exactly that many bytes
Effect = Literal["update", "force", "force unknown", "delete"]  # unknown: the old value is not stored here


class Update(NamedTuple):
    old: str  # the server refuses the update unless the ref holds this; zeros: unless it does not exist
    new: str
    ref: str


class Push(NamedTuple):
    updates: tuple[Update, ...]
    capabilities: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    head: bytes = b""  # all that was read. Only the pack follows.


def packet(data: bytes) -> bytes:
    return b"%04x%b" % (len(data) + 4, data)


def packets(read: Read) -> Iterator[bytes]:
    """Up to the next flush."""
    while (length := read(4)) != FLUSH:
        if not re.fullmatch(b"[0-9a-f]{4}", length) or not 4 < int(length, 16) <= _MAX_PACKET:
            raise PolicyError("This is not git's protocol.")
        yield read(int(length, 16) - 4)


def parse_update(line: str) -> Update:
    match = _UPDATE.fullmatch(line)
    if not match or len(match[1]) != len(match[2]) or not remotes.is_ref(match[3]):
        raise PolicyError(f"The sandbox carries plain, unsigned pushes only, and not {line[:100]!r}.")
    return Update(*match.groups())


def read_push(read: Read) -> Push:
    head, numbers = bytearray(), count(1)

    def lines() -> Iterator[str]:
        for data in packets(read):
            head.extend(packet(data))
            if next(numbers) > MAX_LINES or len(head) > MAX_HEAD:
                raise PolicyError(f"A push takes at most {MAX_LINES} refs here. Push them in parts.")
            yield data.removesuffix(b"\n").decode(errors="surrogateescape")
        head.extend(FLUSH)

    updates: list[Update] = []
    offered = ""
    for line in lines():
        if not updates and _SHALLOW.fullmatch(line):
            continue
        if not updates:
            line, _, offered = line.partition("\0")
        updates.append(parse_update(line))
    if not (offered.isascii() and offered.isprintable()):
        raise PolicyError("This is not git's protocol.")
    options = tuple(lines()) if "push-options" in offered else ()
    return Push(tuple(updates), tuple(offered.split()), options, bytes(head))


def effects(updates: Sequence[Update], objects: str) -> list[Effect]:
    """An update is forced unless a chain of commits, each checked against its id, leads from new to old.

    So neither a command's words nor what it does to the repository (grafts, replacements, forged objects)
    can make a forced push pass for a plain one.
    """
    if not updates:
        return []
    with Store(objects, len(updates[0].new) // 2) as store:
        return [_effect(update, store) for update in updates]


def _effect(update: Update, store: Store) -> Effect:
    old, new = bytes.fromhex(update.old), bytes.fromhex(update.new)
    if not any(new):
        return "delete"
    if not any(old):
        return "update"
    forced: Effect = "force" if store.has(old) else "force unknown"
    if update.ref.startswith("refs/tags/"):
        return forced  # as git has it: a tag that exists is not meant to move
    queue, seen = deque([new]), {new}
    while queue and old not in seen and len(seen) <= MAX_COMMITS:
        tree, parents = store.links(queue.popleft())
        unseen = [parent for parent in parents if tree and parent not in seen]
        seen.update(unseen)
        queue += unseen
    return "update" if old in seen else forced


def rejection(push: Push, reason: str) -> bytes:
    """The report of a server that refuses every update, which git shows beside each."""
    why = " ".join(reason.split())[:1000]
    lines = ["unpack ok\n", *(f"ng {update.ref} {why}\n" for update in push.updates)]
    report = [*(packet(line.encode(errors="replace")) for line in lines), FLUSH]
    if "side-band-64k" in push.capabilities:
        report = [*(packet(b"\1" + part) for part in report), FLUSH]
    return b"".join(report)
