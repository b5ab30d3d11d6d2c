"""Finds the secret that a stand-in masks for one host, and what a client sends in its place."""

import os
import re
from base64 import b64decode
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from policies import hosts, masking
from policies.errors import PolicyError

_MAX_BYTES = 1 << 18
# Each matches the text just before a secret, and names the host that the secret is for.
_NPM = re.compile(r"^[ \t\ufeff]*//(?P<host>[^/\s]+?)(?P<path>/\S*?)?:(?P<key>\w+)[ \t]*=[ \t]*[\"']?\Z")
_LOGIN = re.compile(r"https://[^\s/@]*\Z")
_LOGIN_HOST = re.compile(r"[^\s/@]*@([^\s/\"'?#]+)")
_MACHINE = re.compile(r"(?<!\S)(?:machine\s+(\S+)|default(?!\S))")


class Masked(NamedTuple):
    placeholder: str
    secret: str
    path: str = "/"  # it is for the paths that start with this


def in_file(path: str, setting: str, address: str) -> list[Masked]:
    """The secret called `setting`, or with no name those that the file itself ties to `address`."""
    try:
        if os.path.realpath(path) != path or not os.path.isfile(path):
            return []
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            text, spans = masking.secrets_in(path, file.read(_MAX_BYTES))
    except OSError:
        return []
    if not setting:
        return _for_host(text, spans, path, address)
    return [masked for span, masked in _masked(text, spans, path) if span.name == setting][-1:]


def in_address(variable: str, value: str, address: str) -> list[Masked]:
    """The password in a variable such as PIP_INDEX_URL."""
    return _for_host(value, list(masking.inside(value)), variable, address)


def _for_host(text: str, spans: list[masking.Span], source: str, address: str) -> list[Masked]:
    netrc = source.endswith("netrc")
    found = (
        each for pair in _masked(text, spans, source) for each in _candidates(text, *pair, address, netrc)
    )
    return sorted(dict.fromkeys(found), key=lambda masked: -len(masked.path))


def _candidates(text: str, span: masking.Span, masked: Masked, address: str, netrc: bool) -> Iterator[Masked]:
    line = text[text.rfind("\n", 0, span.start) + 1 : span.start]
    if netrc:
        machine = ["", *_MACHINE.findall(text, 0, span.start)][-1]
        if span.name == "password" and _is(f"{machine}:{hosts.split(address)[1]}", address):
            yield masked
    elif (npm := _NPM.match(line)) and _is(npm["host"], address):
        if npm["key"] == "_password":  # npm decodes it, and so the mask too
            masked = Masked(_decoded(masked.placeholder), _decoded(masked.secret))
        yield masked._replace(path=npm["path"] or "/")
    elif _LOGIN.search(line) and (host := _LOGIN_HOST.match(text, span.end)) and _is(host[1], address):
        yield masked._replace(secret=unquote(masked.secret))


def _masked(text: str, spans: list[masking.Span], source: str) -> Iterator[tuple[masking.Span, Masked]]:
    shown = {span[:2]: placeholder for span, placeholder in masking.placeholders(text, spans, source)}
    for span in (span for span in spans if span[:2] in shown):
        yield span, Masked(shown[span[:2]], text[span.start : span.end])


def _decoded(text: str) -> str:
    digits = text.rstrip("=")
    digits = digits[:-1] if len(digits) % 4 == 1 else digits
    try:
        return b64decode(digits + "==", b"-_").decode(errors="replace")
    except ValueError:  # not base64, so npm could not use it either
        return text


def _is(authority: str, address: str) -> bool:
    try:
        return address in (pattern := hosts.parse_pattern(authority), f"{pattern}:443")
    except PolicyError:
        return False
