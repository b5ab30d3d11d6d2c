import subprocess

import pytest

from tests.support.driver import agent
from tests.support.responses import ResponsesServer, call, say

LINES = "".join(f"line {number}\n" for number in range(20))


def sh(script, cwd):
    return subprocess.run(["bash", "-ec", script], cwd=cwd, check=True, capture_output=True, text=True).stdout


def snapshot(top, git=True):
    """Each file's content and whether it runs, or a link's target."""
    paths = (p for p in top.rglob("*") if git or ".git" not in p.relative_to(top).parts)
    return {
        str(p.relative_to(top)): p.readlink()
        if p.is_symlink()
        else (p.read_bytes(), p.stat().st_mode & 0o100)
        for p in paths
        if p.is_symlink() or p.is_file()
    }


@pytest.fixture
def project(workspace):
    """With a commit, a staged, an unstaged, an untracked and an ignored change, and a secret."""
    (workspace / "long.txt").write_text(LINES)
    sh(
        """git init -q; mkdir src; echo one >src/a; echo two >b; echo gone >old; echo /build >.gitignore
        git add .; git commit -qm first; git tag v1
        echo staged >>b; git add b; echo unstaged >>src/a; echo new >untracked
        mkdir build; echo x >build/out; echo API_TOKEN=hunter2hunter2 >.env""",
        workspace,
    )
    return workspace


@pytest.fixture
def execute(workspace):
    """Runs `agent exec` with a model that runs this script. `output` is what the script printed."""

    def run(script, *flags, then=None):
        with ResponsesServer([call("shell", command=script), then or say("done")]) as server:
            done = agent(
                "exec", "--base-url", server.url, "-s", "workspace-write", *flags, "go", cwd=workspace
            )
            done.output = server.requests[-1]["input"][-1].get("output") if server.raw else None
        return done

    return run
