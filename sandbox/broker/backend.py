"""The `landlock` backend: Landlock, seccomp and a broker. It needs no namespace and no privilege."""

import _socket
import errno
import marshal
import os
import select
import threading
from collections.abc import Callable, Mapping
from typing import Any

from policies.paths import depth
from policies.permissions import Grant, Permissions, PolicyError
from sandbox import caches, interpreter
from sandbox.backend import Backend, Launcher
from sandbox.broker import filters, warm
from sandbox.broker.owned import Owned
from sandbox.broker.rights import DEVICES, Rights
from sandbox.launcher import wire
from sandbox.linux import landlock, support
from sandbox.linux.filters import compiled
from sandbox.values import Denial, SandboxError

NOTES = (
    "/tmp is not writable: use $TMPDIR.",
    "Caches in ~ are read-only: XDG_CACHE_HOME, CARGO_HOME and the like name private ones.",
    "Servers share the host's loopback: a port may be taken, and the user's programs can reach them.",
    "There is no UDP, no unix datagram server and no System V IPC.",
)
_ABOUT_FILES = "mode workspace home agent_home writable protected unprotected hidden revealed readable"


class LandlockBackend(Backend):
    name = "landlock"
    shares_loopback = True

    def __init__(self, permissions: Permissions, **options: Any) -> None:
        super().__init__(permissions, **options)
        self.abi = landlock.kernel_abi(support.abi_cap())
        if not self.abi:
            raise SandboxError(
                "there is no Landlock: it needs Linux 5.14 or later, with `landlock` in the kernel's "
                "lsm= list, and a container's seccomp profile must allow it"
            )
        try:
            os.makedirs(permissions.agent_home, 0o700, exist_ok=True)  # now, or it would outdate the rules
        except OSError:
            pass
        self._layers: caches.Layers | None = None
        self._folder = ""
        self._shared = select.epoll()
        self._locks = os.memfd_create("locks")
        self.proxy = _ProxyListener(Owned(self._shared.fileno()))

    def launch(self, permissions: Permissions) -> Launcher:
        try:
            temp, shared_memory = self._private_folders()
        except OSError as error:
            raise SandboxError(f"cannot make a temp folder: {error}. Set TMPDIR to a writable one") from None
        cache, environment = self._caches(permissions, temp)
        private = (temp, shared_memory, cache)
        permissions = _enforced(permissions)
        rights = Rights(permissions, private)
        plan = {
            "abi": self.abi,
            "permissions": {name: getattr(permissions, name) for name in _ABOUT_FILES.split()},
            "private": private,
            "temp": self._folder,
            "shared_memory": shared_memory,
            "devices": (*DEVICES, "/dev/ptmx", "/dev/pts/ptmx"),
            "ports": permissions.network.ports,
            "proxy": self.proxy.port,
            "broker_rights": rights.for_broker(),
            "command_rights": rights.for_commands(),
            "base_filter": compiled(filters.base_without_password(), permissions.agent_home),
            "filter": compiled(filters.all_rules(self.abi, rights.every_open), permissions.agent_home),
        }
        pid, control = interpreter.start("sandbox.broker.keeper", plan)
        ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        try:
            wire.send_request(control, None, [self._shared.fileno(), self._locks, theirs.fileno()])
        except OSError:
            pass  # It died already, and waiting for it says why.
        theirs.close()
        link = _Link(ours, permissions, self.on_denial)
        return _Launcher(self, link, rights, control, pid=pid, temp=temp, environment=environment)

    def _private_folders(self) -> tuple[str, str]:
        if not self._folder:
            name = f"agent-{os.urandom(5).hex()}"
            folder = os.path.join(os.path.realpath(os.environ.get("TMPDIR") or "/tmp"), name)
            os.mkdir(folder, 0o700)
            self._folder = folder
            for part in ("tmp", "shm"):
                os.mkdir(f"{folder}/{part}", 0o700)
        return f"{self._folder}/tmp", f"{self._folder}/shm"

    def _caches(self, permissions: Permissions, temp: str) -> tuple[str, dict[str, str]]:
        """The folder that takes what tools cache, and the variables that lead them there."""
        # Java takes no notice of TMPDIR, and this is the only variable that every JVM reads.
        java = f'{os.environ.get("JAVA_TOOL_OPTIONS", "")} "-Djava.io.tmpdir={temp}" -XX:-UsePerfData'
        environment = {"JAVA_TOOL_OPTIONS": java.lstrip()}
        if permissions.mode != "workspace-write":
            return temp, environment
        try:
            first = self._layers is None
            self._layers = self._layers or caches.Layers(permissions)
            folder = self._layers.folder()
        except OSError:  # Our home is read-only or full.
            return temp, environment | caches.variables(permissions, f"{temp}/.caches")
        if first:
            warm.warm(_enforced(permissions), folder)
        return folder, environment | caches.variables(permissions, folder)

    def close(self) -> None:
        self.proxy.close()
        self._shared.close()
        os.close(self._locks)
        if self._layers:
            self._layers.close()
        if self._folder:
            _remove(self._folder)


