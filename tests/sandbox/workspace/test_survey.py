import os

import pytest

from policies.permissions import Permissions, PolicyError
from sandbox.workspace import listings, watch


def test_untracked_env_files_are_hidden_at_any_depth_and_tracked_ones_are_not(repository, sh, start):
    sh("""mkdir -p a/b/c v/.env; touch v/.env/pyvenv.cfg
          echo A=1 | tee .env a/b/c/.env.local a/.env .env.example
          git add a/.env; echo B=2 >> a/.env""")
    session = start()
    assert session.hides(".env") and session.hides("a/b/c/.env.local")
    assert not any(map(session.hides, ["a/.env", ".env.example", "v/.env/pyvenv.cfg"]))


@pytest.mark.parametrize(
    "setup",
    [
        "git init -q; git add -A; git update-index --index-version 4",
        "git init -q; git add -A; git update-index --split-index",
        "git init -q; git add -N .",
        "git init -q --object-format=sha256; git add -A",
    ],
)
def test_each_form_of_index_is_read(setup, sh, start):
    sh(f"mkdir -p app/x; echo A=1 | tee app/.a app/x/.env app/z; {setup}; echo A=1 > app/.env")
    session = start()
    assert session.hides("app/.env") and not session.hides("app/x/.env")


def test_the_file_behind_a_linked_env_is_hidden(outside, sh, start):
    sh(f"echo A=1 > {outside}/keys; ln -s {outside}/keys .env")
    assert start().permissions.blocks_read(str(outside / "keys"))


STAGE = "git update-index --add --cacheinfo 100644,$(git hash-object -w /dev/null),.env"


@pytest.mark.parametrize("forgery", [STAGE, f"rm -rf .git; git init -q; {STAGE}; git commit -qm x"])
@pytest.mark.parametrize("secret_exists", [True, False])
def test_a_command_cannot_unhide_an_env_file_by_staging_its_name(
    forgery, secret_exists, repository, sh, start
):
    sh("echo KEY=1 > .env" if secret_exists else "true")
    first = start()
    first.command(forgery)
    first.watch.close()
    sh("echo KEY=1 > .env")
    assert start().hides(".env")


def test_an_env_file_that_the_user_commits_becomes_readable(repository, sh, start):
    sh("echo A=1 > .env")
    assert start().hides(".env")
    sh("git add .env")
    assert not start().hides(".env")


def test_a_commands_own_env_file_stays_usable_until_the_user_edits_it(either_monitor, sh, start):
    first = start()
    first.command("echo A=1 > .env")
    first.command("echo B=2 >> .env")
    first.command("true")
    assert not first.hides(".env")
    first.watch.close()
    second = start()
    assert not second.hides(".env")
    sh("echo KEY=3 >> .env")
    assert second.begin() and second.hides(".env")


def test_an_env_file_made_while_a_server_runs_is_the_users(either_monitor, sh, start, monkeypatch):
    monkeypatch.setattr(watch, "OWN_ENV_SECONDS", 0)
    session = start()
    session.begin()
    sh("sleep 0.02; mkdir app; echo KEY=1 > app/.env")
    assert session.begin() and session.hides("app/.env")


def test_a_revealed_env_file_is_not_hidden(workspace, sh, start):
    sh("echo A=1 > .env")
    permissions = start().permissions
    assert not start(permissions=Permissions.workspace_write(workspace, allow_read=[".env"])).hides(".env")
    assert permissions.blocks_read(str(workspace / ".env"))


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads every folder")
def test_a_folder_that_the_survey_cannot_read_is_hidden(sh, start):
    sh("mkdir app; echo KEY=1 > app/.env; chmod 100 app")
    assert start().hides("app/.env")
    sh("chmod 700 app")


def test_ignore_rules_keep_the_users_own_and_add_the_hidden_files(repository, outside, sh, start):
    sh("mkdir -p 'a [1]' ~/.config/git; echo '*.log' > ~/.config/git/ignore")
    sh("touch .env 'a [1]/.env' x.log new")
    (outside / "rules").write_bytes(start().watch.ignore_rules())
    assert sh(f"git -c core.excludesFile={outside}/rules status --porcelain") == "?? new\n"


