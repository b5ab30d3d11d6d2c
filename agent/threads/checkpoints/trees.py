"""What a snapshot is made of. Paths are relative to the workspace, or absolute for a shared git folder."""

from collections.abc import Sequence
from typing import NamedTuple

FILE, LINK, FOLDER = "file", "link", "folder"
LEFT_OUT = "left out"  # it was there, and nothing is known of it or of what lies beneath it


class CheckpointError(Exception):
    """The message names the cause and the fix."""


class Conflict(CheckpointError):
    """Both the turn and the user changed these paths, and there was nobody to ask. Nothing was written."""

    def __init__(self, paths: list[str]) -> None:
        super().__init__(f"Changed again since the turn: {listed(paths)}. Nothing was restored.")
        self.paths = paths


class UndoResult(NamedTuple):
    redo: bool
    title: str | None = None  # the turn's; None if there was nothing to undo
    restored: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()  # conflicts that were left as the user has them
    skipped: tuple[tuple[str, str], ...] = ()  # each with its reason

    @property
    def summary(self) -> str:
        """For the user and the model. It holds file names, so whoever shows it escapes it."""
        if self.title is None:
            return f"Nothing to {'redo' if self.redo else 'undo'}."
        parts = {
            "Restored": self.restored,
            "Kept the later changes to": self.kept,
            "Not restored": [f"{path} ({why})" for path, why in self.skipped],
        }
        lines = [f"{label}: {listed(paths)}" for label, paths in parts.items() if paths]
        return "\n".join([f'{"Redid" if self.redo else "Undid"} the changes of "{self.title}".', *lines])


def listed(paths: Sequence[str], most: int = 20) -> str:
    return ", ".join(paths[:most]) + (f" and {len(paths) - most} more" if len(paths) > most else "")


class Entry(NamedTuple):
    kind: str
    mode: int = 0
    digest: bytes = b""  # of the content, the link's target or the folder's tree
    stamp: tuple[int, ...] | None = None  # while `lstat` still gives this, the file is not read again


Tree = dict[str, Entry]
UNKNOWN = Entry(LEFT_OUT)


class Change(NamedTuple):
    path: str
    old: Entry | None
    new: Entry | None


def kind_of(entry: Entry | None) -> str | None:
    return entry.kind if entry else None


def same(one: Entry | None, other: Entry | None) -> bool:
    """Folders are compared by mode alone: what is in them is compared path by path."""
    if one is None or other is None:
        return one is other
    return one[:2] == other[:2] and (one.kind == FOLDER or one.digest == other.digest)


def join(folder: str, name: str) -> str:
    return name if folder == "." else f"{folder}/{name}"


def repository_of(path: str) -> str | None:
    """The `.git` that `path` is or lies in."""
    head, found, _ = f"/{path}/".partition("/.git/")
    return f"{head}/.git"[1:] if found else None


def is_git_object(path: str) -> bool:
    """Whether `path` lies in a store whose files are named after their content, and so never change."""
    inside = path if path.startswith("/") else f"/{path}".partition("/.git")[2]
    head, found, rest = f"{inside}/".partition("/objects/")
    return bool(found and rest) and not rest.startswith("info/") and "/refs/" not in f"{head}/"
