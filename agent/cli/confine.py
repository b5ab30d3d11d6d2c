"""`agent sandbox`: one command under the policy, with no model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from agent import config, exits
from agent.cli import complain
from policies import PolicyError
from sandbox import Denial, Sandbox, SandboxError, passthrough


def confine(
    words: Sequence[str],
    flags: Mapping[str, Any],
    *,
    cwd: str | None = None,
    profile: str | None = None,
    timeout: float | None = None,
) -> int:
    settings = config.load(flags, cwd=cwd or working_directory(), profile=profile, command="sandbox")
    for warning in settings.warnings:
        complain(warning)
    try:
        with open_sandbox(settings) as box:
            return passthrough.run(box, as_command(words), cwd=settings.cwd, timeout=timeout)
    except SandboxError as error:
        complain(str(error))
        return exits.NOT_CONFINED


def open_sandbox(settings: config.Settings) -> Sandbox:
    backend, image = settings.backend, settings.container_image
    return Sandbox(settings.permissions, backend=backend, image=image, on_denial=_tell, on_notice=complain)


def as_command(words: Sequence[str]) -> str | list[str]:
    """One word is a script."""
    return words[0] if len(words) == 1 else list(words)


def working_directory() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise PolicyError("The current folder was deleted. Change to another, or pass -C.") from None


def _tell(denial: Denial) -> None:
    from sandbox.denials import describe

    complain(describe(denial))
