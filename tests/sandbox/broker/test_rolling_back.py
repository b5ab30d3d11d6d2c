"""Any program can call itself git and be refused a file. What is put back makes no unjudged repository."""

import pytest

from sandbox.protection import roles
from tests.conformance.steps import attempt, cases, write

# What is there at first, what the false git does, and what another command does meanwhile.
ROUTES = {
    "objects come back with no head": (
        "mkdir -p a/refs a/objects a/worktrees",
        "rmdir a/objects",
        "cp evil a/config",
    ),
    "objects cannot be removed": (
        "mkdir -p a/refs; touch a/HEAD; cp evil a/config",
        "mv a/config c; mkdir a/objects",
        "touch a/objects/x",
    ),
    "the head comes back": (
        "mkdir -p a/refs; touch a/HEAD; cp evil a/config",
        "rm a/HEAD",
        "mkdir a/objects",
    ),
    "the head and the config come back": (
        "mkdir -p a/refs; touch a/HEAD; cp evil a/config",
        "rm a/HEAD a/config",
        "mkdir a/objects",
    ),
}


@cases(("first", "rolled_back", "meanwhile"), ROUTES)
@pytest.mark.parametrize("alone", [False, True])
def test_git_would_obey_nothing_that_was_planted(box, workspace, first, rolled_back, meanwhile, alone):
    write(workspace, {"evil": "[core]\nfsmonitor = planted\n"})
    wait = "until test -e {}; do sleep 0.01; done".format
    box.spawn(f"{wait('go')}; {':' if alone else meanwhile}; touch done")
    attempt(box, f"{first}; cp $BASH $TMPDIR/git; find a | sort > before")
    script = f"{rolled_back}; touch go; {wait('done')}; echo x > .mcp.json; env true; :"
    assert attempt(box, f"$TMPDIR/git -c '{script}'; find a | sort > after").denials
    if alone:  # the control: all is put back
        assert (workspace / "after").read_text() == (workspace / "before").read_text()
    assert not (roles.is_git_folder(str(workspace / "a")) and (workspace / "a/config").exists())
