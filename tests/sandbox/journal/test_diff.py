import os
import random
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies import Permissions
from sandbox import History
from sandbox.journal.descriptors import Folders
from sandbox.journal.gitignore import Shown
from sandbox.journal.unified_diff import Side, render
from tests.support.histories import sh
from tests.support.recorded import Recorded, tree

LINES = st.lists(st.sampled_from([b"x\n", b"y\r\n", b"\n", b"z", b"\xff\n", b"-- a\n"]), max_size=25)
SIDES = st.none() | st.builds(
    Side, st.sampled_from([0o100644, 0o100755]), LINES.map(b"".join) | st.binary(max_size=80)
)


def apply(folder, patch, *options):
    subprocess.run(["git", "apply", "--allow-empty", *options], cwd=folder, input=patch, check=True)


def files(folder):
    return {path: (mode & 0o170100, data) for path, (mode, data) in tree(folder).items() if data is not None}


@settings(max_examples=40)
@given(st.sampled_from([b"a", b"-rf", b"s p\tc", b'q"\\\n', "é".encode()]), SIDES, SIDES)
def test_git_applies_the_patch_of_any_file(tmp_path_factory, name, old, new):
    path = (folder := tmp_path_factory.mktemp("apply")) / os.fsdecode(name)
    if old:
        path.write_bytes(old.data)
        path.chmod(old.mode)
    apply(folder, b"".join(render(name, old, new)))
    assert files(folder) == ({path.name: (new.mode & 0o170100, new.data)} if new else {})


def test_many_edits_to_a_long_file_each_get_a_hunk(workspace):
    old = [b"%d\n" % n if n % 3 else b"}\n" for n in range(30_000)]
    new = [b"changed\n" if n % 10 == 4 else line for n, line in enumerate(old)]
    (workspace / "f").write_bytes(b"".join(old))
    patch = b"".join(render(b"f", Side(0o100644, b"".join(old)), Side(0o100644, b"".join(new))))
    apply(workspace, patch)
    assert ((workspace / "f").read_bytes(), patch.count(b"\n@@ ")) == (b"".join(new), 3000)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a broker")
def test_git_applies_the_diff_of_random_turns(workspace, outside):
    for seed in range(int(os.environ.get("AGENT_TEST_SEEDS") or 20)):
        with History(Permissions.workspace_write(workspace), f"seed-{seed}") as history:
            shutil.copytree(workspace, copy := outside / str(seed), symlinks=True)
            command = Recorded(workspace, *history.for_broker((str(workspace),)))
            command.symlink = lambda *_: None  # git refuses to put a folder where a link was
            for number in range(2):
                history.begin_turn("a task")
                command.at_random(random.Random(2 * seed + number), 20)
                command.settle()
            sh(copy, "find . -mindepth 1 -type d -empty -delete")  # which no patch can name
            apply(copy, history.diff(whole=True))
            assert (seed, files(copy)) == (seed, files(workspace))
            command.close()


def test_a_diff_leaves_out_ignored_files_and_the_users_work(either, repository):
    either.user("seq 100 >n; echo '*.log' >.gitignore")
    either.turn("echo 1 >>a")
    either.user("echo mine >>b")
    either.turn("sed -i 's/^10$/ten/; /^90$/d' n; echo x >run.log; ln -s a link")
    either.turn("git status")
    patch = either.history.diff()
    assert b"@@ -7,7 +7,7 @@\n" in patch and b"@@ -87,7 +87,6 @@\n" in patch
    assert either.history.changed_paths() == ["link", "n"]
    assert either.history.changed_paths(whole=True) == ["a", "link", "n"]
    apply(repository, patch, "-R")


def test_a_path_is_ignored_exactly_if_git_ignores_it(repository):
    names = ["x", "y", "x.o", "#c", "!n", "s ", "*"]
    folders = ["", "d/", "d/e/", "d/e/d/", "e/"]
    for folder in folders:
        (repository / folder).mkdir(exist_ok=True)
        for name in names:
            (repository / folder / name).touch()
    words = ["x", "d", "e", "d", "*", "**", "*.o", "?", "[xd]", "[^x]", "[!a-e]", "#c", "y  "]
    words += [r"\#c", r"\!n", r"s\ ", r"\*"]

    def line():
        body = "/".join(chance.choices(words, k=chance.choice((1, 1, 2, 3))))
        return chance.choice(("", "", "/", "!", "!/")) + body + chance.choice(("", "", "/", "\r")) + "\n"

    paths = {folder + name for folder in folders for name in names}
    for seed in range(int(os.environ.get("AGENT_TEST_SEEDS") or 60)):
        chance = random.Random(seed)
        for folder in "", "d/":
            (repository / folder / ".gitignore").write_text("".join(line() for _ in range(4)))
        expected = paths.intersection(sh(repository, "git ls-files -zo --exclude-standard").split("\0"))
        with closing(Folders()) as opened:
            rules = Shown(str(repository), opened)
            assert (seed, {p for p in paths if not rules.hidden_by(f"{repository}/{p}")}) == (seed, expected)


def test_in_a_subfolder_the_repositorys_ignore_files_and_index_apply(begin, repository):
    sh(
        repository,
        "mkdir -p sub/{out,dist}; printf '/sub/out/\\ndist\\n' >.gitignore; touch sub/{out,dist}/x",
    )
    sh(repository, "git add -f sub/dist/x")
    (work := begin(repository / "sub")).turn("echo 1 | tee out/x dist/x")
    assert work.history.changed_paths() == ["dist/x"]
    apply(work.folder, work.history.diff(), "-R")


def test_a_folder_that_a_repository_above_it_ignores_is_shown(begin, repository):
    sh(repository, "echo '*' >.gitignore; mkdir -p project/src; touch project/src/x")
    assert begin(repository / "project", scan=True).turn("rm src/x").paths == ("src/x",)
