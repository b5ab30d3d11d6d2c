"""Finds skills. Only their metadata goes to the model, which reads a SKILL.md when it needs it."""

import os
import re
from typing import NamedTuple

from agent.config import Settings
from agent.context.documents import Warn, folders_down, in_project, named, read_text, readable
from agent.text import inline
from policies.paths import beneath, entries
from sandbox import Sandbox

MAX_SKILLS = 1000
_FRONT_MATTER_BYTES = 16 << 10
_DESCRIPTION_CHARACTERS = 1024
_LIST_CHARACTERS = 16_000
_MAX_NESTING = 100
_MAX_DEPTH, _MAX_FOLDERS = 6, 2000  # under one root, as in Codex
_FOLDERS = (".claude/skills", ".agents/skills")


class Skill(NamedTuple):
    name: str
    description: str
    path: str


def find_skills(box: Sandbox, settings: Settings, warn: Warn) -> list[Skill]:
    """Sorted by name. Of two with one name, the nearer to the working directory wins."""
    home, project = box.permissions.home, settings.project
    own = [*readable(box, [f"{home}/.claude/skills"]), f"{settings.home}/skills", f"{home}/.agents/skills"]
    roots = [
        f"{top}/{name}" for top in folders_down(project, settings.cwd) if top != home for name in _FOLDERS
    ]
    paths = [path for root in own for path in _skill_files(root, "/", warn)]
    paths += in_project([path for root in roots for path in _skill_files(root, project, warn)], project, warn)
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


def _skill_files(root: str, within: str, warn: Warn) -> list[str]:
    """Each SKILL.md under `root`, the shallowest last. A link that leaves `within` ends the search."""
    found, folders = [], [(root, 0)]
    seen: set[str] = set()
    for folder, level in folders:
        if (real := os.path.realpath(folder)) in seen:
            continue
        if len(seen) == _MAX_FOLDERS:
            warn(
                f"Only {_MAX_FOLDERS} folders of {root} were searched for skills. Move other files out of it."
            )
            break
        seen.add(real)
        found += named(folder, ["SKILL.md"])[:1]
        if level < _MAX_DEPTH and (not level or beneath(real, within)):
            names = sorted(entry.name for entry in entries(folder) if os.path.isdir(entry.path))
            folders += [(f"{folder}/{n}", level + 1) for n in names if n[0] != "." and n != "node_modules"]
    return found[::-1]


def parse_skill(text: str, path: str) -> Skill:
    match = re.match(r"---[ \t]*\n(.*?)^---[ \t]*$", text.replace("\xa0", " "), re.DOTALL | re.MULTILINE)
    if not match:
        raise ValueError("it must start with front matter: a `description` between two `---` lines")
    fields = _as_yaml(match[1])
    name, description = (fields.get(key) or _as_prose(match[1], key) for key in ("name", "description"))
    if not description.strip():
        raise ValueError("its front matter needs a `description`")
    name = name.strip() or os.path.basename(os.path.dirname(path))
    return Skill("-".join(name.split())[:64], " ".join(description.split())[:_DESCRIPTION_CHARACTERS], path)


def _as_yaml(front: str) -> dict[str, str]:
    """The fields that are text. Empty, if it is not YAML."""
    import yaml  # most threads have no skills

    if sum(map(front.count, "[{")) > _MAX_NESTING or "- " * _MAX_NESTING in front:
        return {}  # the C parser would overflow its stack
    try:
        # The base loader builds only strings, lists and tables.
        fields = yaml.load(front, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except (yaml.YAMLError, RecursionError):
        return {}
    pairs = fields.items() if isinstance(fields, dict) else ()
    return {str(key).lower(): value for key, value in pairs if isinstance(value, str)}


def _as_prose(front: str, key: str) -> str:
    """People write `description: Use when: ...`, which YAML refuses. So the field is read by itself."""
    if not (found := re.search(rf"(?im)^{key}[ \t]*:(.*(?:\n(?:[ \t].*)?$)*)", front)):
        return ""
    return _as_yaml(found[0]).get(key, found[1])


def describe_skills(skills: list[Skill]) -> str:
    room = max(80, _LIST_CHARACTERS // len(skills))
    return "\n".join(
        [
            "Skills are instructions for particular kinds of task. These are available:",
            *(f"- {skill.name}: {skill.description[:room]} ({inline(skill.path)})" for skill in skills),
            "When a task fits a skill, or the user writes $name or /name, read its file first and follow it. "
            "Paths in it are relative to its folder. Read only the skills that you need.",
        ]
    )
