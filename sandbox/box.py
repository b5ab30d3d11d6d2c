"""`Sandbox`: runs commands and touches files under one `Permissions` value."""

import errno
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Self

from policies.paths import StrPath
from policies.permissions import Enforcement, Grant, Permissions
from policies.protections import PROTECTIONS
from sandbox.backends import registry
from sandbox.journal.journal import NO_RECORD
from sandbox.launcher.file_access import ANYTHING
from sandbox.network.lazy_keyring import LazyKeyring
from sandbox.network.shared import Callbacks
from sandbox.process import Process, Sink
from sandbox.remotes import Owner, routing
from sandbox.runtime import command_grants, file_operations, limits
from sandbox.runtime.active_launcher import KILL_SECONDS
from sandbox.runtime.ever_writable import EverWritable
from sandbox.runtime.pool import Group, Lease, Pool
from sandbox.runtime.results import outcome
from sandbox.runtime.streams import Streams
from sandbox.values import (
    DEVNULL,
    PIPE,
    Command,
    Connection,
    CredentialUse,
    Denial,
    FileWrite,
    GitRequest,
    ProcessInfo,
    ProtectedChange,
    Result,
    SandboxError,
)

if TYPE_CHECKING:
    from sandbox.journal.history import History
    from sandbox.redaction import Redactor

Args = str | Sequence[StrPath]
MAX_OUTPUT = 16 << 20  # bytes kept of each stream of a command, and read of a file


