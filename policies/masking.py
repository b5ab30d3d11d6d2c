"""Stand-ins: the same text with each secret in it replaced, and the way back. Pure.

Each syntax has a function that yields the places of the secrets. All else stays byte for byte.
"""

import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from policies.detection import MASK, TOKEN_PREFIXES, is_literal, is_random, is_secret, is_token, name_kind
from policies.tables.secret_files import is_env_file

# `(?>(...)*)`, because in Python 3.11.2 `(...)*+` keeps what a failed repetition matched.
_QUOTED = r""""(?>(?:[^"\\]++|\\.)*)"|'[^']*+'"""
_ADDRESS = re.compile(r"://([^\s\"'<>`]++)")
_IN_AUTHORITY = re.compile(r"://[^\s/;:?&\"']*+\Z")
_BARE_LOGIN = re.compile(r"(?<![^\s\"'=])[\w.-]++:([^\s\"'@]++)@(?:tcp|unix)\(")  # Go's database drivers
_PROXY = re.compile(r"(?<![^\s\"'=])[\w.%-]++:([^\s\"'@/]{1,256}+)@[\w.-]++:\d")  # it needs no scheme
_WORD = re.compile(rf"(?<![\w-])(?:{'|'.join(map(re.escape, TOKEN_PREFIXES))})[\w.-]{{12,}}+", re.ASCII)
_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(.+?)(?:-----END |\Z)", re.DOTALL)
_HEADER = re.compile(
    r"(?i)\b(?:authorization[\"']?[:=] *[\"']?(?:[a-z]+ +)?|bearer +(?=\S{16}))([^\s\"',;]++)"
)
_NAME = re.compile(
    r"(?!(?<=//)[\w.-]++:\d++/)"  # a host and its port are no setting, whatever the host is called
    r"""(?<![\w.-])([\w.-]++)["']?(?:[ \t]*+(?:=>|=|:(?!//))[ \t]*+|(?<=["']), *(?=["']))"""
)
_SPACED = re.compile(
    r"(?m)(?:^[ \t]*(?:set(?:env)? +(?:-\w+ +)*(?=\w)|(?=[\"']?[\w/.:]*_))|(?<= )--)(\S+) +(?![=:-])"
)
_CALLED = re.compile(r"""(?m)(?:^|[{;])[ \t]*+(\w++)[ (]++(?=["'])""")  # Groovy's `password 'x'`
_VALUE = re.compile(rf"{_QUOTED}|[^\s;&,\"']*+")
_REST = re.compile(rf"{_QUOTED}|[^\r\n]*+")
_BLOCK = re.compile(r"[|>][+-]?[ \t\r]*\n(([ \t]++)[^\r\n]*+(?>(?:\r?\n\2[^\r\n]*+)*))")  # YAML's
_ELEMENT = re.compile(r"<([\w.:-]++)[^<>]*+>\s*+(<!\[CDATA\[[^\n]*?\]\]>|[^<]++)")
_ATTRIBUTE = re.compile(r'(?:key|name)="([^"]*+)"\s++value="([^"]*+)"')
_PROPERTY = re.compile(r"<name>([^<]*+)</name>\s*+<value>([^<]++)")
_OPAQUE = re.compile(r"""(?:[=>]|: )[ \t]*+["']?([\w+][\w+/-]{15,}+=*+)(?![^\s"'<,;])""")  # a whole value
_ENTRY = re.compile(
    rf"[ \t\ufeff]*+(?:export[ \t]++)?([\w.-]++)[ \t]*+(?:=|: )[ \t]*+"
    rf"((?:{_QUOTED}|`[^`]*+`)(?=[ \t\r]*+(?:#|\n|\Z))|[^\r\n]*+)([^\r\n]*+)|([^\r\n]++)",
    re.DOTALL,
)
_NETRC = re.compile(rf"(?<!\S)(password|account)\s++({_QUOTED}|\S++)")
_PGPASS = re.compile(r"(?m)^(?:(?>(?:[^:\\\n]++|\\.)*):){4}([^\r\n]++)")
_SOURCE = (".py", ".php", ".js", ".ts", ".rb")  # where only a quoted value is a literal


