"""The Job's own commands, in the runner image, with the restrictions that its pod asks for."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.conformance.steps import host
from tests.containers.test_job import POD, TASKS
from tests.support import responses
from tests.support.responses import call, say

IMAGE = os.environ.get("AGENT_TEST_RUNNER")
RESTRICTED = ("--user=1000:1000", "--cap-drop=ALL", "--security-opt=no-new-privileges", "--read-only")
# The scripted model listens on the container's own loopback. The first line that it prints is its address.
WITH_MODEL = """
exec 3< <(sleep 300 | python3 -u /test/responses.py /test/steps.json)
read -r OPENAI_BASE_URL <&3
export OPENAI_BASE_URL
exec "$@"
"""


@pytest.mark.skipif(not IMAGE, reason="needs the runner image: run scripts/engine runner")
def test_a_task_of_the_job_runs_confined_and_prints_its_patch(tmp_path, workspace, outside):
    host(
        f"git init -q; git commit --allow-empty -qm first; git bundle create {outside}/project HEAD main",
        workspace,
    )
    script = "echo made > new; echo x > .git/hooks/pre-commit; echo key=$OPENAI_API_KEY >> new"
    (outside / "steps.json").write_text(json.dumps([call("shell", command=script), say("done")]))
    (outside / "responses.py").write_text(Path(responses.__file__).read_text())
    for volume in POD["volumes"]:
        (tmp_path / "volumes" / volume["name"]).mkdir(parents=True)
        (tmp_path / "volumes" / volume["name"]).chmod(0o777)
    (tmp_path / "volumes/prompts/1").write_text(TASKS["data"]["1"])

    def run(container, *prefix):
        mounts = [
            f"--volume={tmp_path}/volumes/{m['name']}:{m['mountPath']}" for m in container["volumeMounts"]
        ]
        options = [
            "--rm",
            "--network=none",
            f"--volume={outside}:/test:ro",
            f"--workdir={container.get('workingDir', '/')}",
        ]
        options += ["--env=JOB_COMPLETION_INDEX=1", "--env=OPENAI_API_KEY=the-secret-key"]
        command = [word.replace("$(REPOSITORY)", "/test/project") for word in container["command"]]
        done = subprocess.run(
            ["docker", "run", *RESTRICTED, *options, *mounts, IMAGE, *prefix, *command],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(POD["initContainers"][0])
    events, _, patch = run(POD["containers"][0], "bash", "-c", WITH_MODEL, "bash").partition("diff --git")
    kinds = [json.loads(line)["type"] for line in events.splitlines()]
    assert "sandbox.denied" in kinds and kinds[-1] == "turn.completed"
    assert patch.endswith("+made\n+key=\n")
    assert not (tmp_path / "volumes/workspace/project/.git/hooks/pre-commit").exists()
