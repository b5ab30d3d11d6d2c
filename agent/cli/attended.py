"""`agent sandbox` with a person at the keyboard: their editor and pager, and a mark on a shell's prompt."""

import os
from collections.abc import Sequence

from agent.cli import complain
from policies import Permissions
from policies.environment import UNATTENDED

_SHELLS = frozenset({"bash", "sh", "dash", "zsh", "ksh", "fish"})
_NO_SCRIPT = frozenset({"-i", "-l", "--login", "--norc", "--noprofile"})
_MARK = "(sandbox) "


def prepare(words: Sequence[str], permissions: Permissions) -> dict[str, str | None]:
    """The variables to change, where None removes one. A confined shell is announced too."""
    if not (os.isatty(0) and os.isatty(1)):
        return {}
    wanted = {
        name: os.environ.get(name) for name in UNATTENDED if name.endswith(("EDITOR", "VISUAL", "PAGER"))
    }
    shell = os.path.basename(words[0])
    if permissions.confined and shell in _SHELLS and _NO_SCRIPT.issuperset(words[1:]):
        complain(f"This shell is in the sandbox ({permissions.mode}). `exit` leaves it.")
        wanted["PS1"] = _MARK + ("%~ %# " if shell == "zsh" else "$PWD $ ")
        wanted["PROMPT_COMMAND"] = f'PS1="{_MARK}${{PS1#"{_MARK}"}}"'  # bash's start-up files replace PS1
    configured = dict(permissions.environment.set)
    return {name: value for name, value in wanted.items() if name not in configured}
