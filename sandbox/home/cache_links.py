"""Warms the caches in a private home with links to the user's own, where there is no overlay."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from policies.paths import entries
from policies.permissions import Permissions
from sandbox.common import folders
from sandbox.home.contents import Contents

MAX_FILES = 20_000  # of one cache, which takes about a second; the rest is downloaded again
MAX_LINKS = 2000  # to installed programs, in one cache


class Downloads(NamedTuple):
    projects: tuple[str, ...]  # a workspace with one of these files uses it
    parts: tuple[str, ...]
    copied: tuple[str, ...] = ()  # a tool changes files with this in their path in place, so no link will do


_PYTHON = ("pyproject.toml", "requirements.txt", "setup.py")
WARMED = {
    ".npm/_cacache": Downloads(("package.json",), ("content-v2", "index-v5"), ("/index-v5/",)),
    ".cargo/registry": Downloads(("Cargo.toml",), ("cache", "index"), ("/index/",)),
    ".m2/repository": Downloads(
        ("pom.xml",), ("",), (".repositories", ".lastUpdated", ".xml", ".properties")
    ),
    ".cache/pip": Downloads(_PYTHON, ("",)),
    "go/pkg/mod": Downloads(("go.mod",), ("cache/download",), (".lock", "/list", ".ziphash")),
    # Its index names each hook's folder in full.
    ".cache/pre-commit": Downloads((".pre-commit-config.yaml",), ("db.db",), ("db.db",)),
}
# What a tool installs in its cache, and could not run without.
INSTALLED = {
    ".cache/pypoetry": "virtualenvs/*-py*",
    ".cache/ms-playwright": "*",
    ".cache/puppeteer": "*/*",
    ".cache/node/corepack": "v1/*/*",
    ".local/share/virtualenvs": "*",
    ".local/share/hatch": "env/virtual/*/*/*",
    "Library/Caches/pypoetry": "virtualenvs/*-py*",
    "Library/Caches/ms-playwright": "*",
}


def installed(name: str, source: str) -> dict[str, str]:
    """The links that the cache `name` needs, by their names in the home folder."""
    if name not in INSTALLED:
        return {}
    from glob import iglob

    found = islice(iglob(INSTALLED[name], root_dir=source), MAX_LINKS)
    return {f"{name}/{each}": f"{source}/{each}" for each in found}


def warm(permissions: Permissions, contents: Contents, name: str, source: str) -> None:
    """Once for each home. The tree is built beside it, where no command can write, and then moved in."""
    cache = WARMED.get(name)
    if not cache or not any(os.path.exists(f"{permissions.workspace}/{file}") for file in cache.projects):
        return
    staging, last = f"{os.path.dirname(contents.folder)}/warming", os.path.basename(name)
    with suppress(OSError), contents.parent(name) as parent:  # a cold cache costs only time
        if last in os.listdir(parent):
            return
        import shutil

        folders.remove(staging)
        os.mkdir(staging, 0o700)
        files = (file for part in cache.parts for file in _files(permissions, os.path.join(source, part)))
        for file in islice(files, MAX_FILES):
            inside = file.removeprefix(source)
            os.makedirs(os.path.dirname(staging + inside), exist_ok=True)
            copied = any(part in inside for part in cache.copied)
            (shutil.copyfile if copied else os.symlink)(file, staging + inside)
        os.rename(staging, last, dst_dir_fd=parent)


def _files(permissions: Permissions, path: str) -> Iterator[str]:
    # Commands could have planted anything where they can write.
    shared = permissions._replace(caches=()).blocks_write
    pending = [path]
    while pending:
        path = pending.pop()
        if os.path.islink(path) or permissions.blocks_read(path) or shared(path) is None:
            continue
        if os.path.isfile(path):
            yield path
        else:
            pending += (entry.path for entry in entries(path))
