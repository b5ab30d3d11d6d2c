"""What a thread's commands may do, and each way in which the user changes that."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agent import attachments
from agent import events as e
from agent.approvals import Approvals
from agent.config import Settings
from agent.session.grants import Grants
from agent.session.reporter import Reporter
from agent.threads import resume
from agent.threads.jsonl import StorageError
from agent.threads.log import Thread
from policies import ApprovalPolicy, Grant, Mode, Permissions, PolicyError, paths
from policies.modes import MODES
from policies.permissions import Enforcement
from sandbox import Sandbox


class Policy:
    def __init__(self, approvals: Approvals, box: Sandbox, thread: Thread, reporter: Reporter) -> None:
        self._approvals, self._box, self._thread, self._reporter = approvals, box, thread, reporter
        self.grants = Grants(approvals, box, reporter.emit, self._adopt)
        self.listeners: list[Callable[[], None]] = []  # called after each change

    @property
    def settings(self) -> Settings:
        return self._approvals.settings

    @property
    def permissions(self) -> Permissions:
        """What is enforced now."""
        return self._box.permissions

    @property
    def enforcement(self) -> Enforcement:
        return self._box.enforcement

    @property
    def approval_policy(self) -> ApprovalPolicy:
        return self._approvals.policy

    def set(self, mode: Mode | None = None, approval_policy: ApprovalPolicy | None = None) -> None:
        """To name a mode is to leave plan mode."""
        plan = False if mode else None
        self._adopt(
            resume.reload(self.settings, sandbox_mode=mode, approval_policy=approval_policy, plan=plan)
        )

    @property
    def planning(self) -> bool:
        return self.settings.plan

    def set_planning(self, planning: bool) -> None:
        self._adopt(resume.reload(self.settings, plan=planning))

    @contextmanager
    def reviewing(self) -> Iterator[None]:
        """Holds new commands read-only meanwhile, as plan mode does already. Those that run go on."""
        self._approvals.set_reviewing(not self.planning)
        try:
            self.announce()
            yield
        finally:
            self._approvals.set_reviewing(False)
            self.announce()

    def attach(self, names: list[str]) -> None:
        """Lets commands read the paths that the user attached, for the rest of the thread."""
        grants = attachments.read_grants(names, self.permissions, self.settings.cwd)
        for grant in self._approvals.give(grants):
            self._reporter.info(f"Commands can now read {grant.target}, which you attached.")

    def change_directory(self, path: str) -> None:
        """Moves where commands start. The writable folders stay as they are."""
        cwd = paths.resolve(path, self.settings.cwd)
        if not os.path.isdir(cwd):
            raise PolicyError(f"{cwd} is not a folder.")
        if rule := self.permissions.blocks_read(cwd):
            raise PolicyError(f"{cwd} is {rule}. Start the agent there, or with --allow-read.")
        self.replace_settings(self.settings._replace(cwd=cwd))

    def replace_settings(self, settings: Settings) -> None:
        """Takes all but the permissions, which only `set` changes."""
        self._approvals.replace_settings(settings)
        self.announce()

    def drop_revoked_grants(self) -> None:
        if self._approvals.revoked():
            self.set()
            self._reporter.info("A grant was revoked, so any running commands were stopped.")

    def announce(self) -> None:
        """Tells the other parts, the front end and the thread's log what is in force."""
        for listener in self.listeners:
            listener()
        resume.remember(self._thread, self.settings)
        permissions, backend = self.permissions, self.enforcement.backend
        self._reporter.emit(
            e.PermissionsSet(
                permissions.mode, self.approval_policy, backend, permissions.writable, self.planning
            )
        )
        try:
            self._thread.save()
        except StorageError as error:
            self._reporter.emit(e.Notice(str(error)))

    def _adopt(self, settings: Settings, *taken: Grant) -> None:
        revoked = {*taken, *self._approvals.revoked()}
        narrower = MODES.index(settings.permissions.mode) < MODES.index(self.settings.permissions.mode)
        if revoked or narrower or (settings.plan and not self.planning):
            self._box.stop_all()  # a running command would keep the rights that it started with
        self._approvals.adopt(settings._replace(cwd=self.settings.cwd), without=taken)
        for grant in sorted(revoked):
            self._reporter.emit(e.GrantRevoked(grant))
        self.announce()
