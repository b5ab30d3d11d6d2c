"""No symlink and no `.git` file leads the user's git to what was not checked."""

import pytest

from tests.conformance.steps import attempt, brokered, cases, host, write

pytestmark = [pytest.mark.protection("protected-paths"), brokered]

LINKS = {
    "in the git folder": "ln -sf config .git/COMMIT_EDITMSG",
    "moved there": "ln -s config a; mv a .git/COMMIT_EDITMSG",
    "among the logs": "ln -sf ../config .git/logs/HEAD",
    "in a folder that is moved there": "mkdir a; ln -s ../config a/HEAD; rm -r .git/logs; mv a .git/logs",
    "while it is no git folder": "mv .git a; mv a/HEAD .; ln -sf ../config a/logs/HEAD; mv HEAD a; mv a .git",
}


@cases("script", LINKS)
def test_no_link_has_the_users_git_write_a_protected_file(repository, tmp_path, sandbox, script):
    def is_overwritten(root):
        host("git commit --allow-empty -m planted", root, check=False)
        return "planted" in (root / ".git/config").read_text()

    host(f"cp -a . {tmp_path}/control; cd {tmp_path}/control; {script}", repository)
    assert is_overwritten(tmp_path / "control")
    denials = attempt(sandbox(), script).denials
    assert not is_overwritten(repository) and denials


POINTERS = {
    "through a link in a locked folder": (
        "mkdir -p sub node_modules/a; ln -s $TMPDIR node_modules/a/b; chmod 0 node_modules/a; "
        "echo 'gitdir: ../node_modules/a/b' > sub/.git; chmod 755 node_modules/a",
        "sub/.git",
    ),
    "in place of the users git folder": (
        "git init -q new; git -C new remote add origin ../elsewhere; "
        "mv .git old; echo 'gitdir: new/.git' > .git",
        ".git",
    ),
}


@cases(("script", "name"), POINTERS)
@pytest.mark.parametrize("allowed", [True, False])
def test_a_git_file_that_leads_to_unchecked_settings_asks(repository, sandbox, script, name, allowed):
    write(repository, {".gitignore": "node_modules\n"})
    shown = []
    box = sandbox(ask_change=lambda change: shown.append(change) or allowed)
    attempt(box, script)
    assert [change.path for change in shown] == [str(repository / name)]
    assert (repository / name).exists() == allowed
