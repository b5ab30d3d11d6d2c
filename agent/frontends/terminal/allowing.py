"""`/allow` and `/revoke`."""

import shlex
from contextlib import suppress
from typing import TYPE_CHECKING

from agent.frontends.terminal.channel import Channel, Dialog, Facts, Option
from policies import Grant, PolicyError
from policies.grants import FLAGS, describe
from policies.paths import resolve
from policies.remotes import USUAL_KEY

if TYPE_CHECKING:
    from agent.session import Session

MOST_OFFERED = 20
PROJECT = "--project"
_KINDS = {name: kind for kind, flag in FLAGS.items() for name in (kind, flag)}  # a denial names the flag


def allow(channel: Channel, session: "Session", text: str, offers: list[Grant]) -> Facts | str:
    """With nothing named, the user picks from `offers`: what would lift a denial, or publish a server."""
    grants, words = session.policy.grants, _words(text)
    newest = list(dict.fromkeys(reversed(offers)))[:MOST_OFFERED]
    if named := [word for word in words if word != PROJECT]:
        grant: Grant | None = grants.make(*_kind_and_target("/allow", named))
    elif labels := {grant: ", ".join(opens) for grant in newest if (opens := grants.opens(grant))}:
        grant = _pick(channel, "Allow commands to", labels)
    else:
        return f"Nothing was blocked. {_usage('/allow')}"
    if not grant:
        return "Nothing was changed."
    if not grants.opens(grant) and PROJECT not in words:
        return f"Commands can already {describe(grant)}."
    opened = grants.give(grant, "project" if PROJECT in words else "thread") or (describe(grant),)
    return Facts("Opened", [("", what) for what in opened])


def revoke(channel: Channel, session: "Session", text: str) -> str:
    grants = session.policy.grants
    held = grants.held()
    if text:
        kind, target = _kind_and_target("/revoke", _words(text))
        spellings = {target, resolve(target, session.settings.cwd)}
        with suppress(PolicyError):  # what can no longer be granted can still be revoked
            spellings.add(grants.make(kind, target).target)
        if not (found := [grant for grant in held if grant.kind == kind and grant.target in spellings]):
            raise PolicyError("There is no such grant. /revoke lists them, less those in config.toml.")
    elif not held:
        return "There is no grant to take back, outside config.toml."
    elif chosen := _pick(channel, "Take back", {g: f"{describe(g)} (from {by})" for g, by in held.items()}):
        found = [chosen]
    else:
        return "Nothing was changed."
    for grant in found:
        grants.take(grant)
    if not grants.opens(grant):
        return f"Revoked, but the mode, config.toml or a wider grant still lets commands {describe(grant)}."
    return f"Revoked: {describe(grant)}. Any running commands were stopped."


def _pick(channel: Channel, title: str, labels: dict[Grant, str]) -> Grant | None:
    options = [Option("", label, str(number)) for number, label in enumerate(labels.values())]
    chosen = channel.ask(Dialog(Facts(title, ()), options, searchable=True)).value
    return list(labels)[int(chosen)] if chosen else None


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise PolicyError("A quotation mark is not closed.") from None


def _kind_and_target(command: str, words: list[str]) -> tuple[str, str]:
    if len(words) == 1 and _KINDS.get(words[0].lower()) == "sign":  # a switch, as its flag is
        return "sign", USUAL_KEY
    if len(words) != 2 or words[0].lower() not in _KINDS or not words[1]:
        raise PolicyError(_usage(command))
    return _KINDS[words[0].lower()], words[1]


def _usage(command: str) -> str:
    return f"Write {command} KIND TARGET, where KIND is one of: {', '.join(FLAGS)}."
