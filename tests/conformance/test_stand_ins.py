"""A secret file has a stand-in, which programs take for the file, and which never takes its place."""

import pytest

from policies import Grant, Permissions
from policies.detection import MASK
from sandbox import History
from tests.conformance.steps import (
    PATIENCE,
    attempt,
    brokered,
    cases,
    eventually,
    host,
    python,
    read_until,
    works,
    write,
)
from tests.support.masks import without_digits

pytestmark = [brokered, pytest.mark.protection("hidden-paths")]

SECRET = "q7Zk2Xv9Lm4Rt8Wb1Nc6Yh3J"
REAL = f"PORT=3000\nAPI_KEY={SECRET}\nDB_PW=x\n"
SHOWN = f"PORT=3000\nAPI_KEY={MASK}xx\nDB_PW={MASK}"


def shown(box, script):
    return without_digits(works(box, script))


@pytest.fixture
def project(repository):
    write(repository, {".env": REAL, "app/.env": REAL, "app/main.py": ""})
    return repository


def test_programs_take_a_stand_in_for_an_ordinary_still_file(project, box):
    still = "import os; s = os.stat('.env'); print(s.st_ino, s.st_mtime_ns, s.st_ctime_ns, s.st_mode)"
    before = works(box, python(still))
    assert shown(box, "test -f .env; . ./.env; echo $PORT $DB_PW") == f"3000 {MASK}"
    assert shown(box, "cp -r . $TMPDIR/a; cat $TMPDIR/a/app/.env") == SHOWN
    assert shown(box, "cp -a app copy; cat copy/.env") == SHOWN
    assert shown(box, "tar cf $TMPDIR/t app; tar xOf $TMPDIR/t app/.env") == SHOWN
    assert works(box, python(still)) == before
    assert without_digits(box.read_file(str(project / ".env")).decode().strip()) == SHOWN
    assert attempt(box, "cat .env", grants=[Grant("read", str(project / ".env"))]).stdout == REAL


@pytest.mark.parametrize("by", ["option", "update"])
def test_a_grant_to_read_it_does_not_let_it_be_changed(project, sandbox, by):
    box = sandbox(allow_read=[".env"] * (by == "option"))
    box.update(box.permissions.with_grants([Grant("read", str(project / ".env"))]))
    assert works(box, "cat .env") == REAL.strip()
    for script in ("echo gone > .env", "rm .env", "mv .env x", "sed -i s/3000/1/ .env", "truncate -s0 .env"):
        attempt(box, script)
        assert (project / ".env").read_text() == REAL, script
    works(sandbox(add_dirs=[".env"]), "echo changed > .env")
    assert (project / ".env").read_text() == "changed\n"


def test_its_folder_can_be_renamed_and_it_stays_masked(project, box, sandbox):
    assert shown(box, "mkdir b; mv app b/c; mv b node_modules; cat node_modules/c/.env") == SHOWN
    assert shown(box, "cat node_modules/c/.env") == shown(sandbox(), "cat node_modules/c/.env") == SHOWN
    assert (project / "node_modules/c/.env").read_text() == REAL


@cases(
    "script",
    {
        "in place": "cat .env > copy; cat copy > $F",
        "by rename": "sed -i s/3000/4000/ $F",
        "from an archive": "tar cf $TMPDIR/t $F; tar xf $TMPDIR/t",
        "removed": "rm -f $F",
        "moved": "mv $F notes; cat notes",
        "linked": "ln $F notes; cat notes; echo >> notes",
    },
)
def test_the_real_file_is_never_changed(script, project, box):
    result = attempt(box, f"F=.env; {script}; mv app moved; F=moved/.env; {script}")
    assert SECRET not in result.stdout + attempt(box, "cat notes").stdout
    assert (project / ".env").read_text() == (project / "moved/.env").read_text() == REAL


def test_a_stand_in_is_never_committed(project, box):
    works(box, "git add -A; git commit -qm all")
    assert "cannot be committed" in attempt(box, "git add -f .env").stderr
    assert host("git ls-files", project).stdout.split() == ["app/main.py", "file"]
    works(box, "cd $TMPDIR; git init -q other; cd other; echo A=1 > .env; git add -f .env")


