"""Writes a copy of a project, with a git repository of its own that borrows the source's objects.

A linked worktree would share the user's refs and settings, and commands could then change them.
"""

import os
from contextlib import suppress
from pathlib import Path

from agent.worktrees.baseline import Baseline
from agent.worktrees.files import LINK, Files
from policies import PolicyError
from sandbox.git import gitconfig, repository
from sandbox.journal.unified_diff import Side

# The settings that go along. None of them runs a program.
_SETTINGS = {
    *("remote.*.url", "remote.*.fetch", "branch.*.remote", "branch.*.merge"),
    *("core.autocrlf", "core.eol", "core.filemode", "core.ignorecase", "core.precomposeunicode"),
    *("core.repositoryformatversion", "extensions.objectformat", "remote.*.promisor"),
}
_MAX_INDEX = 1 << 29  # bytes


def write_files(baseline: Baseline, top: str) -> None:
    """Folders come first and nothing is overwritten, so no write goes through a link."""
    for folder in {"", *map(os.path.dirname, baseline.names())}:
        os.makedirs(os.path.join(top, folder), exist_ok=True)
    for name, side in baseline:
        create(os.path.join(top, name), side)


def create(path: str, side: Side) -> None:
    if side.mode == LINK:
        os.symlink(os.fsdecode(side.data), path)
    else:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, side.mode & 0o777), "wb") as file:
            file.write(side.data)


def write_repository(source: Files, objects: str, top: str) -> None:
    """With the source's branches, tags and staged changes."""
    own, common = repository.git_folder_of(source.top) or "", os.path.dirname(objects)
    refs = source.git(
        "for-each-ref", "--format=%(objectname) %(refname)", "refs/heads", "refs/tags", "refs/remotes"
    )
    if refs.returncode:
        raise PolicyError(f"git cannot read {source.top}: {refs.stderr.decode(errors='replace').strip()}")
    branch = source.git("symbolic-ref", "--quiet", "HEAD").stdout
    settings = gitconfig.parse(source.box.read_file(f"{common}/config"))[0]
    settings = [setting for setting in settings if setting.key in _SETTINGS]
    for name in ("name", "email"):  # as they come out there, since an `includeIf` may choose them by folder
        if value := os.fsdecode(source.git("config", f"user.{name}").stdout).strip():
            settings.append(gitconfig.Setting("user", None, name, value))
    content = {
        "HEAD": b"ref: " + branch if branch else source.git("rev-parse", "HEAD").stdout,
        "packed-refs": refs.stdout,
        "config": gitconfig.render(settings),
        "objects/info/alternates": os.fsencode(objects + "\n"),
    }
    indexes = [name for name in source.box.list_dir(own) if name.partition(".")[0] == "sharedindex"]
    for folder, names in ((own, ["index", *indexes]), (common, ["shallow", "info/exclude"])):
        for name in names:
            with suppress(FileNotFoundError):  # a repository need not have it
                content[name] = source.box.read_file(f"{folder}/{name}", limit=_MAX_INDEX)
    git = Path(top, ".git")
    for folder in ("refs/heads", "refs/tags", "objects/info", "objects/pack", "info"):
        (git / folder).mkdir(parents=True)
    for name, data in content.items():
        (git / name).write_bytes(data)
