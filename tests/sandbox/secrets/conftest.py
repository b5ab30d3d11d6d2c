"""The survey alone. Commands run unconfined here, and the test says what they wrote, as a broker would."""

import subprocess

import pytest

from policies.permissions import Permissions
from sandbox.secrets import monitor
from sandbox.secrets.scanner import SecretScanner


def run(script, cwd):
    done = subprocess.run(["bash", "-ec", script], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Session:
    def __init__(self, workspace, permissions):
        self.workspace, self.base, self.survey = workspace, permissions, SecretScanner(permissions)
        self.survey.expand(permissions)

    def refresh(self, *written):
        return self.survey.refresh(lambda: [str(self.workspace / name) for name in written])

    def command(self, script, *written):
        self.refresh()
        run(script, self.workspace)
        self.survey.settle(str(self.workspace / name) for name in written)

    def stand_in(self, name):
        self.refresh()
        return dict(self.survey.expand(self.base).stand_ins).get(str(self.workspace / name))

    def hides(self, name):
        self.refresh()
        return self.survey.expand(self.base).blocks_read(str(self.workspace / name)) == "hidden"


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
        session.survey.close()


@pytest.fixture(params=[0, 1000], ids=["inotify", "polling"])
def either_monitor(request, monkeypatch):
    monkeypatch.setattr(monitor, "INOTIFY_DELAY", request.param)
