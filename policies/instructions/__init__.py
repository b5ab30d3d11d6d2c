"""What the model is told about its permissions, rendered from the value that is enforced."""

import os
from collections.abc import Iterator, Sequence

from policies.detection import MASK
from policies.grants import describe
from policies.paths import beneath, depth
from policies.permissions import ApprovalPolicy, Credential, Enforcement, Permissions
from policies.tables.protected import installation
from policies.withheld import withheld

MAX_LISTED = 12  # so that the message does not grow with the workspace or the grants

_RISKY = "Risky commands (push, publish, sudo, discarding work, a download piped to a shell)"
# The sentences of the approval snippets that are true only where there is a sandbox.
_CONFINED = {
    "asking": "If the task needs what the sandbox blocks, call `shell` with the narrowest `permissions` "
    "(`read` or `write` paths, `hosts`, `ports`, `env`) and a one-sentence `justification`; the user "
    "decides, and the command stays sandboxed. `unsandboxed` is a last resort. "
    "Do not work around a denial or a refusal.",
    "waiting": " A connection to a new host waits while the user is asked.",
    "retrying": "If the sandbox blocks one, the user is offered the smallest grant, and it runs again. ",
    "refusing": f"{_RISKY} are refused. Do not work around a denial: do what can be done, "
    "and report what was blocked.",
}
_PRIVATE_HOME = (
    "`~` is not the user's home: their toolchains, caches and tool settings show through it, and what you "
    "write there never reaches them. A closed path can look absent."
)
_BINDING = (
    " To use one unseen over HTTPS, ask for `credentials`: `VARIABLE=HOST`, `FILE=HOST` or `.env:NAME=HOST`."
)
_UNCONFINED = dict.fromkeys(_CONFINED, "") | {"refusing": "Only the user's own rules refuse a command."}


def render(permissions: Permissions, approval_policy: ApprovalPolicy, enforcement: Enforcement) -> str:
    confined = permissions.confined
    lines = [_snippet(permissions.mode).format(writable=_writable(permissions, enforcement))]
    if confined:
        lines += (f"- {fact}" for fact in _facts(permissions, enforcement, approval_policy != "never"))
    lines.append(_snippet(approval_policy).format(risky=_RISKY, **(_CONFINED if confined else _UNCONFINED)))
    return "\n".join(("<permissions instructions>", *map(str.rstrip, lines), "</permissions instructions>"))


def _snippet(name: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), f"{name}.md"), encoding="utf-8") as file:
        return file.read().strip()


def _escape(text: str, special: str = "<>") -> str:
    """One line, in which nothing can open or close a tag."""
    return "".join(c if c.isprintable() and c not in special else _code(c) for c in text)


def _code(character: str) -> str:
    number = ord(character)
    return f"\\u{number:04x}" if number < 0x10000 else f"\\U{number:08x}"


def _listed(items: Sequence[object]) -> str:
    shown = ", ".join("`" + _escape(str(item), "<>`\\") + "`" for item in items[:MAX_LISTED])
    return shown + (f" and {len(items) - MAX_LISTED} more" if len(items) > MAX_LISTED else "")


def _writable(permissions: Permissions, enforcement: Enforcement) -> str:
    roots = [root for root in permissions.writable if permissions.blocks_write(root) is None]
    temp = f"the private temp folder {_listed([enforcement.temp])}"
    private = f"{temp}, and {'a private `~`' if enforcement.home else 'tool caches (a private copy)'}"
    return f"{_listed(roots)}, {private}" if roots else private


def _facts(permissions: Permissions, enforcement: Enforcement, asks: bool) -> Iterator[str]:
    held = enforcement.protections
    if permissions.writable and "protected-paths" in held:
        yield _protected(permissions, enforcement.brokered, asks)
    yield _readable(permissions, "hidden-paths" in held)
    if enforcement.home:
        yield _PRIVATE_HOME
    yield _network(permissions, held)
    if asks and enforcement.backend in ("linux", "docker"):
        yield "The user can open your server only if you ask to `publish` its port."
    yield from _services(permissions)
    if permissions.network.credentials:
        yield _credentials(permissions.network.credentials)
    if permissions.remotes:
        yield _git(permissions, asks)
    if secrets := _secrets(permissions):
        yield secrets + _BINDING * asks
    limits = permissions.limits
    caps = [f"{limits.memory >> 20} MiB of memory"] if limits.memory and "memory-limit" in held else []
    caps += [f"{limits.processes} processes"] if limits.processes and "process-limit" in held else []
    if caps:
        yield f"Limits: {', '.join(caps)}."
    if "write-outside" not in held:
        yield "The limit on writing is not enforced here. Keep to it yourself."
    yield from map(_escape, enforcement.notes)


