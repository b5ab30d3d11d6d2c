"""A started sandbox: its backend, its launchers, and the watchdog over them."""

import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from policies.permissions import Enforced, Network, Permissions, PolicyError
from sandbox.backends import registry
from sandbox.backends.base import Backend, Setup, Unconfined
from sandbox.common import threads
from sandbox.common.log import log
from sandbox.kernel import tags
from sandbox.network.shared import Callbacks, difference
from sandbox.remotes.routing import relayed_remotes
from sandbox.runtime import import_guard, limits
from sandbox.runtime.active_launcher import ActiveLauncher, new_sandbox_tag, tags_work
from sandbox.runtime.environment import environment
from sandbox.runtime.port_bindings import PortBindings
from sandbox.values import Command, Denial, ProtectedChange, SandboxError
from sandbox.workspace.shared_folders import SharedFolders

if TYPE_CHECKING:
    from socket import socket

    from sandbox.journal.history import History
    from sandbox.workspace.broker_link import BrokerLink

TICK = 0.1  # seconds between rounds while any process lives
_MAX_SHARE = 0.03  # of one core, for those rounds


class Lease(NamedTuple):
    """One command's or file operation's hold on a launcher."""

    active: ActiveLauncher
    tag: int
    permissions: Enforced  # with its own grants
    alone: bool  # nothing else was under way when it began
    widened: bool  # its launcher was started for its grants alone
    own_network: Network  # what its grants add


