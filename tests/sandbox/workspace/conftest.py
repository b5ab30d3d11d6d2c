"""The watch alone. Commands run unconfined here, so nothing but the watch stands between them and git."""

import subprocess

import pytest

from policies.permissions import Permissions
from sandbox.workspace import Watch
from sandbox.workspace.monitor import Monitor


def run(script, cwd):
    done = subprocess.run(["bash", "-ec", script], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Session:
    def __init__(self, workspace, permissions):
        self.workspace, self.base, self.reported, self.alive = workspace, permissions, [], False
        self.watch = Watch(permissions, self.reported.append, lambda: self.alive)
        self.permissions = self.watch.expand(permissions)

    def begin(self, *words):
        stale = self.watch.begin(self.base, words)
        if stale:
            self.permissions = self.watch.expand(self.base)
        return stale

    def command(self, script):
        """Runs the script as a command. Returns the quarantined paths, relative to the workspace."""
        self.begin(script)
        try:
            run(script, self.workspace)
        finally:
            self.last = self.watch.end() + self.reported
            self.reported.clear()
        return {denial.target.removeprefix(f"{self.workspace}/") for denial in self.last}

    def hides(self, name):
        return self.permissions.blocks_read(str(self.workspace / name)) is not None

    def protects(self, name):
        return str(self.workspace / name) in self.permissions.protected


@pytest.fixture
def sh(workspace):
    return lambda script, cwd=workspace: run(script, cwd)


@pytest.fixture
def repository(workspace, sh):
    sh("git init -q; echo one > file; git add file; git commit -qm first")
    return workspace


@pytest.fixture
def start(workspace):
    sessions = []

    def start(folder=workspace, permissions=None):
        sessions.append(Session(folder, permissions or Permissions.workspace_write(folder)))
        return sessions[-1]

    yield start
    for session in sessions:
        session.watch.close()


@pytest.fixture(params=["inotify", "polling"])
def either_monitor(request, monkeypatch):
    if request.param == "polling":
        monkeypatch.setattr(Monitor, "start_inotify", lambda self: None)
    else:
        create = Monitor.__init__
        monkeypatch.setattr(Monitor, "__init__", lambda self: (create(self), self.start_inotify())[0])
