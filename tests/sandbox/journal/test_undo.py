"""Undo and redo of files, under a real broker and by the scan."""

import os
import random
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest

from policies import Grant, Permissions
from sandbox import Conflict, History, UndoError
from sandbox.journal import databases, prune
from sandbox.journal.scan import walk
from sandbox.journal.undo import BEING_WRITTEN
from sandbox.journal.user_edits import OVERWRITTEN
from tests.support.boxes import eventually
from tests.support.recorded import Recorded, tree


def stored(home):
    files = [path for path in (home / ".agent/journal").rglob("*") if path.is_file()]
    return sum(path.lstat().st_size for path in files)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a broker")
def test_random_turns_are_undone_and_redone_exactly(workspace):
    for seed in range(int(os.environ.get("AGENT_TEST_SEEDS") or 40)):
        chance = random.Random(seed)
        with History(Permissions.workspace_write(workspace), f"seed-{seed}") as history:
            command = Recorded(workspace, *history.for_broker((str(workspace),)))
            seen = [tree(workspace)]
            for _ in range(3):
                history.begin_turn("a task")
                command.write("turn", str(chance.random()))
                for command.tag in range(1, 4):
                    command.at_random(chance, chance.choice((3, 15)))
                    command.settle()
                seen.append(tree(workspace))
            for _ in range(2):
                for expected in reversed(seen[:-1]):
                    assert (seed, history.undo().skipped, tree(workspace)) == (seed, (), expected)
                assert history.undo().summary == "Nothing to undo."
                for expected in seen[1:]:
                    assert (seed, history.redo().skipped, tree(workspace)) == (seed, (), expected)
            command.close()


def test_odd_names_modes_and_links_come_back(either, workspace):
    either.user(r"mkdir -p d/e; for n in -rf 's p' $'q\"\n' $'\xff'; do echo $n >./d/$n; done 2>&1 || true")
    either.user("ln -s nowhere d/link; echo x >run; chmod 755 run; echo y >f; chmod 444 f; chmod 555 d/e")
    before = tree(workspace)
    either.turn(
        "chmod -R u+w .; rm -r d; chmod 600 run; rm f; mkdir f; echo z >f/g; chmod 555 f; ln -s run d"
    )
    after = tree(workspace)
    assert (either.undo().skipped, tree(workspace)) == ((), before)
    assert (either.undo(redo=True).skipped, tree(workspace)) == ((), after)


def test_a_folder_that_another_was_moved_in_place_of_comes_back(work, workspace):
    work.user("mkdir d e; echo old >d/f; echo new >e/f")
    before = tree(workspace)
    work.turn("rm -r d", "mv e d", "echo more >>d/f")
    work.undo()
    assert tree(workspace) == before


def test_what_was_moved_is_moved_back(begin, repository, outside):
    (outside / "report").write_text("the only copy")
    work = begin(add_dirs=[outside])
    work.user("echo data/ >.gitignore; mkdir data; head -c 100000 /dev/urandom >data/set")
    before = tree(repository), tree(outside)
    work.turn(f"mv data datasets; mv {outside}/report .")
    result = work.undo()
    assert (tree(repository), tree(outside)) == before
    assert "Moved: datasets to data" in result.summary


def test_the_scan_never_removes_what_came_from_where_it_does_not_look(begin, repository):
    work = begin(scan=True)
    work.user("echo data/ >.gitignore; mkdir data; echo only >data/set; touch -d yesterday data/set")
    work.turn("mv data datasets; touch new")
    result = work.undo()
    assert (result.removed, (repository / "datasets/set").read_text()) == (("new",), "only\n")
    assert "may be the only copy): datasets/set" in result.summary


def test_ignored_folders_large_files_and_granted_paths_come_back(work, repository, outside, home):
    work.user(
        f"echo data/ >.gitignore; mkdir data; echo x >data/x; truncate -s 70M large; echo 1 >{outside}/f"
    )
    work.history.begin_turn("a task")
    work.run("rm -r data large")
    work.box.run(f"echo 2 >{outside}/f", grants=[Grant("write", f"{outside}/f")], check=True)
    assert work.undo().restored == (f"{outside}/f", "data", "large")
    assert work.user(f"cat data/x {outside}/f; wc -c <large").split() == ["x", "1", str(70 << 20)]


