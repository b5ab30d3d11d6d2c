"""`agent policy` and `agent trust`: what is enforced, what the model is told, and what was granted."""

import json
import os
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

from agent import exits
from agent.cli import complain
from agent.cli.confine import as_command, open_sandbox
from agent.cli.flags import PLACE, SANDBOX, Shared
from agent.cli.options import Json, shared
from agent.config import Settings, files
from agent.config import grants as stored
from agent.config import trust as trusted
from agent.event_json import plain
from agent.text import exact
from policies import Enforcement, Permissions, PolicyError, credentials
from policies.grants import FLAGS, describe
from policies.paths import agent_home, resolve
from policies.withheld import withheld

app = typer.Typer(
    help="What is enforced, what the model is told, and what would happen.", no_args_is_help=True
)

# Tables that may hold a key are shown by their names alone.
_PRIVATE = ("model_providers", "mcp_servers", "credentials", "shell_environment_policy.set")


def _load(given: Shared) -> Settings:
    settings = given.load()
    for warning in settings.warnings:
        complain(warning)
    return settings


def _enforced(settings: Settings) -> tuple[Permissions, Enforcement]:
    """As a real sandbox has them, once it has surveyed the workspace."""
    with open_sandbox(settings) as box:
        return box.permissions, box.enforcement


@app.command()
@shared(SANDBOX)
def show(given: Shared, as_json: Json = False) -> None:
    """Print what is enforced, and which layer set each value."""
    settings = _load(given)
    permissions, enforcement = _enforced(settings)
    values = {
        key: {"value": _public(key, value), "source": settings.sources[key]}
        for key, value in sorted(settings.values.items())
    }
    if as_json:
        report = plain(permissions) | plain(enforcement) | {"approval_policy": settings.approval_policy}
        report["environment"]["set"] = [name for name, _ in permissions.environment.set]
        del report["stand_ins"]
        for credential in report["network"]["credentials"]:
            del credential["command"][1:]  # its arguments may hold a key
        report |= withheld(permissions, os.environ)._asdict()
        print(json.dumps(report | {"settings": values}, default=str))
        return
    for label, entries in _summary(permissions, enforcement, settings).items():
        for number, text in enumerate(entries):
            print(f"{'' if number else label:<13}{_one_line(text)}")
    print()
    for key, entry in values.items():
        print(
            _one_line(
                f"{key} = {json.dumps(entry['value'], ensure_ascii=False, default=str)}  # {entry['source']}"
            )
        )


def _public(key: str, value: Any) -> Any:
    if key == "rules":
        return [f"{rule.decision} {rule}" for rule in value]
    if key == "base_url":
        return value.partition("?")[0]
    return sorted(value) if key in _PRIVATE else plain(value)


def _summary(permissions: Permissions, enforcement: Enforcement, settings: Settings) -> dict[str, list[str]]:
    from os.path import lexists
    from textwrap import wrap

    rows: dict[str, list[str]] = {
        "mode": [permissions.mode],
        "approvals": [settings.approval_policy],
        "workspace": [permissions.workspace],
    }
    if not permissions.confined:
        return rows | {"backend": ["none: commands are not confined"]}
    network, limits = permissions.network, permissions.limits
    reach = [*["every public host"] * network.public, *network.hosts]
    reach += [credentials.describe(each) for each in network.credentials if not each.has_secret]
    reach += [f"port {port} of this machine" for port in network.ports]
    reach += [f"port {port} is published" for port in network.publish]
    reach += [f"forward {forward}" for forward in network.forwards]
    reach += [f"unix socket {path}" for path in network.sockets]
    present = [path for path in permissions.hidden if lexists(path)]
    secrets = withheld(permissions, os.environ)
    return rows | {
        "backend": [enforcement.backend, *enforcement.notes],
        "protections": wrap(", ".join(sorted(enforcement.protections)), 66, break_on_hyphens=False),
        "waived": sorted(permissions.waived),
        "readable": ["all that is not hidden"]
        if permissions.readable is None
        else list(permissions.readable),
        "hidden": [*present, f"and {len(permissions.hidden) - len(present)} paths that do not exist here"],
        "masked": secrets.masked,
        "withheld": secrets.withheld,
        "revealed": list(permissions.revealed),
        "writable": [
            *permissions.writable,
            *(f"{path} (private)" for path in (enforcement.temp, enforcement.home) if path),
        ],
        "caches": [path for path in permissions.caches if lexists(path)],
        "protected": list(permissions.protected),
        "unprotected": list(permissions.unprotected),
        "network": reach or ["its own loopback only"],
        "shared": list(permissions.shares),
        "credentials": [credentials.describe(each) for each in network.credentials if each.has_secret],
        "git": [describe(grant) for grant in network.git],
        "limits": [f"{limits.memory / 2**30:.1f} GiB"] if limits.memory else [],
        "": [f"{limits.processes} processes"] if limits.processes else [],
    }


