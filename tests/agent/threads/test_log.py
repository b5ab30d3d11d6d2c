import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agent import events
from agent.items import message
from agent.threads.log import Thread, list_threads, log_path
from policies import PolicyError
from tests.support.driver import agent, assert_each_call_has_one_output, extends
from tests.support.responses import call, cut, reasoning, say


def stored(driver, home):
    return Path(log_path(str(home / ".agent"), driver.session.thread_id))


def test_a_resumed_thread_extends_its_last_request_and_replays(driver, home):
    driver.turn([reasoning("hm"), call("shell", command="echo hi")], prompt="first\nline")
    before, path = driver.server.requests[-1], stored(driver, home)
    session = driver.open(resume=driver.session.thread_id[:8])
    replayed = session.replay()
    driver.turn()
    assert extends(driver.server.requests[-1], before) and len(driver.input()) == len(before["input"]) + 2
    assert replayed[0] == events.TurnStarted("first\nline") and replayed[2].item.aggregated_output == "hi\n"
    assert [info.title for info in list_threads(str(home / ".agent"))] == ["first line"]
    assert (path.stat().st_mode | path.parent.stat().st_mode) & 0o077 == 0


def test_a_log_cut_at_any_point_resumes_with_every_call_answered(driver, home):
    driver.turn([call("shell", command="echo a"), call("shell", command="echo b")])
    path = stored(driver, home)
    driver.close()
    whole = path.read_bytes()
    ends = [n + 1 for n, byte in enumerate(whole) if byte == 10]
    task = whole.index(b"\n", whole.index(b'"kind":"user"')) + 1
    interrupted = set()
    for size in [end + extra for end in ends[:-1] if end >= task for extra in (0, 9)]:
        path.write_bytes(whole[:size])
        driver.open(resume="last")
        driver.turn()
        driver.close()
        assert_each_call_has_one_output(driver.server.requests[-1])
        interrupted.add(sum("interrupted" in output for output in driver.outputs()))
        assert all(json.loads(line) for line in path.read_bytes().splitlines())
    assert interrupted == {0, 1, 2}


def test_read_only_comes_back_in_its_own_workspace(driver, workspace, outside):
    thread_id = driver.open(sandbox_mode="read-only").thread_id
    driver.turn()
    session = driver.open(resume=thread_id, cwd=outside)
    (output,) = driver.turn(call("shell", command=f"pwd; touch a {outside}/b"))
    assert session.policy.permissions.mode == "read-only" and f"{workspace}\n" in output
    assert not [*workspace.iterdir(), *outside.iterdir()]
    driver.open(resume=thread_id, cwd=outside, sandbox_mode="workspace-write")
    driver.turn(call("shell", command=f"touch a {outside}/b"))
    assert [path.name for path in (*workspace.iterdir(), *outside.iterdir())] == ["a"]


def test_an_exec_thread_does_not_gain_the_interactive_default(driver):
    driver.open(command="exec")
    driver.turn()
    assert driver.open(resume="last").policy.permissions.mode == "read-only"


def test_two_processes_never_write_one_thread(driver):
    driver.turn()
    first, driver.session = driver.session, None
    with first, pytest.raises(PolicyError, match="open in another process"):
        driver.open(resume="last")
    assert driver.open(resume="last").thread_id == first.thread_id


@pytest.mark.parametrize(
    ("old", "new", "hint"),
    [(b'{"version":1', b'{"version":2', "Upgrade"), (b'{"type":"items"', b"{{", "damaged")],
)
def test_a_log_that_cannot_be_read_is_named_and_left_alone(driver, home, old, new, hint):
    driver.turn()
    path = stored(driver, home)
    driver.close()
    path.write_bytes(changed := path.read_bytes().replace(old, new, 1))
    with pytest.raises(PolicyError, match=hint):
        driver.open(resume=path.stem)
    assert path.read_bytes() == changed


def test_a_thread_whose_workspace_is_gone_says_so(driver, workspace, outside):
    thread_id = driver.open().thread_id
    driver.turn()
    driver.close()
    shutil.rmtree(workspace)
    with pytest.raises(PolicyError, match="is gone"):
        driver.open(resume=thread_id, cwd=outside)


def test_a_session_in_which_nothing_was_said_leaves_no_thread(driver, home):
    driver.open()
    driver.close()
    assert not list((home / ".agent").glob("*/*.jsonl"))


def test_a_dropped_stream_never_runs_a_command_twice(driver, workspace):
    step = call("shell", command="echo x >> count")
    driver.turn(cut([step]), step)
    assert (workspace / "count").read_text() == "x\n" and driver.seen(events.Retrying)


def test_another_model_gets_the_history_without_the_reasoning(driver):
    driver.turn([reasoning("hm"), say("hello")])
    driver.server.offer("other")
    driver.session.model.switch("other")
    driver.turn()
    assert driver.server.requests[-1]["model"] == "other" and "hello" in driver.texts()
    assert not [item for item in driver.input() if item["type"] == "reasoning" or "id" in item]
    assert driver.open(resume="last").model.provider.model == "other"


def test_a_message_typed_during_the_turn_reaches_the_next_step(driver):
    def typed_meanwhile(request):
        driver.session.queue("and this")
        return say("nearly")

    driver.turn(typed_meanwhile, say("both"))
    assert driver.texts()[-1] == "and this" and driver.ending.answer == "both"


def test_a_child_that_inherited_the_log_does_not_keep_its_lock(driver, home):
    driver.turn()
    path = str(stored(driver, home))
    held = driver.session._thread._file._descriptor
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[held]):
        assert driver.open(resume="last").thread_id in path


def test_undo_of_a_thread_that_is_open_points_to_the_slash_command(driver, workspace):
    driver.turn(call("shell", command="touch f"))
    result = agent("undo", cwd=workspace)
    assert result.returncode and "/undo" in result.stderr and (workspace / "f").exists()


def test_a_thread_of_only_the_users_own_commands_is_the_one_that_undo_finds(driver, workspace):
    driver.turn(call("shell", command="touch earlier"))
    driver.open().run_command("touch mine")
    driver.close()
    assert "Removed: mine" in agent("undo", cwd=workspace).stdout
    assert "touch mine" in agent("log", cwd=workspace).stdout


def test_threads_may_record_at_once(home):
    thread = Thread(str(home / ".agent"), "/")
    thread.append("user", message("user", "go"))

    def record(name):
        for number in range(300):
            thread.remember(**{name: number})
            thread.save()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(record, "abcd"))
    thread.close()
    assert len(Path(log_path(str(home / ".agent"), thread.id)).read_text().splitlines()) == 1202


def test_a_stray_file_among_the_threads_hides_none_of_them(driver, home):
    driver.turn(prompt="real")
    folder = stored(driver, home).parent
    (folder / "bare.jsonl").write_text('{"version":1}\n')
    (folder / "folder.jsonl").mkdir()
    (folder / "dangling.jsonl").symlink_to("nowhere")
    assert [info.title for info in list_threads(str(home / ".agent"), str(driver.workspace))] == ["real"]
