"""Runs the user's programs that print a secret. They run outside the sandbox, so each is vetted first."""

import os
import subprocess
import threading
import time
from contextlib import suppress
from typing import BinaryIO

from policies.errors import PolicyError
from policies.helpers import Helper, helper_command
from policies.permissions import Permissions

TIMEOUT = 60.0  # long enough to unlock a password manager
KEEP_SECRET = 300.0  # seconds; short-lived tokens commonly last an hour
KEEP_FAILURE = 2.0  # so that requests which waited together do not each run it again
# Kills the helper's process group when the pipe on stdin closes, which it does even if we are killed.
_WITH_LIFELINE = 'exec 3<&0 </dev/null; (read -r _ <&3; kill -s KILL 0) >/dev/null & exec "$@" 3<&-'

Words = tuple[str, ...]


class Helpers:
    def __init__(self) -> None:
        self._one_at_a_time = threading.Lock()  # two must not prompt the user at once
        self._results: dict[Words, tuple[float, str | PolicyError]] = {}  # with when each expires
        self._lock = threading.Lock()  # for the two below
        self._lifeline: BinaryIO | None = None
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
        self._cut_lifeline()

    def _run(self, words: Words, permissions: Permissions) -> str:
        with self._start(helper_command(words, permissions, os.environ)) as process:
            try:
                output = process.communicate(timeout=TIMEOUT)[0]
            except subprocess.TimeoutExpired:
                raise PolicyError(f"its helper {words[0]} did not end within {TIMEOUT:g} s") from None
            finally:
                self._cut_lifeline()
        if process.returncode or not output.strip():
            ending = f"exited {process.returncode}" if process.returncode else "printed nothing"
            raise PolicyError(f"its helper {words[0]} {ending}; run it outside the sandbox to see why")
        return os.fsdecode(output).strip()

    def _start(self, helper: Helper) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._closed:
                raise PolicyError("the sandbox is closed")
            theirs, ours = os.pipe()
            self._lifeline = open(ours, "wb")  # noqa: SIM115 (it outlives this call)
        with open(theirs, "rb") as lifeline:
            return subprocess.Popen(
                ["/bin/sh", "-c", _WITH_LIFELINE, "helper", *helper.argv],
                env=helper.environment,
                cwd="/",
                stdin=lifeline,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # the error goes to a command, and this may hold the secret
                start_new_session=True,
            )

    def _cut_lifeline(self) -> None:
        with self._lock:
            if self._lifeline:
                self._lifeline.close()
