"""The `seatbelt` backend: the launcher under sandbox-exec."""

import _socket
import os
import socket
from collections import Counter
from collections.abc import Mapping, Sequence

from policies.permissions import Enforced, Permissions
from sandbox.backends import narrowing
from sandbox.backends.base import Backend, Launcher, Setup, Surroundings
from sandbox.backends.scratch import ScratchFolder
from sandbox.backends.seatbelt import profile, self_test
from sandbox.backends.seatbelt.tracked import Tracked
from sandbox.home import location, private_home
from sandbox.ipc import interpreter
from sandbox.values import SandboxError

SANDBOX_EXEC = "/usr/bin/sandbox-exec"  # never from PATH

_NOTES = (
    "/tmp is not writable: use $TMPDIR, which is also the only place for unix sockets.",
    "A program cannot start a sandbox of its own: give SwiftPM --disable-sandbox.",
    "A repository, a worktree or a folder such as .vscode can be made only in $TMPDIR.",
)
# Unlike on Linux, waiving these opens them, because a command's own servers cannot be told from the host's.
_SHARED_WITH_THE_HOST = {
    "host-loopback": "it was waived, so that servers can use any port",
    "host-sockets": "it was waived, so that servers can use sockets in the workspace",
}
_LOOPBACK_NOTE = (
    "The loopback is the host's: a server can listen, and be reached, only on a port that is granted."
)
_TRACKED_NOTE = "Git cannot change its index until the protected files that it may need to write are granted."
# confstr(3)'s _CS_DARWIN_USER_TEMP_DIR and _CS_DARWIN_USER_CACHE_DIR, which Python has no names for.
_USER_FOLDERS = (65537, 65538)
_MAX_SIBLINGS = 100  # protected paths in one folder; a compiled profile holds 64 KiB


def _with_fewer_paths(permissions: Permissions) -> Permissions:
    """A folder on PATH has a protected name for each program that it could shadow. The folder stands in."""
    counts = Counter(map(os.path.dirname, permissions.protected))
    crowded = [folder for folder, count in counts.items() if count > _MAX_SIBLINGS]
    for folder in crowded:
        if folder in permissions.writable and folder not in permissions.unprotected:
            raise SandboxError(
                f"{folder} is on PATH, so a command could shadow any program. Take it off PATH"
            )
    rest = (path for path in permissions.protected if os.path.dirname(path) not in crowded)
    closed = (folder for folder in crowded if folder not in permissions.unprotected)
    return permissions._replace(protected=(*rest, *closed))


def _user_folders(suffix: str) -> list[str]:
    """Where mktemp, Xcode's shims and Foundation write, whatever TMPDIR says. A suffix makes them private."""
    try:
        return [f"{os.path.realpath(path)}/{suffix}" for path in map(os.confstr, _USER_FOLDERS) if path]
    except OSError as error:
        raise SandboxError(f"macOS names no temp folder for this user: {error.strerror}") from None


def wrap(permissions: Permissions, temp: str, proxy_port: int, private: Sequence[str] = ()) -> list[str]:
    generated = profile.generate(permissions, temp=temp, private=private, proxy_port=proxy_port)
    return [SANDBOX_EXEC, *generated.arguments()]


class SeatbeltBackend(Backend):
    name = "seatbelt"
    shares_loopback = True
    opens_sockets = True

    def __init__(self, setup: Setup) -> None:
        if not os.path.exists(SANDBOX_EXEC):
            raise SandboxError(f"it needs macOS, and its {SANDBOX_EXEC}")
        self._failures = self_test.failures(wrap)
        self._homes = private_home.Homes(self.name, lambda: f"{self._folder}/homes")
        # Not in $TMPDIR, whose long name would leave a unix socket too few of its 104 bytes.
        self._folder = os.path.realpath(f"/tmp/agent-{os.urandom(6).hex()}")
        self._user_folders = _user_folders(os.path.basename(self._folder))
        self._scratch = ScratchFolder(self._folder, also=self._user_folders)
        self._scratch.await_made()
        self._temp = location.make(f"{self._folder}/t")
        self.proxy = socket.create_server(("127.0.0.1", 0), backlog=1024)
        # Each profile names it, also after the gateway has taken the socket.
        self._proxy_port: int = self.proxy.getsockname()[1]
        self.tracked = Tracked(self._wrap)

    def missing(self, permissions: Permissions) -> Mapping[str, str]:
        waived = {name: why for name, why in _SHARED_WITH_THE_HOST.items() if name in permissions.waived}
        return waived | self._failures

    def narrow(self, permissions: Permissions) -> Permissions:
        permissions = private_home.with_settings(permissions, real_home_shows=True)
        narrowed = narrowing.without_overlays(narrowing.hiding_link_targets(permissions))
        # A profile cannot put one file in another's place, so a secret file is closed.
        return self.tracked.add_to(_with_fewer_paths(narrowed))._replace(stand_ins=())

    def _wrap(self, permissions: Permissions, private: Sequence[str] = ()) -> list[str]:
        return wrap(permissions, self._temp, self._proxy_port, [*private, *self._user_folders])

    def launch(self, permissions: Enforced) -> Launcher:
        home = self._homes.get(permissions).show(permissions)
        # Without this the JVM dials ::ffff:127.0.0.1, which a profile's `localhost` does not match.
        java = f"{os.environ.get('JAVA_TOOL_OPTIONS', '')} -Djava.net.preferIPv4Stack=true".lstrip()
        environment = {
            "TMPPREFIX": f"{self._temp}/zsh",  # zsh's here-documents ignore TMPDIR
            "DIRHELPER_USER_DIR_SUFFIX": os.path.basename(self._folder),
            "GOCACHE": f"{home.folder}/Library/Caches/go-build",  # Go ignores XDG_CACHE_HOME here
            "JAVA_TOOL_OPTIONS": java,
        }
        if home.path:  # Foundation and Java ignore HOME
            java += f' "-Duser.home={home.path}"'
            environment |= {"CFFIXED_USER_HOME": home.path, "JAVA_TOOL_OPTIONS": java}
        wrapper = self._wrap(permissions, [home.folder])
        pid, control = interpreter.start("sandbox.launcher.serve", None, wrapper=wrapper)
        notes: tuple[str, ...] = (
            _NOTES if "host-loopback" in permissions.waived else (*_NOTES, _LOOPBACK_NOTE)
        )
        if any(permissions.holding_up(lock) for lock, _ in permissions.tracked):
            notes = (*notes, _TRACKED_NOTE)
        return _Launcher(self, permissions, control, Surroundings(self._temp, home, environment, notes), pid)

    def close(self) -> None:
        self.proxy.close()
        self._scratch.close()
        self._homes.close()


class _Launcher(Launcher):
    def __init__(
        self,
        backend: SeatbeltBackend,
        permissions: Enforced,
        control: _socket.socket,
        around: Surroundings,
        pid: int,
    ) -> None:
        self._backend, self._permissions = backend, permissions
        super().__init__(control, around, pid=pid)

    def listen(self, port: int) -> socket.socket | None:
        return None if port else self._backend.proxy

    def stale(self) -> bool:
        return self._backend.tracked.add_to(self._permissions).tracked != self._permissions.tracked

    def repair(self, permissions: Enforced) -> bool:
        """Rules go by name, so replacing a file undoes none. But a running profile cannot take a new one."""
        old = self._permissions
        new_secrets = (path for path in permissions.hidden if permissions.blocks_read(path))
        new_guards = (path for path in permissions.protected if permissions.blocks_write(path))
        return all(map(old.blocks_read, new_secrets)) and all(map(old.blocks_write, new_guards))
