"""Every test gets a home, an agent home and a workspace of its own."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

REAL_HOME = Path.home()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    path = tmp_path.resolve() / "home"
    path.mkdir()
    (path / ".gitconfig").write_text(
        "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n"
    )
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(
            ("XDG_", "OPENAI_", "AZURE_", "ANTHROPIC_", "GEMINI_", "OPENROUTER_")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.setenv("AGENT_LOCAL_PORTS", "")  # no test looks for a model server that it did not start
    if "AGENT_CONTAINER_ENGINE" not in os.environ:  # nor for an engine: scripts/engine names its own
        monkeypatch.setenv("AGENT_CONTAINER_ENGINE", "/nonexistent/docker")
    monkeypatch.setenv("AGENT_HOME", str(path / ".agent"))
    monkeypatch.setenv("RUSTUP_HOME", os.environ.get("RUSTUP_HOME", str(REAL_HOME / ".rustup")))
    return path


@pytest.fixture
def workspace(tmp_path):
    path = tmp_path.resolve() / "workspace"
    path.mkdir()
    return path


@pytest.fixture
def outside(tmp_path):
    path = tmp_path.resolve() / "outside"
    path.mkdir()
    return path


@pytest.fixture
def shared_data():
    """Outside test data, from the folder that AGENT_TEST_DATA names."""
    if not os.environ.get("AGENT_TEST_DATA"):
        pytest.skip("AGENT_TEST_DATA is not set")
    return Path(os.environ["AGENT_TEST_DATA"])


@pytest.fixture
def driver(workspace):
    from tests.support.driver import Driver

    with Driver(workspace) as driver:
        yield driver
