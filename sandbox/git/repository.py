"""Where git looks for a repository's settings, worked out without running git (gitrepository-layout)."""

import os
from collections.abc import Iterator

from policies.paths import beneath
from sandbox.common import files
from sandbox.git import gitconfig, recognise

CONFIGS = ("config", "config.worktree")
SIGNING = ("commit.gpgsign", "tag.gpgsign")
_MAX_INCLUDES = 100


def is_git_folder(folder: str) -> bool:
    """False where it cannot be looked at."""
    try:
        return recognise.is_git_folder(folder)
    except (OSError, ValueError):
        return False


def pointer(path: str, prefix: bytes = b"") -> str | None:
    """Where a `.git`, `commondir` or `gitdir` file points, not yet resolved."""
    data = (files.read(path) or b"").rstrip(b"\r\n")
    if not data.startswith(prefix) or data == prefix or b"\0" in data:
        return None
    return os.path.join(os.path.dirname(path), os.fsdecode(data[len(prefix) :]))


def git_folder_of(top: str) -> str | None:
    """The git folder of the work tree whose top this is."""
    entry = f"{top}/.git"
    target = entry if os.path.isdir(entry) else pointer(entry, b"gitdir: ")
    return target and files.real(target)


def common_folder(git_folder: str) -> str:
    return files.real(pointer(f"{git_folder}/commondir") or git_folder)


def top_of(folder: str) -> str | None:
    """The nearest folder, from this one up, that has a `.git`."""
    return next((top for top in files.lineage(folder) if os.path.lexists(f"{top}/.git")), None)


def git_folder_around(folder: str) -> str | None:
    top = top_of(folder)
    return top and git_folder_of(top)


def worktree_owner(git_folder: str) -> str | None:
    """The repository in whose `worktrees` this git folder lies, if `commondir` says the same."""
    worktrees = os.path.dirname(git_folder)
    owner = os.path.dirname(worktrees)
    named = pointer(f"{git_folder}/commondir")
    if os.path.basename(worktrees) == "worktrees" and named and files.trail(named) == [owner]:
        return owner
    return None


def outer_git_folder(workspace: str, home: str) -> str | None:
    """The git folder outside the workspace that a commit from inside must write.

    A `.git` file is the repository's word, or an earlier command's, so it proves nothing. The folder that
    it names must point back, from a place that the workspace's contents could not have written.
    """
    top = top_of(workspace)
    if top is None or beneath(home, top):  # a repository of dotfiles would let a commit reach the shell
        return None
    entry, folder = f"{top}/.git", git_folder_of(top)
    if folder is None or not is_git_folder(folder) or os.path.islink(entry):
        return None
    if folder != entry:
        folder = None if beneath(folder, top) else _pointing_back(folder, top)
    if folder is None or beneath(folder, workspace) or not is_git_folder(folder):
        return None
    if beneath(workspace, folder) or os.stat(folder).st_uid != os.stat(workspace).st_uid:
        return None
    return folder


def _pointing_back(folder: str, top: str) -> str | None:
    if owner := worktree_owner(folder):
        back = pointer(f"{folder}/gitdir")
        return owner if back and files.real(back) == f"{top}/.git" else None
    in_modules = any(
        os.path.basename(above) == "modules" and is_git_folder(os.path.dirname(above))
        for above in files.lineage(folder)
    )
    settings = [s for name in CONFIGS for s in gitconfig.parse(files.read(f"{folder}/{name}") or b"")[0]]
    trees = [os.path.join(folder, s.value) for s in settings if s.key == "core.worktree" and s.value]
    return folder if in_modules and trees and files.real(trees[-1]) == top else None


def config_folder(home: str) -> str:
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or f"{home}/.config", "git")


def user_configs(home: str) -> list[str]:
    named = [os.environ.get(name, "") for name in ("GIT_CONFIG_SYSTEM", "GIT_CONFIG_GLOBAL")]
    usual = ["/etc/gitconfig", f"{config_folder(home)}/config", f"{home}/.gitconfig"]
    return usual + [path for path in named if path.startswith("/")]


def path_settings(configs: list[str], home: str) -> Iterator[tuple[str, str]]:
    """Each setting that names a path, as (key, path). Includes are followed, whatever their condition."""
    queue = list(configs)
    for config in queue:
        data = files.read(config) or b""
        if not any(
            word in data.lower() for word in (b"path", b"fsmonitor", b"excludesfile", b"attributesfile")
        ):
            continue
        for setting in gitconfig.parse(data)[0]:
            path = setting.value or ""
            path = home + path[1:] if path.startswith("~/") else os.path.expanduser(path.partition("\0")[0])
            if path and setting.key in ("include.path", "includeif.*.path"):
                path = os.path.join(os.path.dirname(config), path)
                if path not in queue and len(queue) < _MAX_INCLUDES:
                    queue.append(path)
                yield "include", path
            elif path and setting.key in (
                "core.hookspath",
                "core.fsmonitor",
                "core.excludesfile",
                "core.attributesfile",
            ):
                yield setting.key, path


def signs(workspace: str, home: str) -> bool:
    """Whether any of the settings that apply there has git sign commits or tags."""
    configs = user_configs(home)
    if folder := git_folder_around(workspace):
        configs.append(f"{common_folder(folder)}/config")
    configs += [path for key, path in path_settings(configs, home) if key == "include"]
    texts = (text for text in map(files.read, configs) if text and b"gpgsign" in text.lower())
    found = (s for text in texts for s in gitconfig.parse(text)[0] if s.key in SIGNING)
    return any(s.value is None or s.value.lower() not in ("false", "no", "off", "0", "") for s in found)
