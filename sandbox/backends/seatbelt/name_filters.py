"""The names in `policies.tables.protected`, as Seatbelt filters. They cover files that do not exist yet.

Seatbelt's expressions have no flags and no look-around, and a string has at most 1,023 bytes. So each letter
is a class, long lists are several expressions, and exceptions are filters.
"""

from collections.abc import Callable, Iterable, Iterator

from policies.tables import protected

_FOLDERS = "([^/]+/)*"
_AND_BENEATH = "(/|$)"
_MAX_BUNDLE = 800  # bytes, which leaves room for what surrounds it


def _spelt(name: str) -> str:
    """In any letter case, as the usual macOS file system opens it."""
    # That file system also folds the long s and the Kelvin sign, which no class of bytes can hold.
    twins = {"s": "(s|S|\u017f)", "k": "(k|K|\u212a)", ".": "[.]"}
    return "".join(twins.get(c) or (f"[{c}{c.upper()}]" if c.isalpha() else c) for c in name.lower())


def _one_of(names: Iterable[str]) -> str:
    return "(" + "|".join(map(_spelt, sorted(names))) + ")"


# Git writes NAME.lock and renames it, so a command could otherwise slip settings into the user's own change.
_GIT_NAMES = f"{_one_of(protected.GIT_NAMES)}({_spelt('.lock')})?"


def _any(filters: Iterable[str]) -> str:
    return "(require-any\n    " + "\n    ".join(filters) + ")"


def _below(folder: str, pattern: str) -> str:
    return f'(regex (string-append "^" (regex-quote {folder}) "/{pattern}"))'


def _matcher(below: str | None) -> Callable[[str], str]:
    return lambda pattern: _below(below, _FOLDERS + pattern) if below else f'(regex "/{pattern}")'


def auto_run(below: str | None) -> str:
    """Matches what editors and agents run unasked; with `below`, a parameter, only by a deeper name."""
    match, package = _matcher(below), _one_of(protected.PACKAGE_FOLDERS)
    endings = ("[^/]*" + _spelt(ending) for ending in protected.AUTO_RUN_ENDINGS)
    spelt = list(_bundled([*map(_spelt, protected.AUTO_RUN), *endings]))
    anywhere = _any(match(names + _AND_BENEATH) for names in spelt)
    # A package folder lifts the protection of names inside it, and never of a name above it.
    above_a_package = (match(f"{names}/{_FOLDERS}{package}/") for names in spelt)
    return _any([f"(require-all (require-not {match(package + '/')}) {anywhere})", *above_a_package])


def _bundled(patterns: list[str]) -> Iterator[str]:
    """As few alternations as fit in a string each."""
    bundle: list[str] = []
    for pattern in patterns:
        if len("|".join([*bundle, pattern]).encode()) > _MAX_BUNDLE:
            yield f"({'|'.join(bundle)})"
            bundle = []
        bundle.append(pattern)
    yield f"({'|'.join(bundle)})"


def settings_folders() -> str:
    """Matches a folder or link such as `.vscode`, which could bring a protected name along."""
    holders = _one_of({name.partition("/")[0] for name in protected.AUTO_RUN if "/" in name})
    packaged = f'(regex "/{_one_of(protected.PACKAGE_FOLDERS)}/")'
    return f'(regex "/{holders}$") (require-not {packaged}) (require-not (vnode-type REGULAR-FILE))'


def git(below: str | None) -> str:
    """Matches `.git`, and what git obeys in it and in the folders of its submodules and worktrees."""
    match, top, hooks = _matcher(below), _spelt(".git"), _spelt("hooks")
    inner = f"{top}/{_one_of(('modules', 'worktrees'))}/[^/]+/{_FOLDERS}"
    data = _one_of(protected.GIT_DATA) + "/"  # below these, the same names are only those of branches
    obeyed = match(f"{inner}({hooks}/|{_GIT_NAMES}$)")
    return _any(
        [
            match(f"{top}($|/{_GIT_NAMES}{_AND_BENEATH})"),
            f"(require-all (require-not {match(inner + data)}) {obeyed})",
            match(f"{inner}{hooks}/{_FOLDERS}{data}"),
            match(f"{inner}{top}/"),
        ]
    )


def git_entries(git_folder: str) -> str:
    """Matches the hooks, settings and redirections in the parameter `git_folder`."""
    return _below(git_folder, _GIT_NAMES + _AND_BENEATH)


def home_entries(home: str) -> str:
    """Matches the entries of the parameter `home` that shells and desktops act on."""
    return _any([_below(home, "[.]"), _below(home, _one_of(protected.HOME_NAMES) + _AND_BENEATH)])
