"""Which projects' settings the user has accepted. Trust is in the exact content, at that place."""

import os
from typing import NamedTuple

from agent.config import files, schema, store
from policies import PolicyError


class Offer(NamedTuple):
    key: str  # in the stored trust: the project's root for its config.toml, and the path for its .mcp.json
    path: str
    content: bytes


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


def review(home: str, project: str) -> list[Offer]:
    """The project's files that need trust, for the user to read and then `accept`."""
    path, servers, found = files.project_file(project), files.mcp_file(project), []
    if (content := files.read_project(project, home)) is not None:
        schema.check_layer(files.parse(content, path), path)
        found.append(Offer(project, path, content))
    if not os.path.islink(servers) and (content := files.read_project(project, home, servers)) is not None:
        found.append(Offer(servers, servers, content))
    if not found:
        raise PolicyError(f"There is nothing to trust: this project has no {path}, and no .mcp.json.")
    return found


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
        was_trusted = any([trusted.pop(project, None), trusted.pop(files.mcp_file(project), None)])
        store.write_json(_path(home), {"projects": trusted})
    return was_trusted
