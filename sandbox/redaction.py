"""Keeps known secrets out of text, and out of a stream of output before any of it is cut or shown."""

import json
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator

from sandbox.common.log import conceal

MARK = "[redacted]"
_SHORTEST = 8  # anything shorter is a placeholder, and would match ordinary words
_HARMLESS_START = 3  # bytes. Output that ends in so little of a secret is not held back: it may be a prompt
_USER_AND_PASSWORD = r"://([^/\s:]*)(?::([^/\s]*))?@"
_SECRET_FIELD = r"(?i)(?:password|pwd|secret|token|key|sig)=([^&;\s]+)"


class Redactor:
    def __init__(self) -> None:
        self.forms: tuple[str, ...] = ()  # longest first
        self._learning = threading.Lock()

    def learn(self, secrets: Iterable[str]) -> None:
        """Each secret, and any password inside it, as it is and as JSON or a terminal would write it."""
        whole = [secret.strip() for secret in secrets]
        held = [part for secret in whole for part in (secret, *passwords(secret)) if len(part) >= _SHORTEST]
        held += [secret.replace("\n", "\r\n") for secret in held]
        forms = {form for secret in held for form in (secret, json.dumps(secret)[1:-1])}
        for form in forms:
            conceal(form)
        with self._learning:
            self.forms = tuple(sorted({*self.forms, *forms}, key=len, reverse=True))

    def __call__(self, text: str) -> str:
        for form in self.forms:
            text = text.replace(form, MARK)
        return text

    def stream(self) -> "Stream":
        return Stream(self)


def passwords(value: str) -> Iterator[str]:
    """The secret parts of an address or a connection string, which a program may print by themselves."""
    found = re.findall(_SECRET_FIELD, value)
    for user, password in re.findall(_USER_AND_PASSWORD, value):
        if password:
            yield f"{user}:{password}@"
        if password and password not in (user, "password"):  # as in postgres:postgres, an ordinary word
            found.append(password)
        elif not password and len(user) >= 2 * _SHORTEST:  # a token in place of a name
            found.append(user)
    for part in found:
        from urllib.parse import unquote

        yield from (part, unquote(part))


class Stream:
    """Redacts bytes that come in pieces. What may be the start of a secret waits for the next piece."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._held = b""
        self._shown = 0  # bytes of that which have been let through already

    def feed(self, data: bytes, *, last: bool = False) -> bytes:
        forms = [form.encode(errors="surrogateescape") for form in self._redactor.forms]
        text, pieces, done = self._held + data, [], 0
        hold = len(text) if last else _unfinished(text, 0, forms)
        present = [form for form in forms if form in text]
        for match in re.finditer(b"|".join(map(re.escape, present)), text) if present else ():
            if match.start() >= hold:
                break
            pieces += [text[max(done, self._shown) : match.start()], MARK.encode()]
            if (done := match.end()) > hold:
                hold = _unfinished(text, done, forms)
        end = len(text) if len(text) - hold <= _HARMLESS_START else hold
        pieces.append(text[max(done, self._shown) : end])
        self._held, self._shown = text[hold:], max(end, self._shown) - hold
        return b"".join(pieces)

    def release(self, given: Collection[str]) -> bytes:
        """What is held back, unless it begins a secret among the values that the command was `given`.

        Otherwise a command could learn any other secret a byte at a time, from which guess is not shown.
        """
        known = (f for f in self._redactor.forms if any(f.replace("\r\n", "\n") in value for value in given))
        end = _unfinished(self._held, 0, [form.encode(errors="surrogateescape") for form in known])
        shown, self._shown = self._held[self._shown : end], max(end, self._shown)
        return shown


def _unfinished(text: bytes, start: int, forms: Iterable[bytes]) -> int:
    """Where the longest end of `text` begins that more bytes could make a secret; else its length."""
    earliest = len(text)
    for form in forms:
        at = text.find(form[:1], max(start, len(text) - len(form) + 1), earliest)
        while at >= 0 and not form.startswith(text[at:]):
            at = text.find(form[:1], at + 1, earliest)
        earliest = earliest if at < 0 else at
    return earliest


def masked_stream(pieces: Iterable[bytes], mask: Callable[[bytes], bytes], longest: int) -> Iterator[bytes]:
    """Holds back up to `longest` bytes of an unfinished line: no secret spans lines, and events end one.

    If what is held depended on the secret, the sizes of the pieces would give it away a byte at a time.
    """
    held = b""
    for piece in pieces:
        data = mask(held + piece)
        start = max(len(data) - longest, 0)
        end = max(start, data.rfind(b"\n", start) + 1, data.rfind(b"\r", start) + 1)
        held = data[end:]
        yield data[:end]
    yield held
