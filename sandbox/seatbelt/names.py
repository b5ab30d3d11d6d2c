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


def auto_run(below: str | None) -> str:
    """Matches what editors and agents run unasked; with `below`, a parameter, only by a deeper name."""

    def match(pattern: str) -> str:
        return _below(below, _FOLDERS + pattern) if below else f'(regex "/{pattern}")'

    package, spelt = _one_of(protected.PACKAGE_FOLDERS), [_spelt(name) for name in protected.AUTO_RUN]
    anywhere = _any(match(name + _AND_BENEATH) for name in spelt)
    # A package folder lifts the protection of names inside it, and never of a name above it.
    above_a_package = (match(f"{name}/{_FOLDERS}{package}/") for name in spelt)
    return _any([f"(require-all (require-not {match(package + '/')}) {anywhere})", *above_a_package])


def git_entries(git_folder: str) -> str:
    """Matches the hooks, settings and redirections in the parameter `git_folder`."""
    return _below(git_folder, _one_of(protected.GIT_NAMES) + _AND_BENEATH)


def home_entries(home: str) -> str:
    """Matches the entries of the parameter `home` that shells and desktops act on."""
    return _any([_below(home, "[.]"), _below(home, _one_of(protected.HOME_NAMES) + _AND_BENEATH)])
