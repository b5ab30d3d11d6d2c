"""The user's editor and clipboard. They run outside the sandbox, so never from where a command can write."""

import os
import shlex
import subprocess
import tempfile

from policies import Permissions, PolicyError
from policies.helpers import helper_command

# The variable that says where each works, and its command line. The first that succeeds is used.
_CLIPBOARDS = (
    ("WAYLAND_DISPLAY", "wl-copy"),
    ("DISPLAY", "xclip -selection clipboard"),
    ("DISPLAY", "xsel --clipboard --input"),
    ("TERM_PROGRAM", "pbcopy"),
    ("TMUX", "tmux load-buffer -w -"),
)
_CLIPBOARD_SECONDS = 5


class Programs:
    def __init__(self, permissions: Permissions) -> None:
        self._permissions = permissions

    def edit(self, text: str) -> str:
        """`text` as the user saves it. The editor starts in an empty folder, away from project settings."""
        editor = os.environ.get("VISUAL", "").strip() or os.environ.get("EDITOR", "").strip() or "vi"
        try:
            helper = helper_command(shlex.split(editor), self._permissions, os.environ)
        except (PolicyError, ValueError) as error:
            raise PolicyError(f"Set VISUAL or EDITOR to another editor: {error}") from None
        with tempfile.TemporaryDirectory(prefix="draft-", dir=self._permissions.agent_home) as folder:
            with open(path := f"{folder}/message.md", "w", encoding="utf-8", errors="replace") as file:
                file.write(text)
            if code := subprocess.call([*helper.argv, path], cwd=folder, env=helper.environment):
                raise PolicyError(f"{editor} exited with {code}, so the message is as it was.")
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                return file.read().rstrip("\n")

    def copy(self, text: str) -> bool:
        """Whether a clipboard program took it."""
        for variable, line in _CLIPBOARDS:
            if os.environ.get(variable):
                try:
                    helper = helper_command(line.split(), self._permissions, os.environ)
                    subprocess.run(
                        helper.argv,
                        input=text.encode(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        cwd="/",
                        env=helper.environment,
                        timeout=_CLIPBOARD_SECONDS,
                        check=True,
                    )
                except (PolicyError, OSError, subprocess.SubprocessError):
                    continue  # it is missing or its display is gone, and the next may work
                return True
        return False
