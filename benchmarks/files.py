"""Work that is nothing but changes to files, each of which passes the broker."""

import os
import shutil
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.rig import Rig, Row, ms, timed

HEADER = "| Work | Files | Outside | `linux` | `landlock` |"
BACKENDS = ("linux", "landlock")
REPEATS = 5
_GIT = "git -c user.name=Bench -c user.email=bench@example.com -c gc.auto=0"
_UNPACK = "mkdir tree && tar xf tree.tar -C tree"
_PYTHON = "/usr/bin/python3"

# name: what comes first and is not timed, the work, and the folder that it fills or empties
WORKS = {
    "`tar x`": ("rm -rf tree", _UNPACK, "tree"),
    "`git checkout`": ("git checkout -q empty", "git checkout -q full", "source"),
    "`rm -rf`": (f"rm -rf tree && {_UNPACK}", "rm -rf tree", "source"),
    "`uv pip install`": (
        f"rm -rf .venv && ./uv -q venv -p {_PYTHON}",
        "./uv -q pip install --offline --no-deps wheels/*.whl",
        ".venv",
    ),
    "`npm ci`": (
        "rm -rf node_modules",
        "npm ci --offline --silent --ignore-scripts --cache .npm",
        "node_modules",
    ),
}


def _project(rig: Rig) -> Path:
    """`benchmarks/run` has fetched the packages."""
    root, packages = rig.folder(), rig.scratch.parent / "packages"
    shutil.copytree(packages, root, symlinks=True, dirs_exist_ok=True)
    shutil.copy(Path(sys.executable).with_name("uv"), root)
    for wheel in (root / "wheels").iterdir():
        shutil.unpack_archive(wheel, root / "source", "zip")
    steps = (
        "tar cf tree.tar -C source .",
        "printf '/*\\n!/source\\n' > .gitignore",
        f"git init -q -b empty && {_GIT} commit -q --allow-empty -m empty",
        f"git checkout -qb full && git add -A && {_GIT} commit -qm full && {_GIT} gc -q",
    )
    rig.run(["sh", "-c", " && ".join(steps)], root)
    return root


def file_work(rig: Rig) -> Iterator[Row]:
    """Through `agent sandbox`, so with the journal on and with its start and end counted."""
    root = _project(rig)
    ways = [[], *([rig.programs["agent"], "sandbox", "--backend", name, "--"] for name in BACKENDS)]
    for name, (before, work, folder) in WORKS.items():
        rounds = []
        for _ in range(REPEATS + 1):
            rounds.append([])
            for way in ways:
                rig.run(["sh", "-c", f"{before} && sync"], root)
                rounds[-1].append(timed(lambda: rig.run([*way, "sh", "-c", work], root)))
        outside, *inside = (statistics.median(column) for column in zip(*rounds[1:], strict=True))
        count = sum(len(names) for _, _, names in os.walk(root / folder))
        yield [name, f"{count:,}", ms(outside), *(f"{ms(each)}, {each / outside:.1f}x" for each in inside)]


MEASURES = (file_work,)
