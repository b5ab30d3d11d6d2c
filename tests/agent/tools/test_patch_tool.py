import subprocess

import pytest

from agent.events import Answer
from tests.support.driver import envelope
from tests.support.responses import call, patch


def edit(*lines):
    return patch(envelope(*lines))


def test_a_patch_adds_updates_moves_and_deletes(driver, workspace):
    for name in "run.sh", "old.sh", "gone":
        (workspace / name).write_bytes(b"a\r\nb")
        (workspace / name).chmod(0o755)
    lines = ["*** Add File: deep/new", "+n", "*** Update File: run.sh", "-a", "+x", "*** Delete File: gone"]
    (output,) = driver.turn(edit(*lines, "*** Update File: old.sh", "*** Move to: bin/moved.sh"))
    assert "M run.sh" in output
    files = {str(p.relative_to(workspace)): p.read_bytes() for p in workspace.rglob("*") if p.is_file()}
    assert files == {"deep/new": b"n\n", "run.sh": b"x\r\nb", "bin/moved.sh": b"a\r\nb"}
    assert {(workspace / name).stat().st_mode & 0o777 for name in ("run.sh", "bin/moved.sh")} == {0o755}


def test_nothing_changes_when_the_third_file_does_not_match(driver, workspace):
    for name in "abc":
        (workspace / name).write_text("value = 1\n")
    sections = [(f"*** Update File: {n}", f"-value = {v}", "+new") for n, v in zip("abc", "112", strict=True)]
    (output,) = driver.turn(edit(*(line for section in sections for line in section)))
    assert "No file was changed" in output and "1: value = 1" in output
    assert {(workspace / name).read_text() for name in "abc"} == {"value = 1\n"}


def test_adding_or_moving_over_a_file_is_refused_and_moving_onto_itself_updates(driver, workspace):
    (workspace / "f").write_text("mine\n")
    (workspace / "g").write_text("g\n")
    added, moved, same = driver.turn(
        edit("*** Add File: f", "+theirs"),
        edit("*** Update File: g", "*** Move to: f"),
        edit("*** Update File: f", "*** Move to: ./f", " mine", "+more"),
    )
    assert "exists" in added and "exists" in moved and "M f" in same
    assert (workspace / "f").read_text() == "mine\nmore\n"


def test_deleting_a_link_never_deletes_its_target(driver, workspace):
    (workspace / "real").write_text("a\n")
    (workspace / "link").symlink_to("real")
    deleted, _ = driver.turn(edit("*** Delete File: link"), edit("*** Update File: link", "-a", "+b"))
    assert "symbolic link" in deleted
    assert (workspace / "link").is_symlink() and (workspace / "real").read_text() == "b\n"


@pytest.mark.parametrize("route", ["../outside/f", "link/f"])
def test_a_path_outside_needs_the_user(driver, workspace, outside, route):
    (workspace / "link").symlink_to(outside)
    (outside / "f").write_text("a\n")
    change = edit("*** Add File: inside", "+x", f"*** Update File: {route}", "-a", "+b")
    (refused,) = driver.turn(change, answers=[Answer(None, "leave it")])
    assert "leave it" in refused
    assert (outside / "f").read_text() == "a\n" and not (workspace / "inside").exists()
    driver.turn(change, answers=["once", "once"])
    assert (outside / "f").read_text() == "b\n"
    assert [q.grants for q in driver.questions[1:]] == [
        ((kind, str(outside / "f")),) for kind in ("read", "write")
    ]
    assert "-a\n+b\n" in driver.questions[-1].subject


