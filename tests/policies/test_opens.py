import itertools
import re

import pytest

from policies import Grant, Permissions, PolicyError
from policies.grant_effects import opened_by
from policies.grants import make_grant
from policies.paths import beneath


@pytest.fixture
def before(workspace, outside):
    for folder in workspace / ".git/hooks", workspace / "vault", outside / "keys/deep", outside / "plain":
        folder.mkdir(parents=True)
    hide = [outside / "keys", outside / "keys/deep", workspace / "vault"]
    return Permissions.workspace_write(workspace, hide=hide, read="all")


def test_a_write_to_a_hidden_folder_says_that_it_reads_too(before, workspace, outside):
    grants = [
        Grant("write", f"{outside}/keys"),
        Grant("write", f"{workspace}/.git/hooks"),
        Grant("port", "8"),
    ]
    assert opened_by(grants, before) == (
        f"read and write {outside}/keys (hidden until now)",
        f"write {workspace}/.git/hooks (protected until now)",
        "connect to the host's port 8",
    )


def test_a_new_name_in_a_hidden_folder_does_not_open_the_folder(before, outside):
    with pytest.raises(PolicyError, match="The user must create it"):
        make_grant("write", f"{outside}/keys/known_hosts", before, "/")
    assert make_grant("write", f"{outside}/plain/new", before, "/") == ("write", f"{outside}/plain")


def test_all_that_any_two_grants_open_is_shown(before, workspace, outside):
    paths = [str(path) for root in (workspace, outside) for path in (root, *root.rglob("*"))]
    grants = [Grant(kind, path) for kind in ("read", "write") for path in paths]
    for pair in itertools.combinations(grants, 2):
        after = before.with_grants(pair)
        shown = [re.fullmatch(r"(.*?) (/\S+)(.*)", line).groups() for line in opened_by(pair, before)]
        for verb, path in itertools.product(("read", "write"), paths):
            rule, still = (getattr(value, f"blocks_{verb}")(f"{path}/f") for value in (before, after))
            if rule and not still:
                marks = [mark for verbs, root, mark in shown if verb in verbs and beneath(path, root)]
                assert marks and (rule != "hidden" or any(rule in mark for mark in marks)), (pair, verb, path)
