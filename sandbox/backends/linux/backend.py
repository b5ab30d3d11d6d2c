"""The `linux` backend: Landlock and seccomp inside mount, pid, network and IPC namespaces."""

import _socket
import os
import select
from collections.abc import Mapping
from contextlib import suppress

from policies.paths import depth
from policies.permissions import Enforced, Permissions
from sandbox.backends import mount_layout
from sandbox.backends.base import Backend, Launcher, Setup, Surroundings
from sandbox.backends.linux.mounts import (
    PRIVATE_KINDS,
    Plan,
    PrivateHome,
    can_mount_home,
    landlock_rules,
    make_plan,
)
from sandbox.backends.linux.prestart import start_mounter
from sandbox.common import folders
from sandbox.home import location, private_home
from sandbox.ipc.client import Client
from sandbox.ipc.requests import Guard, MounterRequest, RootFileSystem
from sandbox.kernel import landlock_rights
from sandbox.values import SandboxError
from sandbox.workspace.broker_link import BrokerLink
from sandbox.workspace.broker_setup import confining, guards_files, waived_with_the_broker

_GET_LANDLOCK = "it needs Landlock: Linux 5.13 or later, with `landlock` in the kernel's lsm= list"
_NO_NAMESPACES = (
    "It needs Linux 5.14 or later, and user namespaces that may mount: a default container has none, and "
    "Ubuntu restricts them with kernel.apparmor_restrict_unprivileged_userns"
)


class LinuxBackend(Backend):
    name = "linux"

    def __init__(self, setup: Setup) -> None:
        pid, control = start_mounter()
        self.mounter: Client[MounterRequest] = Client(control, pid)
        try:
            self.mounter.await_ready()
        except SandboxError as error:
            raise SandboxError(f"{error}. {_NO_NAMESPACES}") from None
        self._shared, self._agent_home, self._scratch = setup.shared, setup.permissions.agent_home, ""
        self._homes = private_home.Homes(self.name, self._scratch_folder)
        self._overlays: dict[tuple[str, str], str] = {}  # by home and cache: its upper folder, if it worked
        self._launches = 0
        self.abi = self.mounter.ask(("abi",))[0]

    def missing(self, permissions: Permissions) -> Mapping[str, str]:
        missing = waived_with_the_broker(permissions, self.abi)
        # Read-only mounts and namespaces cover all else that Landlock would, but do not close a named pipe.
        if not self.abi:
            missing["host-sockets"] = f"{landlock_rights.why_no_landlock()}; {_GET_LANDLOCK}"
        return missing

    def brokered(self, permissions: Permissions) -> bool:
        return guards_files(permissions)

    def narrow(self, permissions: Permissions) -> Permissions:
        return private_home.with_settings(permissions, real_home_shows=False)

    def launch(self, permissions: Enforced) -> Launcher:
        plan, view = self._plan(permissions)
        outer = {path: plan.mounts[mount_layout.enclosing(path, plan.mounts)] for path in plan.mounts}
        root = RootFileSystem(
            mounts=[
                (path, kind, outer[path], plan.sources.get(path, path)) for path, kind in plan.mounts.items()
            ],
            pins=mount_layout.pins(plan.mounts),
            stand_ins=permissions.stand_ins,
            temp_size=_temp_size(permissions),
        )
        private = [
            plan.temp,
            *(path for path, kind in plan.mounts.items() if kind in PRIVATE_KINDS),
        ]
        rules = landlock_rules(permissions, plan.mounts)
        self._launches += 1
        with confining(self._shared, permissions, self.abi, rules, private) as (confinement, link, fds):
            ours, theirs = _socket.socketpair()
            try:
                try:
                    mountinfo = self.mounter.ask_for_fd(
                        ("launch", self._launches, root, permissions.limits.processes, confinement),
                        fds=[theirs.fileno(), *fds],
                    )
                finally:
                    theirs.close()
                around = Surroundings(plan.temp, view, notes=self._notes(plan, guards_files(permissions)))
                return _Launcher(self, self._launches, plan, mountinfo, link, ours, around)
            except OSError as error:
                ours.close()
                view.close()
                raise SandboxError(error.strerror) from None

    def gone(self) -> bool:
        return self.mounter.gone()

    def close(self) -> None:
        self.mounter.close()
        self._homes.close()
        if self._scratch:
            folders.remove(self._scratch)  # the mounter may have been killed

    def _plan(self, permissions: Permissions) -> tuple[Plan, private_home.View]:
        with suppress(OSError):
            location.make(permissions.agent_home)  # only what exists can be masked
        home = self._homes.get(permissions)
        caches = [
            path for path in permissions.caches if os.path.isdir(path) and not permissions.blocks_write(path)
        ]
        layers = {cache: upper for cache in caches if (upper := self._overlay(home, cache))}
        # A cache with no overlay is warmed with links to the real one, whose path must then stay free.
        mounted = can_mount_home(permissions) and len(layers) == len(caches)
        plan = make_plan(permissions, PrivateHome(home.folder, mounted, layers), landlock=self.abi > 0)
        return plan, home.show(permissions, at=plan.home_path, overlaid=tuple(layers))

    def _overlay(self, home: private_home.Home, cache: str) -> str:
        if (key := (home.folder, cache)) not in self._overlays:
            try:
                upper, work = home.layers(cache)
                self.mounter.ask(("overlay", cache, upper, work))
            except OSError:
                upper = ""  # it has a mount inside, or our home is itself on an overlay
            self._overlays[key] = upper
        return self._overlays[key]

    def _scratch_folder(self) -> str:
        """On disk, since caches fill it. The mounter removes it once the last command is dead."""
        if not self._scratch:
            usable = os.access(self._agent_home, os.W_OK)
            parent = f"{self._agent_home}/homes" if usable else os.environ.get("TMPDIR") or "/var/tmp"
            self._scratch = f"{os.path.realpath(parent)}/agent-{os.urandom(8).hex()}"
            self.mounter.ask(("discard", self._scratch))
        return self._scratch

    def _notes(self, plan: Plan, brokered: bool) -> list[str]:
        notes = []
        if plan.temp == "/tmp":
            notes.append("/tmp is the sandbox's own: the host's files there are not in it.")
        if self.abi == 1 and not brokered:
            notes.append("On this kernel, renaming or linking across folders fails; `mv` copies instead.")
        return notes


