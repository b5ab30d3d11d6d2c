"""Runs the user's programs that print a secret. They run outside the sandbox, so each is vetted first."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

from policies.errors import PolicyError
from policies.helpers import helper_command
from policies.permissions import Permissions

TIMEOUT = 60.0  # long enough to unlock a password manager
KEEP_SECRET = 300.0  # seconds; short-lived tokens commonly last an hour
KEEP_FAILURE = 2.0  # so that requests which waited together do not each run it again

Words = tuple[str, ...]


class Helpers:
    def __init__(self) -> None:
        self._one_at_a_time = threading.Lock()  # two must not prompt the user at once
        self._results: dict[Words, tuple[float, str | PolicyError]] = {}  # with when each expires
        self._lock = threading.Lock()  # for the two below
        self._running: subprocess.Popen[bytes] | None = None
        self._closed = False

    def note(self, words: Words, permissions: Permissions) -> None:
        """Before any command runs, so that a later change to the helper's files is noticed."""
        with suppress(PolicyError, OSError):  # its first use says why
            helper_command(words, permissions, os.environ)

    def output(self, words: Words, permissions: Permissions) -> str:
        with self._one_at_a_time:
            expires, result = self._results.get(words, (0.0, ""))
            if time.monotonic() >= expires:
                try:
                    result, seconds = self._run(words, permissions), KEEP_SECRET
                except (PolicyError, OSError) as error:
                    result, seconds = PolicyError(str(error)), KEEP_FAILURE
                self._results[words] = time.monotonic() + seconds, result
        if isinstance(result, PolicyError):
            raise PolicyError(str(result))
        return result

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._kill()

    def _run(self, words: Words, permissions: Permissions) -> str:
        helper = helper_command(words, permissions, os.environ)
        with self._lock:
            if self._closed:
                raise PolicyError("the sandbox is closed")
            process = self._running = subprocess.Popen(
                helper.argv,
                env=helper.environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # the error goes to a command, and this may hold the secret
                start_new_session=True,
            )
        with process:
            try:
                output = process.communicate(timeout=TIMEOUT)[0]
            except subprocess.TimeoutExpired:
                self._kill()
                raise PolicyError(f"its helper {words[0]} did not end within {TIMEOUT:g} s") from None
        if process.returncode or not output.strip():
            ending = f"exited {process.returncode}" if process.returncode else "printed nothing"
            raise PolicyError(f"its helper {words[0]} {ending}; run it outside the sandbox to see why")
        return os.fsdecode(output).strip()

    def _kill(self) -> None:
        with self._lock:
            if self._running and self._running.returncode is None:
                with suppress(OSError):  # it has just ended
                    os.killpg(self._running.pid, signal.SIGKILL)
