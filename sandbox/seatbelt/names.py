"""The names in `policies.protected`, as Seatbelt filters. They cover files that do not exist yet.

Seatbelt's expressions have no flags and no look-around, and a string has at most 1,023 bytes. So each letter
is a class, each name is its own expression, and exceptions are filters.
"""

from collections.abc import Iterable

from policies import protected

_FOLDERS = "([^/]+/)*"
_AND_BENEATH = "(/|$)"


def _spelt(name: str) -> str:
    """In any letter case, as the usual macOS file system opens it."""
    # That file system also folds the long s and the Kelvin sign, which no class of bytes can hold.
    twins = {"s": "(s|S|\u017f)", "k": "(k|K|\u212a)", ".": "[.]"}
    return "".join(twins.get(c) or (f"[{c}{c.upper()}]" if c.isalpha() else c) for c in name.lower())


def _one_of(names: Iterable[str]) -> str:
    return "(" + "|".join(map(_spelt, sorted(names))) + ")"


def _any(filters: Iterable[str]) -> str:
    return "(require-any\n    " + "\n    ".join(filters) + ")"


def _below(folder: str, pattern: str) -> str:
    return f'(regex (string-append "^" (regex-quote {folder}) "/{pattern}"))'


def protected_names(below: str | None) -> str:
    """Matches what is protected by its name; with `below`, a parameter, only by a name deeper than that."""

    def match(pattern: str) -> str:
        return _below(below, _FOLDERS + pattern) if below else f'(regex "/{pattern}")'

    def unless(exception: str, patterns: Iterable[str]) -> str:
        return f"(require-all (require-not {match(exception)}) {_any(map(match, patterns))})"

    git, hooks = _spelt(".git"), _spelt("hooks")
    inner_git = f"{git}/{_one_of(('modules', 'worktrees'))}/[^/]+/{_FOLDERS}"
    data, package = _one_of(protected.GIT_DATA), _one_of(protected.PACKAGE_FOLDERS)
    auto_run = [_spelt(name) for name in protected.AUTO_RUN]
    return _any(
        [
            match(f"{git}$"),
            match(f"{git}/{_one_of(protected.GIT_NAMES)}{_AND_BENEATH}"),
            unless(
                f"{inner_git}{data}/", [f"{inner_git}{_one_of(protected.GIT_NAMES)}$", f"{inner_git}{hooks}/"]
            ),
            unless(f"{package}/", [name + _AND_BENEATH for name in auto_run]),
            # An exception's name further down does not lift a protection above it.
            match(f"{inner_git}{hooks}/{_FOLDERS}{data}/"),
            *(match(f"{name}/{_FOLDERS}{package}/") for name in auto_run),
        ]
    )


def home_entries(home: str) -> str:
    """Matches the entries of the parameter `home` that shells and desktops act on."""
    return _any([_below(home, "[.]"), _below(home, _one_of(protected.HOME_NAMES) + _AND_BENEATH)])
