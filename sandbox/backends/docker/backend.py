"""The `docker` backend. The launcher runs inside the container, so no command pays for `docker exec`."""

import os
import socket
import struct
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

import policies
from policies.paths import depth, unique
from policies.permissions import Enforced, Permissions
from sandbox.backends import gpu
from sandbox.backends.base import Backend, Launcher, Setup, Surroundings
from sandbox.backends.docker import arguments, engine, image, mounts
from sandbox.backends.docker.mounts import Bind
from sandbox.backends.linux.rootfs import write_stand_in
from sandbox.backends.scratch import ScratchFolder
from sandbox.home import private_home
from sandbox.ipc import interpreter, protocol
from sandbox.ipc.requests import Container
from sandbox.kernel import landlock_rights
from sandbox.kernel.abi import abi_cap
from sandbox.values import SandboxError
from sandbox.workspace.broker_link import BrokerLink
from sandbox.workspace.broker_setup import confining, guards_files, waived_with_the_broker

_PACKAGE, _HOME, _SOCKET = "/.agent/sandbox", "/.agent/home", "/.agent/control"  # inside
_POLICIES = "/.agent/policies"  # the broker imports it from beside our own package
_ENGINES_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # for an image that sets none
_START_SECONDS, _STOP_SECONDS = 60, 5


class _Network(NamedTuple):
    path: str
    inode: int | None


