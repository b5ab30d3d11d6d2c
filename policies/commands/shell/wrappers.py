"""Programs that run another command, and where in their arguments it is."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from policies.commands.words import UNKNOWN, Word


class Wrapper(NamedTuple):
    valued: str = ""  # options that take a value
    operands: int = 0  # words between the options and the command
    acts: str | None = None  # options with which it does more than run the command; None: it always does


class Unwrapped(NamedTuple):
    commands: Sequence[Sequence[Word]] = ()
    script: Word | None = None
    reads_script: bool = False  # from its standard input
    transparent: bool = False  # it does nothing but run the above
    assigned: Sequence[str] = ()
    folder: Word | None = None


WRAPPERS = {
    "env": Wrapper("-u --unset -C --chdir -S --split-string -a --argv0 -P", acts="-a --argv0 -P -S"),
    "timeout": Wrapper("-k --kill-after -s --signal", operands=1, acts=""),
    "nice": Wrapper("-n --adjustment", acts=""),
    "stdbuf": Wrapper("-i -o -e --input --output --error", acts=""),
    "time": Wrapper("-f --format -o --output", acts="-o --output"),
    "command": Wrapper(acts=""),
    "builtin": Wrapper(acts=""),
    "exec": Wrapper("-a", acts="-a"),
    "nohup": Wrapper(),
    "xargs": Wrapper(
        "-a -d -E -I -J -L -n -P -s --arg-file --delimiter --max-args --max-procs --max-chars "
        "--process-slot-var",
        acts="--process-slot-var",
    ),
    "sudo": Wrapper("-u -g -h -p -C -D -R -T -U -r -t --user --group --host --prompt --chdir"),
    "doas": Wrapper("-u -C"),
    "setsid": Wrapper(),
    "ionice": Wrapper("-c -n --class --classdata"),
    "taskset": Wrapper(operands=1),
    "flock": Wrapper("-w -E --timeout", operands=1),
    "watch": Wrapper("-n --interval"),
    "busybox": Wrapper(),
    "caffeinate": Wrapper("-t -w"),
    "npx": Wrapper("-p --package"),
    "bunx": Wrapper("-p --package"),
    "uvx": Wrapper("--from --with -p --python"),
    "uv run": Wrapper("--with -p --python --project --directory --extra --group --package --env-file"),
    "poetry run": Wrapper(),
    "pipx run": Wrapper("--spec"),
    "bundle exec": Wrapper(),
    "npm exec": Wrapper("-p --package"),
    "pnpm exec": Wrapper(),
    "python -m": Wrapper(),
    "python3 -m": Wrapper(),
}
SHELLS = frozenset({"bash", "sh", "dash", "zsh", "ksh", "ash", "fish"})
_SHELL_VALUED = ("-o", "-O", "--rcfile", "--init-file")
_PLAIN_SHELL = frozenset({"-c", "-l", "-e", "-u", "-x", "-o", "--login", "--noprofile", "--norc"})
_GIT_VALUED = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env", "--attr-source")
_GIT_PLAIN = frozenset({"-C", "-P", "--no-pager", "--no-optional-locks", "--literal-pathspecs"})
_FIND_RUNS = ("-exec", "-execdir", "-ok", "-okdir")

Options = list[tuple[str, Word | None]]


def split_options(arguments: Sequence[Word], valued: Sequence[str]) -> tuple[Options, Sequence[Word]]:
    """The leading options with their values, as getopt reads them, and the words after them."""
    options: Options = []
    index = 0
    while index < len(arguments) and arguments[index].head.startswith("-"):
        word = arguments[index]
        index += 1
        if word.text == "--":
            break
        names, used = _option_names(word.head, valued)
        value = None
        if used < len(word.text):
            value = Word(word.text[used:], word.head[used:], word.splits)
        elif names[-1] in valued and not word.text.endswith("=") and index < len(arguments):
            value, index = arguments[index], index + 1
        if (value and value.splits) or (not word.exact and names[-1] not in valued):
            return options, [UNKNOWN]
        options += [*((name, None) for name in names[:-1]), (names[-1], value)]
    return options, arguments[index:]


def _option_names(text: str, valued: Sequence[str]) -> tuple[list[str], int]:
    """The options in one word, and how many characters they take. The rest is the last one's value."""
    if text.startswith("--") or text == "-":
        name, equals, _ = text.partition("=")
        whole = (option for option in valued if len(name) > 2 and option.startswith(name))
        return [next(whole, name)], len(name + equals)
    end = next((at for at in range(1, len(text)) if f"-{text[at]}" in valued), len(text) - 1)
    return [f"-{letter}" for letter in text[1 : end + 1]], end + 1


