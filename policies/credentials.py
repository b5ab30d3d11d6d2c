"""Credentials and read-only presets in normal form, and the grants that make them. No secret is kept here."""

import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from policies import detection, hosts, request_rules
from policies.errors import PolicyError, suggest
from policies.paths import beneath, resolve_opened, unique
from policies.permissions import Credential, Permissions
from policies.tables.presets import PRESETS

if TYPE_CHECKING:
    from policies.masked_secrets import Masked

# Where a placeholder is swapped if the credential names no header. Servers do not store these, so a command
# cannot have the secret saved and then read it back.
HEADERS = (
    *("authorization", "x-api-key", "api-key", "x-goog-api-key", "x-auth-token"),
    *("private-token", "job-token", "deploy-token", "x-nuget-apikey"),
)
_GIT_FETCH = "/git-upload-pack"


def parse(text: str, cwd: str) -> Credential:
    """From `VARIABLE=HOST[:PORT]`, `FILE=HOST[:PORT]` or `FILE:SETTING=HOST[:PORT]`."""
    credential = from_grant(text)
    if not credential.file:
        return credential
    path = resolve_opened(credential.file, cwd)
    return credential._replace(name=path + credential.name.removeprefix(credential.file), file=path)


def from_grant(text: str) -> Credential:
    """Follows no link, so that a grant stays with the path that was approved."""
    source, _, host = text.rpartition("=")
    if not source:  # not quoted: it may be the secret itself
        raise PolicyError("A credential is NAME=HOST[:PORT], where NAME is a variable or a file.")
    address = _address(host)
    if source.removeprefix("$").isidentifier():
        source = source.removeprefix("$")
        return Credential(f"{source}={address}", (address,), env=source)
    path, _, setting = source.rpartition(":")
    if not (path and setting) or "/" in setting:
        path, setting = source, ""
    return Credential(f"{source}={address}", (address,), file=path, setting=setting)


def normalize(credential: Credential, cwd: str) -> Credential:
    """Checks the definition, whatever the variables and files hold now."""
    try:
        if any(isinstance(words, str) for words in (credential.hosts, credential.command, credential.allow)):
            raise PolicyError("hosts, command and allow are lists.")
        if not credential.hosts:
            raise PolicyError('It needs hosts, such as ["api.example.com"].')
        if not (credential.env or credential.file) or (credential.command and credential.file):
            raise PolicyError(
                "It needs env, the variable that commands use, and at most one of file and command."
            )
        if credential.env and not (credential.env.isascii() and credential.env.isidentifier()):
            raise PolicyError("env is the name of a variable, not its value.")
        if not re.fullmatch(r"[A-Za-z0-9_-]*", credential.header):
            raise PolicyError("header is the name of a header, such as X-Api-Key.")
        return credential._replace(
            hosts=unique(map(_address, credential.hosts)),
            file=credential.file and resolve_opened(credential.file, cwd),
            command=tuple(credential.command),
            header=credential.header.lower(),
            allow=tuple(map(request_rules.parse, credential.allow)),
        )
    except PolicyError as error:
        raise PolicyError(f"The credential {credential.name}: {error}") from None


def _address(text: str) -> str:
    """One exact host and port. The text is never quoted: a secret is easily typed in its place."""
    try:
        name, port = hosts.split(hosts.parse_pattern(text))
    except PolicyError:
        name, port = "*", None
    if "*" in name or not (port or "." in name or ":" in name):
        raise PolicyError(
            "A credential is for HTTPS requests to one exact name, such as api.example.com or registry:8443: "
            "not localhost, and no scheme, path or wildcard. For a database's password, use --pass-env."
        )
    return f"{name}:{port or 443}"


def missing(credential: Credential) -> str | None:
    """Why there is no secret to use now. A helper is not run to find out."""
    if credential.command:
        return None
    value = "" if credential.file else os.environ.get(credential.env, "").strip()
    if not (os.path.isfile(credential.file) if credential.file else value):
        source = credential.file or credential.env
        if detection.is_random(os.path.basename(source), 16):  # not quoted: it may be the secret itself
            return "A credential names no variable or file. Give its name, with no $, and not its value."
        wanted = "a file" if credential.file else "set"
        return f"The credential {credential.name} has no secret: {source} is not {wanted}."
    for address in credential.hosts if credential.file and not credential.env else ():
        if not masked(credential, address):
            which = credential.setting or f"secret for {address} (in a .env, name one: FILE:NAME=HOST)"
            return f"{credential.file} holds no {which}."
    if "://" in value and not any(masked(credential, address) for address in credential.hosts):
        where = " or ".join(f"https://{address}" for address in credential.hosts)
        return f"{credential.env} holds an address, but no password for {where}. Name its own host and port."
    return None


