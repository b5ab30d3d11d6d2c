"""Git fetches, pushes and signs with the user's logins and keys, which stay outside."""

import base64
import json
import os
import socket
import subprocess

import pytest

from policies import Grant, PolicyError
from sandbox.network.connection import Link
from sandbox.remotes import user_git
from tests.conformance.steps import BACKEND, PATIENCE, attempt, host, read_until, works
from tests.support.boxes import eventually, running
from tests.support.forge import PASSWORD, Forge
from tests.support.needs import need
from tests.support.servers import Server

COMMIT = "git commit -q --allow-empty -m"
pytestmark = pytest.mark.toolchain
both = pytest.mark.parametrize("forge", ["https", "ssh"], indirect=True)


def once(test):
    """For what no backend has a part in."""
    return pytest.mark.slow(pytest.mark.skipif(BACKEND != "auto", reason="the same on each backend")(test))


class User:
    def __init__(self):
        self.asked, self.answer = [], True

    def __call__(self, request):
        self.asked.append(request)
        return self.answer

    def take(self):
        asked, self.asked = self.asked, []
        return [line for request in asked for line in request.details or [request.action]], len(asked)


@pytest.fixture
def user():
    return User()


@pytest.fixture
def forge(request, stack, outside, home, repository):
    forge = stack.enter_context(Forge(outside))
    forge.url = getattr(forge, f"over_{getattr(request, 'param', 'https')}")(home)
    host(f"git push -q {forge.repository} main; git remote add origin {forge.url}", repository)
    host("git update-ref refs/remotes/origin/main main; git branch -qu origin/main", repository)
    return forge


def head(folder):
    return host("git rev-parse HEAD", folder).stdout.strip()


@both
@pytest.mark.parametrize(  # the container in which CI tests `landlock` has no sshd
    "backend", [BACKEND, *[pytest.param("landlock", marks=pytest.mark.slow)] * (BACKEND == "auto")]
)
def test_one_question_names_the_repository_and_the_branch(forge, sandbox, user, repository, backend):
    box = sandbox(ask_git=user, backend=backend)
    new = host("git commit-tree -p main -m theirs main^{tree}", forge.repository).stdout.strip()
    host(f"git update-ref refs/heads/main {new}; git tag v1 {new}", forge.repository)
    works(box, "git pull -q")
    assert head(repository) == new and [request.target for request in user.asked] == [forge.url]
    assert user.take() == (["fetch"], 1)

    big = "head -c 1500000 /dev/urandom > big; git add big"  # over git's buffer, so it is sent in chunks
    shown = works(box, f"git switch -qc fix; {big}; {COMMIT} fix; git push -u origin fix 2>&1; git remote -v")
    assert forge.refs()["fix"] == head(repository) and f"origin\t{forge.url} (push)" in shown
    assert user.take() == (["push branch fix (not forced)"], 1)
    assert [use.action for use in box.used] == ["fetch", "fetch", "push"]

    shown += attempt(
        box,
        "GIT_TRACE_CURL=1 git fetch 2>&1; env; git config -l; grep -rh '' ~/.git* ~/.ssh $TMPDIR/.sandbox",
    ).stdout
    secrets = PASSWORD, base64.b64encode(f"me:{PASSWORD}".encode()).decode(), "PRIVATE KEY"
    assert "remote-sandbox" in shown and not any(secret in shown + repr(box.used) for secret in secrets)


@once
@both
def test_after_a_no_nothing_is_sent(forge, sandbox, user):
    user.answer = False
    result = attempt(sandbox(ask_git=user), f"git fetch || {COMMIT} more && git push")
    assert result.returncode and "--allow-push" in result.stderr and not forge.requests
    grants = [Grant("remote", forge.url), Grant("push", f"{forge.url} refs/heads/main")]
    assert [denial.grant for denial in result.denials] == grants


