"""A git folder is writable only where its whole work tree is, or a checkout could stop half way."""

import os

from policies.paths import beneath, depth, entries, unique
from policies.permissions import HIDDEN, Permissions
from sandbox.common import files
from sandbox.git import repository


class WorkTree:
    """The one that the workspace lies in, as it was before any command ran."""

    def __init__(self, permissions: Permissions) -> None:
        workspace, home = permissions.workspace, permissions.home
        top = repository.top_of(workspace)
        self.top = None if top is None or beneath(home, top) else top
        self._outer = repository.outer_git_folder(workspace, home)
        if self._outer and permissions._replace(readable=None).blocks_read(self._outer):
            self._outer = None

    def with_git_folder(self, permissions: Permissions) -> Permissions:
        """A linked worktree's or a submodule's lies outside it."""
        if not self._outer or not self.top:
            return permissions
        if permissions.blocks_write(self.top) is None and not beneath(self._outer, self.top):
            return permissions._replace(writable=unique((*permissions.writable, self._outer)))
        if permissions.readable is None:
            return permissions
        return permissions._replace(readable=unique((*permissions.readable, self._outer)))


def top_to_grant(path: str, permissions: Permissions) -> str | None:
    """For a write to the git folder from a subfolder of its work tree: the top of that."""
    top = repository.top_of(permissions.workspace)
    if not top or top == permissions.workspace or beneath(permissions.home, top):
        return None
    outer = repository.outer_git_folder(permissions.workspace, permissions.home)
    return top if outer and beneath(path, outer) and permissions.blocks_write(top) else None


def index_locks(git_folder: str, permissions: Permissions) -> dict[str, str]:
    """The lock of each of its indexes whose work tree commands cannot write, with that work tree."""
    common = repository.common_folder(git_folder)
    trees = {common: os.path.dirname(common)} if common.endswith("/.git") else {}
    for entry in entries(f"{common}/worktrees"):
        if back := repository.pointer(f"{entry.path}/gitdir"):
            trees[entry.path] = os.path.dirname(files.real(back))
    return {
        f"{folder}/index.lock": top
        for folder, top in trees.items()
        if permissions.blocks_write(top) and not permissions.blocks_write(folder, names=False)
    }


def pointers_outside(git_folder: str, permissions: Permissions) -> list[str]:
    """The `.git` file of each linked worktree that commands cannot write.

    They must see it, or git takes that worktree for deleted, and prunes its index and its HEAD. Commands can
    write `gitdir`, so a file counts only if all that it holds is the way back.
    """
    found = []
    for entry in entries(f"{repository.common_folder(git_folder)}/worktrees"):
        named = repository.pointer(f"{entry.path}/gitdir")
        if not named or not (path := files.real(named)).endswith("/.git"):
            continue
        if depth(path, permissions.writable) or permissions.blocks_read(path) == HIDDEN:
            continue
        if (back := repository.pointer(path, b"gitdir: ")) and files.real(back) == entry.path:
            found.append(path)
    return found
