"""The audit record: each event that matters, with its time, in our home and free of our secrets."""

import os
from collections.abc import Callable, Iterable, Iterator

from agent import events as e
from agent.event_json import RECORDED, is_in, to_json
from agent.items import Json, clip
from agent.threads import jsonl

_OUTPUT_CHARACTERS = 2000


def audit_path(home: str, thread_id: str) -> str:
    return os.path.join(home, "audit", f"{thread_id}.jsonl")


def read_audit(home: str, thread_id: str) -> Iterator[Json]:
    path = audit_path(home, thread_id)
    return (record for record in (jsonl.read(path) if os.path.exists(path) else ()) if "type" in record)


def not_rewound(records: Iterable[Json]) -> list[Json]:
    """Less the turns that a rewind dropped."""
    kept: list[Json] = []
    for record in records:
        kept.append(record)
        dropped = record["dropped"] if record["type"] == "thread.rewound" else 0
        while dropped and kept:
            dropped -= kept.pop()["type"] in ("turn.started", "message.taken")
    return kept


class Audit:
    def __init__(self, home: str | None, thread_id: str, redact: Callable[[str], str]) -> None:
        self._file = jsonl.JsonLines(audit_path(home, thread_id) if home else None, {"thread_id": thread_id})
        self._redact = redact
        self._begun = False

    def record(self, event: e.Event) -> None:
        """Never raises: what cannot be written is kept, and `save` says so before anything else runs."""
        if not is_in(event, RECORDED):
            return
        record = to_json(event)
        item = record.get("event", record).get("item", {})
        if output := item.get("aggregated_output"):
            item["aggregated_output"] = clip(self._redact(output), _OUTPUT_CHARACTERS)
        self._file.add(self._redact(jsonl.encode(record)))
        if not isinstance(event, e.ThreadStarted | e.PermissionsSet):
            self._begun = True
        try:
            self.save()
        except jsonl.StorageError:
            pass

    def save(self) -> None:
        if self._begun:
            self._file.flush()

    def close(self) -> None:
        self._file.close()
