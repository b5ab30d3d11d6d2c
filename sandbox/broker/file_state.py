"""What the handlers of file calls share: the lock, the journal, and the steps that land a protected file.

Every change to a shared folder goes: resolve the place, find its zone, have it judged if it has a role,
tell the journal, act on the pinned descriptor.
"""

from __future__ import annotations

import errno
import os
import stat
from fcntl import LOCK_EX, LOCK_SH, LOCK_UN, flock

from policies.permissions import PROTECTED
from sandbox.broker import staging
from sandbox.broker.agent_link import CHANGED_MEANWHILE
from sandbox.broker.call import drop_umask, error
from sandbox.broker.file_policy import CLOSED, NOTABLE, SHARED
from sandbox.broker.resolve import handle, locate
from sandbox.protection import roles
from sandbox.protection.change_notes import WROTE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from sandbox.broker.agent_link import AgentLink
    from sandbox.broker.call import Answer, Call
    from sandbox.broker.file_policy import FilePolicy
    from sandbox.broker.git_processes import GitProcess
    from sandbox.broker.messages import Version
    from sandbox.broker.ownership import Owned
    from sandbox.journal.recorder import Recorder
    from sandbox.protection.roles import Role

    Reparent = Callable[[Callable[[], int]], int]

TOO_LARGE = f"protected, and over {staging.MAX_SIZE >> 20} MiB"


class _Again(Exception):
    """The lock was let go, so all that was resolved under it is void."""


class Files:
    def __init__(
        self,
        access: FilePolicy,
        agent: AgentLink,
        recorder: Recorder,
        owned: Owned,
        lock: int,
        reparent: Reparent,
    ) -> None:
        """Every broker of this user takes `lock`: shared for an ordinary change, and exclusive for one that
        can alter what another place means, such as a rename."""
        self.access = access
        self.agent = agent
        self.recorder = recorder
        self.owned = owned
        self.reparent = reparent  # runs a link or rename
        self.watchers: dict[tuple[int, int], int] = {}  # our copy of each inotify instance, by pid and fd
        self.staged: list[staging.Staged] = []
        self.catch_up: Callable[[], object] = lambda: None  # reads any new rules from the agent
        self.tag = 0
        self._lock = lock
        self._exclusive = False
        self._announced = False  # the journal has been told of a change that is yet to happen
        agent.on_stopped = self._drop_staged

    def run(self, tag: int, handler: Callable[[Call], Answer], call: Call) -> Answer:
        self.tag = self.agent.tag = tag
        flock(self._lock, LOCK_SH)
        try:
            try:
                return handler(call)
            except _Again:
                call.let_go()
                return handler(call)
        except OSError:
            self.retract()
            raise
        finally:
            self._exclusive = self._announced = False
            drop_umask()
            flock(self._lock, LOCK_UN)

    def lock_exclusively(self, *, resolved: bool = True) -> None:
        """If anything has been `resolved` under the shared lock, the handler starts again."""
        if not self._exclusive:
            flock(self._lock, LOCK_EX)
            self._exclusive = True
            self.catch_up()
            self.access.follow_moves()
            if resolved:
                raise _Again

    def announce(self, kind: str, place: str) -> None:
        """After the journal was told of a change, and before it is made."""
        self._announced = True
        self.agent.note(kind, place)

    def retract(self) -> None:
        if self._announced:
            self._announced = False
            self.agent.retract()
            self.recorder.failed(self.tag)

    def lock_for_role(self, place: str, zone: int, link: bool = False) -> Role | None:
        """If the place may have a role, first locks exclusively, which can restart the handler."""
        if zone != NOTABLE and not (link and zone == SHARED):
            return None
        self.lock_exclusively()
        return self.access.role(place, link)

    def git(self, call: Call) -> GitProcess | None:
        return self.agent.gits.around(self.tag, call.thread)

    def check_new(self, parent: int, name: str, place: str, git: Callable[[], GitProcess | None]) -> int:
        """Before a name is made. Returns its zone."""
        zone = self.access.zone_at(parent, place)
        if zone == CLOSED:
            raise self.access.refuse_new(parent, name, place)
        if zone == NOTABLE:
            self.lock_exclusively()
            folder, sign = os.path.dirname(place), name.rstrip("/").casefold()
            if sign in roles.GIT_FOLDER_MARKERS and _completes(folder, sign):
                self.adopt_git_folder(parent, folder, git())
        return zone

    def check_socket(self, parent: int, name: str, place: str) -> None:
        """Git takes a socket for its `objects` or `refs`, so none gets such a name, in any zone."""
        zone = self.access.zone_at(parent, place)
        if zone == CLOSED:
            raise self.access.refuse_new(parent, name, place)
        if name.casefold() in roles.GIT_FOLDER_MARKERS or self.lock_for_role(place, zone):
            self.agent.report("write", place, PROTECTED, "")
            raise error(errno.EACCES)

    def adopt_git_folder(self, folder: int, place: str, git: GitProcess | None) -> None:
        """A folder is about to become one that git obeys at `place`, with all that was put there before."""
        found = list(obeyed(folder))
        for role, name, version in found:
            self.require(role, f"{place}/{name}", None, version, git)
        self.replace_with_copies(folder, [(name, version) for _, name, version in found])

    def replace_with_copies(self, folder: int, judged: list[tuple[str, Version]]) -> None:
        """A command may have these very files open, or links to them."""
        for name, version in judged:
            if stat.S_ISREG(version[1]):
                parent = os.open(os.path.dirname(name) or ".", os.O_PATH, dir_fd=folder)
                try:
                    self.replace(parent, os.path.basename(name), f"{locate(folder)}/{name}", version)
                finally:
                    os.close(parent)

    def require(
        self, role: Role, place: str, before: Version | None, after: Version | None, git: GitProcess | None
    ) -> None:
        if after and len(after[0]) > staging.MAX_SIZE:
            self.agent.report("write", place, TOO_LARGE, place)
            raise error(errno.EFBIG)
        if after and stat.S_IFMT(after[1]) not in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
            self.agent.report("write", place, PROTECTED, place)  # A FIFO gives each reader what it likes.
            raise error(errno.EACCES)
        if before != after:
            self.agent.require((role, place, before, after), git)

    def judge(
        self, role: Role, parent: int, name: str, place: str, after: Version | None, git: GitProcess | None
    ) -> None:
        """Returns if the name may come to hold `after`. Git's lock file stands for the file that it locks."""
        name = name.rstrip("/")
        if is_lock(role, name):
            if after is None:
                return
            name, place = name[: -len(roles.LOCK)], place[: -len(roles.LOCK)]
        before = held_at(role, parent, name)
        if before and place in self.access.stand_ins.contents:
            before = self.access.stand_ins.contents[place], before[1]
        self.require(role, place, before, after, git)

    def replace(
        self, parent: int, name: str, place: str, version: Version, times: tuple[int, int] | None = None
    ) -> None:
        self.recorder.replacing(self.tag, parent, name, place)
        self.announce(WROTE, place)
        staging.publish(parent, name, version, times)
        self.recorder.replaced(self.tag, place)
        self._announced = False

    def land(self, staged: staging.Staged) -> None:
        """Judges what a staged file holds now, and puts a copy in place. Raises OSError if it is refused."""
        version, parent, name = staged.version(), staged.parent, staged.name
        if version == staged.seen and not staged.changed:
            return
        self.lock_exclusively(resolved=False)
        try:
            place = f"{locate(parent)}/{name}"
            if not os.fstat(parent).st_nlink:
                raise error(errno.ENOENT)
            if not staged.is_current():
                self.agent.report("write", place, CHANGED_MEANWHILE, "")
                raise error(errno.ESTALE)
            zone = self.check_new(parent, name, place, lambda: staged.git)
            if role := self.lock_for_role(place, zone):
                try:
                    self.judge(role, parent, name, place, version, staged.git)
                except OSError:
                    if staged.lock is not None:  # or a rename would put the empty one in place
                        os.unlink(name, dir_fd=parent)
                    raise
            self.replace(parent, name, place, version, staged.times())
            staged.landed(version)
        except OSError:
            staged.seen, staged.changed = version, False
            raise

    def land_closed(self, tag: int) -> None:
        """Each staged file of a command's that no process has open any more."""
        for staged in [staged for staged in self.staged if staged.tag == tag and staged.is_closed()]:
            self.tag = self.agent.tag = tag
            try:
                self.land(staged)
            except OSError as failure:
                self.retract()
                if failure.errno not in (errno.EACCES, errno.ESTALE, errno.EFBIG):  # Those were reported.
                    self.agent.report("write", staged.name, os.strerror(failure.errno or 0), "")
            finally:
                self._exclusive = False
                flock(self._lock, LOCK_UN)
            self.agent.verdicts.pop(tag, None)
            self.staged.remove(staged)
            staged.close()

    def _drop_staged(self, git: GitProcess) -> None:
        for staged in [staged for staged in self.staged if staged.git is git]:
            self.staged.remove(staged)
            staged.close()


