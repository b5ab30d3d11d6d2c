"""Hands the tables of flags to typer."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from agent.cli.flags import Flag, gather

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def shared(table: dict[str, Flag]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives a command the table's flags, gathered into its first parameter. It may return an exit code."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def gathered(**values: Any) -> None:
            if code := command(gather({key: values.pop(key) for key in table}), **values):
                raise typer.Exit(code)

        parameters = [*inspect.signature(command).parameters.values(), *map(_parameter, table.items())][1:]
        gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gathered

    return decorate


def _parameter(entry: tuple[str, Flag]) -> inspect.Parameter:
    key, flag = entry
    declare: Callable[..., Any] = typer.Option if flag.names else typer.Argument
    default = declare(None, *flag.names.split(), metavar=flag.value, help=flag.help, show_default=False)
    return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=flag.type)
