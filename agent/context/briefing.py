"""The messages that open a thread, and are said again when what they describe changes."""

import os

from agent.config import Settings
from agent.context.documents import Warn, read_documents
from agent.context.machine import describe_machine
from agent.context.prompts import prompt
from agent.context.skills import Skill, describe_skills, find_skills
from agent.items import Json, message
from agent.text import element, inline
from policies import ApprovalPolicy, Permissions, PolicyError
from policies.instructions import render
from policies.paths import depth, trail
from sandbox import Sandbox

TOPICS = ("permissions", "planning", "developer", "instructions", "environment")


class Briefing:
    def __init__(self, box: Sandbox, settings: Settings, approval_policy: ApprovalPolicy, warn: Warn) -> None:
        self._box, self._settings = box, settings
        self.approval_policy = approval_policy
        self._rendered: tuple[Permissions, ApprovalPolicy] | None = None
        self.skills = find_skills(box, settings, warn)
        self._texts = {
            "permissions": "",
            "planning": prompt("planning") if settings.plan else "",
            "developer": settings.developer_instructions or "",
            "instructions": _user_instructions(box, settings, self.skills, warn),
            "environment": element("environment_context", describe_machine(box, settings.cwd)),
        }

    def instructions(self, *, small: bool) -> str:
        path = self._settings.model_instructions_file
        return (
            _read_instructions(self._box, self._settings, path)
            if path
            else prompt("small" if small else "base")
        )

    def news(self, told: dict[str, str]) -> list[tuple[str, Json]]:
        """The topics and messages that differ from what the model was last `told`."""
        policy = self._box.permissions, self.approval_policy
        if policy != self._rendered:
            self._texts["permissions"] = render(*policy, self._box.enforcement)
            self._rendered = policy
        news = []
        for topic, text in self._texts.items():
            if topic in told and not text:
                text = f"The {topic.replace('instructions', 'AGENTS.md')} instructions no longer apply."
            if text and text != told.get(topic):
                news.append((topic, message("developer" if topic in TOPICS[:3] else "user", text)))
        return news


def _read_instructions(box: Sandbox, settings: Settings, path: str) -> str:
    """Where a repository or a command could have put a link, the sandbox does the reading."""
    theirs = (settings.project, *box.permissions.writable, *box.permissions.others_write)
    try:
        if any(depth(step, theirs) > depth(step, [settings.home]) for step in (path, *trail(path))):
            return box.read_file(os.path.realpath(path)).decode("utf-8-sig").replace("\r\n", "\n").strip()
        with open(path, encoding="utf-8-sig") as file:
            return file.read().strip()
    except (OSError, UnicodeDecodeError) as error:
        raise PolicyError(f"model_instructions_file {path} must be a readable UTF-8 file: {error}") from None


def _user_instructions(box: Sandbox, settings: Settings, skills: list[Skill], warn: Warn) -> str:
    parts = [
        element("file", f"<path>{inline(document.path)}</path>\n{document.text}")
        for document in read_documents(box, settings, warn)
    ]
    if skills:
        parts.append(element("skills", describe_skills(skills)))
    return element("user_instructions", "\n".join(parts)) if parts else ""
