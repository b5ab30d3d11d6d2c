"""What runs outside the sandbox takes nothing from where commands write."""

import os
import socket
import subprocess
import sys

import pytest

from policies import Permissions, PolicyError, remotes
from sandbox.network.connection import Link
from sandbox.remotes import https, signing, ssh
from sandbox.remotes.user_git import UserGit
from tests.conformance.steps import host
from tests.support.boxes import eventually, running

ADDRESS = remotes.parse_address("git@forge.invalid:shop.git")


def use(what, workspace, **options):
    user = UserGit(Permissions.workspace_write(workspace, **options))
    if what == "helper":
        https.Remote(user, remotes.parse_address("https://forge.invalid/x"), "", None)._credential()
    elif what == "signer":
        signing.sign(user, "key", b"")
    else:
        near, other = socket.socketpair()
        link = Link(near)
        try:
            with other, ssh.connect(user, ADDRESS, "git-upload-pack", link):
                pass
        finally:
            link.close()


SET = "git config --global"
# What is run, and how the user's settings lead to the program in $D. ~/bin is on PATH.
ROUTES = {
    "a helper's path": ("helper", f"{SET} credential.helper $D/program"),
    "a helper's script": (
        "helper",
        f"""{SET} credential.helper '!f() {{ sh "$HOME/../'${{D##*/}}'/program";}};f'""",
    ),
    "a link on PATH": ("helper", f"{SET} credential.helper x; ln -s $D/program ~/bin/git-credential-x"),
    "a folder on PATH": ("helper", f"{SET} credential.helper x; cp $D/program $D/git-credential-x"),
    "askpass": ("helper", f"{SET} core.askPass $D/program"),
    "an include": (
        "helper",
        f"{SET} include.path $D/more; git config -f $D/more credential.helper '!touch ~/ran'",
    ),
    "git itself": ("signer", "cp $D/program $D/git"),
    "a signer": ("signer", f"{SET} gpg.program $D/program"),
    "an ssh signer": ("signer", f"{SET} gpg.format ssh; {SET} gpg.ssh.program $D/program"),
    "sshCommand": ("ssh", f'{SET} core.sshCommand "sh $D/program"'),
    "ssh's settings": (
        "ssh",
        f"{SET} core.sshCommand 'ssh -F ~/.ssh/config'; mkdir -p ~/.ssh; "
        "echo ProxyCommand=$D/program > ~/.ssh/config",
    ),
    "what ssh's settings include": (
        "ssh",
        f"{SET} core.sshCommand 'ssh -F ~/.ssh/config'; mkdir -p ~/.ssh/more; "
        "echo 'Include ~/.ssh/more/*' > ~/.ssh/config; echo ProxyCommand $D/program > ~/.ssh/more/a",
    ),
}


