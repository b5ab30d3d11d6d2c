"""What a history tells its callers. Paths are relative to the workspace, or absolute outside it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple


class UndoError(Exception):
    """The message names the cause and the fix."""


class Conflict(UndoError):
    """Undo has to ask, and there was nobody to ask. Nothing was written."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        parts = [f"{why.capitalize()}: {listed(paths)}." for why, paths in _by_reason(reasons).items()]
        super().__init__(" ".join([*parts, "Nothing was undone."]))
        self.paths = list(reasons)


class UndoResult(NamedTuple):
    redo: bool
    title: str | None = None  # the turn's; None if there was nothing to undo
    restored: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()  # conflicts that were left as the user has them
    skipped: tuple[tuple[str, str], ...] = ()  # each with its reason
    removed: tuple[str, ...] = ()
    moved: tuple[tuple[str, str], ...] = ()  # from, and to
    conflicts: tuple[tuple[str, str], ...] = ()  # in a dry run: what undo would ask about, and why
    passed: int = 0  # later turns that had changed no file
    scanned: bool = False  # the changes were found by comparing scans, so anyone may have made them
    dry_run: bool = False
    held: tuple[str, ...] = ()  # files whose committed changes stay, as the user kept the commits

    @property
    def summary(self) -> str:
        """For the user and the model. It holds file names, so whoever shows it escapes it."""
        verb = "redo" if self.redo else "undo"
        if self.title is None:
            return f"Nothing to {verb}."
        moved = [f"{source} to {target}" for source, target in self.moved]
        labels = ("Restore", "Remove", "Move") if self.dry_run else ("Restored", "Removed", "Moved")
        parts: dict[str, Sequence[str]] = dict(zip(labels, (self.restored, self.removed, moved), strict=True))
        parts["Kept your changes to"] = self.kept
        parts["The commits that you kept stay, and so do their changes to"] = self.held
        parts |= {f"Ask about ({why})": paths for why, paths in _by_reason(dict(self.conflicts)).items()}
        parts |= {f"Not undone ({why})": paths for why, paths in _by_reason(dict(self.skipped)).items()}
        lines = [f"{label}: {listed(paths)}" for label, paths in parts.items() if paths]
        lines = lines or ["Its changes are gone already."]
        untouched = (path for path in self.kept if ".git/refs/heads/" in path and path not in self.restored)
        if branches := [path.partition(".git/refs/heads/")[2] for path in untouched]:
            lines.append(f"No commit was taken off {listed(branches)}. To take one back, use `git revert`.")
        if self.passed:
            lines.append(
                f"Passed over {self.passed} later turn{'s' * (self.passed > 1)} that changed no file."
            )
        if self.scanned and self.dry_run:
            lines.append("These were found by comparing two scans, so some may be your own changes.")
        opening = f"Would {verb}" if self.dry_run else "Redid" if self.redo else "Undid"
        return "\n".join([f'{opening} the changes of "{self.title}".', *lines])


Resolve = Callable[[dict[str, str]], bool]  # given the conflicts and their reasons; True overwrites
Confirm = Callable[[UndoResult], bool]  # given the dry run; False stops


class Changed(NamedTuple):
    """What a turn changed."""

    paths: tuple[str, ...] = ()
    unseen: tuple[str, ...] = ()  # changes that `git status` does not show
    commands: tuple[
        tuple[str, tuple[str, ...]], ...
    ] = ()  # each command, with the paths that it changed last


def listed(paths: Sequence[str], most: int = 20) -> str:
    return ", ".join(paths[:most]) + (f" and {len(paths) - most:,} more" if len(paths) > most else "")


def shown(path: str, workspace: str) -> str:
    return "." if path == workspace else path.removeprefix(workspace.rstrip("/") + "/")


def _by_reason(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for path, why in reasons.items():
        grouped.setdefault(why, []).append(path)
    return grouped
