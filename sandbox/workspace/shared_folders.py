"""What the agent knows and decides about the folders that commands share with the user.

docs/architecture.md has the order in which this lock and the others are taken.
"""

import errno
import os
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from policies.paths import depth, unique
from policies.permissions import PROTECTED, Permissions
from sandbox.common import files
from sandbox.common.log import log
from sandbox.denials import path_denial
from sandbox.git import repository, worktrees
from sandbox.git.user_content import UserContent
from sandbox.journal.journal import Journal
from sandbox.kernel.tags import UNTAGGED
from sandbox.protection import roles
from sandbox.protection.authors import Authors
from sandbox.protection.protected_paths import ProtectedPaths
from sandbox.secrets import stand_ins
from sandbox.secrets.scanner import SecretScanner
from sandbox.values import Denial, FileWrite, ProtectedChange

if TYPE_CHECKING:
    from sandbox.broker import messages
    from sandbox.broker.confinement import Confinement
    from sandbox.journal.history import History
    from sandbox.protection.judge import Change, Judge
    from sandbox.protection.questions import Questions
    from sandbox.workspace.broker_link import BrokerLink
    from sandbox.workspace.brokers import Brokers

MAX_WRITE = 16 << 20  # as the broker stages
ROLLED_BACK = "git was stopped, and all that it had changed was put back"


