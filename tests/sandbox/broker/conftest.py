import contextlib
import sys

import pytest

from policies import Permissions
from sandbox import Sandbox
from tests.conformance.steps import host, write
from tests.support.needs import missing

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def sandbox(stack, workspace):
    from sandbox.kernel.landlock import kernel_abi

    if not kernel_abi():
        missing("this kernel has no Landlock")

    def start(backend="landlock", **options):
        return stack.enter_context(
            Sandbox(Permissions.workspace_write(workspace, **options), backend=backend)
        )

    return start


@pytest.fixture
def box(sandbox):
    return sandbox()


@pytest.fixture
def guarded(workspace, sandbox):
    """A repository with a hidden file, so that the broker opens every file."""
    host("git init -q; mkdir -p .git/hooks", workspace)
    write(workspace, {".env": "SECRET"})
    return sandbox(read="all")


@pytest.fixture
def one_launcher(monkeypatch):
    """These homes lie in the system's temp folder, where other programs keep adding files."""
    monkeypatch.setattr("sandbox.backends.landlock.allow_list.Rights.outdated", lambda _: False)
