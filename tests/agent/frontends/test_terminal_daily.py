"""A day's conveniences, through the real program in a real terminal."""

import base64
import os
import subprocess
import threading

import psutil
import pytest

from agent.frontends.terminal.paint import PROMPT
from tests.support.boxes import eventually
from tests.support.driver import AGENT
from tests.support.responses import call, say, stall
from tests.support.tmux import Terminal

pytestmark = pytest.mark.slow


def git(folder, *arguments):
    return subprocess.check_output(["git", "-C", folder, *arguments], text=True).strip()


def program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def test_reads_fold_repeats_merge_and_the_branch_and_working_tree_show(stage, workspace, outside):
    git(workspace, "init", "-qb", "topic")
    (workspace / "a.py").write_text("alpha\n")
    git(workspace, "add", ".")
    git(workspace, "commit", "-qm", "first")
    (workspace / "a.py").write_text("beta\n")
    (workspace / "é b.txt").write_text("untracked\n")
    denied = call("shell", command=f"touch {outside}/f")
    terminal = stage.start(
        call("shell", command=f"cat {workspace}/a.py"),
        call("shell", command="grep -r absent ."),
        call("shell", command="cat missing"),
        *[denied] * 3,
        call("shell", command=f"echo x > {workspace}/.envrc"),
        say("Over."),
        arguments=["go", "-a", "never"],
        columns=160,
    )
    terminal.see("Over.")
    screen = terminal.idle()
    assert "• 2 reads: cat a.py · grep -r absent . (Ctrl-O)" in screen and "beta" not in screen
    assert "cat: missing: No such file" in screen
    assert (screen.count("⊘ The sandbox blocked writing /"), screen.count("2 more times")) == (1, 1)
    assert "blocked writing .envrc" in screen
    assert "workspace-write · topic · " in screen
    terminal.send("/diff tree")
    screen = terminal.see("+ untracked")
    assert all(shown in screen for shown in ("- alpha", "+ beta", "• é b.txt")) and "binary" not in screen
    assert git(workspace, "status", "-sz") == "M a.py\0?? é b.txt\0"


def test_a_bare_paste_is_one_draft_and_esc_keeps_it_apart_from_what_was_queued(stage):
    terminal = stage.start(stall([say("Half an ans")]), say("Got it."), arguments=["go"])
    terminal.see("Half an ans")
    terminal.send("queued words")
    terminal.see("queued: queued words")
    pasted = "".join(f"line\t{number}\n" for number in range(900))
    terminal.paste(pasted, marked=False)
    terminal.see("899")
    terminal.keys("Escape")
    terminal.see("Stopped.")
    terminal.idle()
    assert len(stage.server.raw) == 1
    terminal.keys("Enter")
    terminal.see("Got it.")
    assert stage.server.requests[-1]["input"][-1]["content"][0]["text"] == f"queued words\n{pasted}".strip()


def test_a_narrower_window_leaves_no_piece_of_the_redrawn_area(stage):
    done = threading.Event()
    terminal = stage.start(
        lambda _: done.wait(30) and say("Over."), say("Over."), arguments=["go"], columns=160
    )
    terminal.see("Working")
    terminal.send("q" * 140)
    terminal.type("d" * 130)
    terminal.see("d" * 130)
    for columns in (100, 50):
        terminal.tmux("resize-window", "-x", str(columns))
        screen = terminal.see(f"queued: {'q' * (columns - 12)}…")
    assert (screen.count("Working"), screen.count("queued:"), screen.count(f"{PROMPT} go")) == (1, 1, 1)
    done.set()


