"""The `landlock` backend: Landlock, seccomp and a broker. It needs no namespace and no privilege."""

import _socket
import os

from policies.permissions import Enforced, Permissions
from sandbox.backends import gpu
from sandbox.backends.base import Backend, Launcher, Setup, Surroundings
from sandbox.backends.landlock.allow_list import DEVICES, TEMP_PREFIX, Rights
from sandbox.backends.narrowing import hiding_link_targets, without_overlays
from sandbox.backends.scratch import ScratchFolder
from sandbox.broker.call import read_whole
from sandbox.broker.confinement import Host
from sandbox.common import folders
from sandbox.home import private_home
from sandbox.ipc import interpreter, protocol
from sandbox.kernel import landlock, landlock_rights
from sandbox.kernel.abi import abi_cap
from sandbox.values import SandboxError
from sandbox.workspace.broker_link import BrokerLink
from sandbox.workspace.broker_setup import make_plan

NOTES = (
    "/tmp is not writable: use $TMPDIR.",
    "Servers share the host's loopback: a port may be taken, and the user's programs can reach them.",
    "There is no unix datagram server and no SO_REUSEPORT.",
)
NO_UDP = "There is no UDP until the user shares `udp`."
_COMMAND_HANDLES = (
    landlock.EVERYTHING,
    landlock.BIND_TCP | landlock.CONNECT_TCP,
    landlock.SCOPE_SIGNALS | landlock.SCOPE_ABSTRACT_SOCKETS,
)


class LandlockBackend(Backend):
    name = "landlock"
    shares_loopback = True

    def __init__(self, setup: Setup) -> None:
        self._shared = setup.shared
        self.abi = landlock.kernel_abi(abi_cap())
        if not self.abi:
            raise SandboxError(
                f"there is no Landlock ({landlock_rights.why_no_landlock()}). "
                "It needs Linux 5.14 or later, with `landlock` in the kernel's "
                "lsm= list, and a container's seccomp profile must allow it"
            )
        try:
            os.makedirs(
                setup.permissions.agent_home, 0o700, exist_ok=True
            )  # later, it would outdate the rules
        except OSError:
            pass  # A read-only home is never made.
        self._homes = private_home.Homes(self.name, lambda: self._folder)
        name = f"{TEMP_PREFIX}{int.from_bytes(os.urandom(4))}"
        self._folder = os.path.join(os.path.realpath(os.environ.get("TMPDIR") or "/tmp"), name)
        self._scratch = ScratchFolder(
            self._folder
        )  # Each reaper holds its lifeline, until the last command is dead.
        self._furnished = False

    def missing(self, permissions: Permissions) -> dict[str, str]:
        return {}  # The broker covers what an older Landlock lacks.

    def brokered(self, permissions: Permissions) -> bool:
        return True

    def narrow(self, permissions: Permissions) -> Permissions:
        permissions = private_home.with_settings(permissions, real_home_shows=True, stand_ins=True)
        return hiding_link_targets(without_overlays(permissions))

    def launch(self, permissions: Enforced) -> Launcher:
        try:
            temp, shared_memory = self._private_folders()
        except (OSError, SandboxError) as error:
            raise SandboxError(f"cannot make a temp folder: {error}. Set TMPDIR to a writable one") from None
        home = self._homes.get(permissions).show(permissions)
        private = (temp, shared_memory, home.folder)
        devices = gpu.devices(permissions)
        rights = Rights(permissions, private)
        host = Host(
            devices=(*DEVICES, "/dev/ptmx", "/dev/pts/ptmx", *devices),
            shared_memory=shared_memory,
            udp="udp" in permissions.shares,
        )
        plan = make_plan(
            permissions,
            self.abi,
            rights.for_commands(devices),
            private,
            files=True,
            sockets=True,
            host=host,
            every_open=rights.every_open,
            for_broker=rights.for_broker(),
            command_handles=_COMMAND_HANDLES,
        )
        with self._shared.starting_broker(permissions, plan) as (link, fds):
            pid, control = interpreter.start("sandbox.backends.landlock.reaper", permissions.limits.processes)
            try:
                protocol.send_request(control, plan, [self._scratch.lifeline.fileno(), *fds])
            except OSError:
                pass  # It died already, and waiting for it says why.
            return _Launcher(link, rights, control, pid=pid, temp=temp, home=home, udp=host["udp"])

    def _private_folders(self) -> tuple[str, str]:
        if not self._furnished:
            self._scratch.await_made()
            self._furnished = True
            for part in ("tmp", "shm"):
                os.mkdir(f"{self._folder}/{part}", 0o700)
        return f"{self._folder}/tmp", f"{self._folder}/shm"

    def close(self) -> None:
        self._homes.close()
        if self._furnished:
            folders.remove(self._folder)  # the cleanup process may have been killed
        self._scratch.close()


def _tool_settings(temp: str, home: str) -> dict[str, str]:
    # Java takes no notice of TMPDIR or HOME, and this is the only variable that every JVM reads.
    added = {"JAVA_TOOL_OPTIONS": f'"-Djava.io.tmpdir={temp}" -XX:-UsePerfData'}
    added["JAVA_TOOL_OPTIONS"] += f' "-Duser.home={home}"' if home else ""
    if not _has_ipv6_loopback():  # The C library finds that out by UDP, so it puts ::1 first all the same.
        added["NODE_OPTIONS"] = "--dns-result-order=ipv4first"
    return {name: f"{os.environ.get(name, '')} {value}".lstrip() for name, value in added.items()}


def _has_ipv6_loopback() -> bool:
    try:
        return b"1".zfill(32) in read_whole("/proc/net/if_inet6")
    except OSError:
        return False


class _Launcher(Launcher):
    def __init__(
        self,
        link: BrokerLink,
        rights: Rights,
        control: _socket.socket,
        *,
        pid: int,
        temp: str,
        home: private_home.View,
        udp: bool,
    ) -> None:
        self._link, self._rights = link, rights
        self.has_udp = udp
        around = Surroundings(temp, home, _tool_settings(temp, home.path), NOTES if udp else (*NOTES, NO_UDP))
        super().__init__(control, around, pid=pid, broker=link)

    def stale(self) -> bool:
        return self._rights.outdated()

    def repair(self, permissions: Enforced) -> bool:
        """The broker can refuse more at any time. What Landlock lets a running command read, it keeps."""
        fresh = set(permissions.hidden) - set(self._link.permissions.hidden)
        return not any(map(self._rights.exposes, fresh)) and self._link.follow(permissions)