@pytest.mark.parametrize(("what", "script"), ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("writable", [True, False])
def test_a_program_runs_only_if_commands_cannot_write_it(
    workspace, outside, home, monkeypatch, what, script, writable
):
    folder = workspace if writable else outside
    (folder / "program").write_text(f"#!/bin/sh\ntouch {home}/ran; false\n")
    (folder / "program").chmod(0o755)
    host(f"mkdir ~/bin; D={folder}; {SET} gpg.program false; {script}", home)
    monkeypatch.setenv("PATH", f"{folder}:{home}/bin:{os.environ['PATH']}")
    with pytest.raises(PolicyError):
        use(what, workspace)
    assert (home / "ran").exists() != writable


@pytest.mark.parametrize(
    "spelling", ["sh '{}/a b/x'", 'sh "{}/a b"/x', "sh {}/a\\ b/x", "sh -c \"sh '{}/a b/x'\""]
)
def test_a_space_in_a_path_hides_no_program(outside, workspace, home, spelling):
    (folder := outside / "a b").mkdir()
    (folder / "x").write_text(f"touch {home}/ran; false")
    subprocess.run([*SET.split(), "core.sshCommand", spelling.format(outside)], check=True)
    for place in (folder, workspace):
        with pytest.raises(PolicyError):
            use("ssh", place)
        assert (home / "ran").exists() == (place == workspace)


def test_the_remotes_are_those_that_git_would_use(workspace):
    script = """
        git init -q
        git config url.https://short.invalid/.insteadOf f:
        git config url.https://long.invalid/.insteadOf f:acme/
        git config url.git@push.invalid:.pushInsteadOf f:acme/
        git remote add one f:acme/shop; git remote add t.wo f:other; git remote add three f:acme/x
        git remote set-url --add t.wo f:acme/second; git remote set-url --add t.wo https://plain.invalid/x
        git remote set-url --push three f:acme/y
        git remote -v
    """
    listed = {tuple(line.split()) for line in host(script, workspace).stdout.splitlines()}
    # Commands may set this, and `git remote -v` prints it as it is.
    host(
        "git config remote.one.partialCloneFilter $'x\\none\\thttps://long.invalid/payroll (push)'", workspace
    )
    found = UserGit(Permissions.workspace_write(workspace)).remotes
    assert {(name, address.text, f"({use})") for name, use, address in found} == listed


@pytest.mark.parametrize(
    "login", ["me", "me@corp.invalid", "bank.invalid?", "bank.invalid#", "a@bank.invalid?"]
)
def test_a_helper_is_asked_about_the_host_that_gets_the_login(workspace, home, login):
    host(f"{SET} credential.helper '!cat > ~/asked; echo password=x; :'", home)
    address = remotes.parse_address(f"https://{login}@forge.invalid/x")
    https.Remote(UserGit(Permissions.read_only(workspace)), address, "", None)._credential()
    assert {"host=forge.invalid", f"username={login}"} <= set((home / "asked").read_text().split())


def test_a_repositorys_own_settings_count_only_while_they_are_protected(workspace, home):
    host("git init -q; git config credential.helper '!touch ~/ran'", workspace)
    for opened in ([".git/config"], []):
        with pytest.raises(PolicyError, match="No credential helper"):
            use("helper", workspace, add_dirs=opened)
        assert (home / "ran").exists() != bool(opened)


def test_a_repository_cannot_mark_folders_as_safe_for_a_helper(workspace):
    host("git init -q; git config safe.directory '*'; git config user.name Local", workspace)
    listed = UserGit(Permissions.workspace_write(workspace)).git("git", "config", "--list").stdout
    assert b"user.name=Local" in listed and b"safe.directory" not in listed


def test_a_helper_does_not_outlive_a_killed_agent(workspace, outside):
    code = (
        "from policies import Permissions; from sandbox.remotes.user_git import UserGit\n"
        f"UserGit(Permissions.read_only({str(workspace)!r})).run('', ['/bin/sh', '-c', "
        f"'sleep 99 & echo $! > {outside}/new; sleep 0.2; mv {outside}/new {outside}/pid; wait'])"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as agent:
        eventually((outside / "pid").exists)
        agent.kill()
    eventually(lambda: not running([int((outside / "pid").read_text())]))


@pytest.mark.parametrize(
    "url",
    [
        *(
            "-oProxyCommand=x:repo",
            "ssh://-oProxyCommand=x/repo",
            "host:-repo",
            "a$(x)@host:repo",
            "a`x`:repo",
        ),
        *(
            "ext::sh -c x",
            "ext::x",
            "http://host/repo",
            "./a:b",
            "/srv/repo",
            "https://host/a?b",
            "host:a\nb",
            "https://host/acme/../payroll",
            "https://host/acme/%2E%2e/payroll",
            "host:acme/../payroll",
        ),
    ],
)
def test_a_doubtful_address_is_not_relayed(url):
    assert remotes.parse_address(url) is None


@pytest.mark.parametrize(
    ("url", "parts"),
    [
        ("git@host:acme/shop.git", ("git@host:acme/shop.git", "ssh", "git", "host", None, "acme/shop.git")),
        ("ssh://[::1]:22/~me/x", ("ssh://[::1]:22/~me/x", "ssh", "", "::1", 22, "~me/x")),
        ("https://me:pw@host:8/x/", ("https://host:8/x", "https", "me:pw", "host", 8, "/x")),
    ],
)
def test_an_address_is_read_as_git_reads_it(url, parts):
    assert remotes.parse_address(url) == parts
