"""The prompts that ship with the agent, as Markdown files beside this one."""

import os
from typing import Literal


def prompt(name: Literal["base", "small", "summary", "init", "review", "planning", "subagent"]) -> str:
    with open(os.path.join(os.path.dirname(__file__), f"{name}.md"), encoding="utf-8") as file:
        return file.read().strip()
