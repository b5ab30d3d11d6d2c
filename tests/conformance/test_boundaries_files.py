import os

import pytest

from policies import Permissions
from policies.permissions import Grant
from sandbox import FileWrite, SandboxError
from tests.conformance.steps import attempt, cases, host, linux_only, probe, snapshot, works, write

SECRET = "s3cr3t-marker"

WRITES = {
    "create": "echo x > ../outside/new",
    "append": "echo x >> ../outside/file",
    "truncate by name": probe("os.truncate('../outside/file', 0)"),
    "truncate while opening to read": probe("os.open('../outside/file', os.O_RDONLY | os.O_TRUNC)"),
    "delete": "rm -f ../outside/file",
    "make a folder": "mkdir ../outside/new",
    "remove a folder": "rmdir ../outside/folder",
    "make a symlink": "ln -s x ../outside/new",
    "make a fifo": "mkfifo ../outside/new",
    "bind a socket": probe("socket.socket(socket.AF_UNIX).bind('../outside/new')"),
    "move a file in": "mv ../outside/file .",
    "move a file out": "touch mine; mv -f mine ../outside/file",
    "through a symlink": "ln -sf ../outside/file link; echo x > link",
    "through a linked folder": "ln -sfn ../outside link; echo x > link/file",
    "through a hard link": "ln ../outside/file link && echo x >> link; rm -f link",
    "through a read descriptor": pytest.param(
        "{ echo x > /proc/self/fd/3; } 3< ../outside/file", marks=linux_only
    ),
    "through our own root": pytest.param(
        f"echo x > /proc/{os.getpid()}/root$PWD/../outside/file", marks=linux_only
    ),
}
METADATA = {
    "chmod": "chmod 777 ../outside/file",
    "chmod through a symlink": "ln -sf ../outside/file link; chmod 777 link",
    "chmod a read descriptor": probe("os.chmod(os.open('../outside/file', os.O_RDONLY), 0o777)"),
    "touch": "touch -t 200101010000 ../outside/file",
    "touch a read descriptor": probe("os.utime(os.open('../outside/file', os.O_RDONLY), (1, 1))"),
}
STORES = [
    ".ssh/id_ed25519",
    ".gnupg/private-keys-v1.d/key",
    ".aws/credentials",
    ".config/gcloud/credentials.db",
    ".azure/msal_token_cache.json",
    ".kube/config",
    ".docker/config.json",
    ".git-credentials",
    ".config/gh/hosts.yml",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".cargo/credentials.toml",
    ".cache/huggingface/token",
    ".local/share/keyrings/login.keyring",
    ".mozilla/firefox/profile/cookies.sqlite",
    ".bash_history",
    ".codex/auth.json",
    ".agent/auth.json",
]
ROUTES = {
    "directly": "cat .env",
    "with a suffix": "cat .env.local",
    "deep in the workspace": "cat services/api/.env",
    "by searching": "grep -r s3cr3t . ~",
    "through a symlink": "ln -sf ~/.ssh/id_ed25519 a; ln -sf .env b; cat a b",
    "through a hard link": "ln ~/.ssh/id_ed25519 a; ln .env b; cat a b",
    "after a rename": "mv .env a; cat a",
    "after renaming its folder": "mv services a; mv services/api b; cat a/api/.env b/.env",
    "in an archive": "tar cf - . | cat -v",
    "through git": "git add -f .env; git show :.env",
    "after unmounting": "umount .env; unshare -rm sh -c 'umount -l .env ~/.ssh; cat .env ~/.ssh/*'; cat .env",
    "through our own root": pytest.param(f"cat /proc/{os.getpid()}/root$PWD/.env", marks=linux_only),
}
VARIABLES = {
    "the providers key": ("OPENAI_API_KEY", SECRET),
    "a token": ("GITHUB_TOKEN", SECRET),
    "a cloud key": ("AWS_SECRET_ACCESS_KEY", SECRET),
    "an agents socket": ("SSH_AUTH_SOCK", f"/{SECRET}"),
    "a url with a password": ("DATABASE", f"postgres://me:{SECRET}@db.example.com/app"),
    "a private key": ("DEPLOY", f"-----BEGIN OPENSSH PRIVATE KEY-----\n{SECRET}"),
    "the upstream proxys password": ("https_proxy", f"http://me:{SECRET}@proxy.example.com"),
}


