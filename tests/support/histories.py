"""A real sandbox with a history, and a user who works beside it."""

import os
import subprocess

import pytest

from policies import Permissions
from sandbox import STDOUT, History, Sandbox, SandboxError
from tests.support.needs import missing


def sh(folder, script):
    done = subprocess.run(["bash", "-ec", script], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(errors="replace")


class Work:
    def __init__(self, folder, mode="workspace-write", limit=1 << 30, **options):
        self.folder, self.told = folder, []
        permissions = Permissions.for_mode(mode, folder, **options)
        self.history = History(permissions, limit=limit, on_unkept=lambda text: not self.told.append(text))
        backend = os.environ.get("AGENT_TEST_BACKEND", "auto")
        self.box = Sandbox(permissions, backend=backend, history=self.history, ask_change=lambda _: True)

    def run(self, script):
        result = self.box.run(["bash", "-ec", script], stderr=STDOUT, timeout=60)
        assert result.returncode == 0, result.stdout

    def turn(self, *scripts):
        """A script that begins with `user:` is run outside, between the turn's commands."""
        self.history.begin_turn(scripts[0])
        for script in scripts:
            self.user(script[5:]) if script.startswith("user:") else self.run(script)
        return self.history.end_turn()

    def user(self, script):
        return sh(self.folder, script)

    def undo(self, overwrite=None, redo=False):
        resolve = None if overwrite is None else lambda conflicts: overwrite
        return (self.history.redo if redo else self.history.undo)(resolve, confirm=lambda preview: True)

    def close(self):
        self.box.close()
        self.history.close()


@pytest.fixture
def begin(workspace):
    """Starts a `Work`. It skips where a sandbox has no broker, unless the scan is asked for."""
    started = []

    def begin(folder=workspace, *, scan=False, **options):
        started.append(work := Work(folder, "danger-full-access" if scan else "workspace-write", **options))
        try:
            if not scan and not work.box.records_changes:
                pytest.skip("this backend has no broker")
        except SandboxError as error:
            missing(str(error))
        return work

    yield begin
    for work in started:
        work.close()


@pytest.fixture
def work(begin):
    return begin()


@pytest.fixture(params=["journal", "scan"])
def either(begin, request):
    return begin(scan=request.param == "scan")


@pytest.fixture
def repository(workspace):
    sh(workspace, "git init -q; echo one >a; echo two >b; git add .; git commit -qm first; git branch side")
    return workspace
