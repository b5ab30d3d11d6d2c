"""Runs the user's own ssh, for one of git's two services at one approved address."""

import glob
import os
import re
import shlex
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from policies import PolicyError
from policies.helpers import shell_words
from policies.remotes import Address
from sandbox.common import files
from sandbox.network.connection import Link
from sandbox.remotes import user_git

_OPTIONS = (
    "BatchMode=yes",  # nobody could answer a prompt
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
    "PermitLocalCommand=no",
    "RequestTTY=no",
    "SendEnv=GIT_PROTOCOL",
)

_INCLUDE = re.compile(r"^[ \t]*include[ \t=](.*)", re.IGNORECASE | re.MULTILINE)


def _vet_settings(user: user_git.UserGit) -> None:
    """`~/.ssh/config` and all that it includes, for whichever host: each can name a program."""
    folder = f"{user.permissions.home}/.ssh"
    paths = [f"{folder}/config"]
    for path in paths:
        text = re.sub(r"(?m)^[ \t]*#.*", "", os.fsdecode(files.read(path) or b""))
        patterns = [
            os.path.join(folder, word) for line in _INCLUDE.findall(text) for word in shell_words(line)
        ]
        user.vet(f"{shlex.join([path, *patterns])}\n{text}")
        included = (match for pattern in patterns for match in glob.glob(pattern))
        paths += [match for match in included if match not in paths]


@contextmanager
def connect(user: user_git.UserGit, address: Address, service: str, link: Link) -> Iterator[socket.socket]:
    """Attaches the service's input and output to the link, once the server has begun to answer."""
    program = os.environ.get("GIT_SSH_COMMAND") or user.get("core.sshcommand")
    program = program or shlex.quote(os.environ.get("GIT_SSH") or "ssh")
    user.vet(program)
    _vet_settings(user)
    # Quoted as git does, which is all that a forge's restricted shell reads.
    path = "".join(f"'\\{letter}'" if letter in "'!" else letter for letter in address.path)
    argv = ["/bin/sh", "-c", f'{program} "$@"', "ssh", *(f"-o{option}" for option in _OPTIONS)]
    argv += ["-p", str(address.port)] if address.port else []
    argv += ["--", f"{address.login}@{address.host}".removeprefix("@"), f"{service} '{path}'"]
    version = {"GIT_PROTOCOL": "version=2" if service == "git-upload-pack" else ""}
    ours, theirs = socket.socketpair()
    with theirs, tempfile.TemporaryFile() as errors:
        link.attach(ours)
        with user.start(argv, theirs.fileno(), errors, version):
            theirs.close()
            patience = ours.gettimeout()
            ours.settimeout(user_git.TIMEOUT)
            try:
                answered = ours.recv(1, socket.MSG_PEEK)
            except TimeoutError:
                raise user_git.no_answer("ssh") from None
            if not answered:
                said = user_git.last_lines(os.pread(errors.fileno(), 1 << 16, 0))
                raise PolicyError(f"ssh to {address.text} failed outside the sandbox: {said}")
            ours.settimeout(patience)
            yield ours
