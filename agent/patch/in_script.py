"""Takes patches out of a shell command. Some models have learnt to edit this way.

A patch must never reach bash, which would run its context lines as commands.
"""

import os
import re
import shlex
from typing import NamedTuple

from agent.patch.envelope import PatchError

NAMES = ("apply_patch", "applypatch", "apply-patch")

_MARKER = re.compile(r"\*\*\* (Begin Patch|(Add|Update|Delete) File:)")
_NAME = f"(?:{'|'.join(NAMES)})"
_LITERAL = r"""(?:'[^']*'|"[^"$`\\]*"|[\w./~@+,:=][\w./@+,:=-]*)"""
_CD = re.compile(rf"\s*cd +({_LITERAL}) *(?:&&|;|\n)")
_OPENING = r"""<<-? *\\?['"]?(\w+)['"]?"""
# The first line of a here-document: its delimiter, and any command that follows on that line.
_HEREDOC = re.compile(rf"\s*(?:{_NAME} *{_OPENING}|cat *{_OPENING} *\| *{_NAME}) *(?:(?:&&|;)(.*))?\r?\n")
_ARGUMENT = re.compile(rf"""\s*{_NAME} +(?:<<< *)?(?:'([^']*)'|"([^"$`\\]*)") *(?:&&|;|\n|$)""")


class Split(NamedTuple):
    patches: list[tuple[str, str]]  # each with the folder that it applies in
    folder: str
    rest: str  # the script that follows them


def split(command: str | list[str], folder: str) -> Split | None:
    """The patches that `command` starts with, if any. Raises PatchError for one in any other place."""
    if isinstance(command, list):
        if len(command) == 2 and command[0] in NAMES:
            return Split([(command[1], folder)], folder, "")
        is_script = len(command) == 1 or (len(command) == 3 and command[1] in ("-c", "-lc"))
        command = command[-1] if is_script else shlex.join(command)
    found = Split([], folder, command)
    while _MARKER.search(found.rest) and (more := _take(found)):
        found = more
    refuse_patch(found.rest)
    return found if found.patches else None


def refuse_patch(script: str) -> None:
    """Raises PatchError if bash would take part of a patch for a command. Quoted text is none."""
    if not _MARKER.search(script):
        return
    from policies.commands import shell  # loads the parser

    if any(command.words[0].text in ("***", *NAMES) for command in shell.parse(script, "/").commands):
        raise PatchError("Nothing was run. Send the patch by itself, and the commands in another call.")


def _take(found: Split) -> Split | None:
    """Moves one patch, with each `cd` before it, out of the rest."""
    script, folder = found.rest, found.folder
    while change := _CD.match(script):
        folder = os.path.join(folder, os.path.expanduser(shlex.split(change[1])[0]))
        script = script[change.end() :]
    if _MARKER.match(script.lstrip()):
        patch, rest = script, ""
    elif opening := _HEREDOC.match(script):
        patch, *after = re.split(rf"(?m)^{opening[1] or opening[2]}\r?$", script[opening.end() :], maxsplit=1)
        rest = "\n".join([opening[3] or "", *after])
    elif quoted := _ARGUMENT.match(script):
        patch, rest = quoted[1] or quoted[2] or "", script[quoted.end() :]
    else:
        return None
    return Split([*found.patches, (patch, folder)], folder, rest.strip())
