"""Signs a commit or a tag, and nothing else, with the program and key that the user's git would use."""

import os
import re
import tempfile
from pathlib import Path

from policies import PolicyError
from policies.helpers import helper_command
from sandbox.remotes.user_git import UserGit, last_lines

MAX_OBJECT = 1 << 20  # bytes
_ID = "[0-9a-f]{40}(?:[0-9a-f]{24})?"
_COMMIT = re.compile(rf"tree {_ID}\n(?:parent {_ID}\n)*author .+\ncommitter .+\n(?:.+\n)*\n(?P<title>.*)")
_TAG = re.compile(rf"object {_ID}\ntype \w+\ntag (?P<title>.+)\ntagger .+\n")
_PROGRAMS = {"openpgp": "gpg", "x509": "gpgsm", "ssh": "ssh-keygen"}


def describe(payload: bytes) -> str:
    text = payload.decode(errors="replace")
    for kind, pattern in (("commit", _COMMIT), ("tag", _TAG)):
        if match := pattern.match(text):
            return f"{kind} {match['title'][:200]!r}"
    raise PolicyError("The sandbox signs only commits and tags.")


def sign(user: UserGit, key: str, payload: bytes) -> bytes:
    kind = user.get("gpg.format") or "openpgp"
    named = user.get(f"gpg.{kind}.program", *(["gpg.program"] if kind == "openpgp" else []))
    program = helper_command([named or _PROGRAMS.get(kind, "gpg")], user.permissions, os.environ).argv[0]
    if kind == "ssh":
        return _sign_with_ssh(user, program, key, payload)
    user.vet(os.environ.get("GNUPGHOME") or "~/.gnupg")  # its settings name programs
    done = user.run(program, [program, "--status-fd=2", "-bsau", key], payload)
    if done.returncode or b"[GNUPG:] SIG_CREATED " not in done.stderr:
        raise _failure(program, done.stderr)
    return done.stdout


def _sign_with_ssh(user: UserGit, program: str, key: str, payload: bytes) -> bytes:
    """Through files, as git does: a password manager's signer takes nothing else."""
    os.makedirs(user.permissions.agent_home, 0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="signing-", dir=user.permissions.agent_home) as name:
        folder = Path(name)
        (folder / "object").write_bytes(payload)
        if key.startswith(("key::", "ssh-")):  # a public key, whose private half an agent holds
            (folder / "key").write_text(key.removeprefix("key::"))
            words = [f"{folder}/key", "-U"]
        else:
            user.vet(key)
            words = [os.path.expanduser(key)]
        done = user.run(program, [program, "-Y", "sign", "-n", "git", "-f", *words, f"{folder}/object"])
        if done.returncode or not (folder / "object.sig").exists():
            raise _failure(program, done.stderr)
        return (folder / "object.sig").read_bytes()


def _failure(program: str, errors: bytes) -> PolicyError:
    return PolicyError(f"{program} could not sign, outside the sandbox: {last_lines(errors)}")
