"""The user, and a second agent, work in the workspace while sandboxed processes live."""

import os
import subprocess
import sys

import pytest

from policies.permissions import Grant
from sandbox.workspace.monitor import Monitor
from tests.support.boxes import sh as inside
from tests.support.boxes import start as open_box  # noqa: F401
from tests.support.needs import missing

SETTINGS = ".vscode/settings.json"


@pytest.fixture
def project(repository, sh, monkeypatch):
    create = Monitor.__init__
    monkeypatch.setattr(Monitor, "__init__", lambda self: (create(self), self.start_inotify())[0])
    sh(f"mkdir .vscode; echo old > {SETTINGS}")
    return repository


@pytest.fixture
def serving(project, request):
    def serving(**options):
        box = request.getfixturevalue("open_box")(**options)
        box.spawn(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        return box

    return serving


def save(path, text):
    path.with_suffix(".tmp").write_text(text)
    os.rename(path.with_suffix(".tmp"), path)


def quarantined(*boxes):
    found = [denial for box in boxes for denial in (*inside(box, "true").denials, *box.reported)]
    return [denial.target for denial in found]


@pytest.mark.parametrize("agents", [1, 2])
def test_the_users_edits_in_place_stay_beside_a_server(agents, project, serving, sh):
    boxes = [serving() for _ in range(agents)]
    sh(f"echo mine > {SETTINGS}; echo mine > .git/hooks/pre-push; git config user.name Mine")
    assert quarantined(*boxes) == []
    assert all(inside(box, f"echo x >> {SETTINGS} || echo x >> .git/config").returncode for box in boxes)
    assert sh(f"cat {SETTINGS} .git/hooks/pre-push; git config user.name") == "mine\nmine\nMine\n"


AROUND_A_SAVE = {
    "a write while the user holds the draft": "exec 3> $F.tmp; echo planted >> $F.tmp; mv $F.tmp $F",
    "a write after it": "echo mine > $F.tmp; mv $F.tmp $F; echo planted >> $F",
    "a second rename": "echo mine > $F.tmp; mv $F.tmp $F; echo planted > $F.tmp; mv $F.tmp $F",
    "a write to the draft": "echo mine > $F.tmp; touch $F.x; echo planted >> $F.tmp; mv $F.tmp $F",
    "a swapped draft": "echo mine > $F.tmp; echo planted > x; mv x $F.tmp; mv $F.tmp $F",
    "a link to the draft": "echo mine > $F.tmp; ln $F.tmp x; mv $F.tmp $F; echo planted >> x",
    "a name that the user left free": "rm $F; echo planted > $F.tmp; mv $F.tmp $F",
}


@pytest.mark.parametrize("trick", AROUND_A_SAVE)
def test_a_commands_write_around_the_users_save_is_caught(trick, project, start, sh):
    session = start()
    session.begin()
    with session.watch._lock:  # all of it happens before the watch looks
        sh(f"F={SETTINGS}; {AROUND_A_SAVE[trick]}")
    assert session.watch.end() + session.reported
    assert (project / SETTINGS).read_text() == "old\n"


def test_a_file_that_a_command_holds_open_is_never_taken_for_the_users(project, start):
    session = start()
    session.begin()
    with session.watch._lock:
        save(project / SETTINGS, "mine")
        held = open(project / SETTINGS, "a")  # noqa: SIM115
        print("planted", file=held, flush=True)
    with held:
        assert session.watch.end() + session.reported
    assert "planted" not in (project / SETTINGS).read_text()


def test_an_env_file_that_the_user_makes_beside_a_young_command_is_hidden(project, start):
    session = start()
    session.begin("npm test")
    (project / ".env").write_text("KEY=1")
    session.watch.end()
    session.command("echo A=1 > .env.local")
    assert session.hides(".env") and not session.hides(".env.local")
    session.watch.close()
    assert start().hides(".env") and not start().hides(".env.local")


def test_a_copy_of_the_template_is_usable_until_it_is_filled_in(project, start, sh):
    sh("echo KEY= > .env.example; echo 'cp .env.example .env' > setup")
    session = start()
    session.command("sh setup")
    session.begin("npm test")
    assert not session.hides(".env")
    sh("echo KEY=1 > .env")
    session.begin()
    assert session.hides(".env")


@pytest.mark.parametrize("stager", [0, 1])
def test_a_running_command_cannot_reveal_a_future_env_file_by_staging_its_name(stager, project, start, sh):
    sessions = start(), start()
    sessions[stager].begin()
    sh('git update-index --add --cacheinfo 100644 "$(git rev-parse HEAD:file)" .env; echo KEY=1 > .env')
    sessions[0].begin()
    assert sessions[0].hides(".env")


def test_one_agent_leaves_alone_what_the_user_granted_to_another(project, serving, open_box):  # noqa: F811
    other, box = serving(), open_box()
    grants = [Grant("write", str(project / SETTINGS))]
    assert inside(box, f"rm {SETTINGS}; echo granted > {SETTINGS}", grants=grants).returncode == 0
    assert quarantined(box, other) == []
    assert (project / SETTINGS).read_text() == "granted\n"
    inside(box, "echo planted > .mcp.json")
    assert not (project / ".mcp.json").exists()


def test_an_idle_agent_never_takes_anothers_plant_for_the_users(project, start, sh):
    idle, busy = start(), start()
    busy.begin()
    with busy.watch._lock:
        sh("echo planted > .mcp.json")
        for session in (idle, start()):
            assert str(project / ".mcp.json") not in session.watch.expand(session.base).protected
    assert busy.watch.end() + busy.reported
    sh("echo mine > .mcp.json")
    idle.begin()
    assert idle.protects(".mcp.json") and idle.reported == []


@pytest.mark.parametrize(
    ("hook", "name"),
    [("# File generated by pre-commit", ".pre-commit-config.yaml"), ("call_lefthook run", "lefthook.yml")],
)
def test_a_hook_managers_config_is_protected_once_its_hook_is_installed(hook, name, open_box, project, sh):  # noqa: F811
    box = open_box()
    assert inside(box, f"echo one > {name}").returncode == 0
    sh(f"echo '{hook}' > .git/hooks/pre-commit")
    assert inside(box, f"echo two > {name}").denials
    assert inside(box, "git add -A; git worktree add -q copy $(git stash create)").denials == ()
    assert (project / name).read_text() == (project / "copy" / name).read_text() == "one\n"


@pytest.mark.parametrize("limit", ["watches=3", "instances=0"])
def test_the_watch_works_when_inotify_runs_out(limit, project, sh):
    sh("mkdir -p a/b/c/d/e")
    name, _, value = limit.partition("=")
    # The limit is that of a user namespace of the test's own.
    lower = [
        "unshare",
        "-Ur",
        "sh",
        "-c",
        f'echo {value} > /proc/sys/user/max_inotify_{name} && exec "$@"',
        "-",
    ]
    if subprocess.run([*lower, "true"]).returncode:
        missing("a user namespace with limits of its own")
    source = """if True:
        from policies import Permissions
        from sandbox import Sandbox
        with Sandbox(Permissions.workspace_write("."), on_denial=print) as box:
            plant = "sleep 0.2; echo x > .mcp.json; while test -e .mcp.json; do sleep 0.02; done"
            box.run(plant, cwd="a/b/c/d/e", timeout=30)
            open("a/b/c/.env", "w").write("KEY=1")
            print(box.run("cat a/b/c/.env file").stdout)
    """
    done = subprocess.run([*lower, sys.executable, "-c", source], cwd=project, capture_output=True, text=True)
    assert done.stdout.endswith("b'one\\n'\n"), done.stderr
    assert not (project / "a/b/c/d/e/.mcp.json").exists()
