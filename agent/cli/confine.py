"""`agent sandbox`: one command under the policy, with no model."""

from collections.abc import Callable, Sequence
from functools import partial

from agent import config, exits
from agent.cli import complain
from agent.cli.flags import Shared
from policies import PolicyError
from policies.paths import agent_home
from sandbox import Denial, ProtectedChange, Sandbox, SandboxError, caches, passthrough
from sandbox.console import Console
from sandbox.denials import describe


def confine(given: Shared) -> int:
    """Run any command in the sandbox, with no model."""
    if "clear_caches" in given.own:
        if caches.clear(agent_home(), given.workspace()):
            raise PolicyError("A running sandbox is using this project's caches. Stop it, then try again.")
        if not given.own.get("command"):
            return exits.DONE
    if not (words := given.own.get("command")):
        raise PolicyError("There is no command. Put one after --, as in: agent sandbox -- make test")
    settings = given.load("sandbox")
    for warning in settings.warnings:
        complain(warning)
    console, timeout = Console(), given.own.get("timeout")
    try:
        with open_sandbox(settings, partial(_ask_change, settings, console)) as box:
            return passthrough.run(box, as_command(words), cwd=settings.cwd, timeout=timeout, console=console)
    except SandboxError as error:
        complain(str(error))
        return exits.NOT_CONFINED


def _ask_change(settings: config.Settings, console: Console, change: ProtectedChange) -> bool:
    from agent.text import exact, one_line

    if settings.approval_policy == "never" or settings.ceiling.refuses(change=change.path):
        return False
    diff = "".join(f"| {line}\n" for line in exact(change.diff).removesuffix("\n").split("\n"))
    facts = f"File:   {one_line(change.path)}\nReason: {one_line(change.reason)}\n"
    return console.confirm(
        f"agent: the command waits to change a protected file.\n{diff}{facts}", "Let it change?"
    )


def open_sandbox(
    settings: config.Settings, ask_change: Callable[[ProtectedChange], bool] | None = None
) -> Sandbox:
    def tell(denial: Denial) -> None:
        complain(describe(denial, settings.permissions))

    backend, image = settings.backend, settings.container_image
    return Sandbox(
        settings.permissions,
        backend=backend,
        image=image,
        ask_change=ask_change,
        on_denial=tell,
        on_notice=complain,
    )


def as_command(words: Sequence[str]) -> str | list[str]:
    """One word is a script."""
    return words[0] if len(words) == 1 else list(words)
