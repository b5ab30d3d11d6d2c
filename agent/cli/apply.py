"""`agent apply`: shows a worktree's changes, and brings them into the user's checkout."""

import json
import sys
from datetime import datetime
from functools import partial
from typing import Annotated, Any

import typer
from typer import Argument, Option

from agent import exits
from agent.cli import complain
from agent.cli.confine import ask_about_change, open_sandbox
from agent.cli.flags import SANDBOX, Shared
from agent.cli.options import Json, shared
from agent.config import Settings, checkouts
from agent.config.checkouts import Checkout, existing
from agent.event_json import timestamp
from agent.frontends.console import Console
from agent.text import exact, one_line
from agent.threads.log import list_threads
from agent.threads.runs import RUNS
from agent.worktrees.baseline import Changes
from agent.worktrees.merge import ApplyError
from agent.worktrees.worktree import Worktree
from policies import PolicyError
from policies.paths import beneath
from sandbox import History, SandboxError, UndoError

_FLAGS = ("cwd", "profile", "add_dirs", "backend", "container_image", "without")


@shared({key: SANDBOX[key] for key in _FLAGS})
def apply(
    given: Shared,
    name: Annotated[str, Argument(metavar="[ID]", help="Default: this project's only one.")] = "",
    listing: Annotated[bool, Option("--list", help="List this project's worktrees.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only print the patch.")] = False,
    discard: Annotated[bool, Option("--discard", help="Delete the worktree and its changes.")] = False,
    yes: Annotated[bool, Option("-y", "--yes", help="Do not ask first.")] = False,
    as_json: Json = False,
) -> int:
    """Bring a worktree's changes into your checkout, all or none."""
    settings = given.load("sandbox")
    here = existing(checkouts.original(settings.project))
    if listing:
        rows = _facts(here, settings)
        print(json.dumps(rows) + "\n" if as_json else "".join(map(_row, rows)), end="")
        return exits.DONE
    tree = Worktree.of(_choose(name, here, settings), settings)
    if discard:
        if not (yes or _confirmed(f"Delete {one_line(tree.path)} with all that is in it?", default=False)):
            raise PolicyError("Nothing was deleted. With no terminal, pass --yes.")
        tree.discard()
        return exits.DONE
    changes = tree.changes()
    if as_json:
        shown = {"paths": changes.paths, "left_out": changes.left_out}
        print(json.dumps(shown | {"patch": changes.patch.decode(errors="replace")}))
    elif sys.stdout.isatty():
        print(exact(changes.patch.decode(errors="replace")), end="")
    else:
        sys.stdout.buffer.write(changes.patch)
    sys.stdout.flush()
    for what in changes.left_out:
        complain(f"Left out: {one_line(what)}")
    if dry_run:
        return exits.DONE
    try:
        if changes:
            if not yes and sys.stdin.isatty() and not _confirmed(f"Apply to {one_line(tree.source)}?"):
                raise ApplyError("Nothing was applied.")
            _apply(tree, changes)
    except (ApplyError, UndoError) as error:
        complain(f"{error}\nThe changes are still in {tree.path}")
        return exits.FAILED
    count = len(changes.paths)
    complain(
        f"Applied to {count} file{'s' * (count != 1)}. `agent undo` takes it back." if count else "No change."
    )
    _tidy(tree)
    return exits.DONE


def _apply(tree: Worktree, changes: Changes) -> None:
    """As a run of `agent sandbox`, so that `agent undo` finds it."""
    settings = tree.source_settings
    with History(settings.permissions, RUNS, limit=settings.undo_max_size) as history:
        history.begin_turn(f"agent apply {tree.id}")
        with open_sandbox(settings, partial(ask_about_change, settings, Console()), history) as box:
            tree.apply(changes, box)


def _choose(name: str, here: list[Checkout], settings: Settings) -> Checkout:
    found = [checkout for checkout in existing() if checkout.id.startswith(name.lower())] if name else here
    if len(found) > 1:
        raise PolicyError(
            "Name one of these worktrees:\n" + "".join(map(_row, _facts(found, settings))).rstrip()
        )
    if not found:
        which = f"No worktree's id starts with {name!r}" if name else "This project has no worktree"
        raise PolicyError(f"{which}. One is removed once it holds nothing to apply.")
    return found[0]


def _facts(found: list[Checkout], settings: Settings) -> list[dict[str, Any]]:
    threads = list_threads(settings.home)[::-1]
    rows = []
    for checkout in found:
        try:
            files = len(Worktree.of(checkout, settings).changes().paths)
        except (PolicyError, SandboxError):
            files = None  # `agent apply` says why
        task = next((info.title for info in threads if beneath(info.workspace, checkout.path)), checkout.task)
        made = timestamp(checkout.created)
        rows.append({"id": checkout.id, "path": checkout.path, "created": made, "files": files, "task": task})
    return rows


def _row(facts: dict[str, Any]) -> str:
    when = datetime.fromisoformat(facts["created"]).astimezone().strftime("%Y-%m-%d %H:%M")
    files = "unreadable" if facts["files"] is None else f"{facts['files']} file{'s' * (facts['files'] != 1)}"
    return f"{facts['id']}  {when}  {files}  {one_line(facts['task'])}\n          {one_line(facts['path'])}\n"


def _confirmed(question: str, default: bool = True) -> bool:
    return sys.stdin.isatty() and typer.confirm(question, default=default, err=True)


def _tidy(tree: Worktree) -> None:
    try:
        if work := tree.remove():
            held = one_line(", ".join(work))
            complain(f"{tree.path} is kept for: {held}. `agent apply {tree.id} --discard` deletes it.")
    except PolicyError as error:
        complain(f"{tree.path} is kept. {error}")
