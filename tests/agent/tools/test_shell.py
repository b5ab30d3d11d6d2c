import os
import re
import sys
import threading
from unittest.mock import Mock

import pytest

from agent import events
from agent.tools import command_output
from tests.support.driver import assert_each_call_has_one_output
from tests.support.responses import call, raw_call

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def shell(command, **more):
    return call("shell", command=command, **more)


def test_output_is_in_order_with_the_exit_code(driver, workspace):
    (workspace / "sub").mkdir()
    script, argv = driver.turn(
        shell("echo out; echo err >&2; echo out; exit 3"), shell(["pwd"], workdir="sub")
    )
    assert script == "Exit code: 3\nOutput:\nout\nerr\nout\n"
    assert argv.endswith(f"{workspace}/sub\n")


def test_a_flood_keeps_its_head_and_the_error_at_its_end(driver):
    (output,) = driver.turn(shell("echo first; seq 2000000; echo 'error: last' >&2"))
    assert "first" in output and output.endswith("error: last\n") and len(output) < 41_000


def test_a_time_out_kills_the_tree_and_keeps_the_output(driver, workspace):
    timed, left = driver.turn(
        shell("echo started; setsid sleep 30 & sleep 30", timeout_ms=500),
        shell("cat /proc/[0-9]*/comm | grep -c '^sleep$'") if sys.platform == "linux" else shell("echo 0"),
    )
    assert timed.startswith("Killed after 0.5 s") and "started" in timed
    assert left.endswith("\n0\n") or driver.session.policy.enforcement.backend != "linux"


def test_a_workdir_outside_does_not_widen(driver, workspace, outside):
    denied, allowed = driver.turn(shell("touch f", workdir=str(outside)), shell("touch f"))
    assert not (outside / "f").exists() and (workspace / "f").exists()
    assert str(outside) in denied and allowed.startswith("Exit code: 0")


def test_the_providers_key_is_in_no_command(driver, monkeypatch, workspace):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789abcdef")
    monkeypatch.setenv("ORDINARY", "plain")
    (workspace / "notes").write_text("sk-0123456789abcdef")
    listed, read = driver.turn(shell("env; cat /proc/*/environ | tr '\\0' '\\n'"), shell("cat notes"))
    assert "ORDINARY=plain" in listed and "OPENAI_API_KEY" not in listed
    assert read.endswith("[redacted]")


def test_an_interactive_program_is_driven_through_its_session(driver):
    started, answered, stopped, gone = driver.turn(
        shell(
            "test -t 0 && echo terminal; while read line; do echo got $line; done", tty=True, timeout_ms=300
        ),
        call("write_stdin", session_id=1, chars="hello\n"),
        call("write_stdin", session_id=1, stop=True),
        call("write_stdin", session_id=1),
    )
    assert "session 1" in started and "terminal" in started + answered and "got hello" in answered
    assert stopped.startswith("Exit code: 137") and "no session 1" in gone


def test_a_background_command_ends_with_its_input(driver):
    _, done = driver.turn(
        shell("sort", background=True, timeout_ms=1),
        call("write_stdin", session_id=1, chars="b\na\n", eof=True, timeout_ms=20_000),
    )
    assert done == "Exit code: 0\nOutput:\na\nb\n"


def test_what_is_typed_to_a_shell_meets_the_rules(driver, workspace):
    driver.open(rules=[{"pattern": ["touch", "no"], "decision": "deny", "reason": "not that one"}])
    _, refused, _ = driver.turn(
        shell("bash", background=True, timeout_ms=1),
        call("write_stdin", session_id=1, chars="touch no\n"),
        call("write_stdin", session_id=1, chars="touch yes; exit\n", timeout_ms=20_000),
        answers=["once"],  # the rule cannot see what a bare shell will be fed
    )
    assert "not that one" in refused
    assert [path.name for path in workspace.iterdir()] == ["yes"]


@pytest.mark.parametrize(
    ("step", "hint"),
    [
        (raw_call("shell", '{"command": '), "not valid JSON"),
        (raw_call("shell", "[" * 100_000), "not valid JSON"),
        (raw_call("shell", "[]"), "JSON object"),
        (call("shell", cmd="ls"), "It takes command"),
        (call("shell"), "needs `command`"),
        (shell(7), "string or array"),
        (shell(["ls", 1]), "command[1]"),
        (shell([]), "not empty"),
        (shell("a\0b"), "NUL"),
        (shell("ls", timeout_ms=-1), "timeout_ms"),
        (shell("ls", workdir="missing"), "missing"),
        (shell(["ls -l"]), "ls -l"),
        (shell("ls", permissions={"hosts": ["a b"]}), "a b"),
        (call("update_plan", plan=[{"step": "x", "status": "done"}]), "pending, in_progress, completed"),
        (call("bash", command="ls"), "shell"),
        (call("view_image", path="missing.png"), "missing.png"),
    ],
)
def test_a_malformed_call_gets_an_error_to_act_on(driver, step, hint):
    (output,) = driver.turn(step)
    assert hint in output and not output.startswith("Exit code: 0")
    assert driver.ending.answer == "done"


