"""A thread's history: what each request carries, mirrored in an append-only log."""

import os
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from agent.config.checkouts import original
from agent.items import Json, is_call, is_output, output_for
from agent.threads import jsonl
from policies import PolicyError
from policies.paths import entries

# Why an item is in the history: "model", "output", "user", "note", "summary", or a topic of the briefing.
Entry = tuple[str, Json]

INTERRUPTED = "This call was interrupted. It may have run in part, or not at all."


class ThreadInUse(PolicyError):
    """Another process has the thread open."""


class ThreadInfo(NamedTuple):
    id: str
    workspace: str
    updated: float
    title: str
    review: bool = False  # made by `agent review`

    def belongs_to(self, workspace: str) -> bool:
        """A thread in a worktree also belongs to the workspace that it was started from."""
        return workspace in (self.workspace, original(self.workspace))


def log_path(home: str, thread_id: str) -> str:
    return os.path.join(home, "threads", f"{thread_id}.jsonl")


def list_threads(home: str, workspace: str | None = None) -> list[ThreadInfo]:
    """Newest first."""
    return [info for info in _newest_first(home) if workspace is None or info.belongs_to(workspace)]


def find_thread(home: str, workspace: str, name: str) -> ThreadInfo:
    """By its id or the start of it. "last" is the workspace's newest, and a review only if all are."""
    if name == "last":
        review = None
        for info in (info for info in _newest_first(home) if info.belongs_to(workspace)):
            if not info.review:
                return info
            review = review or info
        if review:
            return review
        raise PolicyError(f"No thread was started in {workspace}. `agent threads --all` lists every one.")
    found = list(_newest_first(home, name.lower()))
    if len(found) != 1:
        count = "More than one thread" if found else "No thread"
        raise PolicyError(f"{count} has an id that starts with {name!r}. `agent threads --all` lists them.")
    return found[0]


def _newest_first(home: str, prefix: str = "") -> Iterator[ThreadInfo]:
    named = entries(os.path.join(home, "threads"))
    files = [e for e in named if e.name.startswith(prefix) and e.name.endswith(".jsonl") and e.is_file()]
    for updated, path in sorted(((file.stat().st_mtime, file.path) for file in files), reverse=True):
        thread_id = os.path.basename(path).removesuffix(".jsonl")
        try:
            if header := next(jsonl.read(path), None):
                yield ThreadInfo(thread_id, header["workspace"], updated, header["title"], "review" in header)
        except (PolicyError, OSError, KeyError) as error:  # one unreadable thread must not hide the others
            yield ThreadInfo(thread_id, "", updated, f"Unreadable: {error}")


def _new_id() -> str:
    digits = os.urandom(16).hex()  # a version 4 UUID; the uuid module costs 5 ms to import
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"


class Thread:
    """Items are only ever appended. `restart` alone begins a new history."""

    def __init__(self, home: str, workspace: str, resume: str | None = None, *, stored: bool = True) -> None:
        self.id = resume or _new_id()
        self.instructions = ""
        self.tools: list[Json] = []
        self.items: list[Json] = []
        self.kinds: list[str] = []
        self.latest: dict[str, Json] = {}  # the last item of each kind
        self.state: dict[str, Any] = {}  # settings, grants, plan and usage, for a resume
        self._open_calls: list[Json] = []
        header = {"workspace": workspace, "created": time.time(), "title": ""}
        path = log_path(home, self.id)
        self._file = jsonl.JsonLines(path, header)
        if resume:
            self._load(path)
        if not stored:
            self._file.close()

    def append(self, kind: str, *items: Json) -> None:
        """One record, so that a kill keeps all of a response or none of it."""
        if kind == "user":
            self.begin(items[0]["content"][0]["text"])
        self._record({"type": "items", "kind": kind, "items": items})

    def entries(self) -> list[Entry]:
        return list(zip(self.kinds, self.items, strict=True))

    def begin(self, title: str) -> None:
        """The first thing that the user says or runs names the thread, and from then on it is stored."""
        header = self._file.header
        header["title"] = header["title"] or " ".join(title[:400].split())[:100] or "(no text)"

    def mark_as_review(self) -> None:
        """Before it is first saved."""
        self._file.header["review"] = True

    def restart(self, instructions: str, tools: list[Json], kept: Iterable[Entry]) -> None:
        record = {"type": "restart", "instructions": instructions, "tools": tools, "entries": list(kept)}
        self._record(record)

    def remember(self, **state: Any) -> None:
        if changed := {key: value for key, value in state.items() if self.state.get(key) != value}:
            self.mark(**changed)

    def mark(self, **state: Any) -> None:
        """As `remember`, also for a value that is the same, where its place in the log matters."""
        self._record({"type": "state", "state": state})

    def extend(self, records: Iterable[dict[str, Any]]) -> None:
        """With records from another log."""
        for record in records:
            self._record(record)

    def close_open_calls(self) -> None:
        if self._open_calls:
            self.append("output", *(output_for(call, INTERRUPTED) for call in self._open_calls))

    def save(self) -> None:
        if self._file.header["title"]:
            self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _record(self, record: dict[str, Any]) -> None:
        self._apply(record)
        self._file.add(jsonl.encode(record))

    def _apply(self, record: dict[str, Any]) -> None:
        if record["type"] == "state":
            self.state.update(record["state"])
        elif record["type"] == "items":
            for item in record["items"]:
                self._add(record["kind"], item)
        else:
            self.instructions, self.tools = record["instructions"], record["tools"]
            self.items, self.kinds, self.latest, self._open_calls = [], [], {}, []
            for kind, item in record["entries"]:
                self._add(kind, item)

    def _add(self, kind: str, item: Json) -> None:
        self.items.append(item)
        self.kinds.append(kind)
        self.latest[kind] = item
        if is_call(item):
            self._open_calls.append(item)
        elif is_output(item) and self._open_calls:
            del self._open_calls[0]  # outputs are appended in the order of their calls

    def _load(self, path: str) -> None:
        try:
            records = jsonl.read(path)
            self._file.header = next(records)  # its version is checked before anything is written
            records.close()
            self._file.open()
            for record in jsonl.read(path):
                if "type" in record:
                    self._apply(record)
        except BlockingIOError:
            raise ThreadInUse(f"Thread {self.id} is open in another process. Close it there first.") from None
        except (OSError, KeyError, TypeError, ValueError, PolicyError) as error:
            self.close()
            raise PolicyError(f"Cannot resume thread {self.id}: {error}") from None
        self.close_open_calls()
