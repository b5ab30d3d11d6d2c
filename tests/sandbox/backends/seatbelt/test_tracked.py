"""Real git lists the paths, unconfined here, and the evaluator decides on the lock."""

import pytest

from policies import Permissions
from policies.permissions import Grant
from sandbox.backends.seatbelt import backend, tracked
from sandbox.backends.seatbelt.profile import generate, kernel_path
from sandbox.explain import from_output
from tests.conformance.steps import cases, host
from tests.sandbox.backends.seatbelt.evaluator import Seatbelt

ADD = "mkdir -p a/.vscode; echo {} > a/.vscode/Tasks.json"
COMMIT = f"{ADD}; git add -A; git commit -qm tasks"


@pytest.fixture
def permissions(workspace):
    host("git init -q; touch file; git add file; git commit -qm first", workspace)
    return Permissions.workspace_write(workspace)


def git_starts(permissions):
    kernel = Seatbelt(generate(permissions, temp="/private/tmp/agent-1", proxy_port=4000))
    return kernel.allows("file-write-create", kernel_path(f"{permissions.workspace}/.git/index.lock"))


def offered(permissions):
    error = f"fatal: Unable to create '{permissions.workspace}/.git/index.lock': Operation not permitted\n"
    return [
        d.grant for d in from_output.explain(error.encode(), permissions, permissions.workspace, "git stash")
    ]


@cases(
    ("script", "path"),
    {
        "tracked": (COMMIT, "a/.vscode/Tasks.json"),
        "untracked": (ADD, "a/.vscode/Tasks.json"),
        "on another branch": (f"git switch -qc b; {COMMIT}; git switch -q main", "a/.vscode/Tasks.json"),
        "in history": (f"{COMMIT}; git revert --no-edit HEAD", "a/.vscode/Tasks.json"),
        "a folder": ("mkdir .codex; touch .codex/a .codex/b", ".codex"),
        "named by a setting": ("mkdir tools; touch tools/filter", "tools/filter"),
    },
)
def test_git_does_not_start_until_the_file_that_it_may_write_is_granted(permissions, workspace, script, path):
    permissions = permissions._replace(protected=(f"{workspace}/tools/filter",))
    finder = tracked.Tracked(lambda _: [])
    assert git_starts(finder.add_to(permissions))
    host(f"{script}; git commit -q --allow-empty -m later", workspace)
    closed = finder.add_to(permissions)
    assert not git_starts(closed) and offered(closed) == [Grant("write", f"{workspace}/{path}")]
    assert git_starts(finder.add_to(closed.with_grants(offered(closed))))


def test_ignored_and_packaged_files_hold_nothing_up(permissions, workspace):
    host(f"mkdir -p ~/.config/git; echo .vscode > ~/.config/git/ignore; {ADD}", workspace)
    host("mkdir -p node_modules/p; touch node_modules/p/.envrc not.envrc; git add -A", workspace)
    assert git_starts(tracked.Tracked(lambda _: []).add_to(permissions))


def test_without_an_answer_the_index_must_be_granted(permissions, workspace):
    finder = tracked.Tracked(lambda _: ["false"])
    closed = finder.add_to(permissions)
    assert not git_starts(closed) and offered(closed) == [Grant("write", f"{workspace}/.git/index")]
    assert git_starts(finder.add_to(closed.with_grants(offered(closed))))


def test_a_folder_on_path_stands_in_for_its_many_names(permissions, workspace):
    (workspace / "bin").mkdir()
    many = permissions._replace(protected=tuple(f"{workspace}/bin/{n}" for n in range(2000)))
    few = backend._with_fewer_paths(many)
    assert few.protected == (f"{workspace}/bin",)
    granted = many._replace(unprotected=few.protected)
    assert not backend._with_fewer_paths(granted).blocks_write(f"{workspace}/bin/1")