def test_all_that_git_obeys_is_protected(repository, sh, start):
    sh("""git init -q nested; git worktree add -q linked; git clone -q --bare . lib.git
          git -c protocol.file.allow=always submodule add -q ./lib.git lib
          mkdir -p .husky/_ tools; touch tools/check; ln -s ../../tools/check .git/hooks/pre-push
          git config include.path ../shared; printf '[core]\\n\\tHooksPath = ".husky/_"\\r\\n' > shared""")
    session = start()
    expected = """.git/config .git/hooks nested/.git/config nested/.git/hooks linked/.git lib/.git
        lib.git/hooks .git/worktrees/linked/commondir .git/modules/lib/hooks
        tools/check shared .husky"""
    assert [name for name in expected.split() if not session.protects(name)] == []
    assert session.permissions.blocks_write(str(repository / ".git/index")) is None


@pytest.mark.parametrize(
    ("setup", "git_folder"),
    [
        ("mkdir inner", ".git"),
        ("git worktree add -q inner", ".git"),
        (
            "git clone -q . x; git -c protocol.file.allow=always submodule add -q ./x inner",
            ".git/modules/inner",
        ),
    ],
)
def test_a_subfolder_worktree_or_submodule_may_write_its_git_folder(setup, git_folder, repository, sh, start):
    sh(setup)
    blocks = start(repository / "inner").permissions.blocks_write
    assert blocks(f"{repository}/{git_folder}/objects/x") is None
    assert blocks(f"{repository}/{git_folder}/config") and blocks(f"{repository}/file")
    read_only = start(permissions=Permissions.read_only(repository / "inner"))
    assert read_only.permissions.writable == ()


@pytest.mark.parametrize(
    "forgery",
    [
        "echo gitdir: $V/.git > .git",
        "echo gitdir: $V/.git/worktrees/theirs > .git",
        "ln -s $V/.git .git",
        "git init -q; echo $V/.git > .git/commondir",
        "mkdir -p worktrees/x; cd worktrees/x; echo ref: refs/heads/main > HEAD; echo $V/.git > commondir; "
        "echo ../../.git > gitdir; echo gitdir: worktrees/x > ../../.git",
    ],
)
def test_nothing_in_the_workspace_makes_another_repository_writable(forgery, workspace, outside, sh, start):
    sh("git init -q; git commit -q --allow-empty -m x; git worktree add -q theirs", outside)
    sh(f"V={outside}; {forgery}")
    assert start().permissions.writable == (str(workspace),)


def test_a_repository_of_dotfiles_is_not_opened_to_a_project_in_home(home, sh, start):
    sh("git init -q; mkdir project", home)
    assert start(home / "project").permissions.writable == (str(home / "project"),)


def test_pipes_and_loops_in_place_of_git_files_do_not_stall_the_survey(sh, start):
    sh("mkdir .git a; mkfifo .git/config .git/index a/.git .envrc; ln -s .mcp.json .mcp.json; touch .env")
    assert start().hides(".env")


def test_a_newer_record_is_refused(home, sh, start):
    sh("touch .env")
    start().watch.close()
    (record,) = (home / ".agent/watch/doubted").iterdir()
    record.write_bytes(b"2" + record.read_bytes()[1:])
    with pytest.raises(PolicyError, match="newer version"):
        start()


def test_a_remembered_listing_never_misses_a_new_secret(workspace, home, sh, start, monkeypatch):
    monkeypatch.setattr(listings, "WORTH_SAVING", 1)
    sh("mkdir -p a/b c; touch c/.env; sleep 0.03")
    start().watch.close()
    assert len(os.listdir(home / ".agent/watch/listings")) == 1
    before = (workspace / "a/b").stat()
    sh("echo KEY=1 > a/b/.env")
    os.utime(workspace / "a/b", ns=(before.st_atime_ns, before.st_mtime_ns))
    session = start()
    assert session.hides("a/b/.env") and session.hides("c/.env")
