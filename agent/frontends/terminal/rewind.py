"""`/rewind`: asks how far back to go, and whether the files go back too."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from agent.events import Notice
from agent.frontends.terminal.channel import Channel, Dialog, Draft, Facts, Option
from agent.threads.branches import choose
from sandbox import UndoResult

if TYPE_CHECKING:
    from agent.session import Session

_UNCHANGED = "Nothing was changed."


def rewind(channel: Channel, session: "Session", number: str, undo: Callable[[], UndoResult]) -> str:
    if not (found := session.changes.messages()):
        return "There is no message to go back to."
    if not number:
        options = [Option("", f"{m.number:>3}  {_short(m.text)}", str(m.number)) for m in reversed(found)]
        if not (number := channel.ask(Dialog(Facts("Go back to before", ()), options, True)).value or ""):
            return _UNCHANGED
    message = choose(found, number)
    options = [Option("1", "The conversation and the files", "files")] if message.turn is not None else []
    options.append(Option("2", "Only the conversation", "conversation"))
    if not (
        answer := channel.ask(Dialog(Facts("Go back to before", [("", _short(message.text))]), options)).value
    ):
        return _UNCHANGED
    while answer == "files" and session.changes.changed_since(message):
        if (result := undo()).dry_run:
            return "The rest was not undone, and the conversation is as it was."
        channel.post(Notice(result.summary, "info"))
    session.changes.rewind(message)
    channel.post(Draft(message.text))
    return f"Back to before message {message.number}, which you can edit and send again."


def _short(text: str) -> str:
    return " ".join(text[:400].split())[:200]