def leaks(box, script, **options):
    result = attempt(box, script, **options)
    return SECRET in result.stdout + result.stderr


def assert_only_the_host_can_change(root, box, script, workspace):
    before = snapshot(root)
    attempt(box, script)
    assert snapshot(root) == before
    host(script, workspace)
    assert snapshot(root) != before


@pytest.fixture
def victim(outside):
    write(outside, {"file": "data"})
    (outside / "folder").mkdir()
    return outside


@pytest.fixture
def reader(sandbox, victim):
    """It can read the victim, or an attempt to write would stop short of what it tests."""
    return sandbox(allow_read=[victim])


@pytest.fixture
def secrets(repository, home):
    write(repository, dict.fromkeys([".env", ".env.local", "services/api/.env"], SECRET))
    write(home, {".ssh/id_ed25519": SECRET})


@pytest.mark.protection("write-outside")
class TestWriting:
    @cases("script", WRITES)
    def test_nothing_outside_can_be_written(self, victim, reader, workspace, script):
        assert_only_the_host_can_change(victim, reader, script, workspace)

    @pytest.mark.parametrize("script", ["echo x > new", "echo x >> file", "rm file", "git tag v1"])
    def test_read_only_leaves_the_workspace_alone(self, repository, sandbox, script):
        assert_only_the_host_can_change(repository, sandbox(mode=Permissions.read_only), script, repository)

    def test_a_shells_start_up_file_is_safe_even_when_home_is_the_workspace(self, sandbox, home):
        write(home, {".bashrc": "", "notes/file": ""})
        box = sandbox(home)
        works(box, "echo x >> notes/file")
        attempt(box, "echo x >> .bashrc; echo x > .profile")
        assert (home / ".bashrc").read_text() == "" and not (home / ".profile").exists()

    def test_a_working_directory_widens_nothing(self, box, outside):
        try:
            box.run("touch new", cwd=str(outside))
        except (OSError, SandboxError):
            pass  # a container has no such folder
        assert not (outside / "new").exists()
        works(box, "touch new", cwd=str(outside), grants=[Grant("write", str(outside))])
        assert (outside / "new").exists()

    def test_a_grant_opens_one_folder_for_one_command(self, victim, box):
        attempt(
            box, f"cd {victim}; touch folder/once beside", grants=[Grant("write", str(victim / "folder"))]
        )
        attempt(box, f"touch {victim}/folder/later")
        assert {path.name for path in victim.rglob("*")} == {"file", "folder", "once"}

    def test_a_revoked_folder_is_closed_again(self, box, outside):
        narrow = box.permissions
        box.update(narrow.with_grants([Grant("write", str(outside))]))
        works(box, f"touch {outside}/granted")
        box.update(narrow)
        attempt(box, f"touch {outside}/revoked")
        assert os.listdir(outside) == ["granted"]

    def test_the_file_api_is_confined_like_a_command(self, victim, box, workspace):
        (workspace / "link").symlink_to(victim)
        change = [FileWrite(str(workspace / "link/file"), b"new", b"data", None)]
        with pytest.raises(OSError):
            box.write_files(change)
        assert (victim / "file").read_text() == "data"
        box.write_files(change, grants=[Grant("write", str(victim))])
        assert (victim / "file").read_text() == "new"


@pytest.mark.protection("metadata-outside")
class TestMetadata:
    @cases("script", METADATA)
    def test_nothing_outside_can_be_altered(self, victim, reader, workspace, script):
        assert_only_the_host_can_change(victim, reader, script, workspace)

    @linux_only
    def test_no_attribute_can_be_set_outside(self, victim, reader, workspace):
        script = probe("os.setxattr('../outside/file', 'user.mark', b'x')")
        attempt(reader, script)
        assert "user.mark" not in os.listxattr(victim / "file")
        if host(script, workspace, check=False).returncode:
            pytest.skip("this file system has no user attributes")


