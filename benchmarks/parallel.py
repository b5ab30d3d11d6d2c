"""Many commands at once through `AsyncSandbox`, and worktrees."""

import asyncio
import threading
import time
from collections.abc import Iterator

from benchmarks.rig import Rig, Row, ms, timed
from benchmarks.scale import HEADER as HEADER
from benchmarks.scale import shell, sized
from policies import Permissions
from sandbox import AsyncSandbox


def async_runs(rig: Rig) -> Iterator[Row]:
    async def measure(count: int) -> str:
        async with AsyncSandbox(Permissions.workspace_write(rig.folder())) as box:
            started, threads = time.perf_counter(), 0
            runs = asyncio.gather(*(box.run(["sleep", "1"], check=True) for _ in range(count)))
            while not runs.done():
                threads = max(threads, threading.active_count())
                await asyncio.wait([runs], timeout=0.01)
            runs.result()
            return f"{ms(time.perf_counter() - started)}, {threads} threads"

    yield sized("`AsyncSandbox.run` of `sleep 1`, by calls at once", 20, lambda n: asyncio.run(measure(n)))


def worktrees(rig: Rig) -> Iterator[Row]:
    def measure(files: int) -> str:
        root, edit = rig.repository(files), [shell("echo more >> p0/m0/f0.py")]
        worktree = rig.turn("agent", root, edit, "--worktree").seconds
        applied = timed(lambda: rig.run([rig.programs["agent"], "apply"], root))
        patch = rig.turn("agent", root, edit, "--patch-out", str(rig.scratch / "patch")).seconds
        return ", ".join(map(ms, (worktree, applied, patch)))

    yield sized("One edit: `exec --worktree`, `agent apply`, `exec --patch-out`, by files", 2000, measure)


MEASURES = (async_runs, worktrees)
