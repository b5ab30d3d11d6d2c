"""Gets a provider's short-lived token from a program of the user's, which runs outside the sandbox."""

import os
import subprocess
import threading
from collections.abc import Sequence

from agent.model.credentials import fits_header
from agent.model.errors import ModelError
from policies import Permissions, PolicyError
from policies.helpers import helper_command

TIMEOUT = 60.0  # seconds


class TokenCommand:
    """A `Provider.token`. The program runs once, and again whenever the server refuses its token."""

    def __init__(self, words: Sequence[str], permissions: Permissions) -> None:
        self._helper = helper_command(words, permissions, os.environ)
        self._lock = threading.Lock()  # subagents share a provider
        self._token = ""

    def __call__(self, refused: str) -> str:
        with self._lock:
            if self._token in ("", refused):
                self._token = self._run()
            return self._token

    def _run(self) -> str:
        helper, name = self._helper, f"token_command ({self._helper.argv[0]})"
        try:
            helper.check_unchanged()
            done = subprocess.run(
                helper.argv,
                env=helper.environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            raise ModelError(f"{name} gave no token within {TIMEOUT:.0f} s") from None
        except (OSError, PolicyError) as error:
            raise ModelError(f"{name} cannot run: {error}") from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()[-400:]
            raise ModelError(f"{name} exited {done.returncode}: {said}")
        token = done.stdout.decode("utf-8-sig", errors="replace").strip()
        if not token or not fits_header(token):
            raise ModelError(f"{name} must print the token alone, on one line")
        return token
