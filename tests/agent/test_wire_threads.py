"""Whole threads on each wire: length, refusals, changes of model, and cost."""

import itertools
import json
import random

import pytest

from agent.items import message
from tests.support.driver import Driver, agent, json_lines, write_config
from tests.support.responses import (
    Reply,
    Stream,
    call,
    events,
    frame,
    raw_call,
    reasoning,
    say,
    stall,
    status,
)
from tests.support.wires import PNG, ROUTES, WireDriver, WiresServer, blocks

each_wire = pytest.mark.parametrize("wire", ROUTES)


def echo(text):
    return call("shell", command=f"echo {text}")


def test_a_long_thread_keeps_anthropics_rules_through_a_compaction_an_interrupt_and_a_resume(workspace):
    (workspace / "a.png").write_bytes(PNG)
    with WireDriver(workspace, "messages") as driver:
        server = driver.server

        def work(count):
            return [
                [reasoning("hm"), say("so"), *map(echo, range(12 if n == 3 else 1))] for n in range(count)
            ]

        def interrupt(request):
            driver.session.interrupt()
            return stall(after=0)

        session = driver.open(model="claude-opus-5-6")
        driver.turn(
            *work(15), [reasoning(""), call("view_image", path="a.png")], [reasoning("hm"), say("ok")]
        )
        driver.turn(*work(2), interrupt)
        assert driver.ending.cause == "interrupted"
        session.policy.set("read-only")
        driver.turn(*work(2))
        driver.open(resume="last")
        driver.turn(*work(5))
        for earlier, later in itertools.pairwise(server.requests):
            before, after = ([block[:2] for block in blocks(request)] for request in (earlier, later))
            assert after[: len(before)] == before
        assert all(later[0] == earlier[1] for earlier, later in itertools.pairwise(server.cache_reads))
        assert server.raw[-1].count(b'"signature"') == 26

        too_long = status(400, "invalid_request_error", "prompt is too long")
        driver.turn(*work(1), too_long, too_long, echo("no summary"), say("my summary"), *work(5))
        assert driver.ending.answer == "done" and b"my summary" in server.raw[-1]
        driver.open(resume="last")
        driver.turn(*work(2))
    assert (
        driver.ending.answer == "done" and not server.refusals and "goes on without" not in driver.notices()
    )


def test_a_thread_moves_from_wire_to_wire_with_its_calls_and_images(workspace):
    (workspace / "a.png").write_bytes(PNG)
    with WireDriver(workspace, "") as driver:
        for number, driver.wire in enumerate(
            ["responses", "messages", "chat", "messages", "responses", "chat"]
        ):
            driver.open(resume="last" if number else None)
            driver.turn(
                [reasoning(f"thought-{number}"), echo(f"ran-{number}"), call("view_image", path="a.png")]
            )
            sent = driver.server.raw[-1].decode()
            assert driver.server.paths[-1].endswith(ROUTES[driver.wire]) and driver.ending.answer == "done"
            assert all(f"ran-{n}" in driver.outputs()[2 * n] for n in range(number + 1))
            assert (sent.count("thought-"), sent.count("iVBOR")) == (1, number + 1)
    assert not driver.server.refusals


def test_a_summary_that_only_its_provider_can_read_is_put_in_words_for_the_next(workspace, monkeypatch):
    sealed = [message("user", "go"), {"type": "compaction", "encrypted_content": "sealed"}]
    with Driver(workspace, compact=[sealed]) as driver, WiresServer([say("ok")]) as claude:
        claude.offer("claude-opus-5-6")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", claude.url.removesuffix("/v1"))
        write_config(f'base_url = "{driver.server.url}"')
        driver.open(base_url=None)
        driver.turn()
        driver.session.model.compact()
        driver.steps.append(say("in words"))
        write_config(
            "model_providers.anthropic.price = { input = 1, output = 1 }\nmodel_context_window = 99000"
        )
        driver.session.model.switch("claude-opus-5-6")
        driver.turn()
    assert b"in words" in claude.raw[0] and b"sealed" not in claude.raw[0]


