"""Keeps the secrets that we hold out of what we write: the log, the events and tools' outputs."""

import json
from collections.abc import Iterable

from sandbox.log import conceal

_SHORTEST = 8  # anything shorter is a placeholder, and would match ordinary words


class Redactor:
    def __init__(self) -> None:
        self._forms: list[str] = []

    def learn(self, secrets: Iterable[str]) -> None:
        held = [secret.strip() for secret in secrets if len(secret.strip()) >= _SHORTEST]
        held += [secret.replace("\n", "\r\n") for secret in held]  # as a terminal prints it
        forms = {form for secret in held for form in (secret, json.dumps(secret)[1:-1])}
        for form in forms:
            conceal(form)
        self._forms = sorted({*self._forms, *forms}, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for form in self._forms:
            text = text.replace(form, "[redacted]")
        return text