def unwrap(name: str, arguments: Sequence[Word]) -> Unwrapped | None:
    """What the program `name` would run in turn; None if it is not a wrapper."""
    if name in SHELLS:
        return _shell(name, arguments)
    if name == "eval" or (name == "trap" and len(arguments) > 1):
        return Unwrapped(script=_joined(arguments if name == "eval" else arguments[:1]))
    if name == "alias":
        return Unwrapped(commands=[[UNKNOWN]])
    if name in ("source", ".") and arguments and arguments[0].text.startswith(("<(", "/dev/")):
        return Unwrapped(reads_script=True)
    if name == "find":
        return _find(arguments)
    if name == "su":
        scripts = (after for word, after in pairwise(arguments) if word.text == "-c")
        return Unwrapped(script=next(scripts, None))
    if arguments and (pair := f"{name} {arguments[0].text}") in WRAPPERS:
        return _wrapped(pair, arguments[1:])
    return _wrapped(name, arguments) if name in WRAPPERS else None


def _wrapped(name: str, arguments: Sequence[Word]) -> Unwrapped | None:
    wrapper = WRAPPERS[name]
    options, rest = split_options(arguments, wrapper.valued.split())
    given = dict(options)
    if name == "command" and given.keys() & {"-v", "-V"}:
        return Unwrapped(transparent=True)  # only looks the name up
    if any(word.splits for word in rest[: wrapper.operands]):
        return Unwrapped(commands=[[UNKNOWN]], transparent=True)
    rest = rest[wrapper.operands :]
    assigned: list[str] = []
    if name in ("env", "sudo", "time"):
        assigned, rest = assignments(rest)
    if name == "env" and (packed := given.get("-S") or given.get("--split-string")):
        return Unwrapped(script=_joined([packed, *rest]))
    if name == "watch" or (name == "flock" and rest and rest[0].text == "-c"):
        return Unwrapped(script=_joined(rest if name == "watch" else rest[1:]))
    if name == "xargs" and rest:
        rest = _fed(rest, options)
    if name == "env" and given.keys() & {"-i", "-", "--ignore-environment", "-u", "--unset"}:
        assigned.append("PATH")  # it may be gone, and the program then found elsewhere
    return Unwrapped(
        commands=[rest] if rest else [],
        reads_script=name == "sudo" and not rest,
        transparent=wrapper.acts is not None and given.keys().isdisjoint(wrapper.acts.split()),
        assigned=assigned,
        folder=given.get("--chdir") or (given.get("-C") if name == "env" else None),
    )


def assignments(words: Sequence[Word]) -> tuple[list[str], Sequence[Word]]:
    """The names in leading `NAME=value` words, and the words after them."""
    count = next((at for at, word in enumerate(words) if "=" not in word.head or word.splits), len(words))
    return [word.head.partition("=")[0] for word in words[:count]], words[count:]


def _joined(words: Sequence[Word]) -> Word:
    text = " ".join(word.text for word in words)
    return Word(text, text if all(word.exact for word in words) else "")


def _fed(words: Sequence[Word], options: Options) -> list[Word]:
    """xargs adds words from its input, at the end or in place of a mark."""
    for option, value in options:
        if option in ("-I", "-J", "-i") or option.startswith("--r"):
            words = _marked(words, value.head if value else "{")
    return [*words, UNKNOWN]


def _marked(words: Sequence[Word], mark: str) -> list[Word]:
    return [word._replace(head=word.head.partition(mark)[0] if mark else "") for word in words]


def _find(arguments: Sequence[Word]) -> Unwrapped | None:
    commands: list[list[Word]] = []
    inside = False
    for word in arguments:
        if inside and word.text not in (";", "+"):
            commands[-1].append(word)
        elif inside := word.text in _FIND_RUNS:
            commands.append([])
    return Unwrapped([_marked(words, "{}") for words in commands if words]) if commands else None


def _shell(name: str, arguments: Sequence[Word]) -> Unwrapped | None:
    # `+e` and `+o name` are read like `-e` and `-o name`.
    signed = [Word(f"-{w.text[1:]}", f"-{w.head[1:]}") if w.head[:1] == "+" else w for w in arguments]
    options, rest = split_options(signed, _SHELL_VALUED)
    given = dict(options)
    settings = {value.text for option, value in options if option == "-o" and value}
    if "-c" in given and rest:
        plain = name in ("bash", "sh", "dash") and given.keys() <= _PLAIN_SHELL and settings <= {"pipefail"}
        return Unwrapped(script=rest[0], transparent=plain)
    if given.keys() & {"--version", "--help", "-n"}:
        return None
    if not rest or "-s" in given or rest[0].text.startswith(("<(", "/dev/")):
        return Unwrapped(reads_script=True)
    return Unwrapped(commands=[[UNKNOWN]]) if rest[0].may_be_option and len(rest) > 1 else None


def git(arguments: Sequence[Word]) -> tuple[Sequence[Word], list[Word], bool]:
    """git's arguments from its subcommand on, the folders of `-C`, and whether no other option matters."""
    options, rest = split_options(arguments, _GIT_VALUED)
    for option, value in options:
        if option in ("-c", "--config-env") and value and "alias.".startswith(value.head.lower()[:6]):
            return [UNKNOWN], [], False
    folders = [value for option, value in options if option == "-C" and value]
    if not rest:
        return arguments, [], True
    return rest, folders, _GIT_PLAIN.issuperset(option for option, _ in options)
