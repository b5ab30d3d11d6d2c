"""Grants, plans and subagents, through the real program in a real terminal."""

import os
import socket
import sys
import threading

import pytest

from tests.support.delegation import delegate, tasks
from tests.support.driver import agent, write_config
from tests.support.hooks import EACH_KIND, HOOKED_STEPS, OBJECTIONS
from tests.support.responses import call, say, stall

pytestmark = pytest.mark.slow


def test_a_grant_is_given_during_a_turn_and_taken_back_with_no_restart(stage, workspace, outside):
    given = threading.Event()
    (outside / "flag").mkdir(), (outside / "kept").mkdir()
    terminal = stage.start(
        call("shell", command=f"touch {outside}/kept/early"),
        lambda _: given.wait(30) and call("shell", command=f"touch {outside}/kept/late {outside}/flag/late"),
        say("Over."),
        arguments=["go", "--add-dir", outside / "flag"],
        columns=160,
    )
    terminal.see("⊘")
    terminal.send("/allow")
    terminal.see(f"▸ read and write {outside}/kept")
    terminal.keys("Enter")
    terminal.see("Opened")
    given.set()
    terminal.see("Over.")
    assert f"`{outside}/kept`" in stage.told()
    terminal.send("/revoke")
    terminal.see(f"write {outside}/kept (from this thread)")
    terminal.send("a flag")
    terminal.see(f"Revoked: write {outside}/flag.")
    terminal.send("/revoke write ../outside/kept")
    terminal.send(f"!touch {outside}/kept/again {outside}/flag/again")
    terminal.see("exit 1")
    assert [os.listdir(outside / name) for name in ("kept", "flag")] == [["late"], ["late"]]
    assert "approved" in agent("log", cwd=workspace).stdout


def test_allow_opens_only_what_was_typed(stage, workspace, outside):
    (workspace / "link").symlink_to(outside)
    lines = {
        "/allow read link": "is behind a link in the workspace",
        f"/allow write {outside}/new": "does not exist. Create it",
        f"/allow read {os.environ['AGENT_HOME']}": "never opened to commands",
        "/allow wings on": "KIND is one of: read, write, host",
        "/allow read 'a": "is not closed",
        "/allow --allow-host Example.com --project": "connect to example.com",
        "/allow host example.com": "Commands can already connect",
        "/revoke port 81": "There is no such grant",
        "/plan": "Plan mode is on",
        f"/allow write {outside}": "The sandbox is read-only. /plan leaves",
    }
    shown = agent(*stage.flags, cwd=workspace, input="\n".join(lines)).stdout
    for typed, part in zip(lines, shown.split("› /")[1:], strict=True):  # noqa: RUF001
        assert lines[typed] in " ".join(part.split()), part
    assert agent("policy", "grants", cwd=workspace).stdout.split() == ["host", "example.com"]
    assert "Revoked: connect" in agent(*stage.flags, cwd=workspace, input="/revoke host EXAMPLE.com").stdout
    assert agent("policy", "grants", cwd=workspace).stdout == ""


def test_one_key_switches_to_plan_mode_and_a_plan_is_revised_then_accepted(stage, workspace):
    terminal = stage.start(
        call("shell", command="touch early"),
        say("First plan."),
        say("Second plan."),
        call("shell", command="touch late"),
        say("Carried out."),
    )
    terminal.see("workspace-write · ")
    terminal.keys("BTab")
    terminal.see("plan mode · ")
    terminal.send("go")
    assert terminal.see("Keep planning").count("First plan.") == 1
    terminal.answer("n")
    terminal.send("make it shorter")
    terminal.see("Second plan.")
    terminal.answer("1")
    terminal.see("Carried out.")
    assert "workspace-write · " in terminal.idle()
    assert (os.listdir(workspace), "make it shorter" in stage.told()) == (["late"], True)


def test_subagents_show_their_progress_ask_by_name_and_stop_together(stage, outside):
    (outside / "notes").write_text("the notes")
    asks = call("shell", command=f"cat {outside}/notes", permissions={"read": [str(outside)]})
    scripts = {
        "go": [[delegate("read the notes"), delegate("wait a while"), delegate("think hard")]],
        "read the notes": [asks, say("They are short.")],
        "wait a while": [call("shell", command="sleep 500")],
        "think hard": [stall()],
    }
    terminal = stage.start(*[tasks(scripts)] * 9, arguments=["go"])
    assert "subagent 1: Run this command?" in terminal.see("Press a key")
    terminal.answer("1")
    terminal.see("• subagent 1 read the notes\n  │ They are short.")
    screen = terminal.see("• subagent 2 wait a while\n  └ 1 call · $ sleep 500")
    assert "• subagent 3 think hard\n  └ thinking" in screen and "✓ Allowed once" in screen
    terminal.keys("Escape")
    terminal.see("Stopped.")
    assert "sleep 500" not in terminal.idle()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_open(port):
    with socket.socket() as client:
        client.settimeout(10)
        return client.connect_ex(("127.0.0.1", port)) == 0 and client.recv(5) == b"hello"


