"""The real program in a real terminal, against the scripted model."""

import os
import signal
import subprocess
import threading
import time

import psutil
import pytest

from agent.frontends.terminal.paint import PROMPT
from tests.support.driver import AGENT, agent, envelope, write_config
from tests.support.responses import Reply, call, patch, reasoning, say, stall
from tests.support.tmux import Terminal


def ask_to_write(folder, name="f"):
    wanted = {"write": [str(folder)]}
    return call(
        "shell", command=f"touch {folder}/{name}", permissions=wanted, justification="To save the report"
    )


def the_agent(terminal):
    return psutil.Process(terminal.shell_pid).children()[0]


def test_a_task_is_shown_then_undone_and_the_thread_resumes(stage, workspace):
    (workspace / "sum.py").write_text("total = 1\n")
    plan = [{"step": "Look", "status": "completed"}, {"step": "Mend", "status": "in_progress"}]
    terminal = stage.start(
        [
            reasoning("Thinking it over"),
            call("update_plan", plan=plan),
            call("shell", command="seq 101 130; touch made"),
        ],
        patch(envelope("*** Update File: sum.py", "@@", "-total = 1", "+total = 2")),
        say("It is **mended**."),
    )
    terminal.see("workspace-write, ")
    terminal.send("mend the sum")
    terminal.see("2 files changed")
    screen = terminal.idle()
    for shown in (
        "Thinking it over",
        "✓ Look",
        "▸ Mend",
        "25 more lines",
        "│ 130",
        "+ total = 2",
        "It is mended.",
    ):
        assert screen.count(shown) == 1, shown
    assert "context left" in screen
    assert "│ 110" not in screen

    terminal.send("/diff")
    terminal.see("+ total = 2", 2)
    (workspace / "sum.py").write_text("total = 3\n")
    terminal.send("/undo")
    terminal.see("Ask about (changed again since): sum.py")
    terminal.answer("2")
    terminal.see("Removed: made")
    assert (os.listdir(workspace), (workspace / "sum.py").read_text()) == (["sum.py"], "total = 1\n")
    terminal.keys("C-d")
    assert "agent resume" in terminal.see("[exit 0]")

    terminal = stage.start(say("Still here."), arguments=["resume"])
    terminal.see("mend the sum")
    terminal.type("zzz")
    terminal.see("Nothing matches")
    terminal.keys("C-u")
    terminal.send("MEND")
    terminal.see("It is mended.")
    terminal.keys("C-o", "Up")
    terminal.see("+ total = 2", 2)
    terminal.see(f"{PROMPT} /undo")
    terminal.keys("C-u")
    terminal.send("and now?")
    terminal.see("Still here.")
    assert "mend the sum" in stage.told()
    assert "Undid the changes" in stage.told()


def test_each_answer_lasts_as_long_as_it_says(stage, workspace, outside):
    for name in ("refused", "thread", "project"):
        (outside / name).mkdir()
    terminal = stage.start(
        ask_to_write(outside / "refused"),
        ask_to_write(outside / "thread", "once"),
        ask_to_write(outside / "thread", "asked-again"),
        ask_to_write(outside / "thread", "not-asked"),
        ask_to_write(outside / "project"),
        say("All done."),
        arguments=["go"],
        columns=160,
    )
    screen = terminal.see("Press a key")
    for shown in (f"$ touch {outside}/refused/f", "To save the report", f"write {outside}/refused", "Reason"):
        assert shown in screen
    terminal.answer("n")
    terminal.send("use 1 other folder")
    for key in "123":
        terminal.answer(key)
    assert terminal.see("All done.").count("Run this command?") == 4
    assert "use 1 other folder" in stage.told()
    assert [sorted(os.listdir(outside / name)) for name in ("refused", "thread", "project")] == [
        [],
        ["asked-again", "not-asked", "once"],
        ["f"],
    ]
    stage.steps += [ask_to_write(outside / "project", "new"), ask_to_write(outside / "thread", "new")]
    terminal.idle()
    terminal.send("/new")
    terminal.send("again")
    terminal.see("Press a key")
    terminal.keys("Escape")
    terminal.see("Stopped.")
    assert ((outside / "project/new").exists(), (outside / "thread/new").exists()) == (True, False)


