"""Where each worktree is, what it is a copy of, and the permissions that hold in it."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from agent.config import store
from policies import Environment, Permissions, PolicyError
from policies.environment import command_environment
from policies.paths import agent_home, beneath, depth, entries, unique, user_home
from policies.tables import editable
from sandbox.secrets.git_rules import is_skipped

_FOLDER = "/agent/worktrees/"  # in the user's data folder: commands cannot work in the agent's home
_SEARCH_PATHS = ("PATH", "VIRTUAL_ENV", "PYTHONPATH", "NODE_PATH")


class Checkout(NamedTuple):
    """A worktree's record. It outlives the files, so that a thread that worked there can be resumed."""

    id: str
    path: str  # the top of the copy
    source: str  # the top of the project that it copies
    workspace: str  # the folder in `source` where the user started
    objects: str | None  # the source's git objects, which the copy's repository borrows
    dependencies: Sequence[str] = ()  # the source's virtualenvs and `node_modules`, which it borrows too
    task: str = ""  # a subagent's, which has no stored thread to say it

    @property
    def state(self) -> str:
        """Our folder for it, which no command can reach."""
        return os.path.join(agent_home(), "worktrees", self.id)

    @property
    def created(self) -> float:
        return os.path.getmtime(f"{self.state}/record.json")

    def inside(self, path: str) -> str:
        """The copy's counterpart of a path in the source. Any other path stays as it is."""
        return self.path + path[len(self.source) :] if beneath(path, self.source) else path

    def outside(self, path: str) -> str:
        return self.source + path[len(self.path) :]

    def confine(self, permissions: Permissions) -> Permissions:
        """The source's permissions, with the copy in the source's place, and the source itself hidden."""

        def moved(paths: tuple[str, ...]) -> tuple[str, ...]:
            return unique(map(self.inside, paths))

        # Commands of other threads can write the source, so no program in it is trusted to run outside.
        others_write = unique((*permissions.others_write, self.source))
        permissions = permissions._replace(
            workspace=self.inside(permissions.workspace),
            others_write=others_write,
            environment=self._environment(permissions),
        )
        if not permissions.confined:
            return permissions
        venv = os.environ.get("VIRTUAL_ENV", "")
        lent = [*self.dependencies, *([venv] if beneath(os.path.dirname(venv), self.source) else [])]
        lent = [path for path in lent if not permissions.blocks_read(path)] + [self.objects or ""]
        lent = [path for path in lent if os.path.isdir(path) and os.path.realpath(path) == path]  # not a link
        # Secrets are masked in these as in the source, where dependency folders are not searched.
        searched = (path for path in lent if path != self.objects and not is_skipped(path, permissions.home))
        return permissions._replace(
            searched=(*moved(permissions.searched), *searched),
            writable=moved(permissions.writable),
            protected=(*moved(permissions.protected), *lent),  # a writable folder may lie above the source
            unprotected=moved(permissions.unprotected),
            hidden=(
                *moved(permissions.hidden),
                self.source,
                *(p for p in permissions.hidden if depth(p, lent)),
            ),
            revealed=(*moved(permissions.revealed), *lent),
            readable=permissions.readable and moved((*permissions.readable, self.source)),
            caches=tuple(path for path in permissions.caches if not beneath(path, self.source)),
            links=tuple(pair for pair in permissions.links if not beneath(pair[1], self.source)),
            kept_home="",
        )

    def _environment(self, permissions: Permissions) -> Environment:
        """What led programs to the source's code leads them to the copy's."""
        chosen = dict(permissions.environment.set)
        given = command_environment(permissions, os.environ)
        paths = {name: given[name].split(os.pathsep) for name in _SEARCH_PATHS if name in given}
        venv = given.get("VIRTUAL_ENV")
        # An active virtualenv that has no counterpart is used where it is.
        stays = [venv] if venv and venv not in self.dependencies else []
        moved = {name: [p if depth(p, stays) else self.inside(p) for p in paths[name]] for name in paths}
        # So is a Python outside the project, which may have the source as an editable install.
        prefixes = [os.path.dirname(path) for path in paths.get("PATH", ()) if os.path.isabs(path)]
        prefixes = [path for path in unique(prefixes) if not depth(path, self.dependencies)]
        roots = editable.import_roots((*prefixes, f"{permissions.home}/.local/lib"), permissions.home)
        if own := [self.inside(path) for path in roots if beneath(path, self.source)]:
            moved["PYTHONPATH"] = list(unique((*moved.get("PYTHONPATH", ()), *own)))
        chosen |= {name: os.pathsep.join(moved[name]) for name in moved if moved[name] != paths.get(name)}
        return permissions.environment._replace(set=tuple(chosen.items()))


def add(source: str, workspace: str, objects: str | None, dependencies: Sequence[str], task: str) -> Checkout:
    data = os.environ.get("XDG_DATA_HOME", "")
    data = os.path.realpath(data if os.path.isabs(data) else f"{user_home()}/.local/share")
    if beneath(data, source):
        raise PolicyError(f"A worktree of {source} would lie inside it. Start in a project's folder.")
    name = os.urandom(4).hex()
    path = f"{data}{_FOLDER}{name}/{os.path.basename(source)}"
    checkout = Checkout(name, path, source, workspace, objects, dependencies, task)
    try:
        store.write_json(f"{checkout.state}/record.json", checkout._asdict())
    except OSError as error:
        raise PolicyError(f"Cannot write {checkout.state}: {error.strerror}.") from None
    return checkout


def read(name: str) -> Checkout | None:
    path = os.path.join(agent_home(), "worktrees", name, "record.json")
    try:
        return Checkout(**record) if (record := store.read_json(path)) else None
    except TypeError:
        raise store.damaged(path) from None


def holding(path: str) -> Checkout | None:
    """The worktree that a resolved path lies in."""
    _, found, rest = path.partition(_FOLDER)
    checkout = read(rest.partition("/")[0]) if found else None
    return checkout if checkout and beneath(path, checkout.path) else None


def original(path: str) -> str:
    """The path in the user's own checkout that this one stands for."""
    while checkout := holding(path):
        path = checkout.outside(path)
    return path


def existing(project: str | None = None) -> list[Checkout]:
    """All, or one project's. Oldest first."""
    found = filter(None, (read(entry.name) for entry in entries(f"{agent_home()}/worktrees")))
    there = (checkout for checkout in found if os.path.isdir(checkout.path))
    there = (checkout for checkout in there if project in (None, original(checkout.source)))
    return sorted(there, key=lambda checkout: checkout.created)
