"""`agent doctor`: what really holds on this machine."""

import json

import typer

from agent import exits
from agent.cli import complain
from agent.cli.flags import PLACE, SANDBOX, Shared
from agent.cli.options import Json, shared
from agent.event_json import plain
from agent.text import printable


@shared(PLACE | {key: SANDBOX[key] for key in ("backend", "container_image")})
def doctor(given: Shared, as_json: Json = False) -> None:
    """Try each forbidden thing on decoys, and print what held."""
    from sandbox.doctor.checks import examine

    settings = given.load()
    report = examine(settings.backend, settings.container_image, complain)
    lines = [f"{a.backend:<10}{'works' if a.works else 'no':<7}{a.why}" for a in report.tried]
    if report.checks:
        lines += ["", f"{'Protection':<19}{'Result':<10}Tried on {report.backend}"]
    for check in report.checks:
        lines.append(f"{check.protection:<19}{check.status:<10}{check.tried}")
        lines += [f"{'':<29}{check.advice}"] if check.advice else []
    lines += ["", *report.notes] if report.notes else []
    print(json.dumps(plain(report) | {"ok": report.ok}) if as_json else printable("\n".join(lines)))
    raise typer.Exit(exits.DONE if report.ok else exits.FAILED if report.backend else exits.NO_SANDBOX)
