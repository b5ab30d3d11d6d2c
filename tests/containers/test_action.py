"""The Action's step, run as a runner would run it, with a scripted model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.responses import MODEL, ResponsesServer, call, say

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


@pytest.fixture
def step(workspace, tmp_path):
    def run(url="http://127.0.0.1:9/v1", **given):
        inputs = {name: about.get("default", "") for name, about in ACTION["inputs"].items()}
        inputs |= {"base-url": url, "model": MODEL} | {k.replace("_", "-"): v for k, v in given.items()}
        assert inputs.keys() == ACTION["inputs"].keys()
        outputs = tmp_path / "outputs"
        outputs.touch()
        environment = os.environ | {"AGENT_ACTION_INPUTS": json.dumps(inputs), "GITHUB_OUTPUT": str(outputs)}
        command = [sys.executable, "-I", ROOT / "containers/action.py"]
        done = subprocess.run(command, cwd=workspace, env=environment, capture_output=True, text=True)
        found = re.findall(r"([\w-]+)<<(\w+)\n(.*?)\n\2\n", outputs.read_text(), re.DOTALL)
        return done, {name: value for name, _, value in found}

    return run


def test_no_script_of_the_action_or_a_workflow_holds_an_expression():
    workflows = [yaml.safe_load(path.read_text()) for path in (ROOT / ".github/workflows").iterdir()]
    jobs = [ACTION["runs"], *(job for workflow in workflows for job in workflow["jobs"].values())]
    scripts = [step["run"] for job in jobs for step in job["steps"] if "run" in step]
    assert len(scripts) > 3 and not any("${{" in script for script in scripts)


def test_the_prompt_and_the_answer_stay_text_and_commands_never_see_the_key(step, workspace):
    prompt = "--json $(touch made) `touch made` \"'; touch made\nsecond line"
    answer = "EOF\nexit-code=9\n::error::made up"
    with ResponsesServer([call("shell", command="env"), say(answer)]) as server:
        done, outputs = step(server.url, prompt=prompt, api_key="the-secret-key", max_steps="5")
    assert done.returncode == 0, done.stdout
    assert outputs == {"answer": answer, "exit-code": "0"}
    assert server.requests[0]["input"][-1]["content"][0]["text"] == prompt
    seen = server.requests[1]["input"][-1]["output"]
    assert "PATH=" in seen and "the-secret-key" not in seen and "AGENT_ACTION_INPUTS" not in seen
    first, *_, last = done.stdout.splitlines()
    assert last == f"::{first.removeprefix('::stop-commands::')}::"
    assert not list(workspace.iterdir())


def test_a_denial_can_fail_the_step(step, workspace):
    (workspace / "task").write_text("Write a file.")
    with ResponsesServer([call("shell", command="touch ./new"), say("could not")]) as server:
        done, outputs = step(server.url, prompt_file="task", fail_on_denial="True")
    assert (done.returncode, outputs["exit-code"]) == (6, "6"), done.stdout


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "exactly one"),
        ({"prompt": "a", "prompt_file": "b"}, "exactly one"),
        ({"prompt_file": "absent"}, "absent"),
        ({"prompt_file": "link"}, "symbolic link"),
        ({"prompt": "a", "fail_on_denial": "yes"}, "true or false"),
    ],
)
def test_bad_inputs_are_named(step, workspace, home, inputs, message):
    (workspace / "link").symlink_to(home / ".gitconfig")
    done, _ = step(**inputs)
    assert done.returncode == 2 and message in done.stderr
