"""Runs the configured hooks, in the commands' sandbox. A hook can refuse something, and never allow it."""

import json
from typing import NamedTuple

from agent.config.files import project_root
from agent.config.hooks import Hook, HookEvent
from agent.events import Notice, SandboxDenied
from agent.items import Json
from agent.tools.tool import Context
from sandbox import DEVNULL

_REFUSES = 2  # the exit code
_MAX_STDERR = 10_000  # bytes


class Objection(NamedTuple):
    text: str  # for the model
    failed: bool  # the hook gave no verdict, which counts as a refusal


def run_hooks(context: Context, on: HookEvent, facts: Json) -> Objection | None:
    """Runs the hooks for this event in order, until one objects."""
    for hook in context.approvals.settings.hooks:
        if hook.on == on and (objection := _run(context, hook, facts)):
            context.emit(Notice(objection.text, "warning" if objection.failed else "info"))
            return objection
    return None


def _run(context: Context, hook: Hook, facts: Json) -> Objection | None:
    context.before_change()  # a hook may format files, and undo covers that too
    folder = project_root(context.box.permissions.workspace)
    told = json.dumps({"on": hook.on, "cwd": context.cwd, **facts}) + "\n"
    try:
        process = context.box.spawn(
            hook.command, cwd=folder, input=told, stdout=DEVNULL, max_output=_MAX_STDERR, drain=False
        )
    except OSError as error:
        return Objection(f"The {hook.on} hook `{hook.command:.200}` did not start: {error}.", True)
    clock, said = context.approvals.clock, b""
    deadline = clock() + hook.timeout_sec
    try:
        with context.interrupt.stopping(process.kill):
            while True:
                result = process.collect(max(deadline - clock(), 0))
                said = (said + result.stderr)[-2 * _MAX_STDERR :]
                for denial in result.denials:
                    context.emit(SandboxDenied(denial))
                if result.returncode is not None or clock() >= deadline:
                    break
    finally:
        process.kill()  # and whatever it left in the background
    context.interrupt.check()
    if result.returncode == 0:
        return None
    endings = {_REFUSES: "refused", None: f"failed: it ran for over {hook.timeout_sec:g} s"}
    ending = endings.get(result.returncode, f"failed with exit code {result.returncode}")
    text = f"The {hook.on} hook `{hook.command:.200}` {ending}.\n{said.decode(errors='replace')}"
    return Objection(text.strip(), result.returncode != _REFUSES)