def test_a_turn_in_an_ignored_folder_is_the_one_that_is_undone(work, repository):
    work.user("echo out/ >.gitignore; mkdir out; echo old >out/f")
    work.turn("echo first >>a")
    assert work.turn("echo new >out/f").unseen == ("out/f",)
    work.turn("git status; touch b; mkdir __pycache__; touch __pycache__/x.pyc")
    result = work.undo()
    assert (result.restored, result.passed, work.user("cat out/f a")) == (("out/f",), 1, "old\none\nfirst\n")


def test_a_folder_that_can_be_made_again_is_named_and_not_kept(begin, repository, home):
    (repository / ".venv/bin").mkdir(parents=True)
    (repository / ".venv/pyvenv.cfg").touch()
    (repository / ".venv/bin/python").touch()
    (repository / ".venv/bin/big").write_bytes(os.urandom(500_000))
    work = begin()
    changed = work.turn(
        "rm .venv/bin/big", "echo evil >.venv/bin/pytest; mkdir -p node_modules/p; touch node_modules/p/x"
    )
    assert ".venv/bin/pytest" in changed.unseen
    assert changed.commands[0] == ("bash -ec rm .venv/bin/big", (".venv/bin/big",))
    assert stored(home) < 20_000
    result = work.undo()
    assert (result.removed, [path for path, _ in result.skipped]) == (("node_modules",), [".venv"])


def test_a_command_cannot_make_a_folder_count_as_rebuilt(work, workspace):
    work.user("mkdir data node_modules; echo only | tee data/x y")
    before = tree(workspace)
    work.turn("touch data/CACHEDIR.TAG")
    work.turn("rm -r data; mv y node_modules; rm node_modules/y")
    work.undo()
    work.undo()
    assert tree(workspace) == before


def test_the_users_files_are_kept_whatever_mark_or_name_their_folder_has(begin, either, workspace):
    either.user("mkdir -p data app/bin t/node_modules; touch data/CACHEDIR.TAG app/{pyvenv.cfg,bin/python}")
    either.user("echo mine | tee data/set app/main.py t/node_modules/fixture.js")
    before = tree(workspace)
    (later := begin(scan=not either.box.records_changes)).turn("rm -r data app t")
    assert (later.undo().skipped, tree(workspace)) == ((), before)


def test_an_edit_is_asked_about_though_the_command_never_pauses(work):
    work.user("touch f")
    work.history.begin_turn("a build")
    process = work.box.spawn("echo agent >>f; until [ -e stop ]; do : >busy; done")
    stamped = b"\0A\0%d\0%b/f\0" % (process.tag, bytes(work.folder))
    eventually(lambda: stamped in work.history.store.log(1))
    work.user("echo mine >>f; touch stop")
    process.collect(30)
    assert work.history.undo(dry_run=True).conflicts == (("f", "changed again since"),)


@pytest.mark.parametrize(
    "then",
    ["sleep 600 &", "sleep 600 <f &", "read _", "git config core.bare; read _", "read _ 3<f"],
)
def test_what_a_program_of_the_users_writes_to_its_open_file_is_asked_about(work, then):
    work.user("touch f")
    work.history.begin_turn("a task")
    with open(work.folder / "f", "a", buffering=1) as users:
        process = work.box.spawn(f"echo agent >>f; {then}", stdin=subprocess.PIPE)
        if then.endswith("&"):
            process.collect(30)
        stamped = b"\0A\0%d\0%b/f\0" % (process.tag, bytes(work.folder))
        eventually(lambda: stamped in work.history.store.log(1))
        users.write("mine\n")
    process.close_stdin()
    process.collect(30)
    assert work.history.undo(dry_run=True).conflicts == (("f", "changed again since"),)


@pytest.mark.parametrize("attempt", range(5))
def test_a_file_that_is_open_when_the_sandbox_closes_is_undone_unasked(work, attempt):
    work.turn("exec >log; sleep 600 2>&1 &")
    work.box.close()
    assert work.undo().removed == ("log",)


