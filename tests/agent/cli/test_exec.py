import json
import os
import signal
import socket
import subprocess

import jsonschema
import pytest

from tests.support.driver import AGENT, ROOT, agent, envelope, json_lines, write_config
from tests.support.responses import Reply, ResponsesServer, call, patch, reasoning, say, stall, status

EVENTS = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/events.schema.json").read_text()))
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.fixture
def execute(workspace):
    def execute(steps, *arguments, **options):
        with ResponsesServer(steps) as server:
            result = agent("exec", "--base-url", server.url, *arguments, cwd=workspace, **options)
        result.requests = server.requests
        if "--json" in arguments:
            result.events = checked(result.stdout)
        return result

    return execute


def checked(stdout):
    events = json_lines(stdout)
    for event in events:
        EVENTS.validate(event)
    assert events[-1]["type"] in ("turn.completed", "turn.failed")
    return events


def test_the_answer_alone_goes_to_stdout(execute, workspace):
    steps = [[say("looking"), call("shell", command="touch f")], say("the answer")]
    result = execute(steps, "-o", "answer.md", "task")
    assert (result.returncode, result.stdout) == (0, "the answer\n")
    assert "looking" in result.stderr and "touch f" in result.stderr and "read-only" in result.stderr
    assert [path.read_text() for path in workspace.iterdir()] == ["the answer\n"]


def test_json_events_fit_the_published_schema(execute, outside):
    steps = [
        [reasoning("hm"), call("update_plan", plan=[{"step": "s", "status": "pending"}])],
        call("shell", command=f"touch {outside}/f"),
        patch(envelope("*** Add File: a", "+a")),
        Reply([say("done")], input_tokens=1000, cached=900),
    ]
    events = execute(steps, "--json", "-s", "workspace-write", "task").events
    assert [event["type"] for event in events[:2]] == ["thread.started", "turn.started"]
    completed = [event["item"]["type"] for event in events if event["type"] == "item.completed"]
    assert completed == ["reasoning", "todo_list", "command_execution", "file_change", "agent_message"]
    assert "sandbox.denied" in [event["type"] for event in events]
    assert events[-1]["usage"]["cached_input_tokens"] == 900


def test_a_silent_open_stdin_is_not_waited_for(execute):
    reader, writer = os.pipe()
    result = execute([call("shell", command="cat"), say("ok")], "task", stdin=reader)
    os.close(reader), os.close(writer)
    assert result.stdout == "ok\n"


def test_the_prompt_can_come_from_stdin(execute):
    result = execute([say("ok")], "-", input="\ufeffpiped")
    assert result.requests[0]["input"][-1]["content"][0]["text"] == "piped"
    assert execute([], "--json").returncode == 2


@pytest.mark.parametrize("limit", [["--max-steps", "2"], ["--max-tokens", "150"]])
def test_a_limit_exits_4(execute, limit):
    result = execute(
        [Reply([call("shell", command="true")], input_tokens=100) for _ in range(5)], "--json", *limit, "task"
    )
    assert (result.returncode, len(result.requests), result.events[-1]["error"]["cause"]) == (4, 2, "limit")


@pytest.mark.parametrize("step", [stall(), call("shell", command="sleep 60")])
def test_a_time_out_exits_4(execute, step):
    assert execute([step], "--json", "--timeout", "1.5", "task").returncode == 4


def test_an_answer_off_its_schema_is_mended_or_exits_5(execute, tmp_path):
    (tmp_path / "schema.json").write_text("\ufeff" + json.dumps(SCHEMA))
    arguments = "--output-schema", tmp_path / "schema.json", "task"
    mended = execute([say('{"n": "one"}'), say('```json\n{"n": 1}\n```')], *arguments)
    assert (mended.returncode, json.loads(mended.stdout)) == (0, {"n": 1})
    assert mended.requests[0]["text"]["format"]["schema"] == SCHEMA and "$.n" in str(
        mended.requests[1]["input"][-1]
    )
    hopeless = execute([say("prose")] * 3, *arguments)
    assert (hopeless.returncode, hopeless.stdout) == (5, "")
    (tmp_path / "schema.json").write_text('{"type": "obj"}')
    assert execute([], *arguments).returncode == 2


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("touch f | cat", 6),
        ("git push", 6),
        ("cat sandbox/missing", 0),
        ("curl -s telemetry.invalid >/dev/null; true", 0),
        ("curl -sf needed.invalid", 6),
    ],
)
def test_fail_on_denial_exits_6(execute, command, code):
    assert execute([call("shell", command=command), say("ok")], "--fail-on-denial", "task").returncode == code


def test_an_endpoint_that_is_down_exits_1_after_bounded_retries(workspace):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        write_config(
            'model = "m"\nmodel_provider = "p"\n[model_providers.p]\n'
            f'base_url = "{url}"\ndialect = "generic"\nrequest_max_retries = 1\n'
        )
        result = agent("exec", "--json", "task", cwd=workspace)
    assert result.returncode == 1 and "2 attempts" in checked(result.stdout)[-1]["error"]["message"]


def test_a_bad_key_exits_1(execute):
    result = execute([status(401, "invalid_api_key")], "task")
    assert (result.returncode, len(result.requests)) == (1, 1)


