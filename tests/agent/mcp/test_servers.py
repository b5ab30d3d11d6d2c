import itertools
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.mcp import tools, transports
from policies import PolicyError
from tests.conformance.steps import write
from tests.support import mcp_server
from tests.support.needs import need
from tests.support.responses import Json, ResponsesServer, Stream

FAKE = {"command": sys.executable, "args": ["-ISc", Path(mcp_server.__file__).read_text()]}
TOKEN = "token-0123456789"


def asking(servers):
    return {tool.tool for tool in servers.tools() if tool.needs_approval} & {"echo", "run"}


def over_http(body):
    request = json.loads(body or "{}")
    if "id" not in request:
        return Json(b"", 202 if body else 405)
    if request.get("params", {}).get("name") == "flood":
        return Stream(itertools.repeat(b": " + b"x" * 65536 + b"\n\n"))
    if request.get("params", {}).get("name") == "crash":
        return Stream([], "drop")
    return {"jsonrpc": "2.0", "id": request["id"], **mcp_server.answer(request)}


def test_tools_are_listed_across_pages_with_valid_sorted_names(start):
    servers = start(b=FAKE, a=FAKE | {"enabled_tools": ["echo", "run"], "disabled_tools": ["run"]})
    names = [tool.name for tool in servers.tools()]
    assert names == sorted(set(names))
    assert names[0] == "mcp__a__echo"
    assert len(names) == 1 + len(mcp_server.TOOLS)
    assert [servers.use(name).output for name in ("a.b", "a_b")] == ["a.b", "a_b"]


@given(st.lists(st.tuples(st.text("a_.é", max_size=4), st.text("a_.é", max_size=70)), unique=True))
def test_any_names_become_valid_and_unique(pairs):
    names = tools.names(pairs)
    assert len(set(names)) == len(pairs)
    assert all(re.fullmatch(r"mcp__[a-zA-Z0-9_-]{1,59}", name) for name in names)


def test_a_server_writes_only_its_own_folders(start, workspace, outside):
    (theirs := outside / "theirs").mkdir()
    (mine := outside / "mine").mkdir()
    servers = start({"add_dirs": [str(theirs)]}, s=FAKE | {"add_dirs": [str(mine)]})
    for folder in (workspace, theirs, mine):
        servers.use("run", code=f"open({str(folder / 'f')!r}, 'w').close()")
    assert [(folder / "f").exists() for folder in (workspace, theirs, mine)] == [False, False, True]


def test_a_server_reads_what_its_table_names_and_no_more(start, home, workspace):
    readable = ["server/src/helper.py", "data/a", "db.sqlite", "conf.toml"]
    closed = ["notes", ".ssh/key", "linked"]
    write(home, dict.fromkeys([*readable, *closed, "server/pyproject.toml"], "# contents"))
    (home / "server/src/main.py").write_text("import helper\n" + FAKE["args"][1])
    (workspace / "link").symlink_to(home / "linked")
    args = ["-S", "server/src/main.py", "data", "--db=db.sqlite", ".ssh/key", "../workspace/link", ""]
    args = ["-S", *(re.sub("^(--db=)?", rf"\1{home}/", word) for word in args[1:])]
    servers = start(s={"command": sys.executable, "args": args, "env": {"CONF": f"{home}/conf.toml"}})

    def reads(name):
        return "# contents" in servers.use("run", code=f"open({str(home / name)!r}).read()").output

    assert [name for name in (*readable, *closed) if reads(name)] == readable
    assert servers.use("run", code="os.getcwd()").output == "'/'"  # where no command can plant code


def test_npx_can_install_and_run_a_server_without_touching_the_real_cache(start, workspace, home):
    (workspace / "package.json").write_text('{"name": "tiny", "version": "1.0.0", "bin": "tiny"}')
    (workspace / "tiny").write_text(f"#!{sys.executable}\n{FAKE['args'][1]}")
    subprocess.run(["tar", "czf", "../tiny.tgz", "-C", "..", workspace.name], cwd=workspace, check=True)
    archive = (workspace.parent / "tiny.tgz").rename(workspace / "tiny.tgz")
    servers = start(s={"command": need("npx"), "args": ["--offline", "--yes", f"file:{archive}"], "cwd": "/"})
    assert servers.use("echo") == ("echo", False)
    assert not (home / ".npm").exists()


def test_a_server_may_save_its_state_when_it_is_closed(start, outside):
    script = ["-c", f'"$@"; echo saved > {outside}/state', "sh", FAKE["command"], *FAKE["args"]]
    servers = start(s={"command": "sh", "args": script, "add_dirs": [str(outside)]})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transports, "GRACE", 5)
        servers.close()
    assert (outside / "state").read_text() == "saved\n"


@pytest.mark.parametrize("granted", [False, True])
def test_a_server_sees_secrets_and_services_only_when_granted(start, workspace, monkeypatch, granted):
    (secret := workspace / "secret").write_text("hidden words")
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    with socket.create_server(("127.0.0.1", 0)) as service:
        port = service.getsockname()[1]
        doors = {"allow_read": [str(secret)], "env_vars": ["MY_TOKEN"], "allow_ports": [port]}
        flags = {"hide": [str(secret)], "pass_env": ["MY_TOKEN"], "allow_ports": [port]}
        servers = start(flags, s=FAKE | (doors if granted else {}))
        assert ("hidden words" in servers.use("run", code=f"open({str(secret)!r}).read()").output) == granted
        assert servers.use("run", code="os.getenv('MY_TOKEN')").output == (
            "'[redacted]'" if granted else "None"
        )
        assert servers.use("run", code=f"socket.create_connection(('127.0.0.1', {port}))").failed != granted