def _remove(folder: str) -> None:
    try:
        for path in (f"{folder}/tmp", f"{folder}/shm", folder):
            os.rmdir(path)
    except OSError:
        if os.path.lexists(folder):
            caches.remove_tree(folder)


def _enforced(permissions: Permissions) -> Permissions:
    """With no overlay, the real caches are read-only. A hidden path that is a link hides its target too."""
    links = [path for path in permissions.hidden if os.access(path, os.F_OK) and os.path.islink(path)]
    targets = [os.path.realpath(path) for path in links if not depth(path, permissions.writable)]
    return permissions._replace(
        hidden=(*permissions.hidden, *targets),
        protected=(
            *permissions.protected,
            *(c for c in permissions.caches if depth(c, permissions.writable)),
        ),
        caches=(),
    )


class _ProxyListener(_socket.socket):
    """On the host's loopback, where any user could connect. So it serves only what a broker connected."""

    def __init__(self, owned: Owned) -> None:
        super().__init__(_socket.AF_INET, _socket.SOCK_STREAM)
        self._owned = owned
        self.bind(("127.0.0.1", 0))
        self.listen(1024)
        self.port: int = self.getsockname()[1]

    def accept(self) -> tuple[_socket.socket, object]:
        import socket

        fd, address = self._accept()  # type: ignore[attr-defined]
        if address[0] != "127.0.0.1" or not self._owned.has("client", address[1]):
            os.close(fd)
            raise ConnectionRefusedError(errno.ECONNREFUSED, "not one of the sandbox's commands")
        return socket.socket(fileno=fd), address


class _Link:
    """The agent's end of one broker: refusals come in, and paths that the host added go out."""

    def __init__(
        self, sock: _socket.socket, permissions: Permissions, on_denial: Callable[[Denial], None]
    ) -> None:
        sock.setblocking(False)
        self.permissions = permissions
        self._socket, self._on_denial = sock, on_denial
        self._lock = threading.RLock()
        threading.Thread(target=self._watch, name="broker", daemon=True).start()

    def _watch(self) -> None:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        while not poll.poll()[0][1] & select.POLLHUP:
            self.drain()
        with self._lock:
            self._socket.close()

    def drain(self) -> None:
        with self._lock:
            while message := self._next():
                self._on_denial(self._denial(*os.fsdecode(message).split("\0")))

    def _next(self) -> bytes:
        try:
            return self._socket.recv(1 << 15)
        except OSError:
            return b""

    def _denial(self, kind: Any, target: str, rule: str, door: str) -> Denial:
        from policies.grants import make_grant

        try:
            grant: Grant | None = make_grant(kind, door, self.permissions, "/") if door else None
        except PolicyError:
            grant = None  # No grant opens it, as with our own home.
        return Denial(kind, target, rule, grant)

    def tighten(self, hidden: list[str], protected: list[str]) -> bool:
        try:
            self._socket.send(marshal.dumps((hidden, protected)))
        except OSError:
            return False
        old = self.permissions
        self.permissions = old._replace(hidden=(*old.hidden, *hidden), protected=(*old.protected, *protected))
        return True

    def close(self) -> None:
        with self._lock:
            if self._socket.fileno() >= 0:
                self._socket.shutdown(_socket.SHUT_RDWR)


class _Launcher(Launcher):
    def __init__(
        self,
        backend: LandlockBackend,
        link: _Link,
        rights: Rights,
        control: _socket.socket,
        *,
        pid: int,
        temp: str,
        environment: Mapping[str, str],
    ) -> None:
        self._backend, self._link, self._rights = backend, link, rights
        try:
            super().__init__(control, pid=pid, temp=temp, environment=environment, notes=NOTES)
        except SandboxError:
            link.close()
            raise

    def stale(self) -> bool:
        return self._rights.outdated()

    def repair(self, permissions: Permissions) -> bool:
        """The broker can refuse more at any time. What Landlock lets a running command read, it keeps."""
        old, new = self._link.permissions, _enforced(permissions)
        hidden = sorted(set(new.hidden) - set(old.hidden))
        protected = sorted(set(new.protected) - set(old.protected))
        if any(map(self._rights.exposes, hidden)):
            return False
        return not (hidden or protected) or self._link.tighten(hidden, protected)

    def settle(self) -> None:
        self._link.drain()

    def listen(self, port: int) -> _socket.socket | None:
        return None if port else self._backend.proxy

    def close(self) -> None:
        super().close()
        self._link.close()
