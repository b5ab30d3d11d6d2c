"""Runs the user's own ssh, for one of git's two services at one approved address."""

import os
import shlex
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from policies import PolicyError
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


@contextmanager
def connect(user: user_git.UserGit, address: Address, service: str, link: Link) -> Iterator[socket.socket]:
    """Attaches the service's input and output to the link, once the server has begun to answer."""
    program = os.environ.get("GIT_SSH_COMMAND") or user.get("core.sshcommand")
    program = program or shlex.quote(os.environ.get("GIT_SSH") or "ssh")
    settings = f"{user.permissions.home}/.ssh/config"
    lines = os.fsdecode(files.read(settings) or b"").splitlines()
    user.vet(f"{program} {settings}")
    user.vet("\n".join(line for line in lines if not line.lstrip().startswith("#")))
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
