"""Helpers for the tests of the Sandbox API and the `linux` backend."""

import contextlib
import sys
import time

import psutil
import pytest

from policies import Permissions
from sandbox import STDOUT, Sandbox, SandboxError
from tests.support.needs import missing


@pytest.fixture
def start(workspace):
    """Starts a sandbox on `linux`. Options go to `Permissions`."""
    with contextlib.ExitStack() as stack:

        def start(path=workspace, mode="workspace-write", **options):
            reported, notices = [], []
            permissions = Permissions.for_mode(mode, path, **options)
            box = Sandbox(permissions, backend="linux", on_denial=reported.append, on_notice=notices.append)
            box.reported, box.notices, box.given = reported, notices, permissions
            return stack.enter_context(box)

        try:
            start(mode="read-only").close() if not _proved else None
        except SandboxError as error:
            missing(str(error))
        _proved.append(True)
        yield start


_proved = []


@pytest.fixture
def box(start):
    return start()


def sh(box, script, **options):
    return box.run(script, text=True, stderr=STDOUT, timeout=60, **options)


def python(source):
    return [sys.executable, "-IS", "-c", source]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def running(pids):
    """Those that still run. A zombie does not."""
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found
