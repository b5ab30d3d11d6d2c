"""Which projects' settings the user has accepted. Trust is in the exact content, at that place."""

import os

from agent.config import files, schema, store
from policies import PolicyError


def _path(home: str) -> str:
    return os.path.join(home, "trust.json")


def _digest(content: bytes) -> str:
    from hashlib import sha256

    return f"sha256:{sha256(content).hexdigest()}"


def projects(home: str) -> dict[str, str]:
    """Each trusted project, and the digest of the content that was accepted."""
    found = store.read_json(_path(home)).get("projects", {})
    if not isinstance(found, dict):
        raise store.damaged(_path(home))
    return found


def review(home: str, project: str) -> bytes:
    """The project's settings, checked, for the user to read and then `accept`."""
    path = files.project_file(project)
    content = files.read_project(project, home)
    if content is None:
        raise PolicyError(f"There is nothing to trust: this project has no {path}.")
    schema.check_layer(files.parse(content, path), path)
    return content


def is_trusted(home: str, project: str, content: bytes) -> bool:
    accepted = projects(home).get(project)
    return accepted is not None and accepted == _digest(content)


def accept(home: str, project: str, content: bytes) -> None:
    """Takes the content that was shown, so that a change made since then is not accepted with it."""
    with store.locked(_path(home)):
        store.write_json(_path(home), {"projects": projects(home) | {project: _digest(content)}})


def revoke(home: str, project: str) -> bool:
    """Whether the project was trusted."""
    with store.locked(_path(home)):
        trusted = projects(home)
        was_trusted = trusted.pop(project, None) is not None
        store.write_json(_path(home), {"projects": trusted})
    return was_trusted
