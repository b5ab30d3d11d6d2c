"""Carries out a plan, by descriptor. It tells a recorder of each step, just as the broker does.

So what an undo removes or overwrites is kept, and one that was cut short can be taken up again.
"""

import errno
import os
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from policies.permissions import Permissions
from sandbox.journal.changes import State, is_folder
from sandbox.journal.descriptors import Folders, set_mode
from sandbox.journal.guard import is_protected
from sandbox.journal.recorder import Recorder
from sandbox.journal.segment import NEW_FILE, copy
from sandbox.journal.undo_plan import TEMPORARY, Step, reason

HOLDS_MORE = "it holds files that were added since"
_PIN = getattr(os, "O_PATH", os.O_RDONLY | os.O_NONBLOCK) | os.O_NOFOLLOW


class Restorer:
    def __init__(self, permissions: Permissions, recorder: Recorder, tag: int) -> None:
        self._permissions, self._recorder, self._tag = permissions, recorder, tag
        self._failed: dict[str, str] = {}
        self._waiting: dict[str, str] = {}  # path: where it is meanwhile

    def apply(self, steps: list[Step], companions: Collection[str] = ()) -> dict[str, str]:
        """Returns the paths that failed, each with its reason. A full disk raises OSError."""
        self._here, self._there = Folders(), Folders()
        # Folders that come, go or move. All other folders have the same path throughout.
        self._unstable = {
            p for s in steps if s.moved or not (s.state and s.source) for p in (s.path, s.source)
        }
        try:
            for path in companions:
                self._try(self._keep, Step(path, None))
            leaving = [step for step in steps if step.source and (step.moved or not step.state)]
            for step in sorted(leaving, key=lambda step: (step.source or "").split("/"), reverse=True):
                self._try(self._take_away, step)
            wanted = sorted((step for step in steps if step.state), key=lambda step: step.path.split("/"))
            for step in wanted:
                self._try(self._put, step)
            for step in reversed(wanted):  # last, since a folder's mode may forbid writing in it
                self._try(self._set_mode, step)
        finally:
            self._recorder.settle(self._tag)
            self._here.close()
            self._there.close()
        return self._failed

    def _try(self, action: Callable[[Step], None], step: Step) -> None:
        path = step.path if step.state else step.source or step.path
        try:
            if not (step.state and path in self._failed):
                action(step)
        except OSError as error:
            self._recorder.failed(self._tag)
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._failed[path] = HOLDS_MORE if error.errno == errno.ENOTEMPTY else reason(error)
            if step.state and path in self._waiting:
                self._failed[path] += f"; it is now at {self._waiting[path]}"

    def _keep(self, step: Step) -> None:
        if (now := self._here.status(step.path)) and stat.S_ISREG(now.st_mode):
            with self._here.open(step.path) as fd:
                self._recorder.writing(self._tag, fd, step.path)

    def _take_away(self, step: Step) -> None:
        assert step.source
        if not step.moved or step.write:
            self._remove(step.source)
            return
        folder = target = step.path
        stable = parent = os.path.dirname(step.path)
        while (folder := os.path.dirname(folder)) != "/":
            if folder in self._unstable:
                stable = os.path.dirname(folder)
        if stable != parent or self._there.status(target):
            target = os.path.join(stable, TEMPORARY + os.urandom(6).hex())
        self._move(step.source, target)
        if target != step.path:
            self._waiting[step.path] = target

    def _put(self, step: Step) -> None:
        assert step.state
        if step.path in self._waiting:
            self._make_parents(step.path)
            self._move(self._waiting[step.path], step.path)
            del self._waiting[step.path]
        elif step.write:
            self._make_parents(step.path)
            if not is_folder(step.state.stamp):
                self._write(step.path, step.state)
            elif not self._here.status(step.path):
                self._make_folder(step.path, 0o700)
                self._hand_over(*self._here.parent_of(step.path), step.state)

    def _set_mode(self, step: Step) -> None:
        assert step.state
        if step.write and not is_folder(step.state.stamp):
            return
        now = self._here.status(step.path)
        if now and now.st_mode != step.state.mode and not stat.S_ISLNK(now.st_mode):
            with self._here.open(step.path, _PIN) as fd:
                self._recorder.changing_mode(self._tag, fd, step.path)
            set_mode(*self._here.parent_of(step.path), _permitted(step.state))

    def _remove(self, path: str) -> None:
        if not (now := self._here.status(path)):
            return
        with self._inside(self._here, path) as (folder, name):
            self._recorder.removing(self._tag, folder, name, path)
            (os.rmdir if stat.S_ISDIR(now.st_mode) else os.unlink)(name, dir_fd=folder)

    def _move(self, source: str, target: str) -> None:
        self._there.forget()
        if self._there.status(target):
            raise OSError(errno.EEXIST, "its name is in use")
        with self._inside(self._here, source) as (folder, name), self._inside(self._there, target) as new:
            self._recorder.moving(self._tag, folder, name, source, *new, target, False)
            os.rename(name, new[1], src_dir_fd=folder, dst_dir_fd=new[0])
        self._here.forget()
        self._there.forget()

    def _make_parents(self, path: str) -> None:
        missing = []
        while True:
            try:
                self._here.parent_of(path)
                break
            except FileNotFoundError:
                missing.append(path := os.path.dirname(path))
        for folder in reversed(missing):
            self._make_folder(folder, 0o777)

    def _make_folder(self, path: str, mode: int) -> None:
        with self._inside(self._here, path) as (folder, name):
            self._recorder.creating(self._tag, folder, name, path, True)
            os.mkdir(name, mode, dir_fd=folder)

    def _write(self, path: str, state: State) -> None:
        """Always a fresh file, so that nothing is written through a link or stays open in a command."""
        replaces = bool(self._here.status(path))
        if replaces and is_protected(self._permissions, path):
            self._remove(path)  # Under a temporary name, the new file would not be protected.
            replaces = False
        place = f"{os.path.dirname(path)}/{TEMPORARY}{os.urandom(6).hex()}" if replaces else path
        with self._inside(self._here, path) as (folder, name):
            fresh = os.path.basename(place)
            self._recorder.creating(self._tag, folder, fresh, place, False)
            with self._created(folder, fresh, state, replaces):
                self._hand_over(folder, fresh, state)
                if replaces:
                    self._recorder.moving(self._tag, folder, fresh, place, folder, name, path, False)
                    os.rename(fresh, name, src_dir_fd=folder, dst_dir_fd=folder)

    @contextmanager
    def _created(self, folder: int, name: str, state: State, replaces: bool) -> Iterator[None]:
        fd = None
        if stat.S_ISLNK(state.mode):
            os.symlink(state.content[1:], name, dir_fd=folder)
        elif stat.S_ISFIFO(state.mode):
            os.mkfifo(name, _permitted(state), dir_fd=folder)
        else:
            fd = os.open(name, NEW_FILE, 0o600, dir_fd=folder)
        try:
            if fd is not None:
                _fill(fd, state)
                os.fchmod(fd, _permitted(state))
                # A build tool must see that a file has changed again. One that was only gone keeps its age.
                if not replaces and (written := int(state.stamp.rpartition(",")[2])):
                    os.utime(fd, ns=(written, written))
            yield
        except BaseException:
            with suppress(OSError):  # The first error is the one to report.
                os.unlink(name, dir_fd=folder)
            raise
        finally:
            if fd is not None:
                os.close(fd)

    def _hand_over(self, folder: int, name: str, state: State) -> None:
        owner, group = map(int, state.stamp.split(",")[1:3])
        if (owner, group) != (os.geteuid(), os.getegid()):
            with suppress(OSError):  # only root may give a file away
                os.chown(name, owner, group, dir_fd=folder, follow_symlinks=False)

    @contextmanager
    def _inside(self, folders: Folders, path: str) -> Iterator[tuple[int, str]]:
        """The folder of `path`, which is lent the permission to write if its owner has taken that away."""
        folder, name = folders.parent_of(path)
        status = os.fstat(folder)
        if status.st_mode & 0o300 == 0o300 or not 0 != os.geteuid() == status.st_uid:
            yield folder, name
            return
        set_mode(folder, ".", status.st_mode & 0o7777 | 0o300)
        try:
            yield folder, name
        finally:
            set_mode(folder, ".", status.st_mode & 0o7777)


def _fill(fd: int, state: State) -> None:
    if state.data is None:
        with state.open() as source:
            copy(source, fd, os.fstat(source).st_size)
    else:
        with open(fd, "wb", closefd=False) as file:
            file.write(state.data)


def _permitted(state: State) -> int:
    """A file never comes back setuid or setgid."""
    return state.mode & (0o7777 if is_folder(state.stamp) else 0o1777)