def test_nor_is_one_for_a_file_that_the_user_committed_and_then_filled_in(project, box):
    host(f"git add .env; git commit -qm env; echo TOKEN={SECRET[::-1]} >> .env", project)
    works(box, "echo two >> file; git commit -qam two")
    assert host("git show HEAD:.env", project).stdout == REAL


def test_a_running_command_gets_the_users_new_settings_but_not_their_secrets(project, box):
    if box.enforcement.backend == "docker":
        pytest.skip("a container's mounts are fixed, so its commands are stopped")
    process = box.spawn("echo ready; until test -e go; do sleep 0.02; done; cat .env .npmrc; echo done")
    read_until(process, b"ready")
    host(f"sed -i s/3000/4000/ .env; echo _authToken={SECRET} > .npmrc", project)
    eventually(lambda: "4000" in attempt(box, "cat .env").stdout)
    (project / "go").touch()
    seen = read_until(process, b"done").decode()
    assert "PORT=4000" in seen and f"_authToken={MASK}" in seen and SECRET not in seen


def test_a_commands_own_env_file_is_its_to_use(repository, box, sandbox):
    works(box, f"echo API_KEY={SECRET} > .env")
    works(box, "echo PORT=1 >> .env")
    assert works(sandbox(), "cat .env") == f"API_KEY={SECRET}\nPORT=1"


def test_git_works_with_a_token_in_its_settings_and_in_what_they_include(repository, outside, sandbox):
    write(outside, {"ci": f"[user]\nname = Runner\n[http]\nextraheader = AUTHORIZATION: basic {SECRET}\n"})
    host(
        f"git remote add origin https://ci:{SECRET}@forge.example/a; git config include.path {outside}/ci",
        repository,
    )
    box = sandbox(read="minimal")
    seen = works(
        box, "git commit -q --allow-empty -m x; git log -1 --format=%an; git remote -v; git config -l"
    )
    assert seen.startswith("Runner") and f"https://ci:{MASK}" in seen and SECRET not in seen


def test_a_commands_git_setting_lands_beside_the_token_and_does_not_reveal_it(repository, sandbox):
    host(f"git remote add origin https://ci:{SECRET}@forge.example/a", repository)
    box = sandbox()
    seen = works(box, "git config user.name A; git config user.email a@b; git config -l; cat .git/config")
    assert "user.name=A" in seen and SECRET not in seen + works(box, "cat .git/config")
    real = host("git config --local -l", repository).stdout
    assert f"ci:{SECRET}@" in real and "user.name=A" in real and "user.email=a@b" in real
    attempt(box, "git config remote.origin.url $(git config remote.origin.url)/other")
    assert host("git config --local -l", repository).stdout == real


def test_such_a_setting_is_undone_as_its_own_turn(repository, sandbox):
    host(f"git remote add origin https://ci:{SECRET}@forge.example/a", repository)
    before = (repository / ".git/config").read_text()
    with History(Permissions.workspace_write(repository)) as history:
        box = sandbox(history=history)
        for script in ("touch earlier", "git config user.name A; git config user.email a@b"):
            history.begin_turn(script)
            works(box, script)
            history.end_turn()
        assert history.undo().restored == (".git/config",)
        assert (repository / ".git/config").read_text() == before and (repository / "earlier").exists()
        assert SECRET not in works(box, "cat .git/config")
        history.redo()
        assert works(box, "git config user.email") == "a@b"


def test_a_file_too_large_to_mask_is_closed_if_its_name_says_enough(repository, sandbox):
    text = f'{{"token": "{SECRET}", "rest": "{" " * 300_000}"}}'
    write(repository, {"terraform.tfstate": text, "token_ids.json": text})
    box = sandbox()
    assert SECRET not in attempt(box, "cat terraform.tfstate").stdout
    assert SECRET in works(box, "head -c 99 token_ids.json")


def test_a_folder_that_never_stops_moving_shows_its_secret_to_no_new_launcher(project, outside, box):
    mover = box.spawn(
        python("import os\nprint('ready', flush=True)\nwhile 1: os.rename('app', 'b'); os.rename('b', 'app')")
    )
    read_until(mover, b"ready")
    reader = """
        seen = set()
        while not seen:
            for name in ["app/.env", "b/.env"] * 50:
                try: seen.add(open(name).read())
                except OSError: pass
        print(*seen)
    """
    for _ in range(3):
        seen = attempt(box, python(reader), grants=[Grant("write", str(outside))]).stdout
        assert MASK in seen and SECRET not in seen
    assert mover.returncode is None


