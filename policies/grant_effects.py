"""What a set of grants opens, read from the difference that they make to a `Permissions` value."""

from collections.abc import Iterator, Sequence

from policies import services
from policies.grants import describe, needed
from policies.permissions import HIDDEN, PROTECTED, Grant, Permissions

_PATH_FIELDS = (
    "writable",
    "protected",
    "unprotected",
    "hidden",
    "revealed",
    "readable",
    "caches",
    "stand_ins",
)


def opened_by(grants: Sequence[Grant], old: Permissions) -> tuple[str, ...]:
    """One line for each thing that is closed under `old`, and open once `grants` are added."""
    if not grants:
        return ()
    new = old.with_grants(grants)
    return (*_paths(old, new), *_network(old, new), *_others(old, new))


def _paths(old: Permissions, new: Permissions) -> Iterator[str]:
    """Access changes only at an entry that one value has and the other lacks, so each of those is tried."""
    entries: set[str] = set()
    for field in _PATH_FIELDS[:-1]:  # each stand-in is hidden too
        entries |= set(getattr(old, field) or ()) ^ set(getattr(new, field) or ())
    for path in sorted(entries):
        tried = Grant("read", path), Grant("write", path)
        if verbs := [grant.kind for grant in tried if needed(grant, old) and not needed(grant, new)]:
            rule = old.blocks_write(path)
            guarded = rule == HIDDEN or (rule == PROTECTED and "write" in verbs)
            yield f"{' and '.join(verbs)} {path}" + f" ({rule} until now)" * guarded


def _network(old: Permissions, new: Permissions) -> Iterator[str]:
    grants = [Grant("host", host) for host in new.network.hosts]
    grants += [Grant("port", str(port)) for port in new.network.ports]
    grants += (*services.held(new), *new.network.git)
    grants += [Grant("credential", credential.name) for credential in new.network.credentials]
    return (describe(grant) for grant in grants if needed(grant, old))


def _others(old: Permissions, new: Permissions) -> Iterator[str]:
    """Variables. No grant changes any other field, and if one ever does, the user still sees it."""
    passed = (name for name in new.environment.keep if name not in old.environment.keep)
    yield from (describe(Grant("env", name)) for name in passed)
    new = new._replace(environment=new.environment._replace(keep=old.environment.keep))
    new = new._replace(network=new.network._replace(hosts=old.network.hosts, ports=old.network.ports))
    new = services.replace(new, services.held(old))
    new = new._replace(network=new.network._replace(credentials=old.network.credentials, git=old.network.git))
    new = new._replace(
        settings=tuple(pair for pair in new.settings if pair[0] != ".netrc" or pair in old.settings)
    )
    for field, before, after in zip(old._fields, old, new, strict=True):
        if before != after and field not in _PATH_FIELDS:
            yield f"{field} becomes {after!r}"
