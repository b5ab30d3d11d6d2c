"""Whether git would take a folder for a repository. The broker loads this too."""

import os


def exists(path: str) -> bool:
    """Raises where it cannot tell: a command can lock a folder on the way, or make the path too long."""
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def is_git_folder(folder: str, arriving: str = "") -> bool:
    """Git's own test, loosened: it may call a folder a repository that git would not, never the reverse.

    `arriving` is a name, in lower case, that is about to be made there.
    """

    def has(name: str) -> bool:
        return name.lower() == arriving or exists(f"{folder}/{name}")

    if has("objects") and has("refs") and (has("HEAD") or has("worktrees")):
        return True  # its worktrees obey it even with no HEAD
    return has("HEAD") and has("commondir")