def test_keys_typed_before_or_as_the_question_appears_never_answer_it(stage, outside):
    typing = threading.Event()
    terminal = stage.start(
        lambda _: typing.wait(30) and ask_to_write(outside), say("Over."), arguments=["go"]
    )
    terminal.see("Working")
    terminal.type("1")
    terminal.see(f"{PROMPT} 1")
    typing.set()
    terminal.see("To answer, first send")
    time.sleep(0.7)  # longer than the quiet that arms the keys
    terminal.type("1\x15123\r")
    terminal.type("1")
    terminal.see(f"{PROMPT} 1\n")
    terminal.keys("C-u")
    terminal.see("Press a key")
    terminal.paste("1")
    terminal.see(f"{PROMPT} 1\n")
    terminal.keys("C-u")
    terminal.see("Press a key")
    terminal.type("try 2")
    terminal.see(f"{PROMPT} try 2")
    assert (os.listdir(outside), len(stage.server.raw)) == ([], 1)
    terminal.keys("C-u")
    terminal.answer("1")
    terminal.see("Over.")
    assert os.listdir(outside) == ["f"]
    assert '"123"' in stage.told()


def test_running_unsandboxed_looks_different_and_has_another_key(stage, outside):
    unsandboxed = call("shell", command=f"touch {outside}/f", permissions={"unsandboxed": True})
    terminal = stage.start(unsandboxed, say("Over."), arguments=["go"])
    assert "█ Run this command OUTSIDE THE SANDBOX?" in terminal.see("Press a key")
    terminal.answer("1")
    assert os.listdir(outside) == []
    terminal.keys("C-u")
    terminal.answer("9")
    terminal.see("Over.")
    assert os.listdir(outside) == ["f"]


def test_esc_and_ctrl_c_stop_the_turn_and_keep_the_thread(stage):
    terminal = stage.start(call("shell", command="echo $((6*7)); sleep 500"), arguments=["first"])
    terminal.see("│ 42")

    def sleepers():
        return [process for process in the_agent(terminal).children(True) if process.name() == "sleep"]

    terminal.until(lambda _: sleepers())
    terminal.send("/ps")
    terminal.see("Running in the sandbox")
    terminal.send("one more thing")
    terminal.see("queued: one more thing")
    terminal.keys("Escape")
    terminal.see("Stopped.")
    assert not sleepers()
    terminal.see(f"{PROMPT} one more thing")
    stage.steps += [stall([say("Half an ans")]), say("Third.")]
    terminal.keys("Enter")
    terminal.see("Half an ans")
    terminal.keys("C-c")
    terminal.see("Stopped.", 2)
    terminal.send("go on")
    terminal.see("Third.")
    assert all(text in stage.told() for text in ("first", "one more thing", "interrupted"))
    terminal.idle()
    terminal.keys("C-c", "C-c")
    terminal.see("[exit 0]")


def test_input_takes_several_lines_a_paste_and_completions(stage, workspace):
    (workspace / "src").mkdir()
    (workspace / "src/basket.py").touch()
    terminal = stage.start(say("Got it."), columns=40)
    terminal.see("approvals")
    terminal.type("/perm")
    terminal.see("/permissions")
    terminal.keys("Tab")
    terminal.send(" read-only")
    terminal.see("read-only, ")
    terminal.send("!touch x")
    terminal.see("exit 1")
    terminal.type("see @bask")
    terminal.see("src/basket.py")
    terminal.keys("Tab", "C-j")
    terminal.paste("two\nthree")
    terminal.keys("Enter")
    terminal.see("Got it.")
    assert "see @src/basket.py \\ntwo\\nthree" in stage.told()
    assert not (workspace / "x").exists()


def test_the_footer_shows_the_cost(stage):
    price = "price = { input = 2, output = 10 }"
    write_config(f'model_provider = "p"\n[model_providers.p]\nbase_url = "{stage.server.url}"\n{price}')
    terminal = stage.start(Reply([say("Paid for.")], 100_000, 0, 5000))
    terminal.see("approvals")
    terminal.send("hello")
    terminal.see("$0.25")


