import os
import sys

import pytest

from policies.detection import MASK
from policies.permissions import Permissions, PolicyError
from sandbox.secrets import inventory, listings, monitor
from tests.support.masks import without_digits


def test_untracked_env_files_are_hidden_at_any_depth_and_tracked_ones_are_not(repository, sh, start):
    sh("""mkdir -p a/b/c v/.env; touch v/.env/pyvenv.cfg
          echo KEY=1a | tee .env a/b/c/.env.local a/.env .env.example
          git add a/.env; echo B=2 >> a/.env""")
    session = start()
    assert session.hides(".env") and session.hides("a/b/c/.env.local")
    assert not any(map(session.hides, ["a/.env", ".env.example", "v/.env/pyvenv.cfg"]))


@pytest.mark.parametrize(
    "setup",
    [
        "git init -q; git add -A; git update-index --index-version 4",
        "git init -q; git add -A; git update-index --split-index",
        "git init -q; git add -A; touch new; git add -N new",
        "git init -q --object-format=sha256; git add -A",
    ],
)
def test_each_form_of_index_is_read(setup, sh, start):
    sh(f"mkdir -p app/x; echo KEY=1a | tee app/.a app/x/.env app/z; {setup}; echo KEY=1a > app/.env")
    session = start()
    assert session.hides("app/.env") and not session.hides("app/x/.env")


def test_a_file_removed_from_a_split_index_is_untracked(repository, sh, start):
    sh("""mkdir a b c; touch $(seq 200); echo KEY=1a | tee a/.env b/.env; git add -A
          git config splitIndex.maxPercentChange 100; git update-index --split-index
          git rm -q --cached a/.env; echo KEY=2b | tee b/.env c/.env; git add b c""")
    session = start()
    assert [session.hides(f"{name}/.env") for name in "abc"] == [True, False, False]


def test_the_file_behind_a_linked_env_is_hidden(outside, sh, start):
    sh(f"echo KEY=1a > {outside}/keys; ln -s {outside}/keys .env")
    assert start().hides(outside / "keys")


STAGE = "git update-index --add --cacheinfo 100644,$(git hash-object -w /dev/null),app/.env"


@pytest.mark.parametrize(
    "forgery",
    [STAGE, f"rm -rf .git; git init -q; {STAGE}", f"cd app; git init -q; {STAGE.replace('app/', '')}"],
)
@pytest.mark.parametrize("secret_exists", [True, False])
def test_staging_a_name_reveals_nothing(forgery, secret_exists, either_monitor, repository, sh, start):
    sh("mkdir app; echo KEY=1a > app/.env" if secret_exists else "mkdir app")
    first = start()
    first.command(forgery)
    first.survey.close()
    sh("echo KEY=1a > app/.env")
    assert start().hides("app/.env") and start(repository / "app").hides(".env")


def test_an_env_file_that_the_user_commits_becomes_readable(repository, sh, start):
    sh("echo KEY=1a > .env")
    assert start().hides(".env")
    sh("git add .env")
    assert not start().hides(".env")


def test_a_commands_own_env_file_stays_usable_until_the_user_edits_it(either_monitor, sh, start):
    first = start()
    first.command("mkdir a; echo KEY=1a > a/.env", "a", "a/.env")
    first.command("echo B=2 >> a/.env", "a/.env")
    first.command("chmod 600 a/.env; mv a b", "b")
    assert not first.hides("b/.env")
    first.survey.close()
    second = start()
    assert not second.hides("b/.env")
    sh("echo KEY=3c >> b/.env")
    assert second.refresh() and second.hides("b/.env")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a broker")
def test_a_file_that_a_command_writes_slowly_stays_its_own(either_monitor, workspace, sh, start):
    session = start()
    with open(workspace / ".env", "wb", buffering=0) as file:
        assert not session.refresh(".env")
        file.write(b"KEY=1a\n")
        assert not session.refresh()
        file.write(b"OTHER_KEY=2b\n")
    assert not session.hides(".env")
    sh("echo KEY=3c >> .env")
    assert session.hides(".env")


def test_an_env_file_that_the_user_makes_while_a_command_runs_is_theirs(either_monitor, sh, start):
    session = start()
    assert not session.refresh()
    sh("mkdir app; echo KEY=1a > app/.env")
    assert session.refresh("app", "other") and session.hides("app/.env")
    sh("rm app/.env")
    assert session.refresh() and not session.hides("app/.env")


