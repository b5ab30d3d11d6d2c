"""Looks into one file, and says what commands get in its place."""

import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from policies.detection import TOKEN_PREFIXES, is_random, may_hold_secret
from policies.tables.secret_files import Kind, is_meant_for_secrets
from policies.tables.secret_stores import holds_credential
from sandbox.common import files
from sandbox.git import gitconfig

MAX_BYTES = 1 << 18  # a larger file is not looked into, and is closed if its name says enough
_SIGNS = ("PRIVATE KEY", *TOKEN_PREFIXES)
_CERTIFICATE = r"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----"
_LOCAL_HOSTS = ("@localhost", "@127.0.0.1", "@[::1]")
# What is kept of an included file that commands could not read otherwise. A repository can name any file.
_GIT_SECTIONS = ("user", "author", "committer", "core", "init", "remote", "branch", "url", "http", "safe")


class Secret(NamedTuple):
    stand_in: bytes | None  # None: the file is closed


def examine(path: str, name: str, kind: Kind, real_path: str) -> Secret | None:
    """None if the file holds no secret. `name` picks its syntax."""
    data = None if kind == "key" else files.read(path, MAX_BYTES)
    if data is None:
        if kind == "settings" and _is_large(path):
            return Secret(None) if is_meant_for_secrets(os.path.basename(name)) else None
        return None if kind == "other" else Secret(None)  # A command could make an unreadable one readable.
    text = os.fsdecode(data).replace("\0", "")  # so that UTF-16 shows its words too
    if kind == "settings" and _is_bare_key(text.strip()):
        return Secret(None)
    if kind == "settings" and "-----BEGIN CERTIFICATE" in text:
        rest = re.sub(_CERTIFICATE, "", text)  # Its lines look random, and are public.
        kind = "settings" if holds_credential(rest) else "other"
    if kind == "settings" and not may_hold_secret(text) and "pgpass" not in name:
        return None
    if kind == "other" and not any(map(text.__contains__, _SIGNS)) and not ("://" in text and "@" in text):
        return None
    from policies import masking

    if kind != "env" and text.lstrip("\ufeff\r\n ").startswith("-----BEGIN") and "PRIVATE KEY" in text:
        return Secret(None)
    if kind == "other":
        remote = (span for span in masking.logins(text) if not text.startswith(_LOCAL_HOSTS, span.end))
        if not any(masking.unmistakable(text)) and not any(remote):
            return None
    stand_in = masking.mask(name, data, source=real_path)
    return Secret(stand_in) if kind == "env" or stand_in != data else None


def write_through(
    path: str, shown: bytes, edited: bytes, recorded: Callable[[int], AbstractContextManager[None]]
) -> bool:
    """Changes the real settings as a command changed their stand-in. False if that is not safe.

    In place, because a rename would drop the mounts that cover the file.
    """
    from policies import masking

    with open(os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "r+b") as file:
        real = file.read(MAX_BYTES)
        result = masking.unmask(path, real, edited)
        if result is None or len(result) > MAX_BYTES or masking.mask(path, real) != shown:
            return False
        with recorded(file.fileno()):
            file.seek(0)
            file.write(result)
            file.truncate()
            file.flush()
    return True


def _is_large(path: str) -> bool:
    try:
        return os.stat(path).st_size > MAX_BYTES
    except OSError:
        return False


def _is_bare_key(text: str) -> bool:
    return len(text) < 4096 and not set(text.rstrip("=")) & set(" \n=:{") and is_random(text, 16)


def for_closed_include(path: str) -> Secret:
    """Git stops at a file that its settings include and that it may not read."""
    from policies import masking

    settings, _ = gitconfig.parse(files.read(path, MAX_BYTES) or b"")
    kept = [setting for setting in settings if setting.section in _GIT_SECTIONS]
    return Secret(masking.mask("config", gitconfig.render(kept)))
