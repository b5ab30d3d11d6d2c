"""`agent sandbox`: one command under the policy, with no model."""

from collections.abc import Sequence

from agent import config, exits
from agent.cli import complain
from agent.cli.flags import Shared
from policies import PolicyError
from policies.paths import agent_home
from sandbox import Denial, Sandbox, SandboxError, caches, passthrough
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
    try:
        with open_sandbox(settings) as box:
            return passthrough.run(box, as_command(words), cwd=settings.cwd, timeout=given.own.get("timeout"))
    except SandboxError as error:
        complain(str(error))
        return exits.NOT_CONFINED


def open_sandbox(settings: config.Settings) -> Sandbox:
    def tell(denial: Denial) -> None:
        complain(describe(denial, settings.permissions))

    backend, image = settings.backend, settings.container_image
    return Sandbox(settings.permissions, backend=backend, image=image, on_denial=tell, on_notice=complain)


def as_command(words: Sequence[str]) -> str | list[str]:
    """One word is a script."""
    return words[0] if len(words) == 1 else list(words)
