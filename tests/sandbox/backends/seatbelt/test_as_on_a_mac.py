"""The whole agent, with Linux's calls removed and a stand-in for sandbox-exec.

This tests our Python, and not Seatbelt: the stand-in confines nothing, so the profiles are read instead.
The other tests run in a Python of their own, which the last one starts.
"""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from policies import Grant, Permissions
from sandbox import Sandbox, SandboxError
from sandbox.backends.seatbelt.profile import Profile, kernel_path
from tests.conformance.steps import fetch, host, works, write
from tests.sandbox.backends.seatbelt.evaluator import Seatbelt
from tests.support.driver import ROOT, envelope
from tests.support.responses import call, patch
from tests.support.servers import Site

PRETENDING = "tests.support.darwin" in sys.modules
LINUX_ONLY = ("broker", "kernel", "backends.linux", "backends.landlock", "backends.docker")
# Tests of other parts, which pass without a kernel that confines.
BORROWED = (
    "tests/agent/test_git_remotes.py::test_a_push_takes_one_question_and_is_recorded",
    "tests/agent/test_credentials.py::test_a_grant_only_reads_in_plan_mode_and_ends_when_revoked",
    "tests/agent/test_subagents.py::test_they_run_side_by_side_and_only_their_answers_come_back",
)


def allows(operation, path, **facts):
    """By the newest profile."""
    lines = Path(os.environ["AGENT_HOME"], "profiles.jsonl").read_text().splitlines()
    _, text, *parameters = json.loads(lines[-1])
    kernel = Seatbelt(Profile(text, dict(word[2:].split("=", 1) for word in parameters)))
    return kernel.allows(operation, kernel_path(str(path)), **facts)


@pytest.fixture
def agent_home(home):
    (home / ".agent").mkdir(mode=0o700)


@pytest.mark.usefixtures("agent_home")
class TestAsOnAMac:
    __test__ = PRETENDING

    def test_every_module_imports(self):
        for package in map(importlib.import_module, ("agent", "policies", "sandbox")):
            for _, name, _ in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                if not name.startswith(tuple(f"sandbox.{part}." for part in LINUX_ONLY)):
                    importlib.import_module(name)

    def test_a_thread_outlives_grants_and_new_secrets_and_is_undone(self, driver, workspace, outside):
        host("git init -q; echo old > file; git add file; git commit -qm first", workspace)
        grant = {"permissions": {"write": [str(outside)]}, "justification": "for the test"}
        driver.open()
        assert not allows("file-write-create", outside / "new")
        for scope in ("once", "thread"):
            (output,) = driver.turn(
                call("shell", command=f"touch {outside}/{scope}", **grant), answers=[scope]
            )
            assert output.startswith("Exit code: 0")
            assert allows("file-write-create", outside / "new")
        write(workspace, {".env": "TOKEN=abc123def456"})
        host("git config user.name Other", workspace)
        edit = envelope("*** Update File: file", "@@", "-old", "+new")
        driver.turn(patch(edit), call("shell", command="echo made > made"))
        assert not allows("file-read-data", workspace / ".env")
        assert (workspace / "file").read_text() == "new\n" and b"+made" in driver.session.changes.diff()
        driver.session.changes.undo(None, confirm=lambda *_: True)
        assert (workspace / "file").read_text() == "old\n" and not (workspace / "made").exists()
        assert driver.session.policy.enforcement.backend == "seatbelt"

    def test_a_host_is_asked_for_while_the_connection_waits(self, driver):
        with Site() as site:
            (output,) = driver.turn(call("shell", command=fetch(site.url)), answers=["once"])
        assert "hello" in output and [question.kind for question in driver.questions] == ["host"]

    def test_the_folders_that_apples_tools_use_are_private(self, workspace):
        with Sandbox(Permissions.workspace_write(workspace)) as box:
            suffix, go = works(box, "echo $DIRHELPER_USER_DIR_SUFFIX $GOCACHE").split()
            assert "-Djava.net.preferIPv4Stack=true" in works(box, "echo $JAVA_TOOL_OPTIONS")
            shared = [Path(os.confstr(name)) for name in (65537, 65538)]
            assert all((folder / suffix).is_dir() for folder in shared) and allows(
                "file-write-create", f"{go}/a"
            )
            assert all(allows("file-write-create", folder / suffix / "a") for folder in shared)
            assert not any(allows("file-read-data", folder / "another-programs") for folder in shared)
        assert not any((folder / suffix).exists() for folder in shared)

    @pytest.mark.parametrize(
        "script",
        [
            "echo 'Error: listen EPERM: operation not permitted 0.0.0.0:3000'",
            "echo 'listen tcp :3000: bind: operation not permitted'",
            "echo 'curl: (7) Failed to connect to localhost port 3000 after 0 ms'",
            ": connect localhost:3000; echo 'PermissionError: [Errno 1] Operation not permitted'",
        ],
    )
    def test_a_blocked_port_is_a_denial(self, workspace, script):
        with Sandbox(Permissions.read_only(workspace)) as box:
            assert [denial.grant for denial in box.run(f"{script}; false").denials] == [Grant("port", "3000")]
            assert not box.run(f"{script}; false", grants=[Grant("port", "3000")]).denials
            assert allows("network-inbound", "localhost:3000", side="local")

    def test_a_socket_grant_opens_that_socket_alone(self, workspace, outside):
        with Sandbox(Permissions.read_only(workspace)) as box:
            assert not allows("network-outbound", outside / "s", side="remote")
            box.update(box.permissions.with_grants([Grant("socket", f"{outside}/s")]))
            assert allows("network-outbound", outside / "s", side="remote")
            assert not allows("network-outbound", outside / "other", side="remote")

    def test_the_docker_backend_says_what_to_do_instead(self, workspace):
        with pytest.raises(SandboxError, match="run the whole agent in a container"):
            Sandbox(Permissions.read_only(workspace), backend="docker").start()


@pytest.mark.slow
@pytest.mark.skipif(PRETENDING or sys.platform != "linux", reason="it starts the others, on Linux")
def test_the_agent_works_as_on_a_mac(tmp_path):
    options = ["-q", "-p", "tests.support.darwin", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/t"]
    command = [sys.executable, "-m", "pytest", *options, f"{__file__}::TestAsOnAMac", *BORROWED]
    environment = os.environ | {"AGENT_TEST_BACKEND": "seatbelt"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-8000:] + done.stderr
