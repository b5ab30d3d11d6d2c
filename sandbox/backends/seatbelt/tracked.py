"""Finds the protected paths that git may need to write: those that it tracks, or would add or stash.

Git carries on past a file that it cannot write, and the next commit then records the difference as the
user's. With no broker to roll it back, it must not start, so `Permissions.tracked` closes the index's lock.
Git itself lists the paths, confined like any command. Its answer can only close things.
"""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator

from policies.paths import beneath, unique
from policies.permissions import PROTECTED, Permissions
from policies.tables.protected import AUTO_RUN, AUTO_RUN_ENDINGS
from sandbox.common import files
from sandbox.git import repository
from sandbox.secrets import git_rules

MAX_COMMITS = 1000  # before HEAD; and as many refs
SECONDS = 10  # after which the index stays closed until it is granted
_SCRIPT = f"""
git rev-parse --git-dir >/dev/null || exit 0  # without a working git, nothing can stop half way
git -c core.fsmonitor= ls-files -z -c -o --exclude-standard --exclude-from=/dev/stdin -- "$@" || exit
head=$(git rev-parse -q --verify HEAD)
{{
  git rev-list --no-walk --all | sed -n "1,{MAX_COMMITS}s/\\$/ $head/p"
  [ -z "$head" ] || git rev-list -n {MAX_COMMITS} HEAD
}} | git diff-tree --stdin -z -r -m --root --name-only --no-commit-id -- "$@"
"""
_SIGNS = ("index", "HEAD", "logs/HEAD", "FETCH_HEAD")  # one changes when git learns of new paths


class Tracked:
    def __init__(self, wrap: Callable[[Permissions], list[str]]) -> None:
        self._wrap = wrap
        self._answers: dict[
            str, tuple[object, list[str] | None]
        ] = {}  # by work tree, after what they rest on

    def add_to(self, permissions: Permissions) -> Permissions:
        pairs: list[tuple[str, str]] = []
        closed: list[str] = []
        plain = permissions._replace(tracked=())
        for top in unique(_tops(plain)):
            folder = repository.git_folder_of(top)
            if folder is None or plain.blocks_write(lock := f"{folder}/index.lock"):
                continue
            names = self._names(plain, top, folder)
            if names is None:
                closed.append(f"{folder}/index")
                pairs.append((lock, closed[-1]))
            paths = (_outermost_protected(os.path.normpath(f"{top}/{name}"), plain) for name in names or ())
            pairs += ((lock, path) for path in dict.fromkeys(paths) if path)
        return permissions._replace(protected=unique((*plain.protected, *closed)), tracked=tuple(pairs))

    def _names(self, permissions: Permissions, top: str, folder: str) -> list[str] | None:
        specs = [f":(icase)*{name}{rest}" for name in (*AUTO_RUN, *AUTO_RUN_ENDINGS) for rest in ("", "/*")]
        inside = (path[len(top) + 1 :] for path in permissions.protected if path.startswith(f"{top}/"))
        specs += (f":(icase,literal){name}" for name in inside if ".git" not in name.split("/"))
        if beneath(permissions.home, top):
            specs.append(f":(literal){os.path.relpath(permissions.home, top)}")
        basis = specs, [(status := files.look(f"{folder}/{name}")) and files.stamp(status) for name in _SIGNS]
        if top not in self._answers or self._answers[top][0] != basis:
            self._answers[top] = basis, self._ask_git(permissions, top, specs)
        return self._answers[top][1]

    def _ask_git(self, permissions: Permissions, top: str, specs: list[str]) -> list[str] | None:
        command = [*self._wrap(permissions), "/bin/sh", "-c", _SCRIPT, "sh", *specs]
        environment = {"PATH": os.environ.get("PATH", os.defpath), "GIT_NO_LAZY_FETCH": "1"}
        with tempfile.TemporaryFile() as rules, tempfile.TemporaryFile() as listed:
            rules.write(git_rules.users_rules(permissions.home, permissions.writable))
            rules.seek(0)
            with subprocess.Popen(
                command,
                cwd=top,
                env=environment,
                stdin=rules,
                stdout=listed,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            ) as git:
                try:
                    git.wait(SECONDS)
                except subprocess.TimeoutExpired:
                    os.killpg(git.pid, signal.SIGKILL)
            listed.seek(0)
            names = listed.read(files.SMALL)
        whole = git.returncode == 0 and len(names) < files.SMALL
        return sorted(set(os.fsdecode(names).split("\0")[:-1])) if whole else None


def _tops(permissions: Permissions) -> Iterator[str]:
    yield from filter(None, map(repository.top_of, permissions.writable))
    for path in permissions.protected:
        if path.endswith(("/.git", "/.git/config")):
            yield path.rpartition("/.git")[0]


def _outermost_protected(path: str, permissions: Permissions) -> str | None:
    """One grant is to open a protected folder, not one for each file in it."""
    found = None
    for step in files.lineage(path):
        if permissions.blocks_write(step) != PROTECTED:
            break
        found = step
    return found
