"""`exec --patch-out`."""

import shutil

from tests.agent.worktrees.conftest import sh, snapshot
from tests.agent.worktrees.test_worktree import EVERY_KIND
from tests.support.responses import status


def test_the_patch_holds_all_that_the_run_changed_and_nothing_from_before(project, execute, outside):
    shutil.copytree(project, outside / "copy")
    done = execute(EVERY_KIND + "echo y >build/out", "--ephemeral", "--patch-out", outside / "patch")
    assert done.returncode == 0, done.stderr
    sh("git apply ../patch; echo y >build/out", outside / "copy")
    assert snapshot(outside / "copy", git=False) == snapshot(project, git=False)


def test_a_run_that_fails_still_writes_its_patch(project, execute):
    assert execute("echo x >>b; echo junk >.git/HEAD", "--patch-out", "p", then=status(401)).returncode == 1
    assert (project / "p").read_text().count("diff --git") == 1


def test_no_stand_in_lands_in_a_patch_and_an_incomplete_patch_is_a_failure(project, execute):
    (project / "src/.env").write_text("DB_PASSWORD=hunter3hunter3\n")
    script = "cp .env copy; mv src lib; git checkout -qb side; git commit -qm x; git checkout -q main"
    done = execute(script, "--patch-out", "p")
    patch = (project / "p").read_text()
    assert "b/lib/a" in patch and not any(word in patch for word in ("masked", "hunter", ".env"))
    assert (
        done.returncode == 1 and "copy (copied from" in done.stderr and "commits on a branch" in done.stderr
    )
