"""Where the workspace lies in a repository, when that is not simply at the top of its own."""

import os
from typing import NamedTuple

from agent.threads.checkpoints.folders import READ_FILE, opened
from agent.threads.checkpoints.ignores import Ignores, Index
from agent.threads.checkpoints.store import CHUNK, Store
from agent.threads.checkpoints.trees import FILE


class Checkout(NamedTuple):
    top: str = ""
    lead: str = ""  # from the top down to the workspace, with a final slash
    git: str = ""  # this work tree's git folder. Only ever looked up in a snapshot, never opened.

    def rules(self, store: Store, snapshot: bytes) -> tuple[Ignores | None, Index]:
        """The `.gitignore` files above the workspace, and the index."""
        ignores, names = None, self.lead.split("/")
        for depth in range(len(names) - 1):
            if text := _read(os.path.join(self.top, *names[:depth], ".gitignore")):
                ignores = Ignores(store, ".", store.put(text), ignores, "/".join(names[depth:]))
        index = store.lookup(snapshot, f"{self.git}/index") if self.git else None
        # A workspace that is itself ignored, as in a repository of dotfiles, is no part of that repository.
        return None if ignores and ignores.match("") else ignores, Index(store, ".", index, self.lead)


def find_checkout(workspace: str) -> Checkout:
    top = workspace
    while not (os.path.isfile(git := os.path.join(top, ".git")) or os.path.exists(f"{git}/HEAD")):
        if top == "/":
            return Checkout()
        top = os.path.dirname(top)
    if (pointer := _read(git)).startswith(b"gitdir: ") and b"\0" not in pointer:
        git = os.path.realpath(os.path.join(top, os.fsdecode(pointer[8:].strip())))
    elif top == workspace:
        return Checkout()
    return Checkout(top, "" if top == workspace else f"{os.path.relpath(workspace, top)}/", git)


def state_of(store: Store, snapshots: tuple[bytes, ...], git: str) -> list[str]:
    """The paths, each with all beneath it, that only the work tree with this git folder writes."""
    linked = os.path.basename(os.path.dirname(git)) == "worktrees"
    common = os.path.dirname(os.path.dirname(git)) if linked else git
    paths = [git] if linked else [f"{git}/{name}" for name in _OWN_NAMES]
    for snapshot in snapshots:
        head = store.lookup(snapshot, f"{git}/HEAD")
        text = os.fsdecode(store.read(head.digest)).strip() if head and head.kind == FILE else ""
        if text.startswith("ref: refs/heads/"):
            paths += [f"{common}/{text[5:]}", f"{common}/logs/{text[5:]}"]
    return paths


# What a main work tree keeps at the top of the git folder, where a linked one has a folder of its own.
_OWN_NAMES = (
    *("HEAD", "ORIG_HEAD", "MERGE_HEAD", "MERGE_MSG", "MERGE_MODE", "CHERRY_PICK_HEAD", "REVERT_HEAD"),
    *("REBASE_HEAD", "index", "logs/HEAD", "rebase-merge", "rebase-apply", "sequencer"),
)


def _read(path: str) -> bytes:
    try:
        with opened(path, READ_FILE, None) as file:
            return os.read(file, CHUNK)
    except OSError:
        return b""
