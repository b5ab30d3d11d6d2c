"""Decides whether a change to a protected file may land with no question.

It may if it is harmless, if it is the user's own, or if it is an editor's or an agent's file in a folder that
commands made. This runs unconfined on what commands wrote, so it reads with bounds and runs nothing.
"""

import os
import stat
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from policies.paths import beneath, depth
from policies.tables.protected import PACKAGE_FOLDERS
from sandbox.common import files
from sandbox.git import gitconfig, repository
from sandbox.git.gitindex import SUBMODULE
from sandbox.git.user_content import UserContent
from sandbox.protection import roles
from sandbox.protection.authors import Authors
from sandbox.protection.protected_paths import ProtectedPaths

if TYPE_CHECKING:
    from sandbox.protection.roles import Role

Version = tuple[bytes, int]  # a file's content or a link's target, and its st_mode

_REASONS: "dict[Role, str]" = {
    "config": "git would obey it",
    "hook": "git would run it as a hook",
    "pointer": "git would take another folder's config and hooks",
    "commondir": "git would take another folder's config and hooks",
    "todo": "`git rebase --continue` would run its `exec` lines",
    "strategy": "git would run that merge strategy when you continue",
    "settings": "an editor, a shell or an agent would act on it unasked",
    "named": "your git settings, home folder or PATH lead to it, so it would run unasked",
    "link": "the link would redirect a protected path",
    "output": "git would write through the link",
}
# Each sandbox reads these for secrets and for what they name, so a command must not pad them out of reach.
_PARSED, MAX_PARSED = ("config", "pointer", "commondir"), 256 << 10
_UNGUARDED = "it would no longer guard your work"
_HUSKYS_SHIM = (
    "/_/husky.sh"  # each install removes it and writes it again; a hook that needs it fails without
)
_STRATEGIES = ("", "ort", "recursive", "resolve", "octopus", "ours", "subtree")
_OBEYED_WHEREVER_MADE = ("/.hg/", "/.sl/")  # as git's: a shell's prompt runs these on entering the folder


class Change(NamedTuple):
    role: "Role"
    place: str
    before: Version | None
    after: Version | None  # None removes it
    by_git: bool = False


def _is_link(version: Version | None) -> bool:
    return version is not None and stat.S_ISLNK(version[1])


def _content(version: Version) -> tuple[bytes, bool]:
    return version[0], _is_link(version)


def _takes_away(before: Version, after: Version | None) -> bool:
    """Whether it is removed, emptied, or can no longer be read or run."""
    return after is None or bool(before[0] and not after[0]) or bool(before[1] & ~after[1] & 0o500)


def _covers(paths: frozenset[str], place: str) -> bool:
    return not paths.isdisjoint(files.lineage(place))