class SharedFolders:
    """Safe from any thread."""

    def __init__(
        self,
        permissions: Permissions,
        *,
        ask_change: Callable[[ProtectedChange], bool] | None,
        report: Callable[[Denial, int | None], None],
        on_failure: "Callable[[BrokerLink, str], None]",
        catch_up: Callable[[], None],
        keep: "History | None" = None,
    ) -> None:
        self.journal = Journal(permissions, keep)
        self.work_tree = worktrees.WorkTree(permissions)
        self._agent_home = permissions.agent_home
        self._ask, self._report, self.failed = ask_change, report, on_failure
        self._catch_up = catch_up
        self._lock = threading.RLock()
        self._scanner = SecretScanner(permissions)
        self._authors = Authors()
        self.noted = self._authors.noted
        self._rules = ProtectedPaths(permissions.home, permissions.workspace, self._publish)
        self._published: tuple[list[str], list[str]] = [], []
        self._repositories: dict[str, UserContent] = {}  # by git folder, noted before commands could write it
        self._brokers: Brokers | None = None
        self._judging: tuple[Judge, Questions] | None = None
        self._judging_lock = threading.Lock()
        self._judged_already: set[int] = set()  # the tags of a launcher's own writes

    def expand(self, permissions: Permissions, brokered: bool) -> Permissions:
        """With the secrets to hide and the git folder to write. With no broker, also with what to protect."""
        permissions = self.work_tree.with_git_folder(permissions)
        with self._lock:
            permissions = self._scanner.expand(permissions)
            if fresh := tuple(root for root in permissions.writable if root not in self._rules.roots):
                self._note_repositories(fresh)
            self._rules.update(permissions.writable, self._scanner.tops, self._scanner.links)
            if unseen := self.unseen_worktrees(permissions):
                permissions = permissions._replace(revealed=(*permissions.revealed, *unseen))
            if brokered or not permissions.writable:
                return permissions
            paths = [*self._rules.paths, *self._git_settings(), *self._index_locks(permissions)]
        inside = (p for p in sorted(paths) if depth(p, permissions.writable) > depth(p, permissions.hidden))
        protected = (path for path in inside if path not in permissions.unprotected)
        return permissions._replace(protected=unique((*permissions.protected, *protected)))

    def unseen_worktrees(self, permissions: Permissions) -> list[str]:
        """What must yet be revealed, so that git prunes none of the user's worktrees."""
        with self._lock:
            folders = list(self._repositories) if permissions.writable else []
        found = {path for folder in folders for path in worktrees.pointers_outside(folder, permissions)}
        return sorted(found.difference(permissions.revealed))

    def refresh(self, brokered: bool) -> bool:
        """Catches up with what the user has done. True if running launchers lack a protection."""
        with self._lock:
            changed = self._scanner.refresh(self._written)
            more = self._rules.update((), self._scanner.tops, self._scanner.links)
            for content in self._repositories.values() if brokered else ():
                content.catch_up(self._changed)
        return changed or (more and not brokered)

    def ignore_rules(self) -> bytes:
        with self._lock:
            return self._scanner.ignore_rules()

    def settle(self, link: "BrokerLink | None", tag: int) -> None:
        """A command has ended. Returns once all that it wrote has landed or was refused."""
        if link:
            link.settle(tag)
        self._judged_already.discard(tag)
        if self._judging:
            self._judging[0].ended(tag)
            self._judging[1].withdraw(tag)
        with self._lock:
            self._scanner.settle(self._authors.take_written())
        self.journal.end(tag)

    def withdraw(self, tag: int) -> None:
        """A command is being killed, so it no longer waits for an answer."""
        if self._judging:
            self._judging[1].withdraw(tag)

    def hold(self) -> AbstractContextManager[None]:
        """Meanwhile no broker makes any change."""
        return self._brokers.hold() if self._brokers else nullcontext()

    @property
    def brokers(self) -> "Brokers":
        """Only Linux has them."""
        from sandbox.workspace.brokers import Brokers

        with self._lock:
            if not self._brokers:
                self._brokers = Brokers(self._agent_home, self)
                self._brokers.protect(*self._published)
            return self._brokers

    @contextmanager
    def starting_broker(
        self, permissions: Permissions, plan: "Confinement"
    ) -> "Iterator[tuple[BrokerLink, list[int]]]":
        """Completes the plan. Gives the link, and the descriptors that the broker must be sent meanwhile."""
        fds: list[int] = []
        if plan["files"]:
            with self._lock:
                plan["locked"] = self._index_locks(permissions)
            plan["journal"], fds = self.journal.for_broker(permissions)
        with self.brokers.starting(permissions, fds) as started:
            yield started

    def close(self) -> None:
        if self._judging:
            self._judging[1].close()
        with self._lock:
            self._scanner.settle(self._authors.take_written())
            self._scanner.close()
            self.journal.close()
            if self._brokers:
                self._brokers.close()

    def denied(self, denial: Denial, tag: int) -> None:
        self._report(denial, tag)

    def judge(self, link: "BrokerLink", tag: int, fields: "messages.Change", by_git: bool) -> bool:
        if fields[0] == "catch up":  # for a watcher, which is about to hear of a change
            self._catch_up()
            return True
        from sandbox.protection.judge import Change

        change = Change(*fields, by_git)
        masked = change.role == "masked config"
        if reason := self._change_masked(change, tag) if masked else self._refusal(change, tag):
            rule = f"{PROTECTED}: {reason}" + (f"; {ROLLED_BACK}" if change.by_git else "")
            self._report(link.denial("write", change.place, rule, change.place), tag)
        return not reason

    def objections(self, writes: list[FileWrite], permissions: Permissions) -> list[ProtectedChange]:
        judged = ((c, self._judge()[0].objection(c, UNTAGGED)) for c in self._protected(writes, permissions))
        return [self._judge()[1].shown(change, reason) for change, reason in judged if reason]

    def judge_writes(
        self, writes: list[FileWrite], permissions: Permissions, tag: int, approved: Sequence[ProtectedChange]
    ) -> None:
        """Asks before any is made, so that the launcher never waits for the user. Raises PermissionError."""
        for change in self._protected(writes, permissions):
            judge, questions = self._judge()
            if any(
                questions.shown(change, seen.reason) == seen for seen in approved if seen.path == change.place
            ):
                judge.approve(change, tag)
            elif reason := self._refusal(change, tag):
                path = change.place
                self._report(path_denial("write", path, f"{PROTECTED}: {reason}", path, permissions), tag)
                raise PermissionError(errno.EACCES, f"Permission denied ({PROTECTED}: {reason})", path)
        self._judged_already.add(tag)

    def _protected(self, writes: list[FileWrite], permissions: Permissions) -> "Iterator[Change]":
        opened = tuple(path.casefold() for path in (*permissions.writable, *permissions.unprotected))
        named = {path.casefold() for path in self._rules.paths}
        for path, data, expect, _ in writes:
            if data == expect or permissions.blocks_write(path, names=False):
                continue
            if role := roles.judged_role(path, opened, named):
                from sandbox.protection.judge import Change

                # What it holds comes from the disk: whatever is given as that counts as the user's own.
                held, mode = files.read(path, MAX_WRITE), (files.look(path) or (stat.S_IFREG | 0o644,))[0]
                before, after = (None if text is None else (text, mode) for text in (held, data))
                yield Change(role, path, before, after)

    def _change_masked(self, change: "Change", tag: int) -> str | None:
        """Judges a change to the stand-in for git's settings, and makes it in the real file."""
        if reason := self._refusal(change._replace(role="config"), tag):
            return reason
        assert change.before and change.after
        try:
            recorded = partial(self.journal.writing, tag, place=change.place)
            if not stand_ins.write_through(change.place, change.before[0], change.after[0], recorded):
                return "a masked secret in it would be lost or moved"
        except OSError as error:
            return f"it could not be changed ({error.strerror})"
        self._catch_up()
        return None

    def _refusal(self, change: "Change", tag: int) -> str | None:
        """Why a change to a protected file may not land, after the user was asked if need be."""
        judge, questions = self._judge()
        reason = judge.objection(change, tag)
        if (
            reason
            and tag not in self._judged_already
            and questions.allows(judge.as_shown(change), reason, tag)
        ):
            judge.approve(change, tag)
            log(f"the user allowed a change to {change.place}")
            return None
        if reason:
            log(f"refused a change to {change.place}, in the role {change.role}")
            from policies import masking

            reason = masking.replace(reason, masking.inside(reason))  # It quotes settings, for the model too.
        return reason

    def with_named(self, permissions: Permissions) -> Permissions:
        """For what writes unconfined: with the paths that only the judge would otherwise know to protect."""
        return permissions._replace(protected=(*permissions.protected, *self._rules.paths))

    def roll_back(self, link: "BrokerLink", tag: int, savepoint: int) -> None:
        with self.hold():
            left = self.journal.roll_back(tag, savepoint, self.with_named(link.permissions))
        for path in left:
            self._report(
                Denial(
                    "write",
                    path,
                    "git was stopped; this was changed since or could not be put back, and is left as it is",
                ),
                tag,
            )

    def _judge(self) -> "tuple[Judge, Questions]":
        from sandbox.protection.judge import Judge
        from sandbox.protection.questions import Questions

        with self._judging_lock:
            if not self._judging:
                judge = Judge(self._rules, self._authors, self._repositories, self._flush)
                self._judging = judge, Questions(self._ask)
            return self._judging

    def _publish(self, named: list[str], routes: list[str]) -> None:
        self._published = named, routes
        if self._brokers:
            self._brokers.protect(named, routes)

    def _flush(self) -> bool:
        return self._brokers.flush() if self._brokers else True

    def _written(self) -> set[str]:
        self._flush()  # Without it, a command's file counts as the user's, and is hidden.
        return self._authors.take_written()

    def _changed(self, path: str) -> bool:
        return not self._flush() or self._authors.changed(path)

    def _note_repositories(self, roots: tuple[str, ...]) -> None:
        """Of each repository that these roots open to commands for the first time."""
        for top in self._scanner.tops:
            folder = repository.git_folder_of(top)
            if not folder or folder in self._repositories or depth(folder, self._rules.roots):
                continue
            if depth(top, roots) or top == self.work_tree.top:
                self._repositories[folder] = UserContent(folder)

    def _git_settings(self) -> Iterator[str]:
        for top in self._scanner.tops:
            entry = f"{top}/.git"
            if os.path.isfile(entry):
                yield entry
            folder = entry if os.path.lexists(entry) else top
            yield from filter(os.path.exists, (f"{folder}/config", f"{folder}/hooks"))

    def _index_locks(self, permissions: Permissions) -> dict[str, str]:
        locks: dict[str, str] = {}
        for folder in self._repositories:
            locks |= worktrees.index_locks(folder, permissions)
        return {path: top for path, top in locks.items() if not self._authors.made(os.path.dirname(path))}
