"""A container holds few of the host's files. Those that the model is told of must be among them."""

import subprocess

from tests.support.driver import Driver, agent
from tests.support.responses import ResponsesServer, call, say


def execute(workspace, command, *flags):
    """What the model was told at first, and what its command printed."""
    with ResponsesServer([call("shell", command=command), say("done")]) as server:
        result = agent("exec", "--backend=docker", "--base-url", server.url, *flags, "go", cwd=workspace)
    assert (result.returncode, "was not read" in result.stderr) == (0, False), result.stderr
    return str(server.requests[0]["input"]), server.requests[1]["input"][-1]["output"]


def test_instructions_and_skills_outside_the_workspace_reach_the_model(engine, home, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    (workspace / "part").mkdir()
    for folder, text in ((home / ".agent", "the user's rule"), (workspace, "the project's rule")):
        folder.mkdir(exist_ok=True, mode=0o700)
        (folder / "AGENTS.md").write_text(text)
    skills = [home / ".agent/skills/one", home / ".agents/skills/two", workspace / ".agents/skills/three"]
    for skill in skills:
        skill.mkdir(parents=True)
        (skill / "SKILL.md").write_text(f"---\ndescription: about {skill.name}\n---\nbody of {skill.name}\n")
    told, printed = execute(workspace / "part", ["cat", *(f"{skill}/SKILL.md" for skill in skills)])
    assert "the user's rule" in told and "the project's rule" in told
    assert all(f"about {skill.name}" in told and f"body of {skill.name}" in printed for skill in skills)


def test_a_read_grant_brings_a_file_into_the_container(engine, workspace, outside):
    (outside / "notes").write_text("granted words")
    command = f"cat {outside}/notes"
    assert "granted words" not in execute(workspace, command)[1]
    assert "granted words" in execute(workspace, command, "--allow-read", outside / "notes")[1]


def test_the_model_can_ask_to_read_a_file_that_the_container_lacks(engine, workspace, outside):
    (outside / "notes").write_text("granted words")
    step = call("shell", command=f"cat {outside}/notes", permissions={"read": [f"{outside}/notes"]})
    with Driver(workspace) as driver:
        driver.open(backend="docker")
        (printed,) = driver.turn(step, answers=["once"])
    assert len(driver.questions) == 1 and "granted words" in printed