def _temp_size(permissions: Permissions) -> int:
    """The temp folders live in memory."""
    half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return min(half, permissions.limits.memory or half)


class _Launcher(Launcher):
    def __init__(
        self,
        backend: LinuxBackend,
        number: int,
        plan: Plan,
        mountinfo: int,
        broker: BrokerLink | None,
        control: _socket.socket,
        around: Surroundings,
    ) -> None:
        self._backend, self._number, self._plan = backend, number, plan
        # When the host replaces a file, the kernel drops the mount on it and signals this descriptor.
        self._mountinfo = mountinfo
        self._mounts_changed = select.poll()
        self._mounts_changed.register(mountinfo, select.POLLPRI)
        super().__init__(control, around, broker=broker)

    def stale(self) -> bool:
        return bool(self._mounts_changed.poll(0)) or self._plan.snapshot.changed()

    def repair(self, permissions: Enforced) -> bool:
        pinned = set().union(*mount_layout.pins(self._plan.mounts).values())
        self._plan = plan = make_plan(permissions, self._plan.home, landlock=self._backend.abi > 0)
        guarded: list[Guard] = [
            (path, "read" if kind == "read" else "hide", identity)
            for path, kind in plan.mounts.items()
            if (identity := plan.snapshot.existing.get(path))
            and (kind in ("hide", "unlisted") or (kind == "read" and depth(path, permissions.writable)))
        ]
        pins = [
            pin for folders in mount_layout.pins(plan.mounts).values() for pin in folders if pin not in pinned
        ]
        if self.broker:
            self.broker.follow(permissions)
        try:
            self._backend.mounter.ask(("repair", self._number, guarded, pins, permissions.stand_ins))
        except (OSError, SandboxError):
            return False
        return True  # our own mounts make it look stale once more, and that repair finds nothing to do

    def close(self) -> None:
        super().close()
        if self._mountinfo >= 0:
            os.close(self._mountinfo)
            self._mountinfo = -1
            if self.broker:
                self.broker.await_end()  # The release can unmount folders that it has yet to look at.
            try:
                self._backend.mounter.send(("release", self._number)).close()
            except SandboxError:
                pass  # the namespaces are gone already
