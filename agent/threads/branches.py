"""Fork and rewind. Both only add to logs: what a rewind drops stays in the file, and in the audit record."""

import os
from collections.abc import Iterable
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from agent import events as e
from agent.config.checkouts import Checkout
from agent.event_json import to_json
from agent.items import Json, note
from agent.threads import jsonl
from agent.threads.audit import audit_path, read_audit
from agent.threads.log import Thread, ThreadInfo, log_path
from policies import PolicyError

FILES_KEPT = "The user removed later messages from this thread. Files may have changed, so read them again."


class Message(NamedTuple):
    """One of the user's, to go back to."""

    number: int  # from 1
    text: str
    record: int  # how many records of the log come before it
    turn: int | None  # undo's first turn since. None if it came in mid-turn, or before a fork


def messages(home: str, thread_id: str) -> list[Message]:
    """Those that no rewind has dropped, oldest first, also from before a compaction."""
    found: list[Message] = []
    answered = False
    for index, record in enumerate(_records(home, thread_id)):
        match record:
            case {"kind": "user", "items": [{"content": [{"text": text}, *_]}]}:
                found.append(Message(len(found) + 1, text, index, None))
                answered = False
            case {"kind": "model"}:
                answered = True
            case {"state": {"turn": turn}} if found and not answered and found[-1].turn is None:
                found[-1] = found[-1]._replace(turn=turn)
            case {"state": {"rewound_to": number}}:
                del found[number - 1 :]
                answered = True
    return found


def choose(found: list[Message], number: int | str) -> Message:
    if chosen := [message for message in found if str(message.number) == str(number)]:
        return chosen[0]
    raise PolicyError(f"There is no message {number}. This thread has {len(found)} of yours, counted from 1.")


def rewind(thread: Thread, home: str, message: Message) -> e.Rewound:
    """To just before the message. Permissions stay as they are now: going back never widens them."""
    dropped = len(messages(home, thread.id)) - message.number + 1
    past = Thread(home, "", stored=False)
    past.extend(islice(_records(home, thread.id), message.record))
    thread.restart(past.instructions, past.tools, zip(past.kinds, past.items, strict=True))
    then = {key: past.state.get(key, []) for key in ("model", "plan", "counted")}
    thread.mark(rewound_to=message.number, **then)
    thread.append("note", note(FILES_KEPT))
    thread.save()
    return e.Rewound(message.text, dropped)


def fork(home: str, parent: ThreadInfo, before: int | None = None, worktree: Checkout | None = None) -> str:
    """A new thread with the same history and settings. Returns its id. The parent may be open."""
    message = None if before is None else choose(messages(home, parent.id), before)
    inside = worktree.inside if worktree else str
    with closing(Thread(home, inside(parent.workspace))) as thread:
        # Undo's turns stay with the parent.
        thread.extend(r for r in _records(home, parent.id) if "turn" not in r.get("state", ()))
        thread.close_open_calls()
        grants = [[kind, inside(target)] for kind, target in thread.state.get("grants", ())]
        thread.remember(usage=[], grants=grants, cwd=inside(thread.state.get("cwd", parent.workspace)))
        thread.begin(f"Fork: {parent.title}")
        with closing(jsonl.JsonLines(audit_path(home, thread.id), {"thread_id": thread.id})) as audit:
            try:
                thread.save()
                audit.add("".join(map(jsonl.encode, read_audit(home, parent.id))))
                if message:
                    rewound = rewind(thread, home, messages(home, thread.id)[message.number - 1])
                    audit.add(jsonl.encode(to_json(rewound)))
                audit.flush()
            except jsonl.StorageError as error:
                raise PolicyError(str(error)) from None
    return thread.id


def _records(home: str, thread_id: str) -> Iterable[Json]:
    path = log_path(home, thread_id)
    return islice(jsonl.read(path), 1, None) if os.path.exists(path) else ()