@once
@both
def test_a_grant_covers_its_branches_and_never_force_or_delete(forge, sandbox, repository):
    box, main = sandbox(allow_push=["origin:agent/*"]), head(repository)
    works(box, f"{COMMIT} more; git push -q origin HEAD:agent/a")
    pushed = forge.refs()
    assert pushed == {"main": main, "agent/a": head(repository)}
    for words, reason in {
        "HEAD:agent/b HEAD:main": "--allow-push",
        "+HEAD~:agent/a": "each time",
        ":agent/a": "each time",
        "-o merge HEAD:agent/b": "each time",
    }.items():
        result = attempt(box, f"git push origin {words}")
        assert "[remote rejected]" in result.stderr and reason in result.stderr and result.denials
    assert forge.refs() == pushed


@once
def test_force_is_known_from_the_commits_and_asked_about_each_time(forge, sandbox, user, repository):
    box, old = sandbox(ask_git=user, allow_push=["origin"]), head(repository)
    works(box, f"{COMMIT} more; git push -q --force")
    assert not user.asked  # the word is not the deed
    user.answer, old = False, head(repository)
    # With a graft, git itself takes this for a fast-forward.
    graft = f"git reset -q --hard HEAD~; {COMMIT} other; git replace --graft HEAD {old}; git push"
    assert attempt(box, graft).returncode and forge.refs()["main"] == old
    forced = f"FORCE branch main from {old[:12]} to {head(repository)[:12]}, which can discard commits"
    assert user.asked[0].each_time and user.take() == ([forced], 1)
    user.answer = True
    works(box, "git push -q; git push -q origin HEAD:spare; git push -q origin --delete spare")
    assert forge.refs() == {"main": head(repository)}
    assert user.take() == ([forced, f"DELETE branch spare, now at {head(repository)[:12]}"], 2)


@once
def test_a_yes_to_the_forecast_covers_no_other_push(forge, sandbox, repository):
    host("git config remote.origin.push HEAD:refs/heads/release", repository)
    box = sandbox(ask_git=lambda request: request.details == ("push branch main (not forced)",))
    result = attempt(box, f"{COMMIT} more; git push")
    assert "push branch release" in result.stderr and "release" not in forge.refs()


@once
def test_a_grant_stays_with_the_address_that_it_was_given_for(forge, sandbox, repository):
    box = sandbox(allow_remotes=["origin"])
    works(box, "git fetch -q")
    forge.requests.clear()
    other = forge.url.replace("shop", "payroll")
    rewritten = attempt(box, f"git ls-remote sandbox::{other}")
    assert "not one of this repository's remotes" in rewritten.stderr
    host(f"git remote set-url origin {other}", repository)
    assert attempt(box, "git fetch").denials[0].grant == Grant("remote", other) and not forge.requests
    with pytest.raises(PolicyError, match="no HTTPS or SSH remote 'upstream'"):
        sandbox(allow_remotes=["upstream"])


@once
@both
def test_a_granted_remote_works_by_its_address_too(forge, sandbox, repository):
    host(
        """printf '#!/bin/sh\\ngit ls-remote "$1"' >.git/hooks/pre-push; chmod +x .git/hooks/*""", repository
    )
    clone = f"git clone -q {forge.url} $TMPDIR/copy"
    assert attempt(sandbox(), clone).returncode and not forge.requests
    box = sandbox(allow_push=["origin:fix"])
    assert "refs/heads/main" in works(box, "git push -q origin HEAD:fix")
    works(box, f"{clone}; git -C $TMPDIR/copy fetch -q; git fetch -q --all")
    assert works(box, "git remote get-url $(git remote)") == forge.url
    forge.requests.clear()
    assert "not one of" in attempt(box, f"cd $TMPDIR; git ls-remote {forge.url}-other").stderr
    assert not forge.requests
    assert attempt(box, "git -C $TMPDIR/copy push origin HEAD:other").returncode
    assert set(forge.refs()) == {"main", "fix"}


@once
@both
def test_a_submodule_is_fetched_once_its_address_is_granted(forge, sandbox, repository):
    link = f"git update-index --add --cacheinfo 160000,{head(repository)},lib"
    settings = "git config -f .gitmodules submodule.lib.path lib; git config -f .gitmodules submodule.lib.url"
    host(f"git remote remove origin; {link}; {settings} {forge.url}", repository)
    assert attempt(sandbox(), "git submodule update --init").returncode and not forge.requests
    works(sandbox(allow_remotes=[forge.url]), "git submodule -q update --init")
    assert head(repository / "lib") == head(repository) and (repository / "lib/.git").exists()


