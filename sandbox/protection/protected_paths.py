"""What the brokers are told to protect, beside the names that they know. It only grows.

A command may remove a harmless setting and put it back later, so a path that was once named stays protected.
"""

import os
import re
import threading
from collections.abc import Callable, Iterable

from policies.paths import beneath, depth
from sandbox.common import files
from sandbox.git import repository
from sandbox.protection import referenced

# No link can come to lie on such a way: `..` is always a real folder, and the broker guards the rest by name.
_NESTED = r"\.git/(?:modules|worktrees)(?:/(?!\.\.?(?:/|$))[^/]+)+"


class ProtectedPaths:
    """Safe from any thread. `publish` takes the named paths and the routes."""

    def __init__(self, home: str, workspace: str, publish: Callable[[list[str], list[str]], None]) -> None:
        self.roots: tuple[str, ...] = ()  # every folder that any command could write
        self.tops: frozenset[str] = frozenset()  # work trees, and bare git folders
        self.paths: frozenset[str] = frozenset()  # named by something of the user's
        self.hooks: frozenset[str] = frozenset()  # those of them whose removal loosens
        self._home, self._workspace, self._publish = home, workspace, publish
        self._lock = threading.RLock()
        self._links: frozenset[str] = frozenset()
        self._routes: frozenset[str] = frozenset()  # no link and no other folder may take their place
        self._sources: dict[str, files.Stamp | None] = {}  # the files that were read
        self._readers: dict[str, set[str]] = {}  # of each, the tops that read it

    def update(self, roots: Iterable[str], tops: set[str], links: set[str]) -> bool:
        """Before each command. True if more is protected now."""
        with self._lock:
            roots = (*self.roots, *(root for root in roots if root not in self.roots))
            new_root, new_tops = roots != self.roots, tops - self.tops
            edited = [path for path, stamp in self._sources.items() if _stamp(path) != stamp]
            if not roots or not (new_root or new_tops or edited or links - self._links):
                return False
            self.roots, self.tops, self._links = roots, self.tops | tops, self._links | links
            self._sources |= {path: _stamp(path) for path in edited}
            # What is on PATH is judged once, or a program that is being installed again would count as new.
            environ = os.environ if new_root else {k: v for k, v in os.environ.items() if k != "PATH"}
            found = [
                referenced.of_links(self._links, roots),
                referenced.of_user(self._home, environ, self._workspace, roots),
            ]
            again = {*self.tops, self._workspace} if new_root else new_tops
            routes = []
            for top in again.union(*(self._readers.get(path, ()) for path in edited)):
                found.append(referenced.of_repository(top, self._home, roots))
                routes += self.routes_of(top, repository.pointer(f"{top}/.git", b"gitdir: "))
                for path in found[-1].sources:
                    self._readers.setdefault(path, set()).add(top)
            self._sources |= {p: _stamp(p) for each in found for p in each.sources if p not in self._sources}
            return self._add(found, routes)

    def add_top(self, top: str, git_folder: str, config: bytes | None = None) -> frozenset[str]:
        """For a `.git` or a config that is about to land. Returns the paths that this protects anew."""
        with self._lock:
            before = self.paths
            self._add(
                [referenced.of_repository(top, self._home, self.roots, git_folder=git_folder, config=config)],
                (),
            )
            return self.paths - before

    def add(self, paths: Iterable[str] = (), routes: Iterable[str] = ()) -> None:
        with self._lock:
            inside = frozenset(path for path in paths if depth(path, self.roots))
            self._add([referenced.Named(inside, frozenset(), frozenset())], routes)

    def named_in(self, top: str) -> frozenset[str]:
        """What git's settings name in a work tree, and so what any sandbox there protects."""
        return referenced.of_repository(top, self._home, [top]).paths

    def routes_of(self, top: str, target: str | None) -> list[str]:
        """What must stay in place for the `.git` file in `top` to keep leading to `target`."""
        if target is None:
            return []
        starts = "|".join([re.escape(top) + r"/(?:\.\./)*", *(re.escape(f"{root}/") for root in self.roots)])
        return [] if re.fullmatch(f"(?:{starts}){_NESTED}", target) else [top, *files.trail(target)]

    def _add(self, found: list[referenced.Named], routes: Iterable[str]) -> bool:
        before = self.paths, self._routes
        self.paths = self.paths.union(*(each.paths for each in found))
        self.hooks = self.hooks.union(*(each.hooks for each in found))
        self._routes = self._routes.union(r for r in routes if any(beneath(r, root) for root in self.roots))
        if before == (self.paths, self._routes):
            return False
        self._publish(list(self.paths), list(self._routes))
        return True


def _stamp(path: str) -> files.Stamp | None:
    try:
        return files.stamp(os.stat(path)) if os.access(path, os.F_OK) else None
    except OSError:
        return None
