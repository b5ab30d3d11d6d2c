"""The runs of `agent sandbox` in one workspace. Each is a turn of one history, whose notes are its record.

Writing JSON would slow every start, so the notes become audit records only when they are read.
"""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from sandbox import CredentialUse, Denial, GitRequest, History

if TYPE_CHECKING:
    from agent.events import Event

RUNS = "sandbox"  # the history's name


def note(history: History, kind: str, *fields: object) -> None:
    """Up to three fields. A record that cannot be written does not stop the command."""
    try:
        history.store.note(history.turn, (kind, str(time.time()), *map(str, fields)))
    except OSError:
        pass  # The command's own output and exit code still reach the user.


def read_run(history: History) -> Iterator[dict[str, Any]]:
    """The latest run, as `read_audit` gives a thread."""
    from agent import events as e
    from agent.event_json import timestamp, to_json
    from sandbox.journal import summary
    from sandbox.journal.store import TURN

    parts = history.store.parts()
    run = next((part for part in reversed(parts) if part.role == TURN), None)
    item = e.CommandExecution("run", "", "")
    event: Event
    for kind, when, *fields in run.notes if run else ():
        if kind == "policy":
            event = e.PermissionsSet(fields[0], fields[1], fields[2], ())
        elif kind == "command":
            event = e.ItemStarted(item := item._replace(command=fields[0], cwd=fields[1]))
        elif kind == "denied":
            event = e.SandboxDenied(Denial(*fields))  # type: ignore[arg-type]
        elif kind == "host":
            event = e.HostReached(fields[0], int(fields[1]))
        elif kind == "credential":
            host, port, method, path = fields[1].split(" ")
            event = CredentialUse(fields[0], host, int(port), method, path)
        elif kind == "git":
            event = GitRequest(fields[0], fields[1], tuple(fields[2].splitlines()))  # type: ignore[arg-type]
        elif kind == "exit":
            ended = item._replace(exit_code=int(fields[0]), duration_ms=int(fields[1]))
            event = e.ItemCompleted(ended._replace(status="failed" if ended.exit_code else "completed"))
        else:
            continue
        yield to_json(event) | {"time": timestamp(float(when))}
    for part in (part for part in parts if run and part.turn == run.number):
        paths, unseen, _ = summary.describe(history.store, part.number, {})
        if paths or unseen:
            event = e.FilesChanged(paths, part.role, unseen)  # type: ignore[arg-type]
            yield to_json(event) | {"time": timestamp(part.time)}