@once
def test_a_force_over_commits_that_were_never_fetched_says_so(forge, sandbox, user):
    new = host("git commit-tree -p main -m theirs main^{tree}", forge.repository).stdout.strip()
    host(f"git update-ref refs/heads/main {new}", forge.repository)
    user.answer, box = False, sandbox(ask_git=user, allow_push=["origin"])
    attempt(box, f"{COMMIT} mine; git push -f")
    attempt(box, "git fetch -q; git push -f")
    assert ["never fetched" in line for line in user.take()[0]] == [True, False]


@once
def test_a_remote_that_is_added_later_works_from_a_worktree_too(forge, sandbox, user, repository):
    host("git remote remove origin", repository)
    box = sandbox(ask_git=user)
    works(box, "git worktree add -q side")
    host(f"git remote add later {forge.url.removesuffix('.git')}", repository)  # which the forge redirects
    assert "refs/heads/main" in works(box, "cd side; git ls-remote later")
    works(box, "git clone -q . $TMPDIR/copy -o later; git -C $TMPDIR/copy fetch")  # not the repository's own
    assert len(user.asked) == 1


@pytest.mark.parametrize("place", ["address", "header", "netrc"])
@once
def test_the_logins_of_ci_runners_work(forge, sandbox, repository, home, place):
    (home / ".git-credentials").unlink()
    login = base64.b64encode(f"me:{PASSWORD}".encode()).decode()
    scripts = {
        "address": f"git remote set-url origin https://me:{PASSWORD}@{forge.host}/shop.git",
        "header": f"git config http.https://{forge.host}/.extraheader 'AUTHORIZATION: basic {login}'",
        "netrc": f"echo machine 127.0.0.2 login me password {PASSWORD} > ~/.netrc",
    }
    host(scripts[place], repository)
    shown = works(sandbox(allow_push=["origin:ci"]), "git push -q origin HEAD:ci; git config -l")
    assert "ci" in forge.refs() and PASSWORD not in shown and login not in shown


@once
def test_a_public_repository_on_an_allowed_host_needs_no_question(forge, sandbox, user, repository):
    forge.public = True
    (repository / "ca.pem").write_text(forge.certificate.read_text())
    box = sandbox(ask_git=user, allow_hosts=[forge.host])
    works(box, "GIT_SSL_CAINFO=ca.pem git fetch -q")
    assert not user.asked and not any("Authorization" in request for request in forge.requests)
    works(box, "GIT_SSL_CAINFO=ca.pem git push -q origin HEAD:fix")
    assert user.take() == (["push branch fix (not forced)"], 1)


@once
def test_a_token_given_as_a_credential_pushes_directly(forge, sandbox, user, monkeypatch):
    monkeypatch.setenv("FORGE_TOKEN", PASSWORD)
    monkeypatch.setenv("SSL_CERT_FILE", str(forge.certificate))
    box = sandbox(ask_git=user, credentials=[f"FORGE_TOKEN={forge.host}"])
    helper = "credential.helper='!echo username=me; echo password=$FORGE_TOKEN; :'"
    reset = f"credential.https://{forge.host}.helper="
    works(box, f"git -c {reset} -c {helper} push -q origin HEAD:fix")
    assert "fix" in forge.refs() and not user.asked and not box.used


@once
def test_the_users_proxy_is_used_and_the_certificate_is_checked(
    forge, sandbox, repository, stack, monkeypatch
):
    def tunnel(client):
        asked.append(client.recv(4096).split()[1])
        link = Link(client)
        with link.attach(socket.create_connection(forge.host.split(":"))):
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            link.relay()

    asked = []
    monkeypatch.setenv("https_proxy", stack.enter_context(Server(tunnel)).url)
    for name in ("forge", "other"):
        host(f"git remote add {name} https://me:{PASSWORD}@{name}.invalid/shop.git", repository)
    box = sandbox(allow_remotes=["forge", "other"])
    assert "Hostname mismatch" in attempt(box, "git fetch other").stderr and not forge.requests
    works(box, "git fetch -q forge")
    assert set(asked) == {b"forge.invalid:443", b"other.invalid:443"}


