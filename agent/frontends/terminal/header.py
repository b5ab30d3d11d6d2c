"""What a thread opens with, and /status repeats: the model, and what the sandbox allows."""

import os
from typing import TYPE_CHECKING

from agent.frontends.terminal.channel import Facts
from policies import services
from policies.grants import describe
from policies.paths import beneath
from policies.withheld import withheld

if TYPE_CHECKING:
    from agent.session import Session

_NAMED = 6  # in one row


def header(session: "Session") -> Facts:
    permissions, settings, provider = session.policy.permissions, session.settings, session.model.provider
    network, everything = permissions.network, not permissions.confined

    def short(path: str) -> str:
        return (
            "~" + path[len(permissions.home) :]
            if permissions.home != "/" and beneath(path, permissions.home)
            else path
        )

    hosts = ["every public host"] * network.public + [*network.hosts, *(f"port {p}" for p in network.ports)]
    hosts += [f"{grant.kind} {grant.target}" for grant in services.held(permissions)]
    hosts += [f"credential {credential.name}" for credential in network.credentials]
    model = " ".join(filter(None, (provider.model, settings.model_reasoning_effort)))
    mode = "plan mode: " * settings.plan + permissions.mode
    rows = [
        ("model", f"{model} on {provider.name}"),
        ("sandbox", f"{mode}, {session.policy.enforcement.backend} backend"),
        ("approvals", settings.approval_policy),
        (
            "writable",
            "everything" if everything else ", ".join(map(short, permissions.writable)) or "nothing",
        ),
        ("network", "open" if everything else ", ".join(hosts) or "closed"),
    ]
    if network.git:
        rows.append(("git can", ", ".join(map(describe, network.git))))
    for label, names in withheld(permissions, os.environ)._asdict().items():
        if names:
            more = f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
            rows.append((label, ", ".join(map(short, names[:_NAMED])) + more))
    if permissions.waived:
        rows.append(("waived", ", ".join(sorted(permissions.waived))))
    return Facts(f"agent in {short(settings.cwd)}", rows)
