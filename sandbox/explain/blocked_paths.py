"""Finds the path that an error line names, and asks the policy and the host about it."""

import os
import re
import stat
from collections.abc import Iterator
from typing import NamedTuple

from policies.grants import needed
from policies.paths import beneath, depth, unique
from policies.permissions import HIDDEN, Grant, Permissions
from sandbox.common import files
from sandbox.denials import path_denial
from sandbox.explain.error_lines import ErrorLine
from sandbox.git.repository import top_of
from sandbox.values import Denial

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_QUOTED = re.compile(r"(?<!\w)['\"`\u2018]([^'\"`\u2018\u2019\n]+)['\"`\u2019](?!\w)")
_MOVES_TO = re.compile(
    r"""(?<![\w-])(?:cd|pushd|-C|--directory|--prefix|--cwd)[ =]+("[^"]*"|'[^']*'|[^\s;&|)]+)"""
)
_MAKE_ENTERS = re.compile(r"Entering directory ['`]([^'\n]+)'")
# What a program's own error has after the wording. Other text there means prose or source code.
_ENDINGS = re.compile(r"$|\.?$|\.  Stop|[:,)] ?| \((?:os error )?\d+\)| @ | or locked| at | : '")
_NOT_A_NAME = re.compile(
    r"(?i)(?:line )?\d+$|cannot \w+$|(?:fatal )?(?:error|warning|fatal)$|.*(?:Error|Exception)$"
)
# These change a folder's entries, so a grant of the file alone would not help.
_CHANGES_FOLDER = re.compile(r"(?i)remov|renam|mov(?:e|ing)\b|unlink|delet|lock|replace| -> ")
_CREATES = re.compile(
    r"(?i)(?:cannot|can't|could not|failed to|unable to) (?:touch|create|make|mkdir|write|remove)"
)
# In a traceback's source lines, or in a script.
_WRITING_CODE = re.compile(r"""open\(.*, *['"][wax]b?['"]\)|\.write_(?:text|bytes)\(|(?:write|append)File""")
_PUSHES = re.compile(r"\bgit\b[^;&|\n]* push\b")
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
_MAX_BASES = 8
_TRACKED = "protected; git may need to write it, so git did not start"
_PRIVATE_TEMP = "the sandbox has a /tmp of its own"


class _Command(NamedTuple):
    permissions: Permissions
    script: str
    bases: list[str]  # where a relative name may start from, likeliest first
    temp: str | None
    home: str  # the private one, if it has one


def explain(
    lines: list[ErrorLine], permissions: Permissions, cwd: str, script: str, temp: str | None, home: str
) -> Iterator[Denial]:
    bases = [cwd]
    for folder in _MOVES_TO.findall(script)[:_MAX_BASES]:
        folder = re.sub(r"^(?:~|\$HOME|\$\{HOME\})(?=/|$)", lambda _: permissions.home, folder.strip("'\""))
        bases[:0] = [path for base in (bases[0], cwd) if os.path.isdir(path := os.path.join(base, folder))][
            :1
        ]
    for line in dict.fromkeys(lines):
        line = ErrorLine(line.cause, *(_COLOUR.sub("", text).replace("\0", "") for text in line[1:]))
        command = _Command(permissions, script, _MAKE_ENTERS.findall(line.above)[-1:] + bases, temp, home)
        if line.cause == "repository":
            yield from filter(None, [_local_remote(line._replace(cause="missing"), command)])
            continue
        if line.cause in ("refused", "unreachable") or not _ENDINGS.match(line.after):
            continue
        found = (_check(name, line, command) for name in _names(line, command))
        if denial := next(filter(None, found), None):
            held = permissions.holding_up(denial.target)
            yield from [path_denial("write", path, _TRACKED, path, permissions) for path in held] or [denial]


def _local_remote(line: ErrorLine, command: _Command) -> Denial | None:
    """Git does not say why it cannot use a repository, and needs all of its git folder."""
    name = (line.after.rpartition("'")[0] or line.before.partition("'")[2]).removeprefix("file://")
    permissions, rejected = command.permissions, "[remote rejected]" in line.above
    starts = (start for base in command.bases for start in (top_of(base) or base, base))
    for place in (os.path.join(start, name) + end for start in starts for end in ("/.git", "", ".git")):
        if name and os.path.isfile(f"{place}/HEAD") and os.path.isdir(f"{place}/objects"):
            closed = _closed(path := files.real(place), line, command)
            pushes = rejected or (closed and _PUSHES.search(command.script))
            if pushes and (rule := permissions.blocks_write(path)) and os.access(path, os.W_OK):
                return path_denial("write", path, rule, path, permissions)
            return path_denial("read", path, closed, path, permissions) if closed else None
    return None


def _names(line: ErrorLine, command: _Command) -> list[str]:
    """The names in the line, last first: of a source and a destination, the destination is written."""
    if quoted := _QUOTED.findall(line.after) or _QUOTED.findall(line.before):
        return quoted[::-1][:2]
    if "/" in line.after:  # Ruby and Java
        return [line.after[line.after.index("/") :].partition(" (")[0]]
    if not line.before.strip().removeprefix("Caused by:"):  # cargo and uv
        return _QUOTED.findall(line.above)[-1:]
    parts = [part.strip() for part in line.before.rstrip(" (:").split(": ")]
    for part in reversed(parts[1:] or parts):  # the first is the program's name
        if part and not _NOT_A_NAME.match(part):
            return _unquoted(part, line, command)
    return []


