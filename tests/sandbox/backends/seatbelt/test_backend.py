"""The backend around the profile. A script stands in for sandbox-exec, so this shows no confinement."""

import json
import os
import subprocess
import sys

import pytest

from policies import Permissions
from sandbox import Sandbox, SandboxError
from sandbox.backends import registry
from sandbox.backends.seatbelt import backend, self_test
from sandbox.backends.seatbelt.profile import Profile, kernel_path
from tests.conformance.steps import eventually, fetch, host, works, write
from tests.sandbox.backends.seatbelt.evaluator import Seatbelt
from tests.support.servers import Site

PASS_THROUGH = """
import json, os, sys
end = sys.argv.index("--")
with open(sys.argv[0] + ".json", "w") as file:
    json.dump(sys.argv[1:end], file)
os.execv(sys.argv[end + 1], sys.argv[end + 1 :])
"""


@pytest.fixture
def sandbox_exec(outside, monkeypatch):
    path = outside / "sandbox-exec"
    monkeypatch.setattr(backend, "SANDBOX_EXEC", str(path))
    monkeypatch.setattr(os, "confstr", lambda name: f"{outside}/{name}/")
    monkeypatch.setitem(registry.BACKENDS, "seatbelt", (registry.BACKENDS["seatbelt"][0], ("linux",)))

    def install(code):
        path.write_text(f"#!{sys.executable} -IS\n{code}")
        path.chmod(0o755)
        return path

    return install


def start(workspace, **options):
    return Sandbox(Permissions.workspace_write(workspace, **options), backend="seatbelt").start()


def test_a_profile_that_does_not_confine_is_found_out_before_any_command(sandbox_exec, workspace):
    sandbox_exec(PASS_THROUGH)
    with pytest.raises(SandboxError) as refusal:
        start(workspace)
    # Some kernels refuse TIOCSTI by themselves.
    for name in {name for name, _ in self_test.PROBES[1:]} - {"terminal"}:
        assert f"--without {name}" in str(refusal.value)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import sys; sys.exit('sandbox-exec: sandbox_apply: Operation not permitted')", "cannot nest"),
        ("import sys; sys.exit('sandbox-exec: unbound variable: x')", "did not run: .*unbound variable"),
        ("pass", "did not run"),
        (f"print('probe started' * {len(self_test.PROBES)})", "could not write in the workspace"),
    ],
    ids=["nested", "invalid", "silent", "denies-all"],
)
def test_a_check_that_cannot_run_refuses_with_its_cause(sandbox_exec, workspace, code, message):
    sandbox_exec(code)
    with pytest.raises(SandboxError, match=message):
        start(workspace)


def test_without_sandbox_exec_it_says_what_it_needs(sandbox_exec, workspace):
    with pytest.raises(SandboxError, match="needs macOS"):
        start(workspace)


@pytest.mark.skipif(sys.platform != "linux", reason="uses 127.0.0.2")
def test_commands_run_under_a_profile_for_the_surveyed_workspace(sandbox_exec, workspace, monkeypatch):
    monkeypatch.setattr(self_test, "failures", lambda wrap: {})
    record = sandbox_exec(PASS_THROUGH).with_suffix(".json")
    write(workspace, {"deep/.env": "secret"})
    host("git init -q", workspace)
    with Site() as site, start(workspace, allow_hosts=[site.address]) as box:
        assert works(box, fetch(site.url)) == "hello"
        temp, proxy, cache = works(box, "echo $TMPDIR ${https_proxy##*:} $HOME").split()
        works(box, "mkdir -p $TMPDIR/a/b; chmod 0 $TMPDIR/a/b $TMPDIR/a")
    _, text, *parameters = json.loads(record.read_text())
    kernel = Seatbelt(Profile(text, dict(word[2:].split("=", 1) for word in parameters)))
    assert not kernel.allows("file-read-data", kernel_path(f"{workspace}/deep/.env"))
    assert not kernel.allows("file-write-create", kernel_path(f"{workspace}/.git/commondir"))
    assert all(
        kernel.allows("file-write-create", kernel_path(f"{folder}/new"))
        for folder in (workspace, temp, cache)
    )
    assert kernel.allows("network-outbound", f"localhost:{proxy}", side="remote")
    assert not os.path.exists(temp)


def test_the_profile_closes_the_home_but_for_what_shows_through(sandbox_exec, workspace, home, monkeypatch):
    monkeypatch.setattr(self_test, "failures", lambda wrap: {})
    record = sandbox_exec(PASS_THROUGH).with_suffix(".json")
    shown, closed = [".nvm/nvm.sh", ".cache/pip/a"], ["notes", ".cache/mail/a", ".gitconfig"]
    write(home, dict.fromkeys([*shown, *closed[:2]], ""))
    with start(workspace) as box:
        assert works(box, "git config user.name; echo $NVM_DIR") == f"Test\n{home}/.nvm"
    _, text, *parameters = json.loads(record.read_text())
    kernel = Seatbelt(Profile(text, dict(word[2:].split("=", 1) for word in parameters)))
    paths = {name: kernel_path(f"{home}/{name}") for name in (*shown, *closed)}
    assert [name for name, path in paths.items() if kernel.allows("file-read-data", path)] == shown
    assert not any(kernel.allows("file-write-data", path) for path in paths.values())


def test_a_waiver_that_opens_the_loopback_is_not_reported_as_kept(sandbox_exec, workspace, monkeypatch):
    monkeypatch.setattr(self_test, "failures", lambda wrap: {})
    sandbox_exec(PASS_THROUGH)
    with start(workspace, without=["host-loopback"]) as box:
        assert {"host-loopback", "host-sockets"} & box.enforcement.protections == {"host-sockets"}


def test_the_temp_folder_goes_when_its_owner_is_killed(tmp_path):
    folder = tmp_path / "private"
    owner = f"""
import os, signal
from sandbox.ipc import interpreter
_, lifeline = interpreter.start("sandbox.backends.cleanup", ([{str(folder)!r}], [], {{}}))
interpreter.await_ready(lifeline)
os.symlink({str(tmp_path / "home")!r}, {str(folder / "link")!r})
os.kill(os.getpid(), signal.SIGKILL)
"""
    mode = (tmp_path / "home").stat().st_mode
    assert subprocess.run([sys.executable, "-c", owner]).returncode == -9
    eventually(lambda: not folder.exists())
    assert (tmp_path / "home").stat().st_mode == mode and (tmp_path / "home/.gitconfig").exists()