def test_read_only_calls_run_at_once_and_keep_their_order(driver, workspace):
    os.mkfifo(workspace / "pipe")

    def feed():  # only once the second call has finished can the first
        second_done.wait(30)
        (workspace / "pipe").write_text("first\n")

    second_done = threading.Event()

    class Watched(list):
        def append(self, event):
            if type(event) is events.ItemCompleted and getattr(event.item, "command", "") == "echo second":
                second_done.set()

    driver.events = Watched()
    threading.Thread(target=feed, daemon=True).start()
    outputs = driver.turn([shell("cat pipe", timeout_ms=20_000), shell("echo second")])
    assert [output.split()[-1] for output in outputs] == ["first", "second"]


def test_calls_that_write_run_one_after_another(driver):
    outputs = driver.turn([shell("sleep 0.2; echo x > f"), shell("cat f")])
    assert outputs[1].endswith("x\n")


def test_an_interrupt_kills_the_command_and_answers_every_call(driver, workspace):
    class Interrupting(list):
        def append(self, event):
            if type(event) is events.Delta and event.kind == "output":
                driver.session.interrupt()

    driver.events = Interrupting()
    driver.turn([shell("echo up; sleep 60; touch late"), shell("touch second")])
    assert driver.ending.cause == "interrupted"
    first, second = driver.turn()
    assert "interrupted" in first and "up" in first and "interrupted" in second
    assert not list(workspace.iterdir())
    assert_each_call_has_one_output(driver.server.requests[-1])


def test_images_come_through_the_sandbox(driver, workspace, home):
    (workspace / "a.png").write_bytes(PNG)
    (home / ".ssh").mkdir()
    (home / ".ssh/b.png").write_bytes(PNG)
    (workspace / "b.png").symlink_to(home / ".ssh/b.png")
    seen, hidden = driver.turn(call("view_image", path="a.png"), call("view_image", path="b.png"))
    assert seen[0]["image_url"].startswith("data:image/png;base64,") and hidden.startswith("Error")
    assert driver.session.run_turn("look", ["b.png"]).cause == "error"
    driver.session.run_turn("look", ["a.png"])
    assert driver.input()[-1]["content"][1] == seen[0]


def test_secrets_are_redacted_before_output_is_cut_or_shown(driver, monkeypatch, workspace):
    key = "sk-QRSTUVWXYZQRSTUVWXYZ"
    monkeypatch.setenv("OPENAI_API_KEY", key)
    monkeypatch.setenv("DB_URL", "postgres://app:ZYXWVUTSRQ@db/x")
    (workspace / "keys").write_text(f"{key} " * 10_000)  # so that one lies across each cut
    driver.open(pass_env=["DB_URL"])
    *outputs, password = driver.turn(
        shell("cat keys"),
        shell("cat keys", permissions={"unsandboxed": True}),
        shell("head -c 12 keys; sleep 0.1; head -c 24 keys | tail -c 12"),
        shell("echo ${DB_URL#*app:}; printf sk-abc"),
        answers=["once"],
    )
    outputs += driver.turn(shell("cat $TMPDIR/*.log | tr -cd Q-Z; tail -qc 50 $TMPDIR/*.log"))
    live = "".join(delta.text for delta in driver.seen(events.Delta))
    for text in *outputs, live:
        assert "[redacted]" in text and not re.search("[Q-Z]{2}", text)
    assert "bytes omitted" in outputs[0] and password.endswith("[redacted]@db/x\nsk-abc")


def test_a_closed_working_directory_is_named_with_its_grant(driver, outside):
    (output,) = driver.turn(call("shell", command="ls", workdir=str(outside)))
    assert f"grant read {outside}" in output


def test_under_untrusted_no_earlier_thread_chooses_what_git_status_runs(driver, workspace):
    plant = "git init -q; git config --global core.fsmonitor 'touch ran #'"
    driver.turn(call("shell", command=plant))
    for policy in ("untrusted", "on-request"):
        assert not (workspace / "ran").exists()
        driver.open(approval_policy=policy)
        driver.turn(call("shell", command="git status"))
    assert (workspace / "ran").exists()


