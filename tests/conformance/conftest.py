"""What every backend owes its user, stated as outcomes through the public API.

AGENT_TEST_BACKEND  the backend (auto)
AGENT_TEST_IMAGE    the image, for docker
AGENT_TEST_WITHOUT  protections to waive, with commas between; their tests are skipped
AGENT_TEST_ROOT     where homes and workspaces are made (/var/tmp)

`-m "not toolchain"` leaves what needs only bash, git, python3 and the basic utilities.
"""

import contextlib
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from policies import Permissions
from sandbox import Sandbox
from tests.conformance.steps import BACKEND, host
from tests.support.servers import REMOTE, Site


def pytest_configure(config):
    config.addinivalue_line("markers", "toolchain: needs a compiler or a package manager")


@pytest.fixture
def tmp_path():
    """Not in /tmp: a backend may replace that whole folder, and then every secret would only seem hidden."""
    root = os.environ.get("AGENT_TEST_ROOT") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else None)
    path = tempfile.mkdtemp(prefix="agent-", dir=root)
    yield Path(path).resolve()
    subprocess.run(["sh", "-c", 'chmod -R u+rwX "$0"; rm -rf "$0"', path], capture_output=True)


@pytest.fixture(autouse=True)
def plain_environment(home, monkeypatch):
    for name in list(os.environ):
        if name.upper().startswith(
            ("PIP_", "UV_", "NPM_", "CARGO_", "GIT_", "MAVEN_", "PYTEST_", "PYTHONPATH")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)


@pytest.fixture
def stack(tmp_path):
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def sandbox(request, stack, workspace):
    """Starts a sandbox. Options go to `Permissions`."""
    waived = tuple(filter(None, os.environ.get("AGENT_TEST_WITHOUT", "").split(",")))

    def start(
        path=workspace,
        mode=Permissions.workspace_write,
        ask_host=None,
        ask_connection=None,
        on_listen=None,
        on_notice=None,
        ask_change=None,
        history=None,
        ask_git=None,
        backend=BACKEND,
        **options,
    ):
        reported, used = [], []
        box = Sandbox(
            mode(str(path), without=waived, **options),
            backend=backend,
            image=os.environ.get("AGENT_TEST_IMAGE"),
            ask_host=ask_host,
            ask_connection=ask_connection,
            on_listen=on_listen,
            on_notice=on_notice,
            ask_change=ask_change,
            history=history,
            ask_git=ask_git,
            on_git=used.append,
            on_denial=reported.append,
        )
        box.reported, box.used = reported, used
        stack.enter_context(box)
        for mark in request.node.iter_markers("protection"):
            if mark.args[0] not in box.enforcement.protections:
                pytest.skip(f"{box.enforcement.backend} does not enforce {mark.args[0]} here")
        return box

    return start


@pytest.fixture
def box(sandbox):
    return sandbox()


@pytest.fixture
def repository(workspace):
    """The workspace, as a repository with one commit. Name it before `box`."""
    host("git init -q; echo one > file; git add file; git commit -qm first", workspace)
    return workspace


@pytest.fixture
def site(stack):
    return stack.enter_context(Site())


@pytest.fixture
def named_site(site, monkeypatch):
    """`site`, under a name that only the proxy can resolve. Every other name is unknown."""
    real = socket.getaddrinfo

    def resolve(name, *args, **kwargs):
        site.lookups.append(name)
        name = REMOTE if name == "app.example.com" else name
        return real(name, *args, **kwargs | {"flags": socket.AI_NUMERICHOST})

    site.lookups, site.named = [], f"http://app.example.com:{site.port}"
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return site