class Span(NamedTuple):
    start: int
    end: int
    name: str  # of the setting, or the kind of secret


def mask(name: str, data: bytes, *, source: str = "", wary: bool = False) -> bytes:
    """The stand-in for a file of this name or path. The same bytes if nothing in it is secret.

    `source` is the file's real path, if `name` is not. `wary` is for the user's own settings: a random
    value is masked whatever it is called.
    """
    text, encoding = _decode(data)
    found = [*_in_file(name, text), *(_opaque(text) if wary else ())]
    return replace(text, found, source or name).encode(encoding, _errors(encoding)) if found else data


def secrets_in(name: str, data: bytes) -> tuple[str, list[Span]]:
    text = _decode(data)[0]
    return text, _in_file(name, text)


def masked_names(name: str, data: bytes) -> list[str]:
    return list(dict.fromkeys(span.name for span in secrets_in(name, data)[1] if span.name))


def unmask(name: str, real: bytes, edited: bytes) -> bytes | None:
    """`edited` is a changed stand-in for `real`: puts the secrets back on the lines that were left alone.

    None if a mask would stay, or if a secret would land where the next stand-in would show it.
    """
    marker = MASK.encode()
    if marker not in edited or marker in real:
        return edited
    shown, originals = mask(name, real).splitlines(), real.splitlines()
    if len(shown) != len(originals):
        return None
    waiting: dict[bytes, list[bytes]] = {}
    for masked, original in zip(shown, originals, strict=True):
        waiting.setdefault(masked, []).append(original)
    # Lines that look alike under their masks can be told apart only by their order.
    lines = edited.splitlines()
    if any(
        marker in line and lines.count(line) != len(found) for line, found in waiting.items() if line in lines
    ):
        return None
    result = b""
    for line in edited.splitlines(keepends=True):
        body = line.rstrip(b"\r\n")
        if marker in body and body not in waiting:
            return None
        result += waiting[body].pop(0) + line[len(body) :] if marker in body else line
    return result if mask(name, result) == mask(name, edited) else None


def replace(text: str, spans: Iterable[Span], source: str = "") -> str:
    pieces: list[str] = []
    at = 0
    for span, placeholder in placeholders(text, spans, source):
        pieces += text[at : span.start], placeholder
        at = span.end
    return "".join((*pieces, text[at:]))


def placeholders(text: str, spans: Iterable[Span], source: str) -> Iterator[tuple[Span, str]]:
    """What stands for each secret, in order. Spans that overlap are joined.

    Its digits come from `source` and from what precedes it on its line. So the proxy can tell two secrets
    apart, and the digits say nothing of either. A long one keeps its length and its base64 padding, which
    programs check.
    """
    joined: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if joined and span.start < joined[-1].end:
            joined[-1] = joined[-1]._replace(end=max(joined[-1].end, span.end))
        else:
            joined.append(span)
    at, seen = 0, Counter[str]()
    for span in joined:
        label = text[at : span.start].rpartition("\n")[2].removeprefix("\ufeff")
        secret = text[span.start : span.end]
        seen[label] += 1
        shown = f"{MASK}{zlib.crc32(ascii((source, label, seen[label])).encode()) % 100_000:05}"
        if len(shown) < len(secret) <= 256 and secret.isprintable():
            padding = "=" * min(2, len(secret) - len(secret.rstrip("=")))
            shown = shown.ljust(len(secret) - len(padding), "x") + padding
        yield span, shown
        at = span.end


