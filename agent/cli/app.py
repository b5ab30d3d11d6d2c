"""Finds the command among the arguments, and builds only that part of the typer application."""

from importlib import import_module
from typing import Annotated, Any

import typer

import agent
from agent import exits
from agent.cli.flags import NEW_THREAD, PROMPTED, Shared
from agent.cli.options import shared
from agent.cli.quick import TABLED
from policies import PolicyError

# name: the module beside this one, and the function or group in it
COMMANDS = {
    **{name: (module, function) for name, (module, function, _) in TABLED.items()},
    "policy": ("policy", "app"),
    "trust": ("policy", "trust"),
    "doctor": ("doctor", "doctor"),
    "undo": ("threads", "undo"),
    "apply": ("apply", "apply"),
    "diff": ("threads", "diff"),
    "log": ("threads", "log"),
    "threads": ("threads", "threads"),
    "login": ("login", "login"),
    "logout": ("login", "logout"),
    "mcp": ("mcp", "app"),
}
STYLE: dict[str, Any] = {
    "rich_markup_mode": None,
    "pretty_exceptions_enable": False,  # they would print local variables, which hold keys
    "context_settings": {"help_option_names": ["-h", "--help"], "max_content_width": 110},
}
_TAKE_A_VALUE = {name for flag in PROMPTED.values() if flag.type is not bool for name in flag.names.split()}


def dispatch(arguments: list[str]) -> int:
    position = _first_word(arguments)
    word = arguments[position] if position < len(arguments) else None
    if word in COMMANDS and "--" not in arguments[:position]:
        app = _application([word])
        # Shared flags may come before the command.
        depth = 2 if COMMANDS[word][1] == "app" else 1
        arguments = (
            arguments[position : position + depth] + arguments[:position] + arguments[position + depth :]
        )
    else:
        app = _application([] if word else list(COMMANDS))
        app.callback(invoke_without_command=True)(_interactive)
        if word is not None:
            if _first_word(rest := arguments[position + 1 :]) < len(rest):
                raise PolicyError(
                    f'{word!r} is no command; `agent -h` lists them. Quote a prompt: agent "fix it"'
                )
            before = [argument for argument in arguments[:position] if argument != "--"]
            arguments = [f"--prompt={word}", *before, *rest]
    try:
        app(arguments, prog_name="agent")
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else exits.FAILED
    return exits.DONE


def _first_word(arguments: list[str]) -> int:
    position = 0
    while position < len(arguments) and arguments[position].startswith("-"):
        if arguments[position] == "--":
            return position + 1
        position += 2 if arguments[position] in _TAKE_A_VALUE | {"--show-completion"} else 1
    return position


def _application(names: list[str]) -> typer.Typer:
    app = typer.Typer(add_completion=len(names) > 1, subcommand_metavar='["PROMPT" | COMMAND ...]', **STYLE)
    app.callback()(lambda: None)
    for name in names:
        module, attribute = COMMANDS[name]
        command = getattr(import_module(f"agent.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(shared(TABLED[name][2])(command) if name in TABLED else command)
    return app


@shared(NEW_THREAD)
def _interactive(
    given: Shared,
    context: typer.Context,
    prompt: Annotated[str | None, typer.Option(hidden=True)] = None,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """A coding agent with a sandbox that you can leave on. With no command, it opens a thread here."""
    if version:
        print(f"agent {agent.version()}")
    elif context.invoked_subcommand is None:
        from agent.cli.work import converse

        raise typer.Exit(converse(given, prompt))
