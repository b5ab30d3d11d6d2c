"""Python's editable installs: an environment imports them from their source folders, which lie elsewhere."""

import os
from collections.abc import Iterable, Iterator, Sequence

from policies.paths import beneath, entries

_MAX_BYTES = 1 << 16
_CODE = (".py", ".pyi", ".so", ".egg-info", ".dist-info")


def sources(roots: Iterable[str], home: str) -> Iterator[str]:
    """The folders that the environments under `roots` add to the import path."""
    for root in roots:
        for prefix in (root, *(entry.path for entry in entries(f"{root}/versions"))):
            libraries = prefix if prefix == f"{home}/.local/lib" else f"{prefix}/lib"
            for python in (entry.path for entry in entries(libraries) if entry.name.startswith("python3")):
                for entry in (*entries(f"{python}/site-packages"), *entries(f"{python}/dist-packages")):
                    if entry.name.endswith((".pth", "_finder.py")) and entry.is_file():
                        yield from _named_in(entry.path)


def import_roots(roots: Iterable[str], home: str) -> Iterator[str]:
    """The same, as entries of PYTHONPATH: for a package or a module, the folder that holds it."""
    for path in sources(roots, home):
        is_importable = path.endswith(".py") or os.path.exists(f"{path}/__init__.py")
        yield os.path.dirname(path) if is_importable else path


def _named_in(path: str) -> list[str]:
    """A `.pth` file lists folders, and setuptools' finder maps each package to its folder."""
    try:
        with open(path, "rb") as file:
            lines = os.fsdecode(file.read(_MAX_BYTES)).splitlines()
    except OSError:
        return []
    if not path.endswith(".pth"):
        lines = [word for line in lines if line.startswith("MAPPING") for word in line.split("'")]
    names = (line.rstrip() for line in lines if line[:1] == "/" and "\0" not in line)
    return [name if os.path.isdir(name) else f"{name}.py" for name in names]


def not_importable(folder: str, open_folders: Sequence[str]) -> list[str]:
    """A source folder is often the top of another project. This is all there that is not Python's to load."""
    if os.path.exists(f"{folder}/__init__.py"):
        return [entry.path for entry in entries(folder) if entry.name.startswith(".")]
    others = (entry.path for entry in entries(folder) if not _is_code(entry))
    return [path for path in others if not any(beneath(root, path) for root in open_folders)]


def _is_code(entry: os.DirEntry[str]) -> bool:
    if entry.name.endswith(_CODE):
        return True
    # A namespace package has its code one folder down.
    inside = entries(entry.path) if entry.name.isidentifier() else []
    return any(each.name.endswith(_CODE) or os.path.exists(f"{each.path}/__init__.py") for each in inside)
