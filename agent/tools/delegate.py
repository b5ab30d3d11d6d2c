"""`delegate`: hands a task to a subagent. One that writes gets a worktree, and its changes come back."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal

from agent.config import Settings
from agent.context.prompts import prompt
from agent.events import (
    Change,
    FileChange,
    ItemCompleted,
    ItemStarted,
    Notice,
    Question,
    Status,
    Subagent,
    TurnCompleted,
    TurnFailed,
)
from agent.items import Json, clip
from agent.model import Provider
from agent.tools.tool import Action, Approval, Context, Tool, ToolError, field, function, new_item_id, table
from agent.tools.toolbox import MAX_OUTPUT_BYTES
from policies import PolicyError
from policies.commands.decision import decide_patch
from policies.narrowing import writing_only_in
from sandbox import SandboxError
from sandbox.journal.results import listed

if TYPE_CHECKING:
    from agent.worktrees.baseline import Changes
    from agent.worktrees.worktree import Worktree

RunSubagent = Callable[[Subagent, Settings], TurnCompleted | TurnFailed]

_IN_A_COPY = (
    "You work in a copy of the project, with its packages but no other ignored files. Where the task names "
    "a path in the original, use the same file here. Your changes go back as a patch, so do not commit."
)


class Delegate(Tool):
    definition = function(
        "delegate",
        "Give a self-contained task to a subagent with a fresh context. Calls run side by side. "
        "Read-only, unless `write`: then it edits a copy, and its changes are applied.",
        table("task", task=field("string"), write=field("boolean")),
    )

    def __init__(self, context: Context, run: RunSubagent) -> None:
        self._context, self._run = context, run
        self._numbers = itertools.count(1)
        self._applying = threading.Lock()  # each merge must see the one before it

    def offer(self, provider: Provider) -> Json | None:
        return None if provider.dialect.small else self.definition

    def parallel(self, arguments: Json) -> bool:
        return True

    def prepare(self, arguments: Json) -> Action:
        task, write = arguments["task"], arguments.get("write", False)
        if not task.strip():
            raise ToolError("`task` is empty. Say what the subagent is to do, and what it should report.")
        if write and self._context.box.permissions.mode == "read-only":
            raise ToolError("You cannot write, so no subagent can. Leave out `write`.")
        item = Subagent(new_item_id(), f"subagent {next(self._numbers)}", task, write)
        return Action(lambda _: self._execute(item), changes=False)

    def _execute(self, item: Subagent) -> str | Action:
        self._context.emit(ItemStarted(item))
        settings, tree, changes = self._settings(item.write), None, None
        try:
            if item.write:
                from agent.worktrees.worktree import Worktree  # most threads make none

                with (tree := Worktree.new(settings, " ".join(item.task[:400].split())[:100])).in_use():
                    ending = self._run(item, tree.settings(settings))
                    changes = tree.changes() if isinstance(ending, TurnCompleted) else None
            else:
                ending = self._run(item, settings)
        except (PolicyError, SandboxError) as error:
            ending = TurnFailed("error", str(error))
        if isinstance(ending, TurnFailed):
            return self._report(item, "failed", f"The subagent failed: {ending.message}") + self._left(tree)
        answer = self._report(item, "completed", ending.answer)
        if tree and changes:
            return self._prepare_apply(item, answer, tree, changes)
        return answer + "\nIt changed no file." * item.write + self._left(tree)

    def _settings(self, write: bool) -> Settings:
        """Taken from what this thread has now, and never from the files, which may say more by now."""
        approvals = self._context.approvals
        settings = approvals.settings
        permissions = writing_only_in(approvals.permissions(), settings.project if write else None)
        instructions = filter(None, (settings.developer_instructions, prompt("subagent"), _IN_A_COPY * write))
        return settings._replace(
            # The published ports are taken. A shared home would let it plant what this thread's commands run.
            permissions=permissions._replace(network=permissions.network._replace(publish=()), kept_home=""),
            plan=False,
            hooks=tuple(hook for hook in settings.hooks if hook.on != "turn_end"),  # the turn is not its own
            mcp_servers={},
            developer_instructions="\n\n".join(instructions),
        )

    def _report(self, item: Subagent, status: Status, text: str) -> str:
        text = clip(text, MAX_OUTPUT_BYTES)
        self._context.emit(ItemCompleted(item._replace(answer=text, status=status)))
        return text

    def _prepare_apply(self, item: Subagent, answer: str, tree: "Worktree", changes: "Changes") -> Action:
        context, patch = self._context, FileChange(new_item_id(), tuple(_as_events(changes, tree.source)))

        def abandon(reason: str, status: Status = "declined") -> str:
            context.emit(ItemCompleted(patch._replace(status=status, error=reason)))
            return f"{answer}\nIts changes were not applied. {reason}{self._left(tree)}"

        def apply(_: object) -> str:
            try:
                with self._applying, tree.in_use():
                    tree.apply(changes, context.box)
            except PolicyError as error:
                reason = "\n".join([str(error), *context.approvals.take_refusals()])
                raise ToolError(abandon(reason, "failed")) from None
            context.emit(ItemCompleted(patch._replace(status="completed")))
            return f"{answer}\nIts changes were applied: {listed(changes.paths)}{self._left(tree)}"

        context.emit(ItemStarted(patch))
        diff = changes.patch.decode(errors="backslashreplace")
        question = Question("patch", diff, "", cwd=context.cwd, item_id=patch.id, agent=item.name)
        approval = Approval(decide_patch({}, context.approvals.policy), question)
        return Action(apply, approval, declined=abandon, edits=tuple(change.path for change in patch.changes))

    def _left(self, tree: "Worktree | None") -> str:
        """Tells the user of a worktree that still holds work. Returns the same for the model."""
        if not tree or not os.path.isdir(tree.path):
            return ""
        text = f"Work that was not applied is kept in {tree.path}. `agent apply {tree.id}` shows it."
        self._context.emit(Notice(text))
        return f"\n{text}"


def _as_events(changes: "Changes", top: str) -> Iterator[Change]:
    from sandbox.journal.unified_diff import render  # loaded with the worktree

    for name, old, new in changes.files:
        patch = b"".join(render(os.fsencode(name), old, new)).decode(errors="backslashreplace")
        _, mark, hunks = patch.partition("\n@@ ")  # none for a binary file, or a change of mode
        kind: Literal["add", "update", "delete"] = "update" if old and new else "add" if new else "delete"
        yield Change(f"{top}/{name}", kind, f"--- {name}\n+++ {name}{mark or chr(10)}{hunks}")
