"""The commands that read or undo what a thread did."""

import json
import re
import sys
import time
from typing import Annotated

import typer
from typer import Argument, Option

from agent import exits
from agent.cli import complain
from agent.cli.flags import PLACE, Shared
from agent.cli.options import Json, shared
from agent.frontends.lines import line
from agent.text import exact, printable
from agent.threads.audit import read_audit
from agent.threads.checkpoints import CheckpointError, Checkpoints, Conflict
from agent.threads.log import ThreadInfo, find_thread, list_threads
from agent.wire import plain, timestamp
from policies.paths import agent_home

Which = Annotated[
    str, Argument(metavar="[ID]", help="A thread. Default: this workspace's last.", show_default=False)
]


@shared(PLACE)
def threads(
    given: Shared,
    every: Annotated[bool, Option("--all", help="Of every workspace.")] = False,
    as_json: Json = False,
) -> None:
    """List this workspace's threads, newest first."""
    found = list_threads(agent_home(), None if every else given.workspace())
    if as_json:
        print(json.dumps([plain(info) | {"updated": timestamp(info.updated)} for info in found]))
        return
    for info in found:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(info.updated))
        print(exact("  ".join([info.id, when, *[info.workspace] * every, info.title])))
    if not found:
        complain("There are no threads" + ("." if every else " in this workspace. --all lists every one."))


@shared(PLACE)
def log(
    given: Shared,
    thread: Which = "last",
    as_json: Json = False,
    markdown: Annotated[bool, Option("--markdown", help="Print a table for a job summary.")] = False,
) -> None:
    """Show a thread's record: commands, decisions, grants, denials, hosts and changed files."""
    info = _find(given, thread)
    if markdown:
        print(f"### Thread {info.id}\n\n| Time (UTC) | Event | Detail |\n| --- | --- | --- |")
    for record in read_audit(agent_home(), info.id):
        if as_json:
            print(json.dumps(record, separators=(",", ":")))
        elif (shown := line(record)) and markdown:
            print(f"| {record['time'][11:19]} | {shown[0]} | {_code(shown[1])} |")
        elif shown:
            print(f"{record['time']}  {shown[0]:<9}{shown[1]}")


def _code(text: str) -> str:
    """A table cell in which nothing is Markdown or HTML."""
    return "<code>" + re.sub(r"[^\w ,./:=-]|_", lambda match: f"&#{ord(match[0])};", text) + "</code>"


@shared(PLACE)
def diff(
    given: Shared,
    thread: Which = "last",
    whole: Annotated[bool, Option("--thread", help="All the thread's turns, not only the last.")] = False,
    as_json: Json = False,
) -> None:
    """Print what the last turn changed, as a patch that `git apply` takes."""
    info = _find(given, thread)
    checkpoints = Checkpoints(
        agent_home(), info.workspace, info.id, given._replace(cwd=info.workspace).load().permissions
    )
    try:
        patch = checkpoints.diff(whole)
        if as_json:
            print(
                json.dumps(
                    {"paths": checkpoints.changed_paths(whole), "patch": patch.decode(errors="replace")}
                )
            )
        elif sys.stdout.isatty():
            print(exact(patch.decode(errors="replace")), end="")
        else:
            sys.stdout.buffer.write(patch)
    except CheckpointError as error:
        raise _failed(str(error)) from None


@shared(PLACE)
def undo(
    given: Shared,
    thread: Which = "last",
    redo: Annotated[bool, Option("--redo", help="Undo the last undo.")] = False,
    overwrite: Annotated[
        bool | None, Option("--overwrite/--keep-mine", help="For files that you have changed since.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Put back what the last turn changed. Run it again for the turn before."""
    from agent.threads.undo import revert_stored

    def resolve(paths: list[str]) -> bool:
        if overwrite is None and not sys.stdin.isatty():
            raise Conflict(paths)
        question = f"You have changed these since: {exact(', '.join(paths))}\nOverwrite your changes?"
        return typer.confirm(question, err=True) if overwrite is None else overwrite

    try:
        result = revert_stored(_find(given, thread), given.load(), resolve, redo=redo)
    except Conflict as conflict:
        raise _failed(f"{conflict} Pass --keep-mine or --overwrite.") from None
    except CheckpointError as error:
        raise _failed(str(error)) from None
    print(json.dumps(plain(result)) if as_json else printable(result.summary))


def _find(given: Shared, name: str) -> ThreadInfo:
    return find_thread(agent_home(), given.workspace(), name)


def _failed(message: str) -> typer.Exit:
    complain(message)
    return typer.Exit(exits.FAILED)
