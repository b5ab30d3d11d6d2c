"""What git would say of a path, worked out from its files. Git itself is never run."""

import os
from bisect import bisect_left
from functools import cached_property
from typing import TYPE_CHECKING, Any

from policies.paths import beneath
from sandbox.common import files
from sandbox.git import gitindex, repository
from sandbox.journal.descriptors import Folders

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_STARS = 5  # matching backtracks once a star, and the sandbox can write the patterns
MAX_SEARCHES = 50  # of an index's bytes, after which parsing it is cheaper


class Index:
    """Paths are absolute, and `top` is the work tree's."""

    def __init__(self, top: str) -> None:
        self._top, self._git = top.rstrip("/") + "/", repository.git_folder_of(top)
        self._mentions: dict[bytes, bool] = {}

    @cached_property
    def _data(self) -> bytes:
        return (self._git and files.read(f"{self._git}/index", gitindex.MAX_BYTES)) or b""

    @cached_property
    def _paths(self) -> list[bytes]:
        size = gitindex.id_size(repository.common_folder(self._git)) if self._git else 0
        try:
            return [name for _, name in gitindex.entries(self._data, size)]
        except (ValueError, IndexError):
            return []  # It is cut short, so nothing counts as tracked.

    def tracks(self, path: str) -> bool:
        """Whether `path`, or anything beneath it, is tracked."""
        name = os.fsencode(path.removeprefix(self._top))
        if (last := os.path.basename(name)) not in self._mentions:
            # Most ignored names occur nowhere in the index, which saves parsing it. Version 4 splits names.
            whole = self._data[7:8] != b"\4" and len(self._mentions) < MAX_SEARCHES
            self._mentions[last] = not whole or any(last + end in self._data for end in (b"/", b"\0"))
        if not self._mentions[last]:
            return False
        places = [bisect_left(self._paths, key) for key in (name, name + b"/")]
        return any(
            (found + b"/").startswith(name + b"/") for at in places for found in self._paths[at : at + 1]
        )


class Ignores:
    """The `.gitignore` of one folder, and those of the folders above it."""

    def __init__(self, folder: str, text: bytes, outer: "Ignores | None") -> None:
        self._folder, self._text, self._outer = folder.rstrip("/") + "/", text, outer

    @cached_property
    def _patterns(self) -> "GitIgnoreSpec":
        from pathspec import GitIgnoreSpec

        usable: list[Any] = []
        for line in self._text.decode("utf-8-sig", "surrogateescape").splitlines():
            try:
                if line.replace("**", "*").count("*") <= MAX_STARS:
                    usable += GitIgnoreSpec.from_lines([line]).patterns
            except ValueError:
                continue  # git skips a malformed pattern too
        return GitIgnoreSpec(usable)

    def match(self, path: str) -> bool:
        """A folder's path ends in a slash."""
        verdict = self._patterns.check_file(path.removeprefix(self._folder)).include
        return verdict if verdict is not None else bool(self._outer and self._outer.match(path))


class Shown:
    """Which paths of a workspace `git status` would show, by the files as they are now."""

    def __init__(self, workspace: str, folders: Folders) -> None:
        self._workspace, self._folders = workspace, folders
        self.top = repository.top_of(workspace) or workspace
        # For each folder: the rules in it, the index, and the ignored folder that it lies in.
        self._rules: dict[str, tuple[Ignores | None, Index, str | None]] = {}
        self._rules[self.top] = self._with_ignores(self.top, None), Index(self.top), None
        if self._rules_in(workspace)[2]:  # as in a repository of dotfiles, which it is no part of
            self._rules[workspace] = self._with_ignores(workspace, None), self._rules[self.top][1], None

    def hidden_by(self, path: str, *, is_folder: bool = False) -> str | None:
        """The outermost ignored path that covers it, or itself if it is outside. None if git shows it."""
        if not beneath(path, self._workspace):
            return path
        if path == self._workspace:
            return None
        ignores, index, top = self._rules_in(os.path.dirname(path))
        if top and not index.tracks(top):
            return top
        ignored = top or (ignores and ignores.match(path + "/" * is_folder))
        return (top or path) if ignored and not index.tracks(path) else None

    def tracks(self, path: str) -> bool:
        return self._rules_in(os.path.dirname(path))[1].tracks(path)

    def _rules_in(self, folder: str) -> tuple[Ignores | None, Index, str | None]:
        if folder not in self._rules:
            ignores, index, top = self._rules_in(os.path.dirname(folder))
            top = top or (folder if ignores and ignores.match(f"{folder}/") else None)
            if not top and self._read(f"{folder}/.git/HEAD"):
                ignores, index = None, Index(folder)
            self._rules[folder] = ignores if top else self._with_ignores(folder, ignores), index, top
        return self._rules[folder]

    def _with_ignores(self, folder: str, outer: Ignores | None) -> Ignores | None:
        text = self._read(f"{folder.rstrip('/')}/.gitignore")
        return Ignores(folder, text, outer) if text else outer

    def _read(self, path: str) -> bytes:
        try:
            return self._folders.read(path)
        except OSError:
            return b""