def test_a_server_is_offered_for_publishing_and_the_model_can_ask_too(stage):
    first, second = free_port(), free_port()
    script = "import socket, sys; s = socket.create_server(('127.0.0.1', int(sys.argv[1])))\n"
    script += "while True: s.accept()[0].send(b'hello')"
    serve = [
        call("shell", command=[sys.executable, "-c", script, str(port)], background=True, timeout_ms=1)
        for port in (first, second)
    ]
    terminal = stage.start(serve, say("Serving."), arguments=["go"], columns=160)
    terminal.see(f"/allow publish {first}")
    terminal.see(f"/allow publish {second}")
    terminal.see("Serving.")
    assert not is_open(first)
    terminal.send("/allow")
    terminal.see("Enter picks")
    terminal.send(str(first))
    terminal.see("Opened")
    assert (is_open(first), is_open(second)) == (True, False)
    stage.steps += [call("shell", command="true", permissions={"publish": [second]}), say("Published.")]
    terminal.send("show me the other")
    terminal.answer("2")
    terminal.see("Published.")
    assert is_open(second) and stage.told().count(f"listens on port {second}, which the user") == 1
    terminal.send(f"/revoke publish {first}")
    terminal.see("Revoked")
    socket.create_server(("127.0.0.1", first)).close()


def test_every_kind_of_grant_can_be_given_and_taken(stage, workspace, outside):
    (workspace / ".env").write_text("API_KEY=a-made-up-secret-0123456789\n")
    targets = {
        "read": ".env",
        "write": outside,
        "host": "example.com",
        "port": free_port(),
        "env": "SHOP_TOKEN",
        "publish": free_port(),
        "forward": f"{free_port()}=db.example.com:5432",
        "socket": outside / "s",
        "share": "udp",
        "credential": ".env:API_KEY=api.example.com",
    }
    lines = [f"/{verb} {kind} {targets[kind]}" for kind in targets for verb in ("allow", "revoke")]
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(outside / "s"))
        env = {"SHOP_TOKEN": "another-made-up-secret-0123"}
        shown = agent(*stage.flags, cwd=workspace, input="\n".join(lines), env=env).stdout
    assert shown.count("Opened") == shown.count("Revoked: ") == len(targets), shown


def test_hooks_have_their_say_and_a_review_writes_nothing(stage, workspace):
    guard = "if grep -q forbidden; then printf '\\\\033]0;title\\\\007not that' >&2; exit 2; fi"
    write_config(f'[[hooks]]\non = "before_tool"\ncommand = "{guard}"\n')
    steps = call("shell", command="touch forbidden"), call("shell", command="touch fine"), say("Over.")
    terminal = stage.start(*steps, call("shell", command="touch reviewed"), say("Sound."), arguments=["go"])
    assert "\\x1b]0;title\\x07not that" in terminal.see("Over.") and "not that" in stage.told()
    terminal.send("/review")
    terminal.see("Sound.")
    terminal.send("!touch after; echo $((6 * 7))x")
    terminal.see("42x")
    assert sorted(os.listdir(workspace)) == ["after", "fine"]


def test_a_denial_in_plan_mode_offers_only_what_works(stage):
    terminal = stage.start(call("shell", command="touch a"), stall(), arguments=["--plan", "go"], columns=160)
    text = terminal.see("⊘")
    assert "/plan leaves plan mode" in text and "/allow" not in text


def test_each_kind_of_hook_is_heard_in_the_terminal(stage, workspace):
    write_config(EACH_KIND)
    terminal = stage.start(*HOOKED_STEPS, arguments=["go"], columns=160)
    terminal.see("All done")
    text = terminal.idle()
    assert all(words in text and words in stage.told() for words in OBJECTIONS)
    (repeat,) = [line for line in text.splitlines() if "1 more time" in line]
    assert "refused. Not that" in repeat and sorted(os.listdir(workspace)) == ["f", "tested"]
