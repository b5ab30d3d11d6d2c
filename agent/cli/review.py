"""`agent review`: `agent exec`, held read-only, with the task written for it."""

from agent.cli.confine import open_sandbox
from agent.cli.flags import Shared
from agent.config import Settings
from agent.context.review import review_prompt
from agent.frontends.headless import Job, run


def review(given: Shared) -> int:
    """Review the changes, in a read-only sandbox, and print the findings."""
    base, focus = given.own.pop("base", None), given.own.pop("prompt", "")

    def load() -> tuple[Settings, str]:
        settings = given._replace(flags=given.flags | {"sandbox_mode": "read-only", "plan": False}).load(
            "exec"
        )
        box = open_sandbox(settings)  # it starts only if git is needed
        try:
            return settings, review_prompt(box.run, base, focus)
        finally:
            box.close()

    return run(load, Job(given.images, review=True, **given.own))