def test_what_a_command_writes_through_a_mapping_is_its_own(work):
    work.user("echo old >f")
    work.history.begin_turn("a task")
    script = """
import mmap, os
with open("f", "r+b") as file:
    mapped = mmap.mmap(file.fileno(), 0)
os.closerange(3, 100)
open("closed", "w").close()
input()
mapped[:3] = b"new"
"""
    process = work.box.spawn([sys.executable, "-c", script], stdin=subprocess.PIPE)
    eventually(
        lambda: b"\0A\0%d\0%b/closed\0" % (process.tag, bytes(work.folder)) in work.history.store.log(1)
    )
    process.write(b"\n")
    assert (process.collect(30).returncode, (work.folder / "f").read_text()) == (0, "new\n")
    work.undo()
    assert (work.folder / "f").read_text() == "old\n"


@pytest.mark.parametrize("saved", [True, False])
def test_a_save_by_rename_over_a_file_that_a_command_made_and_holds_is_asked_about(work, saved):
    work.history.begin_turn("a task")
    process = work.box.spawn("{ echo agent; read _; } >f", stdin=subprocess.PIPE)
    eventually(lambda: (work.folder / "f").exists() and (work.folder / "f").read_text())
    work.user("sed -i s/agent/mine/ f" if saved else "cat f")
    process.close_stdin()
    process.collect(30)
    assert work.history.undo(dry_run=True).conflicts == ((("f", "changed again since"),) if saved else ())


@pytest.mark.parametrize("mode", ["a", "r"])
def test_a_file_that_a_program_has_open_to_write_is_asked_about(work, mode):
    work.user("echo old >changed")
    work.turn("echo agent | tee -a changed >made")
    with open(work.folder / "changed", mode), open(work.folder / "made", mode):
        conflicts = dict(work.history.undo(dry_run=True).conflicts)
    assert conflicts == dict.fromkeys(("changed", "made") if mode == "a" else (), BEING_WRITTEN)


def test_a_file_that_only_the_sandboxs_own_server_held_is_not_asked_about(work):
    work.turn("exec >>log 2>&1; sleep 600 &", "echo more >>log")
    work.box.close()
    assert work.undo().removed == ("log",)


def test_a_save_by_rename_over_a_file_that_a_command_holds_is_asked_about(workspace):
    (workspace / "f").write_text("old")
    with History(Permissions.workspace_write(workspace)) as history:
        command = Recorded(workspace, *history.for_broker((str(workspace),)))
        history.begin_turn("a task")
        command.write("f", "agent")
        (workspace / "saved").write_text("mine")
        (workspace / "saved").rename(workspace / "f")
        command.recorder.catch_up()
        command.write("f", "more", "a")
        command.close()
        assert history.undo(dry_run=True).conflicts == (("f", OVERWRITTEN),)


def test_what_may_be_the_only_copy_is_not_removed_unasked(begin, workspace):
    (workspace / "f").write_bytes(content := os.urandom(50_000))
    (work := begin(limit=10_000)).turn("cp f copy; : >f")
    with pytest.raises(Conflict, match="only copy of what was not kept: copy"):
        work.undo()
    assert (work.undo(False).kept, (workspace / "copy").read_bytes()) == (("copy",), content)


def test_what_the_user_writes_during_the_turn_stays(work, workspace):
    work.turn("mkdir d; touch d/ours a", "user: touch d/mine b; truncate -s 5G added", "touch c")
    assert work.undo().removed == ("a", "c", "d/ours")
    assert work.user("find . -type f | sort").split() == ["./added", "./b", "./d/mine"]


def test_an_edit_between_two_commands_or_during_one_is_asked_about(work, workspace):
    work.user("touch between during")
    work.turn("echo 1 >>between", "user: echo mine >>between", "echo 2 >>between")
    process = work.box.spawn("echo 1 >>during; read _", stdin=subprocess.PIPE)
    eventually(lambda: b"\0A\0%d\0" % process.tag in work.history.store.log(1))
    work.user("echo mine >>during")
    process.write(b"\n")
    process.collect(30)
    with pytest.raises(Conflict) as raised:
        work.undo()
    assert raised.value.paths == ["between", "during"]


