"""Vets a program of the user's that we run outside the sandbox, such as one that prints a token.

Commands must not be able to choose its code: not the program, its interpreter or a file that it is given,
nor a folder on `PATH` or in another variable.
"""

import os
import shutil
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from policies.errors import PolicyError
from policies.paths import trail
from policies.permissions import Permissions
from policies.tables.toolchains import is_untrusted

# The first change time seen for each file. A grant given since may have let a command write it.
_first_seen: dict[str, int] = {}


class Helper(NamedTuple):
    """Run it in `/`, so that no relative path or module is found in the workspace."""

    argv: tuple[str, ...]
    environment: dict[str, str]
    files: tuple[str, ...]  # that hold its code

    def check_unchanged(self) -> None:
        for path in self.files:
            changed = os.stat(path).st_ctime_ns
            if _first_seen.setdefault(path, changed) != changed:
                raise PolicyError(f"{path} has changed since the agent started. Check it, and start again.")


def helper_command(words: Sequence[str], permissions: Permissions, environ: Mapping[str, str]) -> Helper:
    # The workspace counts under read-only too: an earlier thread could write it.
    roots = [
        root
        for root in (permissions.workspace, *permissions.writable, *permissions.others_write)
        if root != "/"
    ]

    def writable(path: str) -> bool:
        return any(is_untrusted(step, permissions.home, roots) for step in trail(path))

    environment = {}
    for name, value in environ.items():
        kept = [part for part in value.split(":") if not (part.startswith("/") and writable(part))]
        if kept or name == "HOME":  # the home's dot files, where helpers keep their settings, are protected
            environment[name] = ":".join(kept) or value
    search = [folder for folder in environment.get("PATH", "").split(":") if folder.startswith("/")]
    environment["PATH"] = ":".join(search) or os.defpath

    first, *rest = map(os.path.expanduser, words)
    program = (
        first if first.startswith("/") else "/" not in first and shutil.which(first, path=environment["PATH"])
    )
    if not program:
        raise PolicyError(f"{first!r} is not on PATH outside the writable folders. Give its full path.")
    given = [path for word in rest for path in (word, word.partition("=")[2]) if path.startswith("/")]
    named = [program, *_interpreter(program), *given]
    # A script on the command line, as for `sh -c`, names its files among other words.
    within = [part.strip("'\"();") for word in rest for part in os.path.expandvars(word).split()]
    for path in (*named, *map(os.path.expanduser, within)):
        if path.startswith("/") and writable(path):
            raise PolicyError(
                f"Commands can write {path}, so it cannot run outside the sandbox. Move it elsewhere."
            )
    code = [program] if os.path.basename(program) == "cat" else named  # a token's own file is often rotated
    helper = Helper((program, *rest), environment, tuple(filter(os.path.isfile, code)))
    helper.check_unchanged()
    return helper


def _interpreter(program: str) -> list[str]:
    """The full paths on a script's `#!` line."""
    try:
        with open(program, "rb") as file:
            line = file.readline(512)
    except OSError:  # running it will say why
        return []
    return [word for word in os.fsdecode(line[2:]).split() if word[0] == "/"] if line[:2] == b"#!" else []
