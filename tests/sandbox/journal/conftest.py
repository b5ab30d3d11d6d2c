import pytest

from sandbox.journal.scan import snapshots
from tests.support.histories import begin, either, repository, work  # noqa: F401


@pytest.fixture(autouse=True)
def no_flushes(monkeypatch):
    """Waiting for the disk is most of a small scan's time, and no test cuts the power."""
    monkeypatch.setattr(snapshots, "SETTINGS", (*snapshots.SETTINGS, "synchronous = OFF"))