def _unquoted(part: str, line: ErrorLine, command: _Command) -> list[str]:
    if rooted := re.search(r"(?<!\S)\.{0,2}/.*", part):
        return [rooted[0]]
    last = part.rpartition(" ")[2]
    for name in (part, last):
        if any(os.path.lexists(os.path.join(base, name)) for base in command.bases):
            return [name]
    # A bare word may be prose, so something else must vouch for it.
    written = re.search(rf">\s*['\"]?{re.escape(last)}(?![\w.])", command.script)
    like_a_file = re.fullmatch(r"[\w.+-]*[./][\w./+-]*[A-Za-z]\w*", last)
    return [last] if line.cause == "read-only" or written or like_a_file or "annot " in line.before else []


def _check(name: str, line: ErrorLine, command: _Command) -> Denial | None:
    bases = command.bases
    if name.startswith(".git/"):  # git names its files from the top of the work tree
        bases = [top_of(base) or base for base in bases]
    home = command.home
    in_home = bool(home) and beneath(os.path.normpath(os.path.join(bases[0], name)), home)
    if home and beneath(name, home):  # the user's file of that name is what the command was after
        name = command.permissions.home + name[len(home) :]
    trails = (files.trail(os.path.join(base, name)) for base in bases)
    paths = unique(steps[-1] for steps in trails if not any(depth(step, _KERNEL_FOLDERS) for step in steps))
    if line.cause == "forbidden" and _is_run(name, command) and not any(os.access(p, os.X_OK) for p in paths):
        return None
    if line.cause in ("forbidden", "missing"):
        if (
            path := next(filter(_is_socket, paths), None)
        ) and path not in command.permissions.network.sockets:
            return Denial("socket", path, "the host's unix sockets are closed", Grant("socket", path))
        for path in paths:
            if path in dict(command.permissions.stand_ins):
                break  # It can be read, so this was a write.
            if (rule := _closed(path, line, command)) and os.access(path, os.R_OK):
                if rule != HIDDEN and _is_written(name, line, command):
                    break
                return path_denial("read", path, rule, path, command.permissions)
    if line.cause == "missing":
        paths = tuple(path for path in paths[:1] if _only_seems_missing(name, path, line, command))
    if line.cause == "forbidden" and _has_plain_cause(name, paths, command):
        return None
    for path in paths:
        rule = command.permissions.blocks_write(path)
        grantable = _to_grant(path, line, command.permissions)
        if rule and os.access(grantable, os.W_OK) and not _is_private(path, line, command, in_home):
            return path_denial("write", path, rule, grantable, command.permissions)
    return None


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.stat(path).st_mode) and os.access(path, os.W_OK)
    except OSError:
        return False


def _closed(path: str, line: ErrorLine, command: _Command) -> str | None:
    """The rule that keeps the host's `path` from commands. A private /tmp does so whatever is readable."""
    if rule := command.permissions.blocks_read(path):
        return rule
    covered = line.cause == "missing" and command.temp == "/tmp" and beneath(path, "/tmp")
    return _PRIVATE_TEMP if covered and needed(Grant("read", path), command.permissions) else None


def _only_seems_missing(name: str, path: str, line: ErrorLine, command: _Command) -> bool:
    """In a container, or in a private folder, a closed folder of the host's is simply not there.

    And Node's recursive mkdir gives this error in place of "read-only".
    """
    if not os.path.isdir(folder := os.path.dirname(path)):
        return False
    if line.after.startswith(", mkdir '"):
        return True
    closed = folder not in (command.temp, command.permissions.home) and _closed(folder, line, command)
    return bool(closed) and _is_written(name, line, command)


def _is_written(name: str, line: ErrorLine, command: _Command) -> bool:
    script, home = command.script, command.permissions.home
    script = re.sub(r"(?:(?<![\w/])~|\$HOME|\$\{HOME\})(?=/)", lambda _: home, script)
    quoted = rf"""['"\\]*{re.escape(name)}['"\\]*"""
    writes = re.search(
        rf">\s*{quoted}" if "sh: " in line.before else rf"""{quoted},\s*['"\\]+[wax]""", script
    )
    return bool(
        writes
        or ("Error" in line.before and _WRITING_CODE.search(line.above + script))
        or _CREATES.search(line.before.replace(name, ""))
    )


def _is_run(name: str, command: _Command) -> bool:
    return bool(re.search(rf"(?:^|[;&|\n]|(?<!\w)\()\s*['\"]?{re.escape(name)}(?![\w./])", command.script))


def _has_plain_cause(name: str, paths: tuple[str, ...], command: _Command) -> bool:
    """Whether file modes explain it: the user could not do this outside either."""
    if _is_run(name, command) and any(os.path.exists(path) for path in paths):
        return True
    return any(not os.access(_existing(path), os.R_OK | os.W_OK) for path in paths[:1])


def _is_private(path: str, line: ErrorLine, command: _Command, in_home: bool) -> bool:
    """In the private folders and the caches the policy blocks nothing, so the failure is ordinary."""
    if line.cause in ("read-only", "missing") or beneath(path, command.permissions.workspace):
        return False
    if line.cause == "busy":
        return not any(beneath(path, root) for root in command.permissions.writable)
    if in_home and command.permissions.blocks_read(path) and not os.path.lexists(path):
        return True
    return any(beneath(path, folder) for folder in (*command.permissions.caches, command.temp) if folder)


def _existing(path: str) -> str:
    return next((above for above in files.lineage(path) if os.path.exists(above)), "/")


def _to_grant(path: str, line: ErrorLine, permissions: Permissions) -> str:
    """The least that must be writable for this to work."""
    if any(beneath(path, root) for root in permissions.writable):
        return _existing(path)
    if _CHANGES_FOLDER.search(line.before.replace(path, "") + line.after.replace(path, "")):
        return _existing(os.path.dirname(path))
    return _existing(path)