class Judge:
    """Safe from any thread. `flush` is true once `authors` knows of every change so far."""

    def __init__(
        self,
        rules: ProtectedPaths,
        authors: Authors,
        repositories: dict[str, UserContent],
        flush: Callable[[], bool],
    ) -> None:
        self._rules, self._authors, self._repositories, self._flush = rules, authors, repositories, flush
        self._lock = threading.Lock()
        self._known_contents: dict[
            str, set[tuple[bytes, bool]]
        ] = {}  # what each place has held, or was allowed to
        self._latest: dict[str, Version] = {}
        self._approved: dict[int, set[tuple[str, tuple[bytes, bool] | None]]] = {}  # by command; any mode
        self._opened: dict[int, frozenset[str]] = {}  # by command: what a setting that was approved names

    def objection(self, change: Change, tag: int) -> str | None:
        """Why the user must be asked. None if the change may land."""
        try:
            return self._objection(change, tag)
        except OSError as error:  # as when a command has locked a folder on the way
            return f"it could not be checked ({error.strerror})"

    def _objection(self, change: Change, tag: int) -> str | None:
        role, place, before, after, _ = change
        with self._lock:
            held = self._known_contents.setdefault(place, set())
            if before and not stat.S_ISDIR(before[1]):
                held.add(_content(before))
                self._latest[place] = before
            known = frozenset(held)
            approved = (place, after and _content(after)) in self._approved.get(tag, ())
            if _covers(self._opened.get(tag, frozenset()), place):
                return None
        if approved:
            return None
        if role in _PARSED and after and len(after[0]) > max([MAX_PARSED, *(len(text) for text, _ in known)]):
            return "it would be too large for a later sandbox to check"
        if role == "config" and not _is_link(after):
            return self._config(place, after[0] if after else b"", [text for text, link in known if not link])
        if before and _takes_away(before, after) and self._removes_a_guard(change, before):
            return _UNGUARDED
        if after is None:
            return None
        if stat.S_ISDIR(after[1]) and after[0]:  # a work tree on the move; see `messages.Version`
            folder = repository.git_folder_of(os.fsdecode(after[0]))
            self._rules.add_top(os.path.dirname(place), folder or place)
            return None
        if stat.S_ISDIR(after[1]):
            return None if before else self._new_top(os.path.dirname(place), place)
        if before and before[0] == after[0] and self._is_guard_file(change) and after[1] & ~before[1] & 0o100:
            return _REASONS["hook"]  # The user left it switched off.
        if role == "pointer" and not _is_link(after):
            return self._pointer(place, after[0], [text for text, link in known if not link])
        if (
            _content(after) in known
            or self._is_harmless(change, after, known)
            or self._is_users(change, after)
        ):
            return self._link_target(place, after[0]) if _is_link(after) else None
        return _REASONS[role]

    def as_shown(self, change: Change) -> Change:
        """Git removes a file before it writes it, and the user wants to see what differs."""
        with self._lock:
            return change._replace(
                before=change.before or (self._latest.get(change.place) if change.by_git else None)
            )

    def approve(self, change: Change, tag: int) -> None:
        """The user has seen the change. A command whose setting was approved may fill what that names."""
        role, place, _, after, _ = change
        opened: set[str] = set()
        if after and _is_link(after):
            self._rules.add(files.trail(os.path.join(os.path.dirname(place), os.fsdecode(after[0]))))
        elif after and role == "config":
            for top in self._tops_of(os.path.dirname(place)):
                opened |= self._rules.add_top(top, os.path.dirname(place), after[0])
        with self._lock:
            if after:
                self._known_contents.setdefault(place, set()).add(_content(after))
            self._approved.setdefault(tag, set()).add((place, after and _content(after)))
            self._opened[tag] = self._opened.get(tag, frozenset()) | opened

    def ended(self, tag: int) -> None:
        with self._lock:
            self._opened.pop(tag, None)
            self._approved.pop(tag, None)

    def _is_guard_file(self, change: Change) -> bool:
        ours = "/.agent/" in f"{change.place.casefold()}/"
        return ours or change.role == "hook" or _covers(self._rules.hooks, change.place)

    def _removes_a_guard(self, change: Change, before: Version) -> bool:
        """Git removes a tracked file before it writes another version, and for a commit that lacks it."""
        if not self._is_guard_file(change) or self._authors.made(self._project_of(change)):
            return False
        if change.place.endswith(_HUSKYS_SHIM):
            return False
        return not (
            change.by_git and (self._is_tracked(change.place) or self._in_history(change.place, before))
        )

    def _is_tracked(self, place: str) -> bool:
        top = repository.top_of(os.path.dirname(place)) or ""
        user_content = self._repositories.get(repository.git_folder_of(top) or "") if top else None
        return user_content is not None and user_content.staged_type(place[len(top) + 1 :]) is not None

    def _project_of(self, change: Change) -> str:
        """The folder that holds `.vscode`, `.mcp.json` or `.git`."""
        found = roles.role_of(change.place, link=True)
        folder = os.path.dirname(found[1] if found else change.place)
        while found and folder != "/" and roles.role_of(folder, link=True):
            folder = os.path.dirname(folder)
        return folder

    def _is_harmless(self, change: Change, after: Version, known: frozenset[tuple[bytes, bool]]) -> bool:
        role, place, content = change.role, change.place, after[0]
        is_editors = role == "settings" and not any(
            name in place.casefold() for name in _OBEYED_WHEREVER_MADE
        )
        project = self._project_of(change)
        if is_editors and (self._authors.made(project) or self._is_new_submodule(project)):
            return True
        if _is_link(after):
            # Git tests a new git folder with a link named tXXXXXX, to a sibling that is guarded as it is.
            name, inner = os.path.basename(place), roles.is_nested_git_folder(place.casefold().split("/"))
            is_test = content == b"testing" and name[0] == "t" and len(name) == len("tXXXXXX")
            return is_test and (role == "output" or (role == "link" and inner))
        if role == "commondir":
            worktrees = os.path.dirname(os.path.dirname(place))
            owner = os.path.dirname(worktrees)
            checked = roles.is_git_by_name(owner.casefold().split("/")) or roles.is_git_folder(owner)
            return content.rstrip(b"\r\n") == b"../.." and worktrees.endswith("/worktrees") and checked
        if role == "todo":
            allowed = {line for text, _ in known for line in _exec_lines(text)}
            return allowed.issuperset(_exec_lines(content))
        if role == "strategy":
            return all(name in _STRATEGIES for name in _strategies(place, content))
        return role == "settings" and not content

    def _is_new_submodule(self, top: str) -> bool:
        """Whether commands cloned it, into the empty folder that the user's repository kept for it."""
        folder, outer = repository.git_folder_of(top), repository.top_of(os.path.dirname(top))
        if not folder or not outer or not self._authors.made(folder) or f"{top}/.git" in self._repositories:
            return False
        user_content = self._repositories.get(repository.git_folder_of(outer) or "")
        return user_content is not None and user_content.staged_type(top[len(outer) + 1 :]) == SUBMODULE

    def _is_users(self, change: Change, version: Version) -> bool:
        if change.role not in ("settings", "named", "link"):
            return False
        return self._in_history(change.place, version) or self._has_twin(change.place, version)

    def _in_history(self, place: str, version: Version) -> bool:
        """In the repository that it lies in, or in the one that this worktree or local clone came from."""
        top = repository.top_of(os.path.dirname(place))
        if top is None:
            return False
        folder = repository.git_folder_of(top)
        common = folder and repository.common_folder(folder)
        keys = [
            key
            for key in list(self._repositories)
            if key == folder or repository.common_folder(key) == common
        ]
        changed = self._authors.changed if self._flush() else lambda _: True
        return any(
            self._repositories[key].holds(place[len(top) + 1 :], version[0], _is_link(version), changed)
            for key in keys
        )

    def _has_twin(self, place: str, version: Version) -> bool:
        """In a worktree or a new clone: whether the user's checkout has this, protected, at the same name."""
        top = repository.top_of(os.path.dirname(place))
        if top is None or _is_link(version):
            return False
        name, twins = place[len(top) :], []
        if self._authors.made(top):
            twins = [other + name for other in self._rules.tops if not self._authors.made(other)]
            twins = [twin for twin in twins if _covers(self._rules.paths, twin)]
        if (folder := repository.git_folder_of(top)) in self._repositories:
            common = repository.common_folder(folder or "")
            main = os.path.dirname(common)
            if (
                common != folder
                and common.endswith("/.git")
                and _covers(self._rules.named_in(main), main + name)
            ):
                twins.append(main + name)
        return any(files.real(twin) == twin and files.read(twin) == version[0] for twin in twins)

    def _link_target(self, place: str, target: bytes) -> str | None:
        """A link of the user's may come back, but not to something that was written while it was away."""
        steps = files.trail(os.path.join(os.path.dirname(place), os.fsdecode(target)), strict=True)
        if self._authors.made(os.path.dirname(place)) or not any(depth(s, self._rules.roots) for s in steps):
            return None
        fresh = [step for step in steps if not _covers(self._rules.paths, step)]
        self._rules.add(steps)
        return _REASONS["link"] if any(map(roles.exists, fresh)) else None

    def _config(self, place: str, content: bytes, known: list[bytes]) -> str | None:
        folder = os.path.dirname(place)
        users = not self._authors.made(folder)
        if found := gitconfig.objections(content, known, users_repository=users):
            return "; ".join(found[:5]) + (f"; and {len(found) - 5} more" if found[5:] else "")
        for tree in _work_trees(content).difference(*map(_work_trees, known)):
            steps = files.trail(os.path.join(folder, tree), strict=True)
            movable = not users or roles.is_nested_git_folder(folder.casefold().split("/"))
            if not movable or not self._is_inside(steps) or ".git" in steps[0].casefold().split("/"):
                return "core.worktree would send your next checkout elsewhere"
            if reason := self._new_top(steps[0], folder):
                return reason
        return None

    def _pointer(self, place: str, content: bytes, earlier: list[bytes]) -> str | None:
        """A new `.git` file may lead anywhere that the broker guards, as a git folder there is checked."""
        top = os.path.dirname(place)
        if (target := _target(top, content)) is None:
            return None if content in earlier else _REASONS["pointer"]
        known = content in earlier
        users = {
            os.path.normpath(_target(top, text) or "") for text in earlier if not self._authors.made(top)
        }
        if users and os.path.normpath(target) not in users:
            return _REASONS["pointer"]
        if routes := self._rules.routes_of(top, target):
            names = target.removeprefix(f"{top}/").split("/")
            # In `a/../b`, a link put at `a` would lead elsewhere. The next scan skips dependency folders.
            if ".." in names[names.count("..") :] or not PACKAGE_FOLDERS.isdisjoint(top.split("/")):
                return None if known else _REASONS["pointer"]
            self._rules.add(routes=routes)
        steps = files.trail(target, strict=True)
        if not known and not self._is_inside(steps):
            return _REASONS["pointer"]
        # In place of the user's git folder, it may only lead to where that was moved.
        if place in self._repositories and (
            self._authors.made(steps[-1]) or not roles.is_git_folder(steps[-1])
        ):
            return _REASONS["pointer"]
        owner = os.path.dirname(steps[-1])
        return self._new_top(top, os.path.dirname(owner) if owner.endswith("/worktrees") else steps[-1])

    def _is_inside(self, steps: list[str]) -> bool:
        return len(steps) == 1 and any(beneath(steps[0], root) for root in self._rules.roots)

    def _new_top(self, top: str, git_folder: str) -> str | None:
        """A setting such as `core.hooksPath = hooks` names other files in each work tree."""
        there = sorted(path for path in self._rules.add_top(top, git_folder) if roles.exists(path))
        return f"your git settings would run {there[0]} in this work tree" if there else None

    def _tops_of(self, git_folder: str) -> set[str]:
        tops = {
            top
            for top in self._rules.tops
            if (folder := repository.git_folder_of(top))
            and git_folder in (folder, repository.common_folder(folder))
        }
        return tops | {git_folder.removesuffix("/.git")}


def _target(top: str, pointer: bytes) -> str | None:
    text = pointer.rstrip(b"\r\n")
    if not text.startswith(b"gitdir: ") or b"\0" in text:
        return None
    return os.path.join(top, os.fsdecode(text.removeprefix(b"gitdir: ")))


def _exec_lines(todo: bytes) -> Iterator[bytes]:
    return (line for line in map(bytes.strip, todo.split(b"\n")) if line.startswith((b"exec", b"x")))


def _strategies(place: str, content: bytes) -> list[str]:
    """Git runs `git-merge-NAME`. A rebase keeps the bare name, and a cherry-pick a config file."""
    if place.casefold().endswith("/strategy"):
        return [os.fsdecode(content.strip())]
    settings, whole = gitconfig.parse(content)
    return [setting.value or "" for setting in settings if setting.name == "strategy"] + ["?"] * (not whole)


def _work_trees(config: bytes) -> set[str]:
    return {s.value for s in gitconfig.parse(config)[0] if s.key == "core.worktree" and s.value}