def test_a_secret_stays_one_when_a_command_moves_its_folder_and_touches_it(either_monitor, sh, start):
    sh("mkdir -p a/b; echo KEY=1a > a/b/.env")
    session = start()
    session.command("mv a c; touch c/b/.env", "c", "c/b/.env")
    assert session.hides("c/b/.env") and not session.hides("a/b/.env")


def test_the_brokers_are_not_asked_unless_a_candidate_changed(either_monitor, sh, start):
    session = start()
    sh("mkdir src; touch src/main.py")
    assert not session.survey.refresh(lambda: pytest.fail("asked"))


def test_a_revealed_env_file_is_not_hidden(workspace, sh, start):
    sh("echo KEY=1a > .env")
    assert start().hides(".env")
    assert not start(permissions=Permissions.workspace_write(workspace, allow_read=[".env"])).hides(".env")


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads every folder")
def test_a_folder_that_the_survey_cannot_read_is_hidden(sh, start):
    sh("mkdir app; echo KEY=1a > app/.env; chmod 100 app")
    assert start().hides("app/.env")
    sh("chmod 700 app")


@pytest.mark.parametrize(
    ("setup", "skipped"),
    [
        ("true", True),
        ("git init -q", False),
        (r"git init -q; printf '\xef\xbb\xbfnode_modules/\r\n' > .gitignore", True),
        ("git init -q; echo /web/node_modules > .git/info/exclude", True),
        ("git init -q; echo /node_modules > .gitignore", False),
        ("git init -q; echo node_modules > .gitignore; echo '!node_modules' > web/.gitignore", False),
    ],
)
def test_dependency_folders_are_skipped_only_where_git_ignores_them(setup, skipped, sh, start):
    sh(f"mkdir -p web/node_modules/x; echo KEY=1a > web/node_modules/x/.env; {setup}")
    assert start().hides("web/node_modules/x/.env") != skipped


def test_repositories_and_protected_links_are_kept_current(either_monitor, repository, sh, start):
    def seen():
        session.refresh()
        found = session.survey.tops, session.survey.links
        return [{os.path.relpath(path, repository) for path in paths} for paths in found]

    sh("mkdir -p app/a; ln -s x app/.vscode; ln -s x app/plain")
    session = start(repository / "app")
    assert seen() == [{"."}, {"app/.vscode"}]
    sh("cd app; rm .vscode; git init -q a/b; git init -q --bare c; ln -s x a/b/.git/hooks/pre-push")
    assert seen() == [{".", "app/a/b", "app/c"}, {"app/a/b/.git/hooks/pre-push"}]
    sh("cd app; mv a d; rm -r c")
    assert seen() == [{".", "app/d/b"}, {"app/d/b/.git/hooks/pre-push"}]


@pytest.mark.skipif(sys.platform != "linux", reason="inotify")
def test_most_inotify_watches_are_left_to_the_user_and_the_rest_is_swept(sh, start, monkeypatch):
    monkeypatch.setattr(monitor, "INOTIFY_DELAY", 0)
    monkeypatch.setattr(monitor, "_watch_limit", lambda: 80)
    sh("mkdir -p $(seq 40) 40/deep")
    session = start()
    session.refresh()
    with open(f"/proc/self/fdinfo/{session.survey._monitor._fd}") as info:
        assert info.read().count("inotify wd:") == 10
    sh("echo KEY=1a > 40/deep/.env")
    assert any(session.refresh() for _ in range(50)) and session.hides("40/deep/.env")


def test_ignore_rules_keep_the_users_own_and_add_the_secrets(repository, outside, sh, start):
    sh("mkdir -p 'a [1]' ~/.config/git; echo '*.log' > ~/.config/git/ignore")
    sh("echo KEY=1a | tee .env 'a [1]/.env' x.log new")
    (outside / "rules").write_bytes(start().survey.ignore_rules())
    assert sh(f"git -c core.excludesFile={outside}/rules status --porcelain") == "?? new\n"


def test_pipes_and_loops_in_place_of_git_files_do_not_stall_the_survey(sh, start):
    sh("mkdir .git a; mkfifo .git/config .git/index a/.git .envrc; ln -s .env.a .env.a; echo KEY=1a > .env")
    assert start().hides(".env")


def test_a_newer_record_is_refused(home, sh, start):
    sh("echo KEY=1a > .env")
    start().survey.close()
    (record,) = (home / ".agent/secrets").iterdir()
    record.write_bytes(b"2" + record.read_bytes()[1:])
    with pytest.raises(PolicyError, match="newer version"):
        start()


