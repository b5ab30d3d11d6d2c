"""What `agent login` saves: one private, versioned file in our home, which no sandbox can read."""

import os
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from agent.config import store

VERSION = 1
MIN_SECRET = 8  # characters; anything shorter is a placeholder such as "none"


class Saved(NamedTuple):
    method: str = ""  # "key", "chatgpt", or nothing when signed out
    api_key: str = ""
    access_token: str = ""
    refresh_token: str = ""
    expires: int = 0  # seconds since the epoch
    issuer: str = ""
    email: str = ""
    model: str = ""  # the plan's first, as listed with this access token
    client_id: str = ""  # issued to this user at the first sign-in
    host_id: str = ""  # stands for this machine, and outlives a sign-out

    def __repr__(self) -> str:
        return f"Saved({self.method!r})"  # keeps tokens out of tracebacks

    def signed_out(self) -> "Saved":
        return Saved(client_id=self.client_id, host_id=self.host_id)


def path(home: str) -> str:
    return os.path.join(home, "auth.json")


def load(home: str) -> Saved:
    data = store.read_json(path(home), VERSION)
    fields: dict[str, Any] = {
        name: data.get(name, default) for name, default in Saved._field_defaults.items()
    }
    if any(type(fields[name]) is not type(default) for name, default in Saved._field_defaults.items()):
        raise store.damaged(path(home))
    return Saved(**fields)


def save(home: str, saved: Saved) -> None:
    store.write_json(path(home), saved._asdict(), VERSION)


def locked(home: str) -> AbstractContextManager[object]:
    return store.locked(path(home))


def fits_header(text: str) -> bool:
    return text.isascii() and text.isprintable()
