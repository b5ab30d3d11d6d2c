"""Warms a project's private caches, once, with links to the user's own. There is no overlay here."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from policies.paths import entries
from policies.permissions import Permissions
from policies.toolchains import CACHES

MAX_FILES = 20_000  # of one cache, which takes about a second; the rest is downloaded again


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
)
# Settings that a tool looks for beside its cache, such as a registry's mirror.
SETTINGS = {".cargo": ("config.toml", "config"), ".gradle": ("gradle.properties", "init.gradle", "init.d")}


def warm(permissions: Permissions, folder: str) -> None:
    """Commands can write `folder`, so nothing in it is followed: trees are built beside it and moved in."""
    for cache in WARMED:
        used = any(os.path.exists(os.path.join(permissions.workspace, name)) for name in cache.projects)
        source = _source(permissions, cache.place)
        if used and os.path.isdir(source) and not os.path.lexists(os.path.join(folder, cache.private)):
            files = (file for part in cache.parts for file in _files(permissions, os.path.join(source, part)))
            _install(folder, cache.private, source, list(islice(files, MAX_FILES)), cache.copied)
    for place, names in SETTINGS.items():
        for path in (os.path.join(_source(permissions, place), name) for name in names):
            if os.path.exists(path) and not permissions.blocks_read(os.path.realpath(path)):
                _place(folder, f"{place[1:]}/{os.path.basename(path)}", path, link=True)


def _source(permissions: Permissions, place: str) -> str:
    moved = os.environ.get(CACHES.get(place) or "")
    return os.path.realpath(moved or os.path.join(permissions.home, place))


def _files(permissions: Permissions, folder: str) -> Iterator[str]:
    if os.path.islink(folder) or permissions.blocks_write(folder) is None:
        return  # Commands could have planted anything there.
    for entry in entries(folder):
        if permissions.blocks_read(entry.path):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _files(permissions, entry.path)
        elif entry.is_file(follow_symlinks=False):
            yield entry.path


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
        _place(folder, name, staging, link=False)
    except OSError:
        pass  # A cold cache costs only time.


def _place(folder: str, name: str, source: str, *, link: bool) -> None:
    """`name` has at most one folder above it."""
    above, last = os.path.split(name)
    try:
        os.makedirs(os.path.join(folder, above), exist_ok=True)
        parent = os.open(os.path.join(folder, above), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            os.symlink(source, last, dir_fd=parent) if link else os.rename(source, last, dst_dir_fd=parent)
        finally:
            os.close(parent)
    except OSError:
        pass  # It is there already.