def test_a_remembered_listing_never_misses_a_new_secret(workspace, home, sh, start, monkeypatch):
    monkeypatch.setattr(listings, "WORTH_SAVING", 1)
    sh("mkdir -p a/b c; echo KEY=1a > c/.env; sleep 0.03")
    start().survey.close()
    assert len(list((home / ".agent/secrets").glob("*.listings"))) == 1
    before = (workspace / "a/b").stat()
    sh("echo KEY=1a > a/b/.env")
    os.utime(workspace / "a/b", ns=(before.st_atime_ns, before.st_mtime_ns))
    session = start()
    assert session.hides("a/b/.env") and session.hides("c/.env")


TOKEN = "ghp_" + "q7Zk2Xv9Lm4Rt8Wb1Nc6" * 2
KEY = f"-----BEGIN PRIVATE KEY-----\n{'q7Zk2Xv9' * 8}\n-----END PRIVATE KEY-----\n"
MASKED = {
    ".npmrc": "//r.example/:_authToken=q7Zk2Xv9\n",
    "deploy/prod.env": "PORT=1\nDB_PW=q7Zk2Xv9\n",
    "shop-4f2a.json": f'{{"type": "service_account", "private_key": "{KEY}"}}'.replace("\n", "\\n"),
    "notes.txt": f"use {TOKEN} for now\n",
    "run.sh": "psql postgres://me:q7Zk2Xv9@db.example/shop\n",
}
CLOSED = {"deploy/anyname": KEY, "tls.pem": KEY, "store.p12": "\0", "production.key": "4f2a" * 8}
PLAIN = {
    "a/.npmrc": "engine-strict=true\n",
    "compose.yml": "DB: postgres://app:app@localhost/shop\npassword: dev\n",
    "locale.json": '{"password": "Passwort"}',
    "parser.py": f'EXAMPLE = "{TOKEN}"\n',
    "cert.pem": KEY.replace("PRIVATE KEY", "CERTIFICATE"),
}


@pytest.mark.parametrize("when", ["before", "during", "tracked", "by a command"])
def test_untracked_secrets_are_found_by_name_and_by_content(when, either_monitor, repository, sh, start):
    session = start() if when in ("during", "by a command") else None
    contents = MASKED | CLOSED | PLAIN
    for name, text in contents.items():
        (repository / name).parent.mkdir(exist_ok=True)
        (repository / name).write_text(text)
    sh("git add -A" if when == "tracked" else "true")
    if when == "by a command":
        session.survey.settle(str(repository / name) for name in contents)
        session = start()
    session = session or start()
    secret = when in ("before", "during")
    assert {name for name in contents if session.hides(name)} == ({*MASKED, *CLOSED} if secret else set())
    stand_ins = {name: data for name in contents if (data := session.stand_in(name))}
    assert stand_ins.keys() == (MASKED.keys() if secret else set())
    assert all(MASK.encode() in data and b"q7Zk2Xv9" not in data for data in stand_ins.values())


def test_a_login_in_mid_session_is_masked_and_a_stand_in_follows_its_file(either_monitor, sh, start):
    sh("echo fund=false > .npmrc")
    session = start()
    assert not session.refresh() and not session.hides(".npmrc")
    sh("echo //r.example/:_authToken=abc >> .npmrc")
    assert session.refresh() and session.stand_in(".npmrc").startswith(b"fund=false\n")
    sh("sed -i s/false/true/ .npmrc")
    assert session.refresh() and session.stand_in(".npmrc").startswith(b"fund=true\n")


def test_tracked_files_do_not_use_up_the_search(repository, sh, start, monkeypatch):
    monkeypatch.setitem(inventory.BUDGETS, "other", (5, 1 << 20))
    sh(f"touch $(seq -f %g.json 100); git add -A; mkdir -p a/b; echo {TOKEN} > a/b/notes.txt")
    assert start().hides("a/b/notes.txt")


def test_a_sibling_project_in_the_repository_keeps_its_secrets(repository, sh, start):
    sh("mkdir -p web api/deep; echo KEY=1a | tee .env api/deep/.env")
    session = start(repository / "web")
    assert session.hides(repository / ".env") and session.hides(repository / "api/deep/.env")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere such a folder cannot be moved")