def test_a_file_that_both_changed_is_asked_about_and_redo_brings_it_back(either, repository):
    either.turn("echo agent | tee -a a b")
    either.user("echo mine >>a")
    both = tree(repository)
    preview = either.history.undo(dry_run=True)
    assert (preview.restored, preview.conflicts) == (("a", "b"), (("a", "changed again since"),))
    with pytest.raises(Conflict):
        either.undo()
    assert tree(repository) == both
    assert (either.undo(True).restored, either.user("cat a")) == (("a", "b"), "one\n")
    either.undo(redo=True)
    assert tree(repository) == both


def test_an_edit_made_while_the_question_is_open_is_asked_about_too(work, repository):
    work.turn("echo agent | tee -a a b")
    work.user("echo mine >>a")
    assert work.history.undo(lambda _: bool(work.user("echo mine >>b"))).kept == ("a", "b")


def test_redo_takes_the_last_undo_and_not_an_abandoned_one(work):
    work.turn("touch abandoned")
    work.undo()
    work.turn("touch wanted")
    work.undo()
    assert work.undo(redo=True).restored == ("wanted",)


def test_what_an_undo_overwrote_can_be_redone_after_a_later_turn(work):
    work.turn("echo agent >f")
    work.user("echo mine >>f")
    work.undo(True)
    work.turn("touch later")
    assert (work.undo(redo=True).restored, work.user("cat f later")) == (("f",), "agent\nmine\n")
    assert (work.undo(True).removed, work.undo().removed) == (("f",), ("later",))


def test_a_file_that_is_open_while_a_folder_moves_stays_the_commands(work, workspace):
    work.turn("mkdir d; exec 3>d/inside 4>beside; mv d e; echo 1 >&3; echo 2 >&4")
    assert (work.undo().removed, os.listdir(workspace)) == (("beside", "e"), [])


def test_a_command_that_was_left_running_is_undone_with_the_last_turn(work, workspace):
    work.turn("touch first")
    work.history.begin_turn("a server")
    server = work.box.spawn("while read name; do touch $name; echo; done", stdin=subprocess.PIPE)
    for name in "second", "after-the-undo":
        work.history.end_turn()
        server.write(f"{name}\n".encode())
        eventually(lambda: server.collect(0.05).stdout)
        eventually(lambda: not work.history.undo(dry_run=True).conflicts)
        work.undo()
    assert not os.listdir(workspace)


def test_the_scan_always_asks(begin, workspace):
    (work := begin(scan=True)).turn("touch a")
    with pytest.raises(Conflict, match="perhaps your own: a"):
        work.history.undo()
    assert work.history.undo(confirm=lambda preview: False).dry_run
    assert work.undo().removed == ("a",)


def test_an_edit_that_keeps_size_and_time_is_seen(either):
    either.user("echo aaa >f; touch -d 2020-01-01 f; sleep 0.03")
    assert either.turn("echo bbb >f; touch -d 2020-01-01 f").paths == ("f",)
    assert (either.undo().restored, either.user("cat f")) == (("f",), "aaa\n")


def test_undo_never_writes_through_a_link(either, workspace, outside):
    either.user(f"mkdir d e; echo old | tee d/f e/f soft; echo safe >{outside}/f")
    safe = tree(outside)
    either.turn(f"rm -r d e/f; ln -s {outside} d; ln -sf {outside}/f soft")
    either.user(f"rmdir e; ln -s {outside} e")
    assert [path for path, _ in either.undo(True).skipped] == ["e/f"]
    assert (tree(outside), either.user("cat d/f soft")) == (safe, "old\nold\n")


