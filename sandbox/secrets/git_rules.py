"""Which dependency folders git ignores, and the rules that keep it from committing a stand-in."""

import os
from collections.abc import Collection

from policies.detection import MASK
from policies.paths import beneath, depth
from policies.tables.protected import PACKAGE_FOLDERS
from sandbox.common import files
from sandbox.git import repository

# Large, and filled by tools.
DEPENDENCY_FOLDERS = PACKAGE_FOLDERS | {
    *("target", "__pycache__", ".tox", ".nox", ".mypy_cache", ".gradle", "bower_components", ".venv"),
}

# Git's filter for the names of masked files. A stand-in counts as unchanged if its file is tracked, and
# cannot be added if not. A file of the same name in another repository passes.
FILTER = f"""\
grep -qs -e {MASK} -- "$1" || exec cat
git cat-file blob ":./$1" 2>/dev/null && exit
echo "$1 is a stand-in for a secret file, so it cannot be committed or stashed. Leave it out." >&2
exit 1
""".encode()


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
    """Reads only rules that spell the folder's name out. Any other leaves it to be scanned."""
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


def _user_rules(home: str, key: str = "core.excludesfile", default: str = "ignore") -> str:
    settings = repository.path_settings(repository.user_configs(home), home)
    named = [path for found, path in settings if found == key and path.startswith("/")]
    return named[-1] if named else f"{repository.config_folder(home)}/{default}"


def _patterns(secrets: Collection[str], workspace: str) -> list[str]:
    patterns = []
    for path in sorted(secrets):
        top = repository.top_of(os.path.dirname(path)) or workspace
        if beneath(path, top) and "\n" not in path:
            patterns.append("".join("\\" + c if c in "\\*?[ " else c for c in path[len(top) :]))
    return patterns


def attributes_for(masked: Collection[str], workspace: str, home: str, writable: Collection[str]) -> bytes:
    """The user's own global attributes, and FILTER for each masked file: `git add -f` ignores no file."""
    lines = [pattern.replace("\\ ", "?") + " filter=stand-in\n" for pattern in _patterns(masked, workspace)]
    if not lines:
        return b""
    own = _trusted(_user_rules(home, "core.attributesfile", "attributes"), (workspace, *writable))
    return own + os.fsencode("\n" + "".join(lines))


def rules_for(secrets: Collection[str], workspace: str, home: str, writable: Collection[str]) -> bytes:
    """The user's own global ignore rules, and one for each secret, so that git passes over them."""
    rules = _patterns(secrets, workspace)
    if not rules:
        return b""
    return users_rules(home, (workspace, *writable)) + os.fsencode("\n" + "\n".join(rules) + "\n")


def users_rules(home: str, writable: Collection[str]) -> bytes:
    return _trusted(_user_rules(home), writable)


def _trusted(own: str, writable: Collection[str]) -> bytes:
    # If commands could write it, it could be a link to a secret by now.
    trusted = not any(depth(step, writable) for step in files.trail(own))
    return (trusted and files.read(own)) or b""
