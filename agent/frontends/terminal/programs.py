"""The user's editor and clipboard. They run outside the sandbox, so never from where a command can write."""

import os
import shlex
import shutil
import subprocess
import tempfile

from agent.config import Settings
from policies import Permissions, PolicyError
from policies.paths import beneath, search_path_without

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
    def __init__(self, settings: Settings, permissions: Permissions) -> None:
        project = () if beneath(permissions.home, settings.project) else (settings.project,)
        self._writable = [root for root in (*permissions.writable, *project) if root != "/"]
        self._home = settings.home
        self._path = search_path_without(self._writable, os.environ.get("PATH", ""))

    def edit(self, text: str) -> str:
        """`text` as the user saves it. The editor starts in an empty folder, away from project settings."""
        editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
        if not (command := self._find(editor)):
            raise PolicyError(
                f"The editor {editor} is missing, or lies where commands can write. Set EDITOR."
            )
        with tempfile.TemporaryDirectory(prefix="draft-", dir=self._home) as folder:
            with open(path := f"{folder}/message.md", "w", encoding="utf-8", errors="replace") as file:
                file.write(text)
            if code := subprocess.call([*command, path], cwd=folder, env=os.environ | {"PATH": self._path}):
                raise PolicyError(f"{editor} exited with {code}, so the message is as it was.")
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                return file.read().rstrip("\n")

    def copy(self, text: str) -> bool:
        """Whether a clipboard program took it."""
        for variable, line in _CLIPBOARDS:
            if os.environ.get(variable) and (command := self._find(line)):
                try:
                    subprocess.run(
                        command,
                        input=text.encode(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        cwd="/",
                        env=os.environ | {"PATH": self._path},
                        timeout=_CLIPBOARD_SECONDS,
                        check=True,
                    )
                except (OSError, subprocess.SubprocessError):
                    continue  # its display is gone, and the next may work
                return True
        return False

    def _find(self, line: str) -> list[str] | None:
        try:
            name, *arguments = shlex.split(line)
        except ValueError:
            return None
        if not (found := shutil.which(os.path.expanduser(name), path=self._path)):
            return None
        folders = os.pathsep.join(os.path.dirname(path) for path in (found, os.path.realpath(found)))
        return [found, *arguments] if search_path_without(self._writable, folders) == folders else None
