"""Tests that start containers run only where `scripts/engine docker` has provided an engine."""

import contextlib
import os
import subprocess

import pytest

from policies import Permissions
from sandbox import Sandbox


@pytest.fixture
def engine():
    """Runs the engine's client, and returns what it printed."""
    if not os.environ.get("AGENT_TEST_ENGINE"):
        pytest.skip("needs an engine: run scripts/engine docker")
    program = os.environ.get("AGENT_CONTAINER_ENGINE", "docker")
    return lambda *words, **options: (
        subprocess.run([program, *words], check=True, capture_output=True, text=True, **options).stdout
    )


@pytest.fixture
def start(engine, workspace):
    with contextlib.ExitStack() as stack:

        def start(path=workspace, image=None, on_notice=None, **options):
            permissions = Permissions.workspace_write(path, **options)
            return stack.enter_context(
                Sandbox(permissions, backend="docker", image=image, on_notice=on_notice)
            )

        yield start