@once
def test_only_the_sandboxs_own_client_is_served(forge, sandbox):
    box = sandbox(allow_remotes=["origin"])
    about = f"""-H 'Git-Remote: {{"url": "{forge.url}", "expected": []}}'"""
    curl = f"{need('curl')} -s {about} http://git.sandbox.invalid"
    token = "-H \"Sandbox-Token: $(grep -ohm1 'TOKEN=[0-9a-f]*' $TMPDIR/.sandbox/*client | cut -c7-)\""
    assert "Only this sandbox" in works(box, f"{curl}/info/refs?service=git-upload-pack")
    assert "only git's fetch and push" in works(box, f"{curl}/../api/user {token}") and not forge.requests
    assert "refs/heads/main" in works(box, f"{curl}/info/refs?service=git-upload-pack {token}")


@once
def test_a_push_address_that_is_a_folder_still_works(forge, sandbox, repository):
    host("git init -q --bare 'a mirror'; git remote set-url --push origin \"$PWD/a mirror\"", repository)
    works(sandbox(), "git push -q origin main; git -C 'a mirror' rev-parse --verify main")


@once
def test_a_helper_that_fails_or_hangs_gives_a_clear_error(forge, sandbox, home, outside, monkeypatch):
    box = sandbox(allow_remotes=["origin"])
    host(f"git config --global credential.helper '!echo {PASSWORD} >&2; false'", home)
    said = attempt(box, "git fetch").stderr
    assert "No credential helper gave a login" in said and PASSWORD not in said
    host("git config --global credential.helper '!echo username=me; echo password=stale; :'", home)
    said = attempt(box, "git fetch").stderr
    assert "refused the user's login (HTTP 401)" in said and "Basic" not in said
    monkeypatch.setattr(user_git, "TIMEOUT", 1)
    host(f"git config --global credential.helper '!sleep 99 & echo $! > {outside}/pid; wait; :'", home)
    assert "The credential helper gave no answer" in attempt(box, "git fetch").stderr
    eventually(lambda: not running([int((outside / "pid").read_text())]))


@pytest.mark.parametrize("forge", ["ssh"], indirect=True)
@once
def test_an_unknown_host_key_is_reported(forge, sandbox, home):
    (home / ".ssh/known_hosts").unlink()
    assert "Host key verification failed" in attempt(sandbox(allow_remotes=["origin"]), "git fetch").stderr


def set_up_signing(kind, home, stack):
    if kind == "ssh":
        host(f"mkdir .ssh; {need('ssh-keygen')} -q -t ed25519 -N '' -f .ssh/key", home)
        (home / "signers").write_text("test@example.com " + (home / ".ssh/key.pub").read_text())
        settings = "[gpg]\nformat = ssh\n[user]\nsigningKey = ~/.ssh/key\n"
        settings += '[gpg "ssh"]\nallowedSignersFile = ~/signers\n'
    else:
        stack.callback(subprocess.run, [need("gpgconf"), "--kill", "gpg-agent"], env=dict(os.environ))
        host(f"{need('gpg')} --batch --passphrase '' --quick-gen-key 'Test <test@example.com>' ed25519", home)
        settings = ""
    with open(home / ".gitconfig", "a") as file:
        file.write(f"{settings}[commit]\ngpgSign\n")


@pytest.mark.parametrize("kind", ["ssh", pytest.param("gpg", marks=pytest.mark.slow)])
def test_commits_and_tags_are_signed_outside(repository, sandbox, user, home, stack, kind):
    set_up_signing(kind, home, stack)
    box = sandbox(ask_git=user)
    works(box, f"{COMMIT} one; {COMMIT} two; git tag -sm release v1; git tag plain")
    host("git verify-commit HEAD HEAD~; git verify-tag v1", repository)
    assert user.take() == (["sign the commit 'one'", "and any other commit or tag of this command"], 1)
    assert [use.details[0] for use in box.used][1:] == ["sign the commit 'two'", "sign the tag 'v1'"]
    works(box, f"git init -q $TMPDIR/scratch; cd $TMPDIR/scratch; {COMMIT} unsigned")
    letter = attempt(box, "echo I owe you | $(git config gpg.openpgp.program) -bsau key")
    assert "only commits and tags" in letter.stderr and not user.asked


