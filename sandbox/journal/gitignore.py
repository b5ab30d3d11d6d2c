"""What git would say of a path, worked out from its files. Git itself is never run."""

import glob
import os
import re
from bisect import bisect_left
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from policies.paths import beneath
from sandbox.common import files
from sandbox.git import gitindex, repository
from sandbox.journal.descriptors import Folders

MAX_PATTERN = 1000  # characters. Longer ones are skipped, as compiling one can take quadratic time.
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
            return [name for _, name, _ in gitindex.entries(self._data, size)]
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


class Pattern(NamedTuple):
    """One line of a `.gitignore`.

    Commands write these, so names are matched by `fnmatch`, which never backtracks. The libraries for this
    format make a regular expression of the line, and `*a*a*a*a*b` then takes minutes for one long name.
    """

    folder: str  # that holds the file, with a last slash
    parts: list[str]  # one for each name of a path, or `**` for any number
    anchored: bool  # else it matches the last name alone
    folders_only: bool
    negated: bool

    def matches(self, path: str, is_folder: bool) -> bool:
        if self.folders_only and not is_folder:
            return False
        if not self.anchored:
            return fnmatchcase(path.rpartition("/")[2], self.parts[0])
        names = path.removeprefix(self.folder).split("/")
        counts = [0]  # each number of names that the parts so far can match
        for part in self.parts:
            if part == "**" and counts:
                counts = list(range(counts[0], len(names) + 1))
            else:
                counts = [n + 1 for n in counts if n < len(names) and fnmatchcase(names[n], part)]
        return len(names) in counts


def _parse(folder: str, line: str) -> Pattern:
    text = line.rstrip(" ")
    if text.endswith("\\") and text != line:
        text += " "  # An escaped space stays.
    folders_only, negated = text.endswith("/"), text.startswith("!")
    text = text.removeprefix("!").removesuffix("/").replace("[^", "[!")
    anchored = "/" in text
    text = re.sub(r"\\(.)", lambda escaped: glob.escape(escaped[1]), text.removeprefix("/"))
    if text.endswith("/**"):
        text += "/*"  # all that is inside, and not the folder itself
    return Pattern(folder, text.split("/"), anchored, folders_only, negated)


class _Rules(NamedTuple):
    """What applies in one folder."""

    patterns: tuple[Pattern, ...]  # the last that matches decides
    tracked: Index
    ignored_root: str | None = None  # the outermost ignored folder that this one is, or lies in

    def ignores(self, path: str, is_folder: bool) -> bool:
        return next((not p.negated for p in reversed(self.patterns) if p.matches(path, is_folder)), False)


class Shown:
    """Which paths of a workspace `git status` would show, by the files as they are now."""

    def __init__(self, workspace: str, folders: Folders) -> None:
        self._workspace, self._folders = workspace, folders
        self.top = repository.top_of(workspace) or workspace
        index = Index(self.top)
        self._rules = {self.top: _Rules(self._patterns_in(self.top), index)}
        if self._rules_in(workspace).ignored_root:  # as in a repository of dotfiles, which it is no part of
            self._rules[workspace] = _Rules(self._patterns_in(workspace), index)

    def hidden_by(self, path: str, *, is_folder: bool = False) -> str | None:
        """The outermost ignored path that covers it, or itself if it is outside. None if git shows it."""
        if not beneath(path, self._workspace):
            return path
        if path == self._workspace:
            return None
        rules = self._rules_in(os.path.dirname(path))
        root = rules.ignored_root
        if root and not rules.tracked.tracks(root):
            return root
        ignored = root or rules.ignores(path, is_folder)
        return (root or path) if ignored and not rules.tracked.tracks(path) else None

    def tracks(self, path: str) -> bool:
        return self._rules_in(os.path.dirname(path)).tracked.tracks(path)

    def _rules_in(self, folder: str) -> _Rules:
        unknown = []
        while folder not in self._rules and folder != "/":
            unknown.append(folder)
            folder = os.path.dirname(folder)
        rules = self._rules[folder]
        for folder in reversed(unknown):
            if rules.ignored_root or rules.ignores(folder, True):
                rules = rules._replace(ignored_root=rules.ignored_root or folder)
            elif self._read(f"{folder}/.git/HEAD"):  # a repository of its own
                rules = _Rules(self._patterns_in(folder), Index(folder))
            else:
                rules = rules._replace(patterns=rules.patterns + self._patterns_in(folder))
            self._rules[folder] = rules
        return rules

    def _patterns_in(self, folder: str) -> tuple[Pattern, ...]:
        folder = folder.rstrip("/") + "/"
        text = self._read(f"{folder}.gitignore").decode("utf-8-sig", "surrogateescape")
        lines = text.replace("\r\n", "\n").split("\n")
        return tuple(
            _parse(folder, line) for line in lines if 0 < len(line) <= MAX_PATTERN and line[0] != "#"
        )

    def _read(self, path: str) -> bytes:
        try:
            return self._folders.read(path, files.SMALL)
        except OSError:
            return b""
