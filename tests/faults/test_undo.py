"""After undo, the workspace is as if only the user had acted, or undo has asked. Also after faults."""

import os
import random
import signal
import subprocess
import sys

import psutil
import pytest

from policies import Permissions
from sandbox import Conflict, History
from tests.faults.test_machine import with_own_mounts
from tests.support import twin
from tests.support.boxes import eventually, running
from tests.support.driver import AGENT, ROOT
from tests.support.histories import begin  # noqa: F401

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a broker")

# What these do does not depend on what commands have done, so the twin that lacks those can be compared.
USERS = [
    "echo {n} > mine-{n}",
    "mkdir -p src; echo {n} >> {file}",
    "mkdir -p src; echo {n} > {file}.mine; mv {file}.mine {file}",
    "echo {n} > mine-{n}; git add mine-{n}",
    "git tag mine-{n} origin/side",
    "git branch mine-{n} $(git -c user.name=me commit-tree -m {n} -p origin/side origin/bare^{{tree}})",
    "git config core.pager 'less -{n}'",
    "git status",
    "git gc -q",
    "git gc -q --prune=now",
]
FSCK = "for tree in . library; do git -C $tree fsck --no-dangling; done"


@pytest.fixture
def world(tmp_path):
    return twin.World(tmp_path / "world")


def assert_sound(world, story):
    code, output, errors = twin.shell(FSCK, world.workspace)
    assert (code, output) == (0, ""), f"{story}\n{errors}"


@pytest.mark.parametrize("seed", twin.SEEDS)
def test_undo_leaves_what_the_user_alone_would_have(seed, world, begin):  # noqa: F811
    chance, steps = random.Random(seed), twin.steps(seed, count=10, users=USERS)
    work = begin(world.workspace, allow_read=[world.root])
    for step in steps[: (start := chance.randrange(5))]:
        world.play(step, work.box)
    work.history.end_turn()
    subprocess.run(["cp", "-a", world.root, base := world.root.with_name("base")], check=True)
    played = steps[start : start + chance.randint(1, 5)]
    for number, step in enumerate(played):
        if not number or chance.random() < 0.5:
            work.history.begin_turn("undone")
        world.play(step, work.box)
    story, asked = "\n".join(map(str, played)), []
    while work.history.undo(dry_run=True).title == "undone":
        result = work.history.undo(lambda conflicts: asked.append(conflicts) or chance.random() < 0.5)
        asked.extend(result.skipped)
        assert_sound(world, story := f"{story}\n{result.summary}")
    got = world.state()
    work.close()
    subprocess.run(["sh", "-c", 'rm -rf "$0"; mv "$1" "$0"', world.root, base], check=True)
    for step in played:
        world.play(twin.Step("", step.user, ""))
    assert any(step.user for step in played) or not asked, story
    expected = world.state()
    assert asked or got == expected, f"{story}\n{set(got['git']) ^ set(expected['git'])}"


def script(seed):
    steps = twin.steps(seed, count=8, users=["true"])
    return twin.PRELUDE + "\n".join(f"({step.before or ':'}); ({step.after or ':'})" for step in steps)


def assert_undone(world, before):
    result = undo(world)
    now = world.state()
    differing = {key for key in before.keys() | now.keys() if before.get(key) != now.get(key)}
    assert (result.skipped, differing, set(now["git"]) ^ set(before["git"])) == ((), set(), set()), (
        result.summary
    )
    assert_sound(world, result.summary)


def undo(world):
    with History(Permissions.workspace_write(world.workspace), "sandbox") as history:
        try:
            return history.undo()
        except Conflict:
            return history.undo(lambda conflicts: True)


@pytest.mark.parametrize("victim", ["agent", "broker"])
@pytest.mark.parametrize("seed", twin.SEEDS)
def test_undo_is_exact_after_a_kill(seed, victim, world, home):
    before, enough = world.state(), random.Random(seed).randrange(200, 40_000)
    command = [*AGENT, "sandbox", "--allow-read", world.root, "--", f"{script(seed)}\ntouch done; read _"]
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(command, cwd=world.workspace, stdin=subprocess.PIPE, **quiet) as process:
        logs = ".agent/journal/*/*/*/log"
        eventually(
            lambda: (world.workspace / "done").exists() or sum(map(os.path.getsize, home.glob(logs))) > enough
        )
        family = psutil.Process(process.pid).children(recursive=True)
        launcher = next(member for member in family if member.name() == "bash").parent()
        os.kill(process.pid if victim == "agent" else launcher.ppid(), signal.SIGKILL)
    eventually(lambda: not running(member.pid for member in family))
    assert_undone(world, before)


KILLED_UNDO = """
import itertools, os, sys
sys.path.insert(0, sys.argv[1])
from policies import Permissions
from sandbox import History
from sandbox.journal.segment import Segment
append, calls = Segment.append, itertools.count(int(sys.argv[2]), -1)
def dying(segment, records):
    next(calls) or os._exit(9)
    append(segment, records)
    next(calls) or os._exit(9)
Segment.append = dying
History(Permissions.workspace_write("."), "sandbox").undo(lambda conflicts: True)
"""


@pytest.mark.parametrize("seed", twin.SEEDS)
def test_an_undo_that_is_killed_goes_on_when_it_is_run_again(seed, world):
    before, chance = world.state(), random.Random(seed)
    swap = "\nmv src x; mv .vscode src; mv x .vscode; rm -r library"
    command = [*AGENT, "sandbox", "--allow-read", world.root, "--", script(seed) + swap]
    subprocess.run(command, cwd=world.workspace, stdin=subprocess.DEVNULL, capture_output=True)
    for _ in range(2):
        command = [sys.executable, "-I", "-c", KILLED_UNDO, ROOT, str(chance.randrange(60))]
        assert subprocess.run(command, cwd=world.workspace).returncode in (0, 9)
    assert_undone(world, before)


@pytest.mark.parametrize("seed", twin.SEEDS)
def test_on_a_full_disk_undo_is_exact_or_says_what_was_not_kept(seed, world, tmp_path):
    before = world.state()
    size = random.Random(seed).randrange(20, 300)
    (tmp_path / "script").write_text(script(seed))
    result = with_own_mounts(
        f"""mkdir $AGENT_HOME; mount -t tmpfs -o size={size}k,mode=700 small $AGENT_HOME
        agent sandbox --allow-read {world.root} -- "$(cat {tmp_path}/script)" >&2
        agent undo --overwrite || {{ mount -o remount,size=50m $AGENT_HOME; agent undo --overwrite; }}""",
        world.workspace,
    )
    assert "Undid" in result.stdout or "Nothing to undo" in result.stdout, result.stderr
    told = "cannot be kept for undo" in result.stderr and "Not undone" in result.stdout
    assert told or world.state() == before, result.stdout + result.stderr
