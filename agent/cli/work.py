"""The commands that put the model or the sandbox to work."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from agent.cli.confine import confine
from agent.cli.options import MODEL, PROMPTED, SANDBOX, Shared, shared
from agent.config import Settings
from policies import PolicyError
from policies.paths import agent_home

MAX_PROMPT_BYTES = 8 << 20

Timeout = Annotated[float | None, Option(min=0.001, max=1e7, metavar="SECONDS", help="Stop after this long.")]


def converse(given: Shared, prompt: str | None, resume: str | None) -> None:
    settings = given.load()
    from agent.frontends import terminal

    raise typer.Exit(terminal.run(settings, prompt, given.images, resume))


@shared(PROMPTED)
def resume(
    given: Shared,
    thread: Annotated[str | None, Argument(metavar="[ID]", help="A thread's id, or the start of it.")] = None,
    last: Annotated[bool, Option("--last", help="This workspace's newest thread.")] = False,
) -> None:
    """Go on with a thread. With no ID, pick one from a list."""
    converse(given, None, thread or ("last" if last else ""))


@shared(PROMPTED)
def execute(
    given: Shared,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT|-]", help="The task; - reads it from stdin.")
    ] = None,
    resume: Annotated[str | None, Option(metavar="ID|last", help="Go on with a thread.")] = None,
    json: Annotated[bool, Option("--json", help="Print events as JSON lines.")] = False,
    output: Annotated[
        str | None, Option("-o", "--output-last-message", metavar="FILE", help="Write the answer here too.")
    ] = None,
    output_schema: Annotated[str | None, Option(metavar="FILE", help="A JSON Schema for the answer.")] = None,
    max_steps: Annotated[int | None, Option(min=1, metavar="N", help="Stop after N requests.")] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, metavar="N", help="Stop after N tokens, in and out.")
    ] = None,
    timeout: Timeout = None,
    fail_on_denial: Annotated[
        bool, Option("--fail-on-denial", help="Exit 6 if anything was denied.")
    ] = False,
    ephemeral: Annotated[bool, Option("--ephemeral", help="Store no thread, log or checkpoint.")] = False,
) -> None:
    """Run one task with nobody to ask. Read-only unless -s says otherwise."""
    from agent.frontends.headless import Job, run

    def load() -> tuple[Settings, str]:
        return given.load("exec"), _read_prompt(prompt)

    job = Job(
        given.images,
        resume,
        json,
        output,
        output_schema,
        max_steps,
        max_tokens,
        timeout,
        fail_on_denial,
        ephemeral,
    )
    raise typer.Exit(run(load, job))


def _read_prompt(prompt: str | None) -> str:
    """Stdin is read only when it is the prompt, so a silent pipe never holds a job up."""
    if prompt == "-" or (prompt is None and sys.stdin and not sys.stdin.isatty()):
        data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
        if len(data) > MAX_PROMPT_BYTES:
            raise PolicyError(
                f"The prompt is over {MAX_PROMPT_BYTES >> 20} MiB. Put it in a file, and name that."
            )
        prompt = data.decode("utf-8-sig", "replace")
    if not prompt or not prompt.strip():
        raise PolicyError('There is no prompt. Pass one: agent exec "fix the failing test", or - for stdin.')
    return prompt


@shared(SANDBOX)
def sandbox(
    given: Shared,
    command: Annotated[
        list[str] | None, Argument(metavar="-- COMMAND...", help="One word is a script.")
    ] = None,
    timeout: Timeout = None,
    clear_caches: Annotated[
        bool, Option("--clear-caches", help="Empty this project's private caches.")
    ] = False,
) -> None:
    """Run any command in the sandbox, with no model."""
    if clear_caches:
        from sandbox.caches import clear

        if clear(agent_home(), given.workspace()):
            raise PolicyError("A running sandbox is using this project's caches. Stop it, then try again.")
    elif not command:
        raise PolicyError("There is no command. Put one after --, as in: agent sandbox -- make test")
    if command:
        raise typer.Exit(
            confine(command, given.flags, cwd=given.workspace(), profile=given.profile, timeout=timeout)
        )


@shared(MODEL)
def acp(given: Shared) -> None:
    """Serve an editor over the Agent Client Protocol, on stdin and stdout."""
    from agent.frontends.acp import serve

    raise typer.Exit(serve(given.flags, given.profile))
