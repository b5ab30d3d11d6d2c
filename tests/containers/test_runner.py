"""The Job's, the GitLab example's and the Action's own steps, in containers laid out as their runners do."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.conformance.steps import host
from tests.containers.test_action import ACTION, ROOT
from tests.containers.test_job import CONTAINERS, POD, TASKS
from tests.support.responses import call, say

IMAGE = os.environ.get("AGENT_TEST_RUNNER")
pytestmark = pytest.mark.skipif(not IMAGE, reason="needs the runner image: run scripts/engine runner")

RESTRICTED = ("--user=1000:1000", "--cap-drop=ALL", "--security-opt=no-new-privileges", "--read-only")
TOKEN = "Z2l0bGFiLWNpLXRva2VuOnRoZS1qb2JzLXRva2Vu"
LIBPYTHON = next(Path("/usr/lib").glob("*/libpython3.11.so.1.0"), None)
# The scripted model listens on the container's own loopback. The first line that it prints is its address.
WITH_MODEL = """
exec 3< <(sleep 300 | python3 -u /test/responses.py /test/steps.json)
read -r OPENAI_BASE_URL <&3
export OPENAI_BASE_URL
exec "$@"
"""


@pytest.fixture
def run(outside, workspace):
    """Runs a command in a container with no network, beside a model that runs `script`."""
    host(
        f"""git init -q; echo one >file; git add file; git commit -qm first
        echo two >>file; git commit -qam second
        git clone -q --bare . {outside}/project; cp {ROOT}/tests/support/responses.py {outside}""",
        workspace,
    )

    def run(options, *command, script=None, image=IMAGE):
        if script:
            (outside / "steps.json").write_text(json.dumps([call("shell", command=script), say("done")]))
            command = ("bash", "-c", WITH_MODEL, "bash", *command)
        docker = ["docker", "run", "--rm", "--network=none", f"--volume={outside}:/test:ro"]
        done = subprocess.run([*docker, *options, image, *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_the_job_runs_each_task_confined_and_its_patches_are_gathered(run, tmp_path, workspace, outside):
    host(f"git bundle create {outside}/bundle HEAD main", workspace)
    script = "git checkout -qb fix; echo $JOB_COMPLETION_INDEX key=$OPENAI_API_KEY >new; git add new"
    script += "; git commit -qm fix; printf '\\0\\377' >binary; echo x >.git/hooks/pre-commit"
    for index, task in TASKS["data"].items():
        pod = tmp_path / f"pod-{index}"
        for volume in POD["volumes"]:  # as fsGroup leaves an emptyDir
            host(f"install -d -m 2777 -g 1000 {pod}/{volume['name']}", workspace)
        (pod / "prompts" / index).write_text(task)
        for container in (*POD["initContainers"], *POD["containers"]):
            options = [f"--volume={pod}/{m['name']}:{m['mountPath']}" for m in container["volumeMounts"]]
            options += [*RESTRICTED, f"--workdir={container.get('workingDir', '/')}"]
            options += [f"--env=JOB_COMPLETION_INDEX={index}", "--env=OPENAI_API_KEY=the-secret-key"]
            command = [word.replace("$(REPOSITORY)", "/test/bundle") for word in container["command"]]
            log = run(options, *command, script=script if container["name"] == "agent" else None)
        (pod / "log").write_text(log)
        assert '"sandbox.denied"' in log and not (pod / "workspace/project/.git/hooks/pre-commit").exists()
        assert (
            host("git -c safe.directory='*' log -1 --format=%an", pod / "workspace/project").stdout.strip()
            == "agent"
        )
    # With no cluster, this stands in for kubectl.
    listing = "".join(f"{index} pod-{index}\\n" for index in TASKS["data"])
    (outside / "kubectl").write_text(
        f'#!/bin/sh\n[ $1 = get ] && printf "{listing}" || cat {tmp_path}/$2/log\n'
    )
    host(f"chmod +x kubectl; PATH={outside}:$PATH {CONTAINERS}/gather-patches", outside)
    for index in TASKS["data"]:
        host(f"git clean -qf; git apply {outside}/{index}.patch", workspace)
        assert (workspace / "new").read_text() == f"{index} key=\n"
        assert (workspace / "binary").read_bytes() == b"\0\xff"


def test_the_gitlab_example_on_a_checkout_of_roots(run, tmp_path, outside):
    """The runner clones as root under umask 0, and includes the job's token from a file beside it."""
    project = "/builds/team/project"
    (builds := tmp_path / "builds").mkdir()
    host(
        f"""umask 0; git clone -q file://{outside}/project team/project
        mkdir team/project.tmp; cd team/project
        git checkout -q --detach; git config include.path {project}.tmp/.gitlab-runner.ext.conf
        git config -f ../project.tmp/.gitlab-runner.ext.conf \
            url.https://gitlab-ci-token:{TOKEN}@gitlab.example.com.insteadOf https://gitlab.example.com""",
        builds,
    )
    (line,) = yaml.safe_load((CONTAINERS / "gitlab-ci.yml").read_text())["review"]["script"]
    options = [f"--volume={builds}:/builds", f"--workdir={project}", f"--env=CI_JOB_TOKEN={TOKEN}"]
    options += ["--env=CI_MERGE_REQUEST_DIFF_BASE_SHA=HEAD~", "--env=CI_MERGE_REQUEST_TITLE=$(touch made)"]
    script = "set -e; git status; git diff HEAD~ | grep +two; git config -l; env"
    script += "; cat ../project.tmp/.g* || :; exit 7"
    log = run(options, "bash", "-c", f"{line}; agent log --json", script=script)
    assert '"exit_code":7' in log and TOKEN not in log
    assert sorted(os.listdir(builds / "team/project")) == [".git", "file", "review.md"]


