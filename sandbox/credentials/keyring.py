"""One sandbox's placeholders, secrets and certificates. Every method is safe from any thread."""

import os
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from policies import hosts
from policies.credentials import masked
from policies.detection import TOKEN_PREFIXES
from policies.errors import PolicyError
from policies.permissions import Credential, Permissions
from sandbox.common import files
from sandbox.credentials import certificates, trust
from sandbox.credentials.helpers import Helpers
from sandbox.values import CredentialUse

MAX_SECRET = 16384  # bytes
_MIN_RANDOM = 24  # hexadecimal digits of a placeholder
_USUAL_LENGTH = 40  # of a secret that a helper has not printed yet


class Entry(NamedTuple):
    """What a command may send to one host, and how to get the secret that replaces it."""

    credential: Credential
    placeholder: bytes
    secret: Callable[[], str]  # raises PolicyError
    path: str = "/"  # it is for the paths that start with this


class Keyring:
    def __init__(
        self,
        permissions: Callable[[], Permissions],
        on_use: Callable[[CredentialUse], None] | None,
        on_secret: Callable[[str], None],
    ) -> None:
        """`on_secret` hears of each secret before it is first sent, so that output can be redacted."""
        self._permissions, self._on_use, self._on_secret = permissions, on_use, on_secret
        self._helpers = Helpers()
        self._lock = threading.Lock()
        self._placeholders: dict[str, str] = {}  # by variable
        self._identities: dict[str, certificates.Identity] = {}  # by host
        self._sent: dict[str, frozenset[bytes]] = {}  # by host: each form in which a secret went there
        self._origin: ssl.SSLContext | None = None

    def variables(self, permissions: Permissions, given: Mapping[str, str], put: trust.Put) -> dict[str, str]:
        """The placeholders, and what makes tools trust the proxy."""
        credentials = permissions.network.credentials
        names = (hosts.split(address)[0] for credential in credentials for address in credential.hosts)
        result = trust.variables([self.identity(name.strip("[]")).authority for name in names], given, put)
        for credential in credentials:
            if credential.command:
                self._helpers.note(credential.command, permissions)
            if self.sets_variable(credential) and credential.env not in permissions.environment.keep:
                result[credential.env] = self._placeholder(credential)
        return result

    def git_settings(self, permissions: Permissions) -> Iterator[tuple[str, str]]:
        """Git sends a token only as a password, and only when a credential helper gives it one."""
        for credential in filter(self.sets_variable, permissions.network.credentials):
            script = f'!f() {{ echo username=x-access-token; echo "password=${credential.env}"; }}; f'
            for address in credential.hosts if credential.header in ("", "authorization") else ():
                key = f"credential.https://{address.removesuffix(':443')}.helper"
                yield key, ""  # drops the user's own, which cannot work here
                yield key, script

    @staticmethod
    def sets_variable(credential: Credential) -> bool:
        """An address keeps its place, with its password masked."""
        return bool(credential.env) and not any(masked(credential, host) for host in credential.hosts)

    def entries(self, credential: Credential, address: str) -> list[Entry]:
        if self.sets_variable(credential):
            return [Entry(credential, self._placeholder(credential).encode(), lambda: self._read(credential))]
        found = masked(credential, address)
        return [Entry(credential, os.fsencode(m.placeholder), m.secret.strip, m.path) for m in found]

    def record(self, use: CredentialUse, secret: str, forms: Iterable[bytes]) -> None:
        """Called before the request is sent. If it raises, the request is not."""
        with self._lock:
            known = self._sent.get(use.host, frozenset())
            self._sent[use.host] = known.union(forms)
            if self._sent[use.host] != known:
                self._on_secret(secret)
        if self._on_use:
            self._on_use(use)

    def sent_to(self, host: str) -> frozenset[bytes]:
        with self._lock:
            return self._sent.get(host, frozenset())

    def identity(self, host: str) -> certificates.Identity:
        with self._lock:
            if host not in self._identities:
                self._identities[host] = certificates.issue(host)
            return self._identities[host]

    def origin_context(self) -> ssl.SSLContext:
        with self._lock:
            self._origin = self._origin or trust.origin_context(self._permissions())
            return self._origin

    def close(self) -> None:
        self._helpers.close()

    def _placeholder(self, credential: Credential) -> str:
        """Random, with the real one's length and well-known prefix, which some clients check."""
        with self._lock:
            if credential.env not in self._placeholders:
                real = "" if credential.command else _stored(credential)
                prefix = max(
                    (known for known in TOKEN_PREFIXES if real.startswith(known)), key=len, default=""
                )
                count = max((len(real) or _USUAL_LENGTH) - len(prefix), _MIN_RANDOM)
                self._placeholders[credential.env] = prefix + os.urandom(count).hex()[:count]
            return self._placeholders[credential.env]

    def _read(self, credential: Credential) -> str:
        if credential.command:
            source = "its helper's output"
            secret = self._helpers.output(credential.command, self._permissions())
        else:
            secret, source = _stored(credential), credential.file or credential.env
        if not secret:
            raise PolicyError(f"{source} is missing or empty")
        if not secret.isprintable() or len(secret) > MAX_SECRET:
            raise PolicyError(f"{source} must be one line, with the secret alone")
        return secret


def _stored(credential: Credential) -> str:
    """Read at each use, so that a rotated file counts at once. A link put in its place does not."""
    if not credential.file:
        return os.environ.get(credential.env, "").strip()
    data = files.read(credential.file, MAX_SECRET) if files.real(credential.file) == credential.file else None
    return (data or b"").decode("utf-8-sig", "surrogateescape").strip()
