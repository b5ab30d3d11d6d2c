"""What is decided before a container starts. No engine is needed: a script stands in for its client."""

import csv
import json
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies import Permissions
from policies.permissions import Limits
from sandbox import SandboxError
from sandbox.backends.docker import arguments, engine, image, mounts
from sandbox.backends.docker.engine import Client, Engine
from sandbox.backends.docker.mounts import Bind
from tests.conformance.steps import write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the backend refuses other systems")

CLIENT = Client("/absent/docker", {})
DOCKER = Engine(CLIENT, podman=False, rootless=False, controllers=frozenset({"memory", "pids"}))
LOCAL = {"KernelVersion": os.uname().release, "MemoryLimit": True, "PidsLimit": False}


def command(engine=DOCKER, binds=()):
    options = {"temp_volume": "v:/tmp", "network": "none", "limits": Limits(1 << 30, 100)}
    return arguments.run(engine, name="n", image="i", command=["python3"], binds=binds, **options)


def client_in(folder, info=LOCAL):
    write(folder, {"docker": f"#!/bin/sh\nexport -p > {folder}/ran\necho '{json.dumps(info)}'\n"})
    (folder / "docker").chmod(0o755)
    return folder / "docker"


@pytest.fixture(autouse=True)
def no_real_engine(monkeypatch, outside):
    monkeypatch.setattr(engine, "_FOLDERS", (str(outside),))
    for name in ("AGENT_CONTAINER_ENGINE", "DOCKER_HOST"):
        monkeypatch.delenv(name, raising=False)


@given(st.text(st.sampled_from("a,:=\"' \n\\é-"), max_size=12), st.booleans())
def test_a_path_is_one_field_of_one_argument(name, writable):
    path = f"/{name}x"
    (mount,) = set(command(binds=[Bind(path, path, writable)])) - set(command())
    (fields,) = csv.reader([mount.removeprefix("--mount=")])
    assert fields == ["type=bind", f"source={path}", f"target={path}", *["readonly"] * (not writable)]


@pytest.mark.parametrize("path", ["/a\udcff", "/a\r\nb", "/a "])
def test_a_path_that_an_engine_would_alter_is_refused(path):
    with pytest.raises(SandboxError, match="Rename it"):
        command(binds=[Bind(path, path, True)])


def test_a_rootless_engine_runs_as_its_root_and_is_asked_only_for_limits_that_it_has():
    host = {"kernel": os.uname().release, "security": {"rootless": True}, "cgroupControllers": ["pids"]}
    old, new = (engine.describe(CLIENT, {"host": host | {"cgroupVersion": v}}) for v in ("v1", "v2"))
    assert old.podman and "--user=0:0" in command(old)
    assert set(command(new)) - set(command(old)) == {"--pids-limit=116"}
    assert f"--memory={(1 << 30) + (128 << 20)}" in command()


def test_podman_gets_its_own_shared_memory_and_no_secrets_unless_that_path_is_granted():
    def covered(*arguments):
        return {word.partition(":")[0] for word in command(*arguments) if word.startswith("--tmpfs=")}

    podman = DOCKER._replace(podman=True)
    assert covered(podman) == {"--tmpfs=/dev/shm", "--tmpfs=/run/secrets"} and not covered(DOCKER)
    assert covered(podman, [Bind("/run/secrets", "/run/secrets", False)]) == {"--tmpfs=/dev/shm"}


def test_the_client_comes_from_a_system_folder_and_gets_no_secret(workspace, outside, monkeypatch):
    client_in(workspace / "bin"), client_in(outside)
    monkeypatch.setenv("PATH", f"{workspace}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("OPENAI_API_KEY", "the-key")
    found = engine.find(Permissions.workspace_write(workspace))
    assert found.client.program == str(outside / "docker") and found.controllers == {"memory"}
    assert not (workspace / "bin/ran").exists()
    seen = (outside / "ran").read_text()
    assert "HOME" in seen and "the-key" not in seen and f"{workspace}/bin" not in seen


@pytest.mark.parametrize("name", ["DOCKER_CONFIG", "CONTAINERS_CONF", "XDG_CONFIG_HOME"])
def test_a_client_reads_no_settings_that_a_command_could_write(workspace, outside, home, monkeypatch, name):
    client_in(outside)

    def passed(value, root=workspace):
        monkeypatch.setenv(name, str(value))
        return name in engine.find(Permissions.workspace_write(root)).client.environment

    assert passed(outside / "settings") and passed(home / ".settings", home)
    assert not passed(workspace / ".settings") and not passed(home / "settings", home)


@pytest.mark.parametrize("mode", ["read-only", "workspace-write"])
def test_a_client_in_the_workspace_never_runs_by_name_or_through_a_link(
    workspace, outside, monkeypatch, mode
):
    (outside / "docker").symlink_to(client_in(workspace))
    for chosen in ("docker", str(workspace / "docker")):
        monkeypatch.setenv("AGENT_CONTAINER_ENGINE", chosen)
        with pytest.raises(SandboxError, match="Install Docker"):
            engine.find(Permissions.for_mode(mode, workspace))
    assert not (workspace / "ran").exists()


@pytest.mark.parametrize(
    "info", [{"KernelVersion": "6.1.0-other"}, LOCAL | {"OperatingSystem": "Docker Desktop"}]
)
def test_an_engine_on_another_kernel_is_refused(workspace, outside, info):
    client_in(outside, info)
    with pytest.raises(SandboxError, match="this machine's own kernel"):
        engine.find(Permissions.read_only(workspace))


def test_a_remote_engine_is_refused_without_being_asked(workspace, outside, monkeypatch):
    client_in(outside)
    monkeypatch.setenv("DOCKER_HOST", "ssh://build.example.com")
    with pytest.raises(SandboxError, match="DOCKER_HOST is not a unix socket"):
        engine.find(Permissions.read_only(workspace))
    assert not (outside / "ran").exists()


def test_an_option_is_no_image():
    with pytest.raises(SandboxError, match="not the name of an image"):
        image.obtain(CLIENT, "--privileged", print)


def test_only_what_exists_is_mounted_and_the_way_to_it_is_pinned(workspace, outside, home):
    write(workspace, {"a/b/key": "", "vault/open": "", "vault/shut": ""}), write(home, {".ssh/id": ""})
    (workspace / "link").symlink_to(outside)
    permissions = Permissions.workspace_write(
        workspace, hide=["a/b/key", "vault", "absent"], allow_read=["vault/open"]
    )
    permissions = permissions._replace(protected=(*permissions.protected, str(workspace / "link")))
    kinds = mounts.make_plan(mounts.narrow(permissions)).kinds
    assert [(os.path.relpath(path, workspace), kind) for path, kind in kinds.items()] == [
        *((".", "write"), ("a", "write"), ("a/b", "write"), ("a/b/key", "hide")),
        *(("vault", "hide"), ("vault/open", "read")),
    ]


def test_the_whole_machine_cannot_be_shared(workspace):
    with pytest.raises(SandboxError, match="the whole of /"):
        mounts.make_plan(mounts.narrow(Permissions.workspace_write(workspace, add_dirs=["/"])))