def _protected(permissions: Permissions, brokered: bool, asks: bool) -> str:
    kinds = ["git's hooks and config", "`.agent/`", "editors' and agents' auto-run settings"]
    if any(beneath(permissions.home, root) for root in permissions.writable):
        kinds.append("the home folder's dot entries")
    if any(depth(path, permissions.protected) for path in installation()):
        kinds.append("the agent's own installation")
    opened = f", except {_listed(permissions.unprotected)}" if permissions.unprotected else ""
    if brokered:
        fate = "waits for the user's yes" if asks else "is refused"
        return f"Protected inside those: {', '.join(kinds)}{opened}. Git works; a risky change there {fate}."
    return f"Read-only inside those: {', '.join(kinds)}{opened}. The rest of git works there."


def _readable(permissions: Permissions, hides: bool) -> str:
    scope = (
        "everything" if permissions.readable is None else "only system folders, toolchains and the project"
    )
    if not hides:
        return "Read: not restricted here, but leave credentials alone. Secret variables are removed."
    revealed = [path for path in permissions.revealed if not beneath(path, permissions.agent_home)]
    opened = f" Also readable: {_listed(revealed)}." if revealed else ""
    kept = f", except {_listed(permissions.environment.keep)}" if permissions.environment.keep else ""
    return (
        f"Read: {scope}, but for credential stores, untracked `.env` files and paths that the user hid."
        f"{opened} Secret variables are removed{kept}."
    )


def _secrets(permissions: Permissions) -> str:
    labels = (f"Read-only, with secrets shown as `{MASK}`", "Closed", "Variables withheld")
    found = zip(labels, withheld(permissions, os.environ), strict=True)
    return " ".join(f"{label}: {_listed(names)}." for label, names in found if names)


def _services(permissions: Permissions) -> Iterator[str]:
    lists = {
        "Forwarded from localhost": permissions.network.forwards,
        "Open unix sockets, which may not be listed": permissions.network.sockets,
        "Shared with the host": permissions.shares,
    }
    return (f"{label}: {_listed(items)}." for label, items in lists.items() if items)


def _git(permissions: Permissions, asks: bool) -> str:
    held = [describe(grant) for grant in permissions.network.git]
    if not held:
        return f"Git's remotes: {'fetch and push work; the user is asked' if asks else 'no login'}."
    return f"Git may {_listed(held)}. More, and any force or delete, {'asks' if asks else 'is refused'}."


def _credentials(credentials: Sequence[Credential]) -> str:
    from policies.credentials import describe as in_words

    text = f"By HTTPS alone: {_listed([in_words(credential) for credential in credentials])}."
    if any(credential.has_secret for credential in credentials):
        text += " You hold a placeholder for each secret. Use it as usual: the proxy swaps it in the header."
    return text


def _network(permissions: Permissions, held: frozenset[str]) -> str:
    network = permissions.network
    if "network" not in held:
        return "Network: not restricted here."
    hosts = ["any public host"] if network.public else []
    hosts += [_listed(network.hosts)] if network.hosts else []
    hosts += ["the hosts below"] if network.credentials else []
    reach = f"only {' and '.join(hosts)}, through the proxy in HTTP_PROXY" if hosts else "no outside host"
    text = f"Network: {reach}. Servers that you start on localhost work"
    if "host-loopback" in held:
        but = f", except ports {_listed(network.ports)}" if network.ports else ""
        text += f"; the host's own are out of reach{but}"
    return f"{text}." + (
        f" The user can reach your ports {_listed(network.publish)}." if network.publish else ""
    )