def test_the_store_is_private_and_the_scan_copies_no_secret(begin, repository, outside, home):
    work = begin(scan=True)
    work.user(f"echo SECRET >{outside}/key; ln -s {outside}/key .; echo SECRET >.env; echo SHOWN >.env.test")
    work.user("git add .env.test")
    work.turn("true")
    (path,) = (home / ".agent/journal").glob("*/snapshots.sqlite")
    assert b"SHOWN" in path.read_bytes() and b"SECRET" not in path.read_bytes()
    assert {stat.S_IMODE(p.stat().st_mode) for p in (path, *path.parents[:2])} == {0o600, 0o700}


def test_the_scan_names_what_it_left_out_and_a_changed_gitignore_loses_nothing(
    begin, repository, monkeypatch
):
    monkeypatch.setattr(walk, "MAX_FILE", 1000)
    work = begin(scan=True)
    work.user("mkdir build src out; touch build/x src/y out/z; printf 'build/\\nout/\\n[\\n' >.gitignore")
    work.turn("echo src/ >.gitignore; echo changed >src/y; rm -r out; truncate -s 2000 large")
    result = work.undo()
    assert (result.restored, dict(result.skipped).keys()) == ((".gitignore", "src/y"), {"large", "out"})
    assert (repository / "build/x").exists() and (repository / "large").exists()


def test_a_scan_that_fails_is_told_and_undo_does_not_pass_over_its_turn(begin, workspace, monkeypatch):
    (work := begin(scan=True)).turn("touch a b")
    monkeypatch.setattr(walk, "MAX_ENTRIES", 1)
    work.turn("touch c")
    assert "cannot be undone" in work.told[0]
    assert work.undo().skipped == ((".", "the scan failed"),)
    assert work.undo().removed == ("a", "b")


READ = 'import sqlite3; db = sqlite3.connect("dev.db"); db.execute("select * from t")'
MIGRATE = f"""{sys.executable} -IS -c '
import os, sqlite3
db = sqlite3.connect("dev.db", isolation_level=None)
db.executescript("create table new (x); insert into t select randomblob(9000)")
os._exit(0)'"""


def rows(path):
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
        return list(db.iterdump())


@pytest.fixture
def database(workspace):
    with closing(sqlite3.connect(workspace / "dev.db", isolation_level=None)) as db:
        db.executescript("pragma journal_mode = wal; create table t (x); insert into t values (1)")
    return workspace / "dev.db"


def test_a_database_that_only_the_users_program_writes_is_left_alone(work, database):
    with closing(sqlite3.connect(database, isolation_level=None)) as db:
        work.history.begin_turn("a task")
        db.execute("insert into t values (2)")
        work.run(f"touch a; {sys.executable} -ISc '{READ}'")
        db.execute("insert into t values (3)")
        assert work.undo().summary.split("\n")[1:] == ["Removed: a"]
        assert db.execute("select count(*) from t").fetchone() == (3,)


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_a_commit_of_the_users_while_a_command_reads_is_asked_about(work, database, journal):
    with closing(sqlite3.connect(database, isolation_level=None)) as db:
        db.executescript(f"pragma journal_mode={journal}; insert into t values (2)")
        work.history.begin_turn("a task")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = work.box.spawn([sys.executable, "-ISc", f"{READ}; open('a', 'w'); input()"], **pipes)
        eventually((work.folder / "a").exists)
        db.execute("insert into t values (3)")
    process.write(b"\n")
    assert process.collect(30).returncode == 0
    with pytest.raises(Conflict, match=r": dev\.db\."):
        work.undo()
    work.undo(False)
    with closing(sqlite3.connect(database)) as db:
        assert db.execute("select count(*) from t").fetchone() == (3,)


def test_a_database_is_redone_whole_though_it_was_read_since_the_undo(work, database):
    work.user(MIGRATE.replace("new", "mine"))  # which stays in the `-wal` file
    work.turn(MIGRATE)
    work.undo()
    tables = "select name from sqlite_master where type = 'table' order by 1"
    with closing(sqlite3.connect(database)) as db:
        assert db.execute(tables).fetchall() == [("mine",), ("t",)]
    assert work.undo(True, redo=True).skipped == ()
    with closing(sqlite3.connect(database)) as db:
        assert db.execute(tables).fetchall() == [("mine",), ("new",), ("t",)]


