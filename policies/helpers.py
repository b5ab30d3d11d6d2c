"""Vets a program of the user's that we run outside the sandbox, such as one that prints a token.

Commands must not be able to choose its code: not the program, its interpreter or a file that it is given,
nor a folder on `PATH` or in another variable.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from policies.errors import PolicyError
from policies.mentions import roots
from policies.paths import trail
from policies.permissions import Permissions
from policies.tables.toolchains import is_untrusted

_PLAIN = r"""[^\s'"\\`;|&()<>=!]"""
_WORD = rf"""(?:'[^']*'|"(?:[^"\\]|\\.)*"|\\.|{_PLAIN})+"""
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


def could_write(path: str, permissions: Permissions) -> bool:
    """Whether commands could choose what an absolute path leads to, by its content or by a link."""
    untrusted = roots(permissions)
    return any(is_untrusted(step, permissions.home, untrusted) for step in trail(path))


def shell_words(script: str) -> Iterator[str]:
    """All that may be a path in it: the words at each depth of quoting, with variables and `~` expanded."""
    texts = [os.path.expandvars(script)]
    for text in texts:
        unquoted = [shlex.split(word)[0] for word in re.findall(_WORD, text) if re.search(r"['\"\\]", word)]
        texts += unquoted
        yield from map(os.path.expanduser, (*re.findall(f"{_PLAIN}+", text), *unquoted))


def helper_command(words: Sequence[str], permissions: Permissions, environ: Mapping[str, str]) -> Helper:
    environment = {}
    for name, value in environ.items():
        kept = [
            part for part in value.split(":") if not (part.startswith("/") and could_write(part, permissions))
        ]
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
    within = [part for word in rest for part in shell_words(word)]  # it may be a script, as for `sh -c`
    for path in (*named, *within):
        if path.startswith("/") and could_write(path, permissions):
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
