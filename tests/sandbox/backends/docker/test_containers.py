"""What is particular to containers, against a real engine. The conformance suite has the rest."""

import json
import os
import socket
import subprocess
import sys

import pytest

from policies.permissions import Grant
from sandbox import SandboxError
from sandbox.backends.docker import mounts
from tests.conformance.steps import eventually, fetch, host, probe, refused, serve, works, write


def sandbox_name(home):
    (name,) = os.listdir(home / ".agent/containers")
    return name


def leftovers(engine, name):
    listings = engine("ps", "--all", "--format", "{{.Names}}") + engine("volume", "ls", "--quiet")
    return [found for found in listings.split() if found.startswith(name)]


def test_the_container_is_hardened_and_its_record_holds_no_variable(start, engine, home, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "passed-on-purpose")
    proxies = {"default": {"httpProxy": "http://me:proxy-password@proxy.example.com"}}
    write(home, {".docker/config.json": json.dumps({"proxies": proxies})})
    box = start(pass_env=["MY_TOKEN"], max_memory="256M", max_processes=50)
    assert works(box, "echo $MY_TOKEN") == "passed-on-purpose"
    record = engine("inspect", f"{sandbox_name(home)}-1")
    assert "passed-on-purpose" not in record and "proxy-password" not in record
    settings = json.loads(record)[0]["HostConfig"]
    assert (settings["NetworkMode"], settings["ReadonlyRootfs"]) == ("none", True)
    status = dict(
        line.split(":\t") for line in works(box, "grep -E 'Cap|NoNew' /proc/self/status").split("\n")
    )
    assert int(status["CapBnd"], 16) == 0 and status["NoNewPrivs"] == "1"
    assert works(box, "ls /sys/class/net") == "lo"


def test_new_files_belong_to_the_user_who_has_a_name(start, workspace):
    assert works(start(), "touch new; whoami") in ("root", "user")
    assert (workspace / "new").stat().st_uid == os.geteuid()


def test_a_timeout_kills_inside_the_container(start, workspace):
    box = start()
    with pytest.raises(subprocess.TimeoutExpired):
        box.run("setsid sleep 300 & sleep 300; touch marker", timeout=0.3)
    assert works(box, "cat /proc/[0-9]*/comm | grep -c sleep || true") == "0"
    assert not (workspace / "marker").exists()


def test_odd_names_stay_text_and_nothing_is_added_to_the_workspace(start, workspace):
    odd = workspace / "a,readonly=false,b:ro \"q\" 'é' \\ $x\nz"
    write(odd, {"x,y/.env": "secret"})
    before = set(workspace.rglob("*"))
    box = start(odd, hide=["absent/key"])
    assert box.run("cat x,y/.env").stdout.startswith(b"masked-by-sandbox")
    works(box, "touch x,y/new")
    box.close()
    assert set(workspace.rglob("*")) - before == {odd / "x,y/new"}


def test_the_hosts_other_files_are_absent_until_granted_and_the_permissions_say_so(start, outside):
    write(outside, {"file": "text"})
    box = start()
    (denial,) = box.run(["cat", outside / "file"]).denials
    assert box.permissions.blocks_read(str(outside / "file")) and "image" in box.enforcement.notes[0]
    assert works(box, f"cat {outside}/file", grants=[denial.grant]) == "text"


def test_a_variable_that_leads_to_an_absent_host_path_is_dropped(start, workspace, outside, monkeypatch):
    monkeypatch.setenv("JAVA_HOME", str(outside))
    monkeypatch.setenv("DATA", str(workspace))
    assert works(start(), "echo ${JAVA_HOME-unset} $DATA") == f"unset {workspace}"


def test_git_sees_the_whole_checkout_and_a_linked_identity(start, workspace, home):
    write(workspace, {"top": "", "part/file": ""})
    host("git init -q; git add .; git commit -qm first", workspace)
    (home / ".gitconfig").rename(home / "dotfile")
    (home / ".gitconfig").symlink_to("dotfile")
    box = start(workspace / "part")
    assert works(box, "git status --short; git config user.name") == "Test"
    assert box.run("echo x > ../top").returncode == 1


@pytest.mark.parametrize("abi", ["", "0"], ids=["this-kernel", "no-landlock"])
def test_a_host_socket_in_a_shared_folder_stays_closed(start, workspace, monkeypatch, abi):
    monkeypatch.setenv("AGENT_LANDLOCK_ABI", abi)
    monkeypatch.chdir(workspace)
    box = start()
    connect = "socket.socket(socket.AF_UNIX).connect('{}')"
    with socket.socket(socket.AF_UNIX) as service:
        service.bind("host")
        service.listen()
        host(probe(connect.format("host")), workspace)
        refused(box, probe(connect.format("host")))
    works(
        box, probe("s = socket.socket(socket.AF_UNIX); s.bind('own'); s.listen(); " + connect.format("own"))
    )


