"""The Kubernetes Job against the restricted pod standard's controls, and against itself."""

from pathlib import Path

import pytest
import yaml

CONTAINERS = Path(__file__).parents[2] / "containers"
TASKS, JOB = yaml.safe_load_all((CONTAINERS / "job.yaml").read_text())
POD = JOB["spec"]["template"]["spec"]
ALLOWED_VOLUMES = {
    "configMap",
    "csi",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "persistentVolumeClaim",
    "projected",
    "secret",
}

every_container = pytest.mark.parametrize(
    "container", POD["initContainers"] + POD["containers"], ids=lambda c: c["name"]
)


def test_the_pod_shares_nothing_with_its_node_or_cluster():
    assert not {"hostNetwork", "hostPID", "hostIPC"} & set(POD)
    assert all(set(volume) - {"name"} <= ALLOWED_VOLUMES for volume in POD["volumes"])
    assert POD["automountServiceAccountToken"] is False


@every_container
def test_each_container_is_restricted(container):
    # Compared whole, so that a new key (privileged, procMount, sysctls) has to be judged here.
    assert POD["securityContext"] | container["securityContext"] == {
        "runAsNonRoot": True,
        "runAsUser": 1000,
        "runAsGroup": 1000,
        "fsGroup": 1000,
        "seccompProfile": {"type": "RuntimeDefault"},
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    assert "ports" not in container


@every_container
def test_each_mount_names_a_volume(container):
    assert {mount["name"] for mount in container["volumeMounts"]} <= {v["name"] for v in POD["volumes"]}


def test_each_index_has_one_task():
    assert JOB["spec"]["completionMode"] == "Indexed"
    assert list(TASKS["data"]) == [str(index) for index in range(JOB["spec"]["completions"])]
    assert {"name": "prompts", "configMap": {"name": TASKS["metadata"]["name"]}} in POD["volumes"]


def test_the_runner_image_runs_as_the_pods_user():
    assert "\nUSER 1000:1000\n" in (CONTAINERS / "runner.Dockerfile").read_text()
