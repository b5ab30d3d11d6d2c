"""Starts a plainly written command line without typer, which takes as long to load as a whole sandbox.

It reads the same tables as typer. Help, completion, mistakes and every other form are left to typer.
"""

from typing import Any, Literal, get_args, get_origin

from agent.cli.flags import CONFINE, EXEC, FORK, MODEL, RESUME, REVIEW, Flag, gather

# name: the module beside this one, the function in it, and its flags
TABLED = {
    "exec": ("work", "execute", EXEC),
    "review": ("review", "review", REVIEW),
    "resume": ("work", "resume", RESUME),
    "fork": ("work", "fork", FORK),
    "sandbox": ("confine", "confine", CONFINE),
    "acp": ("work", "acp", MODEL),
}


def run(arguments: list[str]) -> int | None:
    """The exit code, or None if nothing was run."""
    if not arguments or arguments[0] not in TABLED:
        return None
    module, function, table = TABLED[arguments[0]]
    try:
        values = parse(arguments[1:], table)
    except (LookupError, ValueError):
        return None
    code: int = getattr(__import__(f"agent.cli.{module}", fromlist=[function]), function)(gather(values))
    return code


def parse(arguments: list[str], table: dict[str, Flag]) -> dict[str, Any]:
    keys = {name: key for key, flag in table.items() for name in flag.names.split(" ")}
    values: dict[str, Any] = {}
    rest, flags_end = arguments[::-1], False
    while rest:
        word = rest.pop()
        if flags_end or word == "-" or not word.startswith("-"):
            _take(values, keys[""], table, word)
        elif word == "--":
            flags_end = True
        elif word in keys and table[keys[word]].type is bool:
            values[keys[word]] = True
        else:
            name, equals, value = word.partition("=") if word.startswith("--") else (word, "", "")
            _take(values, keys[name], table, value if equals else rest.pop())
    return values


def _take(values: dict[str, Any], key: str, table: dict[str, Flag], word: str) -> None:
    kind = table[key].type
    if get_origin(kind) is list:
        values.setdefault(key, []).append(get_args(kind)[0](word))
    elif key in values or kind is bool or (get_origin(kind) is Literal and word not in get_args(kind)):
        raise ValueError(word)
    else:
        values[key] = word if get_origin(kind) is Literal else kind(word)
