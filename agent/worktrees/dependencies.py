"""Lets a copy use the source's virtualenvs and `node_modules`, which it may only read.

The copy gets a small folder of its own in the place of each. That leads to the source's packages, and to the
copy's code wherever the source's leads to the source's: editable installs, workspaces, scripts.
"""

import os
import re
import stat
import time
from collections.abc import Iterator
from fnmatch import fnmatchcase

from agent.config.checkouts import Checkout
from agent.worktrees.clone import create
from agent.worktrees.files import PLAIN, Files
from policies.paths import entries
from sandbox.journal.rebuilt import is_rebuilt
from sandbox.journal.unified_diff import Side

_MAX_DEPTH = 3  # as packages/NAME/node_modules
_MAX_SCRIPT = 1 << 18  # bytes
_OWN_FOLDERS = r"bin|lib|lib/[^/]+|lib/[^/]+/site-packages", r"\.bin|@[^/]+"  # of a virtualenv; of Node's
_CACHES = (".cache", ".tmp", ".vite", ".vite-temp")  # which tools write in `node_modules`
_BORROWED = "0-borrowed.pth"  # sorts first, as other `.pth` files import from there


def find(folder: str, depth: int = _MAX_DEPTH) -> Iterator[str]:
    """The virtualenvs and `node_modules`. One that git does not ignore is copied like any other folder."""
    for entry in (entry for entry in entries(folder) if entry.is_dir(follow_symlinks=False)):
        if entry.name == "node_modules" or os.path.exists(f"{entry.path}/pyvenv.cfg"):
            yield from [entry.path] * is_rebuilt(entry.path, time.time_ns())
        elif depth > 1 and not entry.name.startswith("."):
            yield from find(entry.path, depth - 1)


def write(source: Files, checkout: Checkout, top: str) -> None:
    """Into the copy, which lies at `top` for now. Nothing is overwritten, and no link is followed."""
    for path in checkout.dependencies:
        name = path[len(checkout.source) + 1 :]
        parent, status = os.path.dirname(own := f"{top}/{name}"), source.status(name)
        usable = status and stat.S_ISDIR(status.st_mode) and not source.is_hidden(name)
        if (
            usable
            and os.path.isdir(parent)
            and os.path.realpath(parent) == parent
            and not os.path.lexists(own)
        ):
            _mirror(source, checkout, top, name, "")
            create(f"{own}/.gitignore", Side(PLAIN, b"*\n"))


def _mirror(source: Files, checkout: Checkout, top: str, root: str, inner: str) -> None:
    folder = f"{root}/{inner}".rstrip("/")
    os.mkdir(f"{top}/{folder}")
    names = [name for name in source.box.list_dir(f"{source.top}/{folder}") if name not in _CACHES]
    if inner.endswith("/site-packages"):
        # On the import path and not linked, so pip installs beside them and does not try to remove them.
        earlier = source.read(f"{folder}/{_BORROWED}")  # if the source is a copy too
        lines = os.fsencode(f"{source.top}/{folder}\n") + (earlier.data if earlier else b"")
        create(f"{top}/{folder}/{_BORROWED}", Side(PLAIN, lines))
        names = [name for name in names if name != _BORROWED and _sets_import_path(name)]
    to_source = re.compile(rb"(?<![\w.-])%s(?![\w.-])" % re.escape(os.fsencode(checkout.source)))
    for last in (last for last in names if last != ".gitignore"):
        name, below = f"{folder}/{last}", os.path.join(inner, last)
        if source.is_hidden(name) or not (status := source.status(name)):
            continue
        if stat.S_ISDIR(status.st_mode) and re.fullmatch(_OWN_FOLDERS[root.endswith("node_modules")], below):
            _mirror(source, checkout, top, root, below)
        elif (side := status.st_size <= _MAX_SCRIPT and source.read(name)) and b"\0" not in side.data:
            data = to_source.sub(lambda _: os.fsencode(checkout.path), side.data)
            create(f"{top}/{name}", side._replace(data=data))
        else:
            os.symlink(f"{source.top}/{name}", f"{top}/{name}")


def _sets_import_path(name: str) -> bool:
    """Setuptools' files for namespace packages only work beside those packages, which do without."""
    wanted = any(fnmatchcase(name, pattern) for pattern in ("*.pth", "*editable*.py", "*.egg-link"))
    return wanted and not name.endswith("-nspkg.pth")