def test_a_secret_is_followed_into_a_folder_that_is_skipped(either_monitor, sh, start):
    sh("mkdir app; echo KEY=1a > app/.env")
    session = start()
    session.command("mkdir node_modules b; mv app b; mv b node_modules")
    assert session.hides("node_modules/b/app/.env") and start().hides("node_modules/b/app/.env")


def test_gits_settings_and_what_they_include_get_stand_ins(either_monitor, repository, outside, sh, start):
    (outside / "ci").write_text("[http]\nextraheader = AUTHORIZATION: basic abc\n[diary]\nmonday = rain\n")
    session = start(permissions=Permissions.workspace_write(repository, read="minimal"))
    assert not session.hides(".git/config")
    sh(f"git config include.path {outside}/ci; git remote add origin https://ci:abc@forge.example/a")
    assert f"https://ci:{MASK}@forge".encode() in without_digits(session.stand_in(".git/config"))
    assert (
        without_digits(session.stand_in(outside / "ci"))
        == f'[http]\n\textraheader = "AUTHORIZATION: basic {MASK}"\n'.encode()
    )


def test_a_link_gets_no_stand_in_for_a_file_that_is_closed(workspace, outside, sh, start):
    sh(f"echo PLAN=ours > {outside}/diary; ln -s {outside}/diary .env")
    for read, expected in (("all", b"PLAN=ours\n"), ("minimal", None)):
        session = start(permissions=Permissions.workspace_write(workspace, read=read))
        assert session.stand_in(outside / "diary") == expected


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere such a folder cannot be moved")
@pytest.mark.parametrize(
    ("script", "secret"),
    [("rm -r tracked; mv app tracked", "tracked/.env"), ("rm .env", "app/keys"), ("mv app b", "b/keys")],
)
def test_no_move_or_removal_around_a_secret_reveals_it(script, secret, either_monitor, repository, sh, start):
    sh("""mkdir app tracked; echo A=1 > tracked/.env; git add tracked
          echo KEY=1a | tee app/.env app/keys; ln -s app/keys .env""")
    session = start()
    session.command(script)
    assert session.hides(secret) and start().hides(secret)


def test_a_link_to_a_tracked_template_hides_nothing(repository, sh, start):
    sh("echo KEY=fill-me > .env.example; git add .; ln -s .env.example .env")
    assert not start().hides(".env.example")


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_tracked_env_file_is_hidden_once_it_has_a_secret_that_git_lacks(when, repository, sh, start):
    sh("printf 'PORT=1\\nAPP_SECRET=shared\\nTOKEN=\\n' | tee .env .env.test")
    sh("git add -f .; git commit -qm env")
    session = start() if when == "during" else None
    sh("sed -i s/TOKEN=/TOKEN=mine/ .env; sed -i s/PORT=1/PORT=2/ .env.test")
    session = session or start()
    assert session.hides(".env") and not session.hides(".env.test")


CERTIFICATE = (
    "-----BEGIN CERTIFICATE-----\n  MIIBszCCAVmgAwIBAgIUQk9vY2VydGlmaWNhdGUx\n  -----END CERTIFICATE-----"
)


@pytest.mark.parametrize(("more", "masked"), [("password: hunter2x", True), ("port: 5432", False)])
def test_a_certificate_does_not_excuse_the_rest_of_a_settings_file(workspace, start, more, masked):
    (workspace / "secrets.yml").write_text(f"ca: |\n  {CERTIFICATE}\n{more}\n")
    stand_in = start().stand_in("secrets.yml")
    assert (stand_in is not None and b"hunter2x" not in stand_in) == masked


def test_a_settings_file_that_cannot_be_read_is_closed(workspace, start, monkeypatch):
    (workspace / ".npmrc").write_text("fund=false\n")
    assert not start().hides(".npmrc")
    monkeypatch.setattr(inventory.files, "read", lambda *_: None)
    assert start().hides(".npmrc")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins a file")
def test_a_swap_while_a_commands_file_is_examined_does_not_vouch_for_the_users(
    workspace, sh, start, monkeypatch
):
    sh("echo TOKEN=users-own-1a > .env; mkdir a")
    session, examine = start(), inventory.stand_ins.examine

    def swapping(*arguments):
        sh("[ -L a ] || { mv a b; ln -s . a; }")
        return examine(*arguments)

    monkeypatch.setattr(inventory.stand_ins, "examine", swapping)
    session.command("echo TOKEN=made-up-2b > a/.env", "a/.env")
    assert (workspace / "a").is_symlink() and start().hides(".env")
