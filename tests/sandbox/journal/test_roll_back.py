import os
import random
import subprocess
import sys

import pytest

from policies import Permissions
from sandbox.ipc import interpreter
from sandbox.journal.journal import NO_RECORD, Journal
from tests.support.recorded import Recorded, tree

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a broker")


@pytest.fixture
def rig(tmp_path):
    (root := tmp_path / "work").mkdir()
    permissions = Permissions("workspace-write", str(root), "/nowhere", str(tmp_path / "ours"), (str(root),))
    journal = Journal(permissions)
    command = Recorded(root, *journal.for_broker(permissions))
    yield root, journal, command
    command.close()
    journal.close()
    assert not os.listdir(tmp_path / "ours")


def lay(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


def roll_back(journal, command, savepoint):
    command.settle()
    return journal.roll_back(command.tag, savepoint)


def test_any_run_of_changes_is_rolled_back(rig):
    root, journal, command = rig
    for seed in range(int(os.environ.get("SEEDS", 150))):
        chance = random.Random(seed)
        command.at_random(chance, 15)
        before, savepoint = tree(root), command.savepoint()
        command.at_random(chance, chance.choice((5, 20, 60)))
        assert (seed, roll_back(journal, command, savepoint), tree(root)) == (seed, [], before)


def test_what_the_user_changed_stays(rig):
    root, journal, command = rig
    lay(root, {"both": "old", "ours": "old"})
    savepoint = command.savepoint()
    command.write("both", "command")
    command.write("ours", "command")
    command.mkdir("made")
    command.settle()
    lay(root, {"both": "the user's", "made/theirs": "the user's"})
    assert roll_back(journal, command, savepoint) == [f"{root}/both", f"{root}/made"]
    assert {p: text for p, (_, text) in tree(root).items() if text} == {
        "both": b"the user's",
        "made/theirs": b"the user's",
        "ours": b"old",
    }


def test_only_the_latest_savepoint_is_kept(rig, tmp_path):
    root, journal, command = rig
    command.write("unrecorded", "1")
    assert journal.roll_back(command.tag) == [NO_RECORD]
    first = command.savepoint()
    assert command.savepoint() == first
    command.remove("unrecorded")
    command.savepoint()
    assert roll_back(journal, command, first) == [NO_RECORD]
    journal.end(command.tag)
    assert len(tree(tmp_path / "ours")) == 2
    assert not tree(root)


def test_a_killed_sandbox_is_swept_and_a_living_one_is_not(rig, tmp_path):
    root, journal, command = rig
    lay(tmp_path / "ours/savepoints", {"dead/1.1/log": ""})
    other = Journal(permissions := journal._permissions)
    Recorded(root, *other.for_broker(permissions)).close()
    other.close()
    assert not (tmp_path / "ours/savepoints/dead").exists()
    assert roll_back(journal, command, command.savepoint()) == []


def test_a_folder_that_became_a_symlink_is_not_followed(rig, tmp_path):
    root, journal, command = rig
    lay(root, {"d/f": "old"})
    (outside := tmp_path / "outside").mkdir()
    savepoint = command.savepoint()
    command.remove("d/f")
    (root / "d").rmdir()
    (root / "d").symlink_to(outside)
    assert roll_back(journal, command, savepoint) == [f"{root}/d/f"]
    assert not tree(outside)


@pytest.mark.parametrize("planted", [False, True])
@pytest.mark.parametrize(("folder", "name"), [(".git", "config"), (".vscode", "tasks.json")])
def test_a_folder_gets_its_protected_name_back_only_unaltered(rig, folder, name, planted):
    root, journal, command = rig
    lay(root, {f"{folder}/{name}": "the user's"})
    savepoint = command.savepoint()
    command.move(folder, "aside")
    if planted:
        lay(root, {f"aside/{name}": "another command's"})
    assert roll_back(journal, command, savepoint) == [f"{root}/{folder}"] * planted
    assert (root / folder).exists() != planted


@pytest.mark.parametrize("planted", [False, True])
def test_content_that_was_kept_from_elsewhere_is_checked(rig, planted):
    root, journal, command = rig
    lay(root, {".vscode/tasks.json": "the user's"})
    savepoint = command.savepoint()
    command.move(".vscode", "aside")
    with open(root / "aside/tasks.json", "a") as held:
        held.write("another command's" * planted)
        held.flush()
        command.remove_tree("aside")
        held.write("written too late")
    assert roll_back(journal, command, savepoint) == [f"{root}/.vscode/tasks.json"] * planted
    assert [path.read_text() for path in root.glob(".vscode/*")] == ["the user's"] * (not planted)


@pytest.mark.parametrize("planted", [False, True])
def test_no_repository_is_made_of_two_commands_parts(rig, planted):
    root, journal, command = rig
    lay(root, {"x/HEAD": "ref: refs/heads/main\n"})
    savepoint = command.savepoint()
    command.remove("x/HEAD")
    lay(root, {"x/config" if planted else "x/notes": "[core]\nfsmonitor = ./run\n"})
    assert roll_back(journal, command, savepoint) == [f"{root}/x/HEAD"] * planted


LARGE = "the user's" * 7000  # too large to be copied when it only moves


@pytest.mark.parametrize("planted", [False, True])
@pytest.mark.parametrize(
    ("name", "moved", "aside", "plant"),
    [
        # In a folder that the sandbox made, commands may write an editor's files.
        (".vscode/tasks.json", ".vscode", "made/.vscode", "echo evil >made/.vscode/tasks.json"),
        ("p/.envrc", "p", "made/p", "echo evil >made/p/.envrc"),
        # A link gives protected names to what it leads to.
        (".vscode", ".vscode", "aside", "ln -sf evil aside"),
        ("p/code", "p", "node_modules/p", "ln -s evil node_modules/p/.vscode"),
        # A repository need not be called `.git`.
        ("bare/hooks/update", "bare/hooks", "aside", "echo evil >aside/update"),
    ],
)
def test_what_another_command_wrote_is_not_moved_to_where_it_would_run(
    rig, name, moved, aside, plant, planted
):
    root, journal, command = rig
    lay(root, {name: LARGE, "bare/HEAD": "ref: refs/heads/main", "made/x": "", "node_modules/x": ""})
    savepoint = command.savepoint()
    command.move(moved, aside)
    command.settle()
    subprocess.run(["bash", "-ec", plant if planted else ":"], cwd=root, check=True)
    left = roll_back(journal, command, savepoint)
    assert (left, os.path.lexists(root / moved)) == ([f"{root}/{moved}"] * planted, not planted)


@pytest.mark.parametrize("content", ["the user's", LARGE], ids=["small", "large"])
@pytest.mark.parametrize(
    ("name", "aside"), [(".git/hooks/pre-commit", ".git/hooks/x.sample"), ("bare/config", "aside")]
)
def test_a_protected_file_comes_back_only_from_its_kept_copy(rig, name, aside, content):
    root, journal, command = rig
    lay(root, {name: content, "bare/HEAD": "ref: refs/heads/main"})
    savepoint = command.savepoint()
    command.move(name, aside)
    command.settle()
    with open(root / aside, "r+") as held:  # as another command may still have it open
        left = roll_back(journal, command, savepoint)
        held.write("evil")
    if content == LARGE:
        assert left == [f"{root}/{name}"] and not (root / name).exists()
    else:
        assert left == [] and (root / name).read_text() == content


def test_a_file_that_may_not_be_copied_back_is_not_moved_back_instead(rig):
    root, journal, command = rig
    lay(root, {".vscode/tasks.json": "the user's"})
    savepoint = command.savepoint()
    command.move(".vscode", "aside")
    command.move("aside/tasks.json", "x")
    command.settle()
    lay(root, {"x": "another command's"})
    assert (roll_back(journal, command, savepoint), os.listdir(root / ".vscode")) == (
        [f"{root}/.vscode/tasks.json"],
        [],
    )


@pytest.mark.parametrize("planted", [False, True])
def test_content_that_was_kept_from_another_protected_name_is_checked(rig, planted):
    root, journal, command = rig
    lay(root, {".vscode/tasks.json": "the user's", "made/x": ""})
    savepoint = command.savepoint()
    command.move(".vscode", "made/.vscode")
    lay(root, {"made/.vscode/tasks.json": "another command's"} if planted else {})
    command.remove_tree("made/.vscode")
    assert roll_back(journal, command, savepoint) == [f"{root}/.vscode/tasks.json"] * planted


def test_a_kept_file_cannot_be_reopened_to_write(rig):
    root, _, command = rig
    lay(root, {"f": "old"})
    command.savepoint()
    with open(root / "f") as held:
        command.remove("f")
        with pytest.raises(PermissionError):
            command.recorder.writing(command.tag, held.fileno(), f"{root}/f (deleted)")


def test_the_recorder_imports_nothing_heavy():
    code = (
        f"import sys; sys.modules['sandbox'] = p = type(sys)(''); p.__path__ = [{interpreter.PACKAGE!r}]\n"
        "import sandbox.journal.recorder; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-IS", "-c", code], text=True).split()
    assert "sandbox.journal.recorder" in loaded
    assert not {"json", "re", "typing", "hashlib", "collections", "policies"} & set(loaded)