class Picky(WireDriver):
    """Refuses any request that holds one of `refused`, without saying where."""

    refused, refusal, most_bytes = (), status(400, "invalid_request_error", "no"), 10**9

    def _next_step(self):
        def step(request):
            text = json.dumps(request)
            if len(text) > self.most_bytes or any(mark in text for mark in self.refused):
                return self.refusal
            return say("OK") if "only tests the connection" in text else super(Picky, self)._next_step()

        return step


@each_wire
def test_whichever_item_is_refused_the_next_turn_succeeds_and_loses_no_more_than_it_must(workspace, wire):
    chance, marks = random.Random(wire), (f"<{number}>" for number in itertools.count())
    with Picky(workspace, wire) as driver:
        for _ in range(3):
            driver.open()
            for _ in range(6):
                kinds = [
                    lambda: call("update_plan", plan=[], explanation=next(marks)),
                    lambda: raw_call("update_plan", next(marks)),
                    lambda: call("view_image", path=next(marks)),
                ]
                steps = [
                    [reasoning(f"thought {next(marks)}"), say(next(marks))][: chance.randrange(3)]
                    + [chance.choice(kinds)() for _ in range(chance.randint(1, 2))]
                    for _ in range(chance.randrange(3))
                ]
                driver.turn(*steps, say(next(marks)), prompt=next(marks))
                driver.turn()
                before = driver.server.raw[-1].decode()
                held = [f"<{n}>" for n in range(int(next(marks)[1:-1])) if f"<{n}>" in before]
                driver.refused = (*driver.refused, mark := chance.choice(held))
                driver.turn(prompt="next")
                assert driver.ending.answer == "done", driver.ending
                after = driver.server.raw[-1].decode()
                assert {m for m in held if m not in after and f"thought {m}" not in before} <= {mark}
        assert driver.notices().count("goes on without") >= 18
    assert not driver.server.refusals


@each_wire
@pytest.mark.parametrize("refusal", [status(400, "invalid_image"), status(413)])
def test_a_refused_image_is_left_out_for_good(workspace, wire, refusal):
    (workspace / "a.png").write_bytes(PNG)
    with Picky(workspace, wire) as driver:
        driver.refused, driver.refusal = ["iVBOR"], refusal
        driver.turn(echo("kept"), call("view_image", path="a.png"))
        assert driver.ending.answer == "done" and "without its images" in driver.notices()
        count = len(driver.server.raw)
        driver.open(resume="last")
        driver.turn()
        assert len(driver.server.raw) == count + 1 and "kept" in driver.outputs()[0]


def test_a_refused_item_does_not_stop_a_compaction(workspace):
    with Picky(workspace, "responses") as driver:
        driver.turn(echo("$((6 * 7))x"))
        driver.refused = ["42x"]
        driver.session.model.compact()
    assert "without a call's output" in driver.notices() and "Compacted from" in driver.notices()


@each_wire
def test_a_full_window_in_words_that_we_do_not_know_is_compacted_and_no_item_is_blamed(workspace, wire):
    with Picky(workspace, wire) as driver:
        driver.turn(*(call("shell", command="seq 1000") for _ in range(6)), prompt="my task")
        driver.most_bytes = len(driver.server.raw[-1]) - 4000
        driver.turn(prompt="my next task")
        assert driver.ending.answer == "done" and b"my next task" in driver.server.raw[-1]
    assert "Compacted from" in driver.notices() and "goes on without" not in driver.notices()


def test_a_refusal_that_is_not_the_historys_fault_costs_it_nothing(workspace):
    with Picky(workspace, "responses") as driver:
        driver.turn([reasoning("hm"), echo("kept")])
        before, driver.refused = driver.input(), ["model"]
        driver.turn()
        assert driver.ending.cause == "error" and len(driver.server.raw) == 6
        driver.refused = ()
        driver.turn()
        assert driver.input()[: len(before)] == before


