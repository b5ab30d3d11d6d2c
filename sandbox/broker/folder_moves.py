"""Checks the move of a folder, which gives a new name to all that it holds.

Most moves change no name's meaning, and cost nothing. In the others, each file that gains or loses a role is
judged first. Where that would not be enough, the move fails as one across mounts does: `mv` then copies.
"""

from __future__ import annotations

import errno
import os
import stat

from policies.paths import MAX_PATH
from policies.tables.protected import PACKAGE_FOLDERS
from sandbox.broker import staging
from sandbox.broker.call import error
from sandbox.broker.file_state import files_beneath, obeyed
from sandbox.broker.resolve import handle
from sandbox.protection import roles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from sandbox.broker.call import Call
    from sandbox.broker.file_state import Files
    from sandbox.broker.git_processes import GitProcess
    from sandbox.protection.roles import Role

    Entry = tuple[int, str, str]

MAX_LOOKED_AT = 5000  # names inside one folder that is moved


def has_meaning(files: Files, place: str) -> bool:
    return (
        files.access.role(place, link=True) not in (None, "output")
        or place.casefold() in files.access.unmovable
    )


def leads_elsewhere(place: str) -> bool:
    """A worktree's `commondir` is relative, so it would name another folder after the move."""
    above, name = place.casefold().split("/")[-2:]
    if name == "worktrees" and stat.S_ISDIR(os.lstat(place).st_mode if roles.exists(place) else 0):
        return any(roles.exists(f"{place}/{inner}/commondir") for inner in os.listdir(place))
    return (roles.exists if above == "worktrees" else os.path.lexists)(f"{place}/commondir")


def check_move(files: Files, call: Call, old: Entry, new: Entry) -> None:
    (parent, name, place), (new_parent, new_name, new_place) = old, new
    files.check_new(new_parent, new_name, new_place, lambda: files.git(call))
    inside = (path for path in files.access.stand_ins.contents if path.startswith(f"{place}/"))
    if any(len(os.fsencode(new_place + path[len(place) :])) >= MAX_PATH // 2 for path in inside):
        raise error(errno.ENAMETOOLONG)  # A secret must keep a name by which it can be found and covered.
    if leads_elsewhere(place):
        raise error(errno.EXDEV)
    places = (place, new_place)
    if any(has_meaning(files, each) for each in places):
        unpacked = is_packaged(place) > is_packaged(new_place)  # Names anywhere in it may gain a role.
        if (
            not unpacked
            and not roles.is_git_folder(place)
            and all(_can_be_judged(files, each) for each in places)
        ):
            folder = call.hold(os.open(name, os.O_PATH, dir_fd=parent))
            return _judge_contents(files, folder, place, new_place, files.git(call))
        # A whole git folder is checked wherever it lies, and git moves a submodule's.
        if not roles.is_git_folder(place) or not all(_is_for_a_git_folder(files, each) for each in places):
            raise error(errno.EXDEV)
    elif not roles.is_git_output(new_place) and is_packaged(place) <= is_packaged(new_place):
        return None
    folder, role = call.hold(os.open(name, os.O_PATH, dir_fd=parent)), files.access.role
    for inner, is_link in files_beneath(folder, lambda _: True):
        if role(f"{new_place}/{inner}", is_link) and not role(f"{place}/{inner}", is_link):
            raise error(errno.EXDEV)
    if role(place) == "pointer":  # Its hooks stop guarding this work tree.
        for kind, inner, version in obeyed(folder):
            if kind == "hook":
                files.require(kind, f"{place}/{inner}", version, None, files.git(call))
    if role(new_place) == "pointer":
        files.require("pointer", new_place, None, (b"", stat.S_IFDIR), files.git(call))
        files.adopt_git_folder(folder, new_place, files.git(call))
    return None


def is_packaged(place: str) -> bool:
    return not PACKAGE_FOLDERS.isdisjoint(place.casefold().split("/"))


def _is_for_a_git_folder(files: Files, place: str) -> bool:
    access, folded = files.access, place.casefold()
    pinned = folded in access.link_sensitive or folded in access.unmovable
    plain = not has_meaning(files, place) or roles.is_git_by_name(folded.split("/"))
    return plain and not pinned and access.role(place) in (None, "pointer")


def _can_be_judged(files: Files, place: str) -> bool:
    """Not in a git folder, whose own looks decide, nor on the way to a hidden path or from a `.git` file."""
    access, folded = files.access, place.casefold()
    in_git = ".git" in folded.split("/") or access.role(place) == "hook" or roles.is_git_output(place)
    in_git = in_git or roles.is_git_folder(os.path.dirname(place))
    return not in_git and folded not in access.unmovable and folded not in access.gitdir_routes


def _judge_contents(files: Files, folder: int, place: str, new_place: str, git: GitProcess | None) -> None:
    arriving = []
    for inner, was, will in _changing_roles(files, folder, place, new_place, git):
        version = staging.version_at(folder, inner)
        if was:
            files.require(was, f"{place}/{inner}", version, None, git)
        if will and version:
            files.require(will, f"{new_place}/{inner}", None, version, git)
            arriving.append((inner, version))
    files.replace_with_copies(folder, arriving)


def _changing_roles(
    files: Files, folder: int, place: str, new_place: str, git: GitProcess | None
) -> Iterator[tuple[str, Role | None, Role | None]]:
    """Each file that must be judged, with its role before and after. Skips folders that can hold none."""
    access, queue, count = files.access, [""], 0
    # Then a name such as `.vscode/tasks.json` lies wholly inside, and means what it meant.
    whole = not (roles.role_of(place, link=True) or roles.role_of(new_place, link=True))
    for above in queue:
        with os.scandir(f"{handle(folder)}/{above}") as listing:
            found = sorted(listing, key=lambda entry: entry.name.casefold() != ".git")
        if (count := count + len(found)) > MAX_LOOKED_AT:
            raise error(errno.EXDEV)
        for entry in found:
            inner = above + entry.name
            both = f"{place}/{inner}", f"{new_place}/{inner}"
            was, will = (access.role(each, entry.is_symlink()) for each in both)
            if entry.name.casefold() == ".git":  # The agent names anew what this work tree's settings name.
                top = os.fsencode(os.path.dirname(both[0]))
                files.require("pointer", both[1], None, (top, stat.S_IFDIR), git)
            elif entry.is_dir(follow_symlinks=False):
                on_a_route = any(each.casefold() in access.link_sensitive for each in both) or "named" in (
                    was,
                    will,
                )
                if on_a_route or (not whole and any(has_meaning(files, each) for each in both)):
                    queue.append(f"{inner}/")
            elif was != will or not (whole or will == "named"):
                yield inner, was, will
