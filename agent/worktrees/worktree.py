"""A worktree's life. It is removed only when all the work in it has been applied, or on the user's word.

The copy gets its name by a rename once it is whole, and loses it by another before it is removed. So a kill
at any point leaves a whole worktree or none.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from agent import config
from agent.config import Settings, checkouts, store
from agent.config.checkouts import Checkout
from agent.config.settings import moved
from agent.worktrees import baseline, clone, dependencies, files, merge
from agent.worktrees.baseline import Changes
from policies import PolicyError
from policies.paths import entries
from policies.permissions import HIDDEN
from sandbox import Sandbox, SandboxError
from sandbox.common import folders
from sandbox.git import repository

_DRAFT = ".partial"
_MAX_NAMED = 5  # files that keep a worktree from being removed


class Worktree:
    def __init__(self, checkout: Checkout, source_settings: Settings) -> None:
        self.id, self.path, self.source = checkout.id, checkout.path, checkout.source
        self._checkout, self.source_settings = checkout, source_settings
        self._baseline = f"{checkout.state}/baseline.sqlite"
        self._draft = checkout.path + _DRAFT

    @classmethod
    def new(cls, settings: Settings, task: str = "") -> Self:
        """Of the project that `settings` are for. Nothing is copied until it is in use."""
        top, permissions = settings.project, settings.permissions
        # A `.git` that leads elsewhere counts only if that place points back: a command may have written it.
        git = repository.outer_git_folder(top, permissions.home) or f"{top}/.git"
        objects = f"{git}/objects"
        usable = os.path.isdir(objects) and permissions.blocks_read(objects) != HIDDEN
        installed = list(dependencies.find(top))
        checkout = checkouts.add(top, permissions.workspace, objects if usable else None, installed, task)
        for entry in entries(os.path.dirname(os.path.dirname(checkout.path))):
            with suppress(PolicyError):  # it is being made right now
                if (other := checkouts.read(entry.name)) and os.path.isdir(other.path + _DRAFT):
                    cls(other, settings).remove()  # what a kill left half made or half removed
        return cls(checkout, settings)

    @classmethod
    def of(cls, checkout: Checkout, given: Settings) -> Self:
        """One that was made earlier, with the flags and profile of `given`."""
        cwd = checkout.workspace
        return cls(checkout, config.load(given.flags, cwd=cwd, profile=given.profile, command=given.command))

    def settings(self, source_settings: Settings) -> Settings:
        return moved(source_settings, self._checkout)

    @contextmanager
    def in_use(self) -> Iterator[Self]:
        """Copies the source now, if there is no copy. The last user removes one that holds no work."""
        try:
            with self._lock(fcntl.LOCK_SH):
                with store.locked(self._baseline):
                    if not os.path.isdir(self.path):
                        self._make()
                yield self
        finally:
            with suppress(PolicyError, SandboxError, OSError):  # in use or unreadable, so it stays
                self.remove()

    def changes(self) -> Changes:
        """Since it was made, or last applied."""
        with self._opened() as (start, now):
            return start.compare(now)

    def apply(self, changes: Changes, box: Sandbox) -> None:
        """To the source, through a sandbox that can write there. Raises ApplyError."""
        merge.apply(changes, box, self.source)
        with baseline.opened(self._baseline) as start:
            start.advance(changes.files)

    def remove(self) -> list[str]:
        """Unless it holds work that the source lacks. Returns some of that."""
        with self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
            if not os.path.isdir(self.path):
                if os.path.isdir(self._draft):
                    self._delete()
                return []
            if copies := self._copies():
                return copies
            with self._opened() as (start, now):
                changes, copied = start.compare(now), start.names()
                others = (name for name in now.walk(ignored=True) if name not in copied)
                if work := [*changes.paths, *changes.left_out] or sorted(others):
                    return work[:_MAX_NAMED]
            self._delete()
            return []

    def discard(self) -> None:
        """With whatever it holds."""
        with self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
            if copies := self._copies():
                raise PolicyError(f"Apply or discard {copies[0]} first. It is a copy of this one.")
            self._delete()

    def _copies(self) -> list[str]:
        """A subagent's or a fork's. Their changes come back through this one."""
        return [f"worktree {other.id}" for other in checkouts.existing() if other.source == self.path]

    def _make(self) -> None:
        self._delete()  # what a kill left of the last attempt
        try:
            store.private_dir(os.path.dirname(self.path))
            os.mkdir(self._draft)
            with files.read_only(self.source_settings, self.source) as source:
                with baseline.opened(self._baseline) as start:
                    start.take(source)
                    clone.write_files(start, self._draft)
                dependencies.write(source, self._checkout, self._draft)
                if self._checkout.objects:
                    clone.write_repository(source, self._checkout.objects, self._draft)
            os.makedirs(self._draft + self._checkout.workspace[len(self.source) :], exist_ok=True)
            os.rename(self._draft, self.path)
        except BaseException as error:
            self._delete()
            if isinstance(error, OSError):
                raise PolicyError(f"Cannot make a worktree at {self.path}: {error}.") from None
            raise

    def _delete(self) -> None:
        folders.remove(self._draft)
        with suppress(FileNotFoundError):
            os.rename(self.path, self._draft)
        for path in (self._baseline, f"{self._baseline}-journal", self._draft):
            folders.remove(path)
        with suppress(OSError):  # it is gone, or the user has put something of their own there
            os.rmdir(os.path.dirname(self.path))

    @contextmanager
    def _opened(self) -> Iterator[tuple[baseline.Baseline, files.Files]]:
        if not os.path.exists(self._baseline):
            raise PolicyError(f"{self._baseline} is gone. Copy what you need from {self.path} by hand.")
        with (
            baseline.opened(self._baseline) as start,
            files.read_only(self.settings(self.source_settings), self.path) as now,
        ):
            yield start, now

    @contextmanager
    def _lock(self, kind: int) -> Iterator[None]:
        """Shared by all who use the worktree, and exclusive for its removal."""
        with open(f"{self._checkout.state}/record.json", "rb") as file:
            try:
                fcntl.flock(file, kind)
            except BlockingIOError:
                raise PolicyError(f"Worktree {self.id} is in use. Close its thread first.") from None
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a child may hold a copy of the descriptor