@pytest.mark.skipif(not LIBPYTHON, reason="needs Debian's libpython3.11")
@pytest.mark.parametrize("user", ["0", "1001"])
def test_the_actions_steps_in_a_container_job(run, tmp_path, outside, user):
    """The runner's user owns the checkout, and the tool cache's Python is not where it was built to be."""
    (work := tmp_path / "work").mkdir()
    checkout, tool, action = "/__w/project/project", "/__w/_tool/Python/3.11/x64", "/__w/_actions/agent"
    (outside / "main.c").write_text(
        "int Py_BytesMain(int, char **);\nint main(int c, char **v) { return Py_BytesMain(c, v); }"
    )
    shutil.copytree(os.environ["AGENT_TEST_WHEELS"], outside / "wheels")
    host(
        f"""git clone -q file://{outside}/project project/project; mkdir -p _temp/home _actions/agent
        git -C project/project config includeIf.gitdir:{checkout}/.git.path /__w/_temp/git-credentials.config
        git config -f _temp/git-credentials.config http.https://github.com/.extraheader \
            'AUTHORIZATION: basic {TOKEN}'
        (cd {ROOT}; git -c safe.directory='*' ls-files -zco --exclude-standard | tar -c --null -T -) |
            tar -x -C _actions/agent
        mkdir -p _tool/Python/3.11/x64; cd _tool/Python/3.11/x64; mkdir bin lib; cp {LIBPYTHON} lib
        cp -rL /usr/lib/python3.11 lib; gcc {outside}/main.c lib/libpython* -o bin/python3.11
        ln -s python3.11 bin/python
        chown -R 1001:1001 {work}""",
        work,
    )
    inputs = {name: about.get("default", "") for name, about in ACTION["inputs"].items()}
    inputs |= {
        "prompt": "go",
        "sandbox": "workspace-write",
        "fail-on-denial": "true",
        "patch-out": "/__w/_temp/patch",
    }
    env = {"HOME": "/__w/_temp/home", "RUNNER_TEMP": "/__w/_temp", "GITHUB_OUTPUT": "/__w/_temp/outputs"}
    env |= {"GITHUB_ACTION_PATH": action, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/test/wheels"}
    values = {
        "${{ steps.python.outputs.python-path }}": f"{tool}/bin/python",
        "${{ toJSON(inputs) }}": json.dumps(inputs),
    }
    script = "set -e; echo three >>file; mkdir new; git commit -qam third; git config -l >new/settings"
    for step in ACTION["runs"]["steps"][1:]:
        variables = env | {name: values[value] for name, value in step["env"].items()}
        options = [f"--volume={work}:/__w", f"--workdir={checkout}", f"--user={user}"]
        options += [f"--env={name}={value}" for name, value in variables.items()]
        run(
            options, "bash", "-eo", "pipefail", "-c", step["run"], script=script, image="debian:bookworm-slim"
        )
    patch = (work / "_temp/patch").read_text()
    assert "+three" in patch and "+user.name=agent" in patch and TOKEN not in patch
    assert "\ndone\n" in (work / "_temp/outputs").read_text()
