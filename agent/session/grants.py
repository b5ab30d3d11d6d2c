"""Grants that the user gives and takes back in mid-thread. Any kind that `policies.grants` knows will do."""

import os
from collections.abc import Callable

from agent import events as e
from agent.approvals import Approvals
from agent.config import Settings
from agent.config import grants as stored
from agent.config.layers import GRANT_KEYS
from agent.threads import resume
from policies import Grant, PolicyError, remotes
from policies.grant_effects import opened_by
from policies.grants import make_grant, needed
from policies.paths import resolve_opened
from sandbox import Sandbox

_SIGNING = Grant("sign", remotes.USUAL_KEY)  # what the switch --allow-signing stands for


class Grants:
    """`give` is safe during a turn. `adopt` enforces freshly loaded settings, less a grant."""

    def __init__(
        self, approvals: Approvals, box: Sandbox, emit: e.Emit, adopt: Callable[[Settings, Grant], None]
    ) -> None:
        self._approvals, self._box, self._emit, self._adopt = approvals, box, emit, adopt

    def make(self, kind: str, target: str) -> Grant:
        """Exactly what was typed: not where a repository's link leads, nor the folder above a new name."""
        settings = self._approvals.settings
        grant = make_grant(kind, target, self._box.permissions, settings.cwd)
        if kind in remotes.FLAGS:
            from sandbox.remotes.user_git import UserGit  # loads subprocess

            return next(iter(UserGit(self._box.permissions).pin([grant])), grant)
        named = os.path.join(settings.cwd, os.path.expanduser(target))
        is_path = os.path.isabs(grant.target) and kind != "credential"  # whose parser refuses links
        if is_path and resolve_opened(named, settings.project) != grant.target:
            raise PolicyError(f"{target} does not exist. Create it, or name {grant.target}.")
        return grant

    def opens(self, grant: Grant) -> tuple[str, ...]:
        """What it would open that is closed now, in words."""
        permissions = self._box.permissions
        return opened_by([grant], permissions) if needed(grant, permissions) else ()

    def needed_first(self, grant: Grant) -> str | None:
        """What the user must do before it can be given, if anything."""
        if self._approvals.may_last(grant):
            return None
        return "/plan leaves plan mode" if self._approvals.settings.plan else "/permissions changes the mode"

    def give(self, grant: Grant, scope: e.Scope) -> tuple[str, ...]:
        """Returns what it opened, in words."""
        if way_out := self.needed_first(grant):
            raise PolicyError(f"The sandbox is read-only. {way_out}.")
        opens = self.opens(grant)
        asked = e.Question("command", f"/allow {grant.kind} {grant.target}", "", grants=(grant,), opens=opens)
        if refusal := self._approvals.forbidden(asked):
            raise PolicyError(f"Refused: {refusal.rstrip('.')}.")
        self._approvals.give([grant], scope)
        self._emit(e.ApprovalDecided(asked, e.Answer(scope)))
        return opens

    def held(self) -> dict[Grant, str]:
        """Each that `take` can remove, with where it comes from."""
        settings = self._approvals.settings
        flags = ((kind, settings.flags.get(key, ())) for kind, key in GRANT_KEYS.items())
        return {
            **{Grant(kind, str(value)): "a flag" for kind, values in flags for value in values},  # type: ignore[arg-type]
            **({_SIGNING: "a flag"} if settings.flags.get("allow_signing") else {}),
            **dict.fromkeys(self._approvals.grants, "this thread"),
            **dict.fromkeys(stored.load(settings.home, settings.project), "this project"),
        }

    def take(self, grant: Grant) -> None:
        """From the thread, its flags and the project alike. Running commands would keep it, so they end."""
        settings = self._approvals.settings
        flags, key = dict(settings.flags), GRANT_KEYS.get(grant.kind)
        if key in flags:
            flags[key] = [value for value in flags[key] if str(value) != grant.target]
        if grant == _SIGNING:
            flags.pop("allow_signing", None)
        stored.revoke(settings.home, settings.project, [grant])
        self._adopt(resume.reload(settings._replace(flags=flags)), grant)
