"""What a turn changed, for the record."""

from collections.abc import Mapping
from contextlib import closing

from sandbox.journal.changes import is_void
from sandbox.journal.descriptors import Folders
from sandbox.journal.gitignore import Shown
from sandbox.journal.results import Changed, shown
from sandbox.journal.store import Store

MAX_UNSEEN = 200
_CACHES = {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"}


def describe(store: Store, number: int, commands_by_tag: Mapping[int, str]) -> Changed:
    changes, aliases = store.replay(number).result(), store.aliases()
    workspace = store.workspace
    seen: dict[str, int] = {}
    unseen = {path: tag for names in changes.named.values() for path, tag in names.items()}
    unseen |= dict.fromkeys(changes.uncovered, 0)
    with closing(Folders()) as folders:
        git = Shown(workspace, folders)
        for change in (change for change in changes.changes if not is_void(change, folders, aliases)):
            for path in {change.path if change.before else "", change.at or ""} - {""}:
                if "/.git/" in f"{path}/":
                    if "/.git/hooks/" in path or path.endswith(("/.git/config", "/.git/info/exclude")):
                        unseen[path] = change.tag
                elif change.is_folder and not change.moved:
                    continue
                elif (top := git.hidden_by(path)) is None:
                    seen[path] = change.tag
                else:  # Two levels tell a virtualenv's programs, or one package, from the rest.
                    unseen["/".join(path.split("/")[: top.count("/") + 3])] = change.tag
    notable = (
        path
        for path in unseen
        if _CACHES.isdisjoint(shown(path, workspace).split("/")) and not path.endswith(".sample")
    )
    unseen = {path: unseen[path] for path in sorted(notable, key=_programs_first)[:MAX_UNSEEN]}
    commands: dict[str, list[str]] = {}
    for path, tag in sorted((seen | unseen).items()):
        commands.setdefault(commands_by_tag.get(tag, ""), []).append(shown(path, workspace))
    return Changed(
        tuple(sorted(shown(path, workspace) for path in seen)),
        tuple(shown(path, workspace) for path in unseen),
        tuple((command, tuple(paths)) for command, paths in commands.items() if command),
    )


def _programs_first(path: str) -> tuple[bool, str]:
    return not any(part in path for part in ("/bin/", "/.bin/", "/hooks/")), path
