"""Warms a project's private caches with links to the user's own. There is no overlay here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import iglob
from itertools import islice
from typing import NamedTuple

from policies.paths import depth, entries
from policies.permissions import Permissions
from policies.toolchains import CACHES

MAX_FILES = 20_000  # of one cache, which takes about a second; the rest is downloaded again
MAX_LINKS = 2000  # to settings and installed programs, in one cache


class Cache(NamedTuple):
    place: str  # in the home folder
    private: str  # where `sandbox.caches.variables` points the tool
    projects: tuple[str, ...]  # a workspace with one of these files uses it
    parts: tuple[str, ...]
    copied: tuple[str, ...] = ()  # a tool changes files with this in their path in place, so no link will do


WARMED = (
    Cache(".npm", "npm", ("package.json",), ("_cacache/content-v2", "_cacache/index-v5"), ("/index-v5/",)),
    Cache(".cargo", "cargo", ("Cargo.toml",), ("registry/cache", "registry/index"), ("/registry/index/",)),
    Cache(
        ".m2/repository", "m2", ("pom.xml",), ("",), (".repositories", ".lastUpdated", ".xml", ".properties")
    ),
    Cache(".cache/pip", "cache/pip", ("pyproject.toml", "requirements.txt", "setup.py"), ("",)),
    Cache("go/pkg/mod", "go/pkg/mod", ("go.mod",), ("cache/download",), (".lock", "/list", ".ziphash")),
    # Its index names each hook's folder in full.
    Cache(".cache/pre-commit", "cache/pre-commit", (".pre-commit-config.yaml",), ("db.db",), ("db.db",)),
)
# Settings that a tool looks for beside its cache, such as a registry's mirror.
SETTINGS = {".cargo": ("config.toml", "config"), ".gradle": ("gradle.properties", "init.gradle", "init.d")}
# What a tool installs in its cache, and could not run without. These programs are for the host's system.
INSTALLED = {
    ".cache": ("pypoetry/virtualenvs/*-py*", "ms-playwright/*", "node/corepack/v1/*/*"),
    ".local/share/virtualenvs": ("*",),
    ".local/share/hatch": ("env/virtual/*/*/*",),
    ".local/share/pnpm": (".tools/*/*",),
}


def warm(permissions: Permissions, folder: str, *, programs: bool = True) -> None:
    """Commands can write `folder`, so nothing in it is followed: trees are built beside it and moved in."""
    for cache in WARMED:
        used = any(os.path.exists(os.path.join(permissions.workspace, name)) for name in cache.projects)
        source = _source(permissions, cache.place)
        if used and os.path.isdir(source) and not os.path.lexists(os.path.join(folder, cache.private)):
            files = (file for part in cache.parts for file in _files(permissions, os.path.join(source, part)))
            _install(folder, cache.private, source, list(islice(files, MAX_FILES)), cache.copied)
    for place, patterns in (SETTINGS | INSTALLED if programs else SETTINGS).items():
        source = _source(permissions, place)
        for root in (source, os.path.join(folder, place[1:])):
            names = (name for pattern in patterns for name in iglob(pattern, root_dir=root))
            for name in islice(names, MAX_LINKS):
                if not permissions.blocks_read(os.path.realpath(path := os.path.join(source, name))):
                    _link(folder, f"{place[1:]}/{name}", path)


def _source(permissions: Permissions, place: str) -> str:
    """The user's own variable may have moved it, or a folder above it."""
    moved = {above: value for above, name in CACHES.items() if name and (value := os.environ.get(name))}
    cut = depth(place, moved)
    return os.path.realpath(moved[place[:cut]] + place[cut:] if cut else f"{permissions.home}/{place}")


def _files(permissions: Permissions, path: str) -> Iterator[str]:
    # Commands could have planted anything where they can write.
    if os.path.islink(path) or permissions.blocks_read(path) or permissions.blocks_write(path) is None:
        return
    if os.path.isfile(path):
        yield path
    else:
        for entry in entries(path):
            yield from _files(permissions, entry.path)


def _install(folder: str, name: str, source: str, files: list[str], copied: tuple[str, ...]) -> None:
    import shutil

    staging = os.path.join(os.path.dirname(folder), "warming")
    try:
        shutil.rmtree(staging, ignore_errors=True)
        os.mkdir(staging, 0o700)
        for file in files:
            target = staging + file.removeprefix(source)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            (shutil.copyfile if any(part in file for part in copied) else os.symlink)(file, target)
        with _parent(folder, name) as parent:
            os.rename(staging, os.path.basename(name), dst_dir_fd=parent)
    except OSError:
        pass  # A cold cache costs only time.


def _link(folder: str, name: str, source: str) -> None:
    """Makes a link, or takes ours away once its source has gone."""
    with suppress(OSError), _parent(folder, name) as parent:  # It is there already, or is a command's own.
        last = os.path.basename(name)
        if os.path.exists(source):
            os.symlink(source, last, dir_fd=parent)
        elif os.readlink(last, dir_fd=parent) == source:
            os.unlink(last, dir_fd=parent)


@contextmanager
def _parent(folder: str, name: str) -> Iterator[int]:
    """The folder that is to hold `name`, made and opened without following a link."""
    parent = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for step in name.split("/")[:-1]:
            with suppress(FileExistsError):
                os.mkdir(step, 0o700, dir_fd=parent)
            above, parent = parent, os.open(step, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            os.close(above)
        yield parent
    finally:
        os.close(parent)