def held_at(role: Role, parent: int, name: str) -> Version | None:
    """An unreadable file can be opened up or removed, unless it is a config, whose past is judged too."""
    return staging.version_at(parent, name, must_read=role == "config")


def is_lock(role: Role, name: str) -> bool:
    return role in roles.GIT_FILES.values() and name.casefold().endswith(roles.LOCK)


def _completes(folder: str, sign: str) -> bool:
    known = roles.is_git_by_name(folder.casefold().split("/")) or roles.is_git_folder(folder)
    return not known and roles.is_git_folder(folder, sign)


def files_beneath(folder: int, enters: Callable[[str], bool]) -> Iterator[tuple[str, bool]]:
    """Each with whether it is a link. `enters` chooses among the folders directly inside."""
    prefixes = [""]
    for prefix in prefixes:
        with os.scandir(f"{handle(folder)}/{prefix}") as listing:
            found = list(listing)
        for entry in found:
            if not entry.is_dir(follow_symlinks=False):
                yield prefix + entry.name, entry.is_symlink()
            elif prefix or enters(entry.name.casefold()):
                prefixes.append(f"{prefix}{entry.name}/")


def obeyed(folder: int) -> Iterator[tuple[Role, str, Version]]:
    """What git would obey in a folder, and each link that it would write through."""
    links = {name for name, is_link in files_beneath(folder, roles.OUTPUTS.__contains__) if is_link}
    names: list[tuple[Role, str]] = [("hook", "hooks")]
    names += [(role, name + ending) for name, role in roles.GIT_FILES.items() for ending in ("", roles.LOCK)]
    names += [("output", name) for name in sorted(links.difference(name for _, name in names))]
    for role, name in names:
        if os.path.islink(f"{handle(folder)}/{os.path.dirname(name) or '.'}"):
            continue  # The link is given in its place.
        try:
            version = staging.version_at(folder, name)
        except NotADirectoryError:
            continue  # A file stands where its folder would, so git finds nothing there.
        if version and not stat.S_ISDIR(version[1]):
            yield role, name, version
        elif version and role == "hook":
            inside = os.listdir(f"{handle(folder)}/{name}")
            names += [(role, f"{name}/{entry}") for entry in inside if not entry.endswith(".sample")]