def test_the_other_slash_commands_answer(stage, workspace):
    (workspace / "sub").mkdir()
    terminal = stage.start(say("Reviewed."), say("Written."), say("A summary."))
    terminal.see("approvals")
    stage.server.offer("scripted", "other", "third")
    for typed, expected in {
        "/help": "Summarise the thread",
        "/model": "scripted (now)",
        "thi": "The model is third",
        "/model othr": "Did you mean 'other'?",
        "/model other": "The model is other",
        "/cd sub": "The writable folders",
        "/cd nowhere": "folder.",
        "/stop": "Every command is stopped.",
        "/mcp": "No MCP server",
        "/skills": "There are no skills.",
        "/review": "Reviewed.",
        "/init": "Written.",
        "/compact": "Compacted from",
        "/status": "cached),",
        "/undo": "Nothing to undo.",
        "/resume abc": "lists them.",
        "/udno": "Did you mean /undo?",
        "/quit": "[exit 0]",
    }.items():
        terminal.send(typed)
        terminal.until(lambda text, expected=expected: expected in " ".join(text.split()), expected)
    assert stage.server.requests[0]["model"] == "other"


def test_no_escape_sequence_from_a_model_or_a_command_reaches_the_terminal(stage):
    terminal = stage.start(
        call("shell", command=r"printf '\033]2;owned\007\033[2J\033[31mred'; touch x"),
        say("\x1b]2;owned\x07 \x1b[3J[bold red]said[/]"),
        arguments=["go"],
        env={"NO_COLOR": "1"},
    )
    screen = terminal.see("[bold red]said[/]")
    assert (screen.count(r"\x1b]2;owned\x07"), "approvals" in screen) == (2, True)
    assert "owned" not in terminal.tmux("display", "-p", "#{pane_title}")
    assert not any(f"\x1b[{code}m" in terminal.text("-e") for code in range(31, 38))


@pytest.mark.parametrize("ending", ["closed", signal.SIGTERM])
def test_a_closed_terminal_refuses_and_leaves_nothing_running(stage, outside, ending):
    terminal = stage.start(ask_to_write(outside), arguments=["go"])
    terminal.see("Press a key")
    process = the_agent(terminal)
    family = [process, *process.children(True)]
    terminal.close() if ending == "closed" else process.send_signal(ending)
    deadline = time.monotonic() + 20
    while family and time.monotonic() < deadline:
        family = [p for p in psutil.wait_procs(family, 0.05)[1] if p.status() != psutil.STATUS_ZOMBIE]
    assert (family, os.listdir(outside)) == ([], [])


def test_with_no_terminal_lines_are_messages_and_never_early_answers(stage, workspace, outside):
    stage.steps += [ask_to_write(outside), say("First **answer**."), say("Second answer.")]
    done = agent(*stage.flags, cwd=workspace, input="\ufeffgo\r\n\r\n1")
    assert (done.returncode, os.listdir(outside)) == (0, [])
    assert (
        done.stdout.index("Refused")
        < done.stdout.index("First answer.")
        < done.stdout.index("Second answer.")
    )
    assert "\x1b" not in done.stdout


def test_a_path_attached_with_the_mark_can_be_read(stage, workspace, outside):
    (outside / "notes").write_text("the notes")
    stage.steps += [call("shell", command=f"cat {outside}/notes"), say("Read.")]
    assert "the notes" in agent(*stage.flags, cwd=workspace, input=f"read @{outside}/notes\n").stdout


def test_with_no_terminal_a_line_after_the_question_answers_it(stage, workspace, outside):
    stage.steps += [ask_to_write(outside), say("Over.")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*AGENT, "go", *stage.flags], cwd=workspace, **pipes) as process:
        seen = b""
        while b"Type a key" not in seen:
            seen += process.stdout.read1() or pytest.fail(seen.decode())
        assert b"Over." in process.communicate(b"1\n")[0]
    assert os.listdir(outside) == ["f"]


def test_with_no_model_the_terminal_says_how_to_get_one(workspace):
    with Terminal(AGENT, workspace, env={"AGENT_LOCAL_PORTS": ""}) as terminal:
        assert "OPENAI_API_KEY" in terminal.see("[exit 2]")
