"""A worktree runs its own code with the packages that are installed in the checkout."""

import os
import sys

import pytest

from agent.config import checkouts
from tests.agent.worktrees.conftest import sh, snapshot
from tests.support.delegation import delegate, outputs_by_task, tasks
from tests.support.driver import agent
from tests.support.needs import need
from tests.support.responses import ResponsesServer, call

FINDER = """import sys, importlib.util as u
MAPPING = {'mine': '%s/src/mine'}
class Finder:
    def find_spec(name, *_):
        return u.spec_from_file_location(name, MAPPING[name] + '/__init__.py') if name in MAPPING else None
sys.meta_path.append(Finder)
"""
EDIT = "echo 'WHOSE = \"copy\"' >src/mine/__init__.py; "


def install(project, venv, finder=False):
    """As `pip install -e .` leaves it, with one dependency and one script."""
    sh(f"{os.path.realpath(sys.executable)} -m venv --without-pip {venv}", project)
    sh("printf '.venv/\\nvenv/\\n' >>.gitignore", project)
    sh(
        "mkdir src/mine; echo 'WHOSE = \"source\"' >src/mine/__init__.py",
        project,
    )
    (site,) = venv.glob("lib/*/site-packages")
    (site / "dep.py").write_text("NAME = 'dep'\n")
    (site / "__editable__.mine.pth").write_text("import __editable___finder" if finder else f"{project}/src")
    if finder:
        (site / "__editable___finder.py").write_text(FINDER % project)
    (venv / "bin/tool").write_text(f"#!{venv}/bin/python\nimport dep, mine; print(dep.NAME, mine.WHOSE)\n")
    (venv / "bin/tool").chmod(0o755)
    return site


@pytest.mark.parametrize("finder", [False, True])
@pytest.mark.parametrize("flags", [(), ("--backend", "landlock"), ("-s", "danger-full-access")])
def test_a_virtualenv_in_the_project_runs_the_copys_code(project, execute, finder, flags, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    install(project, project / ".venv", finder)
    (project / ".env").unlink()
    before = snapshot(project)
    script = f"{EDIT}.venv/bin/tool; . .venv/bin/activate; tool; touch $VIRTUAL_ENV/bin/new; git checkout b"
    done = execute(f"{script}; git status -s | grep -c venv", "--worktree", *flags)
    assert "dep copy\ndep copy\n" in done.output and done.output.endswith("\n0\n"), done.output
    assert snapshot(project) == before
    assert "Applied to 1 file" in agent("apply", cwd=project).stderr and not checkouts.existing()


@pytest.mark.parametrize("finder", [False, True])
@pytest.mark.parametrize("place", [".venv", "../outside/env"])
def test_an_active_virtualenv_runs_the_copys_code(project, execute, place, finder, monkeypatch):
    install(project, venv := (project / place).resolve(), finder)
    monkeypatch.setenv("VIRTUAL_ENV", str(venv))
    monkeypatch.setenv("PATH", f"{venv}/bin:{os.environ['PATH']}")
    assert "dep copy" in execute(f"{EDIT}tool", "--worktree").output


def test_borrowed_packages_cannot_be_changed_and_what_is_hidden_stays_so(project, execute):
    site = install(project, project / "venv")
    sh("mkdir venv/etc; echo API_TOKEN=hunter4hunter4 >venv/etc/.env", project)
    (site / "private").write_text("hidden text")
    before = snapshot(project)
    script = f"cat {site}/dep.py {site}/private venv/etc/.env; echo x >{site}/dep.py; touch {site}/new"
    output = execute(script, "--worktree", "--hide", site / "private", "--add-dir", project.parent).output
    assert "API_TOKEN" in output and "hunter4" not in output
    assert "NAME" in output and "hidden text" not in output and snapshot(project) == before


def test_a_subagent_in_a_worktree_has_them_too(project):
    need("node")
    install(project, project / ".venv")
    sh(
        """echo node_modules/ >>.gitignore; mkdir -p pkg node_modules/{dep,@s,.bin,.cache}
        echo 'module.exports = "source"' >pkg/index.js; cd node_modules; echo {} >.package-lock.json
        printf '#!/usr/bin/env node\\nconsole.log("ran")' >dep/index.js; chmod +x dep/index.js
        ln -s ../dep/index.js .bin/dep; ln -s ../../pkg @s/pkg""",
        project,
    )
    script = f"""{EDIT}.venv/bin/tool; sed -i s/source/copy/ pkg/index.js; node_modules/.bin/dep
    node -p 'require("dep"), require("@s/pkg")'; mkdir node_modules/.cache"""
    step = tasks({"go": [delegate("sub", write=True)], "sub": [call("shell", command=script)]})
    with ResponsesServer(iter(lambda: step, None)) as server:
        agent("exec", "--base-url", server.url, "-s", "workspace-write", "--worktree", "go", cwd=project)
    outputs = outputs_by_task(server)
    assert outputs["sub"] == ["Exit code: 0\nOutput:\ndep copy\nran\nran\ncopy\n"]
    assert outputs["go"] == ["done\nIts changes were applied: pkg/index.js, src/mine/__init__.py"]
