"""Keeps the survey true while commands run, and tells the user's changes from theirs.

The kernel does not say who changed a file. So while any sandboxed process lives, a change that no mount
prevents counts as a command's; while none does, as the user's. Each switch first drains the changes so far.
"""

import os
import select
import stat
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from policies.paths import beneath, depth, entries, outermost, unique
from policies.permissions import Permissions
from policies.secrets import is_env_file
from sandbox import files
from sandbox.git import repository
from sandbox.values import Denial
from sandbox.workspace import envfiles, late, ledger, mounts, quarantine
from sandbox.workspace.monitor import BATCH
from sandbox.workspace.plants import Verdict
from sandbox.workspace.survey import Survey, anybody, nobody

TICK = 0.1  # seconds between heartbeats, sweeps, and checks for the last process's end
FIRST_TICK = 0.03  # before inotify starts: a command that ends sooner never pays for it
PAUSE = 0.002  # after a burst of events, so that a build's thousands are read together
OWN_ENV_SECONDS = 3  # from the start of a command that names it; any other `.env` may be the user's
RECHECKED = 32  # guarded files at each tick
MAX_REPORTS = 100  # at a time; all are quarantined, however many


class Watch:
    """`alive` says whether any sandboxed process still lives. All methods may be called from any thread."""

    def __init__(
        self, permissions: Permissions, on_denial: Callable[[Denial], None] | None, alive: Callable[[], bool]
    ) -> None:
        self._permissions, self._on_denial, self._alive = permissions, on_denial, alive
        self._lock = threading.Lock()
        self._ledger = ledger.Ledger(permissions.agent_home)
        self._env = envfiles.EnvFiles(self._ledger)
        self._survey = Survey(permissions, self._ledger, self._found_env_file, self._take)
        self._running = self._turn = 0
        self._busy = self._closed = False
        self._started = 0  # ns; when the latest command began, until one ends
        self._words: Sequence[str] = ()  # of that command
        self._periods: deque[list[int]] = deque(maxlen=1000)  # in which commands ran, for late sweeps
        self._writable: set[str] = set()  # the roots that commands could write
        self._told = self._noted = self._announced = -1  # the survey's edition at each of those steps
        self._found: list[Denial] = []
        self._settings: list[files.Stamp | None] = []
        self._thread: threading.Thread | None = None
        self._wake = (-1, -1)
        self._outer = repository.outer_git_folder(permissions.workspace, permissions.home)
        if self._outer and permissions._replace(readable=None).blocks_read(self._outer):
            self._outer = None

    def expand(self, permissions: Permissions) -> Permissions:
        """The permissions with the concrete paths to hide and protect, and the git folder to write."""
        if permissions.mode == "danger-full-access":
            return permissions
        if self._outer and permissions.blocks_write(permissions.workspace) is None:
            permissions = permissions._replace(writable=unique((*permissions.writable, self._outer)))
        elif self._outer and permissions.readable is not None:
            permissions = permissions._replace(readable=unique((*permissions.readable, self._outer)))
        with self._lock:
            self._drain()
            self._add_roots(permissions)
            self._decide()
            self._survey.mounts.keep(self._existing())
            hidden = [path for path in sorted(self._env.hidden) if path not in permissions.revealed]
            protected = self._protected(permissions)
        self._report()
        return permissions._replace(
            hidden=unique((*permissions.hidden, *hidden)),
            protected=unique((*permissions.protected, *protected)),
        )

    def ignore_rules(self) -> bytes:
        """A `core.excludesFile` for commands, so that `git add -A` passes over hidden files. Often empty."""
        with self._lock:
            hidden, writable = set(self._env.hidden), set(self._writable)
        return envfiles.ignore_rules(hidden, self._permissions.workspace, self._permissions.home, writable)

    def begin(self, permissions: Permissions | None = None, words: Sequence[str] = ()) -> bool:
        """Before a command. True if the user changed something, so that it needs a fresh launcher."""
        permissions = permissions or self._permissions
        survey = self._survey
        with self._lock:
            if self._busy and not self._running and not self._alive():
                self._rest()
            stale, opened = self._catch_up(), set(survey.opened)
            if not self._busy and permissions.mode != "danger-full-access":
                self._busy = True
                self._periods.append([time.time_ns() - files.CLOCK_SLACK, 2**63])
                survey.opened.clear()
                self._note_mounts()
            survey.opened.update(permissions.unprotected)
            if survey.opened != opened:
                self._announced = -1
            self._running += 1
            self._started, self._words = time.time_ns(), words
            self._beat()
        return stale

    def changed(self) -> bool:
        """As `begin` says, for processes that run on between commands. Either reports a change once."""
        with self._lock:
            return not self._closed and self._catch_up()

    def guarded(self) -> dict[str, files.Stamp]:
        """Before protection is restored for running commands: what `remounted` is to be told after."""
        with self._lock:
            return {path: self._survey.originals[path].stamp for path in outermost(self._existing())}

    def remounted(self, guarded: dict[str, files.Stamp]) -> None:
        """A file is out of reach again if no command has changed, linked or opened it meanwhile."""
        with self._lock:
            self._drain()
            held = self._survey.mounts
            for path, stamp in guarded.items():
                found = None if self._closed or held.holds(path) else mounts.read_unshared(path)
                original = self._survey.originals.get(path)
                if found and original and (files.stamp(found[0]), found[1]) == (stamp, original.content):
                    held.note([path])

    def end(self) -> list[Denial]:
        """After a command: what was quarantined, if the thread has not reported it already."""
        with self._lock:
            self._running -= 1
            if self._running or self._alive():
                self._drain()
                self._judge_late()
            else:
                self._rest()
            self._started = 0
            found, self._found = self._found, []
        return found

    def close(self) -> list[Denial]:
        """After the last process has ended."""
        with self._lock:
            if self._closed:
                return []
            self._closed, self._running = True, 0
            self._rest()
            self._sweep(self._survey.monitor.backlog)
            self._env.close()
            for path, stamp in self._survey.passed.items():
                if os.path.lexists(path):
                    self._ledger.put("made", path, ledger.text(stamp))
            self._ledger.close()
            self._survey.mounts.keep(())
        if self._thread:
            os.close(self._wake[1])
            if self._thread is not threading.current_thread():
                self._thread.join()
        return self._report()

    def _catch_up(self) -> bool:
        self._check_user_settings()
        self._drain()
        late.settle_deferred(self._survey, anybody if self._busy else nobody)
        self._decide()
        told, self._told = self._told, self._survey.edition + len(self._env.hidden)
        return told != self._told

    def _decide(self) -> None:
        if self._env.pending:
            late.check_indexes(self._survey, self._env)  # a running command may have staged the name
            self._env.decide()

    def _add_roots(self, permissions: Permissions) -> None:
        survey = self._survey
        if not self._writable.issuperset(permissions.writable):
            self._writable.update(permissions.writable)
            self._announced = -1
        wanted = unique((permissions.workspace, *permissions.writable))
        roots = [root for root in wanted if root not in survey.roots and os.path.isdir(root)]
        if not roots:
            return
        others = self._ledger.sessions()
        unfinished = [session for session in others if not session.alive]
        locked = set(survey.locked)

        def left_behind(path: str, status: os.stat_result) -> bool:
            return any(session.may_have_planted(path, status) for session in unfinished)

        for root in roots:
            survey.add_root(root, left_behind if unfinished else nobody, others)
        late.check_git(survey, self._env)
        # Its owner can open it again from inside, and we cannot see what it holds.
        for folder in survey.locked - locked:
            if (status := files.look(folder)) and status.st_uid == os.geteuid():
                self._env.hide(folder)
        survey.locked = locked
        for session in unfinished:
            if all(map(survey.root_of, session.roots)):
                ledger.remove(session.marker)
        if self._thread is None:
            self._start(permissions.workspace)

    def _start(self, workspace: str) -> None:
        top = repository.top_of(workspace) or workspace
        for folder in files.lineage(os.path.dirname(workspace)):  # a subfolder's project keeps its secrets
            for entry in entries(folder) if beneath(folder, top) else ():
                if is_env_file(entry.name):
                    self._env.found(entry.path, entry.stat(follow_symlinks=False), False)
        self._note_mounts()
        self._catch_up()
        self._wake = os.pipe()
        self._thread = threading.Thread(target=self._run, name="workspace-watch", daemon=True)
        self._thread.start()

    def _existing(self) -> list[str]:
        """The user's guarded paths that a backend is to protect. The rest are only watched."""
        return [
            path
            for path in self._survey.originals
            if os.path.exists(path) and not os.path.islink(path) and not self._is_rewritten_by_git(path)
        ]

    def _is_rewritten_by_git(self, path: str) -> bool:
        """A rebase rewrites its list, and every `git submodule update` the submodule's config, unchanged."""
        submodule = path.endswith("/config") and "/modules/" in path[len(self._survey.root_of(path)) :]
        return "/rebase-merge/" in path or (submodule and "/.git/" in path)

    def _protected(self, permissions: Permissions) -> list[str]:
        paths = self._existing() + [path for path in self._survey.places.wanted if not os.path.islink(path)]
        return [
            path
            for path in outermost(path for path in paths if depth(path, permissions.writable))
            if path not in permissions.unprotected and not depth(path, permissions.hidden)
        ]

    def _note_mounts(self) -> None:
        """No older launcher has a process, so the next one's mounts are all that count."""
        if self._noted == self._survey.edition:
            return
        self._noted = self._survey.edition
        self._survey.mounts.keep(())
        self._survey.mounts.note(outermost(self._existing()))

    def _check_user_settings(self) -> None:
        stamps = []
        for path in repository.user_configs(self._permissions.home) if self._writable else ():
            stamps.append(files.stamp(os.stat(path)) if os.access(path, os.R_OK) else None)
        if self._settings and stamps != self._settings:
            self._survey.reread_settings()
        self._settings = stamps

    def _drain(self) -> bool:
        survey = self._survey
        changes = survey.monitor.changes()
        for change in dict.fromkeys(changes):
            if change.replaced:
                survey.mounts.drop(change.path)
            writable = self._busy and depth(change.path, self._writable)
            survey.apply(change, anybody if writable else nobody)
        survey.finish()
        return bool(changes)

    def _sweep(self, count: int) -> None:
        def in_a_period(path: str, status: os.stat_result) -> bool:
            ran = any(start <= status.st_ctime_ns <= end for start, end in self._periods)
            return ran and bool(depth(path, self._writable))

        for change in self._survey.monitor.sweep(count):
            self._survey.apply(change, in_a_period)
        self._survey.finish()

    def _rest(self) -> None:
        """No process is left, so all changes until now are in."""
        self._drain()
        self._judge_late()
        if self._busy:
            self._drain()  # our own repairs, and what is left after they are judged
            self._periods[-1][1] = time.time_ns()
            if self._survey.opened:
                self._beat()  # other sandboxes learn what was written under a grant
        self._busy = False
        self._beat()

    def _judge_late(self, *, ended: bool = True) -> None:
        late.look_into_locked(self._survey, anybody if self._busy else nobody)
        late.check_git(self._survey, self._env, ended=ended)

    def _found_env_file(self, path: str, status: os.stat_result) -> None:
        fresh = (
            self._started - files.CLOCK_SLACK <= status.st_ctime_ns < self._started + OWN_ENV_SECONDS * 10**9
        )
        busy = self._busy and bool(depth(path, self._writable))
        named = fresh and any(os.path.basename(path) in word for word in self._words)
        self._env.found(path, status, busy and named, busy)

    def _take(self, path: str, verdict: Verdict) -> None:
        original = self._survey.originals.get(path)
        mode = stat.S_IMODE(original.mode) if original else 0o644
        root, home = self._survey.root_of(path), self._permissions.agent_home
        try:
            place = quarantine.take(path, root, home, verdict.replacement, mode)
            rule = f"{verdict.reason}; it changed while a command ran, and is kept at {place}"
        except (FileNotFoundError, NotADirectoryError):
            return  # it moved, and is judged where it lands
        except OSError as error:
            rule = f"{verdict.reason}; but it could NOT be moved: {error.strerror}. Remove it yourself"
        if len(self._found) < MAX_REPORTS:
            self._found.append(Denial("quarantine", path, rule, None))

    def _beat(self) -> None:
        if self._writable and not self._closed:
            if self._busy and self._announced != self._survey.edition:
                self._announced = self._survey.edition
                roots = [root for root in self._writable if not beneath(self._permissions.home, root)]
                granted = (f"+{ledger.text(stamp)}" for stamp in self._survey.granted)
                known = [*map(ledger.text, self._survey.users), *granted, *self._survey.opened]
                self._ledger.announce(roots, known)
            self._ledger.beat(self._busy)

    def _report(self) -> list[Denial]:
        with self._lock:
            found, self._found = self._found, []
        if self._on_denial:
            for denial in found:
                self._on_denial(denial)
        return found

    def _run(self) -> None:
        monitor = self._survey.monitor
        poller = select.poll()
        poller.register(self._wake[0], select.POLLIN)
        if not poller.poll(FIRST_TICK * 1000):
            with self._lock:
                monitor.start_inotify()
        if monitor.fd is not None:
            poller.register(monitor.fd, select.POLLIN)
        while self._tick():
            poller.poll(TICK * 1000)
        monitor.close()
        os.close(self._wake[0])

    def _tick(self) -> bool:
        with self._lock:
            if self._closed:
                return False
            if self._busy and not self._running and not self._alive():
                self._rest()
            burst = self._drain()
            if (turn := int(time.monotonic() / TICK)) != self._turn:
                self._turn = turn
                self._sweep(BATCH)
                if self._busy:
                    late.recheck(self._survey, self._writable, turn * RECHECKED, RECHECKED)
            if not self._running:
                self._judge_late(ended=False)
            self._beat()
            # While a command is young its own result carries the news.
            waiting = self._running and time.time_ns() - self._started < 10**9
        if not waiting:
            self._report()
        if burst:
            time.sleep(PAUSE)
        return True
