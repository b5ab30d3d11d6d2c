"""Finds a placeholder in a request's headers, and keeps a secret out of a reply. Pure."""

import binascii
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable, Iterator
from urllib.parse import quote_from_bytes

from sandbox.redaction import masked_stream

_SHORTEST = 8  # bytes. Anything shorter occurs by chance, and scrubbing it would damage downloads


def swap(value: bytes, placeholder: bytes, secret: bytes) -> bytes | None:
    """The header's value with the secret in it, or None if it does not carry the placeholder.

    The placeholder is the whole value, all that follows a scheme such as Bearer, or either half of Basic.
    """
    scheme, space, token = value.rpartition(b" ")
    scheme = scheme.rstrip()
    if scheme and not scheme.replace(b"-", b"").isalpha():
        return None
    if token == placeholder:
        return scheme + space + secret
    halves = _basic(value)
    if placeholder not in halves:
        return None
    return b"Basic " + b64encode(b":".join(secret if half == placeholder else half for half in halves))


def _basic(value: bytes) -> list[bytes]:
    scheme, _, token = value.partition(b" ")
    try:
        return b64decode(token.strip(), validate=True).split(b":", 1) if scheme.lower() == b"basic" else []
    except binascii.Error:
        return []


def forms(secret: bytes) -> Iterator[bytes]:
    """How an echo of a header would show the secret: as it is, in an address, or anywhere within Basic."""
    found = [secret, quote_from_bytes(secret, "").encode()]
    for before in range(3):  # The base64 digits that depend on the secret alone differ with its offset.
        digits = b64encode(bytes(before) + secret)
        found.append(digits[(before * 4 + 2) // 3 : (before + len(secret)) * 4 // 3])
    return (form for form in found if len(form) >= _SHORTEST)


class Scrubber:
    """Overwrites each secret with as many asterisks, also where it is split between two pieces."""

    def __init__(self, secrets: Collection[bytes]) -> None:
        self._secrets = sorted(secrets, key=len, reverse=True)

    def whole(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, b"*" * len(secret))
        return data

    def stream(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        return masked_stream(pieces, self.whole, max(map(len, self._secrets), default=0))
