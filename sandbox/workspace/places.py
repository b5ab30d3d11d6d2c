"""What each path in the writable folders is to git, to editors and to shells."""

import stat
from typing import Literal

from policies.protected import AUTO_RUN, home_entry, is_protected_name

Role = Literal["config", "hooks", "hook", "commondir", "gitdir", "pointer", "auto-run", "passage", "rebase"]

SETTINGS_FOLDERS = frozenset(name.partition("/")[0] for name in AUTO_RUN if "/" in name)
_GIT_ROLES: dict[str, Role] = {
    "config": "config",
    "config.worktree": "config",
    "hooks": "hooks",
    "commondir": "commondir",
    "gitdir": "gitdir",
}
_GIT_PASSAGES = ("modules", "worktrees", "rebase-merge", "index")
_REBASE_FILES = ("git-rebase-todo", "strategy")


class Places:
    def __init__(self, home: str) -> None:
        self.git_folders: set[str] = set()  # by their looks, whatever their names
        self.guarded: dict[str, Role] = {}  # folders, with the role of what is in them
        self.wanted: set[str] = set()  # guarded because a setting or a link leads there
        self.passages: set[str] = set()  # where a link would redirect a guarded path
        self._home = home

    def role(self, path: str, mode: int) -> Role | None:
        """None for an ordinary path. Letter case is ignored, as some filesystems ignore it."""
        folder, _, name = path.rpartition("/")
        above, _, parent = folder.rpartition("/")
        name, parent = name.lower(), parent.lower()
        if folder in self.guarded:
            return self.guarded[folder]
        if folder in self.git_folders and name in _GIT_ROLES:
            return _GIT_ROLES[name]
        if path in self.wanted or (folder == self._home and home_entry(path, folder)):
            return "auto-run"
        if name == ".git":
            return None if stat.S_ISDIR(mode) else "pointer"
        if above in self.git_folders and parent == "rebase-merge" and name in _REBASE_FILES:
            return "rebase"
        if (name in AUTO_RUN or f"{parent}/{name}" in AUTO_RUN) and is_protected_name(path):
            return "auto-run"
        leads_on = stat.S_ISLNK(mode) and (
            path in self.passages
            or (name in SETTINGS_FOLDERS and is_protected_name(f"{folder}/.agent"))
            or (folder in self.git_folders and name in _GIT_PASSAGES)
            or (above in self.git_folders and parent in _GIT_PASSAGES)
        )
        return "passage" if leads_on else None

    def is_special(self, folder: str) -> bool:
        """Whether even a plain file with a plain name can have a role in this folder."""
        name = folder.rpartition("/")[2].lower()
        known = folder in self.git_folders or folder in self.guarded or folder in self.passages
        return known or name in SETTINGS_FOLDERS or name == "rebase-merge" or folder == self._home
