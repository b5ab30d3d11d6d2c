"""Finds skills. Only their metadata goes to the model, which reads a SKILL.md when it needs it."""

import os
import re
from typing import NamedTuple

from agent.config import Settings
from agent.context.documents import Warn, folders_down, in_project, named, read_text
from sandbox import Sandbox

MAX_SKILLS = 1000
_FRONT_MATTER_BYTES = 16 << 10
_DESCRIPTION_CHARACTERS = 1024
_LIST_CHARACTERS = 16_000
_MAX_NESTING = 100


class Skill(NamedTuple):
    name: str
    description: str
    path: str


def find_skills(box: Sandbox, settings: Settings, warn: Warn) -> list[Skill]:
    """Sorted by name. Of two with one name, the nearer to the working directory wins."""
    own = [os.path.join(settings.home, "skills"), os.path.join(box.permissions.home, ".agents/skills")]
    roots = [
        os.path.join(folder, ".agents/skills") for folder in folders_down(settings.project, settings.cwd)
    ]
    theirs = [path for root in roots if root not in own for path in _skill_files(root)]
    paths = [
        *(path for root in own for path in _skill_files(root)),
        *in_project(theirs, settings.project, warn),
    ]
    if len(paths) > MAX_SKILLS:
        warn(f"Only {MAX_SKILLS} of {len(paths)} skills are loaded. Remove those that you do not use.")
    skills = {}
    for path in paths[-MAX_SKILLS:]:
        text, _ = read_text(box, path, _FRONT_MATTER_BYTES, warn)
        try:
            if text:
                skill = parse_skill(text, path)
                skills[skill.name] = skill._replace(path=os.path.realpath(path))  # as commands find it
        except ValueError as error:
            warn(f"The skill {path} is left out: {error}.")
    return sorted(skills.values())


def _skill_files(root: str) -> list[str]:
    try:
        folders = sorted(os.listdir(root))
    except OSError:
        return []
    return [path for folder in folders for path in named(os.path.join(root, folder), ["SKILL.md"])[:1]]


def parse_skill(text: str, path: str) -> Skill:
    import yaml

    match = re.match(r"---[ \t]*\n(.*?)^---[ \t]*$", text, re.DOTALL | re.MULTILINE)
    if not match:
        raise ValueError("it must start with `name` and `description` between two `---` lines")
    if sum(map(match[1].count, "[{")) > _MAX_NESTING or "- " * _MAX_NESTING in match[1]:
        raise ValueError("its front matter is nested too deeply")
    # People write `description: Use when: ...`, which YAML refuses unless it is quoted.
    front = re.sub(
        r"(?m)^(description:)[ \t]+(?=[^\s\"'|>].*: )", r"\1 >-\n  ", match[1].replace("\xa0", " ")
    )
    try:
        # The base loader builds only strings, lists and tables.
        fields = yaml.load(front, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"its front matter is not YAML ({' '.join(str(error).split())})") from None
    fields = {str(key).lower(): value for key, value in fields.items()} if isinstance(fields, dict) else {}
    name, description = (
        fields.get("name") or os.path.basename(os.path.dirname(path)),
        fields.get("description"),
    )
    if not isinstance(name, str) or not isinstance(description, str) or not description.strip():
        raise ValueError("its front matter needs a `name` and a `description`, both text")
    return Skill("-".join(name.split())[:64], " ".join(description.split())[:_DESCRIPTION_CHARACTERS], path)


def describe_skills(skills: list[Skill]) -> str:
    room = max(80, _LIST_CHARACTERS // len(skills))
    return "\n".join(
        [
            "Skills are instructions for particular kinds of task. These are available:",
            *(f"- {skill.name}: {skill.description[:room]} ({skill.path})" for skill in skills),
            "When a task fits a skill, or the user names one as $name, read its file first and follow it. "
            "Paths in it are relative to its folder. Read only the skills that you need.",
        ]
    )