def test_the_editor_the_clipboard_the_bell_and_clear(stage, workspace, outside):
    program(outside / "edit", 'echo " and more, in $(ls)" >> "$1"')
    for name in ("edit", "tmux"):
        program(workspace / "bin" / name, f"touch {outside}/planted")
    terminal = stage.start(
        say("The **answer**\x1b[201~."),
        say("Afresh."),
        env={"VISUAL": "edit", "PATH": f"{workspace}/bin:{outside}:{os.environ['PATH']}", "DISPLAY": ""},
        prelude="import agent.frontends.terminal.screen as s; s.LONG_TURN_SECONDS = 0",
    )
    terminal.see("approvals")
    terminal.tmux("pipe-pane", f"cat > {outside}/bytes")
    terminal.type("this")
    terminal.keys("C-g")
    terminal.see(f"{PROMPT} this and more, in message.md")
    assert b"\a" not in (outside / "bytes").read_bytes()
    terminal.keys("Enter")
    terminal.until(lambda _: b"\a" in (outside / "bytes").read_bytes(), "the bell")
    terminal.send("/copy")
    terminal.see("Copied the last answer.")
    assert terminal.tmux("show-buffer") == "The **answer**."
    assert not (outside / "planted").exists()
    terminal.send("/clear")
    terminal.until(
        lambda _: "answer" not in (now := terminal.tmux("capture-pane", "-p")) and "approvals" in now
    )
    terminal.send("again")
    terminal.see("Afresh.")
    assert "and more" not in stage.told()


def test_an_editor_that_commands_could_replace_is_not_run_and_osc_52_is_the_last_resort(
    stage, workspace, outside
):
    editor = program(workspace / "edit", f"touch {outside}/planted")
    nowhere = dict.fromkeys(("TMUX", "DISPLAY", "WAYLAND_DISPLAY", "TERM_PROGRAM"), "")
    terminal = stage.start(
        say("Words."),
        arguments=["go"],
        env={"VISUAL": str(editor)},
        prelude=f"import os; os.environ |= {nowhere}",
    )
    terminal.see("Words.")
    terminal.tmux("pipe-pane", f"cat > {outside}/bytes")
    terminal.keys("C-g")
    terminal.see("EDITOR")
    terminal.send("/copy")
    terminal.until(lambda _: b"]52;c;" + base64.b64encode(b"Words.") in (outside / "bytes").read_bytes())
    assert not (outside / "planted").exists()


def test_a_skill_is_completed_and_called_by_its_name(stage, workspace):
    (folder := workspace / ".claude/skills/cut-v2").mkdir(parents=True)
    (folder / "SKILL.md").write_text("---\ndescription: Cuts a release\n---\n")
    terminal = stage.start(say("Cut."))
    terminal.see("approvals")
    terminal.type("/cut")
    terminal.see("Cuts a release")
    terminal.keys("Tab")
    terminal.send(" today")
    assert terminal.see("Cut.").count("/cut-v2 today") == 1
    assert "/cut-v2 today" in stage.told() and f"{folder}/SKILL.md" in stage.told()
    terminal.send("/cut-v3")
    terminal.see("Did you mean /cut-v2?")


def test_a_closed_terminal_ends_the_input_of_a_command_that_outlives_the_signal(workspace):
    script = "trap '' HUP; echo reading; cat; touch ended"
    with Terminal([*AGENT, "sandbox", "--", "sh", "-c", script], workspace) as terminal:
        terminal.see("reading")
        assert not (workspace / "ended").exists()
    eventually((workspace / "ended").exists)


def test_a_closed_terminal_ends_a_sandboxed_shell_and_its_job(workspace):
    with Terminal([*AGENT, "sandbox", "--", "bash"], workspace) as terminal:
        terminal.see("(sandbox) ")
        terminal.type("sh -c 'echo job-$((1 + 1)); sleep 60'\r")
        terminal.see("job-2")
        processes = psutil.Process(terminal.shell_pid).children(recursive=True)
        assert "bash" in [process.name() for process in processes]

    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(ended, processes)))


def test_a_sandboxed_shell_says_so_and_keeps_the_users_editor(workspace):
    with Terminal(
        [*AGENT, "sandbox", "--", "bash"], workspace, env={"EDITOR": "ed", "VISUAL": "ed"}
    ) as terminal:
        assert "workspace-write" in terminal.see("(sandbox) ")
        terminal.type("echo is-$(git var GIT_EDITOR)\r")
        assert "(sandbox) (sandbox)" not in terminal.until(lambda text: "is-ed\n(sandbox) " in text)
