"""Absolute paths as strings, in which an entry covers all that is beneath it."""

import errno
import os
from collections.abc import Iterable

from policies.errors import PolicyError

StrPath = str | os.PathLike[str]

MAX_PATH = 4096
_NO_LINK = (errno.EINVAL, errno.ENOENT, errno.ENOTDIR)
MAX_LINKS = 40  # the kernel's own limit for one path


def beneath(path: str, root: str) -> bool:
    """Whether `path` is `root` or lies inside it."""
    return path.startswith(root) and (root == "/" or path[len(root) : len(root) + 1] in ("", "/"))


def depth(path: str, roots: Iterable[str]) -> int:
    """The length of the deepest of `roots` that covers `path`; 0 if none does."""
    if isinstance(roots, tuple) and not path.startswith(roots):
        return 0  # the usual answer, without a loop in Python
    return max((len(root) for root in roots if path.startswith(root) and beneath(path, root)), default=0)


def resolve(path: StrPath, cwd: str) -> str:
    """`path` from `cwd`, with `~` and links followed. It need not exist."""
    text = os.fspath(path)
    try:
        usable = 0 < len(os.fsencode(text)) < MAX_PATH and "\0" not in text
    except UnicodeError:
        usable = False
    if not usable:
        raise PolicyError(
            f"{text[:200]!r} is not a path: it is empty, too long or has a forbidden character."
        )
    return os.path.realpath(os.path.join(cwd, os.path.expanduser(text)))


def resolve_opened(path: StrPath, workspace: str) -> str:
    """The same for a path that the user opens. A link in the workspace is not the user's word."""
    real = resolve(path, workspace)
    named = os.path.normpath(os.path.join(workspace, os.path.expanduser(path)))
    if real != named and beneath(named, workspace):
        raise PolicyError(f"{named!r} is behind a link in the workspace. If you mean {real!r}, name that.")
    return real


def search_path_without(roots: Iterable[str], path: str) -> str:
    """A value for PATH, less each folder that is relative, lies in `roots`, or is reached through one."""
    roots = tuple(roots)

    def safe(folder: str) -> bool:
        if folder == "/":
            return True
        return not depth(os.path.realpath(folder), roots) and safe(os.path.dirname(folder))

    folders = ("/" + folder.lstrip("/") for folder in path.split(os.pathsep) if folder.startswith("/"))
    return os.pathsep.join(filter(safe, folders)) or os.defpath


def trail(path: str, strict: bool = False) -> list[str]:
    """Each symlink that resolving the path passes through, then where it ends.

    `strict` raises where a link could be hidden, as in a locked folder.
    """
    links: list[str] = []
    here, rest = "", path.split("/")[::-1]
    while rest and len(links) < MAX_LINKS:
        name = rest.pop()
        if name == "..":
            here = here.rpartition("/")[0]
        elif name not in ("", "."):
            try:
                target = os.readlink(f"{here}/{name}")
            except (OSError, ValueError) as error:
                if strict and isinstance(error, OSError) and error.errno not in _NO_LINK:
                    raise
                here = f"{here}/{name}"
                continue
            links.append(f"{here}/{name}")
            here = "" if target.startswith("/") else here
            rest += target.split("/")[::-1]
    return [*links, here or "/"]


def unique(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(paths))


def outermost(paths: Iterable[str]) -> tuple[str, ...]:
    """`paths`, sorted, without those that another one covers."""
    kept: list[str] = []
    for path in sorted(paths, key=lambda path: path.split("/")):
        if not kept or not beneath(path, kept[-1]):
            kept.append(path)
    return tuple(kept)


def entries(folder: str) -> list[os.DirEntry[str]]:
    """What is in `folder`; nothing if it cannot be listed."""
    try:
        with os.scandir(folder) as found:
            return list(found)
    except OSError:
        return []


def user_home() -> str:
    return os.path.realpath(os.path.expanduser("~"))


def agent_home() -> str:
    """Our own folder: configuration, sign-in, grants and threads."""
    return os.path.realpath(os.path.expanduser(os.environ.get("AGENT_HOME") or "~/.agent"))