def test_a_server_with_more_than_commands_runs_nothing_that_they_planted(
    start, workspace, outside, monkeypatch
):
    (workspace / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{workspace / 'bin'}:{os.environ['PATH']}")
    look = "os.getcwd(), os.environ['PATH']"
    assert start(s=FAKE | {"add_dirs": ["bin"]}).use("run", code=look).output.count(str(workspace)) == 2
    for more in ({"env": {"MY_TOKEN": TOKEN}}, {"add_dirs": [str(outside)]}):
        assert str(workspace) not in start(s=FAKE | more).use("run", code=look).output


@pytest.mark.parametrize(
    ("tool", "arguments", "cause"),
    [
        ("hang", {}, "no answer in 0.3 s"),
        ("crash", {}, r"(?s)exited.*boom \[redacted\]"),
        ("flood", {"fd": 1, "text": "x" * 64}, "too much"),
        ("flood", {"fd": 1, "text": "junk\n"}, "too much"),
        ("flood", {"fd": 2, "text": "x" * 64}, "too much"),
    ],
)
def test_a_hang_a_crash_or_a_flood_costs_one_call(start, tool, arguments, cause):
    servers = start(s=FAKE | {"tool_timeout_sec": 0.3 if tool == "hang" else 60, "env": {"MY_TOKEN": TOKEN}})
    failed = servers.use(tool, **arguments)
    assert failed.failed
    assert re.search(cause, failed.output)
    assert len(failed.output) < 2000
    assert servers.status()[0].state == "stopped"
    assert servers.use("echo", text="back") == ("back", False)


def test_a_server_killed_between_calls_costs_none_and_closing_leaves_nothing(start, tmp_path):
    def alive():
        found = psutil.process_iter(["cmdline"])
        return [process for process in found if f"mark:{tmp_path}" in (process.info["cmdline"] or ())]

    servers = start(s=FAKE | {"args": [*FAKE["args"], f"mark:{tmp_path}"]})
    alive()[0].kill()
    while servers.status()[0].state == "running":
        time.sleep(0.01)
    assert servers.use("echo", text="back") == ("back", False)
    servers.close()
    assert not alive()


def test_a_long_result_keeps_its_head_and_tail(start):
    output = start(s=FAKE).use("echo", text="<" + "x" * 998 + ">", times=5000).output
    assert (output[0], output[-1], len(output) < tools.MAX_TEXT + 100) == ("<", ">", True)


def test_abort_ends_a_call_and_holds_until_reset(start):
    servers = start(s=FAKE)
    threading.Timer(0.05, servers.abort).start()
    assert "interrupted" in servers.use("run", code="time.sleep(1)").output
    assert "interrupted" in servers.use("echo").output
    servers.reset()
    assert servers.use("echo") == ("echo", False)


def test_a_changed_list_is_noticed(start):
    servers = start(s=FAKE)
    servers.use("grow")
    while "new" not in servers.status()[0].tools:
        time.sleep(0.01)
    assert "mcp__s__new" in [tool.name for tool in servers.tools()]


def test_servers_that_cannot_start_are_reported_and_the_rest_work(start):
    servers = start(
        good=FAKE,
        missing={"command": "no-such-program"},
        mute={"command": "sleep", "args": ["600"], "startup_timeout_sec": 0.2},
        off={"command": "false", "enabled": False},
        pathless=FAKE | {"add_dirs": ["no-such-folder"]},
    )
    assert [status.state for status in servers.status()] == [
        "running",
        "stopped",
        "stopped",
        "disabled",
        "stopped",
    ]
    assert all(
        cause in str(servers.notices) for cause in ("no-such-program", "startup_timeout", "no-such-folder")
    )
    with pytest.raises(PolicyError, match="needed did not start"):
        start(needed={"command": "false", "required": True})


def test_what_may_act_beyond_the_thread_needs_approval(start, outside):
    writer = start(s=FAKE | {"add_dirs": [str(outside)]})
    assert asking(writer) == set()
    for mode, policy in (("read-only", "never"), ("workspace-write", "untrusted")):
        writer.follow(mode, policy)
        assert asking(writer) == {"run"}
    assert asking(start(s=FAKE | {"allow_hosts": ["example.invalid"]})) == {"run"}
    assert asking(start(s=FAKE | {"default_tools_approval_mode": "prompt"})) == {"echo", "run"}


def test_a_remote_server_gets_its_token_asks_for_approval_and_recovers(start, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    monkeypatch.setattr(transports, "MAX_UNASKED_BYTES", 1 << 20)
    with ResponsesServer(routes={"/mcp": over_http}) as web:
        servers = start(s={"url": f"http://127.0.0.1:{web.port}/mcp", "bearer_token_env_var": "MY_TOKEN"})
        assert asking(servers) == {"run"}
        for fault in ("crash", "flood"):
            assert servers.use(fault).failed
            assert servers.use("echo", text=TOKEN) == ("[redacted]", False)
    assert {headers["authorization"] for _, headers in web.others} == {f"Bearer {TOKEN}"}


def test_only_an_image_that_providers_take_is_passed_on():
    parts = [{"type": "image", "data": data, "mimeType": "image/png"} for data in ("/9j/AAAA", "PHN2Zz4=")]
    text, image = tools.result({"content": parts}, str).output
    assert (text["text"], image["image_url"]) == (
        "[image left out: image/png]",
        "data:image/jpeg;base64,/9j/AAAA",
    )
