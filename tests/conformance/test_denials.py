"""A denial names what was blocked and a grant that lifts it. An ordinary failure is never called one."""

import pytest

from tests.conformance.steps import attempt, cases, fetch, python, works, write

DENIED = {
    "a write outside": ("write", "touch {outside}/new"),
    "a write by a relative path": ("write", "echo x > ../outside/new"),
    "a write from python": ("write", python("open('{outside}/new', 'w')")),
    "a hook": ("write", "touch .git/hooks/pre-commit"),
    "a key": ("read", "cat ~/.ssh/id_ed25519"),
    "a key in the workspace": ("read", "cat master.key"),
}
ORDINARY = {
    "sandbox in a path": "cat sandbox/missing",
    "the words of a denial": "echo 'sandbox: Permission denied, Operation not permitted' >&2; exit 1",
    "a file that is not executable": "touch script; ./script",
    "a missing file outside": "cat /usr/no-such-file",
    "a failing program": python("raise PermissionError(13, 'Permission denied', 'file')"),
}


@cases(("kind", "script"), DENIED)
@pytest.mark.parametrize("ending", ["", " | cat"], ids=["failing", "piped"])
def test_a_denied_path_comes_with_a_grant_that_lifts_it(
    repository, sandbox, outside, home, kind, script, ending
):
    write(home, {".ssh/id_ed25519": "key"}), write(repository, {"master.key": "a"})
    box, script = sandbox(), script.format(outside=outside) + ending
    (denial,) = attempt(box, script).denials
    assert denial.kind == denial.grant.kind == kind and denial.rule
    assert denial.grant.target not in (str(home), str(outside.parent), str(repository))
    works(box, script, grants=[denial.grant])


@pytest.mark.parametrize("change", ["git remote add {} ../other", "git branch -m {}"])
def test_a_git_command_that_edits_the_config_works_or_comes_with_a_grant(repository, box, change):
    first = attempt(box, change.format("first"))
    assert len(first.denials) == (first.returncode != 0)
    works(box, change.format("second"), grants=[denial.grant for denial in first.denials])


def test_a_denied_host_is_reported_though_the_command_is_silent_and_succeeds(box, site):
    result = attempt(box, f"{fetch(site.url)} &> /dev/null; true")
    assert [(denial.kind, denial.target) for denial in result.denials] == [("host", site.address)]
    assert works(box, fetch(site.url), grants=[result.denials[0].grant]) == "hello"


@cases("script", ORDINARY)
def test_an_ordinary_failure_is_no_denial(box, script):
    result = attempt(box, script)
    assert result.returncode != 0 and not result.denials


def test_an_error_from_an_allowed_host_is_no_denial(sandbox, site):
    result = attempt(sandbox(allow_hosts=[site.address]), fetch(f"{site.url}/missing"))
    assert "404" in result.stdout and not result.denials
