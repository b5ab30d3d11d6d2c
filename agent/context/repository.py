"""What a repository is in the middle of. No git runs, so the cost does not follow the work tree's size."""

import os
import re
from collections.abc import Callable

from sandbox.git.repository import git_folder_of, top_of

_UNDER_WAY = {
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "BISECT_LOG": "bisect",
}


def git_state(folder: str, read: Callable[[str], bytes | None]) -> str | None:
    """Such as `main` or `detached, rebase under way`. Empty if unknown, and None with no repository."""
    if not (top := top_of(folder)) or not (git := git_folder_of(top)):
        return None
    try:
        head = (read(f"{git}/HEAD") or b"").decode(errors="replace").strip()
    except OSError:
        return ""
    named = re.fullmatch(r"ref: refs/heads/([^.\s]\S*)", head)  # a reftable's HEAD names `.invalid`
    branch = named[1][:80] if named else "detached" if re.fullmatch("[0-9a-f]{40,64}", head) else ""
    work = [f"{what} under way" for name, what in _UNDER_WAY.items() if os.path.lexists(f"{git}/{name}")]
    return ", ".join(filter(None, (branch, *work[:1])))
