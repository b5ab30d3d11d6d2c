"""`agent sandbox`: one command under the policy, with no model."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from agent import config, exits
from agent.cli import attended, complain
from agent.cli.flags import Shared
from agent.frontends import passthrough
from agent.frontends.console import Console
from agent.threads.runs import RUNS, note
from policies import PolicyError
from policies.paths import agent_home
from sandbox import (
    CredentialUse,
    Denial,
    GitRequest,
    History,
    ProtectedChange,
    Sandbox,
    SandboxError,
    UndoError,
)
from sandbox.denials import describe
from sandbox.home import location


def confine(given: Shared) -> int:
    """Run any command in the sandbox, with no model."""
    if "clear_caches" in given.own:
        if location.clear(agent_home(), given.workspace()):
            raise PolicyError(
                "A running sandbox is using this project's private home. Stop it, then try again."
            )
        if not given.own.get("command"):
            return exits.DONE
    if not (words := given.own.get("command")):
        raise PolicyError("There is no command. Put one after --, as in: agent sandbox -- make test")
    settings = given.load("sandbox")
    for warning in settings.warnings:
        complain(warning)
    console, timeout, command = Console(), given.own.get("timeout"), as_command(words)
    history = None if given.own.get("ephemeral") else _begin_run(settings, " ".join(words))
    try:
        ask_git = partial(_ask_about_git, settings, console)
        with open_sandbox(settings, partial(ask_about_change, settings, console), history, ask_git) as box:
            if history:
                note(
                    history,
                    "policy",
                    settings.permissions.mode,
                    settings.approval_policy,
                    box.enforcement.backend,
                )
                note(history, "command", " ".join(words), settings.cwd)
                if not box.records_changes and settings.permissions.mode != "read-only":
                    history.not_recorded("without a broker, `agent sandbox` keeps nothing for undo")
            env = attended.prepare(words, box.permissions)
            began = time.monotonic()
            code = passthrough.run(box, command, cwd=settings.cwd, env=env, timeout=timeout, console=console)
            if history:
                note(history, "exit", code, round((time.monotonic() - began) * 1000))
            return code
    except SandboxError as error:
        complain(str(error))
        return exits.NOT_CONFINED
    finally:
        if history:
            history.close()


def _begin_run(settings: config.Settings, title: str) -> History | None:
    def tell(text: str) -> bool:
        complain(text)
        return True

    history = History(settings.permissions, RUNS, limit=settings.undo_max_size, on_unkept=tell)
    history.managed = True  # A scan would make each start cost as much as the workspace is large.
    try:
        history.begin_turn(title)
    except UndoError as error:
        complain(f"This run cannot be undone. {error} --ephemeral stores nothing.")
        return None
    return history


def ask_about_change(settings: config.Settings, console: Console, change: ProtectedChange) -> bool:
    from agent.text import exact, one_line

    if settings.approval_policy == "never" or settings.ceiling.refuses(change=change.path):
        return False
    diff = "".join(f"| {line}\n" for line in exact(change.diff).removesuffix("\n").split("\n"))
    facts = f"File:   {one_line(change.path)}\nReason: {one_line(change.reason)}\n"
    return console.confirm(
        f"agent: the command waits to change a protected file.\n{diff}{facts}", "Let it change?"
    )


def _ask_about_git(settings: config.Settings, console: Console, request: GitRequest) -> bool:
    from agent.text import one_line

    if settings.approval_policy == "never" or settings.ceiling.refuses(request.grants):
        return False
    lines = "".join(f"| {one_line(line)}\n" for line in request.details)
    waits = one_line(request._replace(details=()).summary())
    return console.confirm(f"agent: the command waits for {waits}\n{lines}", "Let git do that in your name?")


def open_sandbox(
    settings: config.Settings,
    ask_change: Callable[[ProtectedChange], bool] | None = None,
    history: History | None = None,
    ask_git: Callable[[GitRequest], bool] | None = None,
) -> Sandbox:
    def tell(denial: Denial) -> None:
        complain(describe(denial, settings.permissions))
        if history:
            note(history, "denied", *denial[:3])

    def reached(host: str, port: int) -> None:
        if history:
            note(history, "host", host, port)

    def used(use: CredentialUse) -> None:
        if history:
            note(history, "credential", use.name, " ".join(map(str, use[1:])))

    def git_used(request: GitRequest) -> None:
        if history:
            note(history, "git", request.action, request.target, "\n".join(request.details))

    backend, image = settings.backend, settings.container_image
    return Sandbox(
        settings.permissions,
        backend=backend,
        image=image,
        ask_change=ask_change,
        history=history,
        on_host=reached,
        on_credential=used,
        ask_git=ask_git,
        on_git=git_used,
        on_denial=tell,
        on_notice=complain,
    )


def as_command(words: Sequence[str]) -> str | list[str]:
    """One word is a script."""
    return words[0] if len(words) == 1 else list(words)
