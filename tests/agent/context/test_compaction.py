import json

from agent.items import message
from tests.support.driver import Driver, assert_each_call_has_one_output, extends
from tests.support.responses import Reply, call, overflow, say, status

PLAN = call("update_plan", plan=[{"step": "mend the parser", "status": "in_progress"}])


def echo(text):
    return call("shell", command=f"echo {text}")


def assert_essentials_survive(driver):
    texts = driver.texts()
    assert texts[0].startswith("<permissions instructions>")
    for essential in "house rules", "my request", "mend the parser", "<cwd>":
        assert sum(essential in text for text in texts) == 1, essential
    assert "old work" not in json.dumps(driver.input())


def test_past_the_limit_the_thread_is_summarised_and_the_turn_goes_on(driver, workspace):
    (workspace / "AGENTS.md").write_text("house rules")
    driver.open(model_auto_compact_token_limit=5000)
    driver.turn(
        PLAN,
        Reply([echo("old work")], input_tokens=6000),
        say("my summary"),
        say("finished"),
        prompt="my request",
    )
    assert driver.ending.answer == "finished" and "my summary" in "".join(driver.texts())
    assert_essentials_survive(driver)
    assert extends(driver.server.requests[2], driver.server.requests[1])  # the summary request is cached too


def test_the_providers_route_is_used_where_it_exists(workspace):
    (workspace / "AGENTS.md").write_text("house rules")
    sealed = {"type": "compaction", "encrypted_content": "sealed"}

    def compacted(request):
        return [item for item in request["input"] if item.get("role") == "user"] + [sealed]

    with Driver(workspace, compact=[compacted, [message("user", "again"), sealed]]) as driver:
        driver.turn(PLAN, echo("old work"), prompt="my request")
        for _ in range(2):  # the second reply has lost the task
            driver.session.policy.set("read-only")
            driver.session.model.compact()
            driver.turn(prompt="again")
            assert sealed in driver.input() and "read-only" in driver.texts()[0]
            assert_essentials_survive(driver)


def test_a_compaction_that_overflows_is_trimmed_in_whole_pairs(driver):
    work = [[echo(n), echo(n)] for n in range(6)]
    driver.turn(
        *work, overflow(), overflow(), overflow(), say("my summary"), say("finished"), prompt="my request"
    )
    assert driver.ending.answer == "finished"
    attempts = driver.server.requests[7:10]
    assert len(attempts[2]["input"]) < len(attempts[0]["input"])
    for request in attempts:
        assert "my request" in json.dumps(request["input"])
        assert_each_call_has_one_output(request)


def test_a_failed_compaction_loses_nothing(driver):
    driver.turn(echo("old work"))
    before = driver.server.requests[-1]
    driver.steps.append(status(401, "invalid_api_key"))
    driver.session.model.compact()
    driver.turn()
    assert extends(driver.server.requests[-1], before) and "key" in driver.notices()


def test_a_first_message_that_cannot_fit_fails_at_once(driver):
    driver.turn(overflow())
    assert driver.ending.cause == "error" and len(driver.server.requests) == 1


def test_a_compacted_thread_resumes_compacted(driver):
    driver.turn(echo("old work"))
    driver.steps.append(say("my summary"))
    driver.session.model.compact()
    driver.turn()
    before = driver.server.requests[-1]
    driver.open(resume="last")
    driver.turn()
    assert extends(driver.server.requests[-1], before) and "old work" not in json.dumps(driver.input())