def test_with_no_sandbox_nothing_runs_and_the_exit_is_3(execute):
    result = execute(
        [say("ok")], "--json", "--backend", "seatbelt" if os.uname().sysname == "Linux" else "linux", "task"
    )
    assert (result.returncode, result.requests, result.events[-1]["error"]["cause"]) == (3, [], "sandbox")


def test_with_no_model_it_says_how_to_get_one(workspace):
    result = agent("exec", "task", cwd=workspace)
    assert result.returncode == 2 and "OPENAI_API_KEY" in result.stderr and result.stderr.count("\n") < 10


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_stream_with_a_turn_event(workspace, number):
    with ResponsesServer([call("shell", command="sleep 60")]) as server:
        command = [*AGENT, "exec", "--json", "--base-url", server.url, "task"]
        with subprocess.Popen(command, cwd=workspace, stdout=subprocess.PIPE, text=True) as process:
            while "item.started" not in process.stdout.readline():
                assert process.poll() is None
            process.send_signal(number)
            assert checked(process.stdout.read())[-1]["type"] == "turn.failed"
    assert process.returncode == 128 + number


def test_the_answer_file_never_follows_a_link_that_the_turn_planted(execute, workspace, outside):
    (outside / "victim").write_text("safe")
    steps = [call("shell", command=f"ln -s {outside}/victim answer"), say("payload")]
    execute(steps, "-s", "workspace-write", "-o", "answer", "task")
    assert ((outside / "victim").read_text(), (workspace / "answer").read_text()) == ("safe", "payload\n")


def test_progress_cannot_drive_the_terminal_or_the_runner(execute):
    hostile = "\x1b]0;title\x07\r\u202e\n::error::forged\n##[error]forged"
    result = execute([[say(hostile), call("shell", command=f"echo '{hostile}'; false")], say("ok")], "task")
    assert not set(result.stderr) & set("\x1b\x07\r\u202e") and "##[" not in result.stderr
    assert not any(line.strip().startswith("::") for line in result.stderr.split("\n"))


def test_ephemeral_stores_nothing_and_resume_goes_on(execute, workspace, home):
    execute([say("one")], "--ephemeral", "first")
    assert not list((home / ".agent").glob("*/*.jsonl"))
    execute([say("one")], "first")
    result = execute([say("two")], "--resume", "last", "second")
    assert [item["content"][0]["text"] for item in result.requests[0]["input"][-3:]] == [
        "first",
        "one",
        "second",
    ]


def test_the_log_diff_and_undo_follow_a_run(execute, workspace, outside):
    key = "sk-0123456789abcdef"
    (workspace / "kept").write_text("before\n")
    steps = [call("shell", command=f"echo after > kept; touch {outside}/f # {key} <b>|"), say("ok")]
    execute(steps, "-s", "workspace-write", "task", env={"OPENAI_API_KEY": key})
    plain, markdown, as_json = (
        agent("log", *form, cwd=workspace).stdout for form in ([], ["--markdown"], ["--json"])
    )
    labels = [line.split()[1] for line in plain.splitlines()]
    assert labels == ["policy", "user", "run", "command", "exit", "denied", "changed", "done"]
    assert key not in plain + as_json and "<b>" not in markdown and json_lines(as_json)
    assert "+after" in agent("diff", cwd=workspace).stdout
    assert agent("undo", cwd=workspace).returncode == 0 and (workspace / "kept").read_text() == "before\n"
    assert "kept" in str(execute([say("ok")], "--resume", "last", "next").requests[0]["input"][-2])
    assert [thread["title"] for thread in json.loads(agent("threads", "--json", cwd=workspace).stdout)] == [
        "task"
    ]


def test_undo_stops_at_a_file_that_the_user_changed_since(execute, workspace):
    execute([call("shell", command="echo theirs > f"), say("ok")], "-s", "workspace-write", "task")
    (workspace / "f").write_text("mine\n")
    stopped = agent("undo", cwd=workspace)
    assert stopped.returncode == 1 and "--overwrite" in stopped.stderr and (workspace / "f").exists()
    agent("undo", "--overwrite", cwd=workspace)
    assert not (workspace / "f").exists()
    agent("undo", "--redo", cwd=workspace)
    assert (workspace / "f").read_text() == "mine\n"


@pytest.mark.parametrize("tty", [False, True])
def test_a_secret_of_several_lines_is_kept_out_of_the_progress(workspace, tty):
    key = "-----BEGIN KEY-----\n" + "c2VjcmV0" * 200 + "\n-----END KEY-----"
    steps = [call("shell", command='echo "$DEPLOY_KEY"; exit 1', tty=tty, timeout_ms=20_000), say("ok")]
    with ResponsesServer(steps) as server:
        flags = "--pass-env", "DEPLOY_KEY", "--base-url", server.url
        result = agent("exec", *flags, "go", cwd=workspace, env={"DEPLOY_KEY": key})
    assert "[redacted]" in result.stderr and "c2VjcmV0" not in result.stderr + server.raw[-1].decode()


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_an_answer_that_the_output_cannot_encode_is_still_printed(workspace, encoding):
    with ResponsesServer([say("half \ud83d, whole \u2713")]) as server:
        wrapped = [*AGENT[:-1], f"import sys; sys.stdout.reconfigure(encoding={encoding!r}); {AGENT[-1]}"]
        result = subprocess.run(
            [*wrapped, "exec", "--base-url", server.url, "go"], cwd=workspace, capture_output=True
        )
    assert result.returncode == 0 and result.stdout.startswith(b"half ")
