"""Finds and reads configuration files."""

import os
import stat
from typing import Any

from agent.config.store import check_version
from policies import PolicyError
from policies.paths import beneath, user_home

VERSION = 1
MAX_BYTES = 1 << 20


def project_root(cwd: str) -> str:
    """The nearest folder that holds `.git`, else `cwd`. A home or a shared folder is not one big project."""
    folder, home = cwd, user_home()
    while not beneath(home, folder) and not os.stat(folder).st_mode & stat.S_ISVTX:
        if os.path.lexists(os.path.join(folder, ".git")):
            return folder
        folder = os.path.dirname(folder)
    return cwd


def project_file(project: str) -> str:
    return os.path.join(project, ".agent", "config.toml")


def mcp_file(project: str) -> str:
    return os.path.join(project, ".mcp.json")


def read(path: str) -> bytes | None:
    """The content of a regular file; None if there is none."""
    try:
        return _read(os.open(path, os.O_RDONLY | os.O_NONBLOCK), path)
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):
            raise PolicyError(f"{path} is a link to nothing. Repair it or remove it.") from None
        return None
    except OSError as error:
        raise PolicyError(f"Cannot read {path}: {error.strerror}.") from None


def read_project(project: str, home: str, path: str = "") -> bytes | None:
    """The same for a project's file. Its author may be anyone, so no link is followed."""
    path = path or project_file(project)
    folder, name = os.path.split(path)
    if not os.path.lexists(path) or os.path.realpath(folder) == home or project == user_home():
        return None
    try:
        parent = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            return _read(os.open(name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=parent), path)
        finally:
            os.close(parent)
    except OSError as error:
        linked = os.path.islink(folder) or os.path.islink(path)
        cause = "a project's settings cannot be behind a symbolic link" if linked else error.strerror
        raise PolicyError(f"Cannot read {path}: {cause}.") from None


def _read(descriptor: int, path: str) -> bytes:
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise PolicyError(f"{path} is not a regular file. Replace it or remove it.")
        with open(descriptor, "rb", closefd=False) as file:
            data = file.read(MAX_BYTES + 1)
    finally:
        os.close(descriptor)
    if len(data) > MAX_BYTES:
        raise PolicyError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Shorten it.")
    return data


def parse(data: bytes, path: str) -> dict[str, Any]:
    """The file's tables, without its optional `version`."""
    import tomllib

    try:
        text = data.decode("utf-8-sig")
        # tomllib's cost grows with the square of a dotted key's length.
        if any(line.partition("=")[0].count(".") > 256 and "=" in line for line in text.splitlines()):
            raise RecursionError
        table = tomllib.loads(text)
    except UnicodeError:
        raise PolicyError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise PolicyError(f"{path} is not valid TOML: {error}.{_stray(text, str(error))}") from None
    except RecursionError:
        raise PolicyError(f"{path} is nested too deeply. Flatten it.") from None
    check_version(table.pop("version", VERSION), VERSION, path)
    return table


def _stray(text: str, error: str) -> str:
    """Names the character at which parsing stopped, if an editor would not show it for what it is."""
    import re
    import unicodedata

    at = re.search(r"line (\d+), column (\d+)", error)
    lines = text.replace("\r\n", "\n").split("\n")
    found = lines[int(at[1]) - 1][int(at[2]) - 1 :][:1] if at else ""
    if found == "\r":
        return " Save it with LF or CRLF line endings."
    plain = found.isascii() and found.isprintable()
    return "" if plain else f" Replace the {unicodedata.name(found, 'control character').lower()} there."
