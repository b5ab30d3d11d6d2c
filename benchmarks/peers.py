"""The same work through us and through a peer, in one run."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.rig import Rig, Row, Run, medians, ms, shell
from policies import Permissions
from sandbox import Sandbox
from tests.support.driver import envelope
from tests.support.responses import patch

HEADER = "| Work | agent | Peer | Ratio | Goal |"
STEP_GOAL = 0.06
BOTH = ("agent", "codex")


def row(
    work: str,
    ours: float,
    theirs: float,
    goal: float | None,
    peer: str = "Codex",
    unit: Callable[[float], str] = ms,
) -> Row:
    verdict = "" if goal is None else f"{goal:.2g}" + (", missed" if ours / theirs > goal else "")
    return [work, unit(ours), f"{peer}, {unit(theirs)}", f"{ours / theirs:.3f}", verdict]


def both(
    rig: Rig,
    steps: Callable[[str], list[Any]],
    expected: Callable[[int], str],
    workspace: Path | None = None,
    **options: Any,
) -> list[Run]:
    """A run counts only if each step really did its work."""
    runs = [rig.turn(who, workspace or rig.repository(), steps(who), **options) for who in BOTH]
    for run in runs:
        assert run.outputs and all(expected(n) in output for n, output in enumerate(run.outputs)), (
            run.outputs[:3]
        )
    return runs


def echoes(who: str, count: int) -> list[Any]:
    return [shell(who, f"echo step-$((1000 + {n}))") for n in range(count)]


def shell_steps(rig: Rig) -> Iterator[Row]:
    both(rig, lambda who: echoes(who, 1), lambda _: "step-")  # each fills its home on its very first run
    ours, codex = both(rig, lambda who: echoes(who, 205), lambda n: f"step-{1000 + n}", memory=True)
    usual = median(codex.steps[1:40])
    yield row("A shell step", median(ours.steps[1:40]), usual, STEP_GOAL)
    yield row("A thread's first step, if the model answers at once", ours.steps[0], codex.steps[0], None)
    yield row("Step 200 of a thread", median(ours.steps[195:]), median(codex.steps[195:]), 0.08)
    for work, total, column, goal in (
        ("Peak memory, largest process", max, 0, 0.2),
        ("Memory of all processes, shared pages counted once (PSS)", sum, 1, 0.4),
        ("The same, as the sum of each one's peak", sum, 0, None),
    ):
        sizes = (total(size[column] for size in run.memory) for run in (ours, codex))
        yield row(work, *sizes, goal, unit=lambda n: f"{n / 1e6:.0f} MB")
    yield row(
        "First request", ours.first_request, codex.first_request, 0.2, unit=lambda n: f"{n / 1e3:.1f} kB"
    )
    for backend in "landlock", "docker":
        if backend == "docker" and "DOCKER_HOST" not in os.environ:
            yield ["A shell step on `docker`", "not run: DOCKER_HOST is not set", "", "", ""]
            continue
        run = rig.turn("agent", rig.repository(), echoes("agent", 40), "--backend", backend)
        assert "step-1039" in run.outputs[-1], run.outputs[-1]
        yield row(f"A shell step on `{backend}`", median(run.steps[1:]), usual, STEP_GOAL)


def patch_steps(rig: Rig) -> Iterator[Row]:
    def steps(who: str) -> list[Any]:
        return [
            patch(
                envelope(
                    f"*** Update File: p0/m0/f{n}.py", "@@", f" value = {n}", "+new = 1", "*** End of File"
                )
            )
            for n in range(40)
        ]

    ours, codex = both(rig, steps, lambda n: f"M p0/m0/f{n}.py")
    yield row("A patch step", median(ours.steps[1:]), median(codex.steps[1:]), 0.04)


def flood(rig: Rig) -> Iterator[Row]:
    workspace = rig.repository()
    data = workspace / "output"
    data.write_text("a line of a build's output, of a usual length ...\n" * 400_000 + "the-end\n")
    ours, codex = both(
        rig, lambda who: [shell(who, "cat output") for _ in range(12)], lambda n: "a line of", workspace
    )
    yield row("A step with 20 MB of output", median(ours.steps[1:]), median(codex.steps[1:]), 0.25)


def start_exec(rig: Rig) -> Iterator[Row]:
    workspace = rig.repository()
    rounds = [[rig.turn(who, workspace, []).seconds for who in BOTH] for _ in range(41)][1:]
    ours, codex = map(median, zip(*rounds, strict=True))
    yield row("`exec`, start to exit, no tool call", ours, codex, 0.8)


def start_sandbox(rig: Rig) -> Iterator[Row]:
    workspace = rig.repository()
    for who in BOTH:
        rig.configure(who, "http://127.0.0.1:9/v1")
    commands = [
        [rig.programs["agent"], "sandbox", "--", "true"],
        [rig.programs["codex"], "sandbox", "-P", ":workspace", "--", "true"],
    ]
    works = [lambda command=command: rig.run(command, workspace) for command in commands]
    yield row("`agent sandbox -- true`, with a config.toml", *medians(40, *works), 1.2)
    (rig.home / ".agent/config.toml").unlink()
    yield row("`agent sandbox -- true`, with none", *medians(40, *works), 1.2)


def warm_run(rig: Rig) -> Iterator[Row]:
    import sandlock

    workspace = str(rig.repository())
    theirs = sandlock.Sandbox(fs_readable=["/"], fs_writable=[workspace])
    assert theirs.run(["true"]).success
    works = {
        "`subprocess.run`": lambda: subprocess.run(["true"], capture_output=True),
        "sandlock": lambda: theirs.run(["true"]),
    }
    if shutil.which("bwrap"):
        bwrap = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--bind", workspace, workspace, "true"]
        works["bubblewrap"] = lambda: subprocess.run(bwrap, capture_output=True, check=True)
    with Sandbox(Permissions.workspace_write(workspace)) as box:
        # In blocks: the kernel tears bubblewrap's namespaces down during whatever runs next.
        every = [lambda: box.run(["true"], check=True), *works.values()]
        rounds = [[medians(50, work)[0] for work in every] for _ in range(7)]
    ours, *others = map(median, zip(*rounds, strict=True))
    for peer, seconds in zip(works, others, strict=True):
        yield row("Warm `Sandbox.run`", ours, seconds, 2.5 if "subprocess" in peer else 1 / 3, peer)


MEASURES = [shell_steps, patch_steps, flood, start_exec, start_sandbox, warm_run]