def test_a_server_and_the_temp_folder_outlast_a_grant(start, outside):
    box = start()
    url = serve(box)
    works(box, "echo kept > /tmp/note")
    box.update(box.permissions.with_grants([Grant("write", str(outside))]))
    assert works(box, f"touch {outside}/new; {fetch(url)} > /dev/null; cat /tmp/note") == "kept"


def test_retired_containers_go_at_once_and_later_ones_share_the_network(start, engine, outside, home):
    box = start()
    name, network = sandbox_name(home), works(box, "readlink /proc/self/ns/net")
    for number in range(4):
        (folder := outside / str(number)).mkdir()
        box.update(box.permissions.with_grants([Grant("write", str(folder))]))
        assert works(box, "readlink /proc/self/ns/net") == network
    eventually(lambda: sorted(leftovers(engine, name)) == [name, f"{name}-5"])
    box.close()
    assert not leftovers(engine, name)


def test_a_server_outlasts_what_commands_themselves_create(start):
    box = start()
    url = serve(box)
    for step in ("git init -q", "echo A=1 > .env", "git init -q inner", "git commit -q --allow-empty -m x"):
        works(box, step)
        works(box, fetch(url))


def test_a_killed_container_is_replaced_with_its_proxy(start, engine, home):
    box = start()
    engine("kill", f"{sandbox_name(home)}-1")
    engine_port = "int(os.environ['https_proxy'].rpartition(':')[2])"
    works(box, probe(f"socket.create_connection(('127.0.0.1', {engine_port}))"))


def test_a_folder_swapped_while_the_container_starts_is_noticed(start, workspace, outside, monkeypatch):
    write(workspace, {"inner/.env": ""}), write(outside, {".env": ""})
    real = mounts.binds

    def swap_after_planning(*arguments):
        (workspace / "inner").rename(workspace / "moved")
        (workspace / "inner").symlink_to(outside)
        return real(*arguments)

    monkeypatch.setattr(mounts, "binds", swap_after_planning)
    with pytest.raises(SandboxError, match="changed while the container started"):
        start()


OWNER = """
import sys, time
from policies import Permissions
from sandbox import Sandbox
box = Sandbox(Permissions.workspace_write(sys.argv[1]), backend="docker")
box.run("setsid sleep 300 > /dev/null 2>&1 &")
print("ready", flush=True)
time.sleep(300)
"""


@pytest.mark.parametrize("moment", ["running", "starting"])
def test_nothing_outlives_a_killed_owner(engine, workspace, home, moment):
    folder = home / ".agent/containers"
    with subprocess.Popen([sys.executable, "-c", OWNER, workspace], stdout=subprocess.PIPE) as owner:
        try:
            eventually(lambda: list(folder.glob("*/*/log")))
            name = sandbox_name(home)
            if moment == "running":
                assert owner.stdout.readline() == b"ready\n"
                assert len(leftovers(engine, name)) == 2
        finally:
            owner.kill()
    eventually(lambda: not os.listdir(folder) and not leftovers(engine, name))


def test_the_default_image_is_built_once_from_the_chosen_base_with_progress(start, engine, monkeypatch):
    base = f"agent-test-base:{os.getpid()}"
    engine("tag", "debian:bookworm-slim", base)
    monkeypatch.setenv("AGENT_CONTAINER_BASE", base)
    first, second = [], []
    start(on_notice=first.append).close()
    start(on_notice=second.append).close()
    engine("rmi", "--no-prune", base, first[0].split()[3].rstrip("."))
    assert first[0].startswith("Building the image") and len(first) > 2 and not second


def test_a_named_image_gives_its_programs_and_variables_and_must_have_python(start, engine, tmp_path):
    def build(name, steps):
        write(tmp_path, {f"{name}/Dockerfile": f"FROM debian:bookworm-slim\n{steps}"})
        engine("build", f"--tag=agent-test:{name}", tmp_path / name)
        return f"agent-test:{name}"

    tools = build(
        "tools", 'ENV PATH=/tools:$PATH\nRUN mkdir /tools && cp /bin/echo /tools/tool\nENTRYPOINT ["false"]'
    )
    assert works(start(image=tools), "tool ran") == "ran"
    with pytest.raises(SandboxError, match="needs python3"):
        start(image=build("bare", "RUN rm /usr/bin/python3"))
