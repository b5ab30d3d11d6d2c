"""Grants that last for a project. They are kept in our home, where no command can write."""

import os
from collections.abc import Iterable

from agent.config import store
from agent.config.checkouts import original
from policies import Grant, hosts, remotes, services
from policies.grants import PATH_KINDS


def _path(home: str) -> str:
    return os.path.join(home, "grants.json")


def _read(home: str) -> dict[str, tuple[Grant, ...]]:
    projects = store.read_json(_path(home)).get("projects", {})
    try:
        return {name: tuple(_checked(Grant(**row)) for row in rows) for name, rows in projects.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise store.damaged(_path(home)) from None


def _checked(grant: Grant) -> Grant:
    if grant.kind == "host":
        return Grant("host", hosts.parse_pattern(grant.target))
    if grant.kind == "port":
        return Grant("port", str(hosts.parse_port(grant.target)))
    if grant.kind == "env" and grant.target.isidentifier():
        return grant
    if grant.kind in remotes.FLAGS:
        return remotes.make_grant(*grant)
    if grant.kind == "credential":
        from policies.credentials import from_grant

        return Grant("credential", from_grant(grant.target).name)
    if grant.kind in ("publish", "forward", "share"):
        return services.normal(grant, "/")
    if grant.kind not in PATH_KINDS or not grant.target.startswith("/") or "\0" in grant.target:
        raise ValueError(grant)
    return grant


def _write(home: str, projects: dict[str, tuple[Grant, ...]]) -> None:
    rows = {name: [grant._asdict() for grant in grants] for name, grants in projects.items() if grants}
    store.write_json(_path(home), {"projects": rows})


def load(home: str, project: str) -> tuple[Grant, ...]:
    return _read(home).get(original(project), ())


def add(home: str, project: str, grants: Iterable[Grant]) -> None:
    with store.locked(_path(home)):
        projects, project = _read(home), original(project)
        projects[project] = tuple(dict.fromkeys((*projects.get(project, ()), *map(_checked, grants))))
        _write(home, projects)


def revoke(home: str, project: str, grants: Iterable[Grant] | None = None) -> tuple[Grant, ...]:
    """Removes `grants`, or with None all of the project's, and returns those that were there."""
    with store.locked(_path(home)):
        projects, project = _read(home), original(project)
        held = projects.get(project, ())
        unwanted = set(held if grants is None else grants)
        projects[project] = tuple(grant for grant in held if grant not in unwanted)
        _write(home, projects)
    return tuple(grant for grant in held if grant in unwanted)
