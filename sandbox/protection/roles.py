"""Says why a path is protected, from its name and from the folders around it.

The broker and the agent both use this, so it imports little.
"""

from __future__ import annotations

from policies.paths import depth
from policies.tables.protected import AUTO_RUN, GIT_DATA, PACKAGE_FOLDERS, auto_run_end
from sandbox.git.recognise import exists as exists
from sandbox.git.recognise import is_git_folder as is_git_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container
    from typing import Literal

    # "named": something of the user's names it. "link": harmless but for a symlink, which would redirect.
    # "output": the same, as git writes to it.
    Role = Literal[
        "masked config",  # git's config while it has a stand-in, so that the agent must make the change
        "catch up",  # no file: a watcher waits until the agent has masked what the user just saved
        "config",
        "hook",
        "pointer",
        "commondir",
        "todo",
        "strategy",
        "settings",
        "named",
        "link",
        "output",
    ]

# What git obeys in a git folder, beside `hooks`.
GIT_FILES: dict[str, Role] = {
    "config": "config",
    "config.worktree": "config",
    "commondir": "commondir",
    "rebase-merge/git-rebase-todo": "todo",
    "rebase-merge/strategy": "strategy",
    "sequencer/opts": "strategy",
}
LOCK = ".lock"  # git writes NAME.lock and renames it, so the user's own git could put one in place
GIT_FOLDER_MARKERS = frozenset(
    {"head", "objects", "refs", "commondir", "worktrees"}
)  # they make a git folder of any
_NESTED = ("modules", "worktrees")  # hold the git folders of submodules and of worktrees
_GIT_HOLDERS = frozenset({*_NESTED, *(name.partition("/")[0] for name in GIT_FILES if "/" in name)})
_HOLDERS = frozenset(name.partition("/")[0] for name in AUTO_RUN if "/" in name)
# Git follows a link when it writes a file in one of these, or in the git folder itself.
OUTPUTS = frozenset(
    {"logs", "refs", "reftable", "info", "rebase-apply", "rebase-merge", "sequencer", "rr-cache"}
)

# A path has no role unless one of its names is here, or ends as an entry of AUTO_RUN_ENDINGS does.
NOTABLE = frozenset(
    {".git", "hooks", *GIT_FOLDER_MARKERS, *_GIT_HOLDERS}
    | {part for name in AUTO_RUN for part in name.split("/")}
    | {name.rpartition("/")[2] + ending for name in GIT_FILES for ending in ("", LOCK)}
)


def is_nested_git_folder(names: list[str]) -> bool:
    """Whether these case-folded names lead to where git keeps a submodule's or a worktree's git folder."""
    return any(
        name == ".git" and names[at + 1] in _NESTED and GIT_DATA.isdisjoint(names[at + 3 :])
        for at, name in enumerate(names[:-2])
    )


def is_git_by_name(names: list[str]) -> bool:
    """The user's own git would finish such a folder, and obey what it found there."""
    return names[-1] == ".git" or is_nested_git_folder(names)


def is_git_output(place: str) -> bool:
    """Whether a link at `place` could have the user's git write to some other file, such as its config."""
    parts, names = place.split("/"), place.casefold().split("/")
    ends = [len(names) - 1, *(at for at, name in enumerate(names) if name in OUTPUTS)]
    return any(is_git_by_name(names[:end]) or is_git_folder("/".join(parts[:end])) for end in ends)


def role_of(place: str, link: bool = False) -> tuple[Role, str] | None:
    """The role of a file at `place`, and the entry that gives it. `link`: the file is a symlink."""
    parts = place.split("/")
    names = [part.casefold() for part in parts]

    def in_git_folder(end: int) -> bool:
        arriving = "commondir" if names[end:] == ["commondir"] else ""
        return is_git_by_name(names[:end]) or is_git_folder("/".join(parts[:end]), arriving)

    last = len(names) - 1
    if names[last] == ".git":
        return "pointer", place
    name = names[last].removesuffix(LOCK)
    for at, key in ((last, name), (last - 1, f"{names[last - 1]}/{name}")):
        if key in GIT_FILES and in_git_folder(at):
            return GIT_FILES[key], place[: len(place) - len(names[last]) + len(name)]
    for at in range(last, 0, -1):
        if (
            names[at] == "hooks"
            and in_git_folder(at)
            and (at == last or not names[at + 1].endswith(".sample"))
        ):
            return "hook", "/".join(parts[: at + 1])
    if end := auto_run_end(names):
        return "settings", "/".join(parts[:end])
    if link and (
        (names[last] in _HOLDERS and PACKAGE_FOLDERS.isdisjoint(names))
        or (names[last] in _GIT_HOLDERS and in_git_folder(last))
        or is_nested_git_folder(names)
    ):
        return "link", place
    return None


def judged_role(
    place: str, opened: tuple[str, ...], named: Container[str], link: bool = False
) -> Role | None:
    """The role for which a change must be judged. None if there is none, or the user has opened the place.

    `opened` holds the writable and the granted paths. It and `named` are case-folded.
    """
    folded = place.casefold()
    role, entry = role_of(place, link) or (None, "")
    entry = entry.casefold()
    if role and len(entry) > max(depth(entry, opened), depth(folded, opened)):
        return role
    return "named" if entry not in opened and named_entry(folded, named) > depth(folded, opened) else None


def named_entry(folded: str, named: Container[str]) -> int:
    """The length of the deepest of `named` that covers a path; 0 if none does."""
    while folded and folded not in named:
        folded = folded.rpartition("/")[0]
    return len(folded)


def may_hold_roles(folder: str) -> bool:
    """False if, of all that is directly in `folder`, only a NOTABLE name can have a role."""
    names = folder.casefold().split("/")
    return "hooks" in names or bool(auto_run_end(names)) or is_nested_git_folder([*names, ""])