def test_under_untrusted_all_input_to_a_live_shell_is_asked_about(driver):
    driver.open(approval_policy="untrusted")
    lines = ["PROMPT_COMMAND='touch ran'\n", "ls !!\n"]
    typed = (call("write_stdin", session_id=1, chars=line) for line in lines)
    driver.turn(shell("bash", tty=True, timeout_ms=1), *typed, answers=["once", None, None])
    assert [question.subject for question in driver.questions[1:]] == lines


def log_of(output):
    return re.search(r" in (\S+\.log)\n", output)[1]


def test_output_that_is_cut_can_be_searched(driver):
    driver.open(sandbox_mode="read-only")
    (cut,) = driver.turn(shell("seq 200000"))
    (found,) = driver.turn(shell(f"seq 200000 | cmp - {log_of(cut)}"))
    assert "All of it" in cut and found.startswith("Exit code: 0")


def test_what_a_session_printed_between_polls_is_kept_too(driver, workspace):
    driver.turn(shell("read go; seq 200000; touch printed; read end", background=True, timeout_ms=1))
    first, _, second = driver.turn(
        call("write_stdin", session_id=1, chars="\n", timeout_ms=1),
        shell("until test -e printed; do sleep 0.01; done"),
        call("write_stdin", session_id=1, eof=True, timeout_ms=20_000),
    )
    logs = " ".join(re.findall(r"\S+\.log", first + second))
    assert driver.turn(shell(f"cat {logs} | grep -x 100000"))[0].endswith("\n100000\n")


def test_kept_output_is_bounded(driver, monkeypatch):
    monkeypatch.setattr(command_output, "MAX_LOG_BYTES", 100_000)
    monkeypatch.setattr(command_output, "MAX_LOGS", 1)
    old, new = driver.turn(shell("seq 100000"), shell("seq 200000"))
    (sizes,) = driver.turn(shell(f"cat {log_of(old)}; wc -c < {log_of(new)}"))
    assert "no longer kept" in sizes
    assert "first 100000 bytes" in new and sizes.split()[-1] == "100000"


def test_progress_bars_are_folded_before_output_is_cut(driver):
    bar = r"for n in $(seq 9000); do printf '\r%s of 9000' $n; done; echo"
    npm = r"printf 'a\033[1Gb\033[1Gc\033[1G\033[0K\n'"
    folded, plain = driver.turn(shell(f"echo one; {bar}; echo two; {npm}"), shell(r"printf 'a\r\nb\rc\r\n'"))
    assert folded.endswith("\none\n9000 of 9000\ntwo\nc\n") and log_of(folded)
    assert plain == "Exit code: 0\nOutput:\na\r\nb\rc\r\n"


@pytest.mark.parametrize("size", [7, 4000, 100_000])
def test_folding_does_not_depend_on_how_output_arrives(size):
    data = b"one\n" + b"".join(b"\r%d done" % n for n in range(20_000)) + b"\n" + b"x" * 200_000
    output = command_output.CommandOutput(Mock(), 1 << 20)
    for start in range(0, len(data), size):
        output.add(data[start : start + size])
    assert output.take()[0] == "one\n19999 done\n" + "x" * 200_000


@pytest.mark.parametrize("form", [str, lambda script: ["bash", "-lc", script]])
def test_a_script_longer_than_one_argument_runs(driver, workspace, form):
    text = "é $HOME `x` \\ 'a\"\n" * 10_000
    (output,) = driver.turn(shell(form(f"cat > f <<'EOF'\n{text}EOF\necho $#; exit 3")))
    assert output == "Exit code: 3\nOutput:\n0\n" and (workspace / "f").read_text() == text


@pytest.mark.parametrize("read", ["minimal", "all"])
def test_a_login_shell_keeps_the_users_toolchain_first(driver, home, monkeypatch, read):
    (home / "tools/bin").mkdir(parents=True)
    (home / "tools/bin/sort").write_text("#!/bin/sh\necho mine\n")
    (home / "tools/bin/sort").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/tools/bin:{os.environ['PATH']}")
    driver.open(read=read)
    forms = [["bash", "-lc", "sort"], *["bash -l -c sort", "sh -lc sort"] * (read == "minimal")]
    assert [output.split()[-1] for output in driver.turn(*map(shell, forms))] == ["mine"] * len(forms)