def _one_line(text: str) -> str:
    return exact(text).replace("\n", "\\n")


@app.command()
@shared(SANDBOX)
def instructions(given: Shared, as_json: Json = False) -> None:
    """Print what the model is told."""
    from policies.instructions import render

    settings = _load(given)
    permissions, enforcement = _enforced(settings)
    text = render(permissions, settings.approval_policy, enforcement)
    print(json.dumps({"instructions": text}) if as_json else exact(text))


@app.command()
@shared(SANDBOX)
def check(
    given: Shared,
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="One word is a script.")],
    as_json: Json = False,
) -> None:
    """Say whether a command would run, be asked about or be refused. Nothing runs."""
    from policies.commands.decision import decide

    settings = _load(given)
    verdict = decide(
        as_command(command), settings.permissions, settings.approval_policy, settings.rules, cwd=settings.cwd
    )
    report = {"decision": verdict.decision, "reason": verdict.reason}
    print(json.dumps(report) if as_json else _one_line(": ".join(report.values())))


@app.command()
@shared(PLACE)
def grants(given: Shared, as_json: Json = False) -> None:
    """List the grants that are stored for this project."""
    held = stored.load(agent_home(), files.project_root(given.workspace()))
    if as_json:
        print(json.dumps(plain(held)))
    elif held:
        print("\n".join(_one_line(f"{grant.kind:<5} {grant.target}") for grant in held))
    else:
        complain("This project has no stored grants.")


@app.command()
@shared(PLACE)
def revoke(
    given: Shared,
    targets: Annotated[
        list[str] | None, Argument(metavar="[[KIND] TARGET]...", help="As `grants` lists them.")
    ] = None,
    every: Annotated[bool, Option("--all", help="All of this project's.")] = False,
    as_json: Json = False,
) -> None:
    """Remove stored grants. A thread that is open loses them at its next turn."""
    project = files.project_root(given.workspace())
    held = stored.load(agent_home(), project)
    kinds = set(FLAGS)
    named = [word for word in targets or () if word not in kinds]
    kinds = kinds.intersection(targets or ()) or kinds
    if not named and not every:
        raise PolicyError(
            "Name a path, host, port or variable that `agent policy grants` lists, or pass --all."
        )
    unwanted = list(held) if every else []
    for word in named:
        found = [g for g in held if g.kind in kinds and g.target in (word, word.lower(), resolve(word, "."))]
        if not found:
            raise PolicyError(f"This project has no grant for {word!r}. `agent policy grants` lists them.")
        unwanted += found
    removed = stored.revoke(agent_home(), project, unwanted)
    lines = [_one_line(f"Revoked: {describe(grant)}") for grant in removed] or [
        "There was nothing to revoke."
    ]
    print(json.dumps(plain(removed)) if as_json else "\n".join(lines))


@shared(PLACE)
def trust(
    given: Shared,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    withdraw: Annotated[bool, Option("--revoke", help="Stop trusting this project.")] = False,
) -> None:
    """Accept this project's .agent/config.toml and .mcp.json, exactly as they are now."""
    home, project = agent_home(), files.project_root(given.workspace())
    if withdraw:
        print(
            "This project is no longer trusted." if trusted.revoke(home, project) else "It was not trusted."
        )
        return
    offers = trusted.review(home, project)
    for offer in offers:
        shown = offer.content.decode("utf-8-sig", "backslashreplace").replace("\r\n", "\n")
        print(exact(f"{offer.path}:\n\n{shown}"))
    if (
        not yes
        and sys.stdin.isatty()
        and not typer.confirm("These settings may widen the sandbox. Trust them?")
    ):
        raise typer.Exit(exits.FAILED)
    for offer in offers:
        trusted.accept(home, offer.key, offer.content)
    print("Trusted, until the file changes.")