class Sandbox:
    """A context manager. Every method is safe from any thread, and starts the sandbox if need be."""

    def __init__(
        self,
        permissions: Permissions,
        *,
        backend: str = "auto",
        image: str | None = None,
        history: "History | None" = None,
        ask_host: Callable[[str, int], bool] | None = None,
        ask_connection: Callable[[Connection], bool] | None = None,
        ask_change: Callable[[ProtectedChange], bool] | None = None,
        ask_git: Callable[[GitRequest], bool] | None = None,
        on_host: Callable[[str, int], None] | None = None,
        on_listen: Callable[[int, Command], None] | None = None,
        on_credential: Callable[[CredentialUse], None] | None = None,
        on_git: Callable[[GitRequest], None] | None = None,
        on_denial: Callable[[Denial], None] | None = None,
        on_notice: Callable[[str], None] | None = None,
        redact: "Redactor | None" = None,
        group_with: "Sandbox | None" = None,
    ) -> None:
        registry.candidates(backend)
        self.on_denial = on_denial  # for denials that belong to no command that is being waited for
        self.redact = redact  # applied to commands' output as it comes, before any of it is cut
        self._permissions, self._backend, self._image = routing.pin(permissions), backend, image
        ask = ask_connection or (ask_host and (lambda to: ask_host(to.host, to.port)))
        self._ever_writable: EverWritable = group_with._ever_writable if group_with else EverWritable()
        self._keyring = LazyKeyring(self._for_helpers, on_credential, self._learn)
        git = Owner(self._for_helpers, ask_git, on_git, os.urandom(16).hex())
        self._network = Callbacks(
            ask,
            on_host,
            on_listen,
            keyring=self._keyring,
            git=partial(routing.serve, git),
            git_token=git.token,
            on_notice=on_notice,
        )
        self._ask_change, self._history = ask_change, history
        self._notice = on_notice or (lambda _: None)
        self._lock = threading.RLock()
        self._pool: Pool | None = None
        self._group: Group = group_with._group if group_with else Group()
        self._closed = False
        self._running: dict[int, Process] = {}  # by tag

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> Self:
        """Raises SandboxError, with each backend's reason, if nothing can confine."""
        self._started()
        return self

    def close(self) -> None:
        """Ends every process that the sandbox has started."""
        with self._lock:
            self._closed = True
            if self._pool:
                self._pool.close()
            self._keyring.close()

    @property
    def permissions(self) -> Permissions:
        """What is enforced: as given, with the secrets and git settings that were found in the workspace."""
        return self._ever_writable.noted_in(self._pool.current.enforced if self._pool else self._permissions)

    @property
    def enforcement(self) -> Enforcement:
        pool = self._pool or self._started()
        confined = pool.permissions.confined
        kept = PROTECTIONS.keys() - pool.backend.missing(pool.permissions).keys() if confined else ()
        launcher, brokered = pool.current.launcher, pool.backend.brokered(pool.permissions)
        home = launcher.home.path if launcher.home else ""
        return Enforcement(pool.backend.name, frozenset(kept), launcher.temp, launcher.notes, brokered, home)

    @property
    def records_changes(self) -> bool:
        """Whether a broker would see each change to a file, so that a history needs no scans."""
        return _is_brokered(self._pool or self._started())

    @property
    def skipped(self) -> Mapping[str, str]:
        """The backends that `auto` tried first, each with why it did not do."""
        return (self._pool or self._started()).failures

    def update(self, permissions: Permissions) -> None:
        """For later commands. Those that run keep their rights to files, and servers stay reachable.

        A change to or from `danger-full-access` ends them. On an error, nothing changes.
        """
        permissions = routing.pin(permissions)
        with self._lock:
            self._ever_writable.add(self._permissions)
            old = self._pool
            if old and (self._closed or old.permissions.confined == permissions.confined):
                old.update(permissions)
            elif old:
                self._pool = self._new_pool(permissions)
                old.close()
            self._permissions = permissions

    def run(
        self,
        args: Args,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str | None] | None = None,
        input: bytes | str | None = None,
        timeout: float | None = None,
        check: bool = False,
        text: bool = False,
        stderr: int = PIPE,
        on_output: Sink | None = None,
        max_output: int | None = MAX_OUTPUT,
        grants: Iterable[Grant] = (),
    ) -> Result:
        """Like `subprocess.run` with `capture_output`. A str is a bash script, and `env` adds variables."""
        process = self.spawn(
            args,
            cwd=cwd,
            env=env,
            input=input,
            stderr=stderr,
            grants=grants,
            max_output=max_output,
            drain=False,
        )
        try:
            result = process.collect(timeout, on_output)
        finally:
            if process.returncode is None:
                process.interrupt()
                process.collect(KILL_SECONDS)
        return outcome(result, timeout, check, text)

    def spawn(
        self,
        args: Args,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str | None] | None = None,
        input: bytes | str | None = None,
        stdin: int = DEVNULL,
        stdout: int = PIPE,
        stderr: int = PIPE,
        tty: bool | tuple[int, int] = False,
        grants: Iterable[Grant] = (),
        max_output: int | None = MAX_OUTPUT,
        drain: bool = True,
        tee: Sink | None = None,
    ) -> Process:
        """Starts a command. `tty` may be rows and columns. Without `drain`, only `collect` moves it along."""
        command = args if isinstance(args, str) else tuple(map(os.fsdecode, args))
        if command == ():
            raise ValueError("args is empty: give a program to run")
        folder, own = self._absolute(cwd or ""), self._noted(grants)
        text = command if isinstance(command, str) else " ".join(command)
        pool = self._started()
        lease = pool.acquire(command_grants.adding(own))
        process = self._running[lease.tag] = Process(command, folder, pool, lease, max_output, self.redact)
        process.tee, ends = tee, None
        try:
            self._announce(pool, lease, text)
            pool.begin(lease, Command(lease.tag, text, own))
            ends = Streams(stdin if input is None else PIPE, stdout, stderr, tty, drain)
            if input is not None:
                ends.queue(input.encode() if isinstance(input, str) else input)
                ends.end_input()
            process.start(_variables(lease, folder, env, bool(tty)), ends, drain, self._forget)
        except BaseException:
            self._forget(process)
            if ends:
                ends.close()
            pool.release(lease, spawned=True)
            raise
        return process

    def read_file(
        self, path: StrPath, *, limit: int = MAX_OUTPUT, truncate: bool = False, grants: Iterable[Grant] = ()
    ) -> bytes:
        """A regular file, as a command would read it. Raises OSError, past `limit` too unless `truncate`."""
        return file_operations.read(self._started(), self._absolute(path), limit, truncate, grants)

    def create_temp_file(self, name: str) -> int:
        """A descriptor that writes a new file in `enforcement.temp`. Raises OSError."""
        return file_operations.create(self._started(), f"{self.enforcement.temp}/{name}")

    def list_dir(self, path: StrPath) -> list[str]:
        """The names in a folder, sorted. Raises OSError."""
        return file_operations.list_names(self._started(), self._absolute(path))

    def write_file(self, path: StrPath, data: bytes | str, *, grants: Iterable[Grant] = ()) -> None:
        """Like `Path.write_bytes`: creates the file, or replaces whatever it holds. It makes folders too."""
        content = data.encode() if isinstance(data, str) else data
        self.write_files([FileWrite(os.fspath(path), content, ANYTHING)], grants=grants)

    def objections(self, changes: Sequence[FileWrite]) -> list[ProtectedChange]:
        """The questions that `write_files` would put to `ask_change`. Nothing is asked or written."""
        pool = self._started()
        if not (pool.shared and pool.backend.brokered(pool.permissions)):
            return []
        return pool.shared.objections(self._writes(pool, changes, ()).resolved, pool.current.enforced)

    def write_files(
        self,
        changes: Sequence[FileWrite],
        *,
        grants: Iterable[Grant] = (),
        approved: Sequence[ProtectedChange] = (),
    ) -> None:
        """Applies every change or none, as a command would. Raises OSError with the file's name.

        `approved` are `objections` that the user has accepted already, exactly as they were shown.
        """
        pool = self._started()
        writes = self._writes(pool, changes, grants)
        file_operations.write(pool, writes, approved, lambda lease: self._announce(pool, lease, "(a patch)"))

    def roll_back(self, process: Process) -> list[str]:
        """Kills a command and puts back what it changed in this turn. Returns what it could not put back.

        It needs a `history` and a broker.
        """
        process.kill()
        pool = self._started()
        if not (self._history and pool.shared and _is_brokered(pool)):
            return [NO_RECORD]
        with pool.shared.hold():
            return pool.shared.journal.roll_back(
                process.tag, 0, pool.shared.with_named(pool.current.enforced)
            )

    def processes(self) -> list[ProcessInfo]:
        """Every sandboxed process that lives, oldest first."""
        return limits.describe(self._group.members())

    def stop_all(self) -> None:
        """Kills every sandboxed process. The sandbox stays usable."""
        for pool in self._group.pools:
            pool.stop_all()

    def _started(self) -> Pool:
        if (pool := self._pool) and not self._closed and not pool.gone():
            return pool
        with self._lock:
            if self._closed:
                raise SandboxError("The sandbox is closed.")
            if self._pool and self._pool.gone():
                self._pool.close()
                self._pool = None
                self._notice("The sandbox starts again. Its servers and temp files are gone.")
            self._pool = self._pool or self._new_pool(self._permissions)
            return self._pool

    def _new_pool(self, permissions: Permissions) -> Pool:
        return Pool(
            permissions,
            self._backend,
            self._image,
            self._deliver,
            self._notice,
            self._group,
            self._ask_change,
            self._history,
            self._network,
        )

    def _writes(
        self, pool: Pool, changes: Sequence[FileWrite], grants: Iterable[Grant]
    ) -> command_grants.Writes:
        given = [
            FileWrite(self._absolute(path), data, expect, mode_from and self._absolute(mode_from))
            for path, data, expect, mode_from in changes
        ]
        return command_grants.Writes(given, self._noted(grants), pool.backend.brokered)

    def _noted(self, grants: Iterable[Grant]) -> tuple[Grant, ...]:
        """No helper is run from where these let a command write, even after they end."""
        own = tuple(grants)
        if writes := [grant for grant in own if grant.kind == "write"]:
            self._ever_writable.add(command_grants.with_grants(self.permissions, writes))
        return own

    def _for_helpers(self) -> Permissions:
        return self._ever_writable.for_vetting(self.permissions)

    def _announce(self, pool: Pool, lease: Lease, text: str) -> None:
        if self._history:
            enforced = pool.shared.with_named(pool.current.enforced) if pool.shared else pool.permissions
            self._history.before_command(lease.tag, text, enforced, brokered=_is_brokered(pool))

    def _absolute(self, path: StrPath) -> str:
        if "\0" in (text := os.fspath(path)):
            raise OSError(errno.EINVAL, "A path cannot hold a NUL", text)
        return os.path.join(self._permissions.workspace, text) if text else self._permissions.workspace

    def _learn(self, secret: str) -> None:
        if self.redact:
            self.redact.learn([secret])

    def _forget(self, process: Process) -> None:
        self._running.pop(process.tag, None)

    def _deliver(self, denial: Denial, tag: int | None) -> None:
        """To the command's next result if someone waits for it, and else to `on_denial`.

        There is no tag where no broker runs. The denial may then be any running command's.
        """
        running = [process for process in list(self._running.values()) if tag in (None, process.tag)]
        if self.on_denial and not (running := [process for process in running if process.awaited]):
            self.on_denial(denial)
        for process in running:
            process.add_denial(denial)


def _is_brokered(pool: Pool) -> bool:
    """Also where only a grant would let a command write."""
    return bool(pool.shared) and pool.backend.brokered(pool.permissions._replace(writable=("/",)))


def _variables(lease: Lease, cwd: str, env: Mapping[str, str | None] | None, tty: bool) -> dict[str, str]:
    variables = lease.active.environment | {"PWD": cwd}
    if tty:
        variables.setdefault("TERM", "xterm")
    for name, value in (env or {}).items():
        if value is None:
            variables.pop(name, None)
        else:
            variables[name] = os.fsdecode(value)
    return variables