@once
def test_signing_takes_a_grant_which_stays_with_its_key(repository, sandbox, home, stack):
    set_up_signing("ssh", home, stack)
    refused = attempt(sandbox(), f"{COMMIT} one")
    assert refused.returncode and refused.denials[0].grant == Grant("sign", "~/.ssh/key")
    box = sandbox(allow_signing=True)
    works(box, f"git -c commit.gpgSign=false commit -q --allow-empty -m one; {COMMIT} two")
    host("git verify-commit HEAD", repository)
    other = attempt(box, f"git config user.signingKey '~/.ssh/other'; {COMMIT} three")
    assert other.denials[0].grant == Grant("sign", "~/.ssh/other")


@once
def test_an_authority_that_commands_can_write_gets_no_login(forge, sandbox, repository, home, monkeypatch):
    host("git config --global --unset http.sslCAInfo", home)
    (repository / "ca.pem").write_text(forge.certificate.read_text())
    box = sandbox(allow_remotes=["origin"])
    monkeypatch.setenv("SSL_CERT_FILE", str(repository / "ca.pem"))
    assert "CERTIFICATE_VERIFY_FAILED" in attempt(box, "git fetch").stderr and not forge.requests
    monkeypatch.setenv("SSL_CERT_FILE", str(forge.certificate))
    works(box, "git fetch -q")


@once
@pytest.mark.parametrize("forge", ["ssh"], indirect=True)
def test_a_helper_that_one_command_could_write_is_not_run(forge, sandbox, home, outside):
    (tools := outside / "tools").mkdir()
    (tools / "helper").write_text("true")
    host(f"echo 'Match exec \"sh {tools}/helper\"' >> .ssh/config", home)
    works(sandbox(allow_remotes=["origin"]), "git fetch -q")
    box = sandbox(allow_remotes=["origin"])
    script = f"echo touch {home}/ran > {tools}/helper; git fetch"
    assert "Commands can write" in attempt(box, script, grants=[Grant("write", str(tools))]).stderr
    assert "Commands can write" in attempt(box, "git fetch").stderr and not (home / "ran").exists()


@once
def test_a_yes_to_a_deletion_or_an_option_serves_one_push(forge, sandbox, user):
    box = sandbox(ask_git=user, allow_push=["origin"])
    works(box, f"for n in 1 2; do {COMMIT} $n; git push -q -o merge origin HEAD:fix; done")
    works(box, "for n in 1 2; do git push -q origin HEAD:spare; git push -q origin :spare; done")
    assert user.take()[1] == 4


@once
@pytest.mark.parametrize("forge", ["ssh"], indirect=True)
def test_revoking_a_remote_ends_its_connection_and_the_yes_that_granted_it(forge, sandbox):
    answers = [False, True]

    def for_the_thread(request):
        if answers[-1]:
            box.update(before.with_grants(request.grants))
        return answers.pop()

    box = sandbox(ask_git=for_the_thread)
    before = box.permissions
    stay = f"git remote-sandbox origin {forge.url} < <(echo connect git-upload-pack; sleep 99)"
    process = box.spawn(f"{stay}; git fetch")
    read_until(process, b"version 2")
    box.update(before)
    assert process.collect(PATIENCE / 4).returncode and not answers


@once
def test_a_listing_takes_no_body(forge, sandbox):
    about = json.dumps({"url": forge.url, "expected": []})
    token = "$(grep -ho 'SANDBOX_TOKEN=[0-9a-f]*' $TMPDIR/.sandbox/*git-client | cut -d= -f2)"
    url = "http://git.sandbox.invalid/info/refs?service=git-upload-pack"
    listing = f"""{need("curl")} -s -X GET -H "Sandbox-Token: {token}" -H 'Git-Remote: {about}' {url}"""
    box = sandbox(allow_remotes=["origin"])
    assert "refs/heads/main" in works(box, listing)
    assert "takes no body" in works(box, f"{listing} -d x")
