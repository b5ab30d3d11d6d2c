"""The commands that read or undo what a thread did."""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer import Argument, Option

from agent import exits
from agent.cli import complain
from agent.cli.flags import PLACE, Shared
from agent.cli.options import Json, shared
from agent.event_json import plain, timestamp
from agent.frontends.lines import line
from agent.text import exact, one_line, printable
from agent.threads.audit import read_audit
from agent.threads.log import find_thread, list_threads
from agent.threads.runs import RUNS, read_run
from policies.paths import agent_home
from sandbox import Conflict, History, UndoError, UndoResult
from sandbox.journal.store import Store

Which = Annotated[
    str,
    Argument(metavar="[ID]", help="A thread, or `sandbox`. Default: the latest here.", show_default=False),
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
    heading, records = _record(given, thread)
    if markdown:
        print(f"### {heading}\n\n| Time (UTC) | Event | Detail |\n| --- | --- | --- |")
    for record in records:
        if as_json:
            print(json.dumps(record, separators=(",", ":")))
        elif (shown := line(record)) and markdown:
            print(f"| {record['time'][11:19]} | {shown[0]} | {_code(shown[1])} |")
        elif shown:
            print(f"{record['time']}  {shown[0]:<8} {shown[1]}")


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
    from agent.threads.undo import find, history_of

    try:
        which = find(settings := given.load(), thread)
        history = history_of(settings, *([which] if isinstance(which, str) else [which.id, which.workspace]))
        patch = history.diff(whole, on_notice=complain)
        if as_json:
            print(
                json.dumps({"paths": history.changed_paths(whole), "patch": patch.decode(errors="replace")})
            )
        elif sys.stdout.isatty():
            print(exact(patch.decode(errors="replace")), end="")
        else:
            sys.stdout.buffer.write(patch)
    except UndoError as error:
        raise _failed(str(error)) from None


@shared(PLACE)
def undo(
    given: Shared,
    thread: Which = "last",
    redo: Annotated[bool, Option("--redo", help="Undo the last undo.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would be done.")] = False,
    yes: Annotated[bool, Option("-y", "--yes", help="Do not show the list and ask first.")] = False,
    overwrite: Annotated[
        bool | None, Option("--overwrite/--keep-mine", help="For files that you have changed since.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Put back what the last turn changed. Run it again for the turn before."""
    from agent.threads.undo import find, revert_stored

    def confirm(preview: UndoResult) -> bool:
        if yes or (not sys.stdin.isatty() and not preview.scanned):
            return True
        if not sys.stdin.isatty():
            raise _failed(f"{printable(preview.summary)}\nNothing was undone. Pass --yes to go ahead.")
        return typer.confirm(f"{printable(preview.summary)}\nGo ahead?", default=True, err=True)

    def resolve(conflicts: dict[str, str]) -> bool:
        if overwrite is None and not sys.stdin.isatty():
            raise Conflict(conflicts)
        lines = "".join(f"{one_line(path)}: {why}\n" for path, why in conflicts.items())
        return typer.confirm(f"{lines}Overwrite them?", err=True) if overwrite is None else overwrite

    def revert(history: History) -> UndoResult:
        return (history.redo if redo else history.undo)(resolve, confirm=confirm, dry_run=dry_run)

    try:
        result = revert_stored(find(settings := given.load(), thread, redo=redo), settings, revert, redo=redo)
    except Conflict as conflict:
        raise _failed(f"{conflict} Pass --keep-mine or --overwrite.") from None
    except UndoError as error:
        raise _failed(str(error)) from None
    if result.dry_run and not dry_run:
        raise _failed("Nothing was undone.")
    print(json.dumps(plain(result)) if as_json else printable(result.summary))


def _record(given: Shared, name: str) -> tuple[str, Iterator[dict[str, Any]]]:
    """A heading, and the record of a thread or, if that is newer, of the last `agent sandbox`."""
    home, workspace = agent_home(), given.workspace()
    store = Store(home, workspace, RUNS)
    ran = max((os.path.getmtime(store.segment(number)) for number in store.numbers()[-1:]), default=0)
    newest = list_threads(home, workspace)[:1] if name == "last" else []
    if name == RUNS or (name == "last" and ran > max((info.updated for info in newest), default=0)):
        return "The last run of agent sandbox", read_run(History(given.load().permissions, RUNS))
    info = newest[0] if newest else find_thread(home, workspace, name)
    return f"Thread {info.id}", read_audit(home, info.id)


def _failed(message: str) -> typer.Exit:
    complain(message)
    return typer.Exit(exits.FAILED)
