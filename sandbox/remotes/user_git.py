"""The user's git settings, and the programs that they name, which run outside the sandbox.

No program, file or setting that a command could have written is used. Every failure is a PolicyError.
"""

import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import IO

from policies import PolicyError, remotes
from policies.helpers import Helper, helper_command, shell_words
from policies.mentions import roots
from policies.paths import depth, trail
from policies.permissions import Grant, Permissions
from policies.remotes import Address
from policies.tables.protected import protected_entry
from policies.tables.toolchains import is_untrusted
from sandbox.git import gitconfig, repository

TIMEOUT = 60.0  # seconds: enough to touch a security key, or to answer a keychain's dialog
# Kills a process group when its input closes, which happens even if the agent is killed.
_REAPER = ("/bin/sh", "-c", 'read _; kill -9 "-$0"')


class UserGit:
    def __init__(self, permissions: Permissions) -> None:
        self.permissions = permissions
        self.git_folder = repository.git_folder_around(permissions.workspace)

    @cached_property
    def _git(self) -> Helper:
        return helper_command(["git"], self.permissions, os.environ)

    @cached_property
    def environment(self) -> dict[str, str]:
        """With no terminal to prompt on: it is the agent's."""
        kept = {name: value for name, value in self._git.environment.items() if name != "GPG_TTY"}
        return kept | {"GIT_TERMINAL_PROMPT": "0"}

    @cached_property
    def _entries(self) -> list[tuple[str, str, str]]:
        """Each setting's origin, key and value. Only with `-z` can no value pass for another setting."""
        where = f"--git-dir={self.git_folder or os.devnull}"
        done = self.run("git", [*self._git.argv, where, "config", "--list", "--show-origin", "-z"])
        if done.returncode:
            raise PolicyError("`git config --list` fails outside the sandbox. Run it to see why.")
        fields = os.fsdecode(done.stdout).split("\0")
        parts = zip(fields[::2], (entry.partition("\n") for entry in fields[1::2]), strict=False)
        return [(origin, key, value if assigned else "true") for origin, (key, assigned, value) in parts]

    @cached_property
    def settings(self) -> list[tuple[str, str]]:
        """Those that commands cannot have chosen, or that are harmless if they did."""
        return [
            (key, value)
            for origin, key, value in self._entries
            if not key.startswith(("include", "safe."))  # git ignores a repository's `safe`, but not ours
            and (not origin.startswith("file:") or self._trusts(origin.removeprefix("file:"), key))
        ]

    @cached_property
    def remotes(self) -> list[tuple[str, str, Address]]:
        """Each HTTPS or SSH remote's name, `fetch` or `push`, and address, by the rules of git-config(1)."""
        urls, push_urls = self._subsections("remote", "url"), self._subsections("remote", "pushurl")
        found = []
        for name in {**urls, **push_urls} if self.git_folder else ():
            own = urls.get(name, [])
            plain = [self._rewrite(url, "insteadof") or url for url in own]
            pushes = [self._rewrite(url, "insteadof") or url for url in push_urls.get(name, ())]
            pushes = pushes or [new for url in own if (new := self._rewrite(url, "pushinsteadof"))] or plain
            found += [(name, "fetch", url) for url in plain[:1]] + [(name, "push", url) for url in pushes]
        return [(name, use, address) for name, use, url in found if (address := remotes.parse_address(url))]

    def _subsections(self, section: str, name: str) -> dict[str, list[str]]:
        """The values of `section.*.name`. A remote's empty address drops those before it."""
        found: dict[str, list[str]] = {}
        for _, key, value in self._entries:
            if key.startswith(f"{section}.") and key.endswith(f".{name}"):
                subsection = key[len(section) + 1 : -len(name) - 1]
                cleared = section == "remote" and not value
                found[subsection] = [] if cleared else [*found.get(subsection, ()), value]
        return found

    def _rewrite(self, url: str, rule: str) -> str | None:
        """The longest start that fits is replaced."""
        bases = self._subsections("url", rule).items()
        fitting = [(start, base) for base, starts in bases for start in starts if url.startswith(start)]
        start, base = max(fitting, key=lambda pair: len(pair[0]), default=("", None))
        return None if base is None else base + url.removeprefix(start)

    def _trusts(self, file: str, key: str) -> bool:
        permissions, untrusted = self.permissions, roots(self.permissions)
        for step in trail(file):
            guarded = protected_entry(step) and not depth(step, permissions.unprotected)  # as .git/config is
            if is_untrusted(step, permissions.home, untrusted) and not guarded:
                return False
        # As git itself, which runs nothing that a stranger's repository names.
        return not key.endswith(gitconfig.PROGRAM_ENDINGS) or os.stat(file).st_uid in (0, os.getuid())

    def get(self, *keys: str) -> str:
        """The last value of any of them. Keys are in lower case."""
        return next((value for key, value in reversed(self.settings) if key in keys), "")

    def is_on(self, key: str) -> bool:
        return self.get(key).lower() not in ("", "false", "no", "off", "0")

    def signing_key(self) -> str:
        """Empty if there is none."""
        if key := self.get("user.signingkey"):
            return key
        if self.get("gpg.format") == "ssh" or not self.get("user.email"):
            return ""
        return f"{self.get('user.name')} <{self.get('user.email')}>"

    def pin(self, grants: Iterable[Grant]) -> tuple[Grant, ...]:
        return tuple(dict.fromkeys(pinned for grant in grants for pinned in self._pinned(grant)))

    def _pinned(self, grant: Grant) -> list[Grant]:
        if grant.kind == "sign":
            key = self.signing_key() if grant.target == remotes.USUAL_KEY else grant.target
            return [Grant("sign", key)] if key else []
        name, space, refs = grant.target.partition(" ")
        if remotes.parse_address(name):
            return [grant]
        found = [(use, address.text) for own, use, address in self.remotes if own == name]
        if not found:
            raise PolicyError(f"This repository has no HTTPS or SSH remote {name!r}. See `git remote -v`.")
        pushes = [Grant("push", text + space + refs) for use, text in found if use == "push" and refs]
        fetches = [Grant("remote", text) for use, text in found if use == "fetch"]
        return [*pushes, *(fetch for fetch in fetches if not remotes.covered(fetch, pushes))]

    def vet(self, script: str) -> None:
        """Refuses shell text, or a settings file, that names a path or program that commands could write."""
        helper_command(["/bin/sh", "-c", script], self.permissions, os.environ)
        for word in dict.fromkeys(shell_words(script)):
            if not word.startswith(".") and shutil.which(word, path=self.environment["PATH"]):
                helper_command([word], self.permissions, os.environ)

    def git(self, what: str, *words: str, data: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        """Runs git in no repository, with `settings` and no others."""
        variables = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull, "GIT_DIR": os.devnull}
        for number, (key, value) in enumerate(self.settings):
            variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        variables["GIT_CONFIG_COUNT"] = str(len(self.settings))
        return self.run(what, [*self._git.argv, *words], data, variables)

    def run(
        self, what: str, argv: Sequence[str], data: bytes = b"", variables: Mapping[str, str] | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        with self.start(argv, subprocess.PIPE, subprocess.PIPE, variables) as process:
            try:
                output, errors = process.communicate(data, TIMEOUT)
            except subprocess.TimeoutExpired:
                raise no_answer(what) from None
        return subprocess.CompletedProcess(argv, process.returncode, output, errors)

    @contextmanager
    def start(
        self, argv: Sequence[str], stdio: int, errors: int | IO[bytes], variables: Mapping[str, str] | None
    ) -> Iterator[subprocess.Popen[bytes]]:
        """The program and all in its process group end with the block."""
        try:
            process = subprocess.Popen(
                argv,
                stdin=stdio,
                stdout=stdio,
                stderr=errors,
                cwd="/",
                env=self.environment | dict(variables or {}),
                start_new_session=True,
            )
        except OSError as error:
            raise PolicyError(f"Cannot run {argv[0]} outside the sandbox: {error.strerror}.") from None
        reaper = [*_REAPER, str(process.pid)]
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        with (
            process,
            subprocess.Popen(
                reaper, stdin=pipe, stdout=nowhere, stderr=nowhere, env={}, start_new_session=True
            ),
        ):
            yield process


def no_answer(what: str) -> PolicyError:
    return PolicyError(f"{what} gave no answer in {TIMEOUT:.0f} seconds. It has no terminal to ask on.")


def last_lines(errors: bytes) -> str:
    return " ".join(line.strip() for line in errors.decode(errors="replace").strip().splitlines()[-3:])[-500:]