class Group:
    """Sandboxes whose processes count toward the limits together."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.pools: tuple[Pool, ...] = ()  # replaced whole, so it is read with no lock

    def add(self, pool: "Pool") -> None:
        with self._lock:
            self.pools += (pool,)

    def remove(self, pool: "Pool") -> None:
        with self._lock:
            self.pools = tuple(other for other in self.pools if other is not pool)

    def members(self) -> dict[int, int]:
        return {pid: tag for pool in self.pools for pid, tag in pool.members().items()}


class Pool:
    backend: Backend
    current: ActiveLauncher  # takes new commands

    def __init__(
        self,
        permissions: Permissions,
        backend: str,
        image: str | None,
        report: Callable[[Denial, int | None], None],
        notice: Callable[[str], None],
        group: Group,
        ask_change: Callable[[ProtectedChange], bool] | None,
        history: "History | None",
        network: Callbacks,
    ) -> None:
        """`report` takes a denial, and the tag of the command that it belongs to if that is known."""
        self.permissions, self._callbacks = permissions, network
        self.failures: dict[str, str] = {}
        self.launchers: tuple[ActiveLauncher, ...] = ()
        self._report, self._notice, self._group = report, notice, group
        self._lock = threading.RLock()
        self._tag, self._launches = new_sandbox_tag(), 0
        self._tagged = tags_work()
        self._closed = threading.Event()
        self._watchdog: threading.Thread | None = None
        self._ports: PortBindings | None = None
        self.failure: str | None = None  # why a guard failed; the sandbox then starts afresh
        self.shared: SharedFolders | None = None
        if permissions.confined:
            self.shared = SharedFolders(
                permissions,
                ask_change=ask_change,
                report=report,
                on_failure=self._broker_failed,
                keep=history,
                catch_up=self._catch_up,
            )

        def prove(candidate: Backend) -> None:
            self.backend = candidate
            if self.shared:
                callbacks = network._replace(on_denial=report, on_failure=self._fail)
                self._ports = PortBindings(candidate, self._connect, callbacks)
            try:
                self.current = self._launch(permissions)
            except BaseException:
                self._close_launchers()
                raise

        try:
            if self.shared:
                self.failures = registry.choose(
                    backend, Setup(permissions, self.shared, image, notice), prove
                )
            else:
                log("backend: none, as the mode is danger-full-access")
                prove(Unconfined())
        except BaseException:
            if self.shared:
                self.shared.close()
            raise
        try:
            if self._ports:
                self._ports.set(permissions.network)
        except BaseException:
            self.close()
            raise
        group.add(self)

    def gone(self) -> bool:
        return bool(self.failure) or self.backend.gone()

    def alive(self) -> bool:
        return any(active.busy() for active in self.launchers)

    def update(self, permissions: Permissions) -> None:
        with self._lock:
            self._check_open()
            fresh = None if _same_confinement(permissions, self.permissions) else self._launch(permissions)
            try:
                if self._ports:
                    self._ports.set(permissions.network)
                self.permissions, self.current = permissions, fresh or self.current
                self.current.enforced = self.current.enforced._replace(network=permissions.network)
            finally:
                self._retire()

    def acquire(self, widen: Callable[[Permissions], Permissions] | None = None) -> Lease:
        """A launcher for the host as it is now. `widen` adds one command's grants to what is enforced."""
        with self._lock:
            self._check_open()
            self._refresh()
            active = self._fresh()
            wider = widen(active.enforced) if widen else active.enforced
            if widened := not _same_confinement(wider, active.enforced):
                active = self._launch(wider)
            active.running += 1
            if not self._watchdog:
                # Without it, nothing would hold the limits, or hide a new secret.
                self._watchdog = threads.start(
                    "sandbox-watchdog", self._watch, lambda why: self._fail(f"its watchdog failed ({why})")
                )
            enforced = active.enforced._replace(network=wider.network) if widen else active.enforced
            own = difference(wider.network, self.permissions.network) if widen else Network()
            return Lease(active, active.next_tag(), enforced, active.running == 1, widened, own)

    def begin(self, lease: Lease, command: Command) -> None:
        """From now on the command's connections have its own grants."""
        with self._lock:
            if self._ports:
                self._ports.begin(command, lease.own_network)

    def release(self, lease: Lease, *, spawned: bool = False, idle: bool = False) -> None:
        """`idle` is the launcher's word that no process was left when the command ended."""
        active = lease.active
        if spawned and lease.widened:
            active.stop_all()  # or a daemon would keep the grant, and lend it to later commands
        if self.shared and not self._closed.is_set():
            self.shared.settle(active.launcher.broker, lease.tag)
        with self._lock:
            if spawned:
                only_one = lease.alone and (lease.tag - active.started) % (1 << tags.LAUNCHER) == 0
                active.leftovers = not (idle and only_one)
            active.running -= 1
            if self._closed.is_set():
                return
            if self._ports and spawned:
                self._ports.end(lease.tag, leftovers=not idle)
            self._retire()

    def members(self) -> dict[int, int]:
        """Each sandboxed pid with its command's tag, or its launcher's where there are no tags."""
        if self._tagged:
            return tags.find(self._tag, tags.SANDBOX)
        roots = [(g.launcher.pid, g.tag) for g in self.launchers if g.launcher.pid]
        return {pid: tag for root, tag in roots for pid in limits.descendants(root)}

    def enforce_limits(self) -> None:
        if self.permissions.limits == (None, None):
            return
        if not (found := limits.excess(self._group.members(), self.permissions.limits)):
            return
        tag, denial = found
        if tag not in self.members().values():
            return  # another sandbox of the group has that command, and its own watchdog stops it
        self._report(denial, tag if self._tagged else None)
        if self._tagged:
            tags.kill(tag, tags.COMMAND)
        else:
            self.stop_all()

    def stop_all(self) -> None:
        for active in self.launchers:
            active.stop_all()

    def close(self) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            self._group.remove(self)
            self._close_launchers()
            self.backend.close()
        if self.shared:
            self.shared.close()

    def _close_launchers(self) -> None:
        if self._ports:
            self._ports.gateway.close()
        for active in self.launchers:
            active.close()
        self.launchers = ()

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise SandboxError("The sandbox is closed.")

    def _broker_failed(self, link: "BrokerLink", why: str) -> None:
        """Nothing checks its commands' changes any more. The next command gets a new launcher."""
        log(f"commands are stopped: {why}")
        for active in self.launchers:
            if active.launcher.broker is link:
                active.outdated = True
                tags.kill(active.tag, tags.LAUNCHER)
                self._notice(f"The sandbox stopped its commands, because {why}.")

    def _fail(self, why: str) -> None:
        log(f"commands are stopped: {why}")
        if not self._closed.is_set():
            self.failure = why
            self.stop_all()
            self._notice(f"The sandbox stopped its commands, because {why}.")

    def _connect(self, port: int) -> "socket":
        try:
            return self.current.launcher.connect(port)
        except SandboxError as error:
            raise OSError(str(error)) from None

    def _expand(self, permissions: Permissions) -> Enforced:
        if not self.shared:
            return Enforced(permissions)
        found = self.shared.expand(permissions, self.backend.brokered(permissions))
        return Enforced(self.backend.narrow(found)._replace(remotes=relayed_remotes(permissions.workspace)))

    @contextmanager
    def _expanded(self, permissions: Permissions) -> Iterator[Enforced]:
        """Meanwhile no broker moves a secret's folder, so the secret is covered where the scanner saw it."""
        enforced = self._expand(permissions)
        if self.shared and any(os.path.dirname(path) != enforced.workspace for path, _ in enforced.stand_ins):
            with self.shared.brokers.hold(fcntl.LOCK_SH):
                yield self._expand(permissions)
        else:
            yield enforced

    def _launch(self, permissions: Permissions) -> ActiveLauncher:
        registry.require(self.backend, permissions)
        if not os.path.isdir(permissions.workspace):
            raise SandboxError(
                f"The workspace {permissions.workspace} is gone. Restore it, or choose another."
            )
        with self._expanded(permissions) as enforced:
            import_guard.distrust(enforced)
            launcher = self.backend.launch(enforced)
        try:
            active = ActiveLauncher(launcher, permissions, enforced, self._launcher_tag())
            port = self._ports.open(launcher, permissions.network) if self._ports else 0
            ignore_rules = self.shared.ignore_rules() if self.shared else b""
            active.environment = environment(enforced, launcher, port, ignore_rules, self._callbacks)
        except BaseException:
            launcher.close()
            raise
        self.launchers += (active,)
        return active

    def _launcher_tag(self) -> int:
        while True:
            self._launches = (self._launches + 1) % (1 << tags.SANDBOX - tags.LAUNCHER)
            tag = self._tag | self._launches << tags.LAUNCHER
            if all(active.tag != tag for active in self.launchers):
                return tag

    def _fresh(self) -> ActiveLauncher:
        unseen = self.shared and self.shared.unseen_worktrees(self.current.enforced)
        renamed = self.shared and relayed_remotes(self.permissions.workspace) != self.current.enforced.remotes
        if unseen or renamed or self.current.outdated or self.current.launcher.gone():
            self.current = self._launch(self.permissions)
            self._retire()
        return self.current

    def _refresh(self) -> None:
        """Where the host has undone a protection, restores it for the processes that are still running."""
        changed = self.shared and self.shared.refresh(self.backend.brokered(self.permissions))
        stopped = False
        for active in self.launchers:
            home = active.launcher.home
            if not any([home and home.settings.changed(), active.launcher.stale(), changed]):
                continue
            active.outdated = True
            if active.busy() and not self._repair(active):
                active.stop_all()
                stopped = True
        if stopped:
            self._notice("A file must now be hidden or protected, so the running commands were stopped.")

    def _repair(self, active: ActiveLauncher) -> bool:
        try:
            with self._expanded(active.asked) as enforced:
                return active.launcher.repair(enforced)
        except (OSError, SandboxError, PolicyError) as error:
            log("a launcher could not be repaired", error=error)
            return False

    def _catch_up(self) -> None:
        with self._lock:
            if not self._closed.is_set():
                self._refresh()

    def _retire(self) -> None:
        idle = [g for g in self.launchers if g is not self.current and not g.busy()]
        self.launchers = tuple(g for g in self.launchers if g not in idle)
        for active in idle:
            active.close()

    def _watch(self) -> None:
        pause = TICK
        while not self._closed.wait(pause):
            began = time.thread_time()
            self._make_round()
            pause = min(max(TICK, (time.thread_time() - began) / _MAX_SHARE), 5 * TICK)

    def _make_round(self) -> None:
        if alive := self.alive():
            self.enforce_limits()
        # A slow launch holds the lock, and the limits must not wait for it.
        if (alive or len(self.launchers) > 1) and self._lock.acquire(blocking=False):
            try:
                if not self._closed.is_set():
                    self._refresh()
                    self._retire()
            finally:
                self._lock.release()


def _same_confinement(one: Permissions, other: Permissions) -> bool:
    """Hosts and remotes are the gateway's business alone, so a change to them needs no new launcher."""
    if one is other:
        return True
    network = one.network._replace(
        hosts=other.network.hosts, public=other.network.public, git=other.network.git
    )
    return one._replace(network=network) == other
