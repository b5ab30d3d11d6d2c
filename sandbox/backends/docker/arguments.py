"""The engine's command line for one container. Pure. It holds paths and limits, and never a variable."""

import os
from collections.abc import Iterator, Sequence

from policies.permissions import Limits
from sandbox.backends.docker.engine import Engine
from sandbox.backends.docker.mounts import Bind
from sandbox.values import SandboxError

_SHM_SIZE = "1g"
_HARDENING = {
    "--rm": "it goes when its launcher ends, and the launcher ends when we do",
    "--read-only": "the image's files",
    "--cap-drop=ALL": "also when the user is root",
    "--security-opt=no-new-privileges": "setuid programs gain nothing",
    "--security-opt=label=disable": "SELinux would otherwise need the user's files relabelled",
    "--init=false": "the launcher is pid 1, which no command can signal",
    "--ipc=private": "whatever the engine's default is",
    f"--shm-size={_SHM_SIZE}": "browsers and data loaders outgrow the default",
    "--no-healthcheck": "nothing runs in there but through the launcher",
    "--log-driver=none": "the engine keeps no output",
    "--pull=never": "the image is the one that was inspected",
    "--workdir=/": "the image's own may not exist",
}
_PODMAN = {
    "--read-only-tmpfs=false": "Podman would add writable folders of its own",
    "--http-proxy=false": "the user's proxy settings may hold a password",
    "--pid=private": "whatever containers.conf says",
    "--env-host=false": "the same",
    "--systemd=false": "that mode mounts the control groups writable",
}
_PODMAN_TMPFS = {
    "/dev/shm": f"rw,size={_SHM_SIZE},mode=1777",  # newer versions make their own read-only with the root
    "/run/secrets": "ro",  # mounts.conf would copy the host's subscription keys here
}
_DOCKER = {
    "--userns=host": "under userns-remap, files would belong to a stranger",
    **{
        f"--env={spell(f'{scheme}_proxy')}=": "Docker would copy it, with any password, from its config.json"
        for scheme in ("http", "https", "ftp", "all", "no")
        for spell in (str.lower, str.upper)
    },
}
# The engine's limits are the backstop. The watchdog's lie just below, so that it can say what happened.
_SPARE_MEMORY, _SPARE_PROCESSES = 128 << 20, 16


def user(engine: Engine) -> tuple[int, int]:
    """The ids inside that stand for the user, so that new files are theirs."""
    return (0, 0) if engine.rootless else (os.geteuid(), os.getegid())


def run(
    engine: Engine,
    *,
    name: str,
    image: str,
    command: Sequence[str],
    binds: Sequence[Bind],
    temp_volume: str,
    network: str,
    limits: Limits,
    devices: Sequence[str] = (),
) -> list[str]:
    """`network` is "none", which has only a loopback, or that of an earlier container of the same sandbox."""
    uid, gid = user(engine)
    words = [
        "run",
        f"--name={name}",
        f"--user={uid}:{gid}",
        *_HARDENING,
        *(_PODMAN if engine.podman else _DOCKER),
    ]
    if engine.podman:
        shared = {bind.target for bind in binds}
        words += [
            f"--tmpfs={path}:{options}" for path, options in _PODMAN_TMPFS.items() if path not in shared
        ]
    words += [f"--group-add={group}" for group in os.getgroups() if not engine.rootless]
    words.append(f"--network={network}")
    words += [f"--device={path}" for path in devices]
    words += _limits(engine, limits)
    words.append(f"--volume={temp_volume}")
    return [*words, *map(_mount, binds), f"--entrypoint={command[0]}", image, *command[1:]]


def _limits(engine: Engine, limits: Limits) -> Iterator[str]:
    if limits.memory and "memory" in engine.controllers:
        yield from (f"--{name}={limits.memory + _SPARE_MEMORY}" for name in ("memory", "memory-swap"))
    if limits.processes and "pids" in engine.controllers:
        yield f"--pids-limit={min(limits.processes + _SPARE_PROCESSES, 1 << 22)}"


def _mount(bind: Bind) -> str:
    """One line of CSV. Unlike `--volume`, it takes colons, and never creates a missing source."""
    for path in (bind.source, bind.target):
        # Engines carry paths in JSON, read CRLF as LF, and trim values.
        if path != path.encode(errors="replace").decode().strip() or "\r" in path:
            raise SandboxError(
                f"no engine can mount {path!r}: it is not UTF-8, has a CR or ends in a space. Rename it"
            )
    fields = [
        "type=bind",
        f"source={bind.source}",
        f"target={bind.target}",
        *["readonly"] * (not bind.writable),
    ]
    return "--mount=" + ",".join('"' + field.replace('"', '""') + '"' for field in fields)
