"""Paths that the user names in passing: in a message, as a skill, or in an MCP server's command line.

That opens one for reading, but never a hidden path, the whole home, or where a command's link leads.
"""

import os
from collections.abc import Iterator, Sequence

from policies.paths import beneath, entries
from policies.permissions import NOT_READABLE, Permissions
from policies.tables.toolchains import AllowList

_PROJECT_SIGNS = ("pyvenv.cfg", "package.json", "pyproject.toml", "Gemfile", "deno.json")
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".rb")


def opens(path: str, permissions: Permissions, untrusted: Sequence[str] = ()) -> str | None:
    """What naming `path` opens, if anything."""
    if "\0" in path or not os.path.isabs(path := os.path.expanduser(path)):
        return None
    real = AllowList(permissions.home, (*roots(permissions), *untrusted)).resolve(os.path.normpath(path))
    return real if real and permissions.blocks_read(real) == NOT_READABLE else None


def roots(permissions: Permissions) -> tuple[str, ...]:
    """Where commands can or could write. The workspace counts in any mode: other threads can write it."""
    written = (*permissions.writable, *permissions.others_write)
    return (permissions.workspace, *(root for root in written if root != "/"))


def is_program(path: str) -> bool:
    return os.path.isfile(path) and (path.endswith(_SCRIPTS) or os.access(path, os.X_OK))


def program_parts(path: str, home: str) -> Iterator[str]:
    """What a program needs beside itself: its package, or else the scripts next to it."""
    for place in dict.fromkeys((path, os.path.realpath(path))):
        if "/node_modules/" in place:
            yield place[: place.index("/node_modules/")] + "/node_modules"
            continue
        folder = os.path.dirname(place)
        while not beneath(home, folder) and not any(os.path.exists(f"{folder}/{n}") for n in _PROJECT_SIGNS):
            folder = os.path.dirname(folder)
        if not beneath(home, folder):
            yield folder
            # A project's virtualenv imports the project.
            if os.path.exists(f"{folder}/../pyproject.toml") and os.path.exists(f"{folder}/pyvenv.cfg"):
                yield os.path.dirname(folder)
        elif place.endswith(_SCRIPTS) and not beneath(home, os.path.dirname(place)):
            yield from (
                entry.path for entry in entries(os.path.dirname(place)) if entry.name.endswith(_SCRIPTS)
            )
