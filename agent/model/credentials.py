"""What `agent login` saves: one private, versioned file in our home, which no sandbox can read."""

import os
from contextlib import AbstractContextManager
from typing import NamedTuple

from policies import PolicyError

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
    client_id: str = ""  # issued to this user at the first sign-in
    host_id: str = ""  # stands for this machine, and outlives a sign-out

    def __repr__(self) -> str:
        return f"Saved({self.method!r})"  # keeps tokens out of tracebacks


def path(home: str) -> str:
    return os.path.join(home, "auth.json")


def load(home: str) -> Saved:
    if not os.path.exists(path(home)):
        return Saved()
    from agent.config import store

    data = store.read_json(path(home), VERSION) or {}
    fields = {name: data.get(name, default) for name, default in Saved._field_defaults.items()}
    if any(type(fields[name]) is not type(default) for name, default in Saved._field_defaults.items()):
        raise PolicyError(f"{path(home)} is damaged: delete it, and run `agent login`.")
    return Saved(**fields)


def save(home: str, saved: Saved) -> None:
    from agent.config import store

    store.write_json(path(home), VERSION, saved._asdict())


def locked(home: str) -> AbstractContextManager[object]:
    from agent.config import store

    return store.locked(path(home))


def fits_header(text: str) -> bool:
    return text.isascii() and text.isprintable()
