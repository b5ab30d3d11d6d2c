"""Commands that provably change nothing. Judging one so skips a question, never the sandbox."""

import os
import re
from collections.abc import Sequence

from policies.commands.shell import Command
from policies.commands.words import Word, has_option, operands, program
from policies.paths import depth
from policies.permissions import Permissions

# No argument makes one of these write or run anything.
ALWAYS = frozenset(
    {
        *("basename", "cat", "cd", "cmp", "column", "comm", "cut", "df", "diff", "dirname", "du", "echo"),
        *("egrep", "expr", "false", "fgrep", "fold", "grep", "head", "hexdump", "id", "jq", "ls", "md5sum"),
        *("nl", "nproc", "od", "paste", "pwd", "readlink", "realpath", "rev", "seq", "sha1sum", "sha256sum"),
        *(
            "sleep",
            "stat",
            "strings",
            "tac",
            "tail",
            "tr",
            "true",
            "type",
            "uname",
            "wc",
            "which",
            "whoami",
            ":",
        ),
    }
)
# Read-only without these options, each of which writes a file or runs a program.
UNLESS = {
    "base64": "-o --output",
    "fd": "-x -X -l --exec --exec-batch --list-details",
    "file": "-C -z -Z --compile --uncompress --uncompress-noreport",
    "rg": "-z --pre --hostname-bin --search-zip",
    "sort": "-o -T --output --compress-program --temporary-directory",
    "tree": "-o -R",
}
_FIND_ACTS = ("-delete", "-exec", "-ok", "-fls", "-fprint")  # and each longer name that starts so
GIT_READS = frozenset(
    {
        *(
            "blame",
            "cat-file",
            "check-ignore",
            "describe",
            "diff",
            "diff-tree",
            "for-each-ref",
            "grep",
            "log",
        ),
        *(
            "ls-files",
            "ls-tree",
            "merge-base",
            "rev-list",
            "rev-parse",
            "shortlog",
            "show",
            "show-ref",
            "status",
        ),
        *("stash list", "stash show", "worktree list", "reflog show", "remote get-url", "--version"),
    }
)
_GIT_ACTS = "-O --output --ext-diff --textconv --filters --open-files-in-pager --show-signature --help"
# These list with nothing but the options given here, and otherwise create or delete.
_GIT_LISTS = {
    "branch": "-a -r -v -vv -av -avv --all --remotes --verbose --list --show-current --no-color",
    "tag": "-l -n --list",
    "remote": "-v --verbose",
    "reflog": "",
}
_BUILTINS = frozenset(
    {
        "cd",
        "echo",
        "pwd",
        "true",
        "false",
        "type",
        ":",
        "printf",
        "test",
        "command",
        "builtin",
        "exec",
        "time",
    }
)
# Setting one of these changes how output looks, not what runs.
_HARMLESS_VARIABLES = frozenset(
    {"LANG", "LC_ALL", "LC_COLLATE", "LC_CTYPE", "TZ", "NO_COLOR", "CI", "COLUMNS"}
)

# A sed script that only prints, deletes and substitutes: no `w`, `e` or `r`.
_PATTERN = r"(?:[^/\\\[\n]|\\[^\n]|\[\^?[^\]^/\\\[\n]+\])*"
_ADDRESS = rf"(?:\d+|\$|/{_PATTERN}/)"
_SED_STEP = rf" *(?:{_ADDRESS}(?:,\+?{_ADDRESS})?)?!?(?:[pdq=]|s/{_PATTERN}/(?:[^/\\\n]|\\[^\n])*/[gpI\d]*)"
_SED_SCRIPT = rf"{_SED_STEP}(?:;{_SED_STEP})*;?"


def is_harmless_variable(name: str) -> bool:
    return name in _HARMLESS_VARIABLES or (name.isidentifier() and name.islower())


def is_read_only(command: Command) -> bool:
    """By its words alone. `Programs` says whether the name can be believed."""
    name, arguments = program(command.words[0]) or "", command.words[1:]
    if name in ALWAYS:
        return True
    if name == "printf":
        return bool(arguments) and not arguments[0].may_be_option  # -v sets a variable
    if any(word.may_be_option and not word.exact for word in arguments):
        return False  # `*` may match a file named `--pre=sh`
    if name in UNLESS:
        return not has_option(arguments, UNLESS[name])
    match name:
        case "find":
            return not any(word.text.startswith(_FIND_ACTS) for word in arguments)
        case "uniq":  # a second operand is written
            return len(operands(arguments)) <= 1 and all(w.exact and w.text != "--" for w in arguments)
        case "date":
            return all(word.text == "-u" or word.head.startswith("+") for word in arguments)
        case "test":
            return not has_option(arguments, "-v -R")  # they evaluate an array's subscript
        case "sed":
            return _sed_only_prints(arguments)
        case "git":
            return _git_only_reads(arguments) and not _may_be_planted(command.folder)
    return False


def _sed_only_prints(arguments: Sequence[Word]) -> bool:
    options = {word.text for word in arguments if word.head.startswith("-")}
    script = operands(arguments)[:1]
    plain = options <= {"-n", "-E", "-r", "-nE", "-En"} and bool(script) and script[0].exact
    return plain and re.fullmatch(_SED_SCRIPT, script[0].text) is not None


def _git_only_reads(arguments: Sequence[Word]) -> bool:
    texts = [word.text for word in arguments] or [""]
    if texts[0] in GIT_READS or " ".join(texts[:2]) in GIT_READS:
        return not has_option(arguments, _GIT_ACTS)
    if texts[0] == "config":
        return texts[1:] in (["-l"], ["--list"]) or (len(texts) == 3 and texts[1] in ("--get", "--get-all"))
    return texts[0] in _GIT_LISTS and set(texts[1:]) <= set(_GIT_LISTS[texts[0]].split())


def _may_be_planted(folder: str | None) -> bool:
    """A checked-in folder can look like a bare repository, whose settings name programs for git to run."""
    if not folder or not os.path.isdir(folder):
        return True  # a `cd` that fails leaves git in another folder
    while not os.path.lexists(os.path.join(folder, ".git")):
        if os.path.lexists(os.path.join(folder, "HEAD")):
            return True
        if folder == "/":
            return False
        folder = os.path.dirname(folder)
    return False


class Programs:
    """Says whether a name leads to a program that neither the repository nor a command can have put there."""

    def __init__(self, permissions: Permissions) -> None:
        self._path = (dict(permissions.environment.set).get("PATH") or os.environ.get("PATH", "")).split(":")
        writable = () if not permissions.confined else (*permissions.writable, *permissions.others_write)
        self._planted = (
            permissions.workspace,
            *writable,
            *permissions.caches,
            "/tmp",
            "/private/tmp",
            "/proc",
        )
        self._known: dict[tuple[str, str | None], bool] = {}

    def is_genuine(self, command: Command) -> bool:
        word = command.words[0]
        key = (word.text, command.folder)
        if key not in self._known:
            self._known[key] = self._look_up(*key)
        return word.exact and self._known[key]

    def _look_up(self, name: str, folder: str | None) -> bool:
        if "\0" in name or not name.isascii():
            return False
        for path in [name] if "/" in name else (os.path.join(entry, name) for entry in self._path):
            if folder is None and not path.startswith("/"):
                return False
            path = os.path.normpath(os.path.join(folder or "/", path)) if ".." not in name else ""
            if os.access(path, os.X_OK) and not os.path.isdir(path):
                places = (path, os.path.realpath(os.path.dirname(path)), os.path.realpath(path))
                return not any(depth(place, self._planted) for place in places)
        return name in _BUILTINS
