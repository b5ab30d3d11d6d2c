import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent.config import grants, store
from policies import Grant, PolicyError


def test_files_and_their_folders_are_private(outside):
    store.write_json(f"{outside}/a/b/c.json", {"x": 1})
    assert [os.stat(outside / name).st_mode & 0o777 for name in ("a", "a/b", "a/b/c.json")] == [
        0o700,
        0o700,
        0o600,
    ]
    assert store.read_json(f"{outside}/a/b/c.json") == {"x": 1}
    assert os.listdir(outside / "a/b") == ["c.json"]


def test_many_writers_lose_no_grant(outside):
    wanted = [Grant("port", str(port)) for port in range(1, 33)]
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda grant: grants.add(str(outside), "/p", [grant]), wanted))
    assert set(grants.load(str(outside), "/p")) == set(wanted)


def test_revoking_returns_what_was_removed_and_spares_other_projects(outside):
    home, one, two = str(outside), Grant("port", "1"), Grant("read", "/x")
    for project in ("/p", "/q"):
        grants.add(home, project, [one, two, one])
    assert grants.revoke(home, "/p", [one, Grant("port", "9")]) == (one,)
    assert grants.revoke(home, "/p", None) == (two,)
    assert (grants.load(home, "/p"), grants.load(home, "/q")) == ((), (one, two))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 2}', "Upgrade"),
        ('{"version": 1, "proj', "damaged"),
        ('{"version": 1, "projects": {"/p": [{"kind": "write", "target": "."}]}}', "damaged"),
        ('{"version": 1, "projects": []}', "damaged"),
    ],
)
def test_a_newer_or_damaged_file_is_refused_and_left_alone(content, message, outside):
    (outside / "grants.json").write_text(content)
    with pytest.raises(PolicyError, match=message):
        grants.add(str(outside), "/p", [Grant("port", "1")])
    assert (outside / "grants.json").read_text() == content
