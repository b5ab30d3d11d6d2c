"""Git's ignore rules: which dependency folders it passes over, and rules that make it pass over secrets."""

import os
from collections.abc import Collection

from policies.paths import beneath, depth
from policies.protected import PACKAGE_FOLDERS
from sandbox import files
from sandbox.git import repository

# Large, and filled by tools.
DEPENDENCY_FOLDERS = PACKAGE_FOLDERS | {
    *("target", "__pycache__", ".tox", ".nox", ".mypy_cache", ".gradle", "bower_components", ".venv"),
}


def is_skipped(folder: str, home: str) -> bool:
    """Whether this is a dependency folder that git ignores, or that lies in no repository."""
    above, _, name = folder.rpartition("/")
    if name not in DEPENDENCY_FOLDERS or (name == "target" and not os.path.exists(f"{folder}/CACHEDIR.TAG")):
        return False
    top = repository.top_of(above)
    return top is None or any(_is_ignored(step, top, home) for step in _below(top, folder))


def _below(top: str, path: str) -> list[str]:
    return [step for step in files.lineage(path) if len(step) > len(top)]


def _is_ignored(folder: str, top: str, home: str) -> bool:
    """Reads only rules that spell the folder's name out. Any other leaves it to be surveyed."""
    if _lines(f"{folder}/.gitignore")[-1:] == ["*"]:  # as virtualenvs and caches mark themselves
        return True
    name = os.path.basename(folder)
    sources = [(base, f"{base}/.gitignore") for base in (*_below(top, folder)[1:], top)]
    sources.append((top, f"{repository.common_folder(repository.git_folder_of(top) or top)}/info/exclude"))
    for base, source in (*sources, (top, None)):
        for line in reversed(_lines(source or _user_rules(home))):
            rule = line.removeprefix("!").removesuffix("/**").removesuffix("/*").removesuffix("/")
            if rule in (name, f"**/{name}") or f"{base}/{rule.removeprefix('/')}" == folder:
                return not line.startswith("!")
    return False


def _lines(path: str) -> list[str]:
    text = (files.read(path) or b"").decode("utf-8-sig", "replace")
    return [line for line in map(str.rstrip, text.splitlines()) if line and line[0] != "#"]


def _user_rules(home: str) -> str:
    settings = repository.path_settings(repository.user_configs(home), home)
    named = [path for key, path in settings if key == "core.excludesfile" and path.startswith("/")]
    return named[-1] if named else f"{repository.config_folder(home)}/ignore"


def rules_for(secrets: Collection[str], workspace: str, home: str, writable: Collection[str]) -> bytes:
    """The user's own global ignore rules, and one for each secret, so that git passes over them."""
    rules = []
    for path in sorted(secrets):
        top = repository.top_of(os.path.dirname(path)) or workspace
        if beneath(path, top) and "\n" not in path:
            rules.append("".join("\\" + c if c in "\\*?[ " else c for c in path[len(top) :]))
    if not rules:
        return b""
    return users_rules(home, (workspace, *writable)) + os.fsencode("\n" + "\n".join(rules) + "\n")


def users_rules(home: str, writable: Collection[str]) -> bytes:
    own = _user_rules(home)
    # If commands could write it, it could be a link to a secret by now.
    trusted = not any(depth(step, writable) for step in files.trail(own))
    return (trusted and files.read(own)) or b""
