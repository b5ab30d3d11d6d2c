"""The user and the model are told the names of secrets, and the model can ask for one."""

import json

import pytest

from agent.frontends.terminal.commands import header
from tests.support.driver import agent
from tests.support.responses import call

VALUE = "q7Zk2Xv9Lm4Rt8Wb"
LENGTH = 'echo "length ${#FORGE_TOKEN} $FORGE_TOKEN"'


@pytest.fixture(autouse=True)
def secrets(workspace, monkeypatch):
    monkeypatch.setenv("FORGE_TOKEN", VALUE)
    monkeypatch.setenv("INDEX_URL", f"https://me:{VALUE}@index.example/")
    (workspace / ".env").write_text(f"KEY={VALUE}\n")
    (workspace / "store.p12").write_text(VALUE)


def test_secrets_are_named_and_never_shown(driver, workspace):
    driver.turn()
    (message,) = [text for text in driver.texts() if text.startswith("<permissions")]
    rows = str(header(driver.session).rows)
    text, as_json = (agent("policy", "show", *flags, cwd=workspace).stdout for flags in ((), ["--json"]))
    for shown in (message, rows, text, as_json):
        assert VALUE not in shown
        assert all(name in shown for name in (".env", "$INDEX_URL", "store.p12", "FORGE_TOKEN"))
    assert "FORGE_TOKEN" in json.loads(as_json)["withheld"]


def test_the_model_can_ask_for_a_variable_and_still_does_not_see_it(driver):
    asking = call("shell", command=LENGTH, permissions={"env": ["FORGE_TOKEN"]})
    granted, later = driver.turn(asking, call("shell", command=LENGTH), answers=["once"])
    assert "length 16 [redacted]" in granted and "length 0" in later
    assert driver.questions[0].opens == ("read the variable FORGE_TOKEN",)
    driver.turn(asking, answers=["project"])
    driver.open()
    driver.turn(call("shell", command=LENGTH))
    assert "length 16 [redacted]" in driver.outputs()[-1]


@pytest.mark.parametrize(("name", "why"), [("OPENAI_API_KEY", "model's own key"), ("ABSENT", "not set")])
def test_no_grant_opens_the_models_key_or_a_variable_that_is_not_set(name, why, driver, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", VALUE[::-1])
    (output,) = driver.turn(call("shell", command="true", permissions={"env": [name]}))
    assert why in output and not driver.questions


def test_a_diff_does_not_show_a_secret_whose_folder_was_moved(workspace):
    (workspace / "app").mkdir()
    (workspace / ".env").rename(workspace / "app/.env")
    (workspace / "app/main.py").write_text("print()\n")
    assert agent("sandbox", "--", "mv", "app", "web", cwd=workspace).returncode == 0
    patch = agent("diff", cwd=workspace).stdout
    assert "web/main.py" in patch and VALUE not in patch
