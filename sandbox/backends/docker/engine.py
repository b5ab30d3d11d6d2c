"""Finds Docker or Podman and runs its client, which acts with the user's full rights."""

import json
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from policies.paths import beneath
from policies.permissions import Permissions
from policies.tables.protected import home_entry
from sandbox.values import SandboxError

# Never PATH: it often leads into a project, where this or an earlier sandbox could have planted a `docker`.
_FOLDERS = (
    "/usr/local/bin",
    "/usr/bin",
    "/bin",
    "/usr/sbin",
    "/sbin",
    "/snap/bin",
    "/run/current-system/sw/bin",
)
# What a client needs to find its engine and its registries. No other variable reaches it.
_PREFIXES = ("DOCKER_", "BUILDKIT_", "CONTAINER_", "CONTAINERS_", "REGISTRY_", "XDG_", "DBUS_", "SSL_CERT_")
_NAMES = ("HOME", "USER", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_ANSWER_SECONDS = 30
_LOCAL_ONLY = "The docker backend needs an engine on this machine's own kernel, with which it shares sockets"
_WHOLE_AGENT = "With Docker Desktop or Colima, run the whole agent in a container: see docs/macos.md"


class Client(NamedTuple):
    program: str
    environment: dict[str, str]

    def start(self, *arguments: str, stdin: int, output: int) -> "subprocess.Popen[bytes]":
        """In a session of its own, so that Ctrl-C at the terminal does not end a container."""
        try:
            return subprocess.Popen(
                [self.program, *arguments],
                env=self.environment,
                cwd="/",
                stdin=stdin,
                stdout=output,
                stderr=output if output >= 0 else subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise SandboxError(f"cannot run {self.program}: {error.strerror}") from None

    def ask(self, *arguments: str) -> str:
        command = [self.program, *arguments]
        try:
            done = subprocess.run(
                command,
                env=self.environment,
                cwd="/",
                input=b"",
                capture_output=True,
                timeout=_ANSWER_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SandboxError(f"{self.program} did not answer: {error}") from None
        if done.returncode:
            raise SandboxError(f"`{self.program} {arguments[0]}` failed: {reason(done.stderr)}")
        return done.stdout.decode(errors="replace")

    def ask_json(self, *arguments: str) -> Any:
        try:
            return json.loads(self.ask(*arguments))
        except ValueError:
            raise SandboxError(f"`{self.program} {arguments[0]}` did not answer in JSON") from None

    def follow(self, *arguments: str, progress: Callable[[str], None]) -> None:
        """Runs a long job, and passes on each line that it prints."""
        last: deque[bytes] = deque(maxlen=3)
        with self.start(*arguments, stdin=subprocess.DEVNULL, output=subprocess.PIPE) as process:
            try:
                for line in filter(bytes.strip, process.stdout or ()):
                    last.append(line)
                    progress(line.decode(errors="replace").strip())
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            raise SandboxError(f"`{self.program} {arguments[0]}` failed: {reason(b''.join(last))}")


class Engine(NamedTuple):
    client: Client
    podman: bool
    rootless: bool  # the container's root is the user
    controllers: frozenset[str]  # of "memory" and "pids", the limits that it can set


def reason(output: bytes) -> str:
    """The end of what a client printed, on one line and without its advice to read the help."""
    lines = [
        line for line in output.decode(errors="replace").splitlines() if line.strip() and "--help" not in line
    ]
    return " ".join(lines[-3:])[-1000:] or "it gave no reason"


def find(permissions: Permissions) -> Engine:
    """The first engine that answers. AGENT_CONTAINER_ENGINE names one, or gives its client's full path."""
    if sys.platform != "linux":
        raise SandboxError(f"{_LOCAL_ONLY}, and here containers run in a virtual machine. {_WHOLE_AGENT}")
    chosen = os.environ.get("AGENT_CONTAINER_ENGINE")
    folders = [folder for folder in _FOLDERS if _trusted(folder, permissions)]
    environment = {k: v for k, v in os.environ.items() if k.startswith(_PREFIXES) or k.upper() in _NAMES}
    environment = {k: v for k, v in environment.items() if k == "HOME" or _safe_setting(v, permissions)}
    environment["PATH"] = ":".join(folders) or "/dev/null"  # for its credential helpers and runtimes
    problems = []
    for name in [chosen] if chosen else ["docker", "podman"]:
        paths = (os.path.join(folder, name) for folder in folders)
        program = next((p for p in paths if os.access(p, os.X_OK) and _trusted(p, permissions)), None)
        try:
            if program:
                return _examine(Client(program, environment))
        except SandboxError as error:
            problems.append(str(error))
    raise SandboxError(
        "; ".join(problems)
        or f"found no {chosen or 'docker or podman'} that commands could not have written. Install Docker or "
        "Podman, or set AGENT_CONTAINER_ENGINE to the full path of one outside the writable folders"
    )


def _trusted(path: str, permissions: Permissions) -> bool:
    places = (path, os.path.realpath(os.path.dirname(path)), os.path.realpath(path))
    # The workspace counts under read-only too: an earlier thread could write it.
    earlier = () if permissions.workspace == "/" else (permissions.workspace,)
    roots = (*earlier, *permissions.writable, *permissions.others_write)
    return not any(beneath(place, root) for place in places for root in roots)


def _safe_setting(value: str, permissions: Permissions) -> bool:
    """DOCKER_CONFIG, CONTAINERS_CONF and their kin lead to plugins and runtimes, which a client runs."""
    paths = (path for path in value.split(":") if value.startswith("/") and path)
    home = permissions.home
    # Where the workspace covers the home folder, its dot entries are protected.
    guarded = beneath(home, permissions.workspace)
    return all(_trusted(p, permissions) or (guarded and home_entry(os.path.realpath(p), home)) for p in paths)


def _examine(client: Client) -> Engine:
    variable = "CONTAINER_HOST" if os.path.basename(client.program) == "podman" else "DOCKER_HOST"
    if not (client.environment.get(variable) or "unix:").startswith("unix:"):
        raise SandboxError(f"{_LOCAL_ONLY}, but {variable} is not a unix socket. Unset it")
    return describe(client, client.ask_json("info", "--format", "{{json .}}"))


def describe(client: Client, info: dict[str, Any]) -> Engine:
    """Reads either engine's `info`. A `docker` may be Podman in disguise."""
    if errors := info.get("ServerErrors"):
        raise SandboxError(f"{client.program} has no engine: {errors[0]}")
    if host := info.get("host"):
        kernel, rootless = host.get("kernel"), host["security"]["rootless"]
        # Only the unified hierarchy can be handed to a user.
        usable = () if rootless and host.get("cgroupVersion") != "v2" else host.get("cgroupControllers") or ()
    else:
        kernel, rootless = info.get("KernelVersion"), "name=rootless" in (info.get("SecurityOptions") or ())
        usable = [name for name in ("memory", "pids") if info.get(f"{name.title()}Limit")]
    if kernel != os.uname().release or "Docker Desktop" in info.get("OperatingSystem", ""):
        raise SandboxError(
            f"{_LOCAL_ONLY}, but {client.program} leads to another machine, or to Docker Desktop's VM. "
            "Select a local engine (`docker context use default`), or use another backend"
        )
    return Engine(client, bool(host), rootless, frozenset(usable))