def test_hooks_and_hidden_files_are_out_of_a_patchs_reach(driver, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    (workspace / ".env").write_text("TOKEN=hunter2\n")
    driver.open(approval_policy="never")
    hook, secret, control = driver.turn(
        edit("*** Add File: .git/hooks/pre-commit", "+x"),
        edit("*** Update File: .env", "-TOKEN", "+x"),
        edit("*** Add File: pre-commit", "+x"),
    )
    assert "Refused" in hook and not (workspace / ".git/hooks/pre-commit").exists()
    assert "stand-in" in secret and "hunter2" not in secret and "allow-read" not in secret
    assert "Applied" in control


def test_read_only_asks_for_each_patch(driver, workspace):
    (workspace / "old").write_text("x\n")
    driver.open(sandbox_mode="read-only")
    driver.turn(
        edit("*** Add File: a", "+x"),
        edit("*** Add File: b", "+x"),
        edit("*** Delete File: old"),
        answers=["once", None, "once"],
    )
    assert [path.name for path in workspace.iterdir()] == ["a"]
    assert driver.questions[0].scopes == ("once",)


@pytest.mark.parametrize(
    "form",
    [
        lambda text: ["apply_patch", text],
        lambda text: f"apply_patch <<'EOF'\n{text}\nEOF\n",
        lambda text: ["bash", "-lc", f"apply_patch << PATCH\n{text}\nPATCH"],
    ],
)
def test_a_patch_sent_as_a_command_is_a_patch_and_its_workdir_opens_nothing(driver, workspace, outside, form):
    command = form(envelope("*** Add File: new", "+$HOME"))
    driver.open(command="exec", sandbox_mode="workspace-write")
    inside, beyond = driver.turn(*(call("shell", command=command, workdir=d) for d in ("sub", str(outside))))
    assert inside == "Applied:\nA sub/new" and (workspace / "sub/new").read_text() == "$HOME\n"
    assert "No file was changed" in beyond and not list(outside.iterdir())


def test_a_script_that_does_more_than_one_patch_is_never_half_taken(driver, workspace):
    one = f"apply_patch <<EOF\n{envelope('*** Add File: new', '+a')}\nEOF"
    (output,) = driver.turn(call("shell", command=f"{one}\ntouch other\n{one}"))
    assert "Nothing was run" in output and not list(workspace.iterdir())


def test_no_form_of_a_patch_is_run_by_bash(driver, workspace):
    (workspace / "data").mkdir()
    (workspace / "sub dir").mkdir()
    forms = [
        "{}",
        "applypatch <<'EOF'\n{}\nEOF",
        "cat <<EOF | apply_patch\n{}\nEOF",
        "apply_patch '{}'",
        "cd 'sub dir' && cd .. && apply_patch <<-\"EOF\"\n{}\nEOF\n",
    ]
    texts = [
        envelope("*** Update File: f", " rm -r data", f"-{n}", f"+{n + 1}") for n in range(len(forms) + 1)
    ]
    (workspace / "f").write_text("rm -r data\n0\n")
    applied = driver.turn(*(call("shell", command=form.format(texts[n])) for n, form in enumerate(forms)))
    assert applied == ["Applied:\nM f"] * len(forms)
    stray, cut, _, typed, quoted = driver.turn(
        call("shell", command=f"echo first\n{texts[-1]}"),
        call("shell", command=texts[-1].removeprefix("*** Begin Patch\n")),
        call("shell", command="bash", background=True, timeout_ms=1),
        call("write_stdin", session_id=1, chars=f"{texts[-1]}\n"),
        call("shell", command=f"cat <<'EOF'\n{texts[-1]}\nEOF"),
    )
    assert "Nothing was run" in stray and "Nothing was run" in typed and "first line" in cut
    assert quoted.endswith("*** End Patch\n") and (workspace / "data").exists()


def test_commands_after_a_patch_run_in_its_folder_and_only_if_it_applied(driver, workspace):
    (workspace / "sub").mkdir()
    script = (
        f"cd sub && apply_patch <<'EOF' && cat new\n{envelope('*** Add File: new', '+a')}\nEOF\necho x >>log"
    )
    first, second = driver.turn(call("shell", command=script), call("shell", command=script))
    assert first == "Applied:\nA sub/new\nExit code: 0\nOutput:\na\n" and "exists" in second
    assert (workspace / "sub/log").read_text() == "x\n"


def test_edit_file_and_write_file_keep_what_they_do_not_name(driver, workspace):
    (workspace / "f").write_bytes(b"\xef\xbb\xbfa\r\na\r\n")
    (workspace / "f").chmod(0o755)
    _, twice, every, same, whole, new = driver.turn(
        call("shell", command="cat f"),
        call("edit_file", path="f", old="a", new="b"),
        call("edit_file", path="f", old="a", new="b", all=True),
        call("write_file", path="f", content="b\nb\n"),
        call("write_file", path="f", content="b\nc\n"),
        call("write_file", path="deep/new", content=""),
    )
    assert "set `all`" in twice and "the same" in same
    assert (every, whole, new) == ("Applied:\nM f", "Applied:\nM f", "Applied:\nA deep/new")
    assert (workspace / "f").read_bytes() == b"\xef\xbb\xbfb\r\nc\r\n"
    assert (workspace / "f").stat().st_mode & 0o777 == 0o755


def test_edit_file_and_write_file_meet_the_same_boundaries(driver, workspace, outside):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    (workspace / ".env").write_text("TOKEN=hunter2\n")
    (workspace / "link").symlink_to(outside)
    paths = ["link/f", ".git/hooks/pre-commit", ".env", "plain"]
    driver.open(approval_policy="never")
    *refused, control = driver.turn(*(call("write_file", path=path, content="x\n") for path in paths))
    refused += driver.turn(call("edit_file", path=".env", old="TOKEN", new="x"))
    assert all("No file was changed" in output for output in refused) and "Applied" in control
    assert not list(outside.iterdir()) and (workspace / ".env").read_text() == "TOKEN=hunter2\n"


def test_what_the_model_could_not_see_is_never_written_over(driver, workspace, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789abcdef")
    files = {
        "key": (b"sk-0123456789abcdef\na\n", "[redacted]\nb\n"),
        "latin": (b"caf\xe9\na\n", "caf\ufffd\nb\n"),
        "mixed": (b"caf\xe9\n", "th\xe9\n"),
        "wide": ("a\n".encode("utf-16"), "b\n"),
        "long": (b"a\nb\nc\n", "a\n[... 2 bytes omitted ...]\nc\n"),
    }
    for name, (data, _) in files.items():
        (workspace / name).write_bytes(data)
    outputs = driver.turn(*(call("write_file", path=name, content=new) for name, (_, new) in files.items()))
    assert all("No file was changed" in output for output in outputs)
    assert all((workspace / name).read_bytes() == data for name, (data, _) in files.items())
    assert "Applied" in driver.turn(call("edit_file", path="latin", old="\na", new="\nb"))[0]


def write(content):
    return call("write_file", path="f", content=content)


@pytest.mark.parametrize("mine", ["a\nb\nmine\n", "a\n"])
@pytest.mark.parametrize(
    "change",
    [write("new\n"), edit("*** Delete File: f", "*** Add File: f", "+new"), edit("*** Delete File: f")],
)
def test_a_file_that_changed_since_the_model_saw_it_is_kept_until_the_model_has_been_told(
    driver, workspace, change, mine
):
    (file := workspace / "f").write_text("a\nb\n")
    driver.turn(call("shell", command="cat f"))
    file.write_text(mine)
    _, refused = driver.turn(call("shell", command="wc f"), change)
    assert file.read_text() == mine and ("+mine" if "mine" in mine else "-b") in refused
    assert "Applied" in driver.turn(change)[0]


@pytest.mark.parametrize(
    ("look", "whole"),
    [
        ("cat f", True),
        ("echo start; cat -n ./f 'no such'", True),
        ("cat >f <<EOF\nx\nEOF", True),
        ("head -1 f", False),
        ("true", False),
    ],
)
def test_only_a_file_that_was_seen_whole_is_replaced_at_once(driver, workspace, look, whole):
    (workspace / "f").write_text("one\ntwo\n")
    _, first, second = driver.turn(call("shell", command=look), write("new\n"), write("newer\n"))
    assert ("Applied" in first) == whole and (whole or "+two" in first) and "Applied" in second


def test_neither_a_partial_edit_nor_an_output_still_unsent_counts_as_seeing(driver, workspace):
    driver.turn(write("a\n"))
    (workspace / "f").write_text("a\nmine\n")
    driver.turn(
        call("edit_file", path="f", old="a", new="b"),
        [call("shell", command="cat f"), write("c\n"), write("d\n")],
    )
    assert (workspace / "f").read_text() == "b\nmine\n"


def test_a_difference_too_long_to_show_needs_a_read(driver, workspace):
    (workspace / "f").write_text("a long line of mine\n" * 500)
    *refused, _, done = driver.turn(write("x\n"), write("x\n"), call("shell", command="cat f"), write("x\n"))
    assert all("`cat`" in output for output in refused) and "Applied" in done