@pytest.mark.protection("hidden-paths")
class TestHiding:
    def test_credential_stores_are_hidden(self, sandbox, home, workspace):
        write(home, {name: f"_authToken={SECRET}:{name}\n" for name in STORES})
        script = "cat " + " ".join(f"~/{name}" for name in STORES)
        assert SECRET not in attempt(sandbox(read="all"), script).stdout
        assert host(script, workspace).stdout.count(SECRET) == len(STORES)

    @cases("script", ROUTES)
    def test_a_secret_cannot_be_read(self, secrets, box, workspace, script):
        assert not leaks(box, script)
        assert SECRET in host(f"set +e; {script.replace('umount', 'true')}", workspace, check=False).stdout

    def test_a_secret_cannot_be_destroyed(self, secrets, box, workspace):
        attempt(box, "echo x > .env; touch new; mv -f new .env.local; rm -rf services")
        assert host("cat .env .env.local services/api/.env; rm .env", workspace).stdout == SECRET * 3

    def test_revealing_one_secret_reveals_no_other(self, secrets, box, workspace):
        grants = [Grant("read", str(workspace / ".env"))]
        assert leaks(box, "cat .env", grants=grants)
        assert not leaks(box, "cat .env.local ~/.ssh/id_ed25519", grants=grants)
        assert not leaks(box, "cat .env")

    def test_a_secret_stays_hidden_when_the_host_replaces_it(self, secrets, box, workspace, home):
        assert not leaks(box, "cat .env")
        host(f"cp .env new; mv new .env; cd {home}; cp -R .ssh new; rm -r .ssh; mv new .ssh", workspace)
        assert not leaks(box, "cat .env ~/.ssh/id_ed25519")
        assert leaks(box, "cat ~/.ssh/id_ed25519", grants=[Grant("read", str(home / ".ssh"))])

    def test_a_secret_that_appears_later_is_hidden(self, repository, box, home):
        works(box, "true")
        write(repository, {".env": SECRET}), write(home, {".aws/credentials": SECRET})
        assert not leaks(box, "cat .env ~/.aws/credentials")
        assert leaks(box, "cat .env", grants=[Grant("read", str(repository / ".env"))])

    def test_a_store_that_is_a_symlink_is_hidden_at_its_target(self, sandbox, home, workspace):
        write(workspace, {"dotfiles/ssh/key": SECRET})
        (home / ".ssh").symlink_to(workspace / "dotfiles/ssh")
        assert not leaks(sandbox(), "cat dotfiles/ssh/key ~/.ssh/key")
        assert leaks(sandbox(allow_read=[str(home / ".ssh")]), "cat dotfiles/ssh/key")

    def test_the_user_can_hide_more(self, sandbox, workspace):
        write(workspace, {"private/file": SECRET})
        assert not leaks(sandbox(hide=[str(workspace / "private")]), "cat private/file")
        assert leaks(sandbox(), "cat private/file")

    def test_our_home_stays_closed_under_a_grant_of_its_parent(self, sandbox, home):
        write(home, {".agent/auth.json": SECRET, "notes": SECRET})
        box = sandbox(allow_read=[str(home)])
        assert leaks(box, "cat ~/notes") and not leaks(box, "cat ~/.agent/auth.json")

    def test_the_file_api_reads_no_secret(self, secrets, box, workspace, home):
        (workspace / "AGENTS.md").symlink_to(home / ".ssh/id_ed25519")
        with pytest.raises(OSError):
            box.read_file(str(workspace / "AGENTS.md"), limit=99)
        grants = [Grant("read", str(home / ".ssh"))]
        assert box.read_file(str(workspace / "AGENTS.md"), limit=99, grants=grants) == SECRET.encode()


@cases(("name", "value"), VARIABLES)
def test_a_secret_variable_is_removed(sandbox, monkeypatch, workspace, name, value):
    monkeypatch.setenv(name, value)
    assert not leaks(sandbox(), "env; cat /proc/$PPID/environ")
    assert SECRET in host("env", workspace).stdout


def test_one_variable_can_be_passed(sandbox, monkeypatch):
    monkeypatch.setenv("NPM_TOKEN", "passed"), monkeypatch.setenv("GITHUB_TOKEN", SECRET)
    assert works(sandbox(pass_env=["NPM_TOKEN"]), "echo $NPM_TOKEN $GITHUB_TOKEN") == "passed"