def masked(credential: Credential, address: str) -> "list[Masked]":
    """Its secrets for that host that are masked where they stand: in a file's stand-in, or in an address."""
    from policies import masked_secrets

    if credential.command or (credential.file and credential.env):
        return []
    if credential.file:
        return masked_secrets.in_file(credential.file, credential.setting, address)
    return masked_secrets.in_address(credential.env, os.environ.get(credential.env, ""), address)


def is_held(credential: Credential, held: Iterable[Credential]) -> bool:
    """A bare NAME=HOST adds nothing to a table for that secret and host, so it lifts none of its rules."""
    bare = not (credential.allow or credential.header or credential.command)
    return any(
        other == credential
        or (
            bare
            and (other.env == credential.env if credential.env else _same_file(other, credential))
            and set(credential.hosts) <= set(other.hosts)
        )
        for other in held
    )


def _same_file(one: Credential, other: Credential) -> bool:
    return (one.env, one.file) == (other.env, other.file) and one.setting in ("", other.setting)


def preset(name: str) -> Credential:
    if name not in PRESETS:
        raise PolicyError(f"{name!r} is not a preset. {suggest(str(name), PRESETS)}")
    names, also = PRESETS[name]
    return Credential(name, tuple(f"{host}:443" for host in names), allow=("GET /**", *also))


def with_options(
    permissions: Permissions, given: Iterable[Credential | str], presets: Iterable[str]
) -> Permissions:
    cwd = permissions.workspace
    credentials = [parse(each, cwd) if isinstance(each, str) else normalize(each, cwd) for each in given]
    if problem := next(filter(None, map(missing, credentials)), None):
        raise PolicyError(problem)
    return add(permissions, [*credentials, *map(preset, presets)])


def add(permissions: Permissions, credentials: Iterable[Credential]) -> Permissions:
    """Also closes each file that is a secret, and shows a stand-in for the user's `.netrc` if it is bound."""
    hidden, settings = list(permissions.hidden), list(permissions.settings)
    network = permissions.network
    held = network.credentials
    for credential in credentials:
        held += () if is_held(credential, held) else (credential,)
    for credential in held:
        if credential.file and credential.env:
            hidden.append(credential.file)
        elif credential.file and beneath(credential.file, permissions.agent_home):
            raise PolicyError(f"{credential.file!r} is in the agent's own home, which has no stand-ins.")
        elif credential.file == os.path.realpath(f"{permissions.home}/.netrc"):
            settings.append((".netrc", credential.file))
    return permissions._replace(
        network=network._replace(credentials=held),
        hidden=unique(hidden),
        settings=tuple(dict.fromkeys(settings)),
    )


def reading_only(permissions: Permissions) -> Permissions:
    """For plan mode and subagents that only read: no secret goes out in a request that changes something."""
    kept, withheld = [], []
    for credential in permissions.network.credentials:
        rules = [rule.split() for rule in credential.allow or ("GET /**", "POST /**")]
        reads = [f"GET {path}" for method, path in rules if method in ("GET", "*")]
        for path in (path for method, path in rules if method in ("POST", "*")):
            if path.endswith(("/**", _GIT_FETCH)):
                reads.append(f"POST {path.removesuffix(_GIT_FETCH)}{_GIT_FETCH}")
        if not credential.has_secret:
            kept.append(credential)
        elif reads:
            kept.append(credential._replace(allow=tuple(reads)))
        else:
            withheld.append(credential.env)
    return permissions._replace(
        network=permissions.network._replace(credentials=tuple(kept)),
        environment=permissions.environment._replace(exclude=(*permissions.environment.exclude, *withheld)),
    )


def for_grant(text: str, permissions: Permissions, cwd: str) -> Credential:
    """What the model may ask for, or the user give in mid-thread."""
    credential = parse(text, cwd)
    keys = {os.environ.get(key) for key in permissions.environment.provider_keys} - {None}
    copied = (f"{permissions.home}/.netrc", *(path for _, path in permissions.settings))
    if credential.file and credential.file not in (
        *dict(permissions.stand_ins),
        *map(os.path.realpath, copied),
    ):
        raise PolicyError(f"{credential.file!r} has no masked secret. Name a masked file, or a variable.")
    if problem := missing(credential):
        raise PolicyError(problem)
    secrets = {os.environ.get(credential.env), *(m.secret for m in masked(credential, credential.hosts[0]))}
    if not keys.isdisjoint(secrets):
        source = credential.env or credential.file
        raise PolicyError(f"{source} holds the model's own key, which no grant opens.")
    return credential


def describe(credential: Credential) -> str:
    where = ", ".join(address.removesuffix(":443") for address in credential.hosts)
    if not credential.has_secret:
        return f"{where} (read only)"
    source = f"${credential.env}" if credential.env else f"{credential.file} {credential.setting}".rstrip()
    return f"{source} to {where}" + f" (only {', '.join(credential.allow)})" * bool(credential.allow)