def _network_of(control: socket.socket) -> _Network:
    """The namespace of the launcher that has just connected. Once confined, it can no longer be looked at."""
    pid, _, _ = struct.unpack("3i", control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    path = f"/proc/{pid}/ns/net"
    try:
        return _Network(path, os.stat(path).st_ino)
    except OSError:
        return _Network(path, None)


class DockerBackend(Backend):
    name = "docker"

    def __init__(self, setup: Setup) -> None:
        permissions, self._shared = setup.permissions, setup.shared
        self.engine = engine.find(permissions)
        self._image = image.obtain(self.engine.client, setup.image, setup.on_notice)
        self._name = f"agent-{os.urandom(8).hex()}"  # also of the volume that is /tmp in every container
        self._folder = os.path.join(permissions.agent_home, "containers", self._name)
        self._containers: list[_Container] = []
        self._launches = 0
        self._homes = private_home.Homes(self.name, lambda: self._folder)
        # Each container's client holds its lifeline too, so it goes after the last container.
        program, environment = self.engine.client
        self._scratch = ScratchFolder(
            self._folder, [program, "volume", "rm", "--force", self._name], environment
        )
        try:
            self._scratch.await_made()
        except SandboxError as error:
            self._scratch.close()
            raise SandboxError(f"{error}. Set AGENT_HOME to a writable folder") from None

    def narrow(self, permissions: Permissions) -> Permissions:
        return mounts.narrow(permissions)

    def missing(self, permissions: Permissions) -> Mapping[str, str]:
        return waived_with_the_broker(permissions, 0)  # Only a container can tell its Landlock.

    def brokered(self, permissions: Permissions) -> bool:
        return guards_files(permissions)

    def launch(self, permissions: Enforced) -> Launcher:
        self._launches += 1
        name = f"{self._name}-{self._launches}"
        for container in self._containers:
            if container.gone():
                container.close()
        self._containers = [container for container in self._containers if not container.lost]
        self.separate_loopbacks = not self._containers
        try:
            os.mkdir(f"{self._folder}/{name}", 0o700)
            self._containers.append(self._launch(name, permissions))
        except OSError as error:
            raise SandboxError(f"cannot prepare a container: {error}") from None
        return self._containers[-1]

    def _launch(self, name: str, permissions: Permissions) -> "_Container":
        plan, folder = mounts.make_plan(permissions), f"{self._folder}/{name}"
        shared = mounts.binds(plan.kinds, f"{folder}/masks", dict(permissions.stand_ins))
        home = self._homes.get(permissions).show(permissions, at=_HOME, programs=False)
        own_binds, environment = self._furnish(permissions, plan, folder, home)
        temp = "/var/tmp" if "/tmp" in plan.kinds else "/tmp"
        earlier = self._containers[-1] if self._containers else None
        words = arguments.run(
            self.engine,
            name=name,
            image=self._image.id,
            command=interpreter.command("os", python="python3", package=_PACKAGE, connect=_SOCKET),
            binds=[*shared, *own_binds],
            temp_volume=f"{self._name}:{temp}",
            network=self._join(earlier) if earlier else "none",
            limits=permissions.limits,
            devices=gpu.devices(permissions),
        )
        inside = _inside_plan(plan, shared, temp)
        client, control = self._start(words, folder)
        network = _network_of(control)
        interpreter.begin(control, "sandbox.backends.docker.init", inside)
        abi = _landlock_abi(control)
        notes = (
            f"Commands run in a container: programs and system files are the image {self._image.name}'s.",
            "Of the host's files only the workspace and granted paths exist: ask to read any other.",
            "A server from before a grant stays reachable, but its process cannot be seen or killed.",
        )
        around = Surroundings(temp, home, environment, notes)
        bits = landlock_rights.rights(permissions.agent_home)
        rights = [("/", bits["read"]), ("/dev", bits["device"])]
        private = [temp, *(bind.target for bind in own_binds if bind.writable), "/dev/shm", "/dev/mqueue"]
        memory = [("/proc", bits["memory"])]
        confined = confining(self._shared, permissions, abi, rights, private, memory, may_borrow=False)
        with confined as (confinement, link, fds):
            try:
                protocol.send_request(control, confinement, fds)
            except OSError:
                pass  # it died already, and waiting for it says why
            container = _Container(self.engine.client, name, client, plan, network, link, control, around)
        masked = (bind for bind in shared if plan.kinds[bind.target] == "stand-in")
        container.stand_ins = {plan.snapshot.existing[bind.target]: bind.source for bind in masked}
        if self.engine.podman and earlier and not (network.inode and network.inode == earlier.network.inode):
            container.close()  # the earlier one ended just then, and another process took its pid
            raise SandboxError("the container did not join the sandbox's network. Try again")
        return container

    def _join(self, earlier: "_Container") -> str:
        """Podman would keep a container that another one names, and start it again."""
        return f"ns:{earlier.network.path}" if self.engine.podman else f"container:{earlier.name}"

    def _furnish(
        self, permissions: Permissions, plan: mounts.Plan, folder: str, home: private_home.View
    ) -> tuple[list[Bind], dict[str, str]]:
        """What makes an image feel like the user's machine: their name and their home."""
        binds = [Bind(interpreter.PACKAGE, _PACKAGE, False), Bind(f"{folder}/control", _SOCKET, False)]
        binds.append(Bind(os.path.dirname(policies.__file__), _POLICIES, False))
        binds.append(Bind(home.folder, _HOME, True))
        if not depth("/etc/passwd", plan.kinds):
            binds += mounts.accounts(*arguments.user(self.engine), home.path or permissions.home, folder)
        # The host's PATH means nothing in there, but for a project's own folders, such as .venv/bin.
        given = dict(permissions.environment.set).get("PATH") or os.environ.get("PATH", "")
        path = [entry for entry in given.split(":") if depth(entry, plan.kinds)]
        path += self._image.environment.get("PATH", _ENGINES_PATH).split(":")
        environment = {"LANG": "C.UTF-8", **self._image.environment, **dict(permissions.environment.set)}
        environment |= {"PATH": ":".join(unique(path)), "HOME": home.path or permissions.home}
        if arguments.user(self.engine)[0] == 0:
            environment["TAR_OPTIONS"] = "--no-same-owner"  # this root cannot give files away
        return binds, environment

    def _start(self, words: list[str], folder: str) -> "tuple[subprocess.Popen[bytes], socket.socket]":
        """Runs the container, and returns its client and the one connection that its launcher makes."""
        with ExitStack() as stack:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            by_descriptor = os.open(folder, os.O_PATH)  # a socket's path is limited to 108 bytes
            stack.callback(os.close, by_descriptor)
            listener.bind(f"/proc/self/fd/{by_descriptor}/control")
            listener.listen(1)
            log = stack.enter_context(open(f"{folder}/log", "w+b"))
            client = self.engine.client.start(
                *words, stdin=self._scratch.lifeline.fileno(), output=log.fileno()
            )
            listener.settimeout(0.05)
            for _ in range(_START_SECONDS * 20):
                try:
                    return client, listener.accept()[0]
                except TimeoutError:
                    if client.poll() is not None:
                        break
            client.kill()
            client.wait()
            log.seek(0)
            raise SandboxError(
                f"the container did not start: {engine.reason(log.read(1 << 16))}. The image needs python3 "
                "3.11 or later, and the engine must see the files that we see: it cannot from a container"
            )

    def close(self) -> None:
        for container in self._containers:
            container.close()
        self._scratch.close()
        self._homes.close()


def _landlock_abi(control: socket.socket) -> int:
    """The launcher's first words. If it has died instead, its reason is left for `await_ready`."""
    control.settimeout(_START_SECONDS)
    try:
        first = control.recv(1, socket.MSG_PEEK)
        return protocol.receive_reply(control, 0, [])[1] if first == bytes([protocol.DONE]) else 0
    except (OSError, EOFError):
        return 0


def _inside_plan(plan: mounts.Plan, shared: list[Bind], temp: str) -> Container:

    def identity(bind: Bind) -> tuple[int, int]:
        if bind.source == bind.target:
            return plan.snapshot.existing[bind.target]
        found = os.stat(bind.source)
        return found.st_dev, found.st_ino

    return {
        "mounts": {bind.target: (identity(bind), bind.writable) for bind in shared},
        "temp": temp,
        "abi_cap": abi_cap(),
    }


class _Container(Launcher):
    def __init__(
        self,
        engine_client: engine.Client,
        name: str,
        process: "subprocess.Popen[bytes]",
        plan: mounts.Plan,
        network: _Network,
        broker: BrokerLink | None,
        control: socket.socket,
        around: Surroundings,
    ) -> None:
        self.name, self._engine, self._process, self._plan = name, engine_client, process, plan
        self.network = network
        self.stand_ins: dict[tuple[int, int], str] = {}  # by the identity of the file that each covers
        super().__init__(control, around, broker=broker)

    def stale(self) -> bool:
        return self._plan.snapshot.changed()

    def repair(self, permissions: Enforced) -> bool:
        """No engine can add a mount to a running container. So it may go on only if it lacks none."""
        old, new = self._plan, mounts.make_plan(permissions)
        guarded = {path for path, kind in new.kinds.items() if kind != "write" and depth(path, old.kinds)}
        for path, content in permissions.stand_ins:  # Its mount has gone along if its folder was moved.
            if source := self.stand_ins.get(new.snapshot.existing.get(path, (0, 0))):
                write_stand_in(source, content)
                guarded.discard(path)
        if any(
            old.kinds.get(path) != new.kinds[path]
            or old.snapshot.existing[path] != new.snapshot.existing[path]
            for path in guarded
        ):
            return False
        self._plan = new
        return not self.broker or self.broker.follow(permissions)

    def close(self) -> None:
        """The launcher exits when its socket closes, and the kernel then ends all in the container."""
        super().close()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            try:
                self._engine.ask("rm", "--force", self.name)
            except SandboxError:
                pass  # it went meanwhile, or the engine did
            self._process.kill()
            self._process.wait()
