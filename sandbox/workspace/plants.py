"""Judges a guarded file that a command made or changed. Ordinary git work passes; what would run does not."""

import os
from typing import TYPE_CHECKING, NamedTuple

from sandbox import files
from sandbox.git import gitconfig, repository
from sandbox.workspace.places import Role

if TYPE_CHECKING:
    from sandbox.workspace.survey import Survey

_REASONS: dict[Role, str] = {
    "config": "git would obey it",
    "hooks": "git would run hooks from it",
    "hook": "git would run it as a hook",
    "commondir": "git would take another folder's config and hooks",
    "gitdir": "it redirects git",
    "pointer": "git would take another folder's config and hooks",
    "auto-run": "git, a shell, an editor or an agent would act on it unasked",
    "passage": "the link redirects a protected path",
    "rebase": "`git rebase --continue` would run it",
}
_REMOTE = ("remote.*.url", "remote.*.pushurl")
_STRATEGIES = (b"", b"ort", b"recursive", b"resolve", b"octopus", b"ours", b"subtree")


class Original(NamedTuple):
    """A guarded path as the user left it."""

    stamp: files.Stamp
    mode: int
    content: bytes | str | None  # a small file's bytes, or a link's target
    earlier: bytes | str | None  # what it held before that


class Verdict(NamedTuple):
    reason: str
    replacement: bytes | str | None  # what is left in its place


def judge(survey: "Survey", path: str, role: Role, data: bytes | str | None) -> Verdict | None:
    """None if it may stay. `data` is its content."""
    original = survey.originals.get(path)
    before = original.content if original else None
    refused = Verdict(_REASONS[role], before)
    if isinstance(data, str):
        return None if data == before else refused
    if role in ("gitdir", "hooks") or (role == "hook" and "." in os.path.basename(path)):
        return None  # git runs none of these, its own samples included
    if data is None:
        return refused
    # Another sandbox's watch may have put the earlier one back, and the two must not take turns for ever.
    if original and data in (before, original.earlier):
        return None
    if role == "config":
        return _config(survey, path, data, before if isinstance(before, bytes) else b"")
    if role == "rebase":
        return _rebase(path, data, before if isinstance(before, bytes) else b"")
    if role == "commondir":
        folder = os.path.dirname(path)
        unwritten = not data and os.path.basename(os.path.dirname(folder)) == "worktrees"
        return (
            None if unwritten or repository.worktree_owner(folder) in survey.places.git_folders else refused
        )
    if not data:
        return None  # it is watched, and judged again once it is written
    if role == "pointer":
        return None if _stays_inside(survey, path, repository.pointer(path, b"gitdir: ")) else refused
    if original and path.endswith("/.idea/workspace.xml"):
        return refused if _may_start_tasks(data) else None
    return None if _is_copy(survey, path, data) else refused


def _config(survey: "Survey", path: str, data: bytes, before: bytes) -> Verdict | None:
    def harmless(setting: gitconfig.Setting) -> bool:
        if setting.key == "core.worktree" and setting.value:  # where a checkout writes
            target = os.path.join(os.path.dirname(path), setting.value)
            return _stays_inside(survey, path, target) and ".git" not in os.path.normpath(
                target
            ).lower().split("/")
        return gitconfig.is_inert(setting)

    settings, whole = gitconfig.parse(data)
    own = set(gitconfig.parse(before)[0])
    remotes = {s.subsection for s in own if s.key == "remote.*.url"}
    if any(s.key in _REMOTE and s.subsection in remotes and s not in own for s in settings):
        return Verdict("a push to one of your remotes would go elsewhere", before)
    kept = [setting for setting in settings if setting in own or harmless(setting)]
    if whole and len(kept) == len(settings):
        return None
    keys = ", ".join(sorted({setting.key[:60] for setting in set(settings) - set(kept)})[:5])
    reason = f"git could run a program through {keys}" if keys else "it is not a well-formed git config"
    return Verdict(reason, gitconfig.render(kept) if whole or not before else before)


def _rebase(path: str, data: bytes, before: bytes) -> Verdict | None:
    if path.lower().endswith("/strategy"):  # git runs `git-merge-NAME`
        return None if data.strip() in _STRATEGIES else Verdict(_REASONS["rebase"], None)
    lines, own = data.split(b"\n"), set(before.split(b"\n"))
    kept = [line for line in lines if line in own or not line.lstrip().startswith((b"exec", b"x"))]
    return None if kept == lines else Verdict(_REASONS["rebase"], b"\n".join(kept))


def _stays_inside(survey: "Survey", source: str, target: str | None) -> bool:
    """Whether it leads, through no link, to a watched place. From now on no link may appear on the way."""
    if not target or len(steps := files.trail(target)) != 1 or not survey.root_of(steps[0]):
        return False
    names = target.removeprefix(os.path.dirname(source) + "/").split("/")
    if ".." in names[names.count("..") :]:
        return False  # in `a/../b`, a link put at `a` later would lead elsewhere
    survey.keep_clear(steps[0])
    return True


def _may_start_tasks(data: bytes) -> bool:
    """A JetBrains IDE replaces this file all day long, so only what starts with the project is refused."""
    from xml.etree import ElementTree

    if b"<!DOCTYPE" in data or b"\0" in data:  # the IDE writes plain UTF-8, with no entities of its own
        return True
    try:
        return any("startup" in part.get("name", "").lower() for part in ElementTree.fromstring(data))
    except (ElementTree.ParseError, ValueError, LookupError):
        return True


def _is_copy(survey: "Survey", path: str, data: bytes) -> bool:
    """Whether it equals the user's file of that name, as after `git worktree add` or a local clone."""
    top = repository.top_of(os.path.dirname(path))
    if top is None:
        return False
    twins = (survey.originals.get(other + path[len(top) :]) for other in survey.tops)
    return any(twin and twin.content == data for twin in twins)