def logins(text: str) -> Iterator[Span]:
    """The password in each address, and a token in the user's place."""
    for found in _ADDRESS.finditer(text):
        for start, address in _pieces(found[1], "://", found.start(1)):
            authority = address.partition("/")[0]
            port = authority.rpartition(":")[2].partition("?")[0]
            has_slash = ":" in authority and "@" not in authority and not port.isdecimal() and "$" not in port
            login = (address if has_slash and "]" not in port else authority).rpartition("@")[0]
            user, _, password = login.partition(":")
            if is_literal(user) and (is_token(user) or is_random(user, 16)):
                yield Span(start, start + len(user), "password")
            if is_literal(password):
                yield Span(start + len(user) + 1, start + len(login), "password")
    for found in (*_BARE_LOGIN.finditer(text), *_PROXY.finditer(text)):
        if is_literal(found[1]) and not text.startswith("@sha256:", found.end(1)):  # an image's digest
            yield Span(*found.span(1), "password")


def _pieces(text: str, separator: str, start: int) -> Iterator[tuple[int, str]]:
    for piece in text.split(separator):
        yield start, piece
        start += len(piece) + len(separator)


def unmistakable(text: str) -> Iterator[Span]:
    """Private keys and well-known tokens, which are secrets wherever they stand."""
    yield from (Span(*found.span(1), "private key") for found in _KEY.finditer(text) if len(found[1]) > 40)
    yield from (Span(*found.span(), "token") for found in _WORD.finditer(text) if is_token(found[0]))


def inside(text: str, *, lines: bool = False, quoted_only: bool = False) -> Iterator[Span]:
    """The secrets within a longer text. With `lines`, a line's first setting takes all the rest of it."""
    yield from unmistakable(text)
    yield from logins(text)
    yield from (
        Span(*found.span(1), "authorization") for found in _HEADER.finditer(text) if is_literal(found[1])
    )
    for found in _ADDRESS.finditer(text):  # webhooks, and services that take a key as a folder
        for start, piece in list(_pieces(found[1].partition("?")[0], "/", found.start(1)))[1:]:
            if piece not in (piece.lower(), piece.upper()) and "." not in piece and is_random(piece, 18):
                yield Span(start, start + len(piece), "token")
    for pattern in (_NAME, _SPACED, _CALLED):
        at = 0
        while setting := pattern.search(text, at):
            name, at = setting[1].strip("\"'").rpartition(":")[2], setting.end()
            if span := _setting(text, name, setting.start(), at, lines, quoted_only):
                at = max(at, span.end)
                yield span


def _setting(text: str, name: str, start: int, at: int, lines: bool, quoted_only: bool) -> Span | None:
    # curl and Bundler keep `user:password`, and git a whole header, whatever it is called.
    login = name in ("user", "proxy-user") or (name.startswith("BUNDLE_") and "__" in name)
    header = name.lower() == "extraheader"
    if not (login or header or name_kind(name)) or name.lower() == "authorization":  # see _HEADER
        return None
    before = text[max(0, start - 200) : start].rpartition("\n")[2]
    if text[at - 1] == ":" and _IN_AUTHORITY.search(before):  # a user such as `x-access-token`: see `logins`
        return None
    first = lines and "=" not in before and "://" not in before and "{" not in before
    if block := _BLOCK.match(text, at):
        return Span(block.end(2), block.end(1), name)
    found = (_REST if first else _VALUE).match(text, at, at + 16384)
    start, end = _unquoted(text, *found.span()) if found else (at, at)
    value = text[start:end]
    if start == at and (quoted_only or value.startswith(("{", "["))):
        return None
    if header:
        label, colon, rest = value.partition(":")
        start = end - len(rest.lstrip()) if colon else start
        return Span(start, end, name) if value and label.lower() != "authorization" else None
    if login:
        return Span(start, end, name) if ":" in value and "://" not in value else None
    return Span(start, end, name) if is_secret(name, value.rstrip(",")) else None


def _unquoted(text: str, start: int, end: int) -> tuple[int, int]:
    end = start + len(text[start:end].rstrip())
    quoted = end - start > 1 and text[start] in "\"'`" and text[end - 1] == text[start]
    return (start + 1, end - 1) if quoted else (start, end)