@pytest.mark.parametrize(("code", "requests"), [("invalid_request_error", 7), ("invalid_prompt", 1)])
def test_a_refused_prompt_fails_its_own_turn_and_no_other(workspace, code, requests):
    with Picky(workspace, "responses") as driver:
        driver.refused, driver.refusal = ["unwanted"], status(400, code)
        driver.turn(prompt="first")
        driver.turn(prompt="unwanted")
        assert driver.ending.cause == "error" and len(driver.server.raw) <= 1 + requests
        driver.turn()
        assert driver.ending.answer == "done" and "first" in driver.texts()


@each_wire
def test_a_response_with_neither_call_nor_answer_is_asked_for_again_and_then_fails(workspace, wire):
    with WireDriver(workspace, wire) as driver:
        driver.turn([], [reasoning("hm"), say(" ")])
        assert driver.ending.answer == "done"
        driver.turn([], [], [reasoning("hm")])
        assert "neither a call nor an answer" in driver.ending.message
    assert not driver.server.refusals


def test_a_preamble_is_no_answer(driver):
    driver.turn(say("I will look") | {"phase": "commentary"})
    assert driver.ending.answer == "done"


@pytest.mark.parametrize(
    ("text", "ran"), [('{"command": "echo a >> f"}', "a\n"), ('{"command": "echo', "b\n")]
)
def test_a_call_with_no_done_event_runs_if_it_is_whole_and_is_otherwise_retried(driver, workspace, text, ran):
    found = events([say("I will"), raw_call("shell", "")])
    found[-2] = {"type": "response.function_call_arguments.delta", "output_index": 1, "delta": text}
    found[-1]["response"]["output"] = []
    retried = [echo("b >> f")] if ran == "b\n" else []
    driver.turn(Stream(list(map(frame, found))), *retried)
    assert (workspace / "f").read_text() == ran


def test_a_model_that_the_server_lacks_is_rejected_and_the_thread_keeps_its_own(driver):
    driver.open()
    driver.server.offer("scripted", "sonnet-20270101", "text-embedding")
    model = driver.session.model
    assert model.names() == ["scripted", "sonnet-20270101"]
    with pytest.raises(ValueError, match=r"no model 'scriptd'. Did you mean 'scripted'"):
        model.switch("scriptd")
    assert model.provider.model == "scripted"
    model.switch("sonnet")
    assert model.provider.model == "sonnet"


def test_exec_shows_the_cost_and_stops_at_a_limit_and_refuses_one_that_it_cannot_keep(workspace, home):
    steps = (Reply([echo(n)], 100_000, 50_000, 1000) for n in itertools.count())
    with WiresServer(itertools.chain([Reply([say("ok")], 1000, 0, 1000)], steps)) as server:
        config = f'model_provider = "p"\n[model_providers.p]\nbase_url = "{server.url}/chat/completions"\n'
        write_config(config)
        unpriced = agent("exec", "--max-cost", "1", "go", cwd=workspace)
        assert unpriced.returncode and "price = {" in unpriced.stderr and not server.raw
        write_config(config + "price = { input = 2, cached_input = 0.2, output = 10 }")
        assert "$0.0120" in agent("exec", "go", cwd=workspace).stderr
        done = agent("exec", "--json", "--max-cost", "0.3", "go", cwd=workspace)
        assert "3,000 out, $0.36" in agent("exec", "--max-cost", "0.3", "go", cwd=workspace).stderr
    ending = json_lines(done.stdout)[-1]
    assert (ending["error"]["cause"], ending["usage"]["cost"], len(server.raw)) == ("limit", 0.36, 7)
    assert any(
        '"cost": 0.36' in json.dumps(json_lines(f.read_text())) for f in (home / ".agent/audit").iterdir()
    )


def test_a_wire_that_cannot_carry_a_schema_says_it_in_words(workspace):
    (workspace / "schema.json").write_text('{"type": "object", "required": ["verdict"]}')
    with WiresServer([echo(1), say('{"verdict": 1}')]) as server:
        flags = ["--base-url", f"{server.url}/messages", "--output-schema", "schema.json"]
        assert agent("exec", *flags, "go", cwd=workspace).stdout == '{"verdict": 1}\n'
    assert server.raw[-1].count(b"verdict") == 1
