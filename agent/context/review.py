"""What a review is asked to look at, and the working tree's changes. Git runs in the sandbox."""

import re
import shlex
from subprocess import TimeoutExpired
from typing import Protocol

from agent.context.prompts import prompt
from policies import PolicyError
from sandbox import Result


class Run(Protocol):
    def __call__(self, script: str, /, *, timeout: float) -> Result: ...


_SECONDS = 60
MAX_UNTRACKED = 200  # each costs a process

_UNCOMMITTED = "the uncommitted changes, untracked files too, or else this branch against the default one"
_DIFF = "git -c core.quotePath=false -c diff.autoRefreshIndex=false diff --no-color --no-ext-diff"
_DIFF += " --no-textconv --no-renames --no-relative --submodule=short --src-prefix=a/ --dst-prefix=b/"
_WORKING_TREE = f"""
export GIT_OPTIONAL_LOCKS=0
count=0
top=$(git rev-parse --show-toplevel) && cd "$top" || exit
{_DIFF} "$(git rev-parse -q --verify HEAD || git hash-object -t tree /dev/null)" -- || exit
git ls-files -zo --exclude-standard | while IFS= read -rd '' name; do
    if [ $((count += 1)) -gt {MAX_UNTRACKED} ]; then
        echo "Only the first {MAX_UNTRACKED} untracked files are shown." >&2
        break
    fi
    [ -d "$name" ] || {_DIFF} --no-index -- /dev/null "$name"
done
exit 0
"""


def working_tree(run: Run) -> tuple[str, str]:
    """All that differs from the last commit, untracked files included, and what git had to say beside."""
    result = _git(run, _WORKING_TREE)
    if result.returncode:
        raise PolicyError(f"git cannot show the working tree: {_complaint(result)}")
    return result.stdout.decode(errors="backslashreplace"), _complaint(result)


def review_prompt(run: Run, base: str | None, focus: str = "") -> str:
    scope = _UNCOMMITTED
    if base is not None:
        result = _git(run, f"git merge-base --end-of-options HEAD {shlex.quote(base)}")
        fork = result.stdout.decode(errors="replace").strip()
        # It becomes the user's words, in which `@path` is a grant, and a command may have supplied this git.
        if not re.fullmatch("[0-9a-f]{40,64}", fork):
            why = _complaint(result) or "they have no commit in common"
            raise PolicyError(f"HEAD cannot be compared with {base!r}: {why}. Fetch it, with its history.")
        scope = f"all that changed since this branch left {base}: `git diff {fork}`, and untracked files"
    return f"Review {scope}. {prompt('review')}\n\n{focus}".strip()


def _git(run: Run, script: str) -> Result:
    try:
        return run(script, timeout=_SECONDS)
    except TimeoutExpired:
        raise PolicyError(f"git gave no answer in {_SECONDS} seconds.") from None


def _complaint(result: Result) -> str:
    return str(result.stderr.decode(errors="replace").strip().removeprefix("fatal: ")[-500:])