def _in_file(path: str, text: str) -> list[Span]:
    name = path.rpartition("/")[2].lower()
    if is_env_file(name):
        return list(_in_env_file(text))
    found = list(inside(text, lines=True, quoted_only=name.endswith(_SOURCE)))
    if name.endswith(("netrc", ".authinfo")):
        found += (Span(*_unquoted(text, *entry.span(2)), entry[1]) for entry in _NETRC.finditer(text))
    elif "pgpass" in name:
        found += (Span(*entry.span(1), "password") for entry in _PGPASS.finditer(text))
    elif text.lstrip("\ufeff \r\n").startswith("<"):
        for entry in (*_ELEMENT.finditer(text), *_ATTRIBUTE.finditer(text), *_PROPERTY.finditer(text)):
            if name_kind(entry[1]) and is_secret(entry[1], entry[2]):
                found.append(Span(entry.start(2), entry.start(2) + len(entry[2].rstrip()), entry[1]))
    return found


def _opaque(text: str) -> Iterator[Span]:
    yield from (Span(*found.span(1), "") for found in _OPAQUE.finditer(text) if is_random(found[1], 16))
    for found in _ADDRESS.finditer(text):
        pieces = list(_pieces(found[1], "/", found.start(1)))
        for (_, before), (start, piece) in pairwise(pieces):
            # Conda's token follows `/t/`. Other folders in one case are ids, as of Azure's feeds.
            mixed = piece not in (piece.lower(), piece.upper()) and "." not in piece
            if (mixed or before == "t") and is_random(piece, 16):
                yield Span(start, start + len(piece), "token")


def _in_env_file(text: str) -> Iterator[Span]:
    """Here the doubt goes the other way: what does not look like a plain setting is masked."""
    keys = [span for span in unmistakable(text) if "\n" in text[span.start : span.end]]
    yield from (span._replace(name="") for span in keys)
    for entry in _ENTRY.finditer(text):
        if name := entry[1]:
            value, comment = entry[2], entry.start(3)
            if value[:1] not in "\"'`" and " #" in value:
                comment = entry.start(2) + value.index(" #")
            start, end = _unquoted(text, entry.start(2), comment)
            if is_random(name, 20):  # the last line of something in base64
                yield Span(*entry.span(), "")
            yield from _in_value(name, text[start:end], start)
        start = comment if name else entry.start()
        remark = text[start : entry.end()]
        body = remark.lstrip("\ufeff# \t")
        stray = body and "#" not in remark.removesuffix(body)  # neither a setting nor a comment
        if stray or is_random(body, 8) or any(map(name_kind, body.split())) or any(inside(body)):
            yield Span(entry.end() - len(body), entry.end(), "")


def _in_value(name: str, value: str, at: int) -> Iterator[Span]:
    default = value.partition(":-")[2].removesuffix("}") if value.startswith("${") else ""
    within = list(inside(value))
    if default and is_secret(name, default, wary=True):
        yield Span(at, at + len(value), name)
    elif is_secret(name, value, wary=not within):
        yield Span(at + (7 if value.startswith("base64:") else 0), at + len(value), name)
    else:
        yield from (Span(at + start, at + end, name) for start, end, _ in within)
        for found in _ADDRESS.finditer(value):
            host = len(found[1].partition("/")[0].partition("?")[0])
            for piece in re.finditer(r"[\w%+-]{16,}", found[1][host:]):
                if is_random(piece[0], 16):
                    start = at + found.start(1) + host
                    yield Span(start + piece.start(), start + piece.end(), name)


def _decode(data: bytes) -> tuple[str, str]:
    """Windows' editors and PowerShell save UTF-16."""
    encoding = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(data[:2], "utf-8")
    return data.decode(encoding, _errors(encoding)), encoding


def _errors(encoding: str) -> str:
    return "surrogateescape" if encoding == "utf-8" else "replace"
