"""Git's remotes through the sandbox, against the same commands outside it."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from benchmarks.rig import Rig, Row, medians, ms
from policies import Permissions
from sandbox import Sandbox
from tests.support.forge import SSHD, Forge

PUSH = "head -c {}M /dev/urandom > f && git add f && git commit -qm f && git push -q origin main"


def pushing(rig: Rig) -> Iterator[Row]:
    for way in ("https", "ssh"):
        work = f"Commit and push over {way}, in MB"
        if way == "ssh" and not os.path.exists(SSHD):
            yield [work, "not run: sshd is not installed", ""]
        else:
            yield [work, *(_push(rig, way, size) for size in (2, 20))]


def _push(rig: Rig, way: str, size: int) -> str:
    with TemporaryDirectory(dir=rig.repository().parent) as name, mock.patch.dict(os.environ, HOME=name):
        os.environ.pop("GIT_SSL_CAINFO", None)
        home, workspace, script = Path(name), Path(name, "work"), PUSH.format(size)
        (home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
        workspace.mkdir()
        with Forge(home) as forge:
            start = f"git init -qb main; git remote add origin {getattr(forge, f'over_{way}')(home)}"
            subprocess.run(start, shell=True, cwd=workspace, check=True)
            with Sandbox(Permissions.workspace_write(workspace, allow_push=["origin"])) as box:
                inside, outside = medians(
                    3,
                    lambda: box.run(script, check=True),
                    lambda: subprocess.run(script, shell=True, cwd=workspace, check=True),
                )
    return f"{size}: {ms(inside)}, {inside / outside:.1f} times outside"