def test_read_only_mode_has_stand_ins_too(project, sandbox):
    assert shown(sandbox(mode=Permissions.read_only), "cat app/.env") == SHOWN


def test_locking_or_burying_its_folder_does_not_lose_a_secret(project, box, sandbox):
    deep = "/".join(["d" * 200] * 12)
    assert attempt(box, f"mkdir -p {deep}; mv app {deep}").returncode != 0
    works(box, "mkdir -p node_modules/a; mv app node_modules/a; chmod 0 node_modules/a")
    for later in (sandbox(), box):
        assert SECRET not in attempt(later, "chmod 700 node_modules/a; cat node_modules/a/app/.env").stdout


@cases(
    "save", {"in place": "cat new > .env", "by rename": "mv new .env", "afresh": "mv .env .env~; cp new .env"}
)
def test_a_watcher_that_reloads_at_once_reads_the_new_stand_in(save, project, box):
    watcher = """
        import ctypes, os, select
        libc = ctypes.CDLL(None)
        fd = libc.inotify_init1(os.O_NONBLOCK)
        libc.inotify_add_watch(fd, b".", 0x88)  # IN_CLOSE_WRITE and IN_MOVED_TO
        print("ready", flush=True)
        while select.select([fd], [], []):
            if b".env\\0" in os.read(fd, 4096) and os.path.exists(".env"):
                print(open(".env").read(), "loaded", flush=True)
    """
    write(project, {"new": REAL.replace("3000", "4000")})
    process = box.spawn(python(watcher))
    read_until(process, b"ready")
    host(save, project)
    if box.enforcement.backend == "docker" and save != "cat new > .env":  # It cannot mount, so it stops them.
        assert SECRET.encode() not in process.collect(timeout=PATIENCE).stdout
    else:
        seen = read_until(process, b"loaded").decode()
        assert "PORT=4000" in seen and SECRET not in seen


@cases("script", {"appending": "echo A=1 >> .env", "editing": "sed -i s/3000/1/ .env", "removing": "rm .env"})
def test_a_change_comes_with_the_one_grant_that_allows_it(script, project, box):
    grant = Grant("write", str(project / ".env"))
    assert {denial.grant for denial in attempt(box, script).denials} == {grant}
    works(box, script, grants=[grant])
    assert SECRET not in attempt(box, "cat .env").stdout


def test_a_folder_that_a_command_locks_is_its_to_unlock(box, sandbox):
    works(box, "mkdir p q; chmod 0 p q")
    works(box, "chmod 755 p")
    works(sandbox(), "chmod 755 q")


def test_a_login_in_mid_session_is_masked_even_when_all_is_readable(home, sandbox):
    box = sandbox(read="all")
    write(home, {".npmrc": f"_authToken={SECRET}\n"})
    seen = attempt(box, f"cat ~/.npmrc {home}/.npmrc").stdout
    assert MASK in seen and SECRET not in seen


@pytest.mark.parametrize("mode", [Permissions.workspace_write, Permissions.read_only])
def test_saving_by_rename_does_not_unmask_a_secret_for_a_running_command(workspace, sandbox, mode):
    write(workspace, {".env": f"API_KEY={SECRET}\n"})
    process = sandbox(mode=mode).spawn("until test -e stop; do cat .env; done")
    seen = read_until(process, MASK.encode())
    save = f"echo API_KEY={SECRET} > ../saved; mv ../saved .env"
    host(f"for n in 1 2 3 4 5; do {save}; sleep 0.05; done; touch stop", workspace)
    assert SECRET.encode() not in seen + process.collect(timeout=PATIENCE).stdout


def test_the_users_own_git_config_does_not_unmask_a_token_for_a_running_git(repository, sandbox):
    host(f"git remote add origin https://ci:{SECRET}@forge.example/a", repository)
    process = sandbox().spawn("until test -e stop; do git remote get-url origin; done")
    seen = read_until(process, MASK.encode())
    host("for n in 1 2 3 4 5; do git config me.n $n; sleep 0.05; done; touch stop", repository)
    assert SECRET.encode() not in seen + process.collect(timeout=PATIENCE).stdout
