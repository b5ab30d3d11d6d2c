import pytest

from agent.threads.checkpoints import store


@pytest.fixture(autouse=True)
def no_flushes(monkeypatch):
    """Waiting for the disk is most of a small checkpoint's time, and no test cuts the power."""
    monkeypatch.setattr(store, "SETTINGS", (*store.SETTINGS, "synchronous = OFF"))