@pytest.mark.parametrize("since", ["nothing", "written", "open"])
def test_a_migrated_database_comes_back_whole_or_is_not_touched(either, database, since):
    before = rows(database)
    either.turn(MIGRATE)
    holder = f"{READ}; print(flush=True); input()"
    if since == "written":
        either.user(MIGRATE.replace("new", "mine").replace("os._exit(0)", "db.close()"))
        either.user(MIGRATE.replace("new", "more"))
    if since == "open":
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-ISc", holder], cwd=database.parent, **pipes) as program:
            program.stdout.readline()
            conflicts = either.history.undo(dry_run=True).conflicts
            program.kill()
        assert conflicts == (("dev.db", databases.IN_USE),)
    if since == "written":
        with pytest.raises(Conflict, match=r": dev\.db\."):
            either.undo()
    either.undo(True if since == "written" else None)
    assert rows(database) == before


def test_the_store_stays_within_its_limit_and_the_latest_turns_remain(begin, workspace, home):
    (workspace / "f").write_bytes(os.urandom(1_200_000))
    work = begin(limit=5_000_000)
    for number in range(8):
        work.turn(*(f"echo {number} >>f",) * 4)
        assert stored(home) < 5_000_000
    assert (work.undo().restored, work.undo().restored, work.told) == (("f",), ("f",), [])
    assert (workspace / "f").read_bytes().endswith(b"5\n" * 4)


def test_a_turn_that_removed_more_than_the_limit_outlasts_later_ones(begin, workspace):
    (workspace / "f").write_bytes(os.urandom(300_000))
    work = begin(limit=200_000)
    for script in "touch before", "rm f", "touch after", "true":
        work.turn(script)
    assert [work.undo().summary.split("\n")[1] for _ in range(3)] == [
        "Removed: after",
        "Restored: f",
        "Removed: before",
    ]


def test_old_turns_are_pruned(work, monkeypatch):
    work.turn("touch a")
    work.turn("touch b")
    monkeypatch.setattr(prune, "KEEP_DAYS", -1)
    prune.prune(work.history.store.root, 1 << 30)
    assert work.history.store.numbers() == [2]  # which is still in use


def test_what_cannot_be_kept_is_told_before_it_changes_and_can_be_refused(begin, workspace):
    (workspace / "f").write_bytes(content := os.urandom(50_000))
    work = begin(limit=10_000)
    work.history._on_unkept = lambda text: work.told.append((text, (workspace / "f").read_bytes()))
    assert work.box.run("echo x >f").returncode
    work.history._on_unkept = lambda text: True
    work.turn("echo x >f")
    assert work.told == [("The old content of f cannot be kept for undo: it exceeds undo_max_size.", content)]
    assert work.undo().skipped == (("f", "its old content was not kept"),)


def test_one_command_is_rolled_back_and_the_turn_still_undone(work, repository):
    before = tree(repository)
    work.turn("echo 1 >>a")
    work.history.begin_turn("a task")
    work.run("echo 2 >>a")
    middle = tree(repository)
    process = work.box.spawn("echo 3 >>a; mv b c; mkdir d")
    process.collect(30)
    assert (work.box.roll_back(process), tree(repository)) == ([], middle)
    assert (work.undo().restored, work.undo().restored, tree(repository)) == (("a",), ("a",), before)


def test_a_newer_store_is_refused_with_the_fix(work):
    work.turn("touch a")
    notes = f"{work.history.store.segment(1)}/notes"
    with open(notes, "r+b") as file:
        data = file.read().replace(b"head\x000\x002", b"head\x000\x009")
        file.seek(0)
        file.write(data)
    with pytest.raises(UndoError, match="Upgrade agent"):
        work.undo()


def test_the_undo_that_fills_the_store_can_be_redone(begin, workspace):
    (workspace / "f").write_bytes(os.urandom(300_000))
    work = begin(limit=1_100_000)
    work.turn("echo 1 >>f")
    work.turn("echo 2 >>f")
    work.undo()
    work.user("echo mine >>f")
    work.undo(True)
    work.undo(True, redo=True)
    assert (workspace / "f").read_bytes().endswith(b"1\nmine\n")
